"""The names of the Hugging Face modules, such as q_proj, that hold each matrix that LoRA can adapt."""

from typing import get_args

from meshplan.spec.model import Model
from meshplan.spec.recipe import LoraTarget

Modules = dict[str, tuple[str, ...]]  # by a module's name, the targets that its matrix holds

EVERY_TARGET: tuple[str, ...] = tuple(name for name in get_args(LoraTarget) if name != "head")
QKV = ("q", "k", "v")
LLAMA: Modules = {f"{target}_proj": (target,) for target in EVERY_TARGET}
_ATTENTION: Modules = {name: LLAMA[name] for name in ("q_proj", "k_proj", "v_proj", "o_proj")}
_FUSED_MLP: Modules = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
LATENT: Modules = {
    **dict.fromkeys(("q_a_proj", "q_b_proj"), ("q",)),
    **dict.fromkeys(("kv_a_proj_with_mqa", "kv_b_proj"), ("k", "v")),
}
_NEOX: Modules = {
    "query_key_value": QKV,
    "dense": ("o",),
    "dense_h_to_4h": ("up",),
    "dense_4h_to_h": ("down",),
}
_GPT2: Modules = {"c_attn": QKV, "attn.c_proj": ("o",), "c_fc": ("up",), "mlp.c_proj": ("down",)}
_SEPARATE: Modules = {f"{target}_proj": (target,) for target in QKV}
BY_FAMILY: dict[str, Modules] = {
    "phi3": {"qkv_proj": QKV, "o_proj": ("o",)} | _FUSED_MLP,
    **dict.fromkeys(("glm", "glm4"), _ATTENTION | _FUSED_MLP),
    **dict.fromkeys(("gpt_neox", "falcon", "bloom"), _NEOX),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), _GPT2),
    "mpt": {"Wqkv": QKV, "out_proj": ("o",), "up_proj": ("up",), "down_proj": ("down",)},
    "opt": _SEPARATE | {"out_proj": ("o",), "fc1": ("up",), "fc2": ("down",)},
    "phi": _SEPARATE | {"dense": ("o",), "fc1": ("up",), "fc2": ("down",)},
    "gptj": _SEPARATE | {"out_proj": ("o",), "fc_in": ("up",), "fc_out": ("down",)},
    "starcoder2": _ATTENTION | {"c_fc": ("up",), "c_proj": ("down",)},
}


def modules_of(model: Model) -> Modules:
    modules = BY_FAMILY.get(model.family or "", LLAMA)
    if model.mla:
        modules = {name: held for name, held in modules.items() if name not in ("k_proj", "v_proj")} | LATENT
    if model.moe:  # PEFT adapts the experts' stacked gate and up matrices only as one
        modules = modules | dict.fromkeys(("gate_proj", "up_proj"), ("gate", "up"))
    return modules
