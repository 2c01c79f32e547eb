"""The most probable constants, given their priors and some runs.

A run's log error is modelled as its source's offset plus its own noise, both with heavy tails. So the
constants are learnt from the differences within each source, and no single source can set the overall speed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from meshplan.catalog.constants import Constant
from meshplan.cost.table import Constants
from meshplan.spec.columns import Array

_TAILS = 6.0  # degrees of freedom of the Student's t distributions
_NUDGE = 1e-4  # the step in log(constant) for finite differences
_ROUNDS = 30
_SETTLED = 0.02  # stop once a round gains less than this in log probability


@dataclass(frozen=True)
class Problem:
    errors: Callable[[Constants], Array]
    free: Mapping[str, Constant]
    sources: Array  # each run's source, numbered from 0
    weights: Array  # how much of an independent run each is worth; 0 leaves it out
    noise: Array  # each run's standard deviation within its source
    source_noise: Array  # each source's standard deviation
    projects: Array | None = None  # each run's project, numbered from 0, whose sources share a further offset
    project_noise: float = 0.05


def _penalty(scaled: Array) -> Array:
    """The negative log-likelihood of Student's t, for errors in standard deviations."""
    return np.asarray((_TAILS + 1) / 2 * np.log1p(scaled * scaled / _TAILS))


def _weight(scaled: Array) -> Array:
    """The weights that make least squares agree with that likelihood: an outlier counts for less."""
    return np.asarray((_TAILS + 1) / (_TAILS + scaled * scaled))


def solve(problem: Problem, start: Mapping[str, float]) -> tuple[dict[str, float], Array]:
    """All constants, with the free ones fitted, and each source's offset.

    The method is Gauss-Newton with iteratively reweighted least squares. A `point` holds the logarithms of
    the free constants, and then the offsets.
    """
    names, size = list(problem.free), len(problem.free)
    prior, low, high = (
        np.log([getattr(c, key) for c in problem.free.values()]) for key in ("prior", "low", "high")
    )
    spread = np.array([constant.spread for constant in problem.free.values()])
    members = problem.sources[:, None] == np.arange(len(problem.source_noise))
    offset_noise = problem.source_noise
    if problem.projects is not None:
        projects = problem.projects[:, None] == np.arange(problem.projects.max() + 1)
        members = np.hstack([members, projects])
        offset_noise = np.concatenate([offset_noise, np.full(projects.shape[1], problem.project_noise)])

    def errors(logs: Array) -> Array:
        values = np.exp(logs).T
        columns = {
            name: values[at] if logs.ndim == 1 else values[at, :, None] for at, name in enumerate(names)
        }
        return np.where(problem.weights > 0, problem.errors({**start, **columns}), 0.0)

    def cost(point: Array, residuals: Array) -> float:
        runs = _penalty((residuals + members @ point[size:]) / problem.noise) @ problem.weights
        offsets = _penalty(point[size:] / offset_noise).sum()
        return float(runs + offsets + (((point[:size] - prior) / spread) ** 2).sum() / 2)

    def linear_optimum(point: Array, residuals: Array, slopes: Array) -> Array:
        design, step = np.hstack([slopes, members]), np.zeros_like(point)
        centre = np.concatenate([prior, np.zeros(members.shape[1])])
        base, pinned = residuals + members @ point[size:], np.zeros(len(point))
        for _ in range(12):
            weights = problem.weights * _weight((base + design @ step) / problem.noise) / problem.noise**2
            offsets = (point + step)[size:] / offset_noise
            prior_precision = np.concatenate([spread**-2.0, _weight(offsets) / offset_noise**2])
            weighted = design.T * weights
            step = np.linalg.solve(
                weighted @ design + np.diag(prior_precision + pinned),
                prior_precision * (centre - point) - weighted @ base,
            )
            # Hold a constant still if it is at the end of its range and the step would take it further.
            pushing = ((point[:size] <= low) & (step[:size] < 0)) | (
                (point[:size] >= high) & (step[:size] > 0)
            )
            pinned[:size] += 1e9 * pushing
        return step

    point = np.concatenate(
        [np.clip(np.log([start[name] for name in names]), low, high), np.zeros(members.shape[1])]
    )
    # Start each source's offset at its median error. From further away, all its runs would look like
    # outliers.
    first = errors(point[:size])
    for source, rows in enumerate(members.T[: len(problem.source_noise)] & (problem.weights > 0)):
        point[size + source] = (
            -np.median(first[rows]) if rows.any() and problem.source_noise[source] > 0.01 else 0
        )
    for _ in range(_ROUNDS):
        nudged = errors(point[:size] + _NUDGE * np.vstack([np.zeros(size), np.eye(size)]))
        nudged = np.broadcast_to(nudged, (size + 1, len(problem.sources)))
        before = cost(point, nudged[0])
        step = linear_optimum(point, nudged[0], (nudged[1:] - nudged[0]).T / _NUDGE)
        gain = 0.0
        for length in (1.0, 0.5, 0.2, 0.05):
            trial = point + length * step
            trial[:size] = np.clip(trial[:size], low, high)
            if (gain := before - cost(trial, errors(trial[:size]))) > 0:
                point = trial
                break
        if gain < _SETTLED:
            break
    return {**start, **dict(zip(names, np.exp(point[:size]).tolist(), strict=True))}, point[size:]
