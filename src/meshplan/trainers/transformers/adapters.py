"""LoRA's targets, to and from the names of modules that PEFT is given."""

import re
from collections.abc import Iterable

from meshplan.spec.model import Model
from meshplan.spec.module_names import BY_FAMILY, EVERY_TARGET, LATENT, LLAMA, QKV, Modules, modules_of

ALL_LINEAR = "all-linear"  # PEFT's word for every matrix but the head
_KNOWN: Modules = {
    **{
        name: targets for modules in (*BY_FAMILY.values(), LLAMA, LATENT) for name, targets in modules.items()
    },
    **{"c_proj": ("o", "down"), "W_pack": QKV, "w1": ("gate",), "w3": ("up",), "w2": ("down",)},
    **{"output_proj": ("o",), "lm_head": ("head",), ALL_LINEAR: EVERY_TARGET, "all": EVERY_TARGET},
}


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
        held = held or _KNOWN.get(name.lower().replace("_", "-")) or LLAMA.get(f"{name}_proj")
        targets.update(held or ())
        unknown += [] if held else [name]
    return targets, unknown


def default_targets(model: Model | None) -> set[str]:
    """peft/utils/constants.py adapts the queries and values, or the one matrix that holds them."""
    held = modules_of(model).values() if model else LLAMA.values()
    return {target for targets in held if {"q", "v"} & set(targets) for target in targets}
