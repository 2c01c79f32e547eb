"""The constants to price with: the shipped ones, or those adjusted to a user's profile."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from meshplan.catalog.constants import fitted_values
from meshplan.cost.table import Constants
from meshplan.evidence.likeness import Traits, likeness, work_traits_of
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile


@dataclass(frozen=True)
class Tuning:
    constants: Mapping[str, float]
    figures: Mapping[str, float] = field(default_factory=dict)
    runs: tuple[Job, ...] = ()  # the timed runs that it has learnt from
    pulls: tuple[float, ...] = ()  # how far each of them moves the logarithm of a like job's step time

    def constants_for(self, jobs: Iterable[Traits]) -> Constants:
        if not self.runs:
            return self.constants
        near = np.exp(likeness(list(jobs), list(work_traits_of(self.runs))) @ np.array(self.pulls))
        return {**self.constants, "measured_time": self.constants["measured_time"] * near}


@lru_cache(maxsize=16)
def tuning_for(profile: Profile | None, hardware: str) -> Tuning:
    """A profile says nothing of other chips than its own."""
    if profile is None or not profile.covers(hardware):
        return Tuning(fitted_values())
    from meshplan.evidence.calibrate import tuned

    return tuned(profile, hardware)
