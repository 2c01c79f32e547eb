"""Run MaxText on exports with no TPU and no network: with XLA's TPU compiler (libtpu), or without it."""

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
WITH_LIBTPU = Path(os.environ.get("MESHPLAN_MAXTEXT_PYTHON") or ENVIRONMENTS / "meshplan-libtpu/bin/python")
WITHOUT_LIBTPU = ENVIRONMENTS / "meshplan-jax/bin/python"


@cache
def without_network():
    """A prefix for a command. Where the system allows no new network namespace, only ENVIRONMENT guards."""
    for prefix in (["unshare", "--net"], ["unshare", "--map-root-user", "--net"]):
        if shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


def in_maxtext(arguments, folder, libtpu):
    """The lines that a script prints in MaxText's Python, as they come."""
    python = WITH_LIBTPU if libtpu else WITHOUT_LIBTPU
    assert python.exists(), f"Run python scripts/trainer_envs/build.py {'libtpu' if libtpu else 'jax'} first."
    simulator = [] if libtpu else [HERE / "peers" / "probes" / "simulated_tpus.py"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **ENVIRONMENT}
    command = [*without_network(), python, "-P", *simulator, *arguments]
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


def compile_jobs(jobs, folder, depth, libtpu=True):
    """An answer for each job, one compilation at a time. The probe lists the depths."""
    folders = [write_for_rehearsal(job, folder / str(job.id or index)) for index, job in enumerate(jobs)]
    probe = HERE / "peers" / "probes" / "maxtext_compile_probe.py"
    return map(json.loads, in_maxtext([probe, depth, *folders], folder, libtpu))


def compiled_runs():
    return [Job.parse(json.loads(line)) for line in (DATA / "compiled_runs.jsonl").read_text().splitlines()]
