"""The real trainers parse what we export. Build their environments with scripts/trainer_envs/build.py."""

import json
import os
import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
from jobs import sample_jobs
from launching import run_launch

from meshplan.catalog.models import model_named
from meshplan.handoff.export import export_files, write_export
from meshplan.handoff.launch import parse_launch
from meshplan.launch_files.config_format import Given
from meshplan.search.rank import search
from meshplan.search.request import PlanRequest
from meshplan.spec.job import Job
from meshplan.spec.stages import chunk_layers
from meshplan.trainers.registry import EXPORT_TARGETS
from meshplan.trainers.torchtitan.shipped import SHIPPED

pytestmark = pytest.mark.peers

HERE = Path(__file__).parent
ENVIRONMENTS = runpy.run_path(str(HERE.parents[1] / "scripts" / "trainer_envs" / "build.py"))["ROOT"]
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
}
SEED = int(os.environ.get("MESHPLAN_PEER_SEED", 0))
SAMPLES = int(os.environ.get("MESHPLAN_PEER_SAMPLES", 1))  # times the usual number of layouts
# A search's top plans and sampled layouts. torchtitan builds and shards each model, which takes longer.
COUNTS = {
    "torchtitan": (1, 3),
}
# Model, GPU, chips, sequence length, batch and precision.
SEARCHES = [
    ("llama-3-8b", "h100", 64, 8192, 256, "bf16"),
    ("llama-3.2-3b", "h200", 24, 6144, 96, "fp8"),
    ("qwen3-30b-a3b", "h100", 128, 4096, 512, "bf16"),
    ("deepseek-v2-lite", "b200", 32, 4096, 128, "fp8"),
    ("qwen2.5-7b", "a100-80gb", 64, 131072, 16, "bf16"),
]
SCHEDULES = {
    "1f1b": "Schedule1F1B",
    "gpipe": "ScheduleGPipe",
    "interleaved": "ScheduleInterleaved1F1B",
    "zero-bubble": "ScheduleInterleavedZeroBubble",
    "zbv": "ScheduleZBVZeroBubble",
    "dualpipe": "ScheduleDualPipeV",
}
# One preset of each structure that torchtitan builds, cut to a few layers.
TITAN_SHAPES = ("qwen3-0.6b", "mixtral-8x7b", "deepseek-v3")


@dataclass
class Case:
    kind: str
    job: Job
    answer: dict | None = None


def searched_jobs(trainer):
    top, samples = COUNTS[trainer]
    for name, gpu, chips, seq_len, batch, precision in SEARCHES:
        request = PlanRequest.parse(
            {
                "model": model_named(name),
                "cluster": {"hardware": gpu, "chips": chips},
                "workload": {
                    "seq_len": seq_len,
                    "global_batch": batch,
                    "precision": precision if precision in EXPORT_TARGETS[trainer].precisions else "fp16",
                },
                "trainers": [trainer],
                "top": top,
            }
        )
        yield from (plan.job for plan in search(request).plans)
        yield from sample_jobs(request, samples * SAMPLES, SEED)


def plain_job(trainer, model):
    return Job.parse(
        {
            "model": model,
            "cluster": {"hardware": "h100", "chips": 8},
            "workload": {"seq_len": 1024, "global_batch": 16},
            "layout": {"recompute": "full"},
            "stack": {"framework": trainer},
        }
    )


def cases_for(trainer):
    cases = [Case("layout", job) for job in searched_jobs(trainer)]
    if trainer == "torchtitan":
        models = [model_named(name).model_copy(update={"layers": 4}) for name in TITAN_SHAPES]
        cases += [Case("shape", plain_job(trainer, model)) for model in models]
    return cases


def ask(trainer, launches, folder):
    python = ENVIRONMENTS / "meshplan-torch" / "bin" / "python"
    assert python.exists(), "Run python scripts/trainer_envs/build.py first."
    (folder / "cases.json").write_text(json.dumps(launches))
    done = subprocess.run(
        [python, HERE / "probes" / f"{trainer}_probe.py", "cases.json", "answers.json"],
        cwd=folder,
        env={"PATH": os.environ["PATH"], "HOME": str(folder), **OFFLINE},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "answers.json").read_text())


def answered(trainer, folder):
    cases, launches = cases_for(trainer), []
    for index, case in enumerate(cases):
        write_export(export_files(case.job), folder / str(index), force=False)
        started = run_launch(folder / str(index) / "launch.sh")
        launches.append({"arguments": started.arguments, "environment": started.environment})
    for case, answer in zip(cases, ask(trainer, launches, folder), strict=True):
        case.answer = answer
    return cases


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """For each trainer, a function that gives its cases. Two trainers work at a time."""
    wanted = os.environ.get("MESHPLAN_PEER_TRAINERS", "torchtitan").split()
    with ThreadPoolExecutor(2) as pool:
        yield {name: pool.submit(answered, name, tmp_path_factory.mktemp(name)).result for name in wanted}


def expected(job):
    layout, model = job.layout, job.model
    less = layout.first_stage_less, layout.last_stage_less
    sharded = layout.shard * layout.cp > 1 or job.stack.framework != "fsdp"
    return {
        **dict(layout),
        **dict(job.workload),
        "chips": job.cluster.chips,
        "zero": layout.zero if sharded else 0,
        "stages": chunk_layers(model.layers, layout.pp * layout.vpp, *less),
        "schedule": SCHEDULES[layout.schedule],
        "tp_overlap": job.stack.tp_overlap,
        "compile": job.stack.compile,
        "params": model.params,
        "widths": [model.hidden, model.heads, model.vocab, model.moe.experts if model.moe else 1],
    }


def described(job):
    return f"{job.model.name} on {job.cluster.chips} chips, {job.workload.precision}, {job.layout.to_dict()}"


@pytest.mark.parametrize("trainer", COUNTS)
def test_the_trainer_accepts_each_export_and_reads_the_same_job(answers, trainer):
    cases, faults = answers[trainer](), []
    for case in cases:
        wanted = expected(case.job)
        wrong = {
            key: (value, wanted[key]) for key, value in case.answer.items() if wanted.get(key, value) != value
        }
        if wrong or "refused" in case.answer:
            faults.append(f"{described(case.job)}\n{case.answer.get('refused') or wrong}")
    print(f"{trainer}: {len(cases)} exports")
    assert len(cases) >= 12
    assert not faults, f"{len(faults)} of {len(cases)}:\n" + "\n\n".join(faults[:8])


def test_our_table_of_torchtitans_configurations_is_true(tmp_path):
    names = [name for name in SHIPPED if not name.endswith(("mxfp8", "hybridep"))]
    modules = [next(m for m in ("llama3", "qwen3", "deepseek_v3", "gpt_oss") if m in name) for name in names]
    commands = [
        f"--nnodes 2 --nproc_per_node 8 -m torchtitan.train --module {module} --config {name}"
        for module, name in zip(modules, names, strict=True)
    ]
    launches = [
        {"arguments": command.split(), "environment": {"PROBE_PARSE_ONLY": "1"}} for command in commands
    ]
    for command, answer in zip(commands, ask("torchtitan", launches, tmp_path), strict=True):
        job = parse_launch(f"torchrun {command}", "train.sh", Given(cluster={"hardware": "h100"})).job
        wanted = expected(job)
        assert answer == {key: wanted.get(key) for key in answer}, command
