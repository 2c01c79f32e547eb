"""Score the model on runs: as it ships, with a profile, or leaving each source out of the fit."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from meshplan.errors import InputError
from meshplan.evidence.fit import left_out_constants
from meshplan.evidence.interval import COVERAGE, Evidence, half_widths
from meshplan.evidence.likeness import work_traits_of
from meshplan.evidence.observed import Observed, source_of
from meshplan.evidence.published import published_rows, published_runs
from meshplan.evidence.scores import Basis, Predictions, Scores, score, weighted_quantile
from meshplan.evidence.tuning import Tuning, tuning_for
from meshplan.spec.columns import Array
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.trainers.table import check_priceable

Progress = Callable[[int, int], None]


def _predict(runs: Sequence[Job], labels: Array, tuning_of: Callable[[str], Tuning]) -> Predictions:
    """Runs with one label are priced with one tuning."""
    columns = np.empty((5, len(runs)))
    for label in np.unique(labels).tolist():
        rows, tuning = np.flatnonzero(labels == label), tuning_of(label)
        some = [runs[row] for row in rows.tolist()]
        observed, k = Observed.of(some, tuning.figures), tuning.constants_for(work_traits_of(some))
        step_s = observed.step_s(k)
        errors = np.log(step_s / observed.time), observed.memory_errors(k)
        columns[:, rows] = step_s, *errors, observed.fullness(k), half_widths(some, tuning.runs)
    return Predictions(*columns)


def _priceable(runs: Sequence[Job], unpriced: Counter[str], warn: Callable[[str], None] | None) -> list[Job]:
    """The runs that their chips can run. The others are added to `unpriced`."""
    kept, errors = [], []
    for place, run in enumerate(runs, 1):
        try:
            check_priceable(run)
            kept.append(run)
        except InputError as error:
            unpriced[source_of(run)] += 1
            errors.append(f"Run {place if run.id is None else run.id}: {error}")
    if errors and not kept:
        raise InputError(errors[0])
    if warn:
        for message in errors[:10]:
            warn(f"Counted as 100% off: {message}")
    return kept


def validate(
    runs: Sequence[Job],
    profile: Profile | None = None,
    unpriced: Mapping[str, int] | None = None,
    warn: Callable[[str], None] | None = None,
) -> Scores:
    """In sample if the shipped fit or the profile has seen any of the runs."""
    unpriced = Counter(unpriced)
    runs = _priceable(runs, unpriced, warn)
    hardware = np.array([run.cluster.hardware_name for run in runs])
    made = _predict(runs, hardware, lambda name: tuning_for(profile, name))
    fitted = {row["source"]["key"] for row in published_rows()}
    calibrated = set(profile.runs if profile else ())
    basis: Basis = (
        "in sample" if any(source_of(run) in fitted or run in calibrated for run in runs) else "unseen"
    )
    return score(Observed.of(runs), made, basis, unpriced)


def interval_widths(errors: Array, widening: Array, observed: Observed, among: Array) -> dict[str, float]:
    """The half-widths, before widening, that would have covered 80% of some runs' errors."""
    kinds = {"dense": ~observed.moe, "moe": observed.moe}
    rows = {kind: chosen & among & np.isfinite(errors) for kind, chosen in kinds.items()}
    return {
        kind: weighted_quantile((np.abs(errors) / widening)[chosen], observed.sources[chosen], COVERAGE)
        for kind, chosen in rows.items()
    }


def left_out(progress: Progress | None = None) -> tuple[Scores, dict[str, float]]:
    """The published runs' scores, each source's from the others alone, and the interval that they imply."""
    runs = published_runs()
    observed, fits = Observed.of(runs), left_out_constants(runs, progress)
    made = _predict(runs, observed.sources, lambda source: Tuning(fits[source]))
    evidence = {source: Evidence.of([run for run in runs if source_of(run) != source]) for source in fits}
    widening = np.array([evidence[source_of(run)].widening(run) for run in runs])
    widths = {s: interval_widths(made.time_error, widening, observed, observed.sources != s) for s in fits}
    own = np.array([widths[source_of(run)]["moe" if run.model.moe else "dense"] for run in runs])
    scores = score(observed, replace(made, half_width=own * widening), "left out", {})
    return scores, interval_widths(made.time_error, widening, observed, np.ones(len(runs), dtype=bool))
