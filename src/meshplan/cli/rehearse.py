"""`meshplan rehearse`: one rank of the whole cluster, on fake tensors, beside the estimate."""

import signal
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from meshplan.cli.options import text_option
from meshplan.cli.output import JsonFlag, console, print_json, progress_bar, say, table, warn
from meshplan.cli.run import JobArgument
from meshplan.errors import InputError, NoAnswerError
from meshplan.formatting import GIB, significant

if TYPE_CHECKING:
    from meshplan.engine.rehearse import Rehearsal
    from meshplan.handoff.trainer_rehearsal import TrainerRehearsal
    from meshplan.spec.job import Job

_LABELS = {"peak_bytes": "peak live tensors", "matmul_flops": "matmuls", "attention_flops": "attention"}


def command(
    job_file: JobArgument,
    stage: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The pipeline stage, counted from 0. Default: 0, or the fullest with a trainer."
        ),
    ] = None,
    with_trainer: Annotated[
        bool,
        typer.Option("--with-trainer", help="Run the job's export in its own trainer, for its peak memory."),
    ] = False,
    python: Annotated[
        str | None, text_option("--python", "PATH", "A Python that has the trainer. Default: this one.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Count one rank's memory, FLOPs and collectives at full scale, without a GPU."""
    if with_trainer:
        _with_trainer(job_file, python, stage, as_json=as_json)
    elif python is not None:
        raise InputError("--python names a trainer's Python. Add --with-trainer, or leave it out.")
    else:
        _with_engine(job_file, stage or 0, as_json=as_json)


def _with_trainer(job_file: Path, python: str | None, stage: int | None, *, as_json: bool) -> None:
    from meshplan.handoff.trainer_rehearsal import rehearse_with_trainer
    from meshplan.readers.jobs import read_job

    job, errors = read_job(job_file), Console(stderr=True, markup=False, highlight=False)
    # Being told to end is like Ctrl-C: the trainer is stopped, and its files are removed.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with errors.status("starting") if errors.is_terminal else nullcontext() as status:
            show = (lambda words: status.update(Text(words))) if status else warn
            rehearsal = rehearse_with_trainer(job, python, stage=stage, on_progress=show)
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
    if as_json:
        print_json(rehearsal)
    elif rehearsal.peak_bytes is not None:
        _show_trainers(job, rehearsal, rehearsal.peak_bytes)
    if rehearsal.refused:
        raise NoAnswerError(f"{job.stack.framework} refuses this job: {rehearsal.refused}")


def _heading(job: "Job", stage: int) -> None:
    from meshplan.search.describe import layout_text

    place = f", stage {stage} of 0-{job.layout.pp - 1}" if job.layout.pp > 1 else ""
    say(f"{job.model.name}, one step on one of {job.cluster.chips:,} ranks{place}: {layout_text(job)}\n")


def _show_trainers(job: "Job", rehearsal: "TrainerRehearsal", peak: int) -> None:
    _heading(job, rehearsal.stage)
    totals = table("", f"{rehearsal.trainer} {rehearsal.version}", "estimated", "difference")
    difference = f"{rehearsal.estimated_bytes / peak - 1:+.1%}" if peak else ""
    totals.add_row("peak memory", _size(peak), _size(rehearsal.estimated_bytes), difference)
    for name, size in rehearsal.parts.items():
        if size:
            totals.add_row(f"  {name.replace('_', ' ')}", _size(size))
    console().print(totals)
    room = "within" if peak <= rehearsal.capacity_bytes else "more than"
    say(f"\nThat is {room} the {_size(rehearsal.capacity_bytes)} that a chip has for it. {rehearsal.basis}")


def _with_engine(job_file: Path, stage: int, *, as_json: bool) -> None:
    from meshplan.engine import support
    from meshplan.readers.jobs import read_job

    support.require_torch()
    job = read_job(job_file)
    support.check_job(job, support.REHEARSED)
    for note in support.differences(job):
        warn(note)

    from meshplan.engine.rehearse import layer_passes, rehearse

    with progress_bar(shown=True) as bar:
        task = bar.add_task("rehearsing", total=layer_passes(job))
        rehearsal = rehearse(job, stage, lambda: bar.advance(task))
    if as_json:
        print_json(rehearsal)
    else:
        _show(job, rehearsal)


def _size(size: float) -> str:
    for scale, unit in ((GIB, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= scale:
            return f"{significant(size / scale, 4)} {unit}"
    return f"{size:.0f} B"


def _flops(flops: float) -> str:
    return f"{flops:.3e} FLOPs".replace("e+", "e")


def _show(job: "Job", rehearsal: "Rehearsal") -> None:
    from meshplan.estimator.estimate import estimate_job

    _heading(job, rehearsal.stage)
    totals = table("", "rehearsed", "estimated", "difference")
    for key, (ours, theirs) in rehearsal.beside_estimate().items():
        text = _flops if key.endswith("flops") else _size
        totals.add_row(
            _LABELS.get(key, key), text(ours), text(theirs), f"{theirs / ours - 1:+.1%}" if ours else ""
        )
    console().print(totals)
    if rehearsal.collectives:
        traffic = table("collective", "group", "ranks", "calls", "bytes", left=2)
        for each in rehearsal.collectives:
            traffic.add_row(each.kind, each.group, f"{each.ranks:,}", f"{each.calls:,}", _size(each.bytes))
        print()
        console().print(traffic)
    say("\nLive tensors leave out the GPU allocator's cache, kernel workspaces and communication buffers.")
    own = estimate_job(job).memory.stages[rehearsal.stage].allocated_gib
    say(
        f"Both columns are for plain PyTorch FSDP2. With the job's own trainer, {job.stack.framework}"
        f"{', compiled' * job.stack.compile}, `meshplan estimate` gives {own:,.1f} GiB allocated."
    )
    if job.model.moe:
        print("Every expert is given the same number of tokens.")
