"""`meshplan rehearse`: one rank of the whole cluster, on fake tensors, beside the estimate."""

from typing import TYPE_CHECKING, Annotated

import typer

from meshplan.cli.output import JsonFlag, console, print_json, progress_bar, say, table, warn
from meshplan.cli.run import JobArgument
from meshplan.formatting import GIB, significant

if TYPE_CHECKING:
    from meshplan.engine.rehearse import Rehearsal
    from meshplan.spec.job import Job

_LABELS = {"peak_bytes": "peak live tensors", "matmul_flops": "matmuls", "attention_flops": "attention"}


def command(
    job_file: JobArgument,
    stage: Annotated[int, typer.Option(metavar="N", help="The pipeline stage, counted from 0.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Count one rank's memory, FLOPs and collectives at full scale, without a GPU."""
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
    from meshplan.search.describe import layout_text

    stage = f", stage {rehearsal.stage} of 0-{job.layout.pp - 1}" if job.layout.pp > 1 else ""
    say(f"{job.model.name}, one step on one of {job.cluster.chips:,} ranks{stage}: {layout_text(job)}\n")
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
        f"Both columns are for the engine's plain PyTorch. On the job's own stack, {job.stack.framework}"
        f"{', compiled' * job.stack.compile}, `meshplan estimate` gives {own:,.1f} GiB allocated."
    )
    if job.model.moe:
        print("Every expert is given the same number of tokens.")
