"""`meshplan plan` for a file of phases."""

import re
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

from meshplan.cli.job_flags import RunFlags
from meshplan.cli.options import chip_counts, given, items_of
from meshplan.cli.output import console, print_json, say, table
from meshplan.cli.plan_export import export_winners
from meshplan.cli.wording import flag_of
from meshplan.errors import InputError
from meshplan.formatting import count, seconds, significant
from meshplan.readers.models import load_model
from meshplan.search.describe import degrees_key, layout_text
from meshplan.search.phases import Phase, PhasedRun, phases_from, plan_phases
from meshplan.search.sizes import spare_chips, without_spares
from meshplan.spec.profile import Profile


def refuse_flags(**flags: object) -> None:
    if stated := given(**flags):
        raise InputError(f"{flag_of(next(iter(stated)))} does not go with a file of phases. Leave it out.")


def one_cluster(hardware: list[str] | None, chips: list[str] | None) -> dict[str, str]:
    keys = {"hardware": items_of(hardware), "chips": chip_counts(chips)}
    for key, values in keys.items():
        if len(values) > 1:
            raise InputError(f"A file of phases is planned on one cluster. Give one value of --{key}.")
    return {key: values[0] for key, values in keys.items() if values}


def phases_of(
    path: Path, document: dict[str, Any], changes: dict[str, dict[str, Any]], trainers: list[str]
) -> list[Phase]:
    """The file's phases, with the keys that flags give in place of its own."""
    for part, keys in changes.items():
        if keys and isinstance(stated := document.get(part) or {}, dict):
            document[part] = stated | keys
    if isinstance(name := document.get("model"), str):
        document["model"] = load_model(name, base=path.parent)
    return phases_from(document | ({"trainers": trainers} if trainers else {}))


def _show(run: PhasedRun) -> None:
    job, first = run.phases[0].plan.job, run.phases[0].run
    say(
        f"{job.model.name} ({count(job.model.params)}) on {job.cluster.chips:,} "
        f"{job.cluster.hardware_name}\n",
        style="bold",
    )
    rows = table("phase", "tokens", "batch", "steps", "step", "tokens/s", "MFU", "days", "cost")
    for phase in run.phases:
        workload, estimate = phase.plan.job.workload, phase.plan.estimate
        batch = f"{workload.global_batch:,} × {workload.seq_len:,}, {workload.precision}"
        speed = seconds(estimate.step_time_s), count(estimate.tokens_per_s), f"{estimate.mfu:.1%}"
        rows.add_row(
            phase.name,
            count(phase.run.tokens),
            batch,
            f"{ceil(phase.run.tokens / workload.tokens):,}",
            *speed,
            significant(phase.run.days),
            f"${count(phase.run.cost)}",
        )
    console().print(rows, "")
    for phase in run.phases:
        job = phase.plan.job
        same = " (the same degrees as before)" if phase.keeps_layout else ""
        tight = "" if phase.plan.estimate.memory.verdict == "fits" else " It is a tight fit."
        say(f"{phase.name}: {job.stack.framework} {layout_text(job)}{same}.{tight}")
    if key := degrees_key([phase.plan.job for phase in run.phases]):
        say(f"Key: {key}", style="dim")
    price = " at an assumed price (see --price)" if first.price_assumed else ""
    say(
        f"\nIn all, {count(run.tokens)} tokens take {significant(run.days)} days, "
        f"{count(run.chip_hours)} chip-hours and ${count(run.cost)}{price}.",
        style="bold",
    )
    notes = dict.fromkeys(note for phase in run.phases for note in phase.plan.estimate.notes)
    say(*notes, *first.assumptions, style="dim")


def _folder_name(number: int, phase: Phase) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", f"{number:02}-{phase.name}").strip("-")


def plan_run(
    phases: list[Phase],
    flags: RunFlags,
    spare_nodes: int,
    profile: Profile | None,
    export: Path | None,
    *,
    force: bool,
    as_json: bool,
) -> None:
    terms = replace(flags.terms_for(0), spare_chips=spare_chips([phases[0].request], spare_nodes))
    phases = [replace(phase, request=without_spares(phase.request, spare_nodes)) for phase in phases]
    run = plan_phases(phases, terms, profile)
    if as_json:
        print_json(run)
    else:
        _show(run)
    if export:
        winners = {
            export / _folder_name(number, phase): (planned.plan.job, phase.request)
            for number, (phase, planned) in enumerate(zip(phases, run.phases, strict=True), 1)
        }
        export_winners(winners, profile, force=force)
