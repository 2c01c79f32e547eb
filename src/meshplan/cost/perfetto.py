"""A timeline in the Chrome trace format, which ui.perfetto.dev opens."""

from typing import Any

from meshplan.cost.simulator import Event, Timeline

_NAMES = {"F": "forward", "B": "backward", "W": "weight gradient"}


def trace(timeline: Timeline) -> dict[str, Any]:
    """One track for each pipeline rank, and one slice for each event."""
    labels = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "Pipeline"}}] + [
        {"ph": "M", "pid": 1, "tid": rank + 1, "name": name, "args": arguments}
        for rank in range(len(timeline.peak_in_flight))
        for name, arguments in (
            ("thread_name", {"name": f"rank {rank}"}),
            ("thread_sort_index", {"sort_index": rank}),
        )
    ]
    return {"displayTimeUnit": "ms", "traceEvents": labels + [_slice(event) for event in timeline.events]}


def _slice(event: Event) -> dict[str, Any]:
    # Perfetto drops a slice that overlaps the one before by a nanosecond, so round to whole nanoseconds.
    start, end = round(event.start_s * 1e9), round(event.end_s * 1e9)
    return {
        "ph": "X",
        "pid": 1,
        "tid": event.rank + 1,
        "name": f"{_NAMES[event.kind]} {event.microbatch}",
        "cat": _NAMES[event.kind],
        "ts": start / 1e3,
        "dur": (end - start) / 1e3,
        "args": {"chunk": event.chunk, "microbatch": event.microbatch},
    }
