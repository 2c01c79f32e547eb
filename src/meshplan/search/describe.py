"""Layouts in words."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from meshplan.spec.job import Job
from meshplan.spec.recipe import SWITCHES

# Where a switch has nothing to act on.
_IDLE: dict[str, Callable[[Job], bool]] = {
    "loss_parallel": lambda job: job.layout.tp == 1,
    "reduce_each_microbatch": lambda job: job.microbatches == 1 or job.cluster.chips == 1,
}
_MEANINGS = {
    r"\bdp\d": "dp splits the batch",
    r"\btp\d": "tp splits each matrix",
    r"\bcp\d": "cp splits each sequence",
    r"\bpp\d": "pp splits the layers into stages",
    r"\bep\d": "ep splits the experts",
    r"\betp\d": "etp splits each expert",
    r"zero\d": "zero is the ZeRO stage",
    r"mb\d": "mb is sequences in a microbatch",
    r"×\d": "× is chunks in a stage",
    "ends ": "ends is layers taken off the first and last stage",
}


def degrees_text(job: Job) -> str:
    layout = job.layout
    degrees = [(key, getattr(layout, key)) for key in ("dp", "tp", "cp", "pp", "ep", "etp")]
    return " ".join(f"{key}{degree}" for key, degree in degrees if degree > 1) or "one chip"


def details_text(job: Job) -> str:
    """All of a layout but its degrees."""
    layout, words = job.layout, []
    if layout.dp * layout.cp > 1:
        hybrid = layout.zero > 0 and layout.shard < layout.dp
        words.append(f"zero{layout.zero}" + (f" over {layout.shard}" if hybrid else ""))
    words.append(f"mb{layout.micro_batch}")
    if layout.pp > 1:
        looped = layout.vpp > 1 and layout.schedule in ("interleaved", "zero-bubble")
        words.append(layout.schedule + (f"×{layout.vpp}" if looped else ""))
        if layout.first_stage_less or layout.last_stage_less:
            words.append(f"ends {-layout.first_stage_less:+}/{-layout.last_stage_less:+}".replace("+0", "0"))
    if layout.tp > 1:
        words += ["no sp"] * (not layout.sp) + ["tp overlap"] * job.stack.tp_overlap
    recipe = job.recipe.stated()
    recipe = {key: value for key, value in recipe.items() if not _IDLE.get(key, lambda _: False)(job)}
    if layers := recipe.pop("recompute_layers", None):
        words.append(f"recompute {layers} layer{'s' * (layers > 1)}")
    elif modules := recipe.pop("recompute_modules", None):
        words.append(f"recompute {'+'.join(modules)}")
    elif layout.recompute != "none":
        words.append(f"{layout.recompute} recompute")
    return ", ".join(words + [_switch_text(key, value) for key, value in recipe.items() if key in SWITCHES])


def _switch_text(key: str, value: Any) -> str:
    name = key.replace("_", " ")
    if isinstance(value, bool):
        return name if value else f"no {name}"
    if isinstance(value, dict):
        adapters = f"LoRA of rank {value['rank']} on {'+'.join(value['targets'])} over a {value['base']} base"
        return adapters + " with fp32 activations" * bool(value["fp32_activations"])
    return f"{name} {('+'.join(value) or 'none') if isinstance(value, list | tuple) else value}"


def recipe_text(recipe: Mapping[str, Any]) -> str:
    """An estimate's recipe, without the keys that do not apply."""
    switches = (_switch_text(key, value) for key, value in recipe.items() if value is not None)
    return f"Recipe: {', '.join(switches)}."


def layout_text(job: Job) -> str:
    return f"{degrees_text(job)}, {details_text(job)}"


def key_text(jobs: Sequence[Job]) -> str:
    """What the short words in these layouts mean."""
    words = " ".join(map(layout_text, jobs))
    meanings = [meaning for pattern, meaning in _MEANINGS.items() if re.search(pattern, words)]
    return f"Key: {'; '.join(meanings)}; GiB is used/usable memory."
