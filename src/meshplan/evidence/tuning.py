"""The constants to price with: the shipped ones, or those adjusted to a user's profile."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from meshplan.catalog.constants import fitted_values
from meshplan.cost.table import Constants
from meshplan.evidence.likeness import Traits, likeness, work_traits_of
from meshplan.evidence.observed import Observed
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile

_PAST_CAPACITY = 1.02
_MOST_NEED = (
    2.0  # a run that fails with more to spare than this failed for another reason, such as a second process
)


@dataclass(frozen=True)
class Tuning:
    constants: Mapping[str, float]
    figures: Mapping[str, float] = field(default_factory=dict)
    runs: tuple[Job, ...] = ()  # the timed runs that it has learnt from
    pulls: tuple[float, ...] = ()  # how far each of them moves the logarithm of a like job's step time
    sized: tuple[Job, ...] = ()  # the runs that measured their memory

    def constants_for(self, jobs: Iterable[Traits]) -> Constants:
        if not self.runs:
            return self.constants
        near = np.exp(likeness(list(jobs), list(work_traits_of(self.runs))) @ np.array(self.pulls))
        return {**self.constants, "measured_time": self.constants["measured_time"] * near}


def _with_memory_runs(tuning: Tuning, runs: list[Job]) -> Tuning:
    """A run that ran out of memory needed more than the chip had, so the need is raised until it does
    not fit."""
    sized = tuple(
        run for run in runs if run.measured and run.measured.peak_memory_gib and not run.measured.oom
    )
    need = 1.0
    if failed := [run for run in runs if run.measured and run.measured.oom]:
        fullness = Observed.of(failed, tuning.figures).fullness(tuning.constants).min()
        need = float(np.clip(_PAST_CAPACITY / fullness, 1, _MOST_NEED))
    return replace(tuning, constants={**tuning.constants, "measured_need": need}, sized=sized)


@lru_cache(maxsize=16)
def tuning_for(profile: Profile | None, hardware: str) -> Tuning:
    """A profile says nothing of other chips than its own."""
    if profile is None or not profile.covers(hardware):
        return Tuning(fitted_values())
    from meshplan.evidence.calibrate import tuned

    own = [run for run in profile.runs if run.cluster.hardware_name == hardware and run.measured]
    return _with_memory_runs(tuned(profile, hardware), own)
