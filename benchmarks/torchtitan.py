"""torchtitan's own Trainer on top plans and a seeded sample: python benchmarks/torchtitan.py [COUNT [SEED]].

Each job is shrunk and trained on gloo, and then rehearsed at full size beside its estimate.
First run `python scripts/trainer_envs/build.py torchtitan`, or name a Python in MESHPLAN_TORCHTITAN_PYTHON.
"""

import os
import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from jobs import request
from peers.torchtitan_runs import ENVIRONMENTS, faults_of
from torchtitan_jobs import random_jobs, shrunk

from meshplan.formatting import GIB
from meshplan.handoff.trainer_rehearsal import rehearse_with_trainer
from meshplan.search.describe import layout_text
from meshplan.search.rank import search
from meshplan.trainers.refusal import refusal

PYTHON = os.environ.get(
    "MESHPLAN_TORCHTITAN_PYTHON", str(ENVIRONMENTS / "meshplan-torchtitan" / "bin" / "python")
)
SEARCHES = [
    ("llama-3-8b", "h100", 64, 8192, 256, "bf16"),
    ("llama-3-70b", "h100", 256, 8192, 512, "fp8"),
    ("qwen3-30b-a3b", "h100", 64, 4096, 512, "bf16"),
    ("gpt-oss-20b", "b200", 32, 8192, 128, "bf16"),
    ("gemma-3-27b", "h100", 32, 65536, 8, "bf16"),
]


def main(count=11, seed=0):
    jobs = [search(request(*each, trainers=["torchtitan"], top=1)).plans[0].job for each in SEARCHES]
    jobs += random_jobs(count, seed)
    small = [each for each in map(shrunk, jobs) if not refusal(each, "torchtitan")]
    with tempfile.TemporaryDirectory() as folder:
        faults = list(faults_of(small, Path(folder), PYTHON))
    print(
        *faults, f"{len(small) - len(faults)} of {len(small)} shrunk jobs train as on one rank.", sep="\n\n"
    )
    errors = []
    for job in jobs:
        result = rehearse_with_trainer(job, PYTHON)
        if result.peak_bytes:
            errors.append(result.estimated_bytes / result.peak_bytes - 1)
        outcome = result.refused or f"{result.peak_bytes / GIB:.1f} GiB, estimate {errors[-1]:+.1%}"
        print(f"{job.model.name}, {layout_text(job)}: {outcome}", flush=True)
    print(
        f"Median error of the estimate: {median(map(abs, errors)):.1%} on {len(errors)} of {len(jobs)} jobs."
    )
    return bool(faults) or len(errors) < len(jobs)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
