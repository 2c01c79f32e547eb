"""Patterns in a series of step times: warm-up, a lasting drop, drift, pauses and jitter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from meshplan.diagnosis.causes import suspect
from meshplan.diagnosis.result import Suspect
from meshplan.formatting import seconds
from meshplan.spec.columns import Array

Series = Sequence[tuple[int, float]]  # step numbers and seconds
Events = Mapping[str, Sequence[int]]  # the steps at which the log spoke of a checkpoint or an evaluation

LEAST_STEPS = 10  # fewer show no pattern
_LEAST_STRETCH = 5  # logged steps on each side of a lasting change
_LEAST_CHANGE = 0.04  # of the step; one slow GPU took BLOOM from 149 to 140 TFLOP/s
_LEAST_COST = 0.02  # of the run's time: cheaper pauses are part of any healthy run
_JITTER = 0.08  # standard deviation over the median
_DRAWN = 2000  # the most steps that a result holds, for drawing
_EVENTS = {
    "checkpoint": ("Each comes with a checkpoint.", "Save less often, or asynchronously in another process."),
    "evaluation": ("Each comes with an evaluation.", "Evaluate less often, or on fewer samples."),
}


@dataclass(frozen=True)
class Patterns:
    suspects: tuple[Suspect, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Pause:
    step: int
    lost_s: float


def _spread(values: Array) -> float:
    """A standard deviation that outliers do not move: the scaled median absolute deviation."""
    return float(1.4826 * np.median(np.abs(values - np.median(values))))


def _spacing(numbers: Array) -> tuple[float, Array]:
    """The usual number of steps between two logged ones, and the number that each of them stands for."""
    interval = float(np.median(np.diff(numbers)))
    return interval, np.diff(numbers, prepend=numbers[0] - interval)


def _warm_up(times: Array) -> int:
    """How many of the first steps are slower than is usual in the second quarter."""
    later = times[len(times) // 4 : len(times) // 2 + 1]
    slow = times[: len(times) // 4] > np.median(later) * 1.1 + 3 * _spread(later)
    return len(slow) if slow.all() else int(slow.argmin())


def _two_levels(times: Array) -> Array:
    """The best fit with one lasting change, placed where the steps cross the level midway."""
    end = max(_LEAST_STRETCH, len(times) // 100)
    above = np.sign(times - (np.median(times[:end]) + np.median(times[-end:])) / 2)
    sums = np.abs(np.cumsum(above) * 2 - above.sum())[_LEAST_STRETCH - 1 : -_LEAST_STRETCH]
    at = _LEAST_STRETCH + int(sums.argmax())
    return np.repeat([np.median(times[:at]), np.median(times[at:])], [at, len(times) - at])


def _line(numbers: Array, times: Array) -> Array:
    """A straight line with the slope from the first third's median to the last third's."""
    third = len(times) // 3
    rise, run = (np.median(each[-third:]) - np.median(each[:third]) for each in (times, numbers))
    sloped = rise / run * numbers
    return np.asarray(sloped + np.median(times - sloped))


def _trend(numbers: Array, times: Array) -> tuple[str, Array]:
    """The trend (flat, change or drift), and each step's time without pauses or noise."""
    fits = {"change": _two_levels(times), "drift": _line(numbers, times)}
    errors = {kind: float(np.abs(times - fit).mean()) for kind, fit in fits.items()}
    kind = min(errors, key=errors.__getitem__)
    fit, flat = fits[kind], np.full(len(times), np.median(times))
    least = max(_LEAST_CHANGE * abs(fit[0]), 3 * _spread(times - fit))
    if fit.min() > 0 and abs(fit[-1] - fit[0]) > least and errors[kind] < np.abs(times - flat).mean():
        return kind, fit
    return "flat", flat


def _pauses(numbers: Array, times: Array, usual: Array, widths: Array) -> list[_Pause]:
    """Slow steps in a row are one pause."""
    excess = times - usual
    slow = excess > np.maximum(0.05 * usual, 5 * _spread(excess))
    edges = np.flatnonzero(np.diff(slow, prepend=False, append=False)).reshape(-1, 2)
    lost = excess * widths
    return [
        # Date a pause by its first step that loses half as much as its worst, which noise moves least.
        _Pause(
            int(numbers[start + (lost[start:end] > lost[start:end].max() / 2).argmax()]),
            lost[start:end].sum(),
        )
        for start, end in edges
    ]


def _periodic(pauses: list[_Pause], steps: float, interval: float) -> tuple[list[_Pause], int] | None:
    """The costliest pauses that recur at a fixed period all through the run, and that period."""
    by_cost = sorted(pauses, key=lambda each: -each.lost_s)
    costs = [each.lost_s for each in by_cost] + [0]
    # Try all the pauses, then only the costliest, wherever those clearly cost more than the rest.
    for count in (count for count in range(len(pauses), 2, -1) if costs[count - 1] > 1.3 * costs[count]):
        at = np.sort([each.step for each in by_cost[:count]])
        gaps = np.diff(at)
        period = float(np.quantile(gaps, 0.5, method="higher"))
        slack = max(0.1 * period, interval if period >= 4 * interval > 4 else 0)
        in_time = np.abs(gaps - period) <= slack
        if in_time.sum() >= max(2, 0.6 * len(gaps)) and (in_time.sum() + 2) * period >= 0.6 * steps:
            return by_cost[:count], round(period)
    return None


def _at_pauses(pauses: list[_Pause], events: Events, interval: float) -> tuple[str, str]:
    """What the log says at the pauses, and the fix for that."""
    for name, words in _EVENTS.items():
        if seen := events.get(name):
            at = np.array(seen)
            near = sum(np.abs(at - each.step).min() <= interval for each in pauses[:200])
            if near >= 0.7 * len(pauses[:200]):
                return words
    return "The steps alone cannot tell saving, evaluation and garbage collection apart.", ""


def _trend_suspects(kind: str, numbers: Array, usual: Array, *, experts: bool) -> list[Suspect]:
    first, last = seconds(usual[0]), seconds(usual[-1])
    cost = usual[-1] - usual[0]
    if kind == "change":
        at = int(numbers[(usual != usual[0]).argmax()])
        evidence = f"At step {at:,}, steps went from {first} to {last} and stayed there."
        return [
            suspect("slow-rank", "likely", f"{evidence} One slow GPU holds up all the others.", cost),
            suspect("network", "possible", f"A link that degraded at step {at:,} would look the same.", cost),
        ]
    evidence = f"Steps grew steadily from {first} to {last}."
    routers = "A router that comes to favour some experts slows steps in the same way."
    drift = suspect("drift", "likely", evidence, cost)
    return [drift, suspect("expert-imbalance", "possible", routers, cost)] if experts else [drift]


def _pause_findings(
    numbers: Array, times: Array, usual: Array, events: Events
) -> tuple[list[Suspect], list[str], bool]:
    """The suspects and notes that pauses give, and whether they keep a rhythm."""
    interval, widths = _spacing(numbers)
    steps, total = widths.sum(), (times * widths).sum()
    pauses = _pauses(numbers, times, usual, widths)
    if rhythm := _periodic(pauses, steps, interval):
        periodic, period = rhythm
        lost = sum(each.lost_s for each in periodic)
        if lost < _LEAST_COST * total:
            return [], [], True
        reason, fix = _at_pauses(periodic, events, interval)
        evidence = (
            f"Every {period:,} steps the run loses {seconds(lost / len(periodic))}: {len(periodic):,} times, "
            f"and {lost / total:.0%} of its time. {reason}"
        )
        return [suspect("periodic-pauses", "shown", evidence, lost / steps, fix=fix)], [], True
    costs = sorted(each.lost_s for each in pauses)
    if len(pauses) >= 5 and sum(costs[:-2]) >= 0.05 * total:  # not just one or two long ones
        lost = sum(costs)
        evidence = f"The run stalls {len(pauses):,} times at random, for {lost / total:.0%} of its time."
        loader = suspect("data-loading", "likely", evidence, lost / steps)
        network = suspect("network", "possible", "A shared network stalls in the same way.", lost / steps)
        return [loader, network], [], False
    if pauses and costs[-1] >= 0.05 * total:
        worst = max(pauses, key=lambda each: each.lost_s)
        return [], [f"A pause at step {worst.step:,} cost {seconds(worst.lost_s)}."], False
    return [], [], False


def _jitter_suspects(times: Array, usual: Array) -> list[Suspect]:
    if _spread(times - usual) < _JITTER * np.median(times):
        return []
    low, high = np.quantile(times, [0.05, 0.95])
    evidence, cost = f"Step times vary between {seconds(low)} and {seconds(high)}.", np.median(times) - low
    loader = "A data loader that barely keeps up also makes them vary."
    return [
        suspect("uneven-batches", "likely", evidence, cost),
        suspect("data-loading", "possible", loader, cost),
    ]


def _ends_in_a_pause(numbers: Array, times: Array, usual: Array) -> bool:
    """Whether what looks like a lasting change is just the last of the periodic pauses."""
    interval, widths = _spacing(numbers)
    pauses = _pauses(numbers, times, np.full(len(times), np.median(times)), widths)
    rhythm = _periodic(pauses, widths.sum(), interval)
    return rhythm is not None and int(np.count_nonzero(usual != usual[0])) * interval < rhythm[1]


def patterns_in(series: Series, events: Events, *, experts: bool = False) -> Patterns:
    if len(series) < LEAST_STEPS:
        return Patterns()
    numbers, times = np.array(series, dtype=float).T
    suspects, notes = list[Suspect](), list[str]()
    if skipped := min(_warm_up(times), len(times) - LEAST_STEPS):
        notes.append(f"Warm-up lasted until step {numbers[skipped - 1]:,.0f}, and is left out.")
        numbers, times = numbers[skipped:], times[skipped:]
    kind, usual = _trend(numbers, times)
    if kind == "change" and _ends_in_a_pause(numbers, times, usual):
        usual = np.full(len(times), np.median(times))
    if usual[-1] > usual[0]:
        suspects += _trend_suspects(kind, numbers, usual, experts=experts)
    elif usual[-1] < usual[0]:
        notes.append(f"Steps got quicker, from {seconds(usual[0])} to {seconds(usual[-1])}.")
    of_pauses, remarks, periodic = _pause_findings(numbers, times, usual, events)
    of_jitter = [] if periodic else _jitter_suspects(times, usual)
    return Patterns((*suspects, *of_pauses, *of_jitter), (*notes, *remarks))


def thinned(series: Series) -> tuple[tuple[int, float], ...]:
    """Few enough steps to draw, with the pauses kept."""
    width = -(-len(series) // _DRAWN) or 1
    stretches = (series[start : start + width] for start in range(0, len(series), width))
    return tuple(max(stretch, key=lambda step: step[1]) for stretch in stretches)
