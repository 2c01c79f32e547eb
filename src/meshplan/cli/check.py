"""meshplan check"""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from meshplan.cli import options
from meshplan.cli.job_flags import ClusterFlags, with_flag_groups
from meshplan.cli.options import count_of, given, profile_of, text_option
from meshplan.cli.output import ForceFlag, JsonFlag, console, print_json, save_json, say, warn
from meshplan.cli.recipe_flags import RecipeFlags
from meshplan.cli.show import memory_text, print_estimate
from meshplan.errors import InputError, shown
from meshplan.formatting import seconds
from meshplan.handoff.check import Better, Check, check_launch
from meshplan.launch_files.config_format import Given
from meshplan.launch_files.options import Change
from meshplan.readers.hardware import load_hardware
from meshplan.readers.models import load_model
from meshplan.search.describe import layout_text

Text = str | None
_SCRIPT = "What the file leaves open"


def _variables(pairs: list[str] | None) -> dict[str, str]:
    variables: dict[str, str] = {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        if not (equals and re.fullmatch(r"\w+", name, re.ASCII)) or name in variables:
            raise InputError(f"--set {shown(pair)}: give each variable once, as in --set NNODES=4.")
        variables[name] = value
    return variables


def _change_text(change: Change) -> str:
    def written(value: str) -> str:
        joiner = " " if change.option.startswith("--") else "=" if change.option.isupper() else ": "
        return change.option + (joiner + shlex.join(value.split()) if value else "")

    if change.new is None:
        return f"remove  {written(change.old or '')}"
    if change.old is None:
        return f"add     {written(change.new)}"
    return f"change  {written(change.new)}  (from {change.old})"


def _print_better(check: Check, better: Better) -> None:
    out, gain = console(), better.speedup - 1
    if check.estimate.fits and gain > 0:
        verdict = f"is {gain:.0%} faster"
    elif not check.estimate.fits:
        verdict = "fits"
    else:
        verdict = "is legal" if check.refusal else "fits with more room"
    say(f"\nThis layout {verdict}: {layout_text(better.job)}", style="bold")
    say(
        f"A step takes {seconds(better.estimate.step_time_s)}, at {better.estimate.mfu:.1%} MFU.",
        memory_text(better.estimate.memory),
    )
    for change in better.changes:
        out.print(f"  {_change_text(change)}", soft_wrap=True)


def _print_check(check: Check) -> None:
    out = console()
    print_estimate(check.job, check.estimate)
    if check.notes or check.unmodelled or check.refusal:
        out.print()
    say(*check.notes)
    if check.unmodelled:
        out.print("These options may change time or memory, and are not modelled:")
        out.print(*(f"  {option}" for option in check.unmodelled), sep="\n", soft_wrap=True)
    if check.refusal:
        say(check.refusal, style="bold red")
    if check.better:
        _print_better(check, check.better)
    elif check.estimate.fits:
        say("\nNo other layout for this trainer is clearly better.", style="bold")
    else:
        say("\nNo layout for this trainer fits. `meshplan plan` says what would.", style="bold")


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
    variables: Annotated[
        list[str] | None,
        text_option("--set", "NAME=VALUE", "A variable of the script; 1 is its first argument.", _SCRIPT),
    ] = None,
    model: Annotated[
        Text, text_option("--model", "MODEL", "A preset, a config.json or a Hugging Face id.", _SCRIPT)
    ] = None,
    vocab: Annotated[Text, text_option("--vocab", "N", "Tokens in the vocabulary.", _SCRIPT)] = None,
    micro_batch: Annotated[
        Text, text_option("--micro-batch", "N", "Sequences in a microbatch.", _SCRIPT)
    ] = None,
    recompute: Annotated[
        Text, text_option("--recompute", "KIND", "none, selective or full.", _SCRIPT)
    ] = None,
    seq_len: options.SeqLenOption = None,
    batch: options.BatchOption = None,
    precision: options.PrecisionOption = None,
    document_len: options.DocumentLenOption = None,
    recipe: RecipeFlags,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write what was read as a JSON job.")
    ] = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Price a launch that you already have, and find options that would make it better. It is never run."""

    def number(flag: str, text: Text) -> int | None:
        return None if text is None else count_of(flag, text)

    chip = None if hardware is None else load_hardware(hardware)
    known = Given(
        model=None if model is None else load_model(model),
        vocab=number("--vocab", vocab),
        cluster=given(hardware=chip, chips=number("--chips", chips)) | cluster.keys(),
        seq_len=number("--seq-len", seq_len),
        batch=number("--batch", batch),
        micro_batch=number("--micro-batch", micro_batch),
        precision=precision,
        recompute=recompute,
        recipe=recipe.keys(),
        document_len=number("--document-len", document_len),
        variables=_variables(variables),
    )
    check = check_launch(launch_file, known, profile_of(profile))
    if output:
        save_json(output, check.job.to_dict(), force=force)
    if as_json:
        print_json(check)
    else:
        _print_check(check)
    if output:
        warn(f"Wrote {output}.")
