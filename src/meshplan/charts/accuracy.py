"""Predicted against measured."""

from meshplan.charts.page import Chart, Heading, Part, Table, report
from meshplan.charts.theme import BLUE, GREY, ORANGE, Figure, axis, faded, figure, label
from meshplan.evidence.scores import BASES, Errors, Scores, headlines

_BAND = 1.1


def accuracy_figure(scores: Scores) -> Figure:
    times = [time for point in scores.points for time in (point.measured_s, point.predicted_s)]
    low, high = min(times) / 1.3, max(times) * 1.3
    band = {
        "x": [low, high, high, low],
        "y": [low * _BAND, high * _BAND, high / _BAND, low / _BAND],
        "fill": "toself",
        "fillcolor": faded(GREY, 0.25),
        "mode": "none",
        "name": "within 10%",
        "hoverinfo": "skip",
    }
    dots = [
        {
            "x": [point.measured_s for point in points],
            "y": [point.predicted_s for point in points],
            "text": [label(f"{point.source}: {point.id}") for point in points],
            "mode": "markers",
            "marker": {"color": colour, "size": 5, "opacity": 0.65},
            "name": name,
            "hovertemplate": "%{text}<br>measured %{x:.3g} s, predicted %{y:.3g} s<extra></extra>",
        }
        for name, colour, moe in (("dense", BLUE, False), ("mixture of experts", ORANGE, True))
        if (points := [point for point in scores.points if point.moe == moe])
    ]
    x, y = (axis(f"{kind} step time (s)", log=True, dtick=1) for kind in ("Measured", "Predicted"))
    return figure([band, *dots], x=x, y=y, height=560)


def _table(first: str, groups: dict[str, Errors]) -> Table:
    rows = [
        (name, str(each.runs), f"{each.median:.1%}", f"{each.p90:.1%}", f"{each.bias:+.1%}")
        for name, each in groups.items()
    ]
    return Table((first, "Runs", "Median error", "90th percentile", "Bias"), rows)


def accuracy_report(scores: Scores) -> str:
    parts: list[Part] = [" ".join(headlines(scores))]
    if scores.points:
        parts.append(Chart("Predicted against measured", accuracy_figure(scores)))
    for title, first, groups in (
        ("Step time by kind of model", "Kind", scores.by_kind),
        ("By hardware", "Hardware", scores.by_hardware),
        ("By trainer", "Trainer", scores.by_trainer),
        ("By source", "Source", scores.by_source),
        ("Peak memory by source", "Source", scores.memory_by_source),
    ):
        if groups:
            parts += [Heading(title), _table(first, groups)]
    return report("Estimates against measured runs", parts, subtitle=BASES[scores.basis])
