"""How alike two jobs are, for finding near runs and for judging what a calibration says of a job."""

from collections.abc import Iterator, Sequence
from math import log2
from typing import Any

import numpy as np

from meshplan.spec.cluster import Cluster
from meshplan.spec.columns import Array
from meshplan.spec.job import Job, Stack, Workload
from meshplan.spec.model import Model

# A job as its numbers and its labels. A distance of 1 is about one doubling of the model's width.
Traits = tuple[list[float], tuple[str, ...]]
_WEIGHTS = np.array([1.0, 0.5, 0.3, 0.2, 0.4, 0.25, 0.25, 0.2, 0.2, 0.1])
_LABEL_WEIGHTS = (1.5, 1.0, 0.6, 1.5, 0.4)


_REACH = 1.5  # the distance over which two jobs' errors stay alike


def _traits(model: Any, cluster: Any, workload: Any, layout: Any, framework: str, experts: int) -> Traits:
    sizes = [model["hidden"], model["layers"], experts, cluster["chips"], workload["seq_len"]]
    sizes += [layout.get(degree, 1) for degree in ("tp", "cp", "pp", "ep", "micro_batch")]
    hardware = cluster["hardware"] if isinstance(cluster["hardware"], str) else cluster["hardware"].name
    labels = hardware, framework, str(workload["precision"] == "fp8"), str(experts > 1)
    return [log2(size) for size in sizes], (*labels, layout.get("recompute", "none"))


def traits_of_row(row: dict[str, Any]) -> Traits:
    experts = row["model"].get("moe", {}).get("experts", 1)
    parts = (row[part] for part in ("model", "cluster", "workload", "layout"))
    return _traits(*parts, framework=row["stack"]["framework"], experts=experts)  # type: ignore[misc]


def traits_of(job: Job) -> Traits:
    experts = job.model.moe.experts if job.model.moe else 1
    return _traits(
        vars(job.model), vars(job.cluster), vars(job.workload), vars(job.layout), job.stack.framework, experts
    )


def work_traits(model: Model, cluster: Cluster, workload: Workload, stack: Stack) -> Traits:
    """Without the layout, and so the same for all layouts of a search."""
    experts = model.moe.experts if model.moe else 1
    return _traits(vars(model), vars(cluster), vars(workload), {}, stack.framework, experts)


def work_traits_of(jobs: Sequence[Job]) -> Iterator[Traits]:
    return (work_traits(job.model, job.cluster, job.workload, job.stack) for job in jobs)


def likeness(these: Sequence[Traits], those: Sequence[Traits]) -> Array:
    """1 for equal jobs, falling towards 0."""
    return np.asarray(np.exp(-np.sqrt(squared_distances(these, those).round(9)) / _REACH))


def squared_distances(these: Sequence[Traits], those: Sequence[Traits]) -> Array:
    """A matrix with a row for each of `these`."""
    both = [*these, *those]
    columns = [np.array([numbers for numbers, _ in both]) * _WEIGHTS]
    for position, weight in enumerate(_LABEL_WEIGHTS):
        _, codes = np.unique([labels[position] for _, labels in both], return_inverse=True)
        # Labels that `those` lack are all equally far from them, so they can share a column.
        known = np.unique(codes[len(these) :])
        matches = codes[:, None] == known
        columns.append(np.column_stack([matches, ~matches.any(axis=1)]) * weight / np.sqrt(2))
    points = np.hstack(columns)
    left, right = points[: len(these)], points[len(these) :]
    squares = (left * left).sum(axis=1)[:, None] + (right * right).sum(axis=1) - 2 * left @ right.T
    return np.asarray(np.maximum(squares, 0))
