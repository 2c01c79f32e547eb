"""MaxText's decoder blocks, and which of them builds a model. Each is a file in its models/ folder."""

from dataclasses import dataclass
from typing import Literal

from meshplan.spec.model import Model


@dataclass(frozen=True)
class DecoderBlock:
    traits: tuple[str, ...] = ()
    cycle: str = "A"  # the layers in one step of its scan: A full attention, W window, L linear
    experts: Literal["never", "always", "optional"] = "never"
    shared_experts: bool = False
    muon: bool = False  # configs/types.py lists the blocks whose tensors Muon knows


_GEMMA = ("head_qk_norm", "post_norms")
_QWEN_NEXT = ("attention_gate", "head_qk_norm", "shared_expert_gate")
_GPT_OSS = ("expert_bias", "out_bias", "qkv_bias", "router_bias", "sinks")
BLOCKS = {
    "llama2": DecoderBlock(muon=True),
    "mistral": DecoderBlock(),
    "gemma": DecoderBlock(),
    "qwen2": DecoderBlock(("qkv_bias",)),
    "qwen3": DecoderBlock(("head_qk_norm",), muon=True),
    "gpt3": DecoderBlock(("ffn_bias", "norm_bias", "out_bias", "qkv_bias")),
    "olmo3": DecoderBlock(("full_qk_norm",), "WWWA"),
    "gemma2": DecoderBlock(("post_norms",), "WA"),
    "gemma3": DecoderBlock(_GEMMA, "WWWWWA", muon=True),
    "gemma4": DecoderBlock(_GEMMA, "WWWWWA", "optional", shared_experts=True),
    "gemma4_small": DecoderBlock(_GEMMA, "WWWWWA"),
    "mixtral": DecoderBlock(experts="always"),
    "qwen3_moe": DecoderBlock(("head_qk_norm",), experts="always", muon=True),
    "gpt_oss": DecoderBlock(_GPT_OSS, "WA", "always", muon=True),
    "llama4": DecoderBlock(("chunked_window",), "WWWA", "always", shared_experts=True),
    "qwen3_next": DecoderBlock(_QWEN_NEXT, "LLLA", "always", shared_experts=True, muon=True),
    "qwen3_5": DecoderBlock(_QWEN_NEXT, "LLLA", "always", shared_experts=True),
    "deepseek": DecoderBlock(experts="always", shared_experts=True, muon=True),
}
_KNOWN_BY_SHAPE = ("deepseek", "gemma", "gemma4", "gemma4_small", "qwen3_5")


def block_of(model: Model) -> str:
    """The block that is closest to the model. `shape.lacks` says what it leaves out."""
    if model.mla and model.moe:
        return "deepseek"
    if model.layer_embedding:
        return "gemma4_small"
    if model.window_attention:
        return "gemma4"
    if model.family == "gemma":
        return "gemma"
    if model.moe and model.traits == ("full_qk_norm",):
        return "qwen3_moe"
    if model.moe and (model.family or "").startswith("qwen3_5"):
        return "qwen3_5"
    kin = [
        name
        for name, block in BLOCKS.items()
        if (block.experts == "always") == bool(model.moe) and name not in _KNOWN_BY_SHAPE
    ]
    return min(kin, key=lambda name: len(set(model.traits).symmetric_difference(BLOCKS[name].traits)))
