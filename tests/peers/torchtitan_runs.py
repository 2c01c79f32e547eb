"""Train small jobs with torchtitan's own Trainer, each beside the same model on one rank."""

import json
import os
import runpy
import subprocess
from pathlib import Path

from meshplan.handoff.export import export_files, write_export
from meshplan.spec.job import Job
from meshplan.trainers.presets import with_recipe

HERE = Path(__file__).parent
ENVIRONMENTS = runpy.run_path(str(HERE.parents[1] / "scripts" / "trainer_envs" / "build.py"))["ROOT"]
PYTHON = os.environ.get("MESHPLAN_TORCHTITAN_PYTHON", str(ENVIRONMENTS / "meshplan-torch" / "bin" / "python"))


def run_probe(name, *arguments, folder, python=PYTHON, **environment):
    offline = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "HOME": str(folder), "PATH": os.environ["PATH"]}
    command = [python, HERE / "probes" / name, *arguments]
    done = subprocess.run(command, cwd=folder, env=offline | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def trained(jobs, folder, steps=2, python=PYTHON):
    """For each job its `losses`, gradient `norms`, `recomputed` layers and `log`, or why it was `refused`."""
    places = [folder / str(index) for index in range(len(jobs))]
    for job, place in zip(jobs, places, strict=True):
        write_export(export_files(job), place, force=False)
        (place / "job.json").write_text(json.dumps(with_recipe(job).to_dict()))
    run_probe("torchtitan_steps.py", *places, folder=folder, python=python, PROBE_STEPS=str(steps))
    return [json.loads((place / "answer.json").read_text()) | {"log": place / "log.txt"} for place in places]


def on_one_rank(job):
    """With none of the export's own switches. All sequences are alike, so the batch does not matter."""
    workload = job.workload.to_dict() | {"global_batch": 1, "precision": "bf16"}
    return Job.parse(
        {
            "model": job.model,
            "cluster": {"hardware": "h100", "chips": 1},
            "workload": workload,
            "stack": {"framework": "torchtitan"},
            "recipe": {"loss": "plain", "cuda_graphs": "none", "routing": job.recipe.routing},
        }
    )


def faults_of(jobs, folder, python=PYTHON):
    """A sentence for each job that is refused, or that trains otherwise than on one rank."""
    references = list(dict.fromkeys(map(on_one_rank, jobs)))
    answers = dict(zip(jobs + references, trained(jobs + references, folder, python=python), strict=True))
    for job in jobs:
        ours, theirs = answers[job], answers[on_one_rank(job)]
        if fault := ours.get("refused") or theirs.get("refused") or _difference(job, ours, theirs):
            parts = job.workload.precision, job.layout.to_dict(), job.stack.to_dict(), job.recipe.to_dict()
            yield f"{job.model.name} in {ours['log'].parent}: {parts}\n{fault}"


def _difference(job, ours, theirs):
    """The first step is compared, as rounding then sends tokens to other experts."""
    slack = 0.05 if job.recipe.routing == "balanced" or job.workload.precision == "fp8" else 0.02
    if ours["losses"][-1] >= ours["losses"][0]:
        return f"The loss does not fall: {ours['losses']}"
    for key in ("losses", "norms"):
        if abs(ours[key][0] / theirs[key][0] - 1) > slack:
            return f"{key} are {ours[key]}, but on one rank {theirs[key]}"
    if job.recipe.recompute_layers not in (None, ours["recomputed"]):
        return f"{ours['recomputed']} layers are recomputed"
    return None
