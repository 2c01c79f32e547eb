"""Each device's timeline of computation and communication, from a profiler trace. Times are microseconds."""

import re
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from meshplan.errors import InputError
from meshplan.readers.stream import Progress, Source
from meshplan.readers.trace_events import TraceEvents
from meshplan.readers.trace_names import (
    Work,
    collective_kind,
    element_bytes,
    group_role,
    kernel_work,
    operator_work,
)

MAX_DEVICES = 4096  # in one file

_LATEST_US = 1e19  # a later time is damage; comparing with it also keeps out NaN
_PLACE = re.compile(r"PP rank (\d{1,5}), TP rank (\d{1,5})")
_SHARE_OF_PIPELINE = ("forward-compute", "backward-compute", "optimizer")
_PIPELINE_TRAFFIC = re.compile(
    r"(?:forward|backward)-(?:send|recv)|.*-(all-reduce|all-gather|reduce-scatter)"
)


class Channel(NamedTuple):
    """One kind of collective in one process group, as far as the trace tells them apart."""

    role: str | None  # dp, tp, cp, ep or pp
    collective: str | None
    group: str = ""  # a name that each member gives it
    members: tuple[int, ...] = ()
    size: int = 0


def _times() -> "array[float]":
    return array("d")


@dataclass
class Host:
    steps: dict[str, tuple[float, float]] = field(default_factory=dict)  # start and duration
    loading: "array[float]" = field(default_factory=_times)  # starts and durations, in turn
    allocating: "array[float]" = field(default_factory=_times)
    frees: int = 0


@dataclass
class Timeline:
    """One device. `work` holds starts and durations in turn; `traffic` holds bytes as a third."""

    rank: int | None = None
    stage: int | None = None
    host: Host = field(default_factory=Host)
    work: dict[Work, "array[float]"] = field(default_factory=lambda: defaultdict(_times))
    traffic: dict[Channel, "array[float]"] = field(default_factory=lambda: defaultdict(_times))
    waits: "array[float]" = field(default_factory=_times)  # when a CPU's operator began to wait for a peer


@dataclass(frozen=True)
class Trace:
    name: str
    # GPU kernels; operators of a run on the CPU; or a pipeline's forward and backward passes.
    kind: Literal["kernels", "operators", "passes"]
    timelines: tuple[Timeline, ...]
    device_name: str | None
    world_size: int | None
    notes: tuple[str, ...]


def _whole(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**24 else None


class _Collector:
    """Devices are keyed by process id, and hosts by the rank that a merged file adds to each event."""

    def __init__(self) -> None:
        self.gpus: dict[Any, Timeline] = {}
        self.cpus: dict[int | None, Timeline] = defaultdict(Timeline)
        self.hosts: dict[int | None, Host] = defaultdict(Host)
        self.threads: dict[tuple[Any, Any], Timeline] = defaultdict(Timeline)
        self.places: dict[tuple[Any, Any], tuple[int, int]] = {}
        self.channels: dict[tuple[Any, ...], Channel] = {}

    def add(self, event: dict[str, Any]) -> None:
        phase = event.get("ph")
        if phase == "M" and (place := _PLACE.match(str(event.get("args", {}).get("name")))):
            self.places[event["pid"], event["tid"]] = int(place[1]), int(place[2])
        if phase != "X":
            return
        category, name, args = event.get("cat", "").lower(), event["name"], event.get("args") or {}
        start, duration = float(event["ts"]), float(event["dur"])
        if not (-_LATEST_US < start < _LATEST_US and 0 <= duration < _LATEST_US):
            raise ValueError
        if category == "kernel":
            self._kernel(event["pid"], name, start, duration, args)
        elif category in ("cpu_op", "operator", "user_annotation"):
            self._on_host(name, start, duration, _whole(args.get("rank")))
        elif category in ("cuda_runtime", "runtime"):
            if name in ("cudaMalloc", "cudaFree", "hipMalloc", "hipFree"):
                host = self.hosts[_whole(args.get("rank"))]
                host.allocating.extend((start, duration))
                host.frees += name.endswith("Free")
        elif "step" in args and category == name:
            self._pass(self.threads[event["pid"], event["tid"]], name, start, duration, args["step"])

    def _kernel(self, pid: Any, name: str, start: float, duration: float, args: dict[str, Any]) -> None:
        gpu = self.gpus.get(pid) or self.gpus.setdefault(pid, Timeline(rank=_whole(args.get("rank"))))
        if (work := kernel_work(name)) != Work.TRAFFIC:
            gpu.work[work].extend((start, duration))
            return
        described = ("Collective name", "Process Group Description", "Process Group Name", "Group size")
        key = (name, *map(args.get, described), str(args.get("Process Group Ranks", "")))
        channel = self.channels.get(key) or self.channels.setdefault(key, _channel(name, *key[1:]))
        elements = max(float(args.get("In msg nelems", 0)), float(args.get("Out msg nelems", 0)))
        size = elements * element_bytes(args.get("dtype", "")) if 0 < elements < 1e15 else 0
        gpu.traffic[channel].extend((start, duration, size))

    def _on_host(self, name: str, start: float, duration: float, rank: int | None) -> None:
        if name.startswith("ProfilerStep#"):
            self.hosts[rank].steps.setdefault(name, (start, duration))
        elif name.startswith("enumerate(DataLoader)"):
            self.hosts[rank].loading.extend((start, duration))
        elif self.gpus:
            return
        elif name.startswith("gloo:"):
            if name != "gloo:send":  # it lasts until it is waited for, which can be a whole step later
                channel = Channel("pp" if name == "gloo:recv" else None, collective_kind(name))
                self.cpus[rank].traffic[channel].extend((start, duration, 0))
        elif name.endswith("::wait_tensor"):
            self.cpus[rank].waits.append(start)
        elif (work := operator_work(name)) is not None:
            self.cpus[rank].work[work].extend((start, duration))

    @staticmethod
    def _pass(thread: Timeline, name: str, start: float, duration: float, step: object) -> None:
        if name in _SHARE_OF_PIPELINE:
            thread.work[Work.OTHER].extend((start, duration))
            if name == "optimizer":  # it ends a step, and the next starts there
                thread.host.steps[str(step)] = start + duration, 0.0
        elif found := _PIPELINE_TRAFFIC.fullmatch(name):
            thread.traffic[Channel("dp" if found[1] else "pp", None)].extend((start, duration, 0))

    def stages(self) -> list[Timeline]:
        """Threads that are named for their place in a pipeline, joined into one timeline for each place."""
        joined: dict[tuple[int, str, int], Timeline] = {}
        for (pid, tid), thread in self.threads.items():
            if place := self.places.get((pid, tid)):
                whole = joined.setdefault((place[0], f"{pid!s:>12}", place[1]), Timeline(stage=place[0]))
                whole.work.update(thread.work)
                for channel, times in thread.traffic.items():
                    whole.traffic[channel].extend(times)
                ends = sorted(end for end, _ in thread.host.steps.values())
                whole.host.steps |= {str(a): (a, b - a) for a, b in pairwise(ends)}
        timelines = [joined[place] for place in sorted(joined)]
        for rank, timeline in enumerate(timelines):
            timeline.rank = rank
        return timelines


def _channel(kernel: str, *arguments: Any) -> Channel:
    collective, description, group, size, ranks = arguments
    kind = collective_kind(str(collective or kernel))
    role = "ep" if "ep::" in kernel else group_role(str(description))
    members = () if "..." in ranks else tuple(map(int, re.findall(r"\d{1,7}", ranks)))
    return Channel(role, kind, "" if group is None else f"{group} {ranks}", members, _whole(size) or 0)


def _stage(timeline: Timeline, groups: object) -> int | None:
    """A rank's place in its pipeline's group, where the trace names that group."""
    for group in reversed(groups) if isinstance(groups, list) else []:  # the latest, if it made several
        if isinstance(group, dict) and re.fullmatch(
            r"mesh_pp|PIPELINE_MODEL_PARALLEL_GROUP", str(group.get("pg_desc"))
        ):
            ranks = group.get("ranks")
            if isinstance(ranks, list) and timeline.rank in ranks:
                return ranks.index(timeline.rank) if len(ranks) > 1 else None
    return None


def read_trace(source: Source, progress: Progress | None = None) -> Trace:
    events, found, unreadable = TraceEvents(source, progress), _Collector(), 0
    for event in events:
        try:
            found.add(event)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            unreadable += 1
        if len(found.gpus) > MAX_DEVICES or len(found.hosts) > MAX_DEVICES:
            raise InputError(f"{events.name} is over the limit of {MAX_DEVICES:,} devices. Split it by rank.")
    info, properties = events.header.get("distributedInfo"), events.header.get("deviceProperties")
    info = info if isinstance(info, dict) else {}
    device = properties[0] if isinstance(properties, list) and properties else None
    kind, timelines = _timelines(found, events, on_gpu=device is not None or info.get("backend") == "nccl")
    for timeline in timelines if kind != "passes" else ():
        timeline.host = found.hosts.get(timeline.rank) or found.hosts[None]
        if timeline.rank is None and len(timelines) == 1:
            timeline.rank = _whole(info.get("rank"))
        timeline.stage = _stage(timeline, info.get("pg_config"))
    notes = []
    if events.cut:
        notes.append(f"{events.name} is cut short. Its figures are of the part that is there.")
    if damaged := events.damaged + unreadable:
        notes.append(f"{events.name}: left out {damaged:,} damaged events. Did two ranks write to one file?")
    name = str(device.get("name")) if isinstance(device, dict) else None
    return Trace(events.name, kind, tuple(timelines), name, _whole(info.get("world_size")), tuple(notes))


def _timelines(
    found: _Collector, events: TraceEvents, *, on_gpu: bool
) -> tuple[Literal["kernels", "operators", "passes"], list[Timeline]]:
    if found.gpus:
        return "kernels", list(found.gpus.values())
    if stages := found.stages():
        return "passes", stages
    if found.cpus and not on_gpu:
        for rank, timeline in found.cpus.items():
            timeline.rank = rank
        return "operators", list(found.cpus.values())
    if events.cut:
        raise InputError(f"{events.name} is cut short before its first kernel. Copy it again.")
    raise InputError(
        f"{events.name} holds no GPU kernels. Profile with torch.profiler, and with "
        "ProfilerActivity.CUDA among its activities."
    )
