"""A model's size and work, in all and by kind of layer."""

from dataclasses import dataclass

from meshplan.catalog.models import model_source
from meshplan.spec.model import PASSES, Model


@dataclass(frozen=True)
class LayerKind:
    """Layers that are alike. The figures are for one of them."""

    layers: int
    mixer: str | None
    feed_forward: str | None
    params: int
    active_params: int
    flops_per_token: float


@dataclass(frozen=True)
class ModelSummary:
    """FLOPs are for training. Only the `mtp_` figures count multi-token prediction."""

    name: str
    params: int
    active_params: int
    embedding_params: int  # lookup tables, and the head where it is not tied
    seq_len: int
    flops_per_token: float
    unmasked_flops_per_token: float  # without the causal mask, as in PaLM's MFU; windows still count
    mtp_params: int
    mtp_flops_per_token: float
    layer_kinds: tuple[LayerKind, ...]
    approximations: tuple[str, ...]
    source: dict[str, str] | None
    model: Model


def summarise(model: Model, seq_len: int) -> ModelSummary:
    tables = sum(tensor.params for tensor in model.input_tensors if tensor.role == "table")
    kinds = (
        LayerKind(
            layers=layers,
            mixer=block.mixer.label if block.mixer else None,
            feed_forward=block.feed_forward.label if block.feed_forward else None,
            params=block.params,
            active_params=sum(tensor.active_params for tensor in block.tensors),
            flops_per_token=PASSES * block.flops(seq_len),
        )
        for block, layers in model.block_counts
    )
    return ModelSummary(
        name=model.name,
        params=model.params,
        active_params=model.active_params,
        embedding_params=tables + (0 if model.tied else model.output_tensors[-1].params),
        seq_len=seq_len,
        flops_per_token=model.flops_per_token(seq_len),
        unmasked_flops_per_token=model.flops_per_token(seq_len, causal=False),
        mtp_params=model.mtp_params,
        mtp_flops_per_token=model.mtp_flops_per_token(seq_len),
        layer_kinds=tuple(kinds),
        approximations=model.approximations,
        source=model_source(model),
        model=model,
    )
