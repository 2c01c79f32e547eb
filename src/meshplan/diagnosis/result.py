"""What a diagnosis says. Field names are the JSON keys."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, get_args

from meshplan.formatting import Result

# Shown: seen directly. Likely: the evidence points to it. Possible: nothing rules it out.
Certainty = Literal["shown", "likely", "possible"]
Verdict = Literal["as expected", "a little slow", "slow", "faster than expected", "out of memory", "unknown"]


@dataclass(frozen=True)
class Suspect:
    cause: str
    certainty: Certainty
    explains_s: float | None  # of each step
    evidence: str
    test: str  # the measurement that would settle it
    fix: str


@dataclass(frozen=True)
class Device:
    """One GPU of a trace, over the whole file."""

    rank: int | None
    stage: int | None
    span_s: float  # from its first kernel to its last
    busy_s: float  # while any kernel ran
    exposed_comm_s: float  # while only communication ran
    waiting_s: float | None  # inside collectives, for a later rank. None without the traces of its peers


@dataclass(frozen=True)
class StepPart:
    """Seconds a step on one kind of work, as the mean over the traced devices."""

    part: str
    measured_s: float
    expected_s: float | None


@dataclass(frozen=True)
class Traffic:
    """The collectives of one kind in one process group, over the whole trace."""

    group: str | None  # dp, tp, cp, ep or pp
    collective: str
    ranks: int
    ranks_traced: int  # with fewer than all, the transfer may include waiting
    calls: int
    transfer_s: float  # each call's shortest time on any rank
    bus_bandwidth: float | None  # bytes/s of the large messages, in nccl-tests' terms


@dataclass(frozen=True)
class Diagnosis(Result):
    verdict: Verdict
    summary: str
    expected_s: float | None
    expected_range_s: tuple[float, float] | None  # the 80% interval
    measured_s: float | None  # the median step
    suspects: tuple[Suspect, ...]  # likeliest first
    devices: tuple[Device, ...]
    parts: tuple[StepPart, ...]
    traffic: tuple[Traffic, ...]
    steps: tuple[tuple[int, float], ...]  # number and seconds; of a long run, the slowest of each stretch
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [f"{place}. {each.cause}: {each.evidence}" for place, each in enumerate(self.suspects, 1)]
        return "\n".join([self.summary, *lines])


def ranked(suspects: Iterable[Suspect]) -> tuple[Suspect, ...]:
    """One suspect for each cause, most certain first. Shown ones go by cost; the rest keep their order."""

    def place(suspect: Suspect) -> tuple[int, float]:
        cost = suspect.explains_s or 0 if suspect.certainty == "shown" else 0
        return get_args(Certainty).index(suspect.certainty), -cost

    by_cause: dict[str, Suspect] = {}
    for each in sorted(suspects, key=place):
        first = by_cause.setdefault(each.cause, each)
        if first is not each and (each.certainty != "possible" or first.explains_s is None):
            by_cause[each.cause] = replace(
                first,
                evidence=f"{first.evidence} {each.evidence}",
                explains_s=each.explains_s if first.explains_s is None else first.explains_s,
            )
    return tuple(sorted(by_cause.values(), key=place))
