"""Runs whose time is that of another job, and causes that name themselves."""

from pathlib import Path

import pytest
from diagnosis.made_up import causes, from_log, megatron_log, noisy
from jobs import job

from meshplan.diagnosis.diagnose import diagnose
from meshplan.estimator.estimate import estimate_job
from meshplan.search.request import PlanRequest
from meshplan.search.winner import fastest
from meshplan.spec.change import changed

INPUTS = Path(__file__).parent / "inputs"
SOUND = job(chips=32, batch=64, framework="torchtitan", recompute="selective", compile=True)
SHORT = job("gpt2", seq_len=4096, batch=256, micro_batch=2)
EXPERTS = job("qwen3-30b-a3b", chips=16, seq_len=4096, ep=8, recipe={"expert_kernels": "grouped"})


def time_of(asked, **edit):
    return estimate_job(changed(asked, **edit)).step_time_s


def slow_log(before, slowdown=2.0, asked=SOUND):
    return from_log(megatron_log(noisy([slowdown * time_of(asked)] * 20), before=before), asked)


def test_the_fastest_layout_at_its_expected_speed_has_no_suspect():
    best = fastest(PlanRequest(model=SOUND.model, cluster=SOUND.cluster, workload=SOUND.workload))
    for factor in (0.9, 1, 1.1):
        result = diagnose(best.job, tokens_per_s=best.estimate.tokens_per_s / factor)
        assert (result.verdict, result.suspects) == ("as expected", ())
        assert result.measured_s == pytest.approx(factor * result.expected_s)


@pytest.mark.parametrize(
    ("cause", "asked", "edit"),
    [
        ("network", SOUND, {"cluster": {"scale_out_gbit_per_chip": 10}}),
        ("network", SOUND, {"cluster": {"scale_out_gbit_per_chip": 1.25}}),
        ("attention-kernel", SHORT, {"stack": {"attention": "naive"}}),
        ("expert-kernels", EXPERTS, {"recipe": {"expert_kernels": "looped"}}),
        ("precision", job(tp=2), {"workload": {"precision": "fp32"}}),
        (
            "overlap",
            job(chips=16, batch=16, cluster={"scale_out_gbit_per_chip": 25}),
            {"stack": {"dp_overlap": False}},
        ),
    ],
)
def test_the_change_behind_a_time_is_named_first(cause, asked, edit):
    result = diagnose(asked, step_time_s=time_of(asked, **edit))
    assert causes(result)[0] == cause
    assert result.suspects[0].explains_s == pytest.approx(result.measured_s - result.expected_s)
    # Where a run is plainly slow, a time alone cannot rule these out.
    assert ({"slow-rank", "data-loading"} <= set(causes(result))) == (result.verdict == "slow")


def test_an_uncommon_network_speed_is_worked_out():
    result = diagnose(SOUND, step_time_s=time_of(SOUND, cluster={"scale_out_gbit_per_chip": 1.9}))
    assert "1.9 Gbit/s a chip" in result.suspects[0].evidence


def test_a_job_that_asks_for_a_slow_kernel_is_told_so():
    asked = changed(SHORT, stack={"attention": "naive"})
    assert causes(diagnose(asked, step_time_s=time_of(asked)))[0] == "attention-kernel"


def test_one_node_has_no_network_to_blame():
    assert "network" not in causes(slow_log("NCCL INFO Using network Socket\n", asked=job(tp=2)))


def test_a_poor_layout_is_the_cause_of_an_expected_time():
    asked = job(chips=32, tp=8, pp=4, batch=4, recompute="full")
    result = diagnose(asked, step_time_s=time_of(asked))
    assert (result.verdict, causes(result)[0]) == ("as expected", "layout")
    assert "layout." in result.suspects[0].fix


def test_a_time_past_the_peak_says_that_the_job_is_wrong():
    result = diagnose(SOUND, step_time_s=time_of(SOUND) / 10)
    assert (result.verdict, "not what ran" in result.summary) == ("faster than expected", True)


@pytest.mark.parametrize(
    ("cause", "line"),
    [
        ("network", "NCCL INFO NET/IB : No device found.\nNCCL INFO NET/Socket : Using [0]eth0:10.0.0.1<0>"),
        ("network", "NCCL INFO Channel 00/0 : 8[0] -> 0[0] [receive] via NET/Socket/0"),
        ("network", "NCCL INFO NET/IB : GPU Direct RDMA Disabled for HCA 0 'mlx5_0'\nUsing network IB"),
        ("allocator", "[titan] WARNING - 46 CUDA memory allocation retries."),
        ("allocator", "[WARNING] 2 pytorch allocator cache flushes since last step. this happens"),
        ("attention-kernel", "UserWarning: Flash attention kernel not used because:"),
        ("attention-kernel", "[DEBUG | DotProductAttention]: Selected backend = UnfusedDotProductAttention"),
        ("recompilation", "torch._dynamo hit config.recompile_limit (8)"),
    ],
)
def test_a_line_that_names_a_cause_is_a_suspect_only_in_a_slow_run(cause, line):
    slow, healthy = slow_log(f"{line} KEY=hunter2\n"), slow_log(f"{line}\n", 1)
    assert (slow.suspects[0].cause, slow.suspects[0].certainty) == (cause, "shown")
    assert "hunter2" not in str(slow.to_dict())
    assert cause not in causes(healthy)
    assert any("shows no cost" in note for note in healthy.notes)


@pytest.mark.parametrize(
    "line",
    [
        "NET/IB : No device found.\nNET/Socket : Using [0]eth0\nNCCL INFO Using network Libfabric",
        "GPU Direct RDMA Disabled for GPU 0 / HCA 3 (distance 8 > 4)\n[send] via NET/IB/0/GDRDMA",
        "num_alloc_retries: 0 | 0 CUDA memory allocation retries",
        "Recompiling function forward in model.py:3",
    ],
)
def test_lines_of_healthy_runs_name_nothing(line):
    assert "shown" not in [each.certainty for each in slow_log(line + "\n").suspects]


@pytest.mark.parametrize(
    ("peak", "words"), [(989e12, None), (1979e12, "with sparsity"), (312e12, "a100"), (495e12, "halves")]
)
def test_a_reported_mfu_is_held_against_the_dense_peak(peak, words):
    rate = SOUND.workload.tokens / 32 / time_of(SOUND)
    flops = 6 * 7.505e9 + 12 * 32 * 4096 * 8192  # torchtitan's count for Llama 3 8B
    lines = (f"step: {n} loss: 2.1 tps: {rate:,.0f}  mfu: {flops * rate / peak:.2%}\n" for n in range(1, 13))
    found = [
        each.evidence for each in from_log("".join(lines), SOUND).suspects if each.cause == "mfu-formula"
    ]
    assert [words in each for each in found] == [True] * bool(words)


def test_half_the_expected_mfu_alone_points_at_the_formula_among_others():
    result = diagnose(SOUND, mfu=estimate_job(SOUND).mfu / 2)
    assert (result.verdict, causes(result)[0]) == ("slow", "mfu-formula")
    assert len(result.suspects) > 1


def test_nccl_tests_convict_or_clear_the_network():
    def with_test(path):
        return diagnose(SOUND, step_time_s=4 * time_of(SOUND), nccl=[path])

    slow = with_test(INPUTS / "nccl_midline_tags.txt").suspects[0]
    assert (slow.cause, slow.certainty, "5.3 GB/s" in slow.evidence) == ("network", "shown", True)
    assert "network" not in causes(with_test(Path(__file__).parents[2] / "examples" / "nccl-tests.txt"))
