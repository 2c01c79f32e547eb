"""One device's timeline, boiled down to seconds. Kernels overlap, so every figure is a union, not a sum."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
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


class Union:
    """Stretches of time that do not overlap, in order."""

    def __init__(self, starts: Array, ends: Array) -> None:
        order = starts.argsort(kind="stable")
        starts, ends = starts[order], ends[order]
        np.maximum.accumulate(ends, out=ends)
        apart = starts[1:] > ends[:-1]
        self.starts = np.concatenate([starts[:1], starts[1:][apart]])
        self.ends = np.concatenate([ends[:-1][apart], ends[-1:]])

    @classmethod
    def of(cls, times: Any, columns: int = 2) -> "Union":
        rows = np.asarray(times, dtype=float).reshape(-1, columns)
        return cls(rows[:, 0], rows[:, 0] + rows[:, 1])

    def __or__(self, other: "Union") -> "Union":
        if not len(other.starts):
            return self
        return Union(np.concatenate([self.starts, other.starts]), np.concatenate([self.ends, other.ends]))

    @property
    def total_s(self) -> float:
        return float((self.ends - self.starts).sum()) / _SECOND

    def within(self, windows: Array) -> Array:
        """Seconds covered in each window, which is a row of start and end."""
        if not len(self.starts):
            return np.zeros(len(windows))
        last = (np.searchsorted(self.starts, windows, side="right") - 1).clip(0)
        lengths = self.ends - self.starts
        so_far = np.cumsum(lengths)[last] - (self.ends[last] - windows).clip(0, lengths[last])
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


def _windows(steps: Iterable[tuple[float, float]], busy: Union) -> Array:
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


def activity_of(timeline: Timeline) -> Activity:
    """Empties the timeline as it goes, since a large trace leaves no room for copies."""
    layers = {work: Union.of(timeline.work.pop(work, [])) for work in Work if work != Work.TRAFFIC}
    by_role: dict[str | None, Union] = defaultdict(lambda: Union.of([]))
    calls = {}
    for channel, times in timeline.traffic.items():
        by_role[channel.role] |= Union.of(times, 3)
        rows = np.asarray(times).reshape(-1, 3)
        calls[channel] = rows[rows[:, 0].argsort(kind="stable"), 1:] / (_SECOND, 1)
    compute = layers[Work.MATMUL] | layers[Work.ATTENTION] | layers[Work.SOFTMAX] | layers.pop(Work.OTHER)
    busy = compute
    for each in by_role.values():
        busy |= each
    marked = _windows(timeline.host.steps.values(), busy)
    windows = marked if len(marked) else np.array([[busy.starts[0], busy.ends[-1]]])
    step, working = (windows[:, 1] - windows[:, 0]) / _SECOND, busy.within(windows)

    # Each part gets the time that those before it have not covered.
    unfused = not layers[Work.ATTENTION].total_s and layers[Work.SOFTMAX].total_s > 0.02 * compute.total_s
    order = {MATMULS: layers[Work.MATMUL], ATTENTION: layers[Work.SOFTMAX if unfused else Work.ATTENTION]}
    order |= {OTHER: compute} | {name: by_role[role] for role, name in TRAFFIC.items() if role in by_role}
    parts, covered, before = {}, Union.of([]), np.zeros(len(windows))
    for name, each in order.items():
        covered = compute if name == OTHER else covered | each
        parts[name], before = covered.within(windows) - before, covered.within(windows)
    parts[IDLE] = step - working

    def idle_during(times: Any) -> Array:
        return np.asarray((busy | Union.of(times)).within(windows) - working)

    return Activity(
        rank=timeline.rank,
        stage=timeline.stage,
        span_s=float(busy.ends[-1] - busy.starts[0]) / _SECOND,
        busy_s=busy.total_s,
        exposed_s=max(busy.total_s - compute.total_s, 0.0),
        marks_steps=bool(len(marked)),
        step=step,
        compute=compute.within(windows),
        exposed=working - compute.within(windows),
        parts=parts,
        softmax=layers[Work.SOFTMAX].within(windows) * unfused,
        loading=idle_during(timeline.host.loading),
        allocating=idle_during(timeline.host.allocating),
        frees=timeline.host.frees,
        longest_gap=busy.longest_gaps(windows),
        calls=calls,
    )
