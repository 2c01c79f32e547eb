"""The weights on the residual stream: around each part, before the first block and after the last."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from meshplan.spec.tensors import Tensor, linear, norm

if TYPE_CHECKING:
    from meshplan.spec.model import Model


def stream_norm(model: Model, name: str) -> tuple[Tensor, ...]:
    if "weightless_norms" in model.traits:
        return ()
    return norm(name, model.hidden, bias="norm_bias" in model.traits)


def mixer_frame(model: Model, letter: str, *, first: bool) -> Iterator[Tensor]:
    yield from _input_norm(model)
    yield from _frame(model)
    if "residual_queries" in model.traits:
        apart = letter == "A"  # queries, keys and values each read the stream for themselves
        if apart:
            yield from stream_norm(model, "key_input_norm") + stream_norm(model, "value_input_norm")
        if not first:  # which has only the embedding to read
            yield Tensor("residual_query", (3 if apart else 1, model.hidden), "other")


def feed_forward_frame(model: Model) -> Iterator[Tensor]:
    if "shared_norm" not in model.traits:
        yield from _input_norm(model)
    yield from _frame(model)
    yield from _residual_query(model)
    if "ffn_scale" in model.traits:
        yield Tensor("scale", (1,), "other")
    if table := model.layer_embedding:
        yield from linear("layer_embedding.gate", table.dim, model.hidden)
        yield from linear("layer_embedding.out", model.hidden, table.dim)
        yield from stream_norm(model, "layer_embedding.norm")


def input_tensors(model: Model) -> Iterator[Tensor]:
    yield Tensor("embedding", (model.vocab, model.embedding_dim or model.hidden), "table", "column")
    if model.embedding_dim:
        yield from linear("embedding_in", model.hidden, model.embedding_dim)
    if model.positions:
        yield Tensor("positions", (model.positions, model.hidden), "table")
    if "embedding_norm" in model.traits:
        yield from stream_norm(model, "embedding_norm")
    if table := model.layer_embedding:
        yield Tensor("layer_embedding", (table.vocab, model.layers * table.dim), "table", "column")
        yield from linear("layer_embedding.in", model.layers * table.dim, model.hidden)
        yield from norm("layer_embedding.norm", table.dim)
    if ngrams := model.ngram_embedding:
        streams = ngrams.layers * (model.residual_streams or 1) * model.hidden
        keys_and_values = streams + ngrams.layers * model.hidden
        yield Tensor("ngram_embedding", (ngrams.rows, ngrams.row_dim), "table", "column")
        yield from linear("ngram_embedding.kv", keys_and_values, ngrams.lookups * ngrams.row_dim)
        yield from norm("ngram_embedding.norms", 3 * streams)
        yield Tensor("ngram_embedding.conv", (streams, ngrams.conv), "other")


def output_tensors(model: Model) -> Iterator[Tensor]:
    streams = model.residual_streams
    if streams and not model.stream_rank:
        yield from _stream_weights(model, streams, scales=1)
    yield from _residual_attention(model)
    yield from _residual_query(model)
    if "no_final_norm" not in model.traits:
        yield from _input_norm(model)
    if model.embedding_dim:
        yield from linear("embedding_out", model.embedding_dim, model.hidden)
    vocab = model.head_vocab or model.vocab
    if "head_bias" in model.traits:
        yield Tensor("head.bias", (vocab,), "other", "column")
    yield from linear("head", vocab, model.embedding_dim or model.hidden, "column")


def _input_norm(model: Model) -> Iterator[Tensor]:
    """The norm of a part's input, or the low-rank gate over all streams that takes its place."""
    if model.stream_rank and model.residual_streams:
        width = model.residual_streams * model.hidden
        yield from norm("norm", width)
        yield from linear("streams.down", model.stream_rank, width)
        yield from linear("streams.up", width, model.stream_rank)
    else:
        yield from stream_norm(model, "norm")


def _frame(model: Model) -> Iterator[Tensor]:
    """What surrounds every part, besides the norm of its input."""
    if "post_norms" in model.traits:
        yield from stream_norm(model, "post_norm")
    if model.short_conv:
        yield Tensor("conv_out", (model.hidden, model.short_conv), "other")
    if streams := model.residual_streams:
        if model.stream_rank:
            yield from linear("streams", streams, streams * model.hidden)
        elif "unmixed_streams" in model.traits:
            yield from _stream_weights(model, 2 * streams, scales=2)
        else:
            yield from _stream_weights(model, streams * (streams + 2), scales=3)
    yield from _residual_attention(model)


def _stream_weights(model: Model, weights: int, scales: int) -> Iterator[Tensor]:
    yield from linear("streams", weights, (model.residual_streams or 1) * model.hidden, bias=True)
    yield Tensor("streams.scale", (scales,), "other")


def _residual_attention(model: Model) -> Iterator[Tensor]:
    if "attention_residuals" in model.traits:
        yield from stream_norm(model, "residual_norm")
        yield Tensor("residual_query", (model.hidden,), "other")


def _residual_query(model: Model) -> Iterator[Tensor]:
    if "residual_queries" in model.traits:
        yield Tensor("residual_query", (model.hidden,), "other")
