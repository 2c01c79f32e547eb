"""Attention in which each query meets only some keys: those that an indexer picks, or pooled ones."""

from collections.abc import Iterator
from dataclasses import dataclass

from meshplan.spec.blocks import Attention, LatentAttention, keys_seen
from meshplan.spec.shapes import Compressed, Sparse
from meshplan.spec.tensors import AttentionCore, Part, Tensor, linear, norm

_APPROXIMATION = (
    "Sparse attention counts the chosen keys and the indexer's scores as dense work. "
    "Choosing and gathering keys, and saving the choice, are left out."
)


def _index_flops(index: Sparse, keys: float, *, causal: bool) -> float:
    return 2 * index.heads * index.head_dim * keys_seen(keys, None, causal=causal)


@dataclass(frozen=True)
class SparseAttention(Part):
    """Attention over the `top_k` keys that a small indexer scores highest."""

    attention: Attention | LatentAttention
    index: Sparse
    indexes: bool  # False where an earlier layer's choice is reused

    @property
    def label(self) -> str:
        return f"{self.attention.label}, top {self.index.top_k:,}{'' if self.indexes else ' reused'}"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.attention.tensors, *(self._indexer() if self.indexes else ()))

    def _indexer(self) -> Iterator[Tensor]:
        hidden, heads, width = self.attention.hidden, self.index.heads, self.index.head_dim
        if isinstance(self.attention, LatentAttention):
            yield from linear("index.q", heads * width, self.attention.mla.q_rank or hidden)
            yield from linear("index.k_and_weights", width + heads, hidden)
            yield from norm("index.k_norm", width, bias=True)
        else:
            yield from linear("index.qk", (heads + 1) * width, hidden)
            yield from norm("index.q_norm", width) + norm("index.k_norm", width)

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        chosen = self.core.flops_per_key * keys_seen(seq_len, self.index.top_k, causal=causal)
        return chosen + self.indexes * _index_flops(self.index, seq_len / self.index.pool, causal=causal)

    @property
    def extra_saved(self) -> float:
        return self.attention.extra_saved

    @property
    def core(self) -> AttentionCore:
        return self.attention.core

    @property
    def approximation(self) -> str:
        return _APPROXIMATION


@dataclass(frozen=True)
class CompressedAttention(Part):
    """DeepSeek-V4's attention: one head that is both key and value, over a window and pooled older keys."""

    frame: tuple[Tensor, ...]
    hidden: int
    heads: int
    head_dim: int
    window: int
    shape: Compressed
    rate: int | None  # tokens pooled into one key; None for the window alone
    index: Sparse | None  # None where every pooled key is met

    @property
    def label(self) -> str:
        pooled = f", keys pooled {self.rate}:1" if self.rate else ""
        chosen = f", top {self.index.top_k:,}" if self.index else ""
        return f"attention {self.heads}/1 × {self.head_dim}, window {self.window:,}{pooled}{chosen}"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        shape, query = self.shape, self.heads * self.head_dim
        ranks = shape.out_groups * shape.out_rank
        return (
            *self.frame,
            *linear("q_down", shape.q_rank, self.hidden),
            *norm("q_norm", shape.q_rank),
            *linear("q", query, shape.q_rank, "column"),
            *linear("kv", self.head_dim, self.hidden),
            *norm("kv_norm", self.head_dim),
            Tensor("sinks", (self.heads,), "other", "column"),
            *self._pooling("pool", self.head_dim),
            *self._indexer(),
            *linear("out_groups", ranks, query // shape.out_groups, "column"),
            *linear("out", self.hidden, ranks, "row"),
        )

    def _pooling(self, name: str, width: int) -> Iterator[Tensor]:
        if self.rate:
            span = width * (2 if self.index else 1)  # indexed layers pool overlapping groups
            yield from linear(f"{name}.kv_and_gate", 2 * span, self.hidden)
            yield Tensor(f"{name}.position_bias", (self.rate, span), "other")
            yield from norm(f"{name}.norm", width)

    def _indexer(self) -> Iterator[Tensor]:
        if self.index:
            yield from self._pooling("index", self.index.head_dim)
            yield from linear("index.q", self.index.heads * self.index.head_dim, self.shape.q_rank)
            yield from linear("index.weights", self.index.heads, self.hidden)

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        keys, scoring = keys_seen(seq_len, self.window, causal=causal), 0.0
        if self.rate:
            pooled = seq_len / self.rate
            keys += keys_seen(pooled, self.index.top_k if self.index else None, causal=causal)
            scoring = _index_flops(self.index, pooled, causal=causal) if self.index else 0.0
        return self.core.flops_per_key * keys + scoring

    @property
    def extra_saved(self) -> float:
        return self.heads * self.head_dim  # the core's output, of which `out_groups` shows one group

    @property
    def core(self) -> AttentionCore:
        return AttentionCore(self.heads, 1, self.head_dim, self.head_dim)

    @property
    def approximation(self) -> str | None:
        return _APPROXIMATION if self.index else None
