"""Faults that other estimators have had. Those in counting FLOPs are with the models' tests."""

from dataclasses import asdict

import pytest
from jobs import job, request

from meshplan.catalog.hardware import hardware_named
from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_job
from meshplan.search.rank import search

GIB = 2**30
LLAMA_8B = 8_030_261_248
SHAPE_8B = {"layers": 32, "hidden": 4096, "ffn": 14336, "heads": 32, "kv_heads": 8, "head_dim": 128}


def stage(at=0, **keys):
    return estimate_job(job(**keys)).memory.stages[at]


def test_mfu_is_shown_under_both_conventions():
    estimate = estimate_job(job("llama-2-7b"))
    assert estimate.mfu == pytest.approx(estimate.tokens_per_s * 46.1e9 / (8 * 989e12), rel=1e-3)
    assert estimate.mfu_unmasked == pytest.approx(estimate.tokens_per_s * 52.5e9 / (8 * 989e12), rel=1e-3)


def test_the_h100_peak_is_the_dense_one():
    assert hardware_named("h100").bf16_flops == 989e12


def test_an_80_gb_h100_has_less_than_its_79_65_gib_to_give():
    assert hardware_named("h100").hbm_bytes / GIB == pytest.approx(79.65, abs=0.005)
    assert 76 < estimate_job(job()).memory.capacity_gib < 79


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, 18), ({"bf16_gradients": True}, 16), ({"framework": "torchtitan"}, 16)],
)
def test_bytes_per_parameter_follow_the_trainer(keys, expected):
    held = stage(zero=0, **keys)
    state = held.weights_gib + held.gradients_gib + held.optimizer_gib
    assert state * GIB / LLAMA_8B == pytest.approx(expected)


def test_zero_3_holds_far_more_than_its_shard_of_the_state():
    sharded_state = 16 * LLAMA_8B / 512 / GIB
    held = stage(chips=512, batch=512, framework="torchtitan", recompute="full")
    assert held.allocated_gib > 10 * sharded_state


def test_the_unchunked_loss_costs_about_7_gib():
    """Its logits and the gathered head are all the buffers there are at that peak."""
    held = stage(framework="torchtitan", year=2025, compile=True)
    assert held.buffers_gib == pytest.approx(7, abs=1)


def test_expert_weights_are_divided_by_ep_and_etp_and_their_state_by_the_expert_dp():
    experts, rest = 32 * 8 * 3 * 4096 * 14336, 46_702_792_704 - 32 * 8 * 3 * 4096 * 14336
    held = stage(model="mixtral-8x7b", chips=64, tp=4, ep=8, etp=2)
    assert held.weights_gib * GIB == pytest.approx(2 * (experts / 16 + rest / 4), rel=1e-3)
    assert held.optimizer_gib * GIB == pytest.approx(12 * (experts / 16 / 4 + rest / 4 / 16), rel=1e-3)


def test_moe_activations_follow_top_k_expert_width_and_shared_experts():
    def saved(**moe):
        shape = SHAPE_8B | {"vocab": 128, "moe": {"experts": 16, "top_k": 2, "expert_ffn": 1024} | moe}
        return stage(model=shape, ep=8, routing="balanced").activations_gib * GIB / (32 * 8192)

    # A gated MLP saves three 2-byte vectors of its width, and each routed copy of a token its input.
    assert saved(expert_ffn=2048) - saved() == pytest.approx(2 * 6 * 1024)
    assert saved(shared_ffn=512) - saved() == pytest.approx(6 * 512)
    assert saved(top_k=3) - saved() == pytest.approx(6 * 1024 + 2 * 4096)


def test_norms_are_replicated_under_tp():
    norms = 65 * 4096
    assert stage(tp=8).weights_gib * GIB == pytest.approx(2 * ((LLAMA_8B - norms) / 8 + norms), rel=1e-9)


def test_tp_8_by_dp_2_crosses_nodes():
    def dp_seconds(gbit, **keys):
        cluster = {"scale_out_gbit_per_chip": gbit}
        return estimate_job(job(cluster=cluster, dp_overlap=False, **keys)).breakdown_s.dp

    assert dp_seconds(50, chips=16, tp=8) > 5 * dp_seconds(400, chips=16, tp=8)
    assert dp_seconds(50, chips=8, tp=4) == dp_seconds(400, chips=8, tp=4)


def test_80_layers_on_32_stages_keep_every_layer_and_pay_for_the_fullest():
    uneven, even = (estimate_job(job("llama-3-70b", chips=pp, pp=pp, batch=256)) for pp in (32, 40))
    assert sum(each.layers for each in uneven.memory.stages) == 80
    assert max(each.layers for each in uneven.memory.stages) == 3
    assert uneven.breakdown_s.attention == pytest.approx(1.5 * even.breakdown_s.attention)


def test_28_heads_refuse_tp_8_and_name_the_degrees_that_work():
    with pytest.raises(InputError, match=r"28 heads.*1, 2, 4\."):
        job("qwen2.5-7b", tp=8)


def test_a_search_never_changes_the_batch():
    plans = search(request(chips=24, batch=42, top=20)).plans
    assert {plan.job.workload.global_batch for plan in plans} == {42}
    assert {plan.job.layout.dp * plan.job.layout.micro_batch * plan.job.microbatches for plan in plans} == {
        42
    }


def test_an_unknown_key_is_refused_with_the_nearest():
    with pytest.raises(InputError, match=r"layout\.microbatch\. Did you mean micro_batch"):
        job(layout={"microbatch": 2})


def test_measurements_never_influence_an_estimate():
    told = job(measured={"step_time_s": 1.0, "oom": True}, source={"key": "bloom-fp16"})
    assert asdict(estimate_job(told)) == asdict(estimate_job(job()))


@pytest.mark.parametrize(
    ("chips", "ep", "note"),
    [
        (2304, 64, "uses 64 of a rack's 72 chips, so the job needs 36 racks"),
        (256, 128, "No published run does"),
    ],
)
def test_groups_that_do_not_fill_nvlink_racks_are_pointed_out(chips, ep, note):
    assert note in " ".join(estimate_job(job("kimi-k2", "gb300", chips, 4096, chips, ep=ep)).notes)
    assert "rack" not in " ".join(estimate_job(job("kimi-k2", "gb300", chips, 4096, chips, ep=8)).notes)
