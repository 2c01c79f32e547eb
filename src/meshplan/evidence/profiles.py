"""From a user's profile to the constants that price one kind of chip."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from meshplan.catalog.constants import fitted_values
from meshplan.evidence.observed import Observed
from meshplan.evidence.tuning import Tuning
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile

_PAST_CAPACITY = 1.02  # the fullness that a run that ran out of memory is raised to
# Raise the need at most this much. A larger gap has another cause, such as a second process on the chip.
_MOST_NEED = 2.0


def _with_memory_runs(tuning: Tuning, runs: list[Job]) -> Tuning:
    """Raise the estimated need of memory until the runs that ran out no longer fit."""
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
    """The constants for one kind of chip. A profile applies only to the chips that it measured."""
    if profile is None or not profile.covers(hardware):
        return Tuning(fitted_values())
    from meshplan.evidence.calibrate import tuned

    own = [run for run in profile.runs if run.cluster.hardware_name == hardware and run.measured]
    return _with_memory_runs(tuned(profile, hardware), own)
