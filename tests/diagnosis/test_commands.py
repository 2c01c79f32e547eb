import json
from pathlib import Path

import pytest
from diagnosis.made_up import GEMM, collective, megatron_log, trace
from jobs import job

from meshplan.estimator.estimate import estimate_job

EXAMPLES, INPUTS = Path(__file__).parents[2] / "examples", Path(__file__).parent / "inputs"
JOB, LOG = EXAMPLES / "job.yaml", EXAMPLES / "megatron.log"
SCRIPT = """torchrun --nnodes $NODES --nproc-per-node 8 pretrain_gpt.py --num-layers 32 --hidden-size 4096 \\
  --ffn-hidden-size 14336 --num-attention-heads 32 --group-query-attention --num-query-groups 8 --swiglu \\
  --vocab-size 128256 --untie-embeddings-and-output-weights --seq-length 8192 --global-batch-size 128 \\
  --micro-batch-size 4 --tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer \\
  --bf16 --overlap-grad-reduce --overlap-param-gather --position-embedding-type rope --disable-bias-linear
"""


@pytest.fixture
def write(tmp_path):
    def run(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return run


@pytest.fixture
def calibrate(cli, tmp_path):
    def run(*arguments):
        done = cli("calibrate", *arguments, "-o", tmp_path / "profile.json", "--force")
        return done, None if done.status else json.loads((tmp_path / "profile.json").read_text())

    return run


def test_the_example_log_is_as_expected(cli):
    result = cli("diagnose", JOB, "--log", LOG, "--json").json
    assert (result["verdict"], result["suspects"], result["measured_s"]) == ("as expected", [], 6.4091)
    assert result["expected_s"] == cli("estimate", JOB, "--json").json["step_time_s"]


@pytest.mark.parametrize(
    "speed", [("--step-time", "16"), ("--step-time", "16000ms"), ("--tokens-per-s", "64Ki")]
)
def test_a_speed_may_be_given_in_any_form(cli, speed):
    result = cli("diagnose", JOB, *speed, "--json").json
    assert (result["verdict"], result["measured_s"]) == ("slow", 16)
    assert {"cause", "evidence", "test", "fix"} <= result["suspects"][0].keys()


def test_a_fix_is_in_the_scripts_own_options_and_works(cli, write):
    message = write("oom.txt", "CUDA out of memory. Tried to allocate 896.00 MiB.")
    flags = "--hardware", "h100", "--set", "NODES=2", "--json"
    assert not cli("check", write("run.sh", SCRIPT), *flags).json["estimate"]["fits"]
    fix = cli("diagnose", write("run.sh", SCRIPT), "--log", message, *flags).json["suspects"][0]["fix"]
    added = " ".join(edit[4:] for edit in fix.split(". ")[0].split(", ") if edit.lower().startswith("set --"))
    after = cli("check", write("run.sh", f"{SCRIPT.strip()} {added}\n"), *flags).json["estimate"]
    assert after["fits"]
    assert f"{after['memory']['allocated_gib']:.1f} GiB" in fix


def test_traces_by_pattern_by_folder_and_in_a_report(cli, write, tmp_path):
    def step(rank):
        return [(GEMM, 1 + rank), collective(1.1 - rank, 20, (0, 1))]

    files = [write(*trace(step(rank), rank=rank, world=2)) for rank in (0, 1)]
    result = cli("diagnose", "--trace", *files, "--json").json
    assert [each["busy_s"] for each in result["devices"]] == pytest.approx([8.4, 8.4])
    assert cli("diagnose", "--trace", tmp_path, "--json").json == result
    done = cli("diagnose", "--trace", *files, "--report", tmp_path / "report.html")
    assert "1. slow-rank (shown by the evidence, would explain 1.00 s a step)" in done.out
    assert "Steps over time" in (tmp_path / "report.html").read_text()
    assert "already exists" in cli("diagnose", "--trace", *files, "--report", tmp_path / "report.html").err


def test_logs_by_folder_and_a_message_without_its_flag(cli, write, tmp_path):
    write("stdout.log", megatron_log([7] * 5))
    assert cli("diagnose", "--log", tmp_path, "--json").json["measured_s"] == 7
    for before in ([], [JOB]):
        result = cli("diagnose", *before, EXAMPLES / "out-of-memory.txt", "--json").json
        assert result["verdict"] == "out of memory"


def test_a_report_shows_a_files_name_as_text(cli, write, tmp_path):
    cli("diagnose", JOB, "--log", write("<i>.log", megatron_log([7, 7, 7])), "--report", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert ("&lt;i&gt;.log" in page, "Measured beside expected" in page) == (True, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([JOB], "nothing to diagnose"),
        (["--step-time", 3], "nothing to compare"),
        ([JOB, "--step-time", 3, "--tokens-per-s", 3], "Give one of them"),
        ([JOB, "--step-time", "soon"], "--step-time"),
        ([JOB, "--log", JOB], "no step times"),
        ([JOB, "--log", LOG, "--batch", 256], "global_batch 128, but the job has 256"),
        ([JOB, "--trace", LOG], "not a profiler trace"),
        ([JOB, "--log", LOG, "--model", "gpt2"], "for launch files"),
        ([JOB, EXAMPLES / "tiny.yaml", "--log", LOG], "cannot both be the job"),
    ],
)
def test_refusals(cli, arguments, message):
    done = cli("diagnose", *arguments)
    assert (done.status, message in done.err) == (2, True), done.err


@pytest.mark.parametrize(
    "arguments",
    [("--log", LOG, "--job", JOB), ("--nccl", EXAMPLES / "nccl-tests.txt"), ("--runs", JOB)],
)
def test_calibrate_refuses_measurements_of_another_chip(calibrate, arguments):
    done, _ = calibrate(*arguments, "--hardware", "b200")
    assert (done.status, "h100" in done.err, "b200" in done.err) == (2, True, True)


def test_calibrate_uses_every_log(calibrate, write):
    ran = write("job.json", json.dumps(job(batch=128, cp=2).to_dict()))
    _, profile = calibrate("--log", INPUTS / "bridge.log", "--log", INPUTS / "swift.log", "--job", ran)
    assert [run["measured"] for run in profile["runs"]] == [
        {"step_time_s": 12.78, "peak_memory_gib": pytest.approx(65.19, abs=0.01), "memory_kind": "allocated"},
        {"step_time_s": 13, "peak_memory_gib": 70, "memory_kind": "reserved"},
    ]
    other = write(
        "other.json", json.dumps(job(batch=128, seq_len=4096, tp=4, framework="nanotron").to_dict())
    )
    _, profile = calibrate("--log", LOG, "--job", JOB, "--log", INPUTS / "nanotron.log", "--job", other)
    assert [run["measured"]["step_time_s"] for run in profile["runs"]] == [6.4091, 11.5]


def test_calibrate_takes_a_scripts_chips_as_check_does(calibrate, write):
    log = write("train.log", megatron_log([estimate_job(job(chips=32, batch=128, tp=2)).step_time_s] * 5))
    _, profile = calibrate(
        "--log", log, "--job", write("run.sh", SCRIPT), "--hardware", "h100", "--chips", 32
    )
    assert profile["runs"][0]["cluster"]["chips"] == 32


def test_calibrate_reads_rows_with_rank_tags_inside_them(calibrate):
    (link,) = calibrate("--nccl", INPUTS / "nccl_midline_tags.txt")[1]["links"]
    assert (link["nodes"], link["bus_bandwidth"]) == (4, pytest.approx(5.3e9, rel=0.005))
