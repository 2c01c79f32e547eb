"""A fitted law against its runs: figures, tables and the report."""

from typing import Any

import numpy as np

from meshplan.charts.page import Chart, Fact, Facts, Heading, Part, Table, report
from meshplan.charts.theme import BLUE, GREY, INK, ORANGE, PALETTE, Figure, axis, faded, figure
from meshplan.formatting import count
from meshplan.laws.allocation import allocate
from meshplan.laws.result import Fit, Prediction, Range
from meshplan.laws.surface import Numbers, Surface, tokens_at, training_flops

Trace = dict[str, Any]


def flops_axis() -> dict[str, Any]:
    return axis("Training FLOPs", log=True, exponentformat="power", dtick=1)


def size_axis(title: str = "Parameters", steps: tuple[int, ...] = (1, 3)) -> dict[str, Any]:
    ticks = [step * 10.0**power for power in range(3, 16) for step in steps]
    return axis(title, log=True, tickvals=ticks, ticktext=[count(tick) for tick in ticks])


def _trace(x: Numbers, y: Numbers, name: str, **settings: Any) -> Trace:
    points = {"x": np.asarray(x, float).tolist(), "y": np.asarray(y, float).tolist()}
    hover = "%{text}<extra></extra>" if "text" in settings else "%{x:.3~g}, %{y:.4~g}"
    return {"type": "scatter", **points, "name": name, "hovertemplate": hover, **settings}


def line(x: Numbers, y: Numbers, name: str, colour: str, *, dash: str = "solid", **settings: Any) -> Trace:
    return _trace(x, y, name, mode="lines", line={"color": colour, "width": 2, "dash": dash}, **settings)


def dots(x: Numbers, y: Numbers, name: str, colour: str, *, size: int = 7, **settings: Any) -> Trace:
    marker = {"color": colour, "size": size, "symbol": settings.pop("symbol", "circle")}
    return _trace(x, y, name, **{"mode": "markers", "marker": marker, **settings})


def band(x: Numbers, ranges: list[Range], name: str) -> Trace:
    low, high = np.array(ranges).T
    outline = np.concatenate([x, x[::-1]]), np.concatenate([low, high[::-1]])
    fill = {"fill": "toself", "fillcolor": faded(BLUE, 0.15), "line": {"width": 0}}
    return _trace(*outline, name, mode="lines", **fill) | {"hovertemplate": None, "hoverinfo": "skip"}


def iso_flop_lines(surface: Surface, budgets: list[float]) -> list[Trace]:
    """The law's loss against size, one valley for each budget."""
    traces = []
    for index, flops in enumerate(budgets):
        sizes = surface.best_params(flops) * np.geomspace(1 / 12, 12, 41)
        losses = surface.loss(sizes, tokens_at(flops, sizes))
        traces.append(line(sizes, losses, f"{count(flops)} FLOPs", PALETTE[index % len(PALETTE)]))
    return traces


def span(bounds: Range | None, digits: int | None = None) -> str:
    if bounds is None:
        return ""
    return "–".join(count(value) if digits is None else f"{value:.{digits}g}" for value in bounds)


def _runs(runs: tuple[Prediction, ...], y: list[float], name: str, colour: str, **settings: Any) -> Trace:
    text = [
        f"Line {run.line}: {count(run.params)} on {count(run.tokens)} tokens<br>"
        f"loss {run.loss:.4g}, predicted {run.predicted:.4g}"
        for run in runs
    ]
    flops = [training_flops(run.params, run.tokens) for run in runs]
    return dots(flops, y, name, colour, text=text, **settings)


def _iso_flop(fit: Fit) -> Figure:
    if fit.iso_flop is None:
        top = fit.allocations[0].flops
        traces = iso_flop_lines(Surface.of(fit.law), [top / 100, top / 10, top, top * 10])
        return figure(traces, x=size_axis(), y=axis("Loss"), height=380)
    traces, curves = [], fit.iso_flop.curves
    for index, curve in enumerate(curves):
        colour, name = PALETTE[index % len(PALETTE)], f"{curve.flops:.2g}".replace("e+", "e")
        sizes, losses = np.array(curve.runs).T
        smooth = np.geomspace(sizes.min(), sizes.max(), 30)
        parabola = curve.loss + curve.curvature * np.log(smooth / curve.params) ** 2
        traces.append(line(smooth, parabola, name, colour, legendgroup=name))
        traces.append(dots(sizes, losses, name, colour, size=6, legendgroup=name, showlegend=False))
    lowest = [curve.params for curve in curves], [curve.loss for curve in curves]
    traces.append(dots(*lowest, "Best size", INK, size=10, symbol="diamond-open"))
    return figure(traces, x=size_axis(), y=axis("Loss"), height=400)


def fit_figures(fit: Fit) -> dict[str, Figure]:
    surface, runs = Surface.of(fit.law), fit.runs
    least = min(training_flops(run.params, run.tokens) for run in runs)
    budgets = np.geomspace(least, fit.allocations[-1].flops, 25)
    best = [allocate(surface, fit.law, float(flops)) for flops in budgets]

    frontier = [
        _runs(runs, [run.loss for run in runs], "Runs", faded(GREY, 0.6), size=6),
        line(budgets, [each.loss for each in best], "Best loss by the law", BLUE),
    ]
    allocation = [
        _runs(runs, [run.params for run in runs], "Runs", faded(GREY, 0.6), size=6),
        line(budgets, [each.params for each in best], "Best size by the law", BLUE),
    ]
    if fit.intervals:
        frontier.append(band(budgets, [a.loss_range for a in best if a.loss_range], "95% interval"))
        allocation.append(band(budgets, [a.params_range for a in best if a.params_range], "95% interval"))
    if fit.iso_flop:
        lowest = np.array([(curve.flops, curve.params) for curve in fit.iso_flop.curves]).T
        allocation.append(dots(lowest[0], lowest[1], "By iso-FLOP curves", ORANGE, size=9, symbol="diamond"))
    residuals = [_runs(runs, [run.error for run in runs], "Fitted to all runs", faded(BLUE, 0.7), size=6)]
    if fit.holdout:
        held = fit.holdout.predictions
        errors = [run.error for run in held]
        residuals.append(_runs(held, errors, "Predicted from the small runs", ORANGE, symbol="diamond"))
    error_axis = axis("Predicted over observed", tickformat="+.1%", zeroline=True, zerolinecolor=GREY)
    return {
        "frontier": figure(frontier, x=flops_axis(), y=axis("Loss"), height=360),
        "iso_flop": _iso_flop(fit),
        "allocation": figure(allocation, x=flops_axis(), y=size_axis(), height=360),
        "residuals": figure(residuals, x=flops_axis(), y=error_axis),
    }


def constants_table(fit: Fit) -> Table:
    values = fit.law.constants | {"size_exponent": fit.size_exponent}
    rows = [(name, f"{value:.5g}", span(fit.intervals.get(name), 4)) for name, value in values.items()]
    width = 3 if fit.intervals else 2
    return Table(("Constant", "Value", "95% interval")[:width], [row[:width] for row in rows])


def allocations_table(fit: Fit) -> Table:
    rows = [
        (
            *map(count, (each.flops, each.params, each.tokens, each.tokens_per_param)),
            f"{each.loss:.3f}",
            span(each.params_range),
            span(each.loss_range, 4),
        )
        for each in fit.allocations
    ]
    headers = ("FLOPs", "Best size", "Tokens", "Tokens/param", "Loss", "Size, 95%", "Loss, 95%")
    width = 7 if fit.intervals else 5
    return Table(headers[:width], [row[:width] for row in rows])


def findings(fit: Fit) -> list[str]:
    """How well the law does, a sentence for each check."""
    sentences = [
        f"It misses its own runs by {fit.mean_error:.2%} on average. The Huber loss that the fit "
        f"minimises is {fit.law_objective:.6g}."
    ]
    if fit.law.repetition:
        sentences.append(
            f"The plain form, which counts repeats as fresh, has a Huber loss of {fit.objective:.6g}."
        )
    if holdout := fit.holdout:
        largest = holdout.predictions[-1]
        sentences.append(
            f"Fitted to the {holdout.fitted_runs:,} runs up to {count(holdout.fitted_up_to_flops)} FLOPs, it "
            f"misses the other {len(holdout.predictions):,} by {holdout.mean_error:.2%} on average. For the "
            f"largest it predicts {largest.predicted:.4g}, against {largest.loss:.4g} ({largest.error:+.2%})."
        )
    if fit.iso_flop:
        sentences.append(
            f"As a check, your runs form {len(fit.iso_flop.curves)} groups of equal compute "
            "(iso-FLOP curves). "
            f"Their best sizes grow as FLOPs^{fit.iso_flop.size_exponent:.2f}, and the law's as "
            f"FLOPs^{fit.size_exponent:.2f}."
        )
    return sentences


def columns_read(fit: Fit) -> str:
    return "Columns: " + ", ".join(f"{role} from {header!r}" for role, header in fit.columns.items()) + "."


def fit_report(fit: Fit) -> str:
    figures, target = fit_figures(fit), fit.allocations[1]
    facts = [
        Fact("Runs", f"{len(fit.runs):,}", f"{len(fit.skipped):,} rows left out" if fit.skipped else ""),
        Fact("Mean error", f"{fit.mean_error:.2%}", "on its own runs"),
        *([Fact("Held-out error", f"{fit.holdout.mean_error:.2%}", "on the largest")] if fit.holdout else []),
        Fact(f"Best size at {count(target.flops)} FLOPs", count(target.params), span(target.params_range)),
        Fact("Allocation", "determined" if fit.determined else "not determined", "at 10× the largest run"),
    ]
    valleys = (
        "Runs of equal FLOPs, with a parabola through each set." if fit.iso_flop else "From the law alone."
    )
    parts: list[Part] = [
        Facts(facts),
        *(f"Warning: {warning}" for warning in fit.warnings),
        Chart("Frontier", figures["frontier"], "The lowest loss that each budget can buy."),
        Chart("Iso-FLOP curves", figures["iso_flop"], valleys),
        Chart("Allocation", figures["allocation"], "The best size at each budget."),
        allocations_table(fit),
        Heading("How well it fits"),
        *findings(fit),
        Chart("Residuals", figures["residuals"], "A trend here means that the law's form misses something."),
        constants_table(fit),
        Heading("Notes"),
        columns_read(fit),
        *fit.notes,
    ]
    if fit.skipped:
        parts.append(Table(("Line", "Left out because"), [(str(r.line), r.reason) for r in fit.skipped], 2))
    return report(fit.law.title, parts, subtitle=fit.law.formula)
