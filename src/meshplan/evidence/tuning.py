"""The constants to price with: the shipped ones, or those adjusted to a user's profile."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from meshplan.catalog.constants import fitted_values
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile


@dataclass(frozen=True)
class Tuning:
    constants: Mapping[str, float]
    figures: Mapping[str, float] = field(default_factory=dict)
    runs: tuple[Job, ...] = ()  # the timed runs that it has learnt from


@lru_cache(maxsize=16)
def tuning_for(profile: Profile | None, hardware: str) -> Tuning:
    """A profile says nothing of other chips than its own."""
    if profile is None or not profile.covers(hardware):
        return Tuning(fitted_values())
    from meshplan.evidence.calibrate import tuned

    return tuned(profile, hardware)
