"""The search: from a request to its best few layouts."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from meshplan.cost.memory import TIGHT
from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_jobs
from meshplan.estimator.result import BREAKDOWN_LABELS
from meshplan.evidence.tuning import tuning_for
from meshplan.formatting import GIB, seconds
from meshplan.search.describe import degrees_text, layout_text
from meshplan.search.remedies import no_layout, remedies
from meshplan.search.request import Plan, PlanRequest, Ranking
from meshplan.search.space import spaces_of
from meshplan.search.sweep import Candidate, Finalists, finalists, priced_grids
from meshplan.spec.profile import Profile

# Layouts of one job share most of their error, so their order is surer than the interval suggests.
CLOSE_SHARE = 0.35  # of the interval's half-width
TRIAL_LAYOUTS = 1_000_000  # a search that only asks whether anything would fit


def _plans(candidates: list[Candidate], profile: Profile | None) -> list[Plan]:
    jobs = [candidate.job() for candidate in candidates]
    return list(map(Plan, jobs, estimate_jobs(jobs, profile)))


def _best(found: Finalists, top: int) -> list[Candidate]:
    """A tight fit is offered only when nothing fits with a margin."""
    return sorted((found.roomy or found.tight).values(), key=lambda each: each.score)[:top]


def winner_or_miss(request: PlanRequest, profile: Profile | None, limit: int | None) -> Plan | None:
    """The fastest layout that fits, or else the nearest miss. None if nothing is legal."""
    tuning = tuning_for(profile, request.cluster.hardware_name)
    found = finalists(spaces_of(request, limit)[0], tuning, 1, skip_slow=True)
    return _plans(_best(found, 1) or [found.leanest], profile)[0] if found.leanest else None


def fastest(request: PlanRequest, profile: Profile | None = None, *, limit: int | None = None) -> Plan | None:
    """The winner alone, or None if nothing is legal or fits."""
    plan = winner_or_miss(request, profile, limit)
    return plan if plan and plan.estimate.fits else None


def _nothing_fits(
    request: PlanRequest, profile: Profile | None, leanest: Candidate
) -> tuple[Plan, str, list[str]]:
    def fits(changed: PlanRequest) -> bool:
        try:
            return fastest(changed, profile, limit=TRIAL_LAYOUTS) is not None
        except InputError:
            return False

    miss = _plans([leanest], profile)[0]
    memory = miss.estimate.memory
    why = (
        f"Nothing fits. The nearest miss, {miss.job.stack.framework} {layout_text(miss.job)}, needs "
        f"{memory.reserved_gib:,.1f} GiB on a chip that has {memory.capacity_gib:,.1f} to give."
    )
    fixes = list(remedies(request, fits, leanest.score))
    return (
        miss,
        why,
        fixes or [f"Use at least {leanest.score:,.1f} times the memory: more chips, or a smaller model."],
    )


def _why_it_wins(plans: list[Plan]) -> str:
    winner = plans[0]
    name = f"{winner.job.stack.framework} {degrees_text(winner.job)}"
    if len(plans) == 1:
        useful = winner.estimate.breakdown_s.matmul + winner.estimate.breakdown_s.attention
        return (
            f"{name} wins: {useful / winner.estimate.step_time_s:.0%} of its step is matmuls and attention."
        )
    ours, theirs = asdict(winner.estimate.breakdown_s), asdict(plans[1].estimate.breakdown_s)
    saved = {cause: theirs[cause] - ours[cause] for cause in ours}
    order = sorted(saved, key=saved.__getitem__, reverse=True)
    gains = [cause for cause in order[:2] if saved[cause] > saved[order[0]] / 4]
    if not gains:
        return f"{name} ties with the next, and needs no more memory."
    less = " and ".join(f"{seconds(saved[cause])} less on {BREAKDOWN_LABELS[cause]}" for cause in gains)
    reason = f"{name} wins: against the next, each step spends {less}"
    if -saved[order[-1]] > saved[order[0]] / 4:
        reason += f", though {seconds(-saved[order[-1]])} more on {BREAKDOWN_LABELS[order[-1]]}"
    return reason + "."


def _margin_note(found: Finalists) -> list[str]:
    if not found.roomy:
        return [f"Every layout that fits is tight: over {TIGHT:.0%} of memory. Try one before you book."]
    safe, daring = (min(each.values(), key=lambda c: c.score) for each in (found.roomy, found.tight))
    if daring.score > 0.97 * safe.score:
        return []
    job = daring.job()
    return [
        f"{job.stack.framework} {layout_text(job)} would be {1 - daring.score / safe.score:.0%} quicker, "
        f"but it needs over {TIGHT:.0%} of memory and may run out."
    ]


def search(request: PlanRequest, profile: Profile | None = None, *, limit: int | None = None) -> Ranking:
    """Price every legal layout. `limit` bounds how many there may be."""
    tuning = tuning_for(profile, request.cluster.hardware_name)
    start = time.process_time()
    spaces, notes = spaces_of(request, limit)
    found = finalists(spaces, tuning, max(request.top, 2))
    searched, cpu_s = sum(space.size for space in spaces), time.process_time() - start
    if found.leanest is None:
        raise no_layout(request, spaces)
    notes += [f"{space.trainer.title} has no legal layout here." for space in spaces if not space.grids]
    if not found.tight:
        miss, why, fixes = _nothing_fits(request, profile, found.leanest)
        return Ranking(searched, cpu_s, (), why, 0, miss, tuple(fixes), tuple(notes))
    plans = _plans(_best(found, max(request.top, 2)), profile)
    winner, shown = plans[0].estimate, plans[: request.top]
    bar = winner.step_time_s * (winner.step_time_range_s[1] / winner.step_time_s) ** CLOSE_SHARE
    close = sum(plan.estimate.step_time_s <= bar for plan in shown[1:])
    return Ranking(
        searched, cpu_s, tuple(shown), _why_it_wins(plans), close, None, (), (*notes, *_margin_note(found))
    )


@dataclass(frozen=True)
class CloudPoint:
    step_time_s: float
    allocated_gib: float
    fits: bool
    framework: str
    layout: dict[str, Any]  # the keys of `Layout`, and tp_overlap


def cloud(
    request: PlanRequest, profile: Profile | None = None, points: int = 1500, *, limit: int | None = None
) -> list[CloudPoint]:
    """Speed against memory for an even sample of the legal layouts, and each grid's fastest that fits."""
    tuning = tuning_for(profile, request.cluster.hardware_name)
    spaces, draw = spaces_of(request, limit)[0], np.random.default_rng(0)
    share = points / max(sum(space.size for space in spaces), 1)
    found = []
    for space in spaces:
        for grid, _, priced in priced_grids(space, tuning):
            step, fullness, memory = np.broadcast_arrays(
                priced.step.total,
                priced.fullness,
                priced.allocated,
                grid.legal,
            )[:3]
            chosen = grid.legal & (draw.random(grid.legal.shape) < share)
            fitting = np.where(grid.legal & (fullness <= 1), step, np.inf)
            chosen.flat[fitting.argmin()] |= bool(np.isfinite(fitting.min()))
            found += [
                CloudPoint(
                    step.item(at),
                    memory.item(at) / GIB,
                    fullness.item(at) <= 1,
                    space.stack.framework,
                    grid.values(at),
                )
                for at in np.flatnonzero(chosen).tolist()
            ]
    return found
