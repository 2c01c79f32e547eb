"""Run XLA's TPU compiler on exports, with no TPU and no network."""

import json
import os
import runpy
import shutil
import subprocess
from functools import cache
from pathlib import Path

from meshplan.catalog.shipped import DATA
from meshplan.handoff.export import export_files, write_export
from meshplan.spec.job import Job
from meshplan.trainers.maxtext.rehearsal import ENVIRONMENT
from meshplan.trainers.presets import with_recipe

HERE = Path(__file__).parent
ENVIRONMENTS = runpy.run_path(str(HERE.parent / "scripts" / "trainer_envs" / "build.py"))["ROOT"]
PYTHON = Path(os.environ.get("MESHPLAN_MAXTEXT_PYTHON") or ENVIRONMENTS / "meshplan-jax" / "bin" / "python")


@cache
def without_network():
    """A prefix for a command. Where the system allows no new network namespace, only ENVIRONMENT guards."""
    for prefix in (["unshare", "--net"], ["unshare", "--map-root-user", "--net"]):
        if shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


def in_maxtext(arguments, folder):
    """The lines that a script prints in MaxText's Python, as they come."""
    assert PYTHON.exists(), "Run python scripts/trainer_envs/build.py first."
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **ENVIRONMENT}
    command = [*without_network(), PYTHON, *arguments]
    with (
        (folder / "errors.txt").open("w") as errors,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=errors
        ) as started,
    ):
        yield from started.stdout
    assert started.returncode == 0, (folder / "errors.txt").read_text()[-3000:]


def write_for_rehearsal(job, folder):
    write_export(export_files(job), folder, force=False)
    (folder / "job.json").write_text(json.dumps(with_recipe(job).to_dict()))
    return folder


def compile_jobs(jobs, folder, depth):
    """An answer for each job, one compilation at a time. The probe lists the depths."""
    folders = [write_for_rehearsal(job, folder / str(job.id or index)) for index, job in enumerate(jobs)]
    probe = HERE / "peers" / "probes" / "maxtext_compile_probe.py"
    return map(json.loads, in_maxtext([probe, depth, *folders], folder))


def compiled_runs():
    return [Job.parse(json.loads(line)) for line in (DATA / "compiled_runs.jsonl").read_text().splitlines()]
