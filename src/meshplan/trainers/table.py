"""From jobs to the cost model's table, with each recipe resolved by its trainer's presets."""

from meshplan.catalog.hardware import chip_of
from meshplan.spec.job import Job
from meshplan.trainers.presets import check_offered


def check_priceable(job: Job) -> None:
    """Raise InputError if the job asks for what its chip or its trainer cannot have."""
    check_offered(job.recipe, job.workload.precision, job.stack.framework, chip_of(job.cluster))
