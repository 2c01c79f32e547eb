"""A model: its shape, and the blocks that follow from it."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from meshplan.spec.assembly import structure_of
from meshplan.spec.base import Count, CountOrZero
from meshplan.spec.model_checks import check_model, defaults
from meshplan.spec.patterns import dense_first, repeated, spread_windows
from meshplan.spec.shapes import (
    MAX_LAYERS,
    MLA,
    Compressed,
    Heads,
    LayerCount,
    LayerEmbedding,
    Length,
    LinearAttention,
    Mamba,
    Mamba1,
    MoE,
    NgramEmbedding,
    Relative,
    Shape,
    Small,
    Sparse,
    Trait,
    Width,
    WindowAttention,
)
from meshplan.spec.tensors import Block, Tensor

__all__ = ["MLA", "MoE", "Model"]

PASSES = 3  # the backward pass costs twice the forward pass


class Model(Shape):
    """A decoder's shape. docs/models.md gives the meaning, default and limit of every key."""

    STATED = ("name", "gated", "tied")

    name: Annotated[str, Field(max_length=300)] = "model"
    family: Annotated[str, Field(max_length=100)] | None = None  # for exporters; it changes no size
    towers: tuple[Literal["vision", "audio"], ...] = ()  # parts that are left out of every count
    layers: Annotated[Count, Field(le=MAX_LAYERS)]
    hidden: Width
    # Fields with a default_factory are completed from the other keys.
    ffn: Width = Field(default_factory=int)
    heads: Heads
    kv_heads: Heads = Field(default_factory=int)
    head_dim: Width = Field(default_factory=int)
    vocab: Length
    gated: bool = True
    tied: bool = False
    window: Length | None = None
    window_layers: LayerCount = Field(default_factory=int)
    mtp_layers: Annotated[CountOrZero, Field(le=64)] = 0
    moe: MoE | None = None
    mla: MLA | None = None

    traits: Annotated[tuple[Trait, ...], AfterValidator(lambda names: tuple(sorted(set(names))))] = ()
    mixers: str | None = None
    feed_forwards: str | None = None
    window_attention: WindowAttention | None = None
    sparse: Sparse | None = None
    compressed: Compressed | None = None
    linear_attention: LinearAttention | None = None
    mamba: Mamba | None = None
    positions: Length | None = None
    relative: Relative | None = None
    embedding_dim: Width | None = None
    layer_embedding: LayerEmbedding | None = None
    shared_kv_layers: LayerCount = 0
    short_conv: Small | None = None
    residual_streams: Small | None = None
    stream_rank: Width | None = None
    value_dim: Width | None = None
    head_vocab: Length | None = None
    mamba1: Mamba1 | None = None
    gated_conv: Small | None = None
    ngram_embedding: NgramEmbedding | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.__dict__.update(defaults(self))
        check_model(self)
        return self

    def _implied(self, key: str, value: object) -> bool:
        return self.window is None if key == "window_layers" else super()._implied(key, value)

    @property
    def mixer_pattern(self) -> str:
        """The letter of each layer's token mixer."""
        if self.mixers:
            return repeated(self.mixers, self.layers)
        return spread_windows(self.layers, self.window_layers)

    @property
    def feed_forward_pattern(self) -> str:
        """The letter of each layer's feed-forward part."""
        if self.feed_forwards:
            return repeated(self.feed_forwards, self.layers)
        return dense_first(self.layers, self.moe.dense_layers if self.moe else self.layers)

    @property
    def blocks(self) -> tuple[Block, ...]:
        """One per layer, in order, without multi-token prediction. Equal blocks are one object."""
        return structure_of(self).blocks

    @property
    def block_counts(self) -> tuple[tuple[Block, int], ...]:
        """Each distinct block of `blocks`, with the number of layers that have it."""
        return structure_of(self).block_counts

    @property
    def input_tensors(self) -> tuple[Tensor, ...]:
        """What comes before the first block, starting with `embedding`."""
        return structure_of(self).input_tensors

    @property
    def output_tensors(self) -> tuple[Tensor, ...]:
        """What comes after the last block, ending with `head`, even when that is tied to the embedding."""
        return structure_of(self).output_tensors

    @property
    def mtp_blocks(self) -> tuple[Block, ...]:
        """One per multi-token-prediction layer. Each also runs the shared head once more."""
        return structure_of(self).mtp_blocks

    @property
    def mtp_tensors(self) -> tuple[Tensor, ...]:
        """The projections and norms around `mtp_blocks`, for all of them."""
        return structure_of(self).mtp_tensors

    @property
    def params(self) -> int:
        """Trainable parameters, without multi-token prediction."""
        return structure_of(self).params

    @property
    def active_params(self) -> int:
        """`params`, less the routed experts that a token is not routed to."""
        return structure_of(self).active_params

    @property
    def mtp_params(self) -> int:
        inner = sum(block.params for block in self.mtp_blocks)
        return inner + sum(tensor.params for tensor in self.mtp_tensors)

    def flops_per_token(self, seq_len: int, *, causal: bool = True) -> float:
        """Training FLOPs per token, without multi-token prediction."""
        structure = structure_of(self)
        mixing = sum(
            layers * block.mixing_flops(seq_len, causal=causal) for block, layers in structure.block_counts
        )
        return PASSES * (structure.matmul_flops + mixing)

    def mtp_flops_per_token(self, seq_len: int, *, causal: bool = True) -> float:
        """The training FLOPs per token that multi-token prediction adds."""
        head = self.output_tensors[-1].flops
        inner = sum(block.flops(seq_len, causal=causal) + head for block in self.mtp_blocks)
        return PASSES * float(inner + sum(tensor.flops for tensor in self.mtp_tensors))

    @property
    def approximations(self) -> tuple[str, ...]:
        """What is approximate or left out, a sentence each. The decoder's `params` is exact."""
        return structure_of(self).approximations
