"""Whether a trainer would run a job."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from meshplan.catalog.hardware import chip_of
from meshplan.spec.columns import Layouts, Recipes
from meshplan.spec.job import Job
from meshplan.trainers.base import Candidates, Trainer
from meshplan.trainers.presets import recipe_of
from meshplan.trainers.registry import EXPORT_TARGETS, trainer_named, trainer_of_framework


def candidates_of(*jobs: Job) -> Candidates:
    """The jobs as arrays. They may differ only in their layouts and recipes."""
    job, layouts, recipes = jobs[0], Layouts.of(jobs), Recipes.of([recipe_of(each) for each in jobs])
    cluster = job.cluster
    return Candidates(
        job.model, job.workload, chip_of(cluster), cluster.chips, cluster.slices, job.stack, layouts, recipes
    )


def _broken_rules(jobs: Sequence[Job], trainer: Trainer) -> list[str | None]:
    first = jobs[0]
    if reason := trainer.unsupported(first.model, chip_of(first.cluster), first.workload):
        return [reason] * len(jobs)
    reasons: list[str | None] = [None] * len(jobs)
    for holds, need in trainer.rules(candidates_of(*jobs)):
        if not np.all(holds):
            for at in np.flatnonzero(~np.broadcast_to(holds, len(jobs))).tolist():
                reasons[at] = reasons[at] or f"{trainer.title} needs {need}."
    return reasons


def refusal(job: Job, trainer_name: str) -> str | None:
    """The first of the trainer's rules that the job breaks, as a sentence."""
    trainer = trainer_named(trainer_name)
    stack = job.stack.model_copy(update={"framework": trainer.framework})
    return _broken_rules([job.model_copy(update={"stack": stack})], trainer)[0]


def refusals(jobs: Sequence[Job]) -> list[str | None]:
    """As `refusal`, for each job's own trainer. None too where we do not know that trainer's rules."""
    alike: dict[object, list[int]] = defaultdict(list)
    for at, job in enumerate(jobs):
        alike[job.model, job.cluster, job.workload, job.stack].append(at)
    found: dict[int, str | None] = {}
    for places in alike.values():
        if trainer := EXPORT_TARGETS.get(trainer_of_framework(jobs[places[0]].stack.framework)):
            found.update(zip(places, _broken_rules([jobs[at] for at in places], trainer), strict=True))
    return [found.get(at) for at in range(len(jobs))]
