"""The sub-objects and traits of a model's shape. docs/models.md gives the meaning of each."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from meshplan.spec.base import Count, CountOrZero, Value

MAX_LAYERS = 2048

LayerCount = Annotated[CountOrZero, Field(le=MAX_LAYERS)]
Heads = Annotated[Count, Field(le=2**14)]
Width = Annotated[Count, Field(le=2**22)]
WidthOrZero = Annotated[CountOrZero, Field(le=2**22)]
Length = Annotated[Count, Field(le=2**24)]
Small = Annotated[Count, Field(le=1024)]

Trait = Literal[
    "qkv_bias",
    "out_bias",
    "ffn_bias",
    "norm_bias",
    "head_qk_norm",
    "full_qk_norm",
    "post_norms",
    "shared_norm",
    "weightless_norms",
    "embedding_norm",
    "no_final_norm",
    "attention_gate",
    "sinks",
    "keys_as_values",
    "chunked_window",
    "attention_residuals",
    "ffn_scale",
    "double_shared_kv_ffn",
    "dense_mtp",
    "expert_bias",
    "router_bias",
    "router_scales",
    "shared_expert_gate",
    "branch_norms",
    "latent_norm",
    "mamba_bias",
    "mamba_conv_bias",
    "mamba_in_bias",
    "mamba_out_bias",
    "no_mamba_norm",
    "gated_conv_bias",
    "head_bias",
    "qk_norm_bias",
    "gate_projection",
    "head_gate",
    "window_sinks",
    "token_sinks",
    "query_scales",
    "dynamic_conv",
    "residual_queries",
    "unmixed_streams",
    "learned_activation",
]
Traits = frozenset[Trait]


class Shape(Value):
    """A value that is written without the keys that stand at their defaults, but for those in `STATED`."""

    STATED: ClassVar[tuple[str, ...]] = ()

    def _implied(self, key: str, value: object) -> bool:
        default = type(self).model_fields[key].default
        return key not in self.STATED and (value == default or value == [])

    @model_serializer(mode="wrap")
    def _compact(self, write: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in write(self).items() if not self._implied(key, value)}


class MoE(Shape):
    STATED = ("shared_ffn", "dense_layers")

    experts: Annotated[Count, Field(le=2**16)]
    top_k: Count
    expert_ffn: Width
    shared_ffn: WidthOrZero = 0
    dense_layers: LayerCount = 0  # every layer without routed experts, wherever it stands
    latent: Width | None = None
    scored_shared: Small | None = None
    zero_experts: Annotated[Count, Field(le=2**16)] | None = None


class MLA(Value):
    q_rank: WidthOrZero = 0
    kv_rank: Width
    nope_dim: Width
    rope_dim: WidthOrZero
    v_dim: Width


class WindowAttention(Value):
    heads: Heads
    kv_heads: Heads
    head_dim: Width


class Sparse(Shape):
    heads: Heads
    head_dim: Width
    top_k: Length
    pool: Small = 1  # keys that the indexer scores as one


class Compressed(Value):
    q_rank: Width
    out_rank: Width
    out_groups: Heads
    sparse_rate: Small = 4
    heavy_rate: Small = 128


class LinearAttention(Value):
    kind: Literal["gated_delta", "kimi_delta", "kimi_delta_full_gate"] = "gated_delta"
    heads: Heads
    head_dim: Width
    key_heads: Heads
    key_dim: Width
    conv: Small = 4


class Mamba(Value):
    heads: Heads
    head_dim: Width
    state: Width
    groups: Heads = 8
    conv: Small = 4


class Mamba1(Value):
    width: Width
    state: Width
    step_rank: Width
    conv: Small = 4


class Relative(Value):
    dim: Width
    reach: Length


class LayerEmbedding(Value):
    vocab: Length
    dim: Width


class NgramEmbedding(Value):
    layers: Small
    rows: Annotated[Count, Field(le=2**40)]  # of all layers' tables together
    row_dim: Width
    lookups: Small  # rows that one token reads in one layer
    conv: Small = 4


# Keys of a shape that do not explain themselves.
_PART_WORDS = {
    "sparse": "sparse attention",
    "compressed": "compressed attention",
    "mamba": "Mamba layers",
    "mixers": "order of layers",
    "moe": "kind of experts",
    "mtp_layers": "multi-token prediction",
    "positions": "learned positions",
    "relative": "relative positions",
    "window": "sliding window",
}


def parts_text(keys: Iterable[str]) -> str:
    return ", ".join(_PART_WORDS.get(key, key) for key in keys)
