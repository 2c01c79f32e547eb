"""Each key of the recipe, against arithmetic done here and figures from the trainers' sources."""

import random

import numpy as np
import pytest
from jobs import job, request, sample_jobs

from meshplan.catalog.constants import fitted_values
from meshplan.cost.operations import Collective
from meshplan.cost.price import Price
from meshplan.cost.rank import Rank
from meshplan.cost.stages import stage_of
from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_job, estimate_jobs
from meshplan.estimator.operation_counts import count_operations, step_operations
from meshplan.spec.change import changed
from meshplan.spec.recipe import Recipe
from meshplan.trainers.table import table_of

GIB = 2**30
LLAMA_8B, LAYERS_8B = 8_030_261_248, 6_979_584_000
QWEN = {"model": "qwen3-30b-a3b", "chips": 16, "seq_len": 4096, "ep": 16, "routing": "balanced"}


def estimate(**keys):
    return estimate_job(job(**keys))


def per_param(kind, **keys):
    return getattr(estimate(zero=0, **keys).memory.stages[0], f"{kind}_gib") * GIB / LLAMA_8B


@pytest.fixture(scope="module")
def jobs():
    searches = [
        request("llama-3-8b", chips=32, cluster={"scale_out_gbit_per_chip": 50}),
        request("deepseek-v3", "h800", 256, 4096, 256, "fp8"),
        request("qwen3-30b-a3b", "gb200", 144, 4096, 288, "mxfp8", optimizer="muon"),
        request("gemma-3-27b", "tpu-v5p", 64),
        request("llama-3-8b", "rtx-4090", 2, 2048, 16, lora=16),
    ]
    return [each for seed, search in enumerate(searches) for each in sample_jobs(search, 16, seed)]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 12),
        ({"optimizer_state": "bf16"}, 6),  # Megatron then keeps only the 2 bytes that a weight lacks
        ({"master_weights": "none", "optimizer_state": "8bit"}, 2.03),
        ({"optimizer": "lion"}, 8),
        ({"optimizer": "muon"}, 12 - 4 * LAYERS_8B / LLAMA_8B),
        ({"framework": "fsdp", "optimizer": "adafactor"}, 0),
        ({"framework": "fsdp", "optimizer": "sgd"}, 0),
        ({"offload": ["optimizer"]}, 0),
    ],
)
def test_the_optimizers_bytes(keys, expected):
    assert per_param("optimizer", **keys) == pytest.approx(expected, abs=0.01)


def test_an_offloaded_optimizer_moves_to_the_host_and_takes_time():
    here, away = estimate(), estimate(offload=["optimizer"])
    assert (here.memory.host_gib, away.memory.host_gib) == (0, pytest.approx(12 * LLAMA_8B / GIB))
    assert away.breakdown_s.offload >= 4 * LLAMA_8B / 8 / 64e9


def test_fp8_weights_save_two_bytes_on_hopper():
    on, off = (estimate(precision="fp8", fp8_weights=each).memory.allocated_gib for each in (True, False))
    assert (off - on) * GIB == pytest.approx(2 * LAYERS_8B, rel=1e-3)


def test_fewer_bits_make_matmuls_faster():
    times = [
        estimate(hardware="gb200", precision=each).breakdown_s.matmul for each in ("bf16", "mxfp8", "nvfp4")
    ]
    assert times[0] / 4 < times[2] < times[1] < times[0]


def test_megatron_fsdp_keeps_16_bit_gradients():
    assert (estimate(zero=1).recipe["gradients"], estimate(zero=3).recipe["gradients"]) == ("fp32", "bf16")


def test_muon_adds_five_newton_schulz_steps_for_each_matrix():
    shapes = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
    expected = 32 * 5 * sum(4 * min(each) ** 2 * max(each) + 2 * min(each) ** 3 for each in shapes) / 8
    muon, adam = count_operations(job(optimizer="muon")), count_operations(job())
    assert muon.matmul_flops - adam.matmul_flops == pytest.approx(expected)
    assert muon.collective_bytes["all_gather"] > adam.collective_bytes["all_gather"]


def test_alltoall_sends_k_copies_in_16_bits_and_deepep_one_for_each_node():
    sent = 48 * 4 * 4 * 4096 * 8 * 2048 * 2  # layers, microbatches, exchanges, tokens, k, width, bytes
    assert count_operations(job(**QWEN, precision="fp8")).collective_bytes["all_to_all"] == pytest.approx(
        sent
    )
    plain, fused, gathered = (
        estimate(**QWEN, dispatcher=each).breakdown_s.ep for each in ("alltoall", "deepep", "allgather")
    )
    assert plain >= sent / 2 / 50e9
    assert sent / 8 / 2 / 50e9 < fused < plain / 2
    assert gathered > fused


def test_expert_traffic_hides_only_when_it_is_told_to():
    off, on = (estimate(**QWEN, ep_overlap=each) for each in (False, True))
    assert on.breakdown_s.ep < 0.8 * off.breakdown_s.ep
    assert on.memory.allocated_gib > off.memory.allocated_gib


def test_leaving_the_rack_costs():
    def traffic(ep):
        keys = {"ep": ep, "pp": 2, "dispatcher": "hybridep", "routing": "balanced"}
        return estimate(
            model="kimi-k2", hardware="gb300", chips=256, seq_len=4096, batch=4096, **keys
        ).breakdown_s.ep

    assert traffic(128) > 1.25 * traffic(64)


def test_the_fullest_rank_sets_time_and_memory_unless_a_capacity_caps_it():
    even, learned = estimate(**QWEN), estimate(**QWEN | {"routing": None})
    assert learned.recipe["routing"] == "learned"
    assert 1.03 < learned.step_time_s / even.step_time_s < 1.3
    assert learned.memory.allocated_gib > even.memory.allocated_gib
    capped = [
        count_operations(job(**QWEN | {"routing": "learned"}, capacity_factor=each)) for each in (1, 1.5)
    ]
    sent = [each.collective_bytes["all_to_all"] for each in (count_operations(job(**QWEN)), *capped)]
    assert sent[1:] == pytest.approx([sent[0], 1.5 * sent[0]])


def test_graphs_spare_the_host_and_take_memory():
    none, partial, full = (estimate(seq_len=1024, cuda_graphs=each) for each in ("none", "partial", "full"))
    assert none.breakdown_s.launch > partial.breakdown_s.launch > full.breakdown_s.launch
    assert none.memory.allocated_gib < full.memory.allocated_gib


def test_the_three_losses():
    plain, fused, chunked = (
        estimate(framework="fsdp", recompute="full", loss=each).memory
        for each in ("plain", "fused", "chunked")
    )
    assert (plain.peak_moment, plain.alive[0].name) == ("loss", "logits")
    assert plain.alive[0].gib * GIB == pytest.approx(12 * 8192 * 128256, rel=0.02)
    assert plain.allocated_gib > fused.allocated_gib > chunked.allocated_gib


def test_a_loss_that_is_not_parallel_gathers_the_vocabulary():
    split, whole = (count_operations(job(tp=8, loss_parallel=each)) for each in (True, False))
    assert (
        whole.collective_bytes["all_gather"] - split.collective_bytes["all_gather"] == 64 * 8192 * 128256 * 2
    )


def test_recomputing_half_the_layers_lies_halfway():
    none, half, full = estimate(), estimate(recompute_layers=16), estimate(recompute="full")
    assert half.breakdown_s.recompute == pytest.approx(full.breakdown_s.recompute / 2)
    saved = [each.memory.stages[0].activations_gib for each in (none, half, full)]
    assert saved[1] == pytest.approx((saved[0] + saved[2]) / 2)


def test_each_recomputed_module_frees_its_tensors():
    def freed(*modules):
        plain, less = (
            each.memory.stages[0].activations_gib
            for each in (estimate(), estimate(recompute_modules=modules))
        )
        return (plain - less) * GIB / (32 * 8192 * 2)

    assert (freed("norms"), freed("mlp"), freed("attention")) == pytest.approx((2 * 4096, 3 * 14336, 0))


def test_selective_recomputation_in_torchtitan_keeps_every_fp8_matmul():
    def redone(precision):
        titan = {"framework": "torchtitan", "precision": precision}
        return (
            count_operations(job(**titan, recompute="selective")).matmul_flops
            - count_operations(job(**titan)).matmul_flops
        )

    assert redone("fp8") == 0 < redone("bf16")


@pytest.mark.parametrize(
    ("exchange", "kind", "width"),
    [
        ("ring", "send_recv", 3 * 2048 * 3),
        ("all-gather", "all_gather", 2 * 2048 * 4),
        ("all-to-all", "all_to_all", 2 * 10240),
    ],
)
def test_the_bytes_of_each_context_exchange(exchange, kind, width):
    moved = count_operations(job(chips=4, cp=4, zero=0, cp_exchange=exchange)).collective_bytes
    assert moved[kind] == pytest.approx(64 * 32 * 2048 * width * 2)


def test_masked_documents_shorten_attention():
    assert count_operations(job(document_len=1024)).attention_flops == pytest.approx(
        count_operations(job()).attention_flops / 8
    )


def test_a_gradient_all_reduce_takes_its_line_rate():
    slow = estimate(
        chips=16, tp=8, zero=0, batch=16, dp_overlap=False, cluster={"scale_out_gbit_per_chip": 50}
    )
    assert slow.breakdown_s.dp >= 0.642


def test_no_collective_beats_its_link(jobs):
    for each in jobs:
        priced = Price(table_of([each]), fitted_values())
        machine = priced.jobs.machine
        links = machine.up_bandwidth * (2 * machine.axes if machine.torus else 1) + machine.out_bandwidth
        rank = Rank(
            priced.jobs, priced.k, priced.footprint, priced.state, stage_of(priced.jobs, np.array([0]))
        )
        for _, operation in step_operations(rank, (1.0, 1.0)):
            # In a group of two or more, half of the bytes leave the rank. Forwarding sends one copy of k.
            if isinstance(operation, Collective) and np.all(
                operation.route.per_byte * operation.runs.total > 0
            ):
                copies = each.model.moe.top_k * each.layout.etp if operation.axis == "ep" else 1
                assert operation.route.per_byte * links * copies >= 0.5


def test_tied_embeddings_cross_a_pipeline():
    def step(tied):
        shape = {
            "layers": 62,
            "hidden": 5376,
            "ffn": 21504,
            "heads": 32,
            "head_dim": 128,
            "vocab": 262144,
            "tied": tied,
        }
        return estimate(
            model=shape, chips=16, tp=8, pp=2, cluster={"scale_out_gbit_per_chip": 25}
        ).step_time_s

    assert step(True) - step(False) >= 262144 * 5376 / 8 * 4 / (25e9 / 8)


def test_sequence_parallelism_gathers_again_in_the_backward_pass():
    assert estimate(tp=8, sp=True).breakdown_s.tp > 1.05 * estimate(tp=8, sp=False).breakdown_s.tp


def test_megatron_cannot_overlap_tp_in_latent_attention():
    times = {
        estimate(model="deepseek-v2-lite", tp=4, tp_overlap=each).breakdown_s.tp for each in (True, False)
    }
    assert len(times) == 1


def test_torchtitan_reduces_over_replicas_for_every_microbatch():
    moved = count_operations(job(chips=64, batch=512, framework="torchtitan", shard=8)).collective_bytes
    assert moved["all_reduce"] == pytest.approx(8 * 4 * LLAMA_8B / 8, rel=1e-6)


def test_gradients_that_are_not_reduced_each_microbatch_stay_whole():
    each, once = (
        estimate(framework="fsdp", recompute="full", reduce_each_microbatch=value) for value in (True, False)
    )
    assert (once.memory.allocated_gib - each.memory.allocated_gib) * GIB == pytest.approx(
        4 * LLAMA_8B, rel=0.01
    )


def test_a_price_never_depends_on_its_neighbours(jobs):
    together = estimate_jobs(jobs)
    order = random.Random(0).sample(range(len(jobs)), 24)
    for at, among_few in zip(order, estimate_jobs([jobs[at] for at in order]), strict=True):
        for other in (among_few, estimate_job(jobs[at])):
            assert other.step_time_s == pytest.approx(together[at].step_time_s, rel=1e-12)
            peaks = ([stage.allocated_gib for stage in each.memory.stages] for each in (other, together[at]))
            assert next(peaks) == pytest.approx(next(peaks), rel=1e-12)


def test_a_larger_batch_never_shortens_the_step(jobs):
    starved = [
        job(
            "llama-3-70b",
            chips=256,
            tp=4,
            pp=8,
            vpp=vpp,
            batch=batch,
            cluster={"scale_out_gbit_per_chip": gbit},
        )
        for vpp in (2, 5)
        for batch in (8, 16, 32)
        for gbit in (25, 400)
    ]
    doubled = [
        changed(each, workload={"global_batch": 2 * each.workload.global_batch}) for each in jobs + starved
    ]
    before, after = (Price(table_of(some), fitted_values()).step.total for some in (jobs + starved, doubled))
    assert (after > before).all()


def test_the_figures_of_memory_agree(jobs):
    for each, estimated in zip(jobs, estimate_jobs(jobs), strict=True):
        memory = estimated.memory
        assert sum(part.gib for part in memory.alive) == pytest.approx(memory.allocated_gib, abs=1e-4)
        assert estimated.fits == (memory.max_micro_batch >= each.layout.micro_batch)
        assert (
            estimated.fits == (memory.max_seq_len >= each.workload.seq_len) == (memory.fit_probability >= 0.5)
        )
        assert memory.range_gib[0] < memory.needed_gib < memory.range_gib[1]
        assert (memory.verdict == "fits") == (memory.fit_probability >= 0.95)
        assert set(estimated.recipe) == set(Recipe.model_fields)


def test_the_longest_sequence_fits_and_the_next_does_not():
    longest = estimate(tp=2).memory.max_seq_len
    assert estimate(tp=2, seq_len=longest).fits
    assert not estimate(tp=2, seq_len=longest + 128).fits


def test_a_resolved_recipe_states_the_same_job(jobs):
    some = jobs[::4]
    for each, estimated in zip(some, estimate_jobs(some), strict=True):
        again = estimate_job(each.model_copy(update={"recipe": Recipe.parse(estimated.recipe)}))
        assert (again.step_time_s, again.recipe) == (pytest.approx(estimated.step_time_s), estimated.recipe)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dispatcher": "deepep"}, r"recipe\.dispatcher is deepep, but llama-3-8b has no experts"),
        ({"precision": "nvfp4"}, r"nvfp4, which h100 lacks\. Use bf16 or fp16 or fp8"),
        ({"fp8_weights": True}, "use precision fp8"),
        ({"optimizer": "adafactor"}, r"which Megatron lacks\. Use adamw"),
        ({"recompute": "none", "recompute_layers": 4}, "use recompute full"),
        ({"recompute_modules": ["mla_up"]}, r"has no mla_up\. Choose from attention"),
        (QWEN | {"hardware": "l40s", "dispatcher": "hybridep"}, r"l40s lacks\. Use allgather or alltoall"),
    ],
)
def test_a_key_that_cannot_be_had_is_refused_with_what_would_work(keys, message):
    with pytest.raises(InputError, match=message):
        estimate(**keys)


def test_fsdp_without_resharding_keeps_offloaded_weights_gathered():
    def allocated(zero):
        tuning = job(
            "qwen2.5-7b",
            "h100",
            2,
            512,
            2,
            framework="transformers",
            zero=zero,
            lora=16,
            recompute="full",
            offload=["optimizer", "weights"],
        )
        return estimate_job(tuning).memory.allocated_gib

    assert allocated(3) < 7.6e9 * 2 / 2**30 < allocated(2)  # the whole model in 16 bits


def test_selective_recomputation_keeps_what_a_norm_after_the_mlp_needs():
    """torchtitan's own step keeps 0.76 GiB for each of these layers."""
    gemma = job(
        "gemma-3-27b",
        "h100",
        32,
        65536,
        8,
        framework="torchtitan",
        compile=True,
        tp=4,
        cp=2,
        recompute="selective",
    )
    saved = estimate_job(gemma).memory.stages[0].activations_gib
    assert saved / 62 == pytest.approx(0.76, rel=0.05)


def test_torchtitan_keeps_a_rotary_table_in_each_layer():
    """Its own step holds an fp32 table of sequence × 256 for each layer of Llama 3."""
    long = job("llama-3-70b", "h100", 256, 131072, 8, framework="torchtitan", tp=8, cp=4, recompute="full")
    alive = {each.name: each.gib for each in estimate_job(long).memory.alive}
    assert alive["rotary embedding tables"] == pytest.approx(80 * 131072 * 256 * 4 / 2**30)


def test_a_torch_pipeline_accumulates_whole_gradients_on_the_chip_even_with_offload():
    piped = job(batch=64, framework="torchtitan", pp=2, offload=["optimizer", "weights"], recompute="full")
    first = estimate_job(piped).memory.stages[0]
    assert first.gradients_gib * 2**30 == pytest.approx(4 * LLAMA_8B / 2, rel=0.1)


BF16_STATE = {"master_weights": "none", "gradients": "bf16", "optimizer_state": "bf16"}


@pytest.mark.parametrize(
    ("model", "keys", "counted_gib"),
    [
        (
            "llama-3-8b",
            {
                "batch": 16,
                "tp": 2,
                "sp": False,
                "attention": "naive",
                "recompute": "selective",
                "loss": "plain",
            },
            57.0,
        ),
        ("gpt-oss-20b", {"loss": "fused", "routing": "balanced", "offload": ["optimizer", "weights"]}, 32.6),
        ("gemma-3-27b", {"zero": 0, "loss": "fused", **BF16_STATE}, 312.6),
        (
            "qwen3-30b-a3b",
            {"ep": 4, "shard": 4, "recompute": "full", "offload": ["optimizer", "weights"], **BF16_STATE},
            30.5,
        ),
    ],
)
def test_unusual_recipes_peak_as_in_torchtitans_own_step(model, keys, counted_gib):
    """The peaks are those of torchtitan 0.3.0's own step on fake tensors, with torch 2.14.1."""
    keys = {"batch": 32, "zero": 3, "loss": "chunked"} | keys
    peak = estimate_job(job(model, "b200", 8, 4096, framework="torchtitan", **keys)).memory.allocated_gib
    assert peak == pytest.approx(counted_gib, rel=0.05)
