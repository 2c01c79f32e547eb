"""The common parts of a transformer block.

A part's `frame` is the weights between it and the residual stream: usually just the norm of its input.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from meshplan.spec.shapes import MLA, MoE, Relative, Traits
from meshplan.spec.tensors import AttentionCore, Part, Routing, Tensor, linear, norm


def keys_seen(seq_len: float, window: float | None, *, causal: bool) -> float:
    """The mean number of keys that a query attends to."""
    reach = min(window or seq_len, seq_len)
    return reach - reach * reach / (2 * seq_len) if causal else reach


def keys_seen_in_chunks(seq_len: int, chunk: int, *, causal: bool) -> float:
    """As `keys_seen`, where no query looks beyond its own chunk."""
    whole, rest = divmod(seq_len, chunk)
    return (whole * chunk * chunk + rest * rest) / seq_len / (2 if causal else 1)


@dataclass(frozen=True)
class Attention(Part):
    """Multi-head or grouped-query attention."""

    frame: tuple[Tensor, ...]
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    traits: Traits = frozenset()
    kv_projections: int = 2  # 1 where keys serve as values, 0 where an earlier layer's are reused
    short_conv: int | None = None
    relative: Relative | None = None
    value_dim: int | None = None  # where it is not `head_dim`

    @property
    def label(self) -> str:
        words = [f"attention {self.heads}/{self.kv_heads} × {self.head_dim}"]
        if self.window:
            words.append(f"{'chunks of' if 'chunked_window' in self.traits else 'window'} {self.window:,}")
        if not self.kv_projections:
            words.append("shared KV")
        return ", ".join(words)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        query, output = self.heads * self.head_dim, self.heads * self.core.v_dim
        fused = query + output * ("attention_gate" in self.traits) + self._keys_and_values
        return (
            *self.frame,
            *linear("qkv", fused, self.hidden, "column", bias="qkv_bias" in self.traits),
            *self._norms(query),
            *self._gates_and_sinks(output),
            *self._positions(),
            *linear("out", self.hidden, output, "row", bias="out_bias" in self.traits),
        )

    @property
    def _keys_and_values(self) -> int:
        return self.kv_heads * sum((self.head_dim, self.core.v_dim)[: self.kv_projections])

    def _norms(self, query: int) -> Iterator[Tensor]:
        if not self.traits.isdisjoint(("head_qk_norm", "full_qk_norm")):
            whole, bias = "full_qk_norm" in self.traits, "qk_norm_bias" in self.traits
            yield from norm("q_norm", query if whole else self.head_dim, bias=bias)
            if self.kv_projections:
                yield from norm("k_norm", self.head_dim * (self.kv_heads if whole else 1), bias=bias)
        if "query_scales" in self.traits:
            relative = self.relative.dim if self.relative else 0
            yield Tensor("q_scale", (self.heads, self.head_dim + relative), "other", "column")

    def _gates_and_sinks(self, output: int) -> Iterator[Tensor]:
        has = self.traits
        if not has.isdisjoint(("gate_projection", "head_gate")):
            yield from linear("gate", self.heads if "head_gate" in has else output, self.hidden, "column")
        if "sinks" in has or (self.window and "window_sinks" in has):
            yield Tensor("sinks", (self.heads,), "other", "column")
        if "token_sinks" in has:
            yield from linear("token_sinks", self.heads, self.hidden, "column")

    def _positions(self) -> Iterator[Tensor]:
        if self.short_conv and self.kv_projections:
            yield Tensor("kv_conv", (self._keys_and_values, self.short_conv), "other", "column")
            if "dynamic_conv" in self.traits and not self.window:
                taps = self.kv_projections * self.kv_heads * self.short_conv
                yield from linear("kv_conv.taps", taps, self.hidden, "column")
        if self.relative:
            yield from linear("relative", self.heads * self.relative.dim, self.hidden, "column")
            yield Tensor("relative_logits", (self.window or self.relative.reach, self.relative.dim), "other")

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        if self.window and "chunked_window" in self.traits:
            keys = keys_seen_in_chunks(seq_len, self.window, causal=causal)
        else:
            keys = keys_seen(seq_len, self.window, causal=causal)
        distances = self.relative.dim * (self.window or self.relative.reach) if self.relative else 0
        return self.core.flops_per_key * keys + 2 * self.heads * distances

    @property
    def extra_saved(self) -> float:
        gated = not self.traits.isdisjoint(("attention_gate", "gate_projection", "head_gate"))
        ungated_output = self.heads * self.core.v_dim if gated else 0
        return ungated_output + (self._keys_and_values if self.short_conv else 0)

    @property
    def core(self) -> AttentionCore:
        return AttentionCore(self.heads, self.kv_heads, self.head_dim, self.value_dim or self.head_dim)

    @property
    def approximation(self) -> str | None:
        if self.relative:
            return "Relative position logits are taken to be made inside the attention kernel, not saved."
        return None


@dataclass(frozen=True)
class LatentAttention(Part):
    """Multi-head latent attention, in the expanded form that training uses."""

    frame: tuple[Tensor, ...]
    hidden: int
    heads: int
    mla: MLA
    window: int | None = None
    traits: Traits = frozenset()

    @property
    def label(self) -> str:
        return f"latent attention, {self.heads} heads" + (f", window {self.window:,}" if self.window else "")

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        mla, hidden, bias = self.mla, self.hidden, "qkv_bias" in self.traits
        values = self.heads * mla.v_dim
        low_rank = (*linear("q_down", mla.q_rank, hidden, bias=bias), *norm("q_norm", mla.q_rank))
        return (
            *self.frame,
            *(low_rank if mla.q_rank else ()),
            *linear("q", self.heads * (mla.nope_dim + mla.rope_dim), mla.q_rank or hidden, "column"),
            *linear("kv_down", mla.kv_rank + mla.rope_dim, hidden, bias=bias),
            *norm("kv_norm", mla.kv_rank),
            *linear("kv", self.heads * mla.nope_dim + values, mla.kv_rank, "column"),
            *(linear("gate", values, hidden, "column") if "attention_gate" in self.traits else ()),
            *((Tensor("sinks", (self.heads,), "other", "column"),) if "sinks" in self.traits else ()),
            *linear("out", hidden, values, "row", bias="out_bias" in self.traits),
        )

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        return self.core.flops_per_key * keys_seen(seq_len, self.window, causal=causal)

    @property
    def extra_saved(self) -> float:
        ungated_output = self.mla.v_dim if "attention_gate" in self.traits else 0
        return self.heads * (self.mla.rope_dim + ungated_output)  # the rotary key is copied to every head

    @property
    def core(self) -> AttentionCore:
        return AttentionCore(self.heads, self.heads, self.mla.nope_dim + self.mla.rope_dim, self.mla.v_dim)


def _mlp(
    prefix: str, hidden: int, width: int, gated: bool, bias: bool, experts: int = 0, uses: int = 1
) -> tuple[Tensor, ...]:
    return (
        *linear(f"{prefix}up", width * (1 + gated), hidden, "column", bias=bias, experts=experts, uses=uses),
        *linear(f"{prefix}down", hidden, width, "row", bias=bias, experts=experts, uses=uses),
    )


@dataclass(frozen=True)
class FeedForward(Part):
    frame: tuple[Tensor, ...]
    hidden: int
    ffn: int
    gated: bool
    traits: Traits = frozenset()

    @property
    def label(self) -> str:
        return f"dense {self.ffn:,}"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        slopes = (Tensor("activation", (2,), "other"),) if "learned_activation" in self.traits else ()
        return (*self.frame, *_mlp("", self.hidden, self.ffn, self.gated, "ffn_bias" in self.traits), *slopes)


@dataclass(frozen=True)
class Experts(Part):
    """Routed experts, with the shared ones as a single wide feed-forward network."""

    frame: tuple[Tensor, ...]
    hidden: int
    moe: MoE
    gated: bool
    traits: Traits = frozenset()

    @property
    def label(self) -> str:
        moe = self.moe
        latent = f", latent {moe.latent:,}" if moe.latent else ""
        shared = f" + shared {moe.shared_ffn:,}" if moe.shared_ffn else ""
        return f"{moe.top_k} of {moe.experts:,} experts × {moe.expert_ffn:,}{shared}{latent}"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        moe, has, hidden = self.moe, self.traits, self.hidden
        width = moe.latent or hidden
        scores = moe.experts + (moe.scored_shared or 0) + (moe.zero_experts or 0)
        return (
            *self.frame,
            *linear("router", scores, hidden, bias="router_bias" in has),
            *_mlp(
                "experts.", width, moe.expert_ffn, self.gated, "expert_bias" in has, moe.experts, moe.top_k
            ),
            *(
                _mlp("shared.", hidden, moe.shared_ffn, self.gated, "ffn_bias" in has)
                if moe.shared_ffn
                else ()
            ),
            *self._extras(),
        )

    def _extras(self) -> Iterator[Tensor]:
        hidden, latent, has = self.hidden, self.moe.latent, self.traits
        if latent:
            yield from linear("latent.in", latent, hidden, bias="ffn_bias" in has)
            yield from norm("latent.norm", latent) if "latent_norm" in has else ()
            yield from linear("latent.out", hidden, latent, bias="ffn_bias" in has)
        if "shared_expert_gate" in has:
            yield from linear("shared.gate", 1, hidden)
        if "router_scales" in has:
            yield Tensor("router.scales", (hidden + self.moe.experts,), "other")
        if "branch_norms" in has:
            for name in ("experts.norm", "experts.post_norm", "shared.post_norm"):
                yield from norm(name, hidden)

    @property
    def routing(self) -> Routing:
        return Routing(self.moe.experts, self.moe.top_k, self.moe.latent or self.hidden)

    @property
    def approximation(self) -> str | None:
        if self.moe.zero_experts:
            return "Every token is taken to meet top_k real experts, though the router may pick empty ones."
        return None
