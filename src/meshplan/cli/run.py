"""`meshplan run`: train a job for some steps, under its layout."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from meshplan.cli.options import amount_of, count_of, text_option
from meshplan.cli.output import ForceFlag, JsonFlag, console, print_json, progress_bar, save_json, table, warn
from meshplan.errors import InputError
from meshplan.files import check_writable
from meshplan.formatting import count, seconds

if TYPE_CHECKING:
    from meshplan.engine.run import Run

JobArgument = Annotated[Path, typer.Argument(metavar="JOB_FILE", help="A job in JSON, YAML or TOML.")]
_MAX_STEPS = 1_000_000
_LOSSES_SHOWN = 10


def command(
    job_file: JobArgument,
    steps: Annotated[str, text_option("--steps", "N", "The step to stop at. Default: 20.")] = "20",
    shrink: Annotated[
        bool, typer.Option("--shrink", help="Run a small job with the same kinds of parallelism.")
    ] = False,
    text: Annotated[Path | None, text_option("--text", "FILE", "Train on this text, byte by byte.")] = None,
    learning_rate: Annotated[
        str, text_option("--learning-rate", "RATE", "The peak learning rate. Default: 1e-3.")
    ] = "1e-3",
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="The seed of the weights and the data.")
    ] = 0,
    checkpoint: Annotated[
        Path | None, text_option("--checkpoint", "DIR", "Save a checkpoint in this folder.")
    ] = None,
    save_every: Annotated[str | None, text_option("--save-every", "N", "Also save every N steps.")] = None,
    resume: Annotated[
        Path | None, text_option("--resume", "DIR", "Continue from a checkpoint, under any layout.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="Write the measured job, for `calibrate --runs`."
        ),
    ] = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a job for a few steps on this machine, with PyTorch."""
    from meshplan.engine import support
    from meshplan.engine.shrink import shrink as shrunk
    from meshplan.readers.jobs import read_job
    from meshplan.search.describe import layout_text

    support.require_torch()
    total, rate = count_of("--steps", steps), amount_of("--learning-rate", learning_rate)
    if total > _MAX_STEPS:
        raise InputError(
            f"--steps is {steps}, over the limit of {_MAX_STEPS:,}. For long runs use `meshplan export`."
        )
    if save_every and not checkpoint:
        raise InputError("--save-every needs a folder. Add --checkpoint DIR.")
    every = count_of("--save-every", save_every) if save_every else None
    check_writable([output] if output else [], force=force)
    job = shrunk(read_job(job_file)) if shrink else read_job(job_file)
    support.check_job(job, support.TRAINED)

    from meshplan.engine.launch import world_for
    from meshplan.engine.run import Settings, prepare, train

    world = world_for(job.cluster.chips, cpu_if_few_gpus=shrink)
    prepared = prepare(job, world, Settings(total, rate, seed, text, checkpoint, every, resume, force))
    workload = job.workload
    notes = [
        f"Training {job.model.name}, {count(job.model.params)} parameters, on {workload.global_batch} × "
        f"{workload.seq_len} tokens a step in {workload.precision}: {layout_text(job)}.",
        f"Running {world}.",
        *([f"Resuming from {prepared.resumed}."] if prepared.resumed else []),
        *support.differences(job),
        *prepared.notes,
    ]
    for note in notes if world.leads else ():
        warn(note)
    bar = progress_bar(shown=world.leads)
    task = bar.add_task("starting", total=total, completed=prepared.start.step)

    def on_step(event: tuple[int, float]) -> None:
        done, loss = event
        bar.update(task, completed=done, description=f"step {done} of {total}, loss {loss:.4f}")
        if world.leads and bar.disable and (done == total or done % max(total // 100, 1) == 0):
            warn(f"step {done} of {total}, loss {loss:.4f}")

    with bar:
        run = train(prepared, on_step)
    if world.leads:
        if output:
            save_json(output, run.job.to_dict(), force=force)
        if as_json:
            print_json(run)
        else:
            _show(run)
        if output:
            warn(f"Wrote {output}.")


def _show(run: "Run") -> None:
    losses, last = table("step", "loss", left=0), len(run.losses) - 1
    for index in sorted({last * row // (_LOSSES_SHOWN - 1) for row in range(_LOSSES_SHOWN)}):
        losses.add_row(str(run.first_step + index + 1), f"{run.losses[index]:.4f}")
    console().print(losses)
    rate = count(run.job.workload.tokens / run.step_time_s)
    chips = f"{run.job.cluster.chips} × {run.job.cluster.hardware_name}"
    print(f"\n{seconds(run.step_time_s)} a step, {rate} tokens/s, on {chips}.")
    if run.checkpoint:
        print(f"Checkpoint: {run.checkpoint}")
