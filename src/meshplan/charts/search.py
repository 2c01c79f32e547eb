"""Pictures of many layouts: speed against memory, and speed against the size of the cluster."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from meshplan.charts import theme
from meshplan.charts.layout import limit_line
from meshplan.charts.page import Chart
from meshplan.charts.theme import axis, faded, figure, label
from meshplan.formatting import count
from meshplan.search.request import Plan, PlanRequest
from meshplan.search.sample import CloudPoint
from meshplan.search.scaling import ScalingRow
from meshplan.spec.cluster import MAX_CHIPS
from meshplan.spec.job import Layout, Stack
from meshplan.spec.recipe import SWITCHES

_TRAINER_COLOURS = {
    "megatron": theme.BLUE,
    "torchtitan": theme.GREEN,
    "deepspeed": theme.PURPLE,
    "maxtext": theme.TEAL,
    "transformers": theme.PINK,
    "does not fit": theme.GREY,
}


def _degrees(layout: dict[str, Any]) -> str:
    used = [f"{name.upper()} {layout[name]}" for name in ("dp", "tp", "pp", "cp", "ep") if layout[name] > 1]
    return " · ".join(used) or "one chip"


def cloud_chart(points: Sequence[CloudPoint], chosen: Plan) -> Chart:
    """A point's `customdata` is its place in `points`."""
    tokens, memory = chosen.job.workload.tokens, chosen.estimate.memory
    groups = defaultdict(list)
    for index, point in sorted(enumerate(points), key=lambda each: each[1].fits):
        groups[point.framework if point.fits else "does not fit"].append((index, point))
    traces: list[dict[str, Any]] = [
        {
            "mode": "markers",
            "name": name,
            "x": [round(point.allocated_gib, 3) for _, point in members],
            "y": [float(f"{tokens / point.step_time_s:.4g}") for _, point in members],
            "customdata": [index for index, _ in members],
            "text": [f"{point.framework}: {_degrees(point.layout)}" for _, point in members],
            "hovertemplate": "%{text}<br>%{y:.3s} tokens/s, %{x:.3~r} GiB<extra></extra>",
            "marker": {
                "size": 5,
                "color": faded(_TRAINER_COLOURS.get(name, theme.GOLD), 0.6 if members[0][1].fits else 0.3),
            },
        }
        for name, members in groups.items()
    ]
    ring = {"size": 14, "symbol": "circle-open", "color": theme.ORANGE, "line": {"width": 2.5}}
    here = {"x": [memory.allocated_gib], "y": [chosen.estimate.tokens_per_s], "hoverinfo": "skip"}
    traces.append({"mode": "markers", "name": "this layout", "marker": ring, **here})
    sizes = [memory.allocated_gib, memory.capacity_gib, *(point.allocated_gib for point in points)]
    stride = 1 + int(math.log2(max(sizes) / min(sizes)) // 8)
    x = axis(
        "GiB on the fullest chip",
        log=True,
        tickvals=[2**power for power in range(0, 40, stride)],
        tickformat=",",
    )
    y = axis("tokens/s", rangemode="tozero", tickformat="~s")
    drawn = figure(traces, x=x, y=y, shapes=[limit_line(memory.capacity_gib, "x")])
    return Chart(
        "Speed against memory",
        drawn,
        f"A random sample of {len(points):,} layouts. Those right of the dashed line run out of memory.",
    )


def nearby_sizes(request: PlanRequest) -> list[PlanRequest]:
    """The same training on a quarter to four times the chips, with the layout left to the search."""
    cluster = request.cluster
    unpinned = request.model_copy(
        update={
            "layout": Layout(),
            "stack": Stack.parse(request.stack.model_dump(exclude_unset=True, exclude={"tp_overlap"})),
            "recipe": request.recipe.model_copy(update=dict.fromkeys([*SWITCHES, "offload_share"])),
        }
    )
    sizes = (cluster.chips * 2.0**power for power in range(-2, 3))
    return [
        unpinned.changed("cluster", chips=int(size))
        for size in sizes
        if size % (cluster.slices or 1) == 0 and size <= MAX_CHIPS
    ]


def _by_hardware(rows: Sequence[ScalingRow], values: Sequence[Any]) -> dict[str, list[tuple[int, Any]]]:
    series = defaultdict(list)
    for row, value in zip(rows, values, strict=True):
        if value:
            series[label(row.hardware)].append((row.chips, value))
    return {name: sorted(pairs, key=lambda pair: pair[0]) for name, pairs in series.items()}


def scaling_chart(rows: Sequence[ScalingRow]) -> Chart:
    series = _by_hardware(rows, [row.plan for row in rows])
    traces: list[dict[str, Any]] = []
    for index, (name, pairs) in enumerate(series.items()):
        colour, chips = theme.PALETTE[index % len(theme.PALETTE)], [chips for chips, _ in pairs]
        speeds = [plan.estimate.tokens_per_s for _, plan in pairs]
        perfect = {"x": chips, "y": [speeds[0] * each / chips[0] for each in chips], "hoverinfo": "skip"}
        dots = {"color": faded(colour, 0.6), "dash": "2px,4px", "width": 1.5}
        traces.append({"mode": "lines", "line": dots, "showlegend": False, **perfect})
        traces.append(
            {
                "mode": "lines+markers+text" if len(series) == 1 else "lines+markers",
                "name": name,
                "x": chips,
                "y": speeds,
                "customdata": chips,
                "text": [f"{plan.estimate.mfu:.0%}" for _, plan in pairs],
                "textposition": "bottom right",
                "cliponaxis": False,
                "hovertext": [_degrees(dict(plan.job.layout)) for _, plan in pairs],
                "hovertemplate": "%{x:,} chips: %{y:.3s} tokens/s<br>%{hovertext}<extra></extra>",
                "line": {"color": colour, "width": 2},
                "marker": {"size": 8},
            }
        )
    x = axis("chips", log=True, tickvals=sorted({row.chips for row in rows}), tickformat=",")
    y = axis("tokens/s", log=True, dtick="D2", tickformat="~s", minorloglabels="complete")
    caption = (
        f"The fastest layout at each size{', labelled with its MFU' * (len(series) == 1)}. "
        "The dotted line is perfect scaling."
    )
    if unfit := [f"{row.chips:,} {row.hardware}" for row in rows if not row.plan]:
        caption += f" Nothing fits on {', '.join(unfit)}."
    drawn = figure(traces, x=x, y=y, showlegend=len(series) > 1) if series else theme.blank()
    return Chart("Scaling with chips", drawn, caption)


def cost_chart(rows: Sequence[ScalingRow], days: float | None) -> Chart:
    traces = [
        {
            "mode": "lines+markers+text",
            "name": name,
            "x": [run.days for _, run in pairs],
            "y": [run.cost for _, run in pairs],
            "text": [f"{chips:,}" for chips, _ in pairs],
            "textposition": "top center",
            "cliponaxis": False,
            "hovertext": [count(run.cost) for _, run in pairs],
            "hovertemplate": "%{text} chips: %{x:.3~r} days, $%{hovertext}",
            "marker": {"size": 9},
        }
        for name, pairs in _by_hardware(rows, [row.run for row in rows]).items()
    ]
    x, y = axis("days", rangemode="tozero"), axis("cost", tickprefix="$", rangemode="tozero")
    caption = "Points are labelled with their chips. Days and cost are as uncertain as step times."
    deadline = [limit_line(days, "x")] if days else []
    drawn = figure(traces, x=x, y=y, height=380, showlegend=True, shapes=deadline)
    return Chart("Cost against time", drawn, caption + " The dashed line is the deadline." * bool(days))
