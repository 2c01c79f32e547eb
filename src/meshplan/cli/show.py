"""Estimates and rankings for the terminal."""

from collections.abc import Iterable, Sequence

from rich.table import Table

from meshplan.cli.calendar_options import run_summary
from meshplan.cli.output import console, table
from meshplan.cost.calendar import TrainingRun
from meshplan.estimator.result import BREAKDOWN_LABELS, Estimate, Memory
from meshplan.formatting import count, seconds, significant
from meshplan.search.describe import degrees_text, details_text, layout_text
from meshplan.search.request import Plan, PlanRequest, Ranking
from meshplan.search.scaling import ScalingRow
from meshplan.spec.job import Job

_BAR = 28
_STAGES_SHOWN = 8
_BOTTLENECKS = {"memory_bound": "memory", "launch": "launches"} | {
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


def _speed_cells(estimate: Estimate) -> list[str]:
    memory = estimate.memory
    flag = {"fits": "", "tight": " tight", "out of memory": " OOM"}[memory.verdict]
    return [
        seconds(estimate.step_time_s),
        count(estimate.tokens_per_s),
        f"{estimate.mfu:.1%}",
        f"{memory.allocated_gib:.0f}/{memory.capacity_gib:.0f}{flag}",
        _BOTTLENECKS.get(estimate.bottleneck, estimate.bottleneck),
    ]


def _print_notes(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        console().print(note, style="dim", soft_wrap=True)


def _print_nearest(estimate: Estimate, most: int) -> None:
    out = console()
    if not estimate.nearest_runs:
        out.print("No published run is near this one.", style="dim")
    for index, run in enumerate(estimate.nearest_runs[:most]):
        lead = "Also near" if index else "Nearest published run"
        out.print(f"{lead}: {run.description}: {seconds(run.step_time_s)}", style="dim", soft_wrap=True)
        out.print(f"  {run.url}", style="dim", soft_wrap=True)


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
    result = table("GiB on stage", "layers", *kinds)
    last = len(memory.stages) - 1
    fullest = max(memory.stages, key=lambda stage: stage.allocated_gib).stage
    for stage in memory.stages:
        if last < _STAGES_SHOWN or stage.stage in (0, 1, 2, fullest, last - 1, last):
            sizes = (f"{getattr(stage, f'{kind}_gib'):,.1f}" for kind in kinds)
            result.add_row(str(stage.stage), str(stage.layers), *sizes)
    return result


def memory_text(memory: Memory) -> str:
    verdict = {"fits": "Fits", "tight": "A tight fit", "out of memory": "Out of memory"}[memory.verdict]
    largest = f"The largest microbatch that fits is {memory.max_micro_batch}."
    return (
        f"{verdict}: {memory.allocated_gib:,.1f} GiB allocated and {memory.reserved_gib:,.1f} reserved, "
        f"of {memory.capacity_gib:,.1f} usable. "
        f"{largest if memory.max_micro_batch else 'No microbatch fits.'}"
    )


def print_estimate(job: Job, estimate: Estimate, run: TrainingRun | None = None) -> None:
    out = console()
    out.print(heading(job), style="bold")
    out.print(f"{job.stack.framework} {layout_text(job)}\n")
    out.print(f"A step takes {_range_text(estimate)}: {count(estimate.tokens_per_s)} tokens/s.")
    out.print(f"MFU is {estimate.mfu:.1%} with causal attention, or {estimate.mfu_unmasked:.1%} unmasked.")
    out.print(memory_text(estimate.memory), style=None if estimate.memory.verdict == "fits" else "bold red")
    if run:
        out.print(run_summary(run), soft_wrap=True)
    out.print("", _breakdown_table(estimate), "", _memory_table(estimate.memory), "")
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


def _print_plans(plans: Sequence[Plan]) -> None:
    """Each layout's details go on a line of their own, so that the table fits 80 columns."""
    rows = [["#", "trainer", "layout", *_SPEED_HEADERS]]
    rows += [
        [str(place), plan.job.stack.framework, degrees_text(plan.job), *_speed_cells(plan.estimate)]
        for place, plan in enumerate(plans, 1)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    out = console()
    for place, row in enumerate(rows):
        cells = (
            cell.rjust(w) if 2 < at < 7 else cell.ljust(w)
            for at, (cell, w) in enumerate(zip(row, widths, strict=True))
        )
        out.print("  ".join(cells).rstrip(), style={0: "underline", 1: "bold"}.get(place), soft_wrap=True)
        if place:
            out.print(
                " " * (widths[0] + widths[1] + 4) + details_text(plans[place - 1].job),
                style="dim",
                soft_wrap=True,
            )


def print_ranking(request: PlanRequest, ranking: Ranking, run: TrainingRun | None) -> None:
    out = console()
    out.print(heading(request), style="bold")
    out.print(f"Priced {ranking.searched:,} layouts in {seconds(ranking.search_cpu_s)}.\n", style="dim")
    if ranking.nearest_miss:
        _print_plans([ranking.nearest_miss])
        out.print("", _memory_table(ranking.nearest_miss.estimate.memory), "")
        _print_notes(ranking.notes)
        return
    _print_plans(ranking.plans)
    winner = ranking.plans[0].estimate
    out.print(f"\n{ranking.why}", soft_wrap=True)
    close = f" Plans 1 to {ranking.too_close_to_call + 1} are too close to call." * bool(
        ranking.too_close_to_call
    )
    out.print(f"A step takes {_range_text(winner)}.{close}", soft_wrap=True)
    if run:
        out.print(run_summary(run), style="bold", soft_wrap=True)
    out.print(
        f"\nMFU counts causal attention; unmasked, the winner's is {winner.mfu_unmasked:.1%}.", style="dim"
    )
    _print_notes([*ranking.notes, *winner.notes, *(run.assumptions if run else ())])
    _print_nearest(winner, 1)


def print_scaling(request: PlanRequest, rows: Sequence[ScalingRow]) -> None:
    priced = any(row.run for row in rows)
    headers = (
        "hardware",
        "layout",
        "chips",
        *_SPEED_HEADERS[:4],
        "scaling",
        *(("days", "$/chip-h", "cost") * priced),
    )
    result = table(*headers, left=2)
    for row in rows:
        if row.plan is None:
            result.add_row(row.hardware, "nothing fits", f"{row.chips:,}")
            continue
        job, run = row.plan.job, row.run
        totals = (
            [significant(run.days), f"{run.price_per_chip_hour:.2f}", f"${count(run.cost)}"] if run else []
        )
        speed = _speed_cells(row.plan.estimate)[:4]
        layout = f"{job.stack.framework} {degrees_text(job)}"
        result.add_row(row.hardware, layout, f"{row.chips:,}", *speed, f"{row.efficiency:.0%}", *totals)
    out = console()
    out.print(f"{request.model.name} ({count(request.model.params)}), {_work_text(request)}\n", style="bold")
    out.print(result, "")
    _print_notes(note for row in rows if row.plan for note in row.plan.estimate.notes)
    runs = [row.run for row in rows if row.run]
    if runs:
        lost = 1 - min(run.goodput for run in runs)
        _print_notes([f"Days include failures and checkpoints, which take up to {lost:.1%} of the time."])
    if any(run.price_assumed for run in runs):
        _print_notes(["The prices are assumptions. Give yours, as in --price h200=2.80,b200=4.50."])
