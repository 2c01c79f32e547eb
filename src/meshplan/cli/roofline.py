"""`meshplan roofline`: which is slower under each scheme, the arithmetic or the links."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Column, Table

from meshplan.cli import options
from meshplan.cli.output import JsonFlag, console, print_json, say, table, warn
from meshplan.formatting import count, seconds, significant

if TYPE_CHECKING:
    from meshplan.roofline.analysis import Roofline, Scheme
    from meshplan.roofline.vocabulary import Words

_THRESHOLDS = {
    "min_tokens_per_chip": ">{} tokens/{{chip}}",
    "max_chips": "<{} {{chip}}s",
    "max_tp": "TP <{}",
    "min_ffn": "expert width >{}",
    "min_stage_layers": ">{} layers/stage",
    "min_tokens_per_slice": ">{} tokens/slice",
}


def _layout(flag: str, text: str) -> Any:
    return options.text_option(flag, "N", text, "Layout")


def _assumed(flag: str, text: str) -> Any:
    return options.text_option(flag, "N", text, options.WORK)


def command(
    model: options.ModelArgument,
    hardware: options.HardwareOption = None,
    seq_len: options.SeqLenOption = None,
    batch: options.BatchOption = None,
    batch_tokens: options.BatchTokensOption = None,
    dp: Annotated[
        str | None, _layout("--dp", "Data-parallel or FSDP degree; chips are dp × tp. Default: 1.")
    ] = None,
    tp: Annotated[str | None, _layout("--tp", "Tensor-parallel degree. Default: 1.")] = None,
    pp: Annotated[str | None, _layout("--pp", "Pipeline stages. They get a row, and add no chips.")] = None,
    ep: Annotated[
        str | None, _layout("--ep", "Expert-parallel degree. It gets a row, and adds no chips.")
    ] = None,
    microbatches: Annotated[
        str | None, _layout("--microbatches", "Microbatches in a step. Default: 8.")
    ] = None,
    dp_axes: Annotated[
        str | None, _layout("--dp-axes", "Torus axes for DP. Default: those TP leaves.")
    ] = None,
    tp_axes: Annotated[str | None, _layout("--tp-axes", "Torus axes for TP. Default: 1.")] = None,
    tokens: options.TokensOption = None,
    mfu: Annotated[str | None, _assumed("--mfu", "MFU for the days to train. Default: 0.4.")] = None,
    bytes_per_param: Annotated[
        str | None, _assumed("--bytes-per-param", "Bytes for a weight and its optimizer state. Default: 10.")
    ] = None,
    override: options.OverrideOption = None,
    profile: options.ProfileOption = None,
    sustained: Annotated[
        bool, typer.Option("--sustained", help="Use the speeds that long runs reach, not the data sheet's.")
    ] = False,
    explain: Annotated[bool, typer.Option("--explain", help="Show every formula, with its values.")] = False,
    json: JsonFlag = False,
) -> None:
    """Compare arithmetic with communication for each kind of parallelism, by simple formulas."""
    from meshplan.catalog.hardware import chip_of
    from meshplan.readers.models import load_model
    from meshplan.roofline.analysis import roofline
    from meshplan.roofline.inputs import as_measured, profile_notes
    from meshplan.roofline.setting import Setting
    from meshplan.roofline.vocabulary import words_for

    if seq_len or batch:
        batch_tokens = str(options.workload_of(seq_len, batch, batch_tokens, None).tokens)
    chosen = options.given(
        batch_tokens=options.required("--batch-tokens", batch_tokens, "4Mi"),
        dp=dp,
        tp=tp,
        pp=pp,
        ep=ep,
        microbatches=microbatches,
        dp_axes=dp_axes,
        tp_axes=tp_axes,
        tokens=tokens,
        mfu=mfu,
        bytes_per_param=bytes_per_param,
        sustained=sustained,
    )
    setting = Setting.parse(chosen)
    cluster = options.cluster_of(hardware, "1", overrides=options.overrides_of(override))
    measured = options.profile_of(profile)
    shape, chip = load_model(model), as_measured(chip_of(cluster), measured)
    for note in profile_notes(chip, measured):
        warn(note)
    result = roofline(shape, chip, setting, explained=explain)
    if json:
        return print_json(result)
    say(
        f"{shape.name} on {result.chips:,} {chip.name} (dp {setting.dp} × tp {setting.tp}), "
        f"{count(setting.batch_tokens)} tokens a step, {'sustained' if sustained else 'data-sheet'} speeds\n",
        style="bold",
    )
    _print_schemes(result, words_for(chip))
    _print_totals(result, words_for(chip))
    _print_formulas(result)


def _verdict(scheme: Scheme) -> str:
    if scheme.ratio is None:
        return "nothing to send"
    return "compute-bound" if scheme.compute_bound else f"waits {seconds(scheme.exposed_s)}"


def _print_schemes(result: Roofline, words: Words) -> None:
    from meshplan.roofline.notation import quantity

    rows = table("Scheme", "Arithmetic", "Traffic", "Ratio", "Verdict", "Compute-bound with")
    rows.columns[-2].justify = rows.columns[-1].justify = "left"
    timed: dict[str, list[str]] = {}
    for scheme in result.schemes.values():
        limits = (_THRESHOLDS[name].format(quantity(value, "")) for name, value in scheme.thresholds.items())
        ratio = "" if scheme.ratio is None else quantity(scheme.ratio, "ratio")
        times = seconds(scheme.math_s), seconds(scheme.comms_s)
        rows.add_row(scheme.title, *times, ratio, _verdict(scheme), words.fill(", ".join(limits)))
        timed.setdefault(scheme.timed, []).append(scheme.title)
    console().print(rows)
    covers = "; ".join(f"{work} ({', '.join(titles)})" for work, titles in timed.items())
    say(
        f"\nCompute-bound means that the traffic hides behind the arithmetic. Times cover {covers}. "
        f"Each scheme has only the {words.chip}s of its own degree.\n",
        style="dim",
    )


def _print_totals(result: Roofline, words: Words) -> None:
    from meshplan.roofline.notation import quantity

    inputs = result.inputs
    held = ", ".join(
        f"{result.schemes[key].title} {quantity(each.bytes, 'bytes')}{'' if each.fits else ' (too much)'}"
        for key, each in result.memory.items()
    )
    lines = {
        "Best split": f"dp {result.best_dp:,.0f} × tp {result.best_tp:,.0f} "
        f"(dp {significant(result.dp_opt)} if degrees could be fractions)",
        "Memory": f"{held}; a {words.chip} has {quantity(inputs['hbm_bytes'], 'bytes')}",
        "Step traffic": f"each {words.chip} sends {quantity(result.dp_sent_bytes, 'bytes')} for DP "
        f"({seconds(result.dp_sent_s)}) and "
        f"{quantity(result.tp_sent_bytes, 'bytes')} for TP ({seconds(result.tp_sent_s)})",
        "Bubble": result.bubble
        and f"{quantity(result.bubble, 'share')} with {inputs['microbatches']:.0f} microbatches",
        "Training": f"{quantity(result.days, 'days')} for {count(inputs['tokens'])} tokens at "
        f"{quantity(inputs['mfu'], 'share')} MFU",
    }
    grid = Table.grid(Column(no_wrap=True), "", padding=(0, 2))
    for label, text in lines.items():
        if text:
            grid.add_row(label, text)
    console().print(grid)
    say("", *result.notes, style="dim")


def _print_formulas(result: Roofline) -> None:
    if not result.formulas:
        return
    given = table("Input", "Meaning", "Value", left=2)
    for each in result.formulas:
        if not each.symbolic:
            given.add_row(each.symbol.text, each.meaning, each.shown)
    console().print("", given)
    for each in result.formulas:
        if each.symbolic and each.substituted:
            when = f", when {' and '.join(each.conditions)}" if each.conditions else ""
            steps = dict.fromkeys([each.symbol.text, each.symbolic.text, each.substituted.text, each.shown])
            console().print(f"\n{each.meaning}{when}", style="dim")
            console().print(f"  {' = '.join(steps)}", soft_wrap=True)
