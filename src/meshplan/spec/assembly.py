"""From a model's shape to its blocks and tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from meshplan.spec.blocks import Attention, Experts, FeedForward, LatentAttention
from meshplan.spec.recurrent import DeltaNet, StateSpace
from meshplan.spec.sparse import CompressedAttention, SparseAttention
from meshplan.spec.tensors import Block, Part, Tensor, linear, norm

if TYPE_CHECKING:
    from meshplan.spec.model import Model


@dataclass(frozen=True)
class Structure:
    """All that follows from a shape. `Model` has a property for each field that others need."""

    blocks: tuple[Block, ...]
    block_counts: tuple[tuple[Block, int], ...]
    input_tensors: tuple[Tensor, ...]
    output_tensors: tuple[Tensor, ...]
    mtp_blocks: tuple[Block, ...]
    mtp_tensors: tuple[Tensor, ...]
    params: int
    active_params: int
    matmul_flops: int  # forward, per token
    approximations: tuple[str, ...]


@lru_cache(maxsize=1024)
def structure_of(model: Model) -> Structure:
    reuses_kv = [False] * (model.layers - model.shared_kv_layers) + [True] * model.shared_kv_layers
    kinds = list(zip(model.mixer_pattern, model.feed_forward_pattern, reuses_kv, strict=True))
    counts = Counter(kinds)
    built = {kind: _block(model, *kind) for kind in counts}
    block_counts = tuple((built[kind], layers) for kind, layers in counts.items())
    inputs, outputs = tuple(_inputs(model)), tuple(_outputs(model))
    copies = [(tensor, layers) for block, layers in block_counts for tensor in block.tensors]
    copies += [(tensor, 1) for tensor in inputs + outputs]
    tied = model.tied * outputs[-1].params
    notes = [part.approximation for block in built.values() for part in block.parts]
    return Structure(
        blocks=tuple(map(built.__getitem__, kinds)),
        block_counts=block_counts,
        input_tensors=inputs,
        output_tensors=outputs,
        mtp_blocks=(_mtp_block(model),) * model.mtp_layers if model.mtp_layers else (),
        mtp_tensors=tuple(_mtp_tensors(model)),
        params=sum(tensor.params * layers for tensor, layers in copies) - tied,
        active_params=sum(tensor.active_params * layers for tensor, layers in copies) - tied,
        matmul_flops=sum(tensor.flops * layers for tensor, layers in copies),
        approximations=tuple(dict.fromkeys(filter(None, [*notes, *_approximations(model)]))),
    )


def _block(model: Model, mixer: str, feed_forward: str, reuses_kv: bool = False) -> Block:
    return Block(
        None if mixer == "-" else _mixer(model, mixer, reuses_kv),
        None if feed_forward == "-" else _feed_forward(model, feed_forward, reuses_kv),
    )


def _mixer(model: Model, letter: str, reuses_kv: bool) -> Part:
    frame, traits = (*_norm(model, "norm"), *_frame(model)), frozenset(model.traits)
    if letter == "L" and model.linear_attention:
        return DeltaNet(frame, model.hidden, model.linear_attention)
    if letter == "M" and model.mamba:
        return StateSpace(frame, model.hidden, model.mamba, traits)
    if model.compressed and model.window:
        rate = {"C": model.compressed.sparse_rate, "H": model.compressed.heavy_rate}.get(letter)
        index = model.sparse if letter == "C" else None
        return CompressedAttention(
            frame, model.hidden, model.heads, model.head_dim, model.window, model.compressed, rate, index
        )
    attention = _attention(model, frame, model.window if letter == "W" else None, reuses_kv)
    if letter in "SR" and model.sparse:
        return SparseAttention(attention, model.sparse, indexes=letter == "S")
    return attention


def _attention(
    model: Model, frame: tuple[Tensor, ...], window: int | None, reuses_kv: bool
) -> Attention | LatentAttention:
    traits = frozenset(model.traits)
    if model.mla:
        return LatentAttention(frame, model.hidden, model.heads, model.mla, window, traits)
    shape = model.window_attention if window and model.window_attention else model
    kv_projections = 0 if reuses_kv else 1 if "keys_as_values" in traits and not window else 2
    heads = shape.heads, shape.kv_heads, shape.head_dim
    return Attention(
        frame, model.hidden, *heads, window, traits, kv_projections, model.short_conv, model.relative
    )


def _feed_forward(model: Model, letter: str, reuses_kv: bool) -> Part:
    frame, traits, moe = tuple(_feed_forward_frame(model)), frozenset(model.traits), model.moe
    widen = 2 if reuses_kv and "double_shared_kv_ffn" in traits else 1
    if letter == "E" and moe:
        moe = moe.model_copy(update={"shared_ffn": moe.shared_ffn * widen})
        return Experts(frame, model.hidden, moe, model.gated, traits)
    return FeedForward(frame, model.hidden, model.ffn * widen, model.gated, traits)


def _norm(model: Model, name: str) -> tuple[Tensor, ...]:
    if "weightless_norms" in model.traits:
        return ()
    return norm(name, model.hidden, bias="norm_bias" in model.traits)


def _frame(model: Model) -> Iterator[Tensor]:
    """What surrounds every part, besides the norm of its input."""
    if "post_norms" in model.traits:
        yield from _norm(model, "post_norm")
    if model.short_conv:
        yield Tensor("conv_out", (model.hidden, model.short_conv), "other")
    if streams := model.residual_streams:
        yield from linear("streams", streams * (streams + 2), streams * model.hidden, bias=True)
        yield Tensor("streams.scale", (3,), "other")
    yield from _residual_attention(model)


def _residual_attention(model: Model) -> Iterator[Tensor]:
    if "attention_residuals" in model.traits:
        yield from _norm(model, "residual_norm")
        yield Tensor("residual_query", (model.hidden,), "other")


def _feed_forward_frame(model: Model) -> Iterator[Tensor]:
    if "shared_norm" not in model.traits:
        yield from _norm(model, "norm")
    yield from _frame(model)
    if "ffn_scale" in model.traits:
        yield Tensor("scale", (1,), "other")
    if table := model.layer_embedding:
        yield from linear("layer_embedding.gate", table.dim, model.hidden)
        yield from linear("layer_embedding.out", model.hidden, table.dim)
        yield from _norm(model, "layer_embedding.norm")


def _inputs(model: Model) -> Iterator[Tensor]:
    yield Tensor("embedding", (model.vocab, model.embedding_dim or model.hidden), "table", "column")
    if model.embedding_dim:
        yield from linear("embedding_in", model.hidden, model.embedding_dim)
    if model.positions:
        yield Tensor("positions", (model.positions, model.hidden), "table")
    if "embedding_norm" in model.traits:
        yield from _norm(model, "embedding_norm")
    if table := model.layer_embedding:
        yield Tensor("layer_embedding", (table.vocab, model.layers * table.dim), "table", "column")
        yield from linear("layer_embedding.in", model.layers * table.dim, model.hidden)
        yield from norm("layer_embedding.norm", table.dim)


def _outputs(model: Model) -> Iterator[Tensor]:
    if streams := model.residual_streams:
        yield from linear("streams", streams, streams * model.hidden, bias=True)
        yield Tensor("streams.scale", (1,), "other")
    yield from _residual_attention(model)
    if "no_final_norm" not in model.traits:
        yield from _norm(model, "norm")
    if model.embedding_dim:
        yield from linear("embedding_out", model.embedding_dim, model.hidden)
    yield from linear("head", model.vocab, model.embedding_dim or model.hidden, "column")


def _mtp_block(model: Model) -> Block:
    # Hybrids predict with their softmax attention, whatever their last layer is.
    mixer = "W" if model.compressed else next((each for each in "SAW" if each in model.mixer_pattern), "A")
    return _block(model, mixer, "E" if model.moe and "dense_mtp" not in model.traits else "D")


def _mtp_tensors(model: Model) -> Iterator[Tensor]:
    for layer in range(model.mtp_layers):
        for name in ("embedding_norm", "hidden_norm", "norm"):
            yield from _norm(model, f"mtp{layer}.{name}")
        yield from linear(f"mtp{layer}.join", model.hidden, 2 * model.hidden, "column")


def _approximations(model: Model) -> Iterator[str]:
    if model.residual_streams:
        yield (
            f"The {model.residual_streams} residual streams count their mixing weights, but not the "
            "element-wise mixing or the wider messages between pipeline stages."
        )
    if "attention_residuals" in model.traits:
        yield "Attention residuals count their weights, but not the earlier outputs that they keep and mix."
    if model.short_conv:
        yield "Short convolutions count their weights, but not their element-wise work."
    if model.layer_embedding or model.shared_kv_layers:
        yield "Per-layer embeddings and shared keys are not counted as messages between pipeline stages."
    if model.mtp_layers and (model.mixers or model.feed_forwards):
        yield "Each multi-token-prediction layer is taken to be one attention block, as in DeepSeek-V3."
