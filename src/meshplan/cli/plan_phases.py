"""`meshplan plan` for a file of phases."""

import re
from pathlib import Path

from meshplan.cli.output import console, print_json, say, table
from meshplan.cli.plan_export import export_winner
from meshplan.formatting import count, seconds, significant
from meshplan.search.describe import layout_text
from meshplan.search.phases import Phase, PhasedRun, plan_phases
from meshplan.search.scaling import RunTerms
from meshplan.spec.profile import Profile


def _show(run: PhasedRun) -> None:
    job, first = run.phases[0].plan.job, run.phases[0].run
    say(
        f"{job.model.name} ({count(job.model.params)}) on {job.cluster.chips:,} "
        f"{job.cluster.hardware_name}\n",
        style="bold",
    )
    rows = table("phase", "tokens", "a step", "step", "tokens/s", "MFU", "days", "cost")
    for phase in run.phases:
        workload, estimate = phase.plan.job.workload, phase.plan.estimate
        batch = f"{workload.global_batch:,} × {workload.seq_len:,}, {workload.precision}"
        speed = seconds(estimate.step_time_s), count(estimate.tokens_per_s), f"{estimate.mfu:.1%}"
        rows.add_row(
            phase.name,
            count(phase.run.tokens),
            batch,
            *speed,
            significant(phase.run.days),
            f"${count(phase.run.cost)}",
        )
    console().print(rows, "")
    for phase in run.phases:
        job, notes = phase.plan.job, [" (the same degrees as before)" * phase.keeps_layout]
        notes += [" It is a tight fit."] * (phase.plan.estimate.memory.verdict != "fits")
        say(f"{phase.name}: {job.stack.framework} {layout_text(job)}{notes[0]}.{''.join(notes[1:])}")
    price = " at an assumed price" * first.price_assumed
    say(
        f"\nIn all, {count(run.tokens)} tokens take {significant(run.days)} days, "
        f"{count(run.chip_hours)} chip-hours "
        f"and ${count(run.cost)}{price}.",
        style="bold",
    )
    say(*first.assumptions, style="dim")


def plan_run(
    phases: list[Phase],
    terms: RunTerms,
    profile: Profile | None,
    export: Path | None,
    *,
    force: bool,
    as_json: bool,
) -> None:
    run = plan_phases(phases, terms, profile)
    print_json(run) if as_json else _show(run)
    for number, (phase, planned) in enumerate(zip(phases, run.phases, strict=True), 1) if export else ():
        assert export
        name = re.sub(r"[^A-Za-z0-9]+", "-", phase.name).strip("-")
        export_winner(planned.plan.job, phase.request, profile, export / f"{number:02}-{name}", force=force)
