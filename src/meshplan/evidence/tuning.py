"""The constants to price with: the shipped ones, or those adjusted to a user's profile."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from meshplan.cost.table import Constants
from meshplan.evidence.likeness import Traits, likeness, work_traits_of
from meshplan.spec.job import Job


@dataclass(frozen=True)
class Tuning:
    constants: Mapping[str, float]
    figures: Mapping[str, float] = field(default_factory=dict)  # measured speeds that override the chip's
    runs: tuple[Job, ...] = ()  # the timed runs that it has learnt from
    pulls: tuple[float, ...] = ()  # how far each of them moves the logarithm of a similar job's step time
    sized: tuple[Job, ...] = ()  # the runs that measured their memory

    def constants_for(self, jobs: Iterable[Traits]) -> Constants:
        """The constants, with each job's time corrected by the user's runs that resemble it."""
        if not self.runs:
            return self.constants
        near = np.exp(likeness(list(jobs), list(work_traits_of(self.runs))) @ np.array(self.pulls))
        return {**self.constants, "measured_time": self.constants["measured_time"] * near}
