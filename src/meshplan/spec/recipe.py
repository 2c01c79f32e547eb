"""The recipe: the switches of a trainer that decide what a step costs."""

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from meshplan.spec.base import ANY_CASE, Amount, Count, Value

Optimizer = Literal["adamw", "muon", "adafactor", "lion", "sgd"]
GradientType = Literal["fp32", "bf16"]
Offloaded = Literal["optimizer", "weights", "activations"]
Module = Literal["attention", "norms", "activation", "mla_up", "mlp", "moe"]
LoraTarget = Literal["q", "k", "v", "o", "gate", "up", "down", "head"]

# A search may choose these keys, since they change only speed and memory. The others change the trained
# weights, so they are the user's choice.
SWITCHES = (
    *("sharded_by", "reduce_each_microbatch", "fp8_weights", "loss", "loss_parallel", "fused_kernels"),
    *("dispatcher", "expert_kernels", "ep_overlap", "cuda_graphs", "cp_exchange", "offload"),
    *("recompute_layers", "recompute_modules"),
)
EXPERT_KEYS = ("dispatcher", "expert_kernels", "ep_overlap", "routing", "capacity_factor")
QUANTISED_KEYS = ("fp8_weights", "fp8_attention")


def _names(value: Any) -> Any:
    """A list may also be written as text: "optimizer,weights", or "none"."""
    if isinstance(value, str):
        value = [] if value.strip().lower() == "none" else list(filter(None, re.split(r"[\s,]+", value)))
    if isinstance(value, list | tuple):
        return tuple(name.strip().lower() if isinstance(name, str) else name for name in value)
    return value


def _in_order(kind: Any) -> AfterValidator:
    """Sort a list of names as `kind` declares them and drop repeats, so that equal lists compare equal."""
    return AfterValidator(lambda names: tuple(name for name in get_args(kind) if name in names))


_NAMES = BeforeValidator(_names)


class Lora(Value):
    """Low-rank adapters, trained beside frozen weights."""

    rank: Annotated[Count, Field(le=4096)]
    targets: Annotated[tuple[LoraTarget, ...], Field(min_length=1), _NAMES, _in_order(LoraTarget)] = get_args(
        LoraTarget
    )[:-1]
    base: Annotated[Literal["16bit", "8bit", "4bit", "fp32"], ANY_CASE] = "16bit"  # the frozen weights
    fp32_activations: bool = False


def _key(description: str) -> Any:
    return Field(default=None, description=description)


class Recipe(Value):
    """A key that is left out takes the usual value of the job's trainer in the job's year."""

    sharded_by: Annotated[Literal["fsdp", "deepspeed"], ANY_CASE] | None = _key(
        "The library that shards a transformers model."
    )
    optimizer: Annotated[Optimizer, ANY_CASE] | None = _key("The optimizer.")
    master_weights: Annotated[Literal["fp32", "none"], ANY_CASE] | None = _key(
        "The optimizer's own copy of the weights."
    )
    optimizer_state: Annotated[Literal["fp32", "bf16", "8bit"], ANY_CASE] | None = _key(
        "How the optimizer's moments are stored."
    )
    gradients: Annotated[GradientType, ANY_CASE] | None = _key("How gradients are stored.")
    gradient_traffic: Annotated[GradientType, ANY_CASE] | None = _key("How gradients are sent.")
    reduce_each_microbatch: bool | None = _key(
        "Reduce and shard gradients after each microbatch, instead of keeping them whole."
    )
    fp8_weights: bool | None = _key("Store and gather weights in the low precision.")
    fp8_attention: bool | None = _key("Run attention in fp8.")
    loss: Annotated[Literal["plain", "fused", "chunked"], ANY_CASE] | None = _key(
        "The loss kernel: whole logits with fp32 copies, whole 16-bit logits, or a piece at a time."
    )
    loss_parallel: bool | None = _key("Keep the vocabulary split over tensor-parallel ranks in the loss.")
    fused_kernels: bool | None = _key("Fused norms, rotary embedding and gating.")
    dispatcher: Annotated[Literal["allgather", "alltoall", "deepep", "hybridep"], ANY_CASE] | None = _key(
        "How tokens travel to their experts."
    )
    expert_kernels: Annotated[Literal["grouped", "looped"], ANY_CASE] | None = _key(
        "One matmul for all experts, or a Python loop over them."
    )
    ep_overlap: bool | None = _key("Run expert traffic beside another microbatch's arithmetic.")
    routing: Annotated[Literal["learned", "balanced"], ANY_CASE] | None = _key(
        "Uneven as in real training, or even by force as in benchmarks."
    )
    capacity_factor: Annotated[Amount, Field(ge=0.1, le=64)] | None = _key(
        "Drop and pad each expert's tokens to this multiple of the mean."
    )
    cuda_graphs: Annotated[Literal["none", "partial", "full"], ANY_CASE] | None = _key(
        "Replay recorded kernels, for parts of a layer or for the whole pass."
    )
    cp_exchange: Annotated[Literal["ring", "all-gather", "all-to-all"], ANY_CASE] | None = _key(
        "How context-parallel ranks share a sequence."
    )
    offload: Annotated[tuple[Offloaded, ...], _NAMES, _in_order(Offloaded)] | None = _key(
        "What waits in the host's memory."
    )
    offload_share: Annotated[Amount, Field(le=1)] | None = _key(
        "The share of the saved activations that is offloaded, if not all."
    )
    recompute_layers: Annotated[Count, Field(le=2048)] | None = _key(
        "Under full recomputation, how many of a stage's layers."
    )
    recompute_modules: (
        Annotated[tuple[Module, ...], Field(min_length=1), _NAMES, _in_order(Module)] | None
    ) = _key("Under selective recomputation, what is run again.")
    lora: (
        Annotated[Lora, BeforeValidator(lambda v: {"rank": v} if isinstance(v, int | str) else v)] | None
    ) = _key("Train adapters of this rank, and freeze the model.")

    def stated(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}


def choices_of(annotation: Any) -> tuple[str, ...]:
    """The names that a field takes, alone or in a list."""
    if isinstance(annotation, str):
        return (annotation,)
    return tuple(name for argument in get_args(annotation) for name in choices_of(argument))


CHOICES = {
    f"{prefix}{key}": names
    for prefix, kind in (("", Recipe), ("lora_", Lora))
    for key, field in kind.model_fields.items()
    if (names := choices_of(field.annotation))
}
