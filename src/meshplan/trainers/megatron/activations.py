"""Recomputed and offloaded activations: the rules, the flags, and how the flags read.

Citations are files of megatron-core 0.19.2.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from meshplan.spec.columns import NO_RECOMPUTE
from meshplan.spec.validity import modules_of
from meshplan.trainers.base import Candidates, Rule

if TYPE_CHECKING:
    from meshplan.launch_files.options import Options, Settings
    from meshplan.spec.job import Job
    from meshplan.spec.model import Model

_MODULES = {
    "attention": "core_attn",
    "norms": "layernorm",
    "activation": "moe_act",
    "mla_up": "mla_up_proj",
    "mlp": "mlp",
    "moe": "moe",
}
GRANULARITY, METHOD, LAYERS = "--recompute-granularity", "--recompute-method", "--recompute-num-layers"
MODULES, _OFFLOADED = "--recompute-modules", "--cpu-offloading-num-layers"
OLD_FULL, OLD_SELECTIVE = "--checkpoint-activations", "--recompute-activations"
_OLD_METHOD = "--activations-checkpoint-method"
_COUNTS = (LAYERS, "--activations-checkpoint-num-layers", "--checkpoint-num-layers")


def rules(jobs: Candidates) -> Iterator[Rule]:
    """core/transformer/transformer_config.py, unless another file is named."""
    model, layout, recipe = jobs.model, jobs.layout, jobs.recipe
    yield (
        ~recipe.has("recompute_modules", "activation") | recipe.has("expert_kernels", "grouped"),
        "experts with grouped kernels to recompute the activation",
    )
    # core/transformer/transformer_layer.py: the checkpointed MLP returns its bias. Autograd then takes the
    # bias for a result of the checkpoint, and the backward pass recomputes without end.
    if "ffn_bias" in model.traits:
        yield (
            ~recipe.has("recompute_modules", "mlp"),
            "an MLP without biases to have mlp in recompute_modules",
        )
    # core/recompute.py counts the layers of each chunk.
    yield recipe.recompute_layers % layout.vpp == 0, "recompute_layers to be a multiple of vpp"
    yield ~recipe.has("offload", "weights"), "the weights to stay on the chip"
    kept = ~recipe.has("offload", "activations")
    yield (
        kept | ((layout.pp == 1) & (layout.recompute == NO_RECOMPUTE) & (model.layers > 1)),
        "pp 1, no recomputation and two layers or more to offload activations",
    )
    some = recipe.offload_share * model.layers
    yield (
        (some == 0) | ((np.abs(some - np.round(some)) < 0.05) & (some > 0.5)),
        f"offload_share to be a whole number of the {model.layers} layers",
    )
    yield kept | ~recipe.has("cuda_graphs", "partial"), "no partial cuda_graphs to offload activations"
    if model.mamba:  # only transformer_block.py enters the offloading context
        yield kept, "a model without Mamba layers to offload activations"
    elif model.moe:  # and the overlapped schedule bypasses that block
        yield kept | ~recipe.ep_overlap, "ep_overlap off to offload activations"


def recompute_settings(job: Job) -> Settings:
    layout, recipe = job.layout, job.recipe
    some = recipe.recompute_layers and recipe.recompute_layers // layout.vpp
    return {
        GRANULARITY: layout.recompute != "none" and layout.recompute,
        METHOD: layout.recompute == "full" and ("block" if some else "uniform"),
        LAYERS: layout.recompute == "full" and (some or 1),
        MODULES: recipe.recompute_modules and tuple(_MODULES[name] for name in recipe.recompute_modules),
        **dict.fromkeys((OLD_FULL, OLD_SELECTIVE, _OLD_METHOD, "--moe-layer-recompute")),
    }


def offloaded_layers(job: Job) -> int:
    """The last layer's activations are needed at once, so Megatron keeps them."""
    if "activations" not in (job.recipe.offload or ()):
        return 0
    return min(round((job.recipe.offload_share or 1) * job.model.layers), job.model.layers - 1)


def offload_settings(job: Job) -> Settings:
    return {_OFFLOADED: offloaded_layers(job) or None}


def read_offload(options: Options, layers: int) -> float:
    """The share of the layers whose activations are offloaded."""
    offloaded = options.whole(_OFFLOADED, least=0) or 0
    return 1 if offloaded and offloaded >= layers - 1 else offloaded / layers


def _peeked(options: Options, flag: str) -> int:
    text = options.peek(flag) or ""
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def read_recompute(
    options: Options, model: Model, split: list[int], pp: int, notes: list[str]
) -> tuple[str, dict[str, Any]]:
    """The kind of recomputation, and the recipe's details of it. `split` has the layers of each chunk."""
    kind = options.choice(GRANULARITY, {"full": "full", "selective": "selective", "none": None})
    methods = {"uniform": "uniform", "block": "block"}
    method, older = options.choice(METHOD, methods), options.choice(_OLD_METHOD, methods)
    if options.present(OLD_FULL) or older:
        kind = "full"
    if options.present(OLD_SELECTIVE):
        kind = "selective"
    if kind != "full":
        options.accept(*_COUNTS)
        return _selective(options, model, kind is not None)
    options.accept(MODULES)
    flag, chunk, vpp = next(filter(options.has, _COUNTS), LAYERS), max(split), len(split) // pp
    if (method or older) == "block":
        layers = options.whole(flag, least=0)
        if layers == 0:
            return "none", {}
        return kind, {"recompute_layers": (layers or 1) * vpp if (layers or 1) < chunk else None}
    # `uniform` recomputes a group of layers at once, and holds all of their activations for the backward
    # pass. That is for one microbatch only, so it takes as much memory as 1/pp of them held for all.
    group = min(_peeked(options, flag), chunk)
    if (kept := (group - 1) // pp) < 2:
        options.whole(flag)
        return kind, {}
    notes.append(
        f"It recomputes {group} layers at a time, and then holds them all. That is priced as keeping {kept} "
        f"layers, so a step is slower than shown. {options.spelled(flag)} 1 takes no longer, and less memory."
    )
    return kind, {"recompute_layers": -(-(chunk * vpp - kept) // vpp) * vpp}


def _selective(options: Options, model: Model, asked: bool) -> tuple[str, dict[str, Any]]:
    whole_experts = options.present("--moe-layer-recompute")
    listed = options.values.get("recompute-modules", []) if asked else []
    if not asked or set(listed) <= set(_MODULES.values()):
        options.accept(MODULES)
    if not (asked or whole_experts):
        return "none", {}
    names = {*(listed or ["core_attn"]), *["moe"] * whole_experts}
    names -= set() if model.moe else {"moe_act"}
    modules = [name for name in modules_of(model) if _MODULES[name] in names]
    return ("selective", {"recompute_modules": modules}) if modules else ("none", {})
