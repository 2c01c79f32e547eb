"""The command around a trainer's script. A shell script stands in for the trainer's Python."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import job

from meshplan.cli.main import main
from meshplan.estimator.estimate import estimate_job

JOB = job(framework="torchtitan", pp=2, recompute="full")
ANSWER = """echo '{"progress": "building"}'; echo '{chatter'; echo 'more'
echo '{"peak_bytes": 53687091200, "basis": "Live.", "stage": '$MESHPLAN_STAGE', "parts": {"loss": 1}}'"""


def command(folder, script, *more, planned=JOB):
    python = folder / "bin" / "python"
    python.parent.mkdir(exist_ok=True)
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    (folder / "job.json").write_text(json.dumps(planned.to_dict()))
    return ["rehearse", str(folder / "job.json"), "--with-trainer", "--python", str(folder), *more]


def test_the_trainers_peak_stands_beside_the_estimate(tmp_path, capsys):
    assert main(command(tmp_path, ANSWER, "--stage", "1", "--json")) == 0
    out, errors = capsys.readouterr()
    result = json.loads(out)
    assert (result["peak_bytes"], result["stage"], result["refused"]) == (50 * 2**30, 1, None)
    assert result["estimated_bytes"] == round(estimate_job(JOB).memory.stages[1].allocated_gib * 2**30)
    assert "building" in errors
    assert main(command(tmp_path, ANSWER)) == 0
    text = capsys.readouterr().out
    assert all(words in text for words in ("torchtitan 0.3.0", "50.00 GiB", "is within", "Live.")), text


def test_the_script_gets_the_export_the_whole_recipe_and_none_of_our_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    kept = tmp_path / "kept"
    assert main(command(tmp_path, f'cp -r "$3" {kept}; echo "$3$HF_TOKEN" > {kept}/place; {ANSWER}')) == 0
    assert json.loads((kept / "job.json").read_text())["recipe"]["loss"] == "chunked"
    assert "pipeline_parallel_degree 2" in (kept / "launch.sh").read_text()
    place = Path((kept / "place").read_text().strip())
    assert place.name == "export"
    assert not place.parent.exists()


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ("""echo '{"refused": "too few microbatches"}'""", 1, ["torchtitan refuses", "too few microbatches"]),
        (
            "echo \"ModuleNotFoundError: No module named 'x'\" >&2; exit 1",
            2,
            ["named 'x'", "torchtitan==0.3.0"],
        ),
        ("kill -9 $$", 2, ["killed"]),
    ],
)
def test_a_failure_is_one_message(tmp_path, capsys, script, status, words):
    assert main(command(tmp_path, script)) == status
    out, errors = capsys.readouterr()
    assert not out
    assert all(each in errors for each in words), errors


def test_bad_input_is_refused_before_anything_runs(tmp_path, capsys):
    arguments = command(tmp_path, ANSWER)
    for changed, words in [
        ([*arguments, "--stage", "2"], "Use 0 to 1"),
        ([*arguments[:-1], "no/such/python"], "no program"),
        ([each for each in arguments if each != "--with-trainer"], "Add --with-trainer"),
    ]:
        assert main(changed) == 2
        assert words in capsys.readouterr().err
    assert main(command(tmp_path, ANSWER, planned=job(framework="megatron"))) == 2
    assert "torchtitan" in capsys.readouterr().err


def test_an_interrupt_stops_the_trainer_and_torch_is_never_imported(tmp_path):
    script = """echo '{"progress": "'$$' '$3'"}'; exec sleep 600"""
    code = "import sys; sys.modules['torch'] = None; from meshplan.cli.main import start; start()"
    with subprocess.Popen(
        [sys.executable, "-c", code, *command(tmp_path, script)],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        _, trainer, folder = process.stderr.readline().split()
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read().strip(), process.wait()) == ("", 130)
    assert not Path(folder).exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int(trainer), 0)
