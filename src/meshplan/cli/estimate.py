"""meshplan estimate"""

import json
import os
from pathlib import Path
from typing import Annotated, get_args

import typer

from meshplan.cli import options
from meshplan.cli.job_flags import (
    ClusterFlags,
    LayoutFlags,
    RunFlags,
    StackFlags,
    WorkloadFlags,
    with_flag_groups,
)
from meshplan.cli.options import cluster_keys, given, profile_of, text_option, workload_keys
from meshplan.cli.output import ForceFlag, JsonFlag, print_json, warn
from meshplan.cli.recipe_flags import RecipeFlags
from meshplan.cli.show import print_estimate, print_estimates
from meshplan.errors import InputError, shown, suggestion
from meshplan.estimator.estimate import estimate_jobs
from meshplan.files import check_writable, write_text
from meshplan.formatting import plain
from meshplan.readers.documents import read_document
from meshplan.readers.jobs import BadJob, job_from, read_jobs
from meshplan.readers.models import load_model
from meshplan.readers.text import DOCUMENT_SUFFIXES, SCRIPT_SUFFIXES
from meshplan.search.describe import degrees_text
from meshplan.search.request import Plan
from meshplan.spec.change import Parts
from meshplan.spec.job import Framework, Job
from meshplan.spec.profile import Profile
from meshplan.trainers.registry import EXPORT_TARGETS
from meshplan.trainers.table import check_priceable

_FILE_SUFFIXES = (*DOCUMENT_SUFFIXES, ".jsonl", ".ndjson")
_MOST_NOTES = 5


def _holds_jobs(target: str) -> bool:
    """As opposed to naming a model."""
    if not os.path.exists(target) or os.path.isdir(target):
        return target == "-" or target.lower().endswith(_FILE_SUFFIXES)
    if not os.path.isfile(target) or os.path.getsize(target) > 2**18:
        return True
    try:
        data = read_document(Path(target))
    except InputError:
        return True
    return not (isinstance(data, dict) and data.keys() & {"model_type", "architectures", "layers"})


def _entries(target: str, over: Parts) -> list[Job | BadJob]:
    if _holds_jobs(target):
        notes: list[str] = []
        entries = read_jobs(Path(target), over, notes)
        distinct = list(dict.fromkeys(notes))
        for note in distinct[:_MOST_NOTES]:
            warn(note)
        if len(distinct) > _MOST_NOTES:
            warn(f"There are {len(distinct) - _MOST_NOTES:,} more notes of this kind on other jobs.")
        return entries
    model, cluster, work = load_model(target), over["cluster"], over["workload"]
    batch = work.get("global_batch", work.get("batch_tokens"))
    options.require_setting(cluster.get("hardware"), cluster.get("chips"), work.get("seq_len"), batch)
    return [job_from({"model": model}, over=over)]


def _checked(entry: Job | BadJob) -> Job | BadJob:
    """The job, or why it cannot be priced."""
    try:
        if isinstance(entry, Job):
            check_priceable(entry)
    except InputError as error:
        return BadJob(entry.id, str(error))
    return entry


def _framework_of(trainer: str) -> str:
    """Every name that `plan --trainer` takes, and the frameworks that only a job can name."""
    name = trainer.strip().lower()
    if name in EXPORT_TARGETS:
        return EXPORT_TARGETS[name].framework
    frameworks = get_args(Framework)
    if name not in frameworks:
        raise InputError(
            f"Unknown trainer {shown(trainer)}. {suggestion(name, {*EXPORT_TARGETS, *frameworks})}"
        )
    return name


def _write_trace(job: Job, profile: Profile | None, path: Path, force: bool) -> None:
    from meshplan.cost.perfetto import trace
    from meshplan.estimator.timeline import pipeline_timeline

    write_text(path, json.dumps(trace(pipeline_timeline(job, profile))), force=force)


@with_flag_groups
def command(
    target: Annotated[
        str,
        typer.Argument(metavar="JOB_FILE|MODEL", help="A file of one job or many (- for stdin), or a model."),
    ],
    *,
    hardware: options.HardwareOption = None,
    chips: options.ChipsOption = None,
    cluster: ClusterFlags,
    profile: options.ProfileOption = None,
    work: WorkloadFlags,
    run: RunFlags,
    layout: LayoutFlags,
    trainer: Annotated[
        str | None,
        text_option(
            "--trainer", "NAME", "megatron (the default), torchtitan, maxtext, deepspeed, …", "Software"
        ),
    ] = None,
    stack: StackFlags,
    recipe: RecipeFlags,
    trace: Annotated[
        Path | None, typer.Option("--trace", metavar="FILE", help="Write the pipeline as a Perfetto trace.")
    ] = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Price one layout, or a file of them: step time, its causes, and memory. Flags override a file."""
    check_writable(filter(None, [trace]), force=force, inputs=[Path(target)])
    terms, measured = run.terms(), profile_of(profile)
    if target.lower().endswith(SCRIPT_SUFFIXES):
        raise InputError(f"{target} is a launch script, not a job. Give it to `meshplan check`.")
    software = stack.keys() | given(framework=trainer and _framework_of(trainer))
    over = {
        "cluster": cluster_keys(hardware, chips, **cluster.keys()),
        "workload": workload_keys(**vars(work)),
        "layout": layout.keys(),
        "stack": software,
        "recipe": recipe.keys(),
    }
    entries = _entries(target, over)
    lines = target.lower().endswith((".jsonl", ".ndjson")) and as_json
    if isinstance(entries[0], Job) and len(entries) == 1 and not lines:
        check_priceable(entries[0])
    entries = list(map(_checked, entries))
    jobs = [entry for entry in entries if isinstance(entry, Job)]
    bad = [entry for entry in entries if isinstance(entry, BadJob)]
    if trace and len(entries) > 1:
        raise InputError(f"--trace draws one job, but {target} holds {len(entries):,}. Keep one.")
    if terms and len(entries) > 1 and not as_json:
        raise InputError("The table of many jobs has no room for --tokens. Add --json, or keep one job.")
    plans = list(map(Plan, jobs, estimate_jobs(jobs, measured)))
    if trace and jobs:
        _write_trace(jobs[0], measured, trace, force)
    if as_json:
        results = (
            plain(plan.estimate) | {"run": terms.of(plan)} if terms else plan.estimate for plan in plans
        )
        for entry in entries:
            print_json({"id": entry.id, "error": entry.error} if isinstance(entry, BadJob) else next(results))
    elif len(entries) == 1:
        job = plans[0].job
        print_estimate(job, plans[0].estimate, terms.of(plans[0]) if terms else None)
        if reason := plans[0].estimate.refusal:
            warn(f"Today's release would refuse this layout. {reason}")
    else:
        print_estimates((_name(plan.job), plan.estimate) for plan in plans)
        for entry in bad[1:]:
            warn(entry.error)
    if trace and jobs:
        warn(f"Wrote {trace}. Open it at https://ui.perfetto.dev.")
    if bad:
        raise InputError(
            f"{len(bad):,} of {len(entries):,} jobs could not be priced. The first: {bad[0].error}"
        )


def _name(job: Job) -> str:
    return "".join(
        filter(str.isprintable, f"{job.model.name} {degrees_text(job)}" if job.id is None else str(job.id))
    )
