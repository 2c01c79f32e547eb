"""From a model's shape to its blocks and tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from meshplan.spec.blocks import Attention, Experts, FeedForward, LatentAttention
from meshplan.spec.frames import feed_forward_frame, input_tensors, mixer_frame, output_tensors, stream_norm
from meshplan.spec.recurrent import DeltaNet, GatedConvolution, ParallelMixers, SelectiveScan, StateSpace
from meshplan.spec.sparse import CompressedAttention, SparseAttention
from meshplan.spec.tensors import Block, Part, Tensor, linear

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
    # The first layer is a kind of its own only with residual queries, of which it has none.
    first = ["residual_queries" in model.traits] + [False] * (model.layers - 1)
    kinds = list(zip(model.mixer_pattern, model.feed_forward_pattern, reuses_kv, first, strict=True))
    counts = Counter(kinds)
    built = {kind: _block(model, *kind) for kind in counts}
    block_counts = tuple((built[kind], layers) for kind, layers in counts.items())
    inputs, outputs = tuple(input_tensors(model)), tuple(output_tensors(model))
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


def _block(
    model: Model, mixer: str, feed_forward: str, reuses_kv: bool = False, first: bool = False
) -> Block:
    return Block(
        None if mixer == "-" else _mixer(model, mixer, reuses_kv, first),
        None if feed_forward == "-" else _feed_forward(model, feed_forward, reuses_kv),
    )


def _mixer(model: Model, letter: str, reuses_kv: bool, first: bool) -> Part:
    frame, traits = tuple(mixer_frame(model, letter, first=first)), frozenset(model.traits)
    if letter == "L" and model.linear_attention:
        return DeltaNet(frame, model.hidden, model.linear_attention)
    if letter == "M" and model.mamba:
        return StateSpace(frame, model.hidden, model.mamba, traits)
    if letter == "B" and model.mamba1:
        return SelectiveScan(frame, model.hidden, model.mamba1, traits)
    if letter == "G" and model.gated_conv:
        return GatedConvolution(frame, model.hidden, model.gated_conv, "gated_conv_bias" in traits)
    if model.compressed and model.window:
        rate = {"C": model.compressed.sparse_rate, "H": model.compressed.heavy_rate}.get(letter)
        index = model.sparse if letter == "C" else None
        return CompressedAttention(
            frame, model.hidden, model.heads, model.head_dim, model.window, model.compressed, rate, index
        )
    attention = _attention(model, frame, model.window if letter == "W" else None, reuses_kv)
    if letter in "SR" and model.sparse:
        return SparseAttention(attention, model.sparse, indexes=letter == "S")
    if letter == "P" and model.mamba:
        return ParallelMixers(attention, StateSpace((), model.hidden, model.mamba, traits))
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
    extras = model.short_conv, model.relative, model.value_dim
    return Attention(frame, model.hidden, *heads, window, traits, kv_projections, *extras)


def _feed_forward(model: Model, letter: str, reuses_kv: bool) -> Part:
    frame, traits, moe = tuple(feed_forward_frame(model)), frozenset(model.traits), model.moe
    widen = 2 if reuses_kv and "double_shared_kv_ffn" in traits else 1
    if letter == "E" and moe:
        moe = moe.model_copy(update={"shared_ffn": moe.shared_ffn * widen})
        return Experts(frame, model.hidden, moe, model.gated, traits)
    return FeedForward(frame, model.hidden, model.ffn * widen, model.gated, traits)


def _mtp_block(model: Model) -> Block:
    # Hybrids predict with their softmax attention, whatever their last layer is.
    mixer = "W" if model.compressed else next((each for each in "SAW" if each in model.mixer_pattern), "A")
    return _block(model, mixer, "E" if model.moe and "dense_mtp" not in model.traits else "D")


def _mtp_tensors(model: Model) -> Iterator[Tensor]:
    for layer in range(model.mtp_layers):
        for name in ("embedding_norm", "hidden_norm", "norm"):
            yield from stream_norm(model, f"mtp{layer}.{name}")
        yield from linear(f"mtp{layer}.join", model.hidden, 2 * model.hidden, "column")


def _approximations(model: Model) -> Iterator[str]:
    for tower in model.towers:
        yield f"Only the text decoder is priced. The {tower} tower is left out, in memory and in time."
    if model.residual_streams:
        yield (
            f"The {model.residual_streams} residual streams count their mixing weights, but not the "
            "element-wise mixing or the wider messages between pipeline stages."
        )
    if not {"attention_residuals", "residual_queries"}.isdisjoint(model.traits):
        yield "Attention residuals count their weights, but not the earlier outputs that they keep and mix."
    if model.short_conv:
        yield "Short convolutions count their weights, but not their element-wise work."
    if model.layer_embedding or model.shared_kv_layers:
        yield "Per-layer embeddings and shared keys are not counted as messages between pipeline stages."
    if model.ngram_embedding:
        yield "N-gram tables and their projections count with the embedding, not in the layers they feed."
    if model.mtp_layers and (model.mixers or model.feed_forwards):
        yield "Each multi-token-prediction layer is taken to be one attention block, as in DeepSeek-V3."
