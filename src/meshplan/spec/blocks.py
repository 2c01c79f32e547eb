"""The common parts of a transformer block."""

from dataclasses import dataclass

from meshplan.spec.tensors import AttentionCore, Part, Routing, Tensor


def keys_seen(seq_len: int, window: int | None, *, causal: bool) -> float:
    """The mean number of keys that a query meets."""
    reach = min(window or seq_len, seq_len)
    return reach - reach * reach / (2 * seq_len) if causal else reach


@dataclass(frozen=True)
class Attention(Part):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        query, key = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return (
            Tensor("norm", (self.hidden,), "norm"),
            Tensor("qkv", (query + 2 * key, self.hidden), split="column"),
            Tensor("out", (self.hidden, query), split="row"),
        )

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        return 4 * self.heads * self.head_dim * keys_seen(seq_len, self.window, causal=causal)

    @property
    def core(self) -> AttentionCore:
        return AttentionCore(self.heads, self.kv_heads, self.head_dim, self.head_dim)


@dataclass(frozen=True)
class LatentAttention(Part):
    hidden: int
    heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        query = self.heads * (self.nope_dim + self.rope_dim)
        low_rank = (Tensor("q_down", (self.q_rank, self.hidden)), Tensor("q_norm", (self.q_rank,), "norm"))
        return (
            Tensor("norm", (self.hidden,), "norm"),
            *(low_rank if self.q_rank else ()),
            Tensor("q", (query, self.q_rank or self.hidden), split="column"),
            Tensor("kv_down", (self.kv_rank + self.rope_dim, self.hidden)),
            Tensor("kv_norm", (self.kv_rank,), "norm"),
            Tensor("kv", (self.heads * (self.nope_dim + self.v_dim), self.kv_rank), split="column"),
            Tensor("out", (self.hidden, self.heads * self.v_dim), split="row"),
        )

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        width = self.nope_dim + self.rope_dim + self.v_dim
        return 2 * self.heads * width * keys_seen(seq_len, None, causal=causal)

    @property
    def extra_saved(self) -> float:
        return self.heads * self.rope_dim  # the rotary key, copied to every head

    @property
    def core(self) -> AttentionCore:
        return AttentionCore(self.heads, self.heads, self.nope_dim + self.rope_dim, self.v_dim)


def _mlp(
    name: str, hidden: int, width: int, gated: bool, experts: int = 0, uses: int = 1
) -> tuple[Tensor, ...]:
    return (
        Tensor(f"{name}up", (width * (1 + gated), hidden), split="column", experts=experts, uses=uses),
        Tensor(f"{name}down", (hidden, width), split="row", experts=experts, uses=uses),
    )


@dataclass(frozen=True)
class FeedForward(Part):
    hidden: int
    ffn: int
    gated: bool

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (Tensor("norm", (self.hidden,), "norm"), *_mlp("", self.hidden, self.ffn, self.gated))


@dataclass(frozen=True)
class Experts(Part):
    hidden: int
    experts: int
    top_k: int
    expert_ffn: int
    shared_ffn: int
    gated: bool

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (
            Tensor("norm", (self.hidden,), "norm"),
            Tensor("router", (self.experts, self.hidden)),
            *_mlp("experts.", self.hidden, self.expert_ffn, self.gated, self.experts, self.top_k),
            *(_mlp("shared.", self.hidden, self.shared_ffn, self.gated) if self.shared_ffn else ()),
        )

    @property
    def routing(self) -> Routing:
        return Routing(self.experts, self.top_k, self.hidden)
