"""Realistic shapes that split well over hardware: like Llama when dense, and like Qwen3 with experts."""

import math
from dataclasses import dataclass
from typing import Any

from meshplan.budget.request import BudgetRequest
from meshplan.formatting import count
from meshplan.spec.model import Model

# From 3,072 up, each has a multiple of 8 heads, so tensor parallelism can fill a node.
_WIDTHS = (
    *(128, 256, 384, 512, 640, 768, 1024, 1280, 1536, 1792, 2048, 2560),
    *range(3072, 8193, 1024),
    *range(10240, 20481, 2048),
    *(24576, 28672, 32768, 40960, 49152),
)
_ASPECTS = (48, 104, 170)  # width over depth: least, usual (Llama 3 has 102 to 130) and most
_TIED_UP_TO = 3072  # in narrower models an untied input embedding would be a large share that does no work
# The share of the active parameters that lies in experts, for when no shape is at hand.
EXPERT_SHARE = 0.75


@dataclass(frozen=True)
class Outline:
    """A shape before it is built. `size` counts parameters as the law does."""

    hidden: int
    layers: int
    size: int
    params: int


def _rounded(width: float, hidden: int) -> int:
    step = 256 if hidden >= 2048 else 64
    return max(round(width / step), 1) * step


def build(hidden: int, layers: int, request: BudgetRequest, name: str = "model") -> Model:
    head_dim = 128 if hidden >= 2048 else 64
    heads = hidden // head_dim
    keys: dict[str, Any] = {"family": "llama", "ffn": _rounded(3.5 * hidden, hidden)}
    if request.moe:
        width = _rounded(3 * hidden / request.top_k, hidden)
        moe = {"experts": request.experts, "top_k": request.top_k, "expert_ffn": width}
        keys |= {"family": "qwen3_moe", "moe": moe, "traits": ["head_qk_norm"]}
    attention = {"heads": heads, "kv_heads": math.gcd(heads, 8), "head_dim": head_dim}
    ends = {"vocab": request.vocab, "tied": hidden <= _TIED_UP_TO}
    return Model.parse({"name": name, "layers": layers, "hidden": hidden, **attention, **ends, **keys})


def model_of(outline: Outline, request: BudgetRequest) -> Model:
    name = f"{'moe' if request.moe else 'dense'}-{count(outline.params).lower()}"
    return build(outline.hidden, outline.layers, request, name)


def inner_params(model: Model) -> int:
    """Active parameters besides the embedding and the head."""
    return model.active_params - model.vocab * model.hidden * (1 if model.tied else 2)


def _depths(hidden: int) -> list[int]:
    """Depths with many divisors, so that pipelines have even stages."""
    depths = (1, 2, *range(4, 16, 2), *range(16, 64, 4), *range(64, 128, 8), *range(128, 513, 16))
    return [layers for layers in depths if _ASPECTS[0] <= hidden / layers <= _ASPECTS[2]]


def outlines(request: BudgetRequest, *, with_embeddings: bool) -> list[Outline]:
    """Every shape on offer, whatever the cap on size."""
    found = []
    for hidden in _WIDTHS:
        one, two = build(hidden, 1, request), build(hidden, 2, request)
        left_out = 0 if with_embeddings else one.active_params - inner_params(one)
        for layers in _depths(hidden):  # parameters are linear in depth
            active = one.active_params + (layers - 1) * (two.active_params - one.active_params)
            params = one.params + (layers - 1) * (two.params - one.params)
            found.append(Outline(hidden, layers, active - left_out, params))
    return found


def nearest(size: float, among: list[Outline]) -> Outline:
    """Close to the size, and among those close to the usual proportions."""

    def distance(outline: Outline) -> float:
        aspect = outline.hidden / outline.layers / _ASPECTS[1]
        return 4 * abs(math.log(outline.size / size)) + abs(math.log(aspect))

    return min(among, key=distance)
