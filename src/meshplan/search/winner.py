"""The best layout alone, for callers that try many requests."""

from functools import lru_cache
from math import inf

from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_jobs
from meshplan.search.finalists import Candidate, Finalists
from meshplan.search.request import Plan, PlanRequest
from meshplan.search.sweep import Tree, finalists
from meshplan.search.trees import trees_of
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.spec.profile import Profile
from meshplan.trainers.registry import EXPORT_TARGETS, trainer_of_framework


@lru_cache(maxsize=256)
def can_build(trainer: str, model: Model, seq_len: int) -> bool:
    return not EXPORT_TARGETS[trainer].exporter.lacks(model, seq_len)


def is_exportable(job: Job) -> bool:
    """Whether the trainer can build the model. The job must already pass its rules."""
    return can_build(trainer_of_framework(job.stack.framework), job.model, job.workload.seq_len)


def plans_of(candidates: list[Candidate], profile: Profile | None) -> list[Plan]:
    jobs = [candidate.job() for candidate in candidates]
    return list(map(Plan, jobs, estimate_jobs(jobs, profile), map(is_exportable, jobs)))


def leanest(trees: list[Tree]) -> Candidate | None:
    return min(filter(None, map(Tree.leanest, trees)), key=lambda each: each.score, default=None)


def explore(
    request: PlanRequest, profile: Profile | None, top: int, limit: int | None = None, ceiling: float = inf
) -> tuple[list[Tree], Finalists, list[str]]:
    """The trees, their finalists, and notes on what was left out.

    With LoRA the optimizer's state is tiny, so the only state worth offloading is the frozen model. That
    takes a sharding library and much of the host's memory, so it is tried only if nothing else fits safely.
    """
    for offloads_state in (False, True) if request.recipe.lora else (True,):
        trees, notes = trees_of(request, profile, limit, offloads_state=offloads_state)
        if (found := finalists(trees, top, ceiling)).safe.best:
            break
    return trees, found, notes


def fastest(request: PlanRequest, profile: Profile | None = None, *, limit: int | None = None) -> Plan | None:
    """None if nothing is legal or fits."""
    return next(iter(plans_of(explore(request, profile, 1, limit)[1].ranked(), profile)), None)


def quicker_than(request: PlanRequest, profile: Profile | None, step_s: float) -> Plan | None:
    """The fastest layout that fits safely, if it beats `step_s`. That cutoff makes the search quick."""
    try:
        found = explore(request, profile, 1, ceiling=step_s)[1]
    except InputError:  # a changed chip count may not suit the pins, or the slices
        return None
    return next(iter(plans_of(found.safe.ranked(), profile)), None)
