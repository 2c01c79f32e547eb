"""Score the model on runs, as it ships or with a profile."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields

import numpy as np

from meshplan.errors import InputError
from meshplan.evidence.interval import half_widths
from meshplan.evidence.likeness import work_traits_of
from meshplan.evidence.memory_odds import Doubts, shipped_odds
from meshplan.evidence.observed import Observed, source_of
from meshplan.evidence.profiles import tuning_for
from meshplan.evidence.published import published_rows
from meshplan.evidence.scores import Basis, Predictions, Scores, score
from meshplan.evidence.tuning import Tuning
from meshplan.spec.columns import Array
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.trainers.table import check_priceable


def predict(runs: Sequence[Job], labels: Array, tuning_of: Callable[[str], Tuning]) -> Predictions:
    """Runs with one label are priced with one tuning."""
    columns = np.empty((len(fields(Predictions)), len(runs)))
    odds = shipped_odds()
    for label in np.unique(labels).tolist():
        rows, tuning = np.flatnonzero(labels == label), tuning_of(label)
        some = [runs[row] for row in rows.tolist()]
        observed = Observed.of(some, tuning.figures)
        k = tuning.constants_for(work_traits_of(some))
        step_s, fullness, doubts = observed.step_s(k), observed.fullness(k), Doubts.of(some, tuning.sized)
        errors = np.log(step_s / observed.time), observed.memory_errors(k)
        chances = odds.fit_probability(doubts, fullness), *odds.interval(doubts)
        columns[:, rows] = step_s, *errors, fullness, half_widths(some, tuning.runs), *chances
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
    """Score the estimates of these runs. It is "in sample" if the shipped fit or the profile saw any."""
    unpriced = Counter(unpriced)
    runs = _priceable(runs, unpriced, warn)
    hardware = np.array([run.cluster.hardware_name for run in runs])
    predictions = predict(runs, hardware, lambda name: tuning_for(profile, name))
    fitted = {row["source"]["key"] for row in published_rows()}
    calibrated = set(profile.runs if profile else ())
    basis: Basis = (
        "in sample" if any(source_of(run) in fitted or run in calibrated for run in runs) else "unseen"
    )
    return score(Observed.of(runs), predictions, basis, unpriced)
