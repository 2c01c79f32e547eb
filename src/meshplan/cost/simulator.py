"""An event simulator of pipeline schedules: work starts when its rank is free and its input has come."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, get_args

from meshplan.cost.schedules import Work, rank_order
from meshplan.errors import InputError, shown, suggestion
from meshplan.spec.job import Schedule
from meshplan.spec.stages import rank_of_chunk

MAX_EVENTS = 400_000

_KINDS: dict[str, Literal["F", "B", "W"]] = {"F": "F", "B": "B", "BW": "B", "W": "W"}
_HOLDS = {"F": 1, "B": 0, "BW": -1, "W": -1}  # how each pass changes the number of chunks in flight


@dataclass(frozen=True, slots=True)
class Event:
    """One pass of one chunk. In schedules without W events, B includes the weight gradient."""

    rank: int
    chunk: int
    microbatch: int
    kind: Literal["F", "B", "W"]
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Timeline:
    events: tuple[Event, ...]  # by rank, then by time
    duration_s: float
    bubble_share: float  # idle time over all ranks' time
    peak_in_flight: tuple[int, ...]  # per rank: chunk-microbatches between forward and weight gradient


def simulate(
    schedule: Schedule,
    pp: int,
    vpp: int,
    microbatches: int,
    forward_s: Sequence[float],
    backward_input_s: Sequence[float],
    backward_weight_s: Sequence[float],
    hop_s: float = 0.0,
) -> Timeline:
    """One step. Times are for each chunk and microbatch. A send takes `hop_s`, and occupies no rank."""
    _check_shape(schedule, pp, vpp, microbatches)
    _check_times(pp * vpp, hop_s, forward_s, backward_input_s, backward_weight_s)
    both = [b + w for b, w in zip(backward_input_s, backward_weight_s, strict=True)]
    times = {"F": forward_s, "B": backward_input_s, "W": backward_weight_s, "BW": both}
    orders = [rank_order(schedule, pp, vpp, microbatches, rank) for rank in range(pp)]
    owners = [rank_of_chunk(chunk, pp, schedule) for chunk in range(pp * vpp)]
    events = _run(orders, owners, times, hop_s)
    duration = max(event.end_s for event in events)
    busy = microbatches * math.fsum([*forward_s, *both])
    return Timeline(
        events=events,
        duration_s=duration,
        bubble_share=max(1 - busy / (pp * duration), 0.0) if duration else 0.0,
        peak_in_flight=tuple(
            max(accumulate(_HOLDS[work[0]] for piece in order for work in piece)) for order in orders
        ),
    )


def _run(
    orders: list[list[list[Work]]], owners: list[int], times: dict[str, Sequence[float]], hop_s: float
) -> tuple[Event, ...]:
    pp, last = len(orders), len(owners) - 1
    chunk_at = {(owner, chunk // pp): chunk for chunk, owner in enumerate(owners)}
    lanes: list[list[Event]] = [[] for _ in orders]
    arrivals: dict[tuple[str, int, int], float] = {}  # when the input of (kind, chunk, microbatch) is there
    waiting, awake = [deque(order) for order in orders], deque(range(pp))
    while awake:
        rank = awake.popleft()
        lane, queue = lanes[rank], waiting[rank]
        while queue:
            piece = [
                (_KINDS[work], chunk_at[rank, local_chunk], microbatch)
                for work, local_chunk, microbatch in queue[0]
            ]
            inputs = [key for key in piece if key[0] != "W" and key[:2] not in (("F", 0), ("B", last))]
            if any(key not in arrivals for key in inputs):
                break
            clock = max([lane[-1].end_s if lane else 0.0, *map(arrivals.pop, inputs)])
            for (work, _, _), (kind, chunk, microbatch) in zip(queue.popleft(), piece, strict=True):
                start, clock = clock, clock + float(times[work][chunk])
                lane.append(Event(rank, chunk, microbatch, kind, start, clock))
            for kind, chunk, microbatch in piece:
                target = chunk + (1 if kind == "F" else -1)
                if kind != "W" and 0 <= target <= last:
                    arrivals[kind, target, microbatch] = clock + float(hop_s) * (owners[target] != rank)
                    awake.append(owners[target])
    assert not any(waiting), "the schedule deadlocks"
    return tuple(event for lane in lanes for event in lane)


def _check_shape(schedule: str, pp: int, vpp: int, microbatches: int) -> None:
    if schedule not in get_args(Schedule):
        raise InputError(f"Unknown schedule {shown(schedule)}. {suggestion(schedule, get_args(Schedule))}")
    if min(pp, vpp, microbatches) < 1:
        raise InputError(
            f"pp, vpp and microbatches are {pp}, {vpp} and {microbatches}. Make each at least 1."
        )
    needed = {"gpipe": 1, "1f1b": 1, "zbv": 2, "dualpipe": 2}.get(schedule, vpp)
    if vpp != needed:
        raise InputError(
            f"vpp is {vpp}, but the {schedule} schedule has {needed} per rank. Use vpp {needed}."
        )
    events = pp * vpp * microbatches * (2 if schedule in ("gpipe", "1f1b", "interleaved") else 3)
    if events > MAX_EVENTS:
        raise InputError(
            f"A timeline of {microbatches:,} microbatches over {pp * vpp:,} chunks has up to "
            f"{events:,} events, over the limit of {MAX_EVENTS:,}. Draw it for a smaller batch."
        )


def _check_times(chunks: int, hop_s: float, *times: Sequence[float]) -> None:
    for each in times:
        if len(each) != chunks:
            raise InputError(f"{len(each)} times were given for {chunks} chunks. Give one for each chunk.")
    if not all(0 <= time < math.inf for each in ([hop_s], *times) for time in each):
        raise InputError("A time is negative or not finite. Give seconds, from 0 up.")
