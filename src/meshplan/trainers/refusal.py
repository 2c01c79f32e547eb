"""Whether a trainer would run a job."""

import numpy as np

from meshplan.catalog.hardware import chip_of
from meshplan.spec.columns import Layouts, Recipes
from meshplan.spec.job import Job
from meshplan.trainers.base import Candidates
from meshplan.trainers.presets import recipe_of
from meshplan.trainers.registry import trainer_named


def candidates_of(job: Job) -> Candidates:
    cluster, recipes = job.cluster, Recipes.of([recipe_of(job)])
    chip, layouts = chip_of(cluster), Layouts.of([job])
    return Candidates(
        job.model, job.workload, chip, cluster.chips, cluster.slices, job.stack, layouts, recipes
    )


def refusal(job: Job, trainer_name: str) -> str | None:
    """The first of the trainer's rules that the job breaks, as a sentence."""
    trainer = trainer_named(trainer_name)
    if reason := trainer.unsupported(job.model, chip_of(job.cluster), job.workload):
        return reason
    job = job.model_copy(update={"stack": job.stack.model_copy(update={"framework": trainer.framework})})
    for holds, need in trainer.rules(candidates_of(job)):
        if not np.all(holds):
            return f"{trainer.title} needs {need}."
    return None
