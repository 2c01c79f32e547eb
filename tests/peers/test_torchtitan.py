"""torchtitan's own code builds, shards and trains what we export. benchmarks/torchtitan.py has more."""

import json

import pytest
from jobs import job, request, sample_jobs
from launching import run_launch
from peers.torchtitan_runs import PYTHON, faults_of, run_probe, trained
from torchtitan_jobs import STRUCTURES, small

from meshplan.catalog.models import model_named
from meshplan.handoff.export import export_files, write_export
from meshplan.handoff.launch import parse_launch
from meshplan.handoff.trainer_rehearsal import rehearse_with_trainer
from meshplan.launch_files.config_format import Given
from meshplan.launch_files.splits import split_of
from meshplan.readers.logs import read_log
from meshplan.search.rank import search
from meshplan.trainers.presets import recipe_of
from meshplan.trainers.torchtitan.shipped import SHIPPED

pytestmark = pytest.mark.peers

SCHEDULES = {
    "1f1b": "Schedule1F1B",
    "gpipe": "ScheduleGPipe",
    "interleaved": "ScheduleInterleaved1F1B",
    "zero-bubble": "ScheduleInterleavedZeroBubble",
    "zbv": "ScheduleZBVZeroBubble",
    "dualpipe": "ScheduleDualPipeV",
}
SEARCHES = [
    ("llama-3-8b", "h100", 64, 8192, 256, "bf16"),
    ("llama-3.2-3b", "h200", 24, 6144, 96, "fp8"),
    ("deepseek-v2-lite", "a100-80gb", 32, 4096, 128, "bf16"),
]


def tiny(name, chips=2, batch=2, **keys):
    return job(small(model_named(name)), "h100", chips, 256, batch, framework="torchtitan", **keys)


def expected(planned):
    facts = {
        **dict(planned.layout),
        **dict(planned.workload),
        **dict(planned.stack),
        **dict(recipe_of(planned)),
    }
    return facts | {
        "chips": planned.cluster.chips,
        "stages": list(split_of(planned)),
        "schedule": SCHEDULES[planned.layout.schedule],
        "params": planned.model.params,
        "offload": list(facts["offload"]),
    }


def test_it_reads_exports_and_its_own_configurations_as_we_do(tmp_path):
    jobs, launches = [tiny(name) for name in STRUCTURES], []
    for details in SEARCHES:
        asked = request(*details, trainers=["torchtitan"], top=1)
        jobs += [search(asked).plans[0].job, *sample_jobs(asked, 2, 0)]
    for index, each in enumerate(jobs):
        write_export(export_files(each), tmp_path / str(index), force=False)
        launches.append(vars(run_launch(tmp_path / str(index) / "launch.sh")))
    for name in (name for name in SHIPPED if "hybridep" not in name):  # which needs DeepEP to be built
        module = next(each for each in ("llama3", "qwen3", "deepseek_v3", "gpt_oss") if each in name)
        command = f"--nnodes 2 --nproc_per_node 8 -m torchtitan.train --module {module} --config {name}"
        jobs.append(parse_launch(f"torchrun {command}", "train.sh", Given(cluster={"hardware": "b200"})).job)
        launches.append({"arguments": command.split(), "environment": {"PROBE_PARSE_ONLY": "1"}})
    (tmp_path / "cases.json").write_text(json.dumps(launches))
    run_probe("torchtitan_probe.py", "cases.json", "answers.json", folder=tmp_path)
    for each, answer in zip(jobs, json.loads((tmp_path / "answers.json").read_text()), strict=True):
        assert answer == {key: expected(each).get(key) for key in answer}, each


def test_exports_train_as_on_one_rank(tmp_path):
    pipeline = {"pp": 2, "vpp": 2, "first_stage_less": 0, "last_stage_less": 0}
    jobs = [
        tiny("gemma-3-27b", batch=1, cp=2, document_len=64, optimizer_state="bf16"),
        tiny("deepseek-v3", ep=2, recompute="selective"),
        tiny("llama-3-8b", **pipeline, recompute_layers=1),
    ]
    assert not list(faults_of(jobs, tmp_path))


def test_calibrate_reads_the_log_of_twenty_steps(tmp_path):
    planned = tiny("llama-3-8b", chips=1, batch=1)
    (answer,) = trained([planned], tmp_path, steps=20)
    reading = read_log(answer["log"], planned)
    assert (reading.trainer, reading.steps) == ("torchtitan", 19)


def test_a_rehearsal_holds_twelve_bytes_of_state_for_each_sharded_parameter():
    model = model_named("llama-3-8b").model_copy(update={"layers": 2})
    planned = job(model, chips=64, batch=128, framework="torchtitan", tp=2, compile=True, recompute="full")
    rehearsal = rehearse_with_trainer(planned, PYTHON)
    state = rehearsal.parts["weights"] + rehearsal.parts["optimizer state"]
    assert state == pytest.approx(12 * model.params / 64, rel=0.001)
    assert rehearsal.peak_bytes == sum(rehearsal.parts.values()) > 2 * state
