"""A model: its shape, and the blocks that follow from it."""

from meshplan.spec.base import Count, CountOrZero, Value
from meshplan.spec.blocks import Attention, Experts, FeedForward, LatentAttention
from meshplan.spec.tensors import Block, Part, Tensor


class MoE(Value):
    experts: Count
    top_k: Count
    expert_ffn: Count
    shared_ffn: CountOrZero = 0
    dense_layers: CountOrZero = 0


class MLA(Value):
    q_rank: CountOrZero = 0
    kv_rank: Count
    nope_dim: Count
    rope_dim: CountOrZero
    v_dim: Count


class Model(Value):
    name: str = "model"
    layers: Count
    hidden: Count
    ffn: Count
    heads: Count
    kv_heads: Count
    head_dim: Count
    vocab: Count
    gated: bool = True
    tied: bool = False
    window: Count | None = None
    window_layers: CountOrZero = 0
    mtp_layers: CountOrZero = 0
    moe: MoE | None = None
    mla: MLA | None = None

    @property
    def blocks(self) -> tuple[Block, ...]:
        """One per layer, in order, without multi-token prediction."""
        return tuple(Block(self._mixer(index), self._feed_forward(index)) for index in range(self.layers))

    @property
    def input_tensors(self) -> tuple[Tensor, ...]:
        """What comes before the first block."""
        return (Tensor("embedding", (self.vocab, self.hidden), "table", "column"),)

    @property
    def output_tensors(self) -> tuple[Tensor, ...]:
        """What comes after the last block. `head` is listed even when it is tied to the embedding."""
        return (
            Tensor("norm", (self.hidden,), "norm"),
            Tensor("head", (self.vocab, self.hidden), split="column"),
        )

    @property
    def params(self) -> int:
        return sum(tensor.params for tensor in self._tensors()) - self.tied * self.vocab * self.hidden

    @property
    def active_params(self) -> int:
        return sum(tensor.active_params for tensor in self._tensors()) - self.tied * self.vocab * self.hidden

    def flops_per_token(self, seq_len: int, *, causal: bool = True) -> float:
        """Training FLOPs per token, without multi-token prediction."""
        mixing = sum(
            part.mixing_flops(seq_len, causal=causal) for block in self.blocks for part in block.parts
        )
        return 3 * (sum(tensor.flops for tensor in self._tensors()) + mixing)

    def _tensors(self) -> list[Tensor]:
        inner = [tensor for block in self.blocks for part in block.parts for tensor in part.tensors]
        return [*self.input_tensors, *inner, *self.output_tensors]

    def _mixer(self, index: int) -> Part:
        if self.mla:
            return LatentAttention(self.hidden, self.heads, **dict(self.mla))
        window = self.window if index < self.window_layers else None
        return Attention(self.hidden, self.heads, self.kv_heads, self.head_dim, window)

    def _feed_forward(self, index: int) -> Part:
        moe = self.moe
        if moe is None or index < moe.dense_layers:
            return FeedForward(self.hidden, self.ffn, self.gated)
        return Experts(self.hidden, moe.experts, moe.top_k, moe.expert_ffn, moe.shared_ffn, self.gated)
