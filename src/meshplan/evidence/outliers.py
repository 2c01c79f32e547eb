"""Runs that are too far from their estimate for the estimate's own error to explain."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import exp, log
from statistics import fmean
from typing import get_args

import numpy as np

from meshplan.catalog.hardware import chip_of
from meshplan.cost.table import Constants
from meshplan.evidence.interval import half_widths
from meshplan.evidence.likeness import Traits, work_traits_of
from meshplan.evidence.observed import Observed
from meshplan.evidence.tuning import Tuning
from meshplan.spec.job import Framework, Job

FAR = 1.5  # half-widths of the 80% interval, in logarithms: about the ends of a 95% interval
# An outlier is also off by at least this factor. Healthy clusters differ by less, and calibration should
# learn that.
_FAULTY = 1.5

Work = tuple[object, ...]


def far_limits(expected_s: float, high_s: float) -> tuple[float, float]:
    """The step times beyond which a run is far from its estimate. `high_s` ends the 80% interval."""
    reach = (high_s / expected_s) ** FAR
    return expected_s / reach, expected_s * reach


def is_timed(run: Job) -> bool:
    return bool(run.measured and run.measured.step_time_s)


def outlying(runs: Sequence[Job], tuning: Tuning) -> dict[int, float]:
    """Measured over estimated time, by index, for runs so far off that a fault or a typo is likelier.

    Nothing is known of a chip from an unknown maker, such as a probed CPU, so no run on one is surprising.
    """
    places = [at for at, run in enumerate(runs) if is_timed(run) and chip_of(run.cluster).vendor != "other"]
    if not places:
        return {}
    timed = [runs[at] for at in places]
    errors = Observed.of(timed, tuning.figures).time_errors(tuning.constants)
    far = np.abs(errors) > np.maximum(FAR * half_widths(timed), log(_FAULTY))
    return {at: exp(-error) for at, error, is_far in zip(places, errors, far, strict=True) if is_far}


def _work(traits: Traits) -> Work:
    """The traits without the trainer. Otherwise a search would escape the slowdown by switching trainer."""
    return (*traits[0], *(label for label in traits[1] if label not in get_args(Framework)))


@dataclass(frozen=True)
class TuningWithOutliers(Tuning):
    """An outlier moves only the same work: its model, cluster, sequence length and precision."""

    factors: Mapping[Work, float] = field(default_factory=dict)

    def constants_for(self, jobs: Iterable[Traits]) -> Constants:
        jobs = list(jobs)
        k = super().constants_for(jobs)
        own = np.array([self.factors.get(_work(traits), 1.0) for traits in jobs])
        return {**k, "measured_time": k["measured_time"] * own}


def with_outliers(tuning: Tuning, outliers: Sequence[Job]) -> Tuning:
    """Apply each outlier to its own work, unless that work also has a run that is not an outlier."""
    traits = list(work_traits_of(outliers))
    sound = set(map(_work, work_traits_of(tuning.runs)))
    errors = Observed.of(outliers, tuning.figures).time_errors(tuning.constants_for(traits))
    by_work = defaultdict(list)
    for each, error in zip(traits, errors.tolist(), strict=True):
        by_work[_work(each)].append(-error)
    factors = {work: exp(fmean(logs)) for work, logs in by_work.items() if work not in sound}
    return TuningWithOutliers(**vars(tuning), factors=factors)
