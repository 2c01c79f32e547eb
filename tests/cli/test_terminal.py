"""What a newcomer meets: a narrow terminal, help, and natural mistakes."""

import re
import sys
from pathlib import Path

import pytest

from meshplan.cli.main import COMMANDS

EXAMPLES = Path(__file__).parents[2] / "examples"
ON = "llama-3-8b --hardware h100 --chips 16"
WORK = "--seq-len 8192 --batch 64"


def words(text):
    """Without the rules and bars, whose length follows the width, or the search's own time."""
    return sorted(re.sub(r"\x1b\[[\d;]*m|[─█▏]|Priced .*", "", text).split())


@pytest.mark.parametrize(
    "command",
    [
        f"plan {ON} {WORK} --tokens 1T",
        f"plan llama-3-8b --hardware gb200,tpu-v5p --chips 1,16,64 {WORK} --tokens 1T",
        f"plan {ON} {WORK} --pp 2 --tp 2 --vpp 2 --last-stage-less 1 --recompute selective",
        f"estimate {ON} {WORK} --pp 8",
        "model",
        "hardware",
        "budget --flops 1e23",
        "roofline llama-3-70b --hardware h100 --batch-tokens 4Mi --dp 64 --tp 8",
    ],
)
def test_80_columns_cut_no_word_and_only_sources_run_over(cli, monkeypatch, command):
    piped = cli(*command.split()).out
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    narrow = cli(*command.split()).out
    assert words(narrow) == words(piped)
    lines = re.sub(r"\x1b\[[\d;]*m", "", narrow).partition("Nearest published run")[0].splitlines()
    assert [line for line in lines if len(line) > 80] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_a_short_flag_and_no_switch_seems_to_take_a_value(cli, command):
    shown = cli(command, "-h")
    assert (shown.status, "Usage" in shown.out, "<bool>" in shown.out) == (0, True, False)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("plan gpt2", "--hardware, --chips, --seq-len and --batch are missing"),
        ("estimate gpt2 --hardware h100 --batch 8", "--chips and --seq-len are missing"),
        ("plan {}/job.yaml", "is a job, not a model. Give it to `meshplan estimate`"),
        ("plan {}/maxtext-llama2-70b.sh", "Give it to `meshplan check`"),
        ("estimate {}/maxtext-llama2-70b.sh", "Give it to `meshplan check`"),
        (
            "estimate {}/job.yaml --trainer megatron-lm",
            "Unknown trainer 'megatron-lm'. Did you mean megatron",
        ),
    ],
)
def test_a_natural_mistake_is_told_the_way(cli, command, message):
    refused = cli(*(word.format(EXAMPLES) for word in command.split()))
    assert refused.status == 2
    assert message in refused.err


@pytest.mark.parametrize(
    ("work", "warning"),
    [
        ("--seq-len 8k --batch 64", "meshplan: --seq-len 8k is 8,000 tokens. For 8,192, write 8Ki.\n"),
        (
            "--seq-len 8Ki --batch 4M",
            "meshplan: --batch is in sequences: a step is 32.8B tokens. See --batch-tokens.\n",
        ),
        ("--seq-len 8Ki --batch 64", ""),
    ],
)
def test_a_likely_slip_of_units_is_obeyed_with_a_warning(cli, work, warning):
    done = cli("estimate", *ON.split(), *work.split(), "--json")
    assert (done.status, done.err) == (0, warning)


def test_a_trace_that_is_refused_is_the_only_message(cli, tmp_path):
    flags = ["--pp", 2, "--trainer", "deepspeed", "--seq-len", 128, "--batch", "1Mi"]
    refused = cli("estimate", *ON.split()[:-1], 2, *flags, "--trace", tmp_path / "t.json")
    assert (refused.status, refused.out, refused.err.count("\n")) == (2, "", 1)


def test_roofline_takes_the_batch_as_its_siblings_do(cli):
    common = ("roofline", "llama-3-8b", "--hardware", "h100", "--dp", 16, "--json")
    assert cli(*common, *WORK.split()).json == cli(*common, "--batch-tokens", "512Ki").json


def test_export_takes_the_trainer_as_its_siblings_do(cli, tmp_path):
    assert cli("export", EXAMPLES / "job.yaml", "--trainer", "maxtext", "-o", tmp_path).status == 2
    done = cli("export", EXAMPLES / "job.yaml", "--trainer", "megatron", "-o", tmp_path, "--json")
    assert done.json["trainer"] == "megatron"


def test_help_starts_with_what_most_plans_need_and_cuts_no_flag_short(cli):
    text = cli("plan", "--help").out
    assert re.findall(r"^  (--[\w-]+)", text, re.M)[:4] == ["--hardware", "--chips", "--seq-len", "--batch"]
    assert "--no-reduce-each-microbatch" in text
    assert "..." not in cli("--help").out.partition("Commands:")[2]
