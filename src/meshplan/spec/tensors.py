"""What the cost model sees of a model: a block is made of parts, and a part lists its weights."""

from dataclasses import dataclass
from math import prod
from typing import Literal

Role = Literal["matmul", "norm", "table", "other"]
Split = Literal["column", "row", "replicated"]


@dataclass(frozen=True)
class Tensor:
    """One weight. A matmul's shape is (outputs, inputs)."""

    name: str
    shape: tuple[int, ...]
    role: Role = "matmul"
    split: Split = "replicated"  # what tensor parallelism divides: outputs, inputs or nothing
    experts: int = 0  # copies held by routed experts; 0 for a weight that every token uses
    uses: int = 1  # copies that one token passes through

    @property
    def params(self) -> int:
        return prod(self.shape) * max(self.experts, 1)

    @property
    def active_params(self) -> int:
        return prod(self.shape) * (self.uses if self.experts else 1)

    @property
    def flops(self) -> int:
        """Forward FLOPs per token."""
        return 2 * prod(self.shape) * self.uses if self.role == "matmul" else 0


@dataclass(frozen=True)
class AttentionCore:
    """The softmax kernel of a token mixer."""

    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int

    @property
    def flops_per_key(self) -> int:
        """Forward FLOPs for one query to score one key and take in its value, in all heads."""
        return 2 * self.heads * (self.qk_dim + self.v_dim)


@dataclass(frozen=True)
class Routing:
    """How tokens reach routed experts. `width` is the size of the vector that travels."""

    experts: int
    top_k: int
    width: int


class Part:
    """Half of a layer, with its norms: a token mixer (attention, Mamba and so on) or a feed-forward network.

    Subclasses are frozen dataclasses. The inputs and outputs of a part's matmuls are taken to be saved for
    the backward pass, and `extra_saved` counts any other activations that it saves.
    """

    @property
    def label(self) -> str:
        """A few words that tell this part from the model's others."""
        raise NotImplementedError

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        """Forward FLOPs per token that involve no weight. A window limits them, causal or not."""
        return 0.0

    @property
    def extra_saved(self) -> float:
        """Further 2-byte elements saved per token, divided among tensor-parallel ranks."""
        return 0.0

    @property
    def core(self) -> AttentionCore | None:
        return None

    @property
    def routing(self) -> Routing | None:
        return None

    @property
    def approximation(self) -> str | None:
        """A sentence on what is approximate in this part's FLOPs or activations."""
        return None


@dataclass(frozen=True)
class Block:
    """One layer: its parts in order, usually a token mixer and then a feed-forward part."""

    mixer: Part | None
    feed_forward: Part | None

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for part in (self.mixer, self.feed_forward) if part is not None)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for part in self.parts for tensor in part.tensors)

    @property
    def params(self) -> int:
        return sum(tensor.params for tensor in self.tensors)

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        return sum(part.mixing_flops(seq_len, causal=causal) for part in self.parts)

    def flops(self, seq_len: int, *, causal: bool = True) -> float:
        """Forward FLOPs per token."""
        return sum(tensor.flops for tensor in self.tensors) + self.mixing_flops(seq_len, causal=causal)


def linear(
    name: str,
    outputs: int,
    inputs: int,
    split: Split = "replicated",
    *,
    bias: bool = False,
    experts: int = 0,
    uses: int = 1,
) -> tuple[Tensor, ...]:
    """A matmul and its bias, which is sharded only where the outputs are."""
    weight = Tensor(name, (outputs, inputs), "matmul", split, experts, uses)
    if not bias:
        return (weight,)
    bias_split: Split = "column" if split == "column" else "replicated"
    return weight, Tensor(f"{name}.bias", (outputs,), "other", bias_split, experts, uses)


def norm(name: str, width: int, *, bias: bool = False) -> tuple[Tensor, ...]:
    """An RMS norm, or with `bias` a layer norm."""
    scale = Tensor(name, (width,), "norm")
    return (scale, Tensor(f"{name}.bias", (width,), "other")) if bias else (scale,)
