"""Pictures of one layout: its time and its memory."""

from itertools import accumulate
from typing import Any

from meshplan.charts import theme
from meshplan.charts.page import Chart
from meshplan.charts.theme import axis, faded, figure
from meshplan.estimator.result import BREAKDOWN_LABELS, Estimate, Memory
from meshplan.formatting import seconds, significant

AXIS_COLOURS = {"tp": theme.ORANGE, "cp": theme.TEAL, "ep": theme.PINK, "dp": theme.GREEN, "pp": theme.PURPLE}
_PART_COLOURS = AXIS_COLOURS | {"bubble": theme.GREY, "stragglers": theme.GREY, "recompute": theme.GOLD}
MEMORY_COLOURS = {
    "weights": theme.BLUE,
    "gradients": theme.TEAL,
    "optimizer": theme.PURPLE,
    "activations": theme.ORANGE,
    "buffers": theme.GOLD,
}


def _visible_parts(*estimates: Estimate) -> list[str]:
    return [part for part in BREAKDOWN_LABELS if any(getattr(each.breakdown_s, part) for each in estimates)]


def breakdown_chart(estimate: Estimate) -> Chart:
    parts, step = _visible_parts(estimate), estimate.step_time_s
    times = [getattr(estimate.breakdown_s, part) for part in parts]
    low, high = estimate.step_time_range_s
    steps = {
        "type": "bar",
        "orientation": "h",
        "y": [BREAKDOWN_LABELS[part] for part in parts],
        "x": times,
        "base": [0, *accumulate(times[:-1])],
        "marker": {"color": [_PART_COLOURS.get(part, theme.BLUE) for part in parts]},
        "text": [f"{time / step:.1%}" for time in times],
        "textposition": "outside",
        "constraintext": "none",
        "cliponaxis": False,
        "hovertext": [seconds(time) for time in times],
        "hovertemplate": "%{y}: %{hovertext}<extra></extra>",
    }
    interval = f"{seconds(low)} to {seconds(high)}"
    whole = {
        "type": "bar",
        "orientation": "h",
        "y": ["<b>one step</b>"],
        "x": [step],
        "marker": {"color": faded(theme.GREY, 0.4)},
        "error_x": {"array": [high - step], "arrayminus": [step - low], "color": theme.INK, "thickness": 1.5},
        "hovertemplate": f"{seconds(step)} ({interval})<extra></extra>",
    }
    drawn = figure(
        [steps, whole],
        x=axis(ticksuffix=" s", range=[0, max(high * 1.02, step * 1.18)]),
        y=axis(autorange="reversed", showgrid=False, dtick=1),
        height=min(38 * len(parts) + 64, 396),
        showlegend=False,
        barmode="overlay",
        bargap=0.3,
    )
    return Chart(
        "Where a step goes",
        drawn,
        "Traffic counts only while the chip waits for it. The line on the last bar is the 80% interval.",
    )


def versus_chart(estimates: dict[str, Estimate]) -> Chart:
    parts = _visible_parts(*estimates.values())
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": [BREAKDOWN_LABELS[part] for part in parts],
            "x": [getattr(estimate.breakdown_s, part) for part in parts],
            "hovertemplate": "%{y}: %{x:.3~r} s",
        }
        for name, estimate in estimates.items()
    ]
    y = axis(autorange="reversed", showgrid=False, dtick=1)
    drawn = figure(traces, x=axis(ticksuffix=" s"), y=y, height=26 * len(parts) + 64, bargap=0.3)
    return Chart("Where each spends a step", drawn)


def limit_line(limit: float, along: str) -> dict[str, Any]:
    """A line across a figure, at a limit on the axis `along`."""
    across = "x" if along == "y" else "y"
    ends = {f"{along}0": limit, f"{along}1": limit, f"{across}0": 0, f"{across}1": 1}
    line = {"color": theme.RED, "width": 1.5, "dash": "4px,4px"}
    return {"type": "line", f"{across}ref": "paper", "line": line, **ends}


def memory_chart(memory: Memory) -> Chart:
    stages = memory.stages
    sizes = {kind: [getattr(stage, f"{kind}_gib") for stage in stages] for kind in MEMORY_COLOURS}
    fragmented = memory.needed_gib / memory.allocated_gib - 1
    sizes["fragmentation"] = [stage.allocated_gib * fragmented for stage in stages]
    traces = [
        {
            "type": "bar",
            "name": kind,
            "x": [stage.stage for stage in stages],
            "y": values,
            "customdata": [stage.layers for stage in stages],
            "marker": {"color": MEMORY_COLOURS.get(kind, faded(theme.GREY, 0.45))},
            "hovertemplate": kind + ": %{y:.3~r} GiB<br>stage %{x}, %{customdata} layers<extra></extra>",
        }
        for kind, values in sizes.items()
    ]
    middle, half = (
        (stages[0].stage + stages[-1].stage) / 2,
        max(stages[-1].stage - stages[0].stage + 1, 3) / 2,
    )
    ticks = [stage.stage for stage in stages[:: -(-len(stages) // 16)]]
    drawn = figure(
        traces,
        x=axis("pipeline stage", tickvals=ticks, showgrid=False, range=[middle - half, middle + half]),
        y=axis("GiB per chip", range=[0, 1.06 * max(memory.capacity_gib, memory.needed_gib)]),
        height=290,
        barmode="stack",
        bargap=0.3,
        shapes=[limit_line(memory.capacity_gib, "y")],
    )
    largest = [each for each in memory.alive[:3] if each.gib > 0.05 * memory.allocated_gib]
    parts = ", ".join(f"{each.name} {significant(each.gib)}" for each in largest)
    caption = (
        f"A chip of each pipeline stage at its peak. The largest parts, in GiB: {parts}. "
        f"The dashed line is the {significant(memory.capacity_gib)} GiB that a chip can use."
    )
    if memory.max_seq_len:
        caption += f" At this microbatch, the longest sequence that fits is {memory.max_seq_len:,} tokens."
    return Chart("Memory by stage", drawn, caption)
