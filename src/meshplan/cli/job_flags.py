"""The flags that spell out a job, which `plan` and `estimate` share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Annotated, Any

import typer

from meshplan.cli import calendar_options as calendar
from meshplan.cli import options
from meshplan.cli.options import amount_of, given, overrides_of, text_option
from meshplan.cli.wording import flag_of
from meshplan.errors import InputError
from meshplan.search.scaling import RunTerms

_LAYOUT, _STACK = "Layout", "Software"
Text = str | None
# People try these flags. They are accepted only to explain --chips, as "did you mean" would mislead.
_OTHER_SIZE = inspect.Parameter(
    "other_size",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[Text, typer.Option("--nodes", "--nnodes", "--gpus", hidden=True)],
)


def _number(flag: str, help: str) -> Any:
    return text_option(flag, "N", help, _LAYOUT)


def _switch(flag: str, help: str, panel: str) -> Any:
    return typer.Option(f"--{flag}/--no-{flag}", help=help, rich_help_panel=panel, show_default=False)


@dataclass(frozen=True)
class ClusterFlags:
    chips_per_node: options.ChipsPerNodeOption = None
    scale_out_gbit: options.ScaleOutOption = None
    slices: options.SlicesOption = None
    hbm_gib: options.HbmOption = None
    override: options.OverrideOption = None

    def keys(self) -> dict[str, Any]:
        return given(
            chips_per_node=self.chips_per_node,
            scale_out_gbit_per_chip=self.scale_out_gbit,
            slices=self.slices,
            hbm_gib=self.hbm_gib,
            overrides=overrides_of(self.override),
        )


@dataclass(frozen=True)
class WorkloadFlags:
    seq_len: options.SeqLenOption = None
    batch: options.BatchOption = None
    batch_tokens: options.BatchTokensOption = None
    precision: options.PrecisionOption = None
    document_len: options.DocumentLenOption = None


@dataclass(frozen=True)
class LayoutFlags:
    dp: Annotated[Text, _number("--dp", "Data parallelism: ways to split the batch.")] = None
    tp: Annotated[Text, _number("--tp", "Tensor parallelism: ways to split each matrix.")] = None
    cp: Annotated[Text, _number("--cp", "Context parallelism: ways to split each sequence.")] = None
    pp: Annotated[Text, _number("--pp", "Pipeline parallelism: stages to split the layers into.")] = None
    ep: Annotated[Text, _number("--ep", "Expert parallelism: ways to split the experts.")] = None
    etp: Annotated[Text, _number("--etp", "Tensor parallelism inside experts.")] = None
    zero: Annotated[Text, _number("--zero", "ZeRO stage, 0 to 3. FSDP is 3.")] = None
    shard: Annotated[Text, _number("--shard", "Data-parallel ranks that share one sharded copy.")] = None
    micro_batch: Annotated[Text, _number("--micro-batch", "Sequences in a microbatch.")] = None
    sp: Annotated[bool | None, _switch("sp", "Sequence parallelism.", _LAYOUT)] = None
    recompute: Annotated[
        Text,
        text_option("--recompute", "KIND", "Activation checkpointing: none, selective or full.", _LAYOUT),
    ] = None
    schedule: Annotated[
        Text,
        text_option("--schedule", "NAME", "gpipe, 1f1b, interleaved, zero-bubble, zbv or dualpipe.", _LAYOUT),
    ] = None
    vpp: Annotated[Text, _number("--vpp", "Chunks of layers (virtual stages) on each pipeline rank.")] = None
    first_stage_less: Annotated[
        Text, _number("--first-stage-less", "Layers taken off the first stage, which has the embedding.")
    ] = None
    last_stage_less: Annotated[
        Text, _number("--last-stage-less", "Layers taken off the last stage, which has the loss.")
    ] = None

    def keys(self) -> dict[str, Any]:
        return given(**vars(self))


@dataclass(frozen=True)
class StackFlags:
    attention: Annotated[
        Text, text_option("--attention", "KERNEL", "naive, flash1, flash2 or flash3.", _STACK)
    ] = None
    year: Annotated[
        Text, text_option("--year", "YEAR", "Year of the trainer's release, which sets its defaults.", _STACK)
    ] = None
    compile: Annotated[bool | None, _switch("compile", "Use torch.compile.", _STACK)] = None
    tp_overlap: Annotated[bool | None, _switch("tp-overlap", "Overlap tensor-parallel traffic.", _STACK)] = (
        None
    )
    dp_overlap: Annotated[bool | None, _switch("dp-overlap", "Overlap data-parallel traffic.", _STACK)] = None
    bf16_gradients: Annotated[
        bool | None, _switch("bf16-gradients", "The same as --gradients bf16.", _STACK)
    ] = None

    def keys(self) -> dict[str, Any]:
        return given(**vars(self))


@dataclass(frozen=True)
class RunFlags:
    tokens: options.TokensOption = None
    price: Annotated[
        Text,
        text_option(
            "--price",
            "N",
            "Dollars per chip-hour, or h200=2.8,b200=4.5. Default: assumed.",
            "Calendar and cost",
        ),
    ] = None
    mtbf_hours: calendar.MtbfOption = None
    restart_minutes: calendar.RestartOption = None
    checkpoint_seconds: calendar.CheckpointOption = None
    checkpoint_every_minutes: calendar.CheckpointEveryOption = None

    def _prices(self) -> float | dict[str, float] | None:
        if self.price is None or "=" not in self.price:
            return calendar.price_from(self.price)
        pairs = [pair.partition("=") for pair in self.price.split(",")]
        prices = {name.strip().lower(): calendar.price_from(price) or 0.0 for name, _, price in pairs}
        if len(prices) < len(pairs):
            raise InputError(f"--price {self.price} names a chip twice. Give each once.")
        return prices

    def terms(self) -> RunTerms | None:
        if self.tokens is None:
            if stated := given(**vars(self)):
                raise InputError(f"{flag_of(next(iter(stated)))} needs the length of the run. Add --tokens.")
            return None
        return self.terms_for(amount_of("--tokens", self.tokens))

    def terms_for(self, tokens: float) -> RunTerms:
        reliability = calendar.reliability_from(
            self.mtbf_hours, self.restart_minutes, self.checkpoint_seconds, self.checkpoint_every_minutes
        )
        return RunTerms(tokens, self._prices(), reliability)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter as flags, and hand the command the dataclass."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    names = {each.name for each in parameters}
    if "chips" in names and "nodes" not in names:
        parameters.append(_OTHER_SIZE)

    @functools.wraps(command)
    def flat(**flags: Any) -> None:
        if flags.pop(_OTHER_SIZE.name, None) is not None:
            raise InputError(
                "A cluster's size is given in chips: 4 nodes of 8 GPUs are --chips 32. "
                "Add --chips-per-node if your nodes are not the usual ones.",
                field="cluster.chips",
            )
        made = {
            name: group(**{key: flags.pop(key) for key in group.__dataclass_fields__})
            for name, group in groups.items()
        }
        command(**flags, **made)

    flat.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])  # type: ignore[attr-defined]
    flat.__annotations__ = {each.name: each.annotation for each in parameters}
    return flat
