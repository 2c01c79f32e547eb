"""What to train: figures, tables and the report."""

from dataclasses import replace
from math import inf

import numpy as np

from meshplan.budget.law_choice import surface_under
from meshplan.budget.result import Budget, ClusterPlan
from meshplan.catalog.laws import DEFAULT_LAW, law_named
from meshplan.charts.laws import Trace, band, dots, flops_axis, iso_flop_lines, line, size_axis, span
from meshplan.charts.page import Chart, Fact, Facts, Heading, Link, Part, Table, report
from meshplan.charts.theme import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED, Figure, axis, figure, label
from meshplan.formatting import count, seconds, significant
from meshplan.laws.allocation import allocate
from meshplan.laws.surface import Surface, tokens_at

_FINE = (1, 2, 3, 5, 7)  # ticks for an axis that spans about one decade
_OTHER_LAWS = {DEFAULT_LAW: GREEN, "chinchilla": ORANGE, "kaplan": PURPLE}
# Some models crowd together, so their names go to different sides.
_NAME_SIDES = {
    "GPT-3": "middle left",
    "Gopher": "middle left",
    "MT-NLG": "top center",
    "PaLM": "top right",
    "Llama 3 405B": "bottom center",
}


def _star(x: float, y: float) -> Trace:
    return dots([x], [y], "Your model", RED, size=15, symbol="star")


def _size_title(budget: Budget) -> str:
    return "Parameters" if budget.params == budget.active_params else "Active parameters"


def _known(budget: Budget) -> Trace:
    models = budget.known_models
    names = [model.name for model in models]
    return dots(
        [model.flops for model in models],
        [model.params for model in models],
        "Known models",
        INK,
        mode="markers+text",
        text=names,
        textposition=[_NAME_SIDES.get(name, "bottom right") for name in names],
        customdata=[f"{count(model.params)} on {count(model.tokens)} tokens" for model in models],
        hovertemplate="%{text}: %{customdata}<extra></extra>",
        cliponaxis=False,
    )


def _shapes(budget: Budget, plan: ClusterPlan) -> dict[str, Figure]:
    ran = [each for each in plan.candidates if each.loss]
    sizes, chosen = [each.active_params for each in ran], next(each for each in ran if each.chosen)
    text = [f"{count(c.params)}: {c.layers} × {c.hidden:,}<br>{label(c.layout or '')}" for c in ran]
    same_loss = np.ptp([each.loss or 0 for each in ran]) < 1e-4 * budget.loss  # a target loss: time differs
    key, title = ("days", "Days") if same_loss else ("loss", "Loss")

    def against_size(key: str, title: str, **settings: object) -> Figure:
        traces = [
            dots(sizes, [getattr(each, key) for each in ran], "Shapes tried", BLUE, size=9, text=text),
            _star(chosen.active_params, getattr(chosen, key)),
        ]
        return figure(traces, x=size_axis(_size_title(budget), _FINE), y=axis(title) | settings)

    shapes = against_size(key, title)
    if not same_loss and budget.law.counts != "non-embedding":
        smooth = np.geomspace(min(sizes), max(sizes), 40)
        losses = surface_under(budget.law, budget.limits).loss(smooth, tokens_at(budget.flops, smooth))
        shapes["data"].insert(0, line(smooth, losses, "At the winner's FLOPs", GREY, dash="dot"))
    return {"shapes": shapes, "mfu": against_size("mfu", "MFU", tickformat=".0%", rangemode="tozero")}


def budget_figures(budget: Budget) -> dict[str, Figure]:
    """`shapes` and `mfu` are there only for a budget on hardware."""
    surface, flops, size = surface_under(budget.law, budget.limits), budget.flops, budget.active_params
    budgets = np.geomspace(min(flops / 30, 1e21), max(flops * 30, 1e26), 25)
    name = label(budget.law.name)
    allocation = [line(budgets, surface.best_params(budgets), name, BLUE)]
    frontier = [line(budgets, surface.best_loss(budgets), "Best loss by the law", BLUE)]
    if budget.law.resamples:
        best = [allocate(surface, budget.law, float(each)) for each in budgets]
        allocation.append(band(budgets, [a.params_range for a in best if a.params_range], "95% interval"))
        frontier.append(band(budgets, [a.loss_range for a in best if a.loss_range], "95% interval"))
    for other, colour in _OTHER_LAWS.items():
        if other != budget.law.name:
            sizes = Surface.of(law_named(other)).best_params(budgets)
            allocation.append(line(budgets, sizes, other, colour, dash="dot"))
    valleys = iso_flop_lines(replace(surface, max_params=inf), [flops, flops / 10, flops * 10])

    sizes = size * np.geomspace(0.08, 1, 40)
    extra = surface.tokens_for(sizes, budget.loss) / tokens_at(flops, sizes) - 1
    shown = extra < 4
    smaller = [line(sizes[shown], extra[shown], "Same loss", GREY), _star(size, 0)]

    x = size_axis(_size_title(budget))
    marked = [size, *(model.params for model in budget.known_models)]
    near_marks = x | {"range": np.log10([min(marked) / 4, max(marked) * 4]).tolist()}
    figures = {
        "allocation": figure(
            [*allocation, _known(budget), _star(flops, size)], x=flops_axis(), y=near_marks, height=420
        ),
        "iso_flop": figure([*valleys, _star(size, budget.loss)], x=x, y=axis("Loss")),
        "frontier": figure([*frontier, _star(flops, budget.loss)], x=flops_axis(), y=axis("Loss")),
        "smaller": figure(
            smaller,
            x=size_axis(_size_title(budget), _FINE),
            y=axis("Extra training FLOPs", tickformat="+.0%"),
        ),
    }
    return (_shapes(budget, budget.cluster_plan) if budget.cluster_plan else {}) | figures


def headline(budget: Budget) -> str:
    active = "" if budget.params == budget.active_params else f" ({count(budget.active_params)} active)"
    return f"Train {count(budget.params)} parameters{active} on {count(budget.tokens)} tokens"


def facts(budget: Budget) -> list[Fact]:
    def within(bounds: tuple[float, float] | None, digits: int | None = None) -> str:
        return f"95% interval {span(bounds, digits)}" if bounds else ""

    sizes = within(budget.params_range)
    if sizes and budget.cluster_plan:  # a quicker shape can win from outside the interval
        sizes = f"the law's best, {sizes}"

    tuning = budget.hyperparameters
    rates = np.geomspace(*tuning.learning_rate, 3)
    low, middle, high = (f"{rate:.1e}".replace("e-0", "e-") for rate in rates)
    ratio = f"{count(budget.tokens_per_param)} per parameter"
    repeats = f", {significant(budget.epochs, 2)} epochs" if budget.epochs else ""
    served = f"and {count(budget.inference_flops)} for inference" if budget.inference_flops else ""
    return [
        Fact(_size_title(budget), count(budget.active_params), sizes),
        Fact("Tokens", count(budget.tokens), ratio + repeats),
        Fact("Loss", f"{budget.loss:.4f}", within(budget.loss_range, 4)),
        Fact("Training FLOPs", count(budget.flops), served),
        Fact(
            "Batch, tokens",
            span(tuning.batch_tokens),
            f"critical batch: {count(tuning.critical_batch_tokens)}",
        ),
        Fact("Learning rate", f"about {middle}", f"{low} to {high}"),
    ]


def cluster_facts(plan: ClusterPlan) -> list[Fact]:
    model, work, estimate, run = plan.job.model, plan.job.workload, plan.estimate, plan.run
    feed_forward = f"FFN {model.ffn:,}"
    if moe := model.moe:
        feed_forward = f"{moe.top_k} of {moe.experts} experts of width {moe.expert_ffn:,}"
    heads = f"{model.heads} heads, {model.kv_heads} KV heads"
    price = f"{'an assumed ' * run.price_assumed}${run.price_per_chip_hour:,.2f} per chip-hour"
    stops = f"{run.goodput:.1%} of the time trains; {significant(run.expected_failures, 2)} failures expected"
    memory = f"{estimate.memory.allocated_gib:.1f} of {estimate.memory.capacity_gib:.1f} GiB"
    return [
        Fact(
            "Shape",
            f"{model.layers} × {model.hidden:,}",
            f"layers × hidden size; {heads}, {feed_forward}, vocabulary {model.vocab:,}",
        ),
        Fact("Cluster", f"{plan.job.cluster.chips:,} {plan.job.cluster.hardware_name}", layout_of(plan)),
        Fact("Steps", f"{plan.steps:,}", f"of {work.global_batch:,} × {work.seq_len:,} tokens"),
        Fact("Step time", seconds(estimate.step_time_s), f"{estimate.mfu:.1%} MFU, {memory}"),
        Fact("Days", significant(run.days), stops),
        Fact("Cost", f"${count(run.cost)}", f"at {price}"),
    ]


def layout_of(plan: ClusterPlan) -> str:
    return next(each.layout or "" for each in plan.candidates if each.chosen)


def candidates_table(plan: ClusterPlan) -> Table:
    rows = []
    for each in plan.candidates:
        shape = (f"{count(each.params)}{' *' * each.chosen}", (each.layout or "none works").split(",")[0])
        numbers = ("",) * 4
        if each.tokens and each.days:
            numbers = (f"{each.mfu:.1%}", count(each.tokens), significant(each.days), f"{each.loss:.4f}")
        rows.append((*shape, f"{each.layers}×{each.hidden}", f"{each.batch:,}", *numbers))
    return Table(("Size", "Fastest layout", "Shape", "Batch", "MFU", "Tokens", "Days", "Loss"), rows, left=2)


def laws_table(budget: Budget) -> Table:
    rows = []
    for each in budget.laws:
        marks = ["unconfirmed"] * each.unconfirmed + ["extrapolated"] * each.extrapolates
        numbers = map(count, (each.params, each.tokens, each.tokens_per_param))
        dense = " (dense)" if each.title.endswith(", dense") else ""
        rows.append((each.law + dense, ", ".join(marks), *numbers, f"{each.loss:.3f}"))
    return Table(("Law", "Caution", "Size", "Tokens", "Tokens/param", "Loss"), rows, left=2)


def laws_caption(budget: Budget) -> str:
    limits = ", before your limits" if any(vars(budget.limits).values()) else ""
    return f"The laws side by side at {count(budget.flops)} FLOPs{limits}. Each has its own scale of loss."


def smaller_table(budget: Budget) -> Table:
    rows = []
    for each in budget.smaller:
        same_loss = ("never", "", "")
        if each.tokens:
            pays = count(each.break_even_inference_tokens or 0)
            same_loss = (count(each.tokens), f"{each.extra_flops:+,.0%}", f"{pays} tokens")
        rows.append(
            (f"{count(each.active_params)} ({each.share:.0%})", f"{each.loss_at_budget:.4f}", *same_loss)
        )
    headers = ("Size", "Loss at same FLOPs", "Tokens for same loss", "Extra FLOPs", "Repaid after serving")
    return Table(headers, rows)


def known_table(budget: Budget) -> Table:
    rows = [
        (model.name, *map(count, (model.params, model.tokens, model.tokens_per_param, model.flops)))
        for model in budget.known_models
    ]
    own = map(count, (budget.active_params, budget.tokens, budget.tokens_per_param, budget.flops))
    place = sum(model.flops < budget.flops for model in budget.known_models)
    rows.insert(place, ("Your model", *own))
    return Table(("Model", "Size", "Tokens", "Tokens/param", "FLOPs"), rows)


def budget_report(budget: Budget) -> str:
    figures = budget_figures(budget)
    parts: list[Part] = [Facts(facts(budget)), *(f"Warning: {warning}" for warning in budget.warnings)]
    if plan := budget.cluster_plan:
        parts += [
            Heading("On your cluster"),
            Facts(cluster_facts(plan)),
            Chart("Frontier of shapes", figures["shapes"], "Each at the speed of its own fastest layout."),
            Chart("Speed reached", figures["mfu"], "Model FLOPs utilisation of each shape's fastest layout."),
            candidates_table(plan),
        ]
    parts += [
        Heading("By the scaling laws"),
        Chart(
            "Best size at each budget",
            figures["allocation"],
            "Models below a line were trained for longer than it advises.",
        ),
        laws_caption(budget),
        laws_table(budget),
        Chart(
            "Iso-FLOP curves", figures["iso_flop"], "The valley is flat: a near miss in size costs little."
        ),
        Chart("Frontier", figures["frontier"], "The lowest loss that each budget can buy."),
        Heading("Smaller, for longer"),
        Chart(
            "The price of a smaller model",
            figures["smaller"],
            "The extra training that reaches the same loss.",
        ),
        smaller_table(budget),
        Heading("Notes"),
        *budget.notes,
        *([Link(f"Source of the law: {budget.law.source}", budget.law.source)] if budget.law.source else []),
    ]
    return report(headline(budget), parts, subtitle=f"{budget.law.title}: {budget.law.formula}")
