"""How well predictions match runs. Each project weighs the same, however many runs it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from meshplan.evidence.memory_odds import SAFE
from meshplan.evidence.observed import Observed
from meshplan.spec.columns import Array

NEAR_CAPACITY = 0.2
Basis = Literal["left out", "in sample", "unseen"]


BASES: dict[Basis, str] = {
    "left out": "Each project is scored by a fit that never saw it.",
    "in sample": "In sample: the model was fitted to these runs. For its accuracy, use --leave-out.",
    "unseen": "The model was not fitted to these runs.",
}


def source_weights(sources: Array) -> Array:
    """A weight for each run, such that the runs of each label sum to 1."""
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
    fit_probability: Array
    least_need: Array  # the 80% interval of memory, as factors of the estimate
    most_need: Array


@dataclass(frozen=True)
class Errors:
    """Statistics of |predicted / measured - 1|. `bias` is the signed median: above 0 is an overestimate."""

    runs: int
    sources: int
    median: float
    p90: float
    bias: float
    projects: int


@dataclass(frozen=True)
class FitCalls:
    """How often "does it fit?" was answered rightly. A run that has a time or a peak did not run out."""

    runs: int
    right: float
    missed_oom: int  # said to fit, and did not
    false_oom: int
    near_capacity_runs: int
    near_capacity_right: float | None
    ran_out: int
    ran_out_called_safe: int  # the verdict was "fits", and not just "tight"
    safe_right: float | None  # the share of the verdicts "fits" that held
    tight: float  # the share of all verdicts that were "tight"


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
    memory_coverage: float | None = None
    by_project: dict[str, Errors] = field(default_factory=dict)
    memory_by_project: dict[str, Errors] = field(default_factory=dict)
    # Only for the published runs, whose own figures above are those of pre-training.
    apart: dict[str, "Scores"] = field(default_factory=dict)


@dataclass(frozen=True)
class _Labels:
    sources: Array
    projects: Array

    def errors(self, relative: Array, among: Array | bool = True) -> Errors | None:
        known = np.isfinite(relative) & among
        relative, projects = relative[known], self.projects[known]
        if not known.any():
            return None
        median, p90 = (weighted_quantile(np.abs(relative), projects, share) for share in (0.5, 0.9))
        bias = weighted_quantile(relative, projects, 0.5)
        return Errors(len(relative), len(set(self.sources[known])), median, p90, bias, len(set(projects)))

    def grouped(self, relative: Array, labels: Sequence[str] | Array) -> dict[str, Errors]:
        groups = np.array(labels)
        found = {str(label): self.errors(relative, groups == label) for label in np.unique(groups)}
        return {label: errors for label, errors in found.items() if errors}

    def share(self, holds: Array, among: Array) -> float | None:
        return (
            float(np.average(holds[among], weights=source_weights(self.projects[among])))
            if among.any()
            else None
        )


def _fit_calls(observed: Observed, predictions: Predictions) -> FitCalls:
    ran_out, safe = observed.ran_out, predictions.fit_probability >= SAFE
    right = (predictions.fullness > 1) == ran_out
    near = np.abs(predictions.fullness - 1) <= NEAR_CAPACITY
    return FitCalls(
        len(right),
        float(right.mean()),
        int((~right & ran_out).sum()),
        int((~right & ~ran_out).sum()),
        int(near.sum()),
        float(right[near].mean()) if near.any() else None,
        int(ran_out.sum()),
        int((safe & ran_out).sum()),
        float(1 - ran_out[safe].mean()) if safe.any() else None,
        float((~safe & (predictions.fullness <= 1)).mean()),
    )


def _regrets(observed: Observed, predictions: Predictions) -> dict[str, float]:
    """How much slower than the best of its sweep the planner's pick really was; 100% if it ran out."""
    sweeps = np.array([(run.source and run.source.sweep) or "" for run in observed.runs])
    tokens = np.array([run.workload.tokens for run in observed.runs])  # the batch may change within a sweep
    ran_out, found = observed.ran_out, dict[str, list[float]]()
    measured, predicted = observed.time / tokens, predictions.step_s / tokens
    for sweep in sorted(set(sweeps) - {""}):
        rows = np.flatnonzero((sweeps == sweep) & (np.isfinite(measured) | ran_out))
        if len(rows) > 1 and not ran_out[rows].all():
            pick = rows[
                np.lexsort(
                    (
                        predicted[rows],
                        predictions.fit_probability[rows] < SAFE,
                        predictions.fullness[rows] > 1,
                    )
                )[0]
            ]
            regret = 1.0 if ran_out[pick] else measured[pick] / np.nanmin(measured[rows]) - 1
            found.setdefault(str(observed.sources[pick]), []).append(regret)
    return {source: float(np.median(regrets)) for source, regrets in found.items()}


def score(observed: Observed, predictions: Predictions, basis: Basis, unpriced: Mapping[str, int]) -> Scores:
    """`unpriced` counts each source's rows that could not be read."""
    runs = observed.runs
    labels = _Labels(observed.sources, observed.projects)
    timed = np.isfinite(observed.time)
    time, memory = np.expm1(predictions.time_error), np.expm1(predictions.memory_error)
    failed = np.array([source for source, rows in unpriced.items() for _ in range(rows)], dtype=str)
    projects = dict(zip(labels.sources.tolist(), labels.projects.tolist(), strict=True))
    all_time = np.concatenate([time, np.ones(len(failed))])
    with_failed = _Labels(
        np.concatenate([labels.sources, failed]),
        np.array([*labels.projects.tolist(), *(projects.get(source, source) for source in failed.tolist())]),
    )
    need = np.exp(-predictions.memory_error)
    return Scores(
        basis=basis,
        unpriced=len(failed),
        step_time=with_failed.errors(all_time),
        coverage=labels.share(np.abs(predictions.time_error) <= predictions.half_width, timed),
        memory=labels.errors(memory),
        fits=_fit_calls(observed, predictions),
        finished_said_to_fit=float((predictions.fullness[timed] <= 1).mean()) if timed.any() else None,
        regret=_regrets(observed, predictions),
        by_kind=labels.grouped(time, np.where(observed.moe, "moe", "dense")),
        by_source=with_failed.grouped(all_time, with_failed.sources),
        by_hardware=labels.grouped(time, [run.cluster.hardware_name for run in runs]),
        by_trainer=labels.grouped(time, [run.stack.framework for run in runs]),
        memory_by_source=labels.grouped(memory, labels.sources),
        points=tuple(
            Point(
                runs[at].id,
                str(labels.sources[at]),
                bool(observed.moe[at]),
                float(observed.time[at]),
                float(predictions.step_s[at]),
            )
            for at in np.flatnonzero(timed)
        ),
        memory_coverage=labels.share(
            (predictions.least_need <= need) & (need <= predictions.most_need), np.isfinite(need)
        ),
        by_project=with_failed.grouped(all_time, with_failed.projects),
        memory_by_project=labels.grouped(memory, labels.projects),
    )


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def headlines(scores: Scores) -> list[str]:
    lines, time, memory, fits = [], scores.step_time, scores.memory, scores.fits
    if time:
        lines.append(
            f"Step time: median error {time.median:.1%}, 90th percentile {time.p90:.1%} "
            f"({_counted(time.runs, 'run')} from {_counted(time.projects, 'project')})."
        )
    if scores.coverage is not None:
        lines.append(f"The 80% interval covers {scores.coverage:.0%}.")
    if memory:
        lines.append(
            f"Peak memory: median error {memory.median:.1%} ({_counted(memory.runs, 'run')} from "
            f"{_counted(memory.projects, 'project')}). Its 80% interval covers {scores.memory_coverage:.0%}."
        )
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
    if regrets := list(scores.regret.values()):
        lines.append(
            f"Median regret of the top pick: {np.median(regrets):.1%}, over the sweeps of "
            f"{_counted(len(regrets), 'source')}."
        )
    return lines
