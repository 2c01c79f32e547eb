"""Measuring the jobs one after another, within a time budget."""

import json
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

from meshplan.engine.launch import RankFailedError, World, launch
from meshplan.files import write_text
from meshplan.launch_files.scripts import ALLOCATOR
from meshplan.spec.job import Job, Measured, Source

from .steps import TIMED_STEPS, WARM_UP_STEPS, measure

_JOB_SHARE = 0.25  # of the budget, so that a job that hangs leaves time for others


class OutOfTimeError(Exception):
    """Not a TimeoutError, which the standard library's waiting would swallow as an OSError."""


def measure_all(jobs: Sequence[Job], world: World, path: Path, budget_s: float, *, force: bool) -> list[Job]:
    """The rows that were measured. The file is whole after each, so an interruption loses only one job."""
    rows, deadline = list[Job](), time.monotonic() + budget_s
    for place, job in enumerate(jobs):
        if (left := deadline - time.monotonic()) <= 0:
            print(f"The time is up, with {len(jobs) - place} jobs not started. Raise --minutes for those.")
            break
        print(f"{place + 1}/{len(jobs)} {job.id}: ", end="", flush=True)
        allowed = min(left, _JOB_SHARE * budget_s)
        try:
            with _time_limit(allowed):
                measured = launch(partial(measure, job), world)
        except OutOfTimeError:
            print(f"no row, as it was stopped after {allowed:.3g} s. Raise --minutes.")
        except RankFailedError as error:
            print(f"no row. {error}")
        else:
            print(_in_words(measured))
            rows.append(job.model_copy(update={"measured": measured, "source": _source(job)}))
            lines = "".join(json.dumps(row.to_dict()) + "\n" for row in rows)
            write_text(path, lines, force=force or len(rows) > 1)
    return rows


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise OutOfTimeError

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _in_words(measured: Measured) -> str:
    if measured.oom:
        return "out of memory"
    peak = f", {measured.peak_memory_gib:.1f} GiB allocated" if measured.peak_memory_gib else ""
    return f"{measured.step_time_s:.3g} s a step{peak}"


def _source(job: Job) -> Source:
    trainer = "transformers" if job.stack.framework == "transformers" else "engine"
    packages = ["torch", *["transformers"] * (trainer != "engine"), *["peft"] * bool(job.recipe.lora)]
    software = [f"{name} {version(name)}" for name in packages]
    software += [f"{name}={os.environ.get(name, '')}" for name in ALLOCATOR]
    method = f"Random weights and tokens; the median of {TIMED_STEPS} steps, after {WARM_UP_STEPS} more"
    return Source(
        key=f"measure-gpu-{trainer}", project="measure-gpu", note=f"{method}; {', '.join(software)}"
    )
