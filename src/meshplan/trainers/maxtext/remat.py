"""Activation checkpointing. MaxText lists the tensors that a layer keeps; a recipe lists what it recomputes.

The policies are those of `get_remat_policy` in layers/nnx_decoders.py. Norms and activation functions have no
named tensor, so they are always recomputed.
"""

from copy import deepcopy
from typing import Any

from meshplan.launch_files.options import Options, Settings
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.spec.validity import modules_of
from meshplan.trainers.maxtext.rules import has_dense_mlp

POLICY, _INPUT = "remat_policy", "decoder_layer_input"
_QKV = frozenset({"query_proj", "key_proj", "value_proj"})
_ATTENTION = _QKV | {"out_proj"}
_LATENTS = frozenset({"query_wa_proj", "kv_wa_proj"})
_MLP = frozenset({"mlpwi_0", "mlpwi_1", "mlpwi", "mlpwo"})
_EXPERTS = frozenset({"moe_mlpwi_0", "moe_mlpwi_1", "moe_mlpwo"})
_FUSED = frozenset({"qkv_proj", "kv_proj"})  # stand for some of _QKV, in models that fuse those matmuls
_SMALL = frozenset({"moe_routing_maps", "indexer_cutoff_threshold", "mla_q", "mla_kv"})
_TENSORS = sorted(
    {_INPUT, "context", "attention_out", "moe_x_sorted", "engram"}
    | _ATTENTION
    | _LATENTS
    | _MLP
    | _EXPERTS
    | _FUSED
    | _SMALL
)
REMAT_DEFAULTS: Settings = {POLICY: "full", **dict.fromkeys(_TENSORS, "remat"), _INPUT: "device"}

_ALWAYS_REDONE = ("norms", "activation")
_MINIMAL = _ATTENTION | _MLP
_KEPT_BY = {
    "full": frozenset[str](),
    "none": frozenset[str](),  # no policy, with which jax.checkpoint keeps nothing
    "save_out_proj": frozenset({"out_proj"}),
    "save_qkv_proj": _QKV,
    "save_dot_except_mlp": _ATTENTION,
    "save_dot_except_mlpwi": _ATTENTION | {"mlpwo"},
    "save_dot_with_context_except_mlp": _ATTENTION | {"context"},
    "minimal": _MINIMAL,
    "minimal_with_quantization": _MINIMAL,
    "minimal_with_context": _MINIMAL | {"context"},
    "minimal_with_context_and_quantization": _MINIMAL | {"context"},
    "minimal_flash": _MINIMAL | {"context"},
}
_OFFLOADED_BY = {"qkv_proj_offloaded": _QKV, "minimal_offloaded": _MINIMAL}


def kept_tensors(model: Model, recompute: str, modules: tuple[str, ...] | None) -> frozenset[str]:
    """The tensors that a layer keeps in addition to its input."""
    if recompute == "full":
        return frozenset()
    redone = set(modules or ())
    # As in Google's recipes: where attention's output is kept, the feed-forward part is redone from there.
    from_context = "attention" not in redone and ("moe" if model.moe else "mlp") in redone
    parts = [
        () if from_context else {"out_proj"},
        _LATENTS if model.mla else (),
        () if "mla_up" in redone else _QKV,
        () if "attention" in redone else {"context"},
        _MLP if "mlp" not in redone and has_dense_mlp(model) else (),
        _EXPERTS if "moe" not in redone and model.moe else (),
    ]
    return frozenset[str]().union(*parts)


def remat_settings(job: Job) -> Settings:
    kept = kept_tensors(job.model, job.layout.recompute, job.recipe.recompute_modules)
    place = "offload" if "activations" in (job.recipe.offload or ()) else "device"
    named = next((name for name, tensors in _KEPT_BY.items() if tensors == kept), None)
    if named and place == "device":
        return {POLICY: named}
    return {POLICY: "custom"} | {name: place if name in kept | {_INPUT} else "remat" for name in _TENSORS}


def _places(options: Options) -> tuple[str, dict[str, str]]:
    """The policy, and `device` or `offload` for each tensor that it keeps."""
    unmarked = deepcopy(options)  # whether the policy counts as modelled is settled later
    policy = unmarked.choice(POLICY, {name: name for name in (*_KEPT_BY, *_OFFLOADED_BY, "custom")}) or "full"
    options.accept(*_TENSORS)  # only the custom policy looks at them
    if policy == "custom":
        places = {name: name for name in ("device", "offload", "remat")}
        stated = {name: options.choice(name, places) or "remat" for name in _TENSORS}
        return policy, {name: place for name, place in stated.items() if place != "remat"}
    offloaded = dict.fromkeys(_OFFLOADED_BY.get(policy, ()), "offload")
    return policy, {_INPUT: "device"} | dict.fromkeys(_KEPT_BY.get(policy, ()), "device") | offloaded


def _redone(model: Model, kept: set[str]) -> tuple[str, ...] | None:
    """The recomputed modules. None if even attention's inputs are recomputed, which counts as full."""
    has_queries = bool(kept & {"query_proj", "qkv_proj"})
    if not has_queries and not (model.mla and kept & _LATENTS):
        return None
    has_mlp = bool(kept & {"mlpwi_0", "mlpwi_1", "mlpwi"})
    has_experts = bool(model.moe and kept & {"mlpwi_0", "moe_mlpwi_0", "moe_mlpwi_1"})
    is_kept = {
        "attention": "context" in kept,
        "mla_up": has_queries,
        "mlp": has_mlp or not has_dense_mlp(model),
        "moe": has_experts,
        "activation": not has_mlp and not has_experts,  # it is then redone as a part of them
    }
    return tuple(name for name in modules_of(model) if not is_kept.get(name))


def read_remat(options: Options, model: Model, notes: list[str]) -> tuple[str, dict[str, Any], bool]:
    """The kind of recomputation, its keys of the recipe, and whether activations are offloaded."""
    policy, places = _places(options)
    modules, offloads = _redone(model, set(places)), "offload" in places.values()
    recompute = "none" if modules == _ALWAYS_REDONE else "selective" if modules else "full"
    priced = kept_tensors(model, recompute, modules) | {_INPUT}
    # A feed-forward part's output is dropped unless a norm follows it, since nothing else needs it.
    idle = _SMALL | _MLP | (_FUSED if modules else frozenset())
    on_chip = {name for name, place in places.items() if place == "device"} - idle
    unpriced = sorted(on_chip if offloads else on_chip - priced)
    if "out_proj" not in unpriced:  # so large a tensor could decide the fit
        options.accept(POLICY)
    if unpriced:
        notes.append(f"{POLICY} {policy} also keeps {', '.join(unpriced)} on the chip, which is not priced.")
    return recompute, {"recompute_modules": modules} if recompute == "selective" else {}, offloads
