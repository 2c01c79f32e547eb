"""The names that model code gives to the matrices that LoRA adapts."""

import re
from collections.abc import Iterable
from typing import get_args

from meshplan.spec.model import Model
from meshplan.spec.recipe import LoraTarget

Modules = dict[str, tuple[str, ...]]  # by a module's name, the targets that its matrix holds

ALL_LINEAR = "all-linear"  # PEFT's word for every matrix but the head
EVERY_TARGET: tuple[str, ...] = tuple(name for name in get_args(LoraTarget) if name != "head")
_QKV = ("q", "k", "v")
_LLAMA: Modules = {f"{target}_proj": (target,) for target in EVERY_TARGET}
_ATTENTION: Modules = {name: _LLAMA[name] for name in ("q_proj", "k_proj", "v_proj", "o_proj")}
_FUSED_MLP: Modules = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_LATENT: Modules = {
    **dict.fromkeys(("q_a_proj", "q_b_proj"), ("q",)),
    **dict.fromkeys(("kv_a_proj_with_mqa", "kv_b_proj"), ("k", "v")),
}
_NEOX: Modules = {
    "query_key_value": _QKV,
    "dense": ("o",),
    "dense_h_to_4h": ("up",),
    "dense_4h_to_h": ("down",),
}
_GPT2: Modules = {"c_attn": _QKV, "attn.c_proj": ("o",), "c_fc": ("up",), "mlp.c_proj": ("down",)}
_SEPARATE: Modules = {f"{target}_proj": (target,) for target in _QKV}
_BY_FAMILY: dict[str, Modules] = {
    "phi3": {"qkv_proj": _QKV, "o_proj": ("o",)} | _FUSED_MLP,
    **dict.fromkeys(("glm", "glm4"), _ATTENTION | _FUSED_MLP),
    **dict.fromkeys(("gpt_neox", "falcon", "bloom"), _NEOX),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), _GPT2),
    "mpt": {"Wqkv": _QKV, "out_proj": ("o",), "up_proj": ("up",), "down_proj": ("down",)},
    "opt": _SEPARATE | {"out_proj": ("o",), "fc1": ("up",), "fc2": ("down",)},
    "phi": _SEPARATE | {"dense": ("o",), "fc1": ("up",), "fc2": ("down",)},
    "gptj": _SEPARATE | {"out_proj": ("o",), "fc_in": ("up",), "fc_out": ("down",)},
    "starcoder2": _ATTENTION | {"c_fc": ("up",), "c_proj": ("down",)},
}
_KNOWN: Modules = {
    **{
        name: targets
        for modules in (*_BY_FAMILY.values(), _LLAMA, _LATENT)
        for name, targets in modules.items()
    },
    **{"c_proj": ("o", "down"), "W_pack": _QKV, "w1": ("gate",), "w3": ("up",), "w2": ("down",)},
    **{"output_proj": ("o",), "lm_head": ("head",), ALL_LINEAR: EVERY_TARGET, "all": EVERY_TARGET},
}


def modules_of(model: Model) -> Modules:
    modules = _BY_FAMILY.get(model.family or "", _LLAMA)
    if model.mla:
        modules = {name: held for name, held in modules.items() if name not in ("k_proj", "v_proj")} | _LATENT
    if model.moe:  # PEFT adapts the experts' stacked gate and up matrices only as one
        modules = modules | dict.fromkeys(("gate_proj", "up_proj"), ("gate", "up"))
    return modules


def module_names(model: Model, targets: Iterable[str]) -> tuple[str, ...]:
    """What to give PEFT as `target_modules`."""
    wanted = set(targets)
    if wanted >= set(EVERY_TARGET) and not model.moe:  # that would take the router too
        return (ALL_LINEAR,)
    return tuple(name for name, held in modules_of(model).items() if wanted.issuperset(held))


def targets_named(text: str, model: Model | None) -> tuple[set[str], list[str]]:
    """The targets in a list of modules, or in a regular expression over them, and the unknown names."""
    own = modules_of(model) if model else {}
    targets, unknown = set[str](), list[str]()
    for name in re.findall(r"[A-Za-z][\w.-]*", text):
        last = name.rstrip(".").rpartition(".")[2]
        held = own.get(name) or own.get(last) or _KNOWN.get(name) or _KNOWN.get(last)
        held = held or _KNOWN.get(name.lower().replace("_", "-")) or _LLAMA.get(f"{name}_proj")
        targets.update(held or ())
        unknown += [] if held else [name]
    return targets, unknown


def default_targets(model: Model | None) -> set[str]:
    """peft/utils/constants.py adapts the queries and values, or the one matrix that holds them."""
    held = modules_of(model).values() if model else _LLAMA.values()
    return {target for targets in held if {"q", "v"} & set(targets) for target in targets}
