"""meshplan check"""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Annotated

import typer

from meshplan.cli import options
from meshplan.cli.job_flags import ClusterFlags, with_flag_groups
from meshplan.cli.launch_flags import LaunchFlags
from meshplan.cli.options import profile_of
from meshplan.cli.output import ForceFlag, JsonFlag, console, print_json, save_json, say, warn
from meshplan.cli.recipe_flags import RecipeFlags
from meshplan.cli.show import heading, memory_text, print_estimate
from meshplan.errors import InputError, NoAnswerError
from meshplan.estimator.result import Memory
from meshplan.files import check_writable, write_text
from meshplan.formatting import seconds
from meshplan.handoff.check import Better, Check, check_and_fix
from meshplan.handoff.launch import Launch, read_launch
from meshplan.handoff.training_call import File
from meshplan.launch_files.options import Change
from meshplan.search.describe import layout_text
from meshplan.spec.job import Job


def _change_text(change: Change) -> str:
    def written(value: str) -> str:
        """As a flag, an environment variable or a key of a configuration file."""
        quoted = shlex.join([value] if value.startswith("{") else value.split())
        if change.option.startswith("--"):
            return f"{change.option} {quoted}".rstrip()
        if change.option.isupper():
            return f"{change.option}={quoted}".removesuffix("=")
        return f"{change.option}: {value}"

    if change.new is None:
        return f"remove  {written(change.old or '')}"
    if change.old is None:
        return f"add     {written(change.new)}"
    return f"change  {written(change.new)}  (from {change.old})"


def _need_text(memory: Memory) -> str:
    """The figures, without a verdict."""
    return (
        f"{memory.allocated_gib:,.1f} GiB allocated and {memory.reserved_gib:,.1f} reserved, "
        f"of {memory.capacity_gib:,.1f} usable"
    )


def _print_options(title: str, options: Sequence[str], style: str | None = None) -> None:
    if options:
        say(title, style=style)
        console().print(*(f"  {option}" for option in options), sep="\n", soft_wrap=True)


def _print_undecided(check: Check) -> None:
    job, estimate = check.job, check.estimate
    lead = "No verdict. Whether it fits depends on these, which are not modelled:"
    _print_options(lead, check.undecided_by, "bold yellow")
    say(f"\n{heading(job)}", style="bold")
    say(
        f"{job.stack.framework} {layout_text(job)}\n",
        f"Leaving those aside, a step takes {seconds(estimate.step_time_s)} at {estimate.mfu:.1%} MFU, "
        f"with {_need_text(estimate.memory)}.",
    )


def _with_changed_keys_only(check: Check, better: Better) -> Job:
    """The better job, with only those keys of its recipe that differ from the launch's."""
    old, new = check.estimate.recipe, better.estimate.recipe
    same = {key: None for key, value in new.items() if old.get(key) == value and "recompute" not in key}
    return better.job.model_copy(update={"recipe": better.job.recipe.model_copy(update=same)})


def _print_better(check: Check, better: Better) -> None:
    gain, memory = better.speedup - 1, better.estimate.memory
    if check.estimate.fits and gain >= 0.005:
        verdict = f"is {gain:.0%} faster"
    elif check.refusal and check.estimate.fits:
        verdict = "is legal"
    elif check.undecided_by:
        verdict = "needs less memory"
    else:
        verdict = "fits with more room" if check.estimate.fits else "fits"
    say(f"\nThis layout {verdict}: {layout_text(_with_changed_keys_only(check, better))}", style="bold")
    say(
        f"A step takes {seconds(better.estimate.step_time_s)}, at {better.estimate.mfu:.1%} MFU.",
        f"Leaving aside what is not modelled: {_need_text(memory)}."
        if check.undecided_by
        else memory_text(memory),
    )
    for change in better.changes:
        console().print(f"  {_change_text(change)}", soft_wrap=True)


def _print_check(check: Check) -> None:
    if check.undecided_by:
        _print_undecided(check)
    else:
        print_estimate(check.job, check.estimate)
    others = [option for option in check.unmodelled if option not in check.undecided_by]
    if check.notes or others or check.refusal:
        console().print()
    say(*check.notes)
    _print_options(
        "These options are not modelled. They may change time or memory, but not the verdict:", others
    )
    if check.refusal:
        say(check.refusal, style="bold red")
    if check.better:
        _print_better(check, check.better)
    elif check.estimate.fits and not check.refusal:
        say("\nNo change to its options is clearly better.", style="bold")
    elif not check.undecided_by:
        wanted = "run" if check.estimate.fits else "fit"
        say(f"\nNo change to its options makes it {wanted}. `meshplan plan` says what would.", style="bold")


def _write_fix(
    launch: Launch, texts: dict[File, str], output: Path, inputs: list[Path], force: bool
) -> list[Path]:
    """If `output` is a file, write the edited launch file there. If a folder, write every edited file."""
    own = launch.origin.files[0]
    if output.is_dir():
        copies = [(output / PurePath(name).name, text) for (name, _), text in texts.items()]
    elif texts.keys() == {own}:
        copies = [(output, texts[own])]
    else:
        others = ", ".join(name for name, _ in texts.keys() - {own})
        raise InputError(f"The changes also go in {others}. Give -o a folder that exists, to get each copy.")
    check_writable([path for path, _ in copies], force=force, inputs=inputs)
    for path, text in copies:
        write_text(path, text, force=force, executable=text.startswith("#!"))
    return [path for path, _ in copies]


@with_flag_groups
def command(
    launch_file: Annotated[
        Path,
        typer.Argument(
            metavar="LAUNCH_FILE", help="A launch script, argument list or trainer's configuration."
        ),
    ],
    *,
    hardware: options.HardwareOption = None,
    chips: options.ChipsOption = None,
    cluster: ClusterFlags,
    profile: options.ProfileOption = None,
    left_open: LaunchFlags,
    recipe: RecipeFlags,
    fix: Annotated[
        bool, typer.Option("--fix", help="With -o, write a copy of the file with the advice applied.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write what was read as a job; or see --fix."),
    ] = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Price a launch that you already have, and find options that would make it better. It is never run."""

    if fix and output is None:
        raise InputError("--fix writes an edited copy, and needs its name. Add -o FILE.")
    inputs = [] if fix and force else [launch_file]
    if output and not (fix and output.is_dir()):
        check_writable([output], force=force, inputs=inputs)
    known = left_open.known(hardware, chips, cluster.keys())
    launch = read_launch(launch_file, replace(known, recipe=recipe.keys()))
    check, texts = check_and_fix(launch, profile_of(profile))
    written = _write_fix(launch, texts, output, inputs, force) if fix and output and texts else []
    if output and not fix:
        save_json(output, check.job.to_dict(), force=force)
        written = [output]
    if as_json:
        print_json(check)
    else:
        _print_check(check)
    for path in written:
        warn(f"Wrote {path}.")
    if fix and not written:
        raise NoAnswerError(f"There is no change to make, so {output} was not written.")
