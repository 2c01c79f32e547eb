"""The seconds that one device spends on each kind of work, in each step of a trace.

Kernels overlap, so each figure is the time during which at least one of them ran, not a sum of durations.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from meshplan.readers.trace_names import Work
from meshplan.readers.traces import Channel, Timeline
from meshplan.spec.columns import Array

_SECOND = 1e6  # in a trace's microseconds
MATMULS, ATTENTION, OTHER, IDLE = "matmuls", "attention", "other kernels", "idle"
TRAFFIC = {
    "tp": "tensor-parallel traffic",
    "cp": "context-parallel traffic",
    "ep": "expert traffic",
    "pp": "pipeline traffic and bubble",
    "dp": "data-parallel traffic",
    None: "traffic of unnamed groups",
}


class Intervals:
    """The union of some stretches of time, as intervals that do not overlap, in order."""

    def __init__(self, pieces: Iterable[Array]) -> None:
        """Each piece has rows that begin with a start and a duration."""
        pieces = [np.empty((0, 2)), *pieces]
        starts, ends = (np.concatenate([rows[:, column] for rows in pieces]) for column in (0, 1))
        ends += starts
        # Sorting starts and ends separately saves memory. A gap still shows wherever the nth start
        # comes after the (n-1)th end.
        starts.sort()
        ends.sort()
        gaps = np.ones(len(starts) + 1, dtype=bool)
        gaps[1:-1] = starts[1:] > ends[:-1]
        self.starts = starts = starts[gaps[:-1]]
        self.ends = ends[gaps[1:]]

    @property
    def total_s(self) -> float:
        return float((self.ends - self.starts).sum()) / _SECOND

    def within(self, windows: Array) -> Array:
        """Seconds covered in each window, which is a row of start and end."""
        if not len(self.starts):
            return np.zeros(len(windows))
        last = (np.searchsorted(self.starts, windows, side="right") - 1).clip(0)
        lengths = self.ends - self.starts
        unspent = (self.ends[last] - windows).clip(0, lengths[last])
        so_far = np.cumsum(lengths, out=lengths)[last] - unspent
        return np.asarray((so_far[:, 1] - so_far[:, 0]) / _SECOND)

    def longest_gaps(self, windows: Array) -> Array:
        def longest(start: float, end: float) -> float:
            first, last = np.searchsorted(self.ends, start), np.searchsorted(self.starts, end)
            gaps = np.append(self.starts[first:last], end) - np.append(start, self.ends[first:last])
            return max(float(gaps.max()), 0.0)

        return np.array([longest(*window) / _SECOND for window in windows])


@dataclass(frozen=True)
class Activity:
    """Arrays hold seconds for each step. A trace that marks no steps is one step."""

    rank: int | None
    stage: int | None
    span_s: float
    busy_s: float
    exposed_s: float
    marks_steps: bool
    step: Array
    compute: Array
    exposed: Array  # traffic with no computation beside it
    parts: dict[str, Array]  # they sum to the step
    softmax: Array  # of unfused attention
    loading: Array  # idle while the host is in the data loader
    allocating: Array  # idle while the host is in cudaMalloc or cudaFree
    frees: int
    longest_gap: Array
    calls: dict[Channel, Array]  # rows of seconds and bytes, in order

    @property
    def name(self) -> str:
        return "one device" if self.rank is None else f"rank {self.rank}"


def typical(seconds: Array | Iterable[float]) -> float:
    return float(np.median(list(seconds)))


def _windows(steps: Iterable[tuple[float, float]], busy: Intervals) -> Array:
    """The steps in which the device worked. Kernels run on after the host's last step."""
    last = busy.ends[-1]
    windows: Array = np.array([(start, start + length) for start, length in sorted(steps)]).reshape(-1, 2)
    windows = windows[(windows.mean(axis=1) < last) & (windows[:, 1] > windows[:, 0])]
    if len(windows):
        work = busy.within(windows)
        windows = windows[work > 0.1 * np.median(work)]
    if len(windows) and 0 < last - windows[-1, 1] < 0.5 * (windows[-1, 1] - windows[-1, 0]):
        windows[-1, 1] = last
    return np.asarray(windows)


def _rows(times: Any, columns: int = 2) -> Array:
    return np.asarray(times, dtype=float).reshape(-1, columns)


def activity_of(timeline: Timeline) -> Activity:
    """Only one set of intervals is held at a time, to bound the memory that a large trace takes."""
    work = {kind: _rows(timeline.work.get(kind, ())) for kind in Work}
    if waits := sorted(timeline.waits):  # drop operators that span a wait for a peer, but not their children
        for kind, rows in work.items():
            work[kind] = rows[np.searchsorted(waits, rows[:, 0]) == np.searchsorted(waits, rows.sum(axis=1))]
    traffic = {channel: _rows(times, 3) for channel, times in timeline.traffic.items()}
    everything = [*work.values(), *traffic.values()]
    busy = Intervals(everything)
    first, last, busy_s = busy.starts[0], busy.ends[-1], busy.total_s
    marked = _windows(timeline.host.steps.values(), busy)
    windows = marked if len(marked) else np.array([[first, last]])
    step, working = (windows[:, 1] - windows[:, 0]) / _SECOND, busy.within(windows)
    longest_gap = busy.longest_gaps(windows)
    del busy

    def covered(*pieces: Array) -> Array:
        return Intervals(pieces).within(windows)

    def idle_during(times: Any) -> Array:
        return np.asarray(covered(*everything, _rows(times)) - working if times else 0 * step)

    compute_s, softmax = Intervals(work.values()).total_s, covered(work[Work.SOFTMAX])
    unfused = not len(work[Work.ATTENTION]) and softmax.sum() > 0.02 * compute_s
    attention = Work.SOFTMAX if unfused else Work.ATTENTION
    order = {MATMULS: [work[Work.MATMUL]], ATTENTION: [work[attention]]}
    order[OTHER] = [rows for kind, rows in work.items() if kind not in (Work.MATMUL, attention)]
    for role, name in TRAFFIC.items():
        if own := [rows for channel, rows in traffic.items() if channel.role == role]:
            order[name] = own
    # Each part gets the time that those before it have not covered.
    so_far = [covered(*pieces) for pieces in accumulate(order.values())]
    parts = dict(zip([*order, IDLE], np.diff([0 * step, *so_far, step], axis=0), strict=True))
    compute = parts[MATMULS] + parts[ATTENTION] + parts[OTHER]
    return Activity(
        rank=timeline.rank,
        stage=timeline.stage,
        span_s=float(last - first) / _SECOND,
        busy_s=busy_s,
        exposed_s=max(busy_s - compute_s, 0.0),
        marks_steps=bool(len(marked)),
        step=step,
        compute=compute,
        exposed=working - compute,
        parts=parts,
        softmax=softmax * unfused,
        loading=idle_during(timeline.host.loading),
        allocating=idle_during(timeline.host.allocating),
        frees=timeline.host.frees,
        longest_gap=longest_gap,
        calls={channel: rows[rows[:, 0].argsort(), 1:] / (_SECOND, 1) for channel, rows in traffic.items()},
    )
