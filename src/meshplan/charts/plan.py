"""A ranking in words, tables and reports. The explorer's Plan view shows the same parts."""

import math
from collections.abc import Sequence

from meshplan.charts.key import key_of
from meshplan.charts.layout import breakdown_chart, memory_chart
from meshplan.charts.page import Chart, Fact, Facts, Heading, Key, Link, Part, Table, report
from meshplan.charts.ranks import ranks_chart
from meshplan.charts.search import cloud_chart, cost_chart, nearby_sizes, scaling_chart
from meshplan.charts.timeline import timeline_chart
from meshplan.cost.calendar import ASSUMED_H100_PRICE, DAY_S, TrainingRun
from meshplan.estimator.result import Estimate, Memory
from meshplan.formatting import chance_text, count, seconds, significant
from meshplan.search.describe import degrees_text, details_text, layout_text
from meshplan.search.request import Plan, PlanRequest, Ranking
from meshplan.search.sample import cloud
from meshplan.search.scaling import ScalingRow, scaling_table
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile

CLOUD_POINTS = 700
_NO_NEAR_RUN = "No published run is near this one."
_SCALING = {"Scaling": "The speed per chip, against that of the smallest cluster of the same chips."}


def work_text(job: Job) -> str:
    model, work = job.model, job.workload
    active = f" ({count(model.active_params)} active)" if model.moe else ""
    step = f"{work.global_batch:,} × {work.seq_len:,} = {count(work.tokens)} tokens a step"
    text = f"{count(model.params)} parameters{active} · {step} · {work.precision}"
    lora = job.recipe.lora
    return f"{text} · LoRA of rank {lora.rank} on {lora.base} frozen weights" if lora else text


def cluster_text(job: Job) -> str:
    return f"{job.cluster.chips:,} {job.cluster.hardware_name}"


def memory_text(memory: Memory) -> str:
    """The figure that decides the verdict, beside the limit."""
    return f"needs {significant(memory.needed_gib)} GiB of {significant(memory.capacity_gib)} usable"


def brief_text(estimate: Estimate) -> str:
    return f"{seconds(estimate.step_time_s)} a step; {memory_text(estimate.memory)}"


def memory_fact(memory: Memory, *, is_decided: bool = True) -> Fact:
    low, high = map(significant, memory.range_gib)
    details = [f"of {significant(memory.capacity_gib)} usable", f"80% interval {low} to {high}"]
    if is_decided:
        details.append(f"chance of fitting {chance_text(memory.fit_probability)}")
    if memory.host_gib:
        details.append(f"and {significant(memory.host_gib)} GiB of the host's RAM")
    return Fact("Memory per chip", f"{significant(memory.needed_gib)} GiB", "; ".join(details))


def plan_facts(estimate: Estimate, run: TrainingRun | None = None, *, is_decided: bool = True) -> list[Fact]:
    """`is_decided` is false where something that is not modelled could change whether it fits."""
    low, high = map(seconds, estimate.step_time_range_s)
    return [
        Fact("Step time", seconds(estimate.step_time_s), f"80% interval {low} to {high}"),
        Fact(
            "Tokens per second", count(estimate.tokens_per_s), f"{count(estimate.tokens_per_s * DAY_S)} a day"
        ),
        Fact(
            "MFU",
            f"{estimate.mfu:.1%}",
            f"of the chips' peak FLOP/s; {estimate.mfu_unmasked:.1%} if masked attention counts too",
        ),
        memory_fact(estimate.memory, is_decided=is_decided),
        *(run_facts(run) if run else ()),
    ]


def run_facts(run: TrainingRun) -> list[Fact]:
    price = f"at {'an assumed ' * run.price_assumed}${run.price_per_chip_hour:,.2f} per chip-hour"
    ideal = f"{significant(run.ideal_days)} with no failures"
    return [
        Fact(f"Days for {count(run.tokens)} tokens", significant(run.days), ideal),
        Fact("Cost", f"${count(run.cost)}", price),
    ]


def _speed_cells(estimate: Estimate) -> list[str]:
    return [seconds(estimate.step_time_s), f"{estimate.mfu:.1%}", significant(estimate.memory.needed_gib)]


def shown_plans(ranking: Ranking) -> list[Plan]:
    """The ranked plans, or the nearest miss if nothing fits."""
    return list(ranking.plans or filter(None, [ranking.nearest_miss]))


def ranking_table(plans: Sequence[Plan]) -> Table:
    rows = [
        [
            str(place),
            degrees_text(plan.job),
            plan.job.stack.framework,
            details_text(plan.job) + ", cannot be exported" * (not plan.exportable),
            *_speed_cells(plan.estimate),
        ]
        for place, plan in enumerate(plans, 1)
    ]
    return Table(("#", "Layout", "Trainer", "Settings", "Step", "MFU", "GiB"), rows, left=4)


def searched_text(ranking: Ranking) -> str:
    text = f"Estimated {ranking.searched:,} layout{'s' * (ranking.searched != 1)}"
    text += f", and ruled out {count(ranking.ruled_out)} more." if ranking.ruled_out else "."
    if ranking.too_close_to_call:
        text += f" The first {ranking.too_close_to_call + 1} are too close to call."
    return text


def nearest_links(estimate: Estimate) -> list[Link]:
    return [
        Link(f"{run.description}: {seconds(run.step_time_s)} a step", run.url)
        for run in estimate.nearest_runs
    ]


def _wider_charts(request: PlanRequest, best: Plan, profile: Profile | None) -> list[Chart]:
    rows = scaling_table(nearby_sizes(request), profile)
    return [cloud_chart(cloud(request, profile, CLOUD_POINTS), best), scaling_chart(rows)]


def plan_report(
    ranking: Ranking,
    run: TrainingRun | None = None,
    profile: Profile | None = None,
    *,
    request: PlanRequest | None = None,
) -> str:
    """`run` is the winner's. With the request, the report also pictures the other layouts and sizes."""
    plans = shown_plans(ranking)
    job, estimate = plans[0].job, plans[0].estimate
    parts: list[Part] = [
        Facts(plan_facts(estimate, run)),
        " ".join((ranking.why, *ranking.fixes, searched_text(ranking))),
        ranking_table(plans),
        Key(key_of([plan.job for plan in plans])),
        Heading(f"Layout 1: {job.stack.framework} {layout_text(job)}"),
        breakdown_chart(estimate),
        memory_chart(estimate.memory),
        timeline_chart(job, profile),
        ranks_chart(job),
    ]
    if request:
        parts += [Heading("The alternatives"), *_wider_charts(request, plans[0], profile)]
    parts += [Heading("Nearest published runs"), *nearest_links(estimate)]
    parts += [_NO_NEAR_RUN] * (not estimate.nearest_runs)
    notes = [*ranking.notes, *estimate.notes, *(run.assumptions if run else ())]
    parts += [Heading("Notes"), *notes] if notes else []
    return report(f"{job.model.name} on {cluster_text(job)}", parts, subtitle=work_text(job))


def _several_sizes(rows: Sequence[ScalingRow]) -> bool:
    return len({row.hardware for row in rows}) < len(rows)


def _comparison_table(rows: Sequence[ScalingRow]) -> Table:
    headers = ["Hardware", "Fastest layout", "Chips", "Step", "MFU", "GiB", "Tokens/s"]
    headers += ["Scaling"] * _several_sizes(rows)
    headers += ["Days", "Per chip-hour", "Cost"] * any(row.run for row in rows)
    lines = []
    for row in rows:
        cells = [row.hardware, "nothing fits", f"{row.chips:,}"]
        if plan := row.plan:
            cells[1] = f"{plan.job.stack.framework} {degrees_text(plan.job)}"
            cells += [*_speed_cells(plan.estimate), count(plan.estimate.tokens_per_s)]
            cells += [f"{row.efficiency:.0%}" if row.efficiency else ""] * _several_sizes(rows)
        if row.run:
            cells += [
                significant(row.run.days),
                f"${row.run.price_per_chip_hour:,.2f}",
                f"${count(row.run.cost)}",
            ]
        lines.append(cells + [""] * (len(headers) - len(cells)))
    return Table(headers, lines, left=2)


def _details_table(rows: Sequence[ScalingRow]) -> Table:
    lines = []
    for row in rows:
        if plan := row.plan:
            bounds = plan.estimate.step_time_range_s
            lines.append([cluster_text(plan.job), details_text(plan.job), " to ".join(map(seconds, bounds))])
            if run := row.run:
                days = (significant(run.days * bound / plan.estimate.step_time_s) for bound in bounds)
                failures = significant(run.expected_failures, 2)
                lines[-1] += [" to ".join(days), failures, seconds(run.checkpoint_interval_s)]
    headers = (
        "Cluster",
        "Settings",
        "Step, 80% interval",
        "Days, 80% interval",
        "Failures",
        "Checkpoint every",
    )
    return Table(headers[: len(lines[0])], lines, left=2)


def _run_notes(runs: Sequence[tuple[TrainingRun, Job]]) -> list[str]:
    """One cluster's assumptions stand for all: the table has what differs."""
    run, job = runs[0]
    calendar = " ".join(note for note in run.assumptions if "price" not in note)
    prices = (
        f"Prices are assumptions: ${ASSUMED_H100_PRICE:.2f} an hour for an H100, scaled by each chip's speed "
        "and memory bandwidth. Real quotes may change which is cheapest."
    )
    return [
        f"On {cluster_text(job)}: {calendar} The others differ only by their size.",
        *[prices] * run.price_assumed,
    ]


def comparison_report(rows: Sequence[ScalingRow], days: float | None = None) -> str:
    """Several clusters for one model and batch, with any deadline. At least one of them has a plan."""
    plans = [row.plan for row in rows if row.plan]
    runs = [(row.run, row.plan.job) for row in rows if row.run and row.plan]
    fastest = min(plans, key=lambda plan: plan.estimate.step_time_s)
    facts = [Fact("Fastest", cluster_text(fastest.job), f"{count(fastest.estimate.tokens_per_s)} tokens/s")]
    title = f"{fastest.job.model.name} on {len(rows)} cluster{'s' * (len(rows) > 1)}"
    if in_time := [(run, job) for run, job in runs if run.days <= (days or math.inf)]:
        run, job = min(in_time, key=lambda each: each[0].cost)
        label = f"Cheapest within {days:g} days" if days else "Cheapest"
        cost = (
            f"${count(run.cost)}{' at an assumed price' * run.price_assumed}, in {significant(run.days)} days"
        )
        facts.append(Fact(label, cluster_text(job), cost))
    elif runs:
        facts.append(Fact(f"Within {days:g} days", "none"))
    if runs:
        facts.append(
            Fact("Tokens", count(runs[0][0].tokens), "days and cost include failures and checkpoints")
        )
    notes = list(dict.fromkeys(note for plan in plans for note in plan.estimate.notes))
    parts: list[Part] = [
        Facts(facts),
        _comparison_table(rows),
        *([cost_chart(rows, days)] if runs else []),
        *([scaling_chart(rows)] if _several_sizes(rows) else []),
        Heading("Details"),
        _details_table(rows),
        Key(key_of([plan.job for plan in plans]) | (_SCALING if _several_sizes(rows) else {})),
        *notes,
        *(_run_notes(runs) if runs else ()),
    ]
    return report(title, parts, subtitle=work_text(fastest.job))
