"""Estimates and rankings for the terminal."""

import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby

from rich.table import Table

from meshplan.cli.calendar_options import run_summary
from meshplan.cli.output import console, say, table
from meshplan.cost.calendar import TrainingRun
from meshplan.estimator.result import BREAKDOWN_LABELS, Estimate, Memory
from meshplan.formatting import chance_text, count, seconds, significant
from meshplan.search.describe import (
    degrees_key,
    degrees_text,
    details_text,
    key_text,
    layout_text,
    recipe_text,
)
from meshplan.search.nearby import nearby_change
from meshplan.search.request import Plan, PlanRequest, Ranking
from meshplan.search.scaling import ScalingRow
from meshplan.spec.job import Job

_BAR = 28
_WORTH_LISTING = 0.005  # of the peak
_STAGES_SHOWN = 8
_BOTTLENECKS = {"memory_bound": "HBM speed", "launch": "launches"} | {
    axis: f"{axis} traffic" for axis in ("tp", "cp", "ep", "pp", "dp")
}
_SPEED_HEADERS = ("step", "tokens/s", "MFU", "GiB", "bottleneck")


def _work_text(job: Job | PlanRequest) -> str:
    workload = job.workload
    return f"{workload.global_batch:,} × {workload.seq_len:,} tokens a step, {workload.precision}"


def heading(job: Job | PlanRequest) -> str:
    size = count(job.model.params)
    return (
        f"{job.model.name} ({size}) on {job.cluster.chips:,} {job.cluster.hardware_name}, {_work_text(job)}"
    )


def _range_text(estimate: Estimate) -> str:
    low, high = estimate.step_time_range_s
    return f"{seconds(estimate.step_time_s)} (80% interval {seconds(low)} to {seconds(high)})"


def _mfu_text(estimate: Estimate) -> str:
    return (
        f"MFU is {estimate.mfu:.1%}, or {estimate.mfu_unmasked:.1%} if the attention that the causal mask "
        "skips is counted too."
    )


def _speed_cells(estimate: Estimate) -> list[str]:
    memory = estimate.memory
    flag = {"fits": "", "tight": " tight", "out of memory": " OOM"}[memory.verdict]
    return [
        seconds(estimate.step_time_s),
        count(estimate.tokens_per_s),
        f"{estimate.mfu:.1%}",
        f"{memory.needed_gib:.0f}/{memory.capacity_gib:.0f}{flag}",
        _BOTTLENECKS.get(estimate.bottleneck, estimate.bottleneck),
    ]


def _print_notes(notes: Iterable[str]) -> None:
    say(*dict.fromkeys(notes), style="dim")


def _print_nearest(estimate: Estimate, most: int) -> None:
    runs = estimate.nearest_runs[:most]
    say(
        f"Nearest published run{'s' * (len(runs) > 1)}:" if runs else "No published run is near this one.",
        style="dim",
    )
    for url, group in groupby(runs, key=lambda run: run.url):
        lines = [*(f"{seconds(run.step_time_s)}: {run.description}" for run in group), f"  {url}"]
        console().print("\n".join(lines), style="dim", soft_wrap=True)


def _breakdown_table(estimate: Estimate) -> Table:
    result = table("time", "", "", "", left=2)
    parts = vars(estimate.breakdown_s)
    for cause, time in parts.items():
        if time > 0:
            bar = "█" * round(_BAR * time / max(parts.values())) or "▏"
            result.add_row(BREAKDOWN_LABELS[cause], bar, seconds(time), f"{time / estimate.step_time_s:.1%}")
    return result


def _memory_table(memory: Memory) -> Table:
    kinds = ("weights", "gradients", "optimizer", "activations", "buffers", "allocated", "reserved")
    last = len(memory.stages) - 1
    fullest = max(memory.stages, key=lambda stage: stage.allocated_gib).stage
    shown = [
        s for s in memory.stages if last < _STAGES_SHOWN or s.stage in (0, 1, 2, fullest, last - 1, last)
    ]
    result = table("memory on stage" if last else "memory", *(str(s.stage) if last else "" for s in shown))
    result.add_row("layers", *(str(stage.layers) for stage in shown))
    for kind in kinds:
        sizes = (f"{getattr(stage, f'{kind}_gib'):,.1f}" for stage in shown)
        result.add_row(f"{kind}, GiB", *sizes, style="bold" if kind == "allocated" else None)
    return result


def _peak_text(memory: Memory) -> str:
    listed = [each for each in memory.alive if each.gib >= _WORTH_LISTING * memory.allocated_gib]
    alive = ", ".join(f"{each.name} {each.gib:,.1f}" for each in listed)
    return f"Memory peaks at the {memory.peak_moment}. In GiB: {alive}."


def _host_text(memory: Memory) -> str:
    return f"{memory.host_gib:,.0f} GiB of each host's RAM" if memory.host_gib >= 0.5 else ""


def memory_text(memory: Memory) -> str:
    verdict = {"fits": "Fits", "tight": "A tight fit", "out of memory": "Out of memory"}[memory.verdict]
    low, high = memory.range_gib
    sentences = [
        f"{verdict}: it needs {memory.needed_gib:,.1f} GiB (80% interval {low:,.1f} to {high:,.1f}) of "
        f"{memory.capacity_gib:,.1f} usable.",
        f"The chance that it fits is {chance_text(memory.fit_probability)}.",
    ]
    if host := _host_text(memory):
        sentences.append(f"Offloading also takes {host}.")
    if memory.max_micro_batch:
        sentences.append(f"Memory would run out above microbatch {memory.max_micro_batch}.")
    else:
        sentences.append("Even a microbatch of 1 runs out.")
    if memory.max_seq_len:
        sentences.append(
            f"With the present microbatch, it runs out above {memory.max_seq_len:,} tokens a sequence."
        )
    return " ".join(sentences)


def print_estimate(job: Job, estimate: Estimate, run: TrainingRun | None = None) -> None:
    say(heading(job), style="bold")
    say(f"{job.stack.framework} {layout_text(job)}")
    say(f"Key: {key}\n" if (key := degrees_key([job])) else "", style="dim")
    say(
        f"A step takes {_range_text(estimate)}: {count(estimate.tokens_per_s)} tokens/s.",
        _mfu_text(estimate),
    )
    say(memory_text(estimate.memory), style=None if estimate.memory.verdict == "fits" else "bold red")
    if run:
        say(run_summary(run))
    console().print("", _breakdown_table(estimate), "", _memory_table(estimate.memory), "")
    say(_peak_text(estimate.memory), recipe_text(job), "")
    _print_notes([*estimate.notes, *(run.assumptions if run else ())])
    _print_nearest(estimate, 3)


def print_estimates(rows: Iterable[tuple[str, Estimate]]) -> None:
    """Plain columns, since Rich takes seconds over a table of thousands of rows."""
    lines = [["job", *_SPEED_HEADERS], *([name, *_speed_cells(estimate)] for name, estimate in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        print(
            name.ljust(widths[0]),
            *(cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)),
            sep="  ",
        )


def _print_rows(
    headers: Sequence[str],
    rows: Sequence[tuple[list[str], str]],
    numbers: range,
    *,
    under: int,
    best: int = 0,
) -> None:
    """Each row's details go on a line of their own, from column `under`, so that it fits 80 columns."""
    widths = [max(map(len, column)) for column in zip(headers, *(cells for cells, _ in rows), strict=True)]
    out = console()
    indent = " " * sum(width + 2 for width in widths[:under])
    for place, (row, details) in enumerate([(headers, ""), *rows]):
        cells = (
            cell.rjust(widths[at]) if at in numbers else cell.ljust(widths[at]) for at, cell in enumerate(row)
        )
        out.print("  ".join(cells).rstrip(), style={best: "bold", 0: "underline"}.get(place), soft_wrap=True)
        if details:
            lines = textwrap.fill(details, out.width, initial_indent=indent, subsequent_indent=indent)
            out.print(lines, style="dim", soft_wrap=True)


def _plan_details(plan: Plan, *, with_batch: bool) -> str:
    parts = [
        f"batch {plan.job.workload.global_batch:,}" if with_batch else "",
        details_text(plan.job),
        _host_text(plan.estimate.memory),
        "" if plan.exportable else "cannot be exported",
    ]
    return ", ".join(filter(None, parts))


def _print_plans(plans: Sequence[Plan]) -> None:
    batches_differ = len({plan.job.workload.global_batch for plan in plans}) > 1
    rows = [
        (
            [str(place), plan.job.stack.framework, degrees_text(plan.job), *_speed_cells(plan.estimate)],
            _plan_details(plan, with_batch=batches_differ),
        )
        for place, plan in enumerate(plans, 1)
    ]
    _print_rows(["#", "trainer", "layout", *_SPEED_HEADERS], rows, range(3, 7), under=1, best=1)
    say(key_text([plan.job for plan in plans]), style="dim")


def print_ranking(request: PlanRequest, ranking: Ranking, run: TrainingRun | None) -> None:
    say(heading(request), style="bold")
    spared = f", and ruled out {count(ranking.ruled_out)} more," if ranking.ruled_out else ""
    say(f"Priced {ranking.searched:,} layouts{spared} in {seconds(ranking.search_cpu_s)}.\n", style="dim")
    for plan in ranking.nearby:
        speed = plan.estimate.tokens_per_s
        gain = (
            f", {speed / ranking.plans[0].estimate.tokens_per_s - 1:.0%} more than the best below"
            if ranking.plans
            else ""
        )
        say(f"{nearby_change(request, plan)} gives {count(speed)} tokens/s{gain}:", style="bold")
        say(f"  {plan.job.stack.framework} {layout_text(plan.job)}\n")
    if ranking.nearest_miss:
        _print_plans([ranking.nearest_miss])
        console().print("", _memory_table(ranking.nearest_miss.estimate.memory), "")
        if ranking.alternatives:
            say("What would fit, from the smallest sacrifice to the largest:", style="bold")
            say(*(f"  {each.change} That gives {each.figures()}." for each in ranking.alternatives), "")
        _print_notes(ranking.notes)
        return
    _print_plans(ranking.plans)
    winner, ties = ranking.plans[0].estimate, ranking.too_close_to_call
    close = f" Plans 1 {'to' if ties > 1 else 'and'} {ties + 1} are too close to call." if ties else ""
    say(f"\n{ranking.why}", f"A step takes {_range_text(winner)}.{close}")
    if run:
        say(run_summary(run), style="bold")
    say("", memory_text(winner.memory), _peak_text(winner.memory), recipe_text(ranking.plans[0].job))
    say("", _mfu_text(winner), style="dim")
    _print_notes([*ranking.notes, *winner.notes, *(run.assumptions if run else ())])
    _print_nearest(winner, 1)


def print_scaling(request: PlanRequest, rows: Sequence[ScalingRow]) -> None:
    runs = [row.run for row in rows if row.run]
    sizes = len({row.hardware for row in rows}) < len(rows) and any(row.efficiency for row in rows)
    headers = ["hardware", "chips", *_SPEED_HEADERS[:4], *["scaling"] * sizes, *["days", "cost"] * bool(runs)]
    lines = []
    for row in rows:
        cells, details = [row.hardware, f"{row.chips:,}"], "nothing fits"
        if row.plan:
            cells += [*_speed_cells(row.plan.estimate)[:4], *[f"{row.efficiency or 0:.0%}"] * sizes]
            details = f"{row.plan.job.stack.framework} {layout_text(row.plan.job)}"
        if row.run:
            cells += [significant(row.run.days), f"${count(row.run.cost)}"]
        lines.append((cells + [""] * (len(headers) - len(cells)), f"  {details}"))
    say(f"{request.model.name} ({count(request.model.params)}), {_work_text(request)}\n", style="bold")
    _print_rows(headers, lines, range(1, len(headers)), under=0)
    scaling = " Scaling is the speed of each chip, against the smallest cluster's." if sizes else ""
    say(key_text([row.plan.job for row in rows if row.plan]) + scaling, "", style="dim")
    _print_notes(note for row in rows if row.plan for note in row.plan.estimate.notes)
    if runs:
        lost = 1 - min(run.goodput for run in runs)
        prices = {row.hardware: f"{row.run.price_per_chip_hour:.2f}" for row in rows if row.run}
        assumed = any(run.price_assumed for run in runs)
        say(
            f"Days include failures and checkpoints, which take up to {lost:.1%} of the time.",
            f"{'Assumed dollars a chip-hour, to replace with yours' if assumed else 'Dollars a chip-hour'}:",
            f"  --price {','.join(map('='.join, prices.items()))}",
            style="dim",
        )
