"""From jobs to the cost model's table, with each recipe resolved by its trainer's presets."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from meshplan.catalog.hardware import chip_of, with_figures
from meshplan.cost.arrays import stack, take
from meshplan.cost.dimensions import aligned, dimensions_of
from meshplan.cost.machine import Machine, machine_of
from meshplan.cost.table import Jobs
from meshplan.spec.cluster import Cluster
from meshplan.spec.columns import Array, Layouts, Recipes
from meshplan.spec.job import Job, Workload
from meshplan.spec.recipe import Recipe
from meshplan.trainers.presets import Situation, check_offered, resolved_recipe, runtime_of

Key = TypeVar("Key", bound=Hashable)
Figures = Mapping[str, float] | None  # measured figures of the chip, which replace the catalogue's


def check_priceable(job: Job) -> None:
    """Raise InputError if the job asks for what its chip or its trainer cannot have."""
    check_offered(job.recipe, job.workload.precision, job.stack.framework, chip_of(job.cluster))
    machine_for(job.cluster, job.workload.precision)


def machine_for(cluster: Cluster, precision: str, widened: bool = False, figures: Figures = None) -> Machine:
    """`widened` activations are in fp32, though autocast still runs their matmuls in 16 bits."""
    machine = machine_of(
        cluster, with_figures(chip_of(cluster), dict(figures or {}), at="figures"), precision
    )
    return replace(machine, element_bytes=4.0) if widened else machine


def is_widened(recipe: Recipe) -> bool:
    return bool(recipe.lora and recipe.lora.fp32_activations)


def attended_len(workload: Workload, cluster: Cluster) -> int:
    """The tokens that attention spans. A TPU's kernel has fixed blocks, so it cannot skip other documents."""
    if workload.document_len and chip_of(cluster).fabric != "torus":
        return workload.document_len
    return workload.seq_len


def _distinct(jobs: Sequence[Job], key: Callable[[Job], Key]) -> tuple[list[Key], Array]:
    """The different values of `key`, and which of them each job has."""
    seen: dict[Key, int] = {}
    index = np.array([seen.setdefault(key(job), len(seen)) for job in jobs])
    return list(seen), index


def table_of(jobs: Sequence[Job], figures: Figures = None) -> Jobs:
    models, model_index = _distinct(jobs, lambda job: (job.model, attended_len(job.workload, job.cluster)))
    machines, machine_index = _distinct(
        jobs, lambda job: (job.cluster, job.workload.precision, is_widened(job.recipe))
    )
    runtimes, runtime_index = _distinct(jobs, lambda job: runtime_of(Situation.of(job), job.recipe))
    recipes, recipe_index = _distinct(jobs, lambda job: resolved_recipe(Situation.of(job), job.recipe))
    return Jobs(
        stack(aligned([dimensions_of(*key) for key in models]), model_index),
        stack([machine_for(*key, figures) for key in machines], machine_index),
        stack(runtimes, runtime_index),
        take(Recipes.of(recipes), recipe_index),
        np.array([job.workload.seq_len for job in jobs], dtype=float),
        np.array([job.workload.global_batch for job in jobs], dtype=float),
        Layouts.of(jobs),
    )
