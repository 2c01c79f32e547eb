"""What the Why view's diagrams draw: shards, pipeline schedules, and the way from ideal to estimate."""

from dataclasses import asdict, dataclass

from meshplan.cost.simulator import simulate
from meshplan.errors import InputError
from meshplan.formatting import seconds
from meshplan.roofline.gap import gap, jobs_like, runnable
from meshplan.roofline.mixed import STEP
from meshplan.roofline.notation import in_symbols, quantity
from meshplan.roofline.sharding import SHARDINGS, Sharding, Step
from meshplan.roofline.symbols import DP
from meshplan.roofline.walk import Walk
from meshplan.spec.job import Job, Schedule, Workload
from meshplan.spec.model import Model
from meshplan.spec.profile import Profile

MAX_DRAWN = 2048  # stages × microbatches
_SCHEDULES: tuple[Schedule, ...] = ("gpipe", "1f1b", "zero-bubble")


def listing(sharding: Sharding) -> dict[str, object]:
    def step(each: Step) -> dict[str, object]:
        return {
            "text": each.text,
            "over": each.over and each.over.key,
            "bytes": each.bytes and in_symbols(each.bytes),
            "blocking": each.blocking,
            "avoidable": each.avoidable,
        }

    return {
        "arrays": {
            name: [
                {
                    "size": axis.size.key,
                    "split": axis.split and axis.split.key,
                    "text": in_symbols(axis.local),
                }
                for axis in axes
            ]
            for name, axes in sharding.arrays.items()
        },
        "forward": [step(each) for each in sharding.forward],
        "backward": [step(each) for each in sharding.backward],
    }


def local_shapes(scheme: str, walk: Walk) -> dict[str, str]:
    """Alone, DP and FSDP have every chip."""
    scope = walk.scopes["all" if scheme in ("dp", "fsdp") else "split"]
    return {
        name: " × ".join(quantity(scope[axis.local], "") for axis in axes)
        for name, axes in SHARDINGS[scheme].arrays.items()
    }


@dataclass(frozen=True)
class Gantt:
    """Time is in slots: a forward pass, an input gradient and a weight gradient take one each."""

    slots: int
    stages: int
    bubble: str
    in_flight: int
    events: list[tuple[int, str, int, int, int]]  # stage, kind, microbatch, start, end


def gantt_charts(pp: int, microbatches: int) -> dict[str, Gantt]:
    if pp * microbatches > MAX_DRAWN:
        raise InputError(
            f"{pp:,} stages × {microbatches:,} microbatches are too many to draw. "
            f"Keep the product within {MAX_DRAWN:,}; the figures in the text still hold."
        )
    slot = [1.0] * pp
    timelines = {
        schedule: simulate(schedule, pp, 1, microbatches, slot, slot, slot) for schedule in _SCHEDULES
    }
    return {
        schedule: Gantt(
            slots=round(timeline.duration_s),
            stages=pp,
            bubble=quantity(timeline.bubble_share, "share"),
            in_flight=max(timeline.peak_in_flight),
            events=[
                (e.rank, e.kind, e.microbatch, round(e.start_s), round(e.end_s)) for e in timeline.events
            ],
        )
        for schedule, timeline in timelines.items()
    }


@dataclass(frozen=True)
class GapFigure:
    notes: list[str]
    fits: bool
    ideal: str
    estimate: str
    interval: str
    factor: str
    mfu: str
    rows: list[tuple[str, float, str]]  # key, seconds, and those as text; they sum to the estimate


def gap_figure(walk: Walk, model: Model, workload: Workload, profile: Profile | None) -> GapFigure:
    from meshplan.estimator.estimate import estimate_jobs
    from meshplan.estimator.result import Estimate
    from meshplan.search.describe import layout_text

    def merit(pair: tuple[Job, Estimate]) -> tuple[bool, float]:
        _, estimate = pair
        return not estimate.fits, estimate.step_time_s if estimate.fits else estimate.memory.reserved_gib

    priced = runnable(workload, round(walk.scopes["split"][DP]))
    scope = walk.scopes["split"].but(batch_tokens=float(priced.tokens))
    jobs = jobs_like(scope, model, walk.hardware, priced)
    job, estimate = min(zip(jobs, estimate_jobs(jobs, profile), strict=True), key=merit)
    found = gap(scope, model, asdict(estimate.breakdown_s))
    times = {"ideal_math": found.ideal_math_s, "ideal_wait": found.ideal_wait_s, **found.causes_s}
    notes = [f"Priced as {job.stack.framework}, {layout_text(job)}."]
    if priced != workload:
        notes.append(
            f"Each group needs whole sequences, so both sides use {priced.global_batch:,} of "
            f"{priced.seq_len:,} tokens."
        )
    if job.microbatches > 1:
        notes.append(
            f"The batch is taken in {job.microbatches:,} microbatches, and each gathers the weights anew."
        )
    return GapFigure(
        notes=notes,
        fits=estimate.fits,
        ideal=seconds(scope[STEP]),
        estimate=seconds(estimate.step_time_s),
        interval=" to ".join(map(seconds, estimate.step_time_range_s)),
        factor=quantity(estimate.step_time_s / scope[STEP], "ratio"),
        mfu=quantity(estimate.mfu, "share"),
        rows=[(key, time, seconds(abs(time))) for key, time in times.items() if abs(time) > 1e-12],
    )
