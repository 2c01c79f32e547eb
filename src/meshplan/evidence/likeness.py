"""How alike two jobs are: to find similar published runs, and to apply a calibration to similar jobs."""

from collections.abc import Iterator, Mapping, Sequence
from math import log2
from typing import Any

import numpy as np

from meshplan.spec.cluster import Cluster
from meshplan.spec.columns import Array
from meshplan.spec.job import Job, Stack, Workload
from meshplan.spec.model import Model
from meshplan.spec.precision import NUMBER_FORMATS
from meshplan.spec.recipe import Recipe

# A job as the log2 of its sizes, and its labels. Doubling the model's width is a distance of about 1.
Traits = tuple[list[float], tuple[str, ...]]
_DEGREES = {"tp": 0.25, "cp": 0.25, "pp": 0.2, "ep": 0.2, "micro_batch": 0.1}
# The distance that a doubling of each size is worth, and that a difference in each label is.
_SIZES = {"hidden": 1.0, "layers": 0.5, "experts": 0.3, "chips": 0.2, "seq_len": 0.4} | _DEGREES
_LABELS = {"hardware": 1.5, "framework": 1.0, "quantised": 0.6, "moe": 1.5, "lora": 1.0, "recompute": 0.4}
_REACH = 1.5  # likeness falls by a factor of e over this distance


def _traits(keys: Mapping[str, Any]) -> Traits:
    """`keys` are those of a job's model, cluster, workload, stack and recipe, and any of its layout's."""
    moe, hardware = keys.get("moe"), keys["hardware"]
    known: dict[str, Any] = dict.fromkeys(_DEGREES, 1) | {"recompute": "none", **keys}
    known |= {
        "experts": (moe["experts"] if isinstance(moe, dict) else moe.experts) if moe else 1,
        "hardware": hardware if isinstance(hardware, str) else hardware.name,
        "quantised": NUMBER_FORMATS[keys["precision"]].quantised,
        "moe": bool(moe),
        "lora": bool(keys.get("lora")),
    }
    return [log2(known[size]) for size in _SIZES], tuple(str(known[label]) for label in _LABELS)


def traits_of_row(row: dict[str, Any]) -> Traits:
    """Of a published run, straight from its JSON: parsing them all as jobs would slow every command."""
    work = row["model"] | row["cluster"] | row["workload"] | row["stack"]
    return _traits(work | row.get("recipe", {}) | row["layout"])


def _work_keys(
    model: Model, cluster: Cluster, workload: Workload, stack: Stack, recipe: Recipe
) -> dict[str, Any]:
    return vars(model) | vars(cluster) | vars(workload) | {"framework": stack.framework, "lora": recipe.lora}


def traits_of(job: Job) -> Traits:
    return _traits(_work_keys(job.model, job.cluster, job.workload, job.stack, job.recipe) | vars(job.layout))


def work_traits(model: Model, cluster: Cluster, workload: Workload, stack: Stack, recipe: Recipe) -> Traits:
    """A job's traits without its layout, so they are the same for all the layouts of a search."""
    return _traits(_work_keys(model, cluster, workload, stack, recipe))


def work_traits_of(jobs: Sequence[Job]) -> Iterator[Traits]:
    return (work_traits(job.model, job.cluster, job.workload, job.stack, job.recipe) for job in jobs)


def likeness(these: Sequence[Traits], those: Sequence[Traits]) -> Array:
    """1 for equal jobs, falling towards 0."""
    return np.asarray(np.exp(-np.sqrt(squared_distances(these, those).round(9)) / _REACH))


def squared_distances(these: Sequence[Traits], those: Sequence[Traits]) -> Array:
    """A matrix with a row for each of `these`."""
    both = [*these, *those]
    columns = [np.array([numbers for numbers, _ in both]) * np.array(list(_SIZES.values()))]
    for position, weight in enumerate(_LABELS.values()):
        _, codes = np.unique([labels[position] for _, labels in both], return_inverse=True)
        # Labels that `those` lack are all equally far from them, so they can share a column.
        known = np.unique(codes[len(these) :])
        matches = codes[:, None] == known
        columns.append(np.column_stack([matches, ~matches.any(axis=1)]) * weight / np.sqrt(2))
    points = np.hstack(columns)
    left, right = points[: len(these)], points[len(these) :]
    squares = (left * left).sum(axis=1)[:, None] + (right * right).sum(axis=1) - 2 * left @ right.T
    return np.asarray(np.maximum(squares, 0))
