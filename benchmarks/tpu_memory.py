"""Our memory estimates against XLA's TPU compiler, on the jobs of catalog/data/compiled_runs.jsonl.

With --fresh or --again it compiles, about ten CPU-seconds a job, in the libtpu environment of
scripts/trainer_envs/build.py. It then prints the new rows after the score.
"""

import argparse
import json
import random
import sys
import tempfile
from itertools import groupby
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from jobs import request
from tpu_compiler import compile_jobs, compiled_runs

from meshplan.catalog.hardware import chip_of
from meshplan.catalog.tpu_slices import devices_per_chip
from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_job
from meshplan.formatting import GIB
from meshplan.search.rank import search
from meshplan.spec.job import Job
from meshplan.trainers.presets import with_recipe

DENSE = ("llama-2-13b", "llama-3.2-3b", "llama-3.1-70b", "qwen3-14b", "qwen2.5-7b", "mistral-nemo-12b")
DENSE += ("gemma-2-27b", "gemma-3-4b", "phi-4", "olmo-3-7b", "mistral-large-123b")
EXPERTS = (
    "mixtral-8x7b",
    "mixtral-8x22b",
    "qwen3-30b-a3b",
    "qwen3-235b-a22b",
    "deepseek-v2-lite",
    "gpt-oss-20b",
)
CHIPS = ("tpu-v5p", "tpu-v6e", "tpu-v4", "tpu-v5e", "tpu-v7")
SURELY_FITS = 0.97  # of a chip's memory. Above it, only the whole compilation gives XLA's verdict


def top_plans(seed, count):
    """The winners of random searches. They lean on the model's errors, as a winner takes all that fits."""
    draw, found = random.Random(seed).choice, []
    while len(found) < count:
        model, chips = draw(EXPERTS if len(found) % 3 == 2 else DENSE), draw((16, 32, 64, 128))
        sizes = (
            CHIPS[len(found) % len(CHIPS)],
            chips,
            draw((2048, 4096, 8192, 16384)),
            chips * draw((2, 4, 8)),
        )
        try:
            plans = search(request(model, *sizes, trainers=["maxtext"], top=1)).plans
        except InputError:
            continue
        name = f"xla-{seed}-{len(found) + 1:02}-{model}"
        found += [plan.job.model_copy(update={"id": name}) for plan in plans if plan.estimate.fits]
    return found


def row_of(job, answer, key):
    """The job with XLA's figure for one chip, or None if it was refused for another reason than memory."""
    refusal, size = answer.get("refused"), answer.get("buffer_bytes")
    if refusal and "Ran out of memory" not in refusal:
        print(f"{job.id}: {refusal}", file=sys.stderr)
        return None
    gib = size and round(size * devices_per_chip(chip_of(job.cluster)) / GIB, 2)
    measured = (
        {"oom": True} if refusal else {"peak_memory_gib": gib, "memory_kind": "allocated", "oom": False}
    )
    source = {"key": key, "project": "xla-compiled", "compiled": True}
    source["as_published"] = refusal or f"MaxText 0.2.5, libtpu 0.0.46: buffers of {size} bytes on a device"
    source |= {"also_gib": {"needed": gib}} if refusal and gib else {}
    return Job.parse(with_recipe(job).to_dict() | {"measured": measured, "source": source})


def compiled(jobs, keys):
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        for job, key, answer in zip(
            jobs, keys, list(compile_jobs(jobs, Path(first), "buffers")), strict=True
        ):
            chip = chip_of(job.cluster)
            size = (answer.get("buffer_bytes") or 0) * devices_per_chip(chip)
            if "refused" not in answer and size > SURELY_FITS * chip.hbm_bytes:
                (answer,) = compile_jobs([job], Path(second), "code")
            if row := row_of(job, answer, key):
                yield row


def score(runs):
    for key, group in groupby(runs, key=lambda run: run.source.key):
        errors, false_fits, tight, false_refusals, refused = [], 0, 0, 0, 0
        for run in group:
            estimate, theirs = estimate_job(run), run.measured.peak_memory_gib
            ours = estimate.memory.allocated_gib
            errors += [abs(ours / theirs - 1)] if theirs else []
            refused += run.measured.oom
            false_fits += run.measured.oom and estimate.memory.verdict == "fits"
            tight += run.measured.oom and estimate.memory.verdict == "tight"
            false_refusals += not run.measured.oom and not estimate.fits
            print(f"{run.id:58} {ours:7.1f} GiB, XLA {f'{theirs:.1f}' if theirs else 'refuses'}")
        print(
            f"{key}: median error {median(errors):.1%} and worst {max(errors):.0%} on {len(errors)} jobs, "
            f"{false_refusals} of which we call out of memory. "
            f"Of {refused} refused jobs, we say that {false_fits} fit and {tight} are tight.\n"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fresh", type=int, metavar="SEED", help="compile the top plans of random searches")
    parser.add_argument("--count", type=int, default=15, help="of those searches")
    parser.add_argument("--again", action="store_true", help="compile the shipped jobs again")
    asked, runs = parser.parse_args(), compiled_runs()
    if asked.fresh is not None:
        runs = list(
            compiled(top_plans(asked.fresh, asked.count), [f"xla-top-plans-{asked.fresh}"] * asked.count)
        )
    elif asked.again:
        runs = list(compiled(runs, [run.source.key for run in runs]))
    score(runs)
    if asked.again or asked.fresh is not None:
        print("\n".join(json.dumps(run.to_dict(), separators=(",", ":")) for run in runs))
