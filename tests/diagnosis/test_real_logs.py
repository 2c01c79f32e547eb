"""What real logs hold besides steps: timestamps, crashes, restarts and an unfinished end."""

import gzip
from datetime import datetime, timedelta

import pytest
from diagnosis.made_up import causes, from_log, megatron_log
from jobs import job

from meshplan.diagnosis.diagnose import diagnose
from meshplan.readers.stream import Text

JOB = job(tp=2, micro_batch=1)
OOM = "CUDA out of memory. Tried to allocate 896.00 MiB.\n"


def stamp(seconds):
    return datetime(2026, 1, 1) + timedelta(seconds=seconds)


def stamped_megatron(clock):
    return "".join(
        f" [{stamp(clock(n)):%F %T}] iteration {n}/ 99 | elapsed time per iteration (ms): 8200.0 |\n"
        + "saving checkpoint at iteration\n" * (n % 20 == 0)
        for n in range(1, 100)
    )


def test_a_pause_that_megatrons_timer_leaves_out_shows_in_its_timestamps():
    result = from_log(stamped_megatron(lambda n: 8.2 * n + 120 * ((n - 1) // 20)))
    (pauses,) = result.suspects
    assert result.measured_s == 8.2
    assert pauses.explains_s == pytest.approx(4 * 120 / 98, rel=0.02)
    assert "Every 20 steps" in pauses.evidence
    assert "checkpoint" in pauses.evidence


@pytest.mark.parametrize("clock", [lambda n: 8.2 * n, lambda n: 0, lambda n: 60 * n])
def test_timestamps_show_no_pause_where_there_is_none_or_they_are_not_the_runs(clock):
    result = from_log(stamped_megatron(clock))
    assert (causes(result), {time for _, time in result.steps}) == ([], {8.2})


def test_torchtitan_without_a_job_is_timed_by_its_timestamps():
    lines = (f"[titan] {stamp(4 * n):%F %T},100 - step: {n}  loss: 2.1  tps: 9,000 \n" for n in range(1, 9))
    assert from_log("".join(lines)).measured_s == pytest.approx(4)


@pytest.mark.parametrize(
    ("cause", "line"),
    [
        ("too-large", "alloc.h:102 NCCL WARN Cuda failure 2 'out of memory'"),
        ("too-large", "RuntimeError: Triton Error [CUDA]: out of memory"),
        ("too-large", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        ("host-memory", "failed (exitcode: -9) local_rank: 0 (pid: 122) of binary: python"),
        ("host-memory", "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."),
    ],
)
def test_other_libraries_run_out_of_memory_in_their_own_words(cause, line):
    result = from_log(line)
    assert (result.verdict, causes(result), result.suspects[0].certainty) == (
        "out of memory",
        [cause],
        "likely",
    )


@pytest.mark.parametrize("before", ["docker run --oom-kill-disable\n", OOM])
def test_a_run_that_went_on_did_not_fail(before):
    result = from_log(megatron_log([5] * 30, before=before))
    assert (result.verdict, result.measured_s) == ("unknown", 5)
    assert any("out-of-memory error" in note for note in result.notes) == (before == OOM)


def test_another_ranks_steps_after_the_error_are_no_recovery():
    assert from_log(megatron_log([5] * 30) + OOM + megatron_log([5] * 30)).verdict == "out of memory"


@pytest.mark.parametrize(
    ("ending", "note"),
    [("Watchdog caught collective operation timeout: WorkNCCL", "hang"), ("(exitcode: -9)", "SIGKILL")],
)
def test_a_crash_is_pointed_out(ending, note):
    assert note in from_log(megatron_log([5] * 30) + ending).notes[0]


def test_a_gzip_that_is_still_being_written_gives_what_it_has():
    result = from_log(gzip.compress(megatron_log([5] * 30).encode())[:-12])
    assert (result.measured_s, "unfinished" in result.notes[0]) == (5, True)


def test_a_message_from_a_smaller_device_than_the_jobs_says_so():
    message = OOM.strip() + " GPU 0 has a total capacity of 23.65 GiB of which 312.50 MiB is free."
    assert "smaller than the job's chip" in from_log(message, JOB).suspects[0].evidence


def test_tokens_a_second_for_one_chip_is_pointed_out():
    assert f"give {8000 * JOB.cluster.chips}." in diagnose(JOB, tokens_per_s=8000).notes[0]


def test_nccl_tests_need_no_step_time_and_a_link_that_the_job_hardly_uses_is_no_suspect(shared):
    path = shared / "cluster-logs" / "nccl" / "h100_10node_multi.txt"
    tests, ran = [Text("nccl.txt", path.read_text())], job(chips=16, batch=128, tp=2)
    assert any("all_gather over 80 chips" in note for note in diagnose(ran, nccl=tests).notes)
    assert "network" not in causes(diagnose(ran, nccl=tests, step_time_s=15))
