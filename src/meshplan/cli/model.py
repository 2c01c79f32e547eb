"""`meshplan model`: a model's parameters and FLOPs."""

from typing import Annotated

import typer
from rich.table import Table

from meshplan.catalog.model_summary import ModelSummary, summarise
from meshplan.catalog.models import model_named, model_names
from meshplan.cli.options import SeqLenOption, workload_of
from meshplan.cli.output import JsonFlag, console, print_json, say, table
from meshplan.formatting import count
from meshplan.readers.models import load_model

_MODEL_HELP = (
    "A preset, a config.json, its folder, or a Hugging Face id. Without one, the presets are listed."
)


def command(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=_MODEL_HELP)] = None,
    seq_len: SeqLenOption = "4096",
    json: JsonFlag = False,
) -> None:
    """Count a model's parameters and training FLOPs (at 4,096 tokens, or --seq-len)."""
    length = workload_of(seq_len, "1", None, None).seq_len
    if model is None:
        presets = [summarise(model_named(name), length) for name in model_names()]
        if json:
            print_json({"models": presets})
        else:
            _print_presets(presets)
    elif json:
        print_json(summarise(load_model(model), length))
    else:
        _print_model(summarise(load_model(model), length))


def _print_presets(presets: list[ModelSummary]) -> None:
    rows = table("preset", "layers", "hidden", "parameters", "active", "FLOPs/token")
    for each in presets:
        sizes = map(count, (each.params, each.active_params, each.flops_per_token))
        rows.add_row(each.name, str(each.model.layers), f"{each.model.hidden:,}", *sizes)
    console().print(rows)
    say(
        f"\nFLOPs are for training at {presets[0].seq_len:,} tokens. `meshplan model NAME` shows one in full."
    )


def _print_model(summary: ModelSummary) -> None:
    model, out = summary.model, console()
    out.print(
        f"{model.name}{f' ({model.family})' if model.family else ''}: {model.layers} layers, "
        f"hidden {model.hidden:,}, vocabulary {model.vocab:,}{', tied' if model.tied else ''}\n"
    )
    out.print(_totals(summary), "")
    rows = table("layers", "token mixer", "feed-forward", "parameters", "active", "FLOPs/token", left=3)
    for kind in summary.layer_kinds:
        sizes = map(count, (kind.params, kind.active_params, kind.flops_per_token))
        rows.add_row(f"{kind.layers} ×", kind.mixer or "-", kind.feed_forward or "-", *sizes)
    out.print(rows)
    if any((kind.mixer or "").startswith("attention") for kind in summary.layer_kinds):
        say(
            "Figures are for one layer. Attention is shown as query heads/KV heads × head width.", style="dim"
        )
    if summary.approximations or summary.source:
        out.print()
    for sentence in summary.approximations:
        say(f"Approximate: {sentence}")
    if summary.source:
        say(f"The shape of {summary.source['hub_id']}, from {summary.source['url']}")


def _totals(summary: ModelSummary) -> Table:
    rows = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "left"):
        rows.add_column(justify=justify, overflow="fold")
    rows.add_row("Parameters", count(summary.params), f"{summary.params:,}")
    if summary.active_params != summary.params:
        rows.add_row("  active for a token", count(summary.active_params), f"{summary.active_params:,}")
    rows.add_row("  embedding and head", count(summary.embedding_params), f"{summary.embedding_params:,}")
    masked = f"training at {summary.seq_len:,} tokens, with the causal mask"
    rows.add_row("FLOPs per token", count(summary.flops_per_token), masked)
    rows.add_row("  unmasked", count(summary.unmasked_flops_per_token), "as PaLM's MFU counts them")
    if layers := summary.model.mtp_layers:
        rows.add_row(
            "Multi-token prediction",
            f"+{count(summary.mtp_params)}",
            f"parameters and +{count(summary.mtp_flops_per_token)} FLOPs per token, "
            f"in {layers} more layer{'s' if layers > 1 else ''}",
        )
    return rows
