import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import job

import meshplan
from meshplan.catalog.constants import CONSTANTS_FILE
from meshplan.cli.main import COMMANDS

EXAMPLE = Path(__file__).parents[2] / "examples" / "job.yaml"
RUNS = CONSTANTS_FILE.with_name("runs.jsonl")
SMALL = ["llama-3-8b", "--hardware", "h100", "--seq-len", 8192]
PLAN = ["plan", *SMALL, "--chips", 16, "--batch", 64]
PROGRAM = [sys.executable, "-m", "meshplan"]


def test_plan_prints_layouts_days_and_the_reason(cli):
    done = cli(*PLAN, "--tokens", "1T", "--price", "2")
    for expected in ("tokens/s", "MFU", "bottleneck", "wins", "80% interval", "1T tokens take", "chip-hours"):
        assert expected in done.out


def test_the_winner_written_as_a_job_gives_the_same_numbers(cli, tmp_path):
    planned = cli(*PLAN, "-o", tmp_path / "job.json", "--json").json["plans"][0]["estimate"]
    estimated = cli("estimate", tmp_path / "job.json", "--json").json
    assert estimated["step_time_s"] == pytest.approx(planned["step_time_s"], rel=1e-12)
    assert estimated["memory"]["reserved_gib"] == pytest.approx(planned["memory"]["reserved_gib"], rel=1e-12)


def test_batch_tokens_are_whole_sequences(cli):
    asked = ["plan", *SMALL, "--chips", 16, "--json", "--batch-tokens"]
    assert cli(*asked, "512Ki").json["plans"][0]["job"]["workload"]["global_batch"] == 64
    assert "Use 3997696 or 4005888" in cli(*asked, "4M").err


def test_nothing_fitting_is_exit_1_with_the_nearest_miss(cli):
    done = cli(
        "plan",
        "llama-3.1-405b",
        "--hardware",
        "h100",
        "--chips",
        8,
        "--seq-len",
        8192,
        "--batch",
        8,
        "--json",
    )
    assert (done.status, json.loads(done.out)["plans"]) == (1, [])
    assert "nearest miss" in done.err


@pytest.mark.parametrize(
    ("chips", "expected"), [("16,32", [16, 32]), ("256,512", [256, 512]), ("8,16,1024", [8, 16, 1024])]
)
def test_several_chip_counts_give_a_table(cli, chips, expected):
    rows = cli("plan", *SMALL, "--batch", 1024, "--chips", chips, "--json").json["clusters"]
    assert [row["chips"] for row in rows] == expected


def test_a_thousands_comma_is_one_count(cli):
    assert "on 1,024 h100" in cli("plan", *SMALL, "--batch", 1024, "--chips", "1,024").out


def test_a_deadline_picks_a_cluster_or_says_that_none_does(cli, tmp_path):
    asked = ["plan", *SMALL, "--hardware", "b200", "--batch", 64, "--tokens", "100B", "--days"]
    answer = cli(*asked, 5, "--report", tmp_path / "report.html").out
    assert "To finish in 5 days, the smallest and cheapest is" in answer
    assert "these break even: b200 at $" in answer
    assert "b200" in (tmp_path / "report.html").read_text()
    assert cli(*asked, 0.01).status == 1


def test_each_chip_can_have_its_own_price(cli):
    asked = [*PLAN, "--hardware", "b200", "--tokens", "1T", "--json", "--price"]
    rows = cli(*asked, "h100=2,B200=5").json["clusters"]
    assert [row["run"]["cost"] / row["run"]["chip_hours"] for row in rows] == pytest.approx([2, 5])
    assert "no price for b200" in cli(*asked, "h100=2").err


def test_flags_override_a_job_file(cli):
    assert "dp4 tp4" in cli("estimate", EXAMPLE, "--tp", 4).out


def test_estimate_takes_a_model_with_flags_and_writes_a_trace(cli, tmp_path):
    trace = tmp_path / "trace.json"
    done = cli("estimate", *SMALL, "--chips", 4, "--batch", 8, "--pp", 4, "--trace", trace, "--json")
    assert len(done.json["memory"]["stages"]) == 4
    assert sum(event["ph"] == "X" for event in json.loads(trace.read_text())["traceEvents"]) == 4 * 8 * 2


def test_a_bad_line_gives_its_error_and_the_rest_go_on(cli, tmp_path):
    good = job(id="good").to_dict()
    no_fp8 = job(id="old", hardware="a100-80gb", precision="fp8").to_dict()
    (tmp_path / "jobs.jsonl").write_text(
        "\n".join(map(json.dumps, [good | {"id": 1, "layot": {}}, no_fp8, good]))
    )
    done = cli("estimate", tmp_path / "jobs.jsonl", "--json")
    lines = [json.loads(line) for line in done.out.splitlines()]
    assert [(line["id"], "error" in line) for line in lines] == [(1, True), ("old", True), ("good", False)]
    assert done.status == 2


def test_every_published_run_is_priced(cli):
    done = cli("estimate", RUNS, "--json")
    assert (done.status, done.out.count("step_time_range_s")) == (0, len(RUNS.read_text().splitlines()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "lama-3-8b", *PLAN[2:]], "llama-3-8b"),
        (["plan", *SMALL, "--batch", 8], "--chips is missing"),
        ([*PLAN, "--hardware", "h10"], "Did you mean h100"),
        ([*PLAN, "--price", 2], "Add --tokens"),
        ([*PLAN, "--tp", 3], "use one of 1, 2, 4, 8, 16"),
        ([*PLAN, "--override", "hbm_bandwith=2T"], "Did you mean hbm_bandwidth"),
        ([*PLAN, "--batch-tokens", "1Mi"], "Give one of them"),
        (["estimate", "missing.yaml"], "does not exist"),
        (["validate", EXAMPLE], "has no measurement"),
    ],
)
def test_bad_input_is_exit_2_with_one_message(cli, arguments, message):
    done = cli(*arguments)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err


def test_validate_labels_the_published_runs_as_in_sample(cli, tmp_path):
    assert cli("validate", "--report", tmp_path / "report.html").out.startswith("In sample")
    assert "Predicted against measured" in (tmp_path / "report.html").read_text()


def test_users_text_is_not_markup(cli, tmp_path):
    named = job().to_dict()
    named["model"]["name"] = "[bold]x[/nope]"
    (tmp_path / "job.json").write_text(json.dumps(named))
    assert "[bold]x[/nope]" in cli("estimate", tmp_path / "job.json").out


@pytest.mark.parametrize("interrupt", [False, True], ids=["closed pipe", "ctrl-c"])
def test_an_early_end_is_quiet(interrupt):
    with subprocess.Popen(
        [*PROGRAM, "estimate", RUNS, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        if interrupt:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read().strip() == b""
    assert process.returncode != 0


def test_an_ascii_console_gets_plain_stand_ins(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    printed = subprocess.run([*PROGRAM, *map(str, PLAN)], capture_output=True, check=True).stdout.decode()
    assert "64 x 8,192 tokens a step" in printed
    assert "?" not in printed


def test_planning_imports_nothing_heavy():
    code = "import sys; from meshplan.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, PLAN)], capture_output=True, text=True, check=True
    )
    assert not {"scipy", "torch", "plotly", "fastapi", "huggingface_hub"} & set(done.stdout.split())


def test_the_api_gives_what_the_command_gives(cli):
    ranking = meshplan.plan("llama-3-8b", hardware="h100", chips=16, seq_len="8Ki", batch=64)
    printed = cli(*PLAN, "--tokens", "1T", "--json").json
    assert ranking.to_dict()["plans"] == printed["plans"]
    assert meshplan.training_run(ranking.plans[0], tokens="1T").to_dict() == printed["run"]
    assert meshplan.estimate(EXAMPLE).to_dict() == cli("estimate", EXAMPLE, "--json").json
    assert repr(ranking).splitlines()[1].startswith("1. <Plan ")


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_each_command_gives_its_help_and_refuses_an_unknown_flag(cli, command):
    helped, refused = (cli(*command.split(), flag) for flag in ("--help", "--no-such-flag"))
    assert (helped.status, refused.status) == (0, 2)
    assert "Usage" in helped.out


@pytest.mark.parametrize("command", ["plan", "estimate", "check", "fit"])
def test_a_missing_argument_is_bad_input(cli, command):
    done = cli(command)
    assert (done.status, "Missing argument" in done.err) == (2, True)
