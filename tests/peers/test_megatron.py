"""Megatron's own code checks, builds and trains what we export, with stand-ins for GPU kernels.

Build its environment with scripts/trainer_envs/build.py. MESHPLAN_PEER_SAMPLES multiplies the sample.
"""

import json
import os
import re
import runpy
import subprocess
from pathlib import Path
from statistics import median

import pytest
from jobs import job, request
from launching import run_launch
from megatron_jobs import random_jobs

from meshplan.catalog.models import model_named, model_names
from meshplan.estimator.estimate import estimate_job
from meshplan.formatting import GIB
from meshplan.handoff.export import export_files, unexportable, write_export
from meshplan.launch_files.splits import split_of
from meshplan.readers.logs import read_log
from meshplan.search.rank import search
from meshplan.spec.model import Model

pytestmark = pytest.mark.peers

HERE = Path(__file__).parent
ENVIRONMENTS = runpy.run_path(str(HERE.parents[1] / "scripts" / "trainer_envs" / "build.py"))["ROOT"]
SEED = int(os.environ.get("MESHPLAN_PEER_SEED", 0))
SAMPLES = int(os.environ.get("MESHPLAN_PEER_SAMPLES", 1))
CASES_A_PROCESS = 20 if SAMPLES > 1 else 1000  # Megatron keeps some memory of each model that it has trained
SEARCHES = [
    (("llama-3-8b", "h100", 64, 8192, 256, "bf16"), {}),
    (("qwen2.5-7b", "a100-80gb", 64, 131072, 16, "bf16"), {}),
    (("deepseek-v3", "gb300", 256, 4096, 4096, "mxfp8"), {}),
    (("kimi-k2", "gb200", 1024, 4096, 8192, "nvfp4"), {"optimizer": "muon"}),
]
# One preset for each kind of block.
KINDS = (
    *("llama-3-8b", "gpt2", "mistral-7b", "gemma-3-4b", "olmoe-1b-7b", "qwen3-30b-a3b", "gpt-oss-20b"),
    *("deepseek-v3", "deepseek-v3.2", "glm-5.2", "qwen3.5-35b-a3b", "llama-4-maverick"),
    *("minimax-m2.5", "nemotron-h-56b", "nemotron-3-ultra-550b-a55b"),
)


def shortened(name, layers=8):
    """The preset's first layers, with at most 16 experts."""
    model = model_named(name)
    shape = model.to_dict() | {"layers": layers}
    shape |= {"mixers": model.mixer_pattern[:layers], "feed_forwards": model.feed_forward_pattern[:layers]}
    shape.pop("window_layers", None)
    if moe := shape.get("moe"):
        shape["moe"] = {key: value for key, value in moe.items() if key != "dense_layers"}
        shape["moe"] |= {"experts": min(moe["experts"], 16), "top_k": min(moe["top_k"], 4)}
    return Model.parse(shape)


def ask(cases, folder):
    """Each case is a job, and the probe's orders for it."""
    python, launches = ENVIRONMENTS / "meshplan-torch" / "bin" / "python", []
    assert python.exists(), "Run python scripts/trainer_envs/build.py first."
    for index, (each, orders) in enumerate(cases):
        write_export(export_files(each), folder / str(index), force=False)
        started = run_launch(folder / str(index) / "launch.sh")
        environment = started.environment | {f"PROBE_{name}": str(value) for name, value in orders.items()}
        launches.append({"arguments": started.arguments, "environment": environment})
    (folder / "cases.json").write_text(json.dumps(launches))
    done = subprocess.run(
        [python, HERE / "probes" / "megatron_probe.py", "cases.json", "answers.json"],
        cwd=folder,
        env={"PATH": os.environ["PATH"], "HOME": str(folder), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "answers.json").read_text())


def described(each):
    parts = (each.workload, each.layout, each.stack, each.recipe)
    stated = {key: value for part in parts for key, value in part if key in part.model_fields_set}
    return f"{each.model.name} on {each.cluster.chips} {each.cluster.hardware}: {stated}"


def fault_in(each, answer):
    layout = each.layout
    wanted = {
        **dict(layout),
        **dict(each.workload),
        "chips": each.cluster.chips,
        "shard": layout.shard if layout.zero else None,
        "sp": layout.sp and layout.tp > 1,
        "tp_overlap": each.stack.tp_overlap and layout.tp > 1,
        "stages": split_of(each),
        "params": each.model.params + each.model.mtp_params,
    }
    wrong = {key: (value, wanted[key]) for key, value in answer.items() if wanted.get(key, value) != value}
    return answer.get("refused") or wrong


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """By group, each job with Megatron's answer. A process serves many, as starting it is slow."""
    kinds = [shortened(name) for name in KINDS]
    searches = [request(*where, **recipe, trainers=["megatron"], top=SAMPLES) for where, recipe in SEARCHES]
    presets = [
        model for model in map(model_named, model_names()) if not unexportable(model, "megatron", 1024)
    ]
    tiny = {"layers": 2, "hidden": 4, "ffn": 4, "heads": 1, "vocab": 4}  # its own narrow copy
    groups = {
        "top plans": ({"STEPS": 1}, [plan.job for each in searches for plan in search(each).plans]),
        "random recipes": ({"STEPS": 1}, list(random_jobs(kinds, len(kinds) * SAMPLES, SEED, tries=30))),
        "kinds of block": ({"COUNT": 1}, [job(model, seq_len=1024) for model in kinds]),
        "presets": ({}, [job(model, seq_len=1024, batch=16, recompute="full") for model in presets]),
        "log": ({"STEPS": 20}, [job(tiny, chips=1, seq_len=4, batch=1)]),
    }
    cases = [(each, orders) for orders, jobs in groups.values() for each in jobs]
    given = (
        answer
        for start in range(0, len(cases), CASES_A_PROCESS)
        for answer in ask(cases[start : start + CASES_A_PROCESS], tmp_path_factory.mktemp("megatron"))
    )
    return {name: [(each, next(given)) for each in jobs] for name, (_, jobs) in groups.items()}


@pytest.mark.parametrize(
    ("group", "least", "proof"),
    [
        ("top plans", 4, "log"),
        ("random recipes", 12, "log"),
        ("kinds of block", 15, "params"),
        ("presets", 90, "tp"),
    ],
)
def test_megatron_runs_each_export_as_the_same_job(answers, group, least, proof):
    faults = [
        f"{described(each)}\n{fault}" for each, answer in answers[group] if (fault := fault_in(each, answer))
    ]
    assert not faults, f"{len(faults)} of {len(answers[group])}:\n" + "\n\n".join(faults[:8])
    assert sum(bool(answer[proof]) for _, answer in answers[group]) == len(answers[group]) >= least


@pytest.fixture
def presets(answers):
    """Those that Megatron's formulas know."""
    return [
        (each, answer) for each, answer in answers["presets"] if not (each.model.mamba or each.model.sparse)
    ]


def test_flops_agree_with_megatron(presets):
    """Megatron counts a sliding window as full attention, and leaves the router out."""
    compared = [(each.model, answer) for each, answer in presets if (each.model.window or 1024) >= 1024]
    assert len(compared) >= 35
    for model, answer in compared:
        ours = model.flops_per_token(1024) + model.mtp_flops_per_token(1024)
        assert ours == pytest.approx(answer["flops_per_token"], rel=0.01), model.name


def test_weights_gradients_and_optimizer_state_agree_with_megatron(presets):
    compared = [(each, answer) for each, answer in presets if not each.model.linear_attention]
    assert len(compared) >= 35
    for each, answer in compared:
        stage = estimate_job(each).memory.stages[0]
        ours = (stage.weights_gib + stage.gradients_gib + stage.optimizer_gib) * GIB
        positions = (each.model.positions or 0) * each.model.hidden * (6 + 12 / 8)  # which it leaves out
        assert ours == pytest.approx(answer["state_bytes"] + positions, rel=0.01), each.model.name


def test_calibrate_reads_the_log_of_twenty_steps(answers, tmp_path):
    [(each, answer)] = answers["log"]
    logged = [float(ms) / 1000 for ms in re.findall(r"per iteration \(ms\): ([\d.]+)", answer["log"])]
    (tmp_path / "train.log").write_text(answer["log"])
    reading = read_log(tmp_path / "train.log", each)
    assert len(logged) == 20
    assert reading.steps >= 10
    assert reading.step_time_s == pytest.approx(median(logged[-reading.steps :]), rel=0.2)
