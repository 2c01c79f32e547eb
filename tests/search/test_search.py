import random
from itertools import product

import numpy as np
import pytest
from jobs import job, request, sample_jobs

import meshplan
from meshplan.cost.price import Price
from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_job, estimate_jobs
from meshplan.readers.jobs import job_from
from meshplan.search.finalists import families
from meshplan.search.rank import search
from meshplan.search.sample import cloud
from meshplan.search.scaling import scaling_table
from meshplan.search.trees import trees_of
from meshplan.search.winner import fastest
from meshplan.trainers.refusal import refusal, refusals

DENSE = {"layers": 4, "hidden": 1536, "ffn": 6144, "heads": 12, "kv_heads": 6, "vocab": 49152}
MOE = DENSE | {"heads": 4, "kv_heads": 2, "moe": {"experts": 4, "top_k": 2, "expert_ffn": 4096}}


def brute_force(model, chips, batch, trainer, fixed):
    """Every layout, one at a time, by the rules that a single job meets."""
    degrees = [d for d in range(1, chips + 1) if chips % d == 0]
    experts = degrees if "moe" in model else [1]
    sizes = [d for d in range(1, batch + 1) if batch % d == 0]
    seen = []
    for tp, cp, pp, ep, etp, size, vpp, (sp, overlap) in product(
        degrees, (1, 2), degrees, experts, experts, sizes, (1, 2),
        ((False, False), (True, False), (True, True)),
    ):  # fmt: skip
        if (tp == 1 and sp) or pp > model["layers"] or chips % (tp * cp * pp):
            continue
        keys = {"tp": tp, "cp": cp, "pp": pp, "ep": ep, "etp": etp, "micro_batch": size, "vpp": vpp, "sp": sp}
        try:
            each = job(model, chips=chips, seq_len=1024, batch=batch, framework=trainer,
                       tp_overlap=overlap, **keys, **fixed)  # fmt: skip
        except InputError:
            continue
        if not refusal(each, trainer):
            seen.append(each)
    return seen


@pytest.mark.parametrize(("model", "chips", "batch", "hbm"), [(DENSE, 6, 12, 4), (MOE, 4, 4, 5)])
def test_the_search_matches_brute_force(model, chips, batch, hbm):
    fixed = {"zero": 1, "first_stage_less": 0, "last_stage_less": 0, "cluster": {"hbm_gib": hbm}}
    fixed |= {"cuda_graphs": "none", "offload": [], "cp_exchange": "ring", "recompute": "none"}
    fixed |= {"dispatcher": "alltoall", "ep_overlap": False} if "moe" in model else {}
    everything = brute_force(model, chips, batch, "megatron", fixed)
    estimates = estimate_jobs(everything)
    roomy = [each for each in estimates if each.memory.verdict == "fits"]
    assert 0 < len(roomy) < len(estimates)

    ranking = search(request(model, chips=chips, seq_len=1024, batch=batch, trainers=["megatron"], **fixed))
    assert ranking.searched + ranking.ruled_out >= len(everything)
    assert ranking.plans[0].estimate.step_time_s == pytest.approx(min(each.step_time_s for each in roomy))


@pytest.mark.parametrize(
    "asked",
    [request("llama-3-70b", "h100", chips, 8192, 96) for chips in (16, 24, 96)]
    + [request("qwen3-30b-a3b", "h100", 32, 4096, 64)],
)
def test_skipping_slow_layouts_finds_the_same_winner(asked):
    assert fastest(asked).job == search(asked).plans[0].job


@pytest.mark.parametrize("seed", range(4))
def test_bounds_never_rule_out_a_better_layout(seed):
    """Against every legal layout and recipe, each priced in full."""
    chance = random.Random(seed)
    asked = request(
        chance.choice([DENSE, MOE]),
        chance.choice(["h100", "tpu-v5p", "l40s"]),
        chips=4,
        seq_len=1024,
        batch=chance.choice([4, 8]),
        cluster={"hbm_gib": chance.choice([2, 3, 8])},
    )
    best = {}
    for tree in trees_of(asked)[0]:
        rows, _ = tree.with_variants(tree.with_shardings(tree.with_mesh_keys(tree.branches)), None)
        rows, _ = tree.with_schedules(rows, np.arange(len(rows["pp"])))
        priced = Price(tree.space.jobs(rows), tree.k)
        assert (rows["bound"] <= priced.step.total * (1 + 1e-12)).all()
        assert (rows["least_fullness"] <= priced.fullness * (1 + 1e-12)).all()
        safe = tree.fullness(priced) <= tree.space.safe_fullness(rows)
        for family, seconds in zip(families(tree.space, rows)[safe], priced.step.total[safe], strict=True):
            best[family] = min(seconds, best.get(family, np.inf))
    found = [plan.estimate.step_time_s for plan in search(asked).plans]
    assert found == pytest.approx(sorted(best.values())[:5])


def test_sampled_layouts_are_legal_and_distinct():
    jobs = sample_jobs(request(MOE, chips=4, seq_len=1024, batch=4), 200, seed=0)
    assert len(set(jobs)) == len(jobs) > 100
    assert not any(refusals(jobs))


@pytest.mark.parametrize(
    "asked",
    [
        request("llama-3-70b", "h100", 512, 8192, 512),
        # Its report keeps AdamW's moments in 16 bits.
        request("deepseek-v3", "h800", 2048, 4096, 15360, "fp8", recipe={"optimizer_state": "bf16"}),
        request("llama-3.1-405b", "h100", 16384, 8192, 2048),
        request("llama-2-13b", "tpu-v5p", 4096, 32768, 96),
        request("qwen2.5-7b", "a100-40gb", 8, 32768, 32),
        request("gemma-3-27b", "h200", 24, 8192, 96),
    ],
    ids=lambda asked: asked.model.name,
)
def test_well_known_clusters_get_sensible_plans(asked):
    plans = search(asked).plans
    times = [plan.estimate.step_time_s for plan in plans]
    assert times == sorted(times)
    assert (
        len(
            {
                (p.job.stack.framework, p.job.layout.tp, p.job.layout.cp, p.job.layout.pp, p.job.layout.ep)
                for p in plans
            }
        )
        == 5
    )
    best = plans[0]
    assert best.job.layout.tp <= 8
    assert 0.15 < best.estimate.mfu < 0.65
    assert best.estimate.memory.fit_probability >= 0.95
    again = estimate_job(job_from(best.job.to_dict()))
    assert again.step_time_s == pytest.approx(best.estimate.step_time_s, rel=1e-12)
    assert again.memory.reserved_gib == pytest.approx(best.estimate.memory.reserved_gib, rel=1e-12)


@pytest.mark.parametrize(
    "pins",
    [{"tp": 8}, {"dp": 2}, {"zero": 0}, {"schedule": "zbv"}, {"vpp": 3}, {"shard": 2}, {"recompute": "full"},
     {"micro_batch": 4, "sp": False}, {"first_stage_less": 2}, {"cp": 2}],
)  # fmt: skip
def test_any_key_can_be_pinned(pins):
    plans = search(request(chips=16, **pins)).plans
    assert plans
    assert all(getattr(plan.job.layout, key) == value for plan in plans for key, value in pins.items())


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (request("qwen2.5-7b", tp=8), "use one of 1, 2, 4"),
        (request(tp=2, trainers=["deepspeed"]), "DeepSpeed needs tp 1"),
        (request(chips=97, batch=64), "No layout spreads a batch of 64"),
        (request(hardware="tpu-v5p", trainers=["megatron"]), "does not run on TPUs"),
        (request(hardware="a100-80gb", precision="fp8"), "lacks"),
        (request(trainers=["megatorn"]), "Did you mean megatron"),
    ],
)
def test_an_impossible_request_says_why(asked, message):
    with pytest.raises(InputError, match=message):
        search(asked)


def test_when_nothing_fits_the_fixes_work():
    ranking = search(request("llama-3-70b", chips=8, offload=[]))
    assert not ranking.plans
    assert not ranking.nearest_miss.estimate.fits
    assert "Use 16 chips." in ranking.fixes
    assert fastest(request("llama-3-70b", chips=16)).estimate.fits


def test_a_tight_fit_is_offered_only_as_a_last_resort_and_flagged():
    pins = {
        "tp": 2,
        "cp": 1,
        "pp": 1,
        "zero": 1,
        "micro_batch": 1,
        "recompute": "full",
        "sp": True,
        "offload": [],
    }
    need = estimate_job(job(**pins)).memory.allocated_gib
    ranking = search(request(trainers=["megatron"], cluster={"hbm_gib": need * 1.06 + 1.5}, **pins))
    assert ranking.plans[0].estimate.memory.verdict == "tight"
    assert any("tight" in note for note in ranking.notes)


def test_most_layouts_are_ruled_out_unpriced():
    ranking = search(request("qwen3-30b-a3b", chips=64, seq_len=4096, batch=192))
    assert 0 < 10 * ranking.searched < ranking.ruled_out


def test_the_cloud_holds_real_layouts():
    for point in cloud(request(), points=10)[:10]:
        estimate = estimate_job(
            job(
                framework=point.framework,
                compile=point.framework == "torchtitan",
                **point.layout,
                **point.recipe,
            )
        )
        assert (point.step_time_s, point.fits) == (pytest.approx(estimate.step_time_s), estimate.fits)


def test_strong_scaling_loses_efficiency():
    rows = scaling_table(
        [request("llama-3-70b", chips=chips, batch=256, offload=[]) for chips in (8, 128, 2048)]
    )
    assert rows[0].plan is None
    assert rows[1].efficiency == 1 > rows[2].efficiency
    assert rows[2].plan.estimate.step_time_s < rows[1].plan.estimate.step_time_s


def test_counts_with_very_many_divisors_are_thinned_out_and_not_refused():
    moe = {"experts": 5040, "top_k": 8, "expert_ffn": 5040}
    model = {"layers": 240, "hidden": 5040, "heads": 720, "head_dim": 64, "vocab": 80640, "moe": moe}
    ranking = search(request(model, chips=110_880, seq_len=887_040, batch=14_414_400))
    assert any("at most 6 values" in note for note in ranking.notes)
    found = (ranking.nearest_miss or ranking.plans[0]).job
    assert refusal(found, found.stack.framework) is None


def test_one_chip_takes_a_sharding_library_only_to_offload_state():
    ranking = meshplan.plan(
        "llama-3-8b", hardware="rtx-4090", chips=1, seq_len=2048, batch=16, recipe={"lora": 16}
    )
    assert {plan.job.layout.zero for plan in ranking.plans} == {0}


def test_a_4_bit_base_is_offered_where_the_frozen_weights_would_wait_on_the_host():
    # 70B weights take 141 GB in 16 bits and about 40 GB in 4; the chip has 80.
    ranking = meshplan.plan(
        "llama-3-70b", hardware="h100", chips=1, seq_len=2048, batch=16, recipe={"lora": 16}
    )
    assert "weights" in ranking.plans[0].job.recipe.offload
    assert [each.job.recipe.lora.base for each in ranking.alternatives] == ["4bit"]


def test_a_4_bit_mirror_is_not_priced_in_16_bits_unsaid():
    ranking = meshplan.plan("unsloth/llama-3-8b-bnb-4bit", hardware="h100", chips=8, seq_len=2048, batch=16)
    assert any("lora_base 4bit" in note for note in ranking.plans[0].estimate.notes)


def test_a_count_that_is_no_tpu_slice_is_named_and_documents_save_nothing_there():
    def winner(**keys):
        return meshplan.plan("gpt2", hardware="tpu-v5p", chips=24, seq_len=1024, batch=48, **keys).plans[0]

    plain, packed = winner().estimate, winner(document_len=128).estimate
    assert any("No slice of tpu-v5p has 24 chips" in note for note in plain.notes)
    assert packed.step_time_s == plain.step_time_s
    assert any("document_len saves no time" in note for note in packed.notes)


def test_no_trainer_wins_by_keeping_its_gradients_in_16_bits():
    plans = search(request(chips=128, batch=512, top=20)).plans
    assert {plan.job.stack.framework for plan in plans} == {"megatron", "torchtitan", "deepspeed"}
    assert {plan.estimate.recipe["gradients"] for plan in plans} == {"fp32"}
    named = fastest(request(chips=128, batch=512, trainers=["deepspeed"]))
    assert named.estimate.recipe["gradients"] == "bf16"  # DeepSpeed's own default


def test_a_70b_fine_tune_on_two_small_cards_has_no_twin_rows_and_is_told_of_qlora():
    ranking = search(request("llama-3-70b", "rtx-4090", 2, 2048, 16, lora=16))
    assert {plan.job.layout.zero for plan in ranking.plans} == {3}
    (qlora,) = ranking.alternatives
    assert qlora.job.recipe.lora.base == "4bit"
    assert qlora.estimate.memory.host_gib < ranking.plans[0].estimate.memory.host_gib - 90  # 70B × 1.5 bytes


def test_layouts_that_would_overfill_the_host_are_ruled_out_unpriced():
    ranking = search(request("deepseek-v2", "gb300", 8, 4096, 256))  # its optimizer alone takes 2.8 TB
    assert not ranking.plans
    assert ranking.searched == 0


def test_each_trainer_gives_its_own_reason_for_having_no_layout():
    with pytest.raises(InputError, match=r"Megatron needs a way to divide the batch .* DeepSpeed needs pp 1"):
        search(request("mistral-small-24b", chips=24, seq_len=32768, batch=256, pp=2))
