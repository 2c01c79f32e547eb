"""The accuracy: each project's runs, predicted by constants and intervals that the other projects give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshplan.catalog.constants import constants, fitted_values
from meshplan.cost.arrays import take
from meshplan.evidence.fit import left_out_constants
from meshplan.evidence.interval import COVERAGE, Evidence, kinds_of, width_of
from meshplan.evidence.memory_odds import Doubts, Odds
from meshplan.evidence.observed import Observed, is_doubtful
from meshplan.evidence.published import PRETRAINING, published_runs, rows_in
from meshplan.evidence.scores import Basis, Predictions, Scores, score, source_weights, weighted_quantile
from meshplan.evidence.tuning import Tuning
from meshplan.evidence.validate import predict
from meshplan.spec.columns import Array
from meshplan.spec.job import Job

PRIORS = "pre-training, by the priors alone"
FINETUNING = "fine-tuning"
DOUBTFUL = "runs that are not fitted"


@dataclass(frozen=True)
class LeftOut:
    scores: Scores
    interval: dict[str, float]  # this and `odds` are learnt from all projects' errors, for constants.json
    odds: Odds


def _score(runs: Sequence[Job], predictions: Predictions, among: Array, basis: Basis) -> Scores:
    rows = np.flatnonzero(among)
    return score(Observed.of([runs[row] for row in rows.tolist()]), take(predictions, rows), basis, {})


def published_scores(predictions: Predictions, basis: Basis) -> Scores:
    """The scores of pre-training, with those of the other runs under `apart`."""
    runs = published_runs()
    doubtful = np.array(list(map(is_doubtful, runs)))
    pretraining = np.arange(len(runs)) < len(rows_in(PRETRAINING))
    priors = Tuning(fitted_values() | {name: each.prior for name, each in constants().items()})
    apart = {
        FINETUNING: _score(runs, predictions, ~pretraining & ~doubtful, basis),
        DOUBTFUL: _score(runs, predictions, doubtful, "unseen"),
        PRIORS: _score(
            runs, predict(runs, np.zeros(len(runs)), lambda _: priors), pretraining & ~doubtful, "unseen"
        ),
    }
    return replace(_score(runs, predictions, pretraining & ~doubtful, basis), apart=apart)


def in_sample() -> Scores:
    runs = published_runs()
    return published_scores(
        predict(runs, np.zeros(len(runs)), lambda _: Tuning(fitted_values())), "in sample"
    )


def _width(errors: Array, projects: Array) -> float:
    """The half-width that should cover 80% of a new project's errors.

    The 80th percentile of n projects covers less than 80% of the next. Conformal prediction raises the
    percentile by 1/n of itself, for one run a project. Most have many runs, so we raise it by half as much.
    """
    count = len(np.unique(projects))
    return weighted_quantile(np.abs(errors), projects, min(COVERAGE * (count + 0.5) / count, 1.0))


def _widths(errors: Array, observed: Observed, among: Array) -> dict[str, float]:
    """The half-width for each kind of run."""
    kinds = np.array([kinds_of(run)[0] for run in observed.runs])
    rows = {kind: (kinds == kind) & among & np.isfinite(errors) for kind in np.unique(kinds).tolist()}
    return {kind: _width(errors[chosen], observed.projects[chosen]) for kind, chosen in rows.items()}


def _odds(predictions: Predictions, observed: Observed, doubts: Doubts, among: Array) -> Odds:
    """Learn the memory interval from these runs.

    Only readings of allocated memory give an error. One that includes the allocator's cache overstates the
    need, so it shows only that the run fitted. In each project, the runs that give an error weigh as much as
    the rest.
    """
    errors = np.where(observed.memory_kind == "allocated", predictions.memory_error, np.nan)
    weights = source_weights(np.char.add(observed.projects, np.isfinite(errors).astype(str))) * among
    return Odds.learnt(doubts, errors, predictions.fullness, observed.ran_out, weights)


def left_out(progress: Callable[[int, int], None] | None = None) -> LeftOut:
    """Score each project with constants, intervals and chances of fitting learnt from the others alone."""
    runs = published_runs()
    observed, doubts, fits = Observed.of(runs), Doubts.of(runs), left_out_constants(runs, progress)
    predictions = predict(runs, observed.projects, lambda project: Tuning(fits[project]))
    trusted = ~np.array(list(map(is_doubtful, runs)))
    widening = np.empty(len(runs))
    for project in fits:
        own = observed.projects == project
        evidence = Evidence.of([run for run, is_own in zip(runs, own, strict=True) if not is_own])
        widening[own] = [evidence.widening(runs[row]) for row in np.flatnonzero(own).tolist()]
    for project in fits:
        own = observed.projects == project
        widths = _widths(predictions.time_error / widening, observed, trusted & ~own)
        odds = _odds(predictions, observed, doubts, trusted & ~own)
        predictions.half_width[own] = [
            width_of(runs[row], widths) * widening[row] for row in np.flatnonzero(own)
        ]
        predictions.fit_probability[own] = odds.fit_probability(doubts, predictions.fullness)[own]
        predictions.least_need[own], predictions.most_need[own] = (
            factor[own] for factor in odds.interval(doubts)
        )
    interval = _widths(predictions.time_error / widening, observed, trusted)
    return LeftOut(
        published_scores(predictions, "left out"), interval, _odds(predictions, observed, doubts, trusted)
    )
