"""The pipeline's schedule over one step."""

from collections import defaultdict
from dataclasses import replace
from itertools import product
from typing import Any

from meshplan.charts import theme
from meshplan.charts.page import Chart
from meshplan.charts.theme import axis, faded, figure
from meshplan.cost.simulator import Timeline
from meshplan.estimator.timeline import pipeline_timeline
from meshplan.formatting import seconds
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile

_KINDS = {
    "F": ("forward", theme.BLUE),
    "B": ("backward", theme.ORANGE),
    "W": ("weight gradient", theme.GREEN),
}
_LANE_EVENTS = 110  # more than this in a row cannot be told apart
_GAP = 0.05
_QUICK_PASSES, _MOST_PASSES = 4_000, 60_000  # forward passes that are simulated
_TITLE = "Pipeline timeline"


def _with_microbatches(job: Job, microbatches: int) -> Job:
    batch = job.workload.global_batch // job.microbatches * microbatches
    return job.model_copy(update={"workload": job.workload.model_copy(update={"global_batch": batch})})


def _simulated_microbatches(job: Job) -> int:
    """Enough to fill the pipeline and draw both ends. Whole rounds of pp are left out of a long step."""
    stages, chunks = job.layout.pp, job.layout.vpp
    rounds = max(4, -(-_LANE_EVENTS // (stages * chunks)))
    enough = stages * rounds + job.microbatches % stages
    is_long = stages * chunks * job.microbatches > _QUICK_PASSES and job.microbatches > enough + 2 * stages
    return enough if is_long else job.microbatches


def _lengthened(short: Timeline, job: Job, simulated: int, profile: Profile | None) -> Timeline:
    """The whole step's length and idle share, since each further round in the steady state adds the same."""
    stages = job.layout.pp
    longer = pipeline_timeline(_with_microbatches(job, simulated + 2 * stages), profile)
    each_s = (longer.duration_s - short.duration_s) / (2 * stages)
    whole = short.duration_s + each_s * (job.microbatches - simulated)
    busy = short.duration_s * (1 - short.bubble_share) * job.microbatches / simulated
    return replace(short, duration_s=whole, bubble_share=max(1 - busy / whole, 0))


def _edge_s(timeline: Timeline, stages: int) -> float:
    """How much of the step's start, and of its end, is drawn."""
    return timeline.duration_s * min(_LANE_EVENTS * stages / len(timeline.events), 1) / 2


def _paths(timeline: Timeline, windows: list[tuple[float, float, float]]) -> list[dict[str, Any]]:
    """The events in each window (start, end, shift). A path for each shade draws far faster than bars."""
    paths: dict[tuple[str, int], dict[str, list[float | None]]] = defaultdict(lambda: {"x": [], "y": []})
    for event, (start, end, shift) in product(timeline.events, windows):
        if event.end_s > start and event.start_s < end:
            left, right = (
                float(f"{min(max(at, start), end) - shift:.5g}") for at in (event.start_s, event.end_s)
            )
            path, top, bottom = paths[event.kind, event.microbatch % 2], event.rank - 0.4, event.rank + 0.4
            path["x"] += [left, right, right, left, None]
            path["y"] += [top, top, bottom, bottom, None]
    return [
        {
            **path,
            "mode": "none",
            "fill": "toself",
            "fillcolor": faded(_KINDS[kind][1], 0.75 if shade else 1),
            "name": _KINDS[kind][0],
            "legendgroup": kind,
            "showlegend": not shade,
            "hoverinfo": "skip",
        }
        for (kind, shade), path in paths.items()
    ]


def timeline_chart(job: Job, profile: Profile | None = None) -> Chart:
    simulated = _simulated_microbatches(job)
    passes = job.layout.pp * job.layout.vpp * simulated
    if passes > _MOST_PASSES:
        return Chart(
            _TITLE,
            theme.blank(),
            f"Not drawn: {passes:,} forward passes, over the limit of {_MOST_PASSES:,}.",
        )
    timeline = pipeline_timeline(_with_microbatches(job, simulated), profile)
    edge, simulated_s = _edge_s(timeline, job.layout.pp), timeline.duration_s
    if simulated < job.microbatches:
        timeline = _lengthened(timeline, job, simulated, profile)
    stages, whole = job.layout.pp, timeline.duration_s
    windows, x, notes = [(0.0, whole, 0.0)], axis(ticksuffix=" s", showgrid=False, range=[0, whole]), []
    caption = f"{job.microbatches:,} microbatch{'es' * (job.microbatches > 1)}"
    caption += (
        f" on the {job.layout.schedule} schedule. Gaps are the bubble: the average stage idles "
        f"{timeline.bubble_share:.1%} of the time."
        if stages > 1
        else " on every chip, with no pipeline."
    )
    if edge < 0.4 * whole:
        shift = whole - edge * (2 + 2 * _GAP)
        windows = [(0, edge, 0), (simulated_s - edge, simulated_s, shift - (whole - simulated_s))]
        times = {0: 0, 0.7 * edge: 0, whole - 0.7 * edge: shift, whole: shift}
        places, labels = [time - by for time, by in times.items()], list(map(seconds, times))
        x = axis(
            tickvals=places,
            ticktext=labels,
            showgrid=False,
            range=[0, whole - shift],
            ticklabeloverflow="allow",
        )
        notes = [{"x": edge * (1 + _GAP), "y": 0.5, "yref": "paper", "text": "⋯", "showarrow": False}]
        caption += f" The middle {seconds(whole - 2 * edge)} is left out."
    middle, half = (stages - 1) / 2, max(stages, 3) / 2
    y = axis(
        "pipeline stage",
        showgrid=False,
        range=[middle + half, middle - half],
        tickvals=list(range(0, stages, -(-stages // 8))),
    )
    return Chart(_TITLE, figure(_paths(timeline, windows), x=x, y=y, height=290, annotations=notes), caption)
