"""How well predictions match runs. Each source weighs the same, however many runs it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from meshplan.cost.memory import TIGHT
from meshplan.evidence.observed import Observed
from meshplan.spec.columns import Array

NEAR_CAPACITY = 0.2
Basis = Literal["left out", "in sample", "unseen"]


BASES: dict[Basis, str] = {
    "left out": "Each source is scored by a fit that never saw it.",
    "in sample": "In sample: the model was fitted to these runs. For its accuracy, use --leave-out.",
    "unseen": "The model was not fitted to these runs.",
}


def source_weights(sources: Array) -> Array:
    _, index, sizes = np.unique(sources, return_inverse=True, return_counts=True)
    return np.asarray(1 / sizes[index])


def weighted_quantile(values: Array, sources: Array, share: float) -> float:
    order = np.argsort(values)
    reached = np.cumsum(source_weights(sources)[order])
    return float(values[order][np.searchsorted(reached, share * reached[-1] * (1 - 1e-12))])


@dataclass(frozen=True)
class Predictions:
    """Arrays over runs. Errors are logarithms of predicted over measured."""

    step_s: Array
    time_error: Array
    memory_error: Array
    fullness: Array
    half_width: Array


@dataclass(frozen=True)
class Errors:
    """Of |predicted / measured - 1|. `bias` is the median with its sign: above 0 is too slow or too large."""

    runs: int
    sources: int
    median: float
    p90: float
    bias: float


@dataclass(frozen=True)
class FitCalls:
    """Over the runs that say whether they ran out of memory."""

    runs: int
    right: float
    missed_oom: int  # said to fit, and did not
    false_oom: int
    near_capacity_runs: int
    near_capacity_right: float | None


@dataclass(frozen=True)
class Point:
    id: str | int | None
    source: str
    moe: bool
    measured_s: float
    predicted_s: float


@dataclass(frozen=True)
class Scores:
    basis: Basis
    unpriced: int  # rows that could not be read; each counts as 100% off
    step_time: Errors | None
    coverage: float | None  # of the 80% interval
    memory: Errors | None
    fits: FitCalls | None
    finished_said_to_fit: float | None  # of the timed runs
    regret: dict[str, float]  # each source's median over its sweeps
    by_kind: dict[str, Errors]
    by_source: dict[str, Errors]
    by_hardware: dict[str, Errors]
    by_trainer: dict[str, Errors]
    memory_by_source: dict[str, Errors]
    points: tuple[Point, ...]


def _errors(relative: Array, sources: Array) -> Errors | None:
    known = np.isfinite(relative)
    relative, sources = relative[known], sources[known]
    if not known.any():
        return None
    median, p90 = (weighted_quantile(np.abs(relative), sources, share) for share in (0.5, 0.9))
    return Errors(len(relative), len(set(sources)), median, p90, weighted_quantile(relative, sources, 0.5))


def _grouped(relative: Array, sources: Array, labels: Sequence[str] | Array) -> dict[str, Errors]:
    groups = np.array(labels)
    found = {
        str(label): _errors(relative[groups == label], sources[groups == label])
        for label in np.unique(groups)
    }
    return {label: errors for label, errors in found.items() if errors}


def _fit_calls(observed: Observed, fullness: Array) -> FitCalls | None:
    stated = np.array([bool(run.measured and run.measured.oom is not None) for run in observed.runs])
    if not stated.any():
        return None
    ran_out, fullness = _ran_out(observed)[stated], fullness[stated]
    right, near = (fullness > 1) == ran_out, np.abs(fullness - 1) <= NEAR_CAPACITY
    return FitCalls(
        len(right),
        float(right.mean()),
        int((~right & ran_out).sum()),
        int((~right & ~ran_out).sum()),
        int(near.sum()),
        float(right[near].mean()) if near.any() else None,
    )


def _ran_out(observed: Observed) -> Array:
    return np.array([bool(run.measured and run.measured.oom) for run in observed.runs])


def _regrets(observed: Observed, predicted_s: Array, fullness: Array) -> dict[str, float]:
    """How much slower than the best of its sweep the planner's pick really was; 100% if it ran out."""
    sweeps = np.array([(run.source and run.source.sweep) or "" for run in observed.runs])
    ran_out, found = _ran_out(observed), dict[str, list[float]]()
    for sweep in sorted(set(sweeps) - {""}):
        rows = np.flatnonzero((sweeps == sweep) & (np.isfinite(observed.time) | ran_out))
        if len(rows) > 1 and not ran_out[rows].all():
            pick = rows[np.lexsort((predicted_s[rows], fullness[rows] > TIGHT, fullness[rows] > 1))[0]]
            regret = 1.0 if ran_out[pick] else observed.time[pick] / np.nanmin(observed.time[rows]) - 1
            found.setdefault(str(observed.sources[pick]), []).append(regret)
    return {source: float(np.median(regrets)) for source, regrets in found.items()}


def score(observed: Observed, made: Predictions, basis: Basis, unpriced: Mapping[str, int]) -> Scores:
    """`unpriced` counts each source's rows that could not be read."""
    runs, sources, predicted_s = observed.runs, observed.sources, made.step_s
    time, memory, timed = np.expm1(made.time_error), np.expm1(made.memory_error), np.isfinite(observed.time)
    failed = np.array([source for source, rows in unpriced.items() for _ in range(rows)], dtype=str)
    all_time, all_sources = np.concatenate([time, np.ones(len(failed))]), np.concatenate([sources, failed])
    covered = (np.abs(made.time_error) <= made.half_width)[timed]
    finished = timed
    return Scores(
        basis=basis,
        unpriced=len(failed),
        step_time=_errors(all_time, all_sources),
        coverage=float(np.average(covered, weights=source_weights(sources[timed]))) if timed.any() else None,
        memory=_errors(memory, sources),
        fits=_fit_calls(observed, made.fullness),
        finished_said_to_fit=float((made.fullness[finished] <= 1).mean()) if finished.any() else None,
        regret=_regrets(observed, predicted_s, made.fullness),
        by_kind=_grouped(time, sources, np.where(observed.moe, "moe", "dense")),
        by_source=_grouped(all_time, all_sources, all_sources),
        by_hardware=_grouped(time, sources, [run.cluster.hardware_name for run in runs]),
        by_trainer=_grouped(time, sources, [run.stack.framework for run in runs]),
        memory_by_source=_grouped(memory, sources, sources),
        points=tuple(
            Point(
                runs[at].id,
                str(sources[at]),
                bool(observed.moe[at]),
                float(observed.time[at]),
                float(predicted_s[at]),
            )
            for at in np.flatnonzero(timed)
        ),
    )


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def headlines(scores: Scores) -> list[str]:
    lines, time, memory, fits = [], scores.step_time, scores.memory, scores.fits
    if time:
        lines.append(
            f"Step time: median error {time.median:.1%}, 90th percentile {time.p90:.1%} "
            f"({_counted(time.runs, 'run')} from {_counted(time.sources, 'source')})."
        )
    if scores.coverage is not None:
        lines.append(f"The 80% interval covers {scores.coverage:.0%}.")
    if memory:
        lines.append(f"Peak memory: median error {memory.median:.1%} ({_counted(memory.runs, 'run')}).")
    if fits:
        near = fits.near_capacity_right
        lines.append(
            f"Fits or not: {fits.right:.1%} right of {fits.runs:,}, "
            f"with {fits.missed_oom} said to fit that did not"
            + (
                "."
                if near is None
                else f"; {near:.0%} of the {fits.near_capacity_runs} within 20% of capacity."
            )
        )
    if scores.finished_said_to_fit is not None:
        lines.append(f"Of the runs that finished, {scores.finished_said_to_fit:.0%} are said to fit.")
    return lines + [
        f"Median regret of the top pick in {key}: {value:.1%}." for key, value in scores.regret.items()
    ]
