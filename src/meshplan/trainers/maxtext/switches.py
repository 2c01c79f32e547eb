"""The other keys of a recipe as MaxText's options, and back. The defaults are those of configs/base.yml."""

from typing import Any

from meshplan.launch_files.options import Options, Settings, text_of
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.trainers.maxtext.rules import LOSS_CHUNKS

_FLOATS = {"float32": "fp32", "bfloat16": "bf16"}
_WEIGHTS = {"float32": "fp32", "bfloat16": "none"}
_OPTIMIZERS = {"adamw": "adamw", "adam_pax": "adamw", "muon": "muon", "sgd": "sgd"}
_EXCHANGES = {"all_gather": "all-gather", "ring": "ring", "ulysses": "all-to-all", "usp": "ring"}
_OFFLOADS = {"optimizer_memory_host_offload": "optimizer", "parameter_memory_host_offload": "weights"}
_TILES, _STRATEGY, _GATHER_ONCE = "num_vocab_tiling", "context_parallel_strategy", "pipeline_fsdp_ag_once"
_SHARDED_MUON = {"muon_type": "maxtext_muon", "muon_use_all_to_all": True}
_LARGEST_CAPACITY = 64  # that a recipe can state
SWITCH_DEFAULTS: Settings = {
    "opt_type": "adamw",
    "weight_dtype": "float32",
    "grad_dtype": "float32",
    _TILES: 1,
    _STRATEGY: "all_gather",
    "context_parallel_load_balance": True,
    "sparse_matmul": True,
    "capacity_factor": -1.0,
    **dict.fromkeys([*_OFFLOADS, _GATHER_ONCE, "use_ring_of_experts", "use_random_routing"], False),
}


def _spelt(value: str | None, meanings: dict[str, str]) -> str:
    return next(theirs for theirs, ours in meanings.items() if ours == value)


def numerics_settings(job: Job) -> Settings:
    """What changes the trained model, so that advice never touches it."""
    recipe = job.recipe
    settings: Settings = {
        "opt_type": _spelt(recipe.optimizer, _OPTIMIZERS),
        "weight_dtype": _spelt(recipe.master_weights, _WEIGHTS),
        "mu_dtype": _spelt(recipe.optimizer_state, _FLOATS),
        "grad_dtype": _spelt(recipe.gradients, _FLOATS),
    }
    if recipe.optimizer == "muon":  # optax's own Muon gathers every layer's matrices at once
        settings |= _SHARDED_MUON
    if job.model.moe:
        settings |= {
            "use_random_routing": recipe.routing == "balanced",
            "sparse_matmul": not recipe.capacity_factor,
            "capacity_factor": recipe.capacity_factor or -1.0,
        }
    return settings


def switch_settings(job: Job) -> dict[str, Settings]:
    """By key of the recipe, the options of each switch that has an effect in this layout."""
    recipe, layout = job.recipe, job.layout
    exchange = recipe.cp_exchange if layout.cp > 1 else "all-gather"  # it refuses the others at cp 1
    settings: dict[str, Settings] = {
        "loss": {_TILES: LOSS_CHUNKS if recipe.loss == "chunked" else 1},
        "offload": {option: name in (recipe.offload or ()) for option, name in _OFFLOADS.items()},
        "cp_exchange": {_STRATEGY: _spelt(exchange, _EXCHANGES)},
    }
    if "weights" in (recipe.offload or ()):
        settings["offload"]["param_scan_axis"] = 0  # utils/maxtext_utils.py asserts it
    if layout.cp > 1:
        settings["cp_exchange"]["context_parallel_load_balance"] = exchange != "all-to-all"
    if exchange != "all-gather" and job.stack.attention != "naive":
        settings["cp_exchange"]["use_tokamax_splash"] = True
    if layout.pp > 1:
        settings["reduce_each_microbatch"] = {_GATHER_ONCE: not recipe.reduce_each_microbatch}
    if job.model.moe:
        settings["dispatcher"] = {"use_ring_of_experts": recipe.dispatcher == "allgather" and layout.ep > 1}
    return settings


def _read_experts(options: Options, model: Model) -> dict[str, Any]:
    options.accept("use_ring_of_experts", "use_random_routing", "sparse_matmul", "capacity_factor")
    options.accept("load_balance_loss_weight")  # learned routing is priced as balanced by such a loss
    if model.moe is None:
        return {}
    recipe: dict[str, Any] = {
        "dispatcher": "allgather" if options.truth("use_ring_of_experts") else "alltoall",
        "routing": "balanced" if options.truth("use_random_routing") else "learned",
    }
    if not options.truth("sparse_matmul"):
        options.accept("megablox")
        is_unset = (options.text("capacity_factor") or "").startswith("-")
        capacity = 0 if is_unset else options.amount("capacity_factor")
        # Without a capacity, its dense path sends every token through every expert.
        recipe["capacity_factor"] = capacity or min(model.moe.experts / model.moe.top_k, _LARGEST_CAPACITY)
    return recipe


def _read_state(options: Options) -> dict[str, Any]:
    optimizer, master = options.choice("opt_type", _OPTIMIZERS), options.choice("weight_dtype", _WEIGHTS)
    weights = "bf16" if master == "none" else "fp32"
    gradients = options.choice("grad_dtype", _FLOATS)
    # Adam's second moment always has the weights' type. A narrower first one alone is left as not modelled.
    state = weights
    if optimizer != "adamw" or _FLOATS.get(options.peek("mu_dtype") or "", weights) == weights:
        state = options.choice("mu_dtype", {**_FLOATS, "": weights}) or weights
    return {
        "optimizer": optimizer,
        "master_weights": master,
        "optimizer_state": state,
        "gradients": "bf16" if master == "none" else gradients,
        "gradient_traffic": "bf16",
    }


def read_switches(options: Options, model: Model, *, piped: bool) -> dict[str, Any]:
    options.accept("context_parallel_load_balance", _GATHER_ONCE)
    options.accept(*(key for key, value in _SHARDED_MUON.items() if options.peek(key) == text_of(value)))
    if options.truth("parameter_memory_host_offload"):
        options.accept("param_scan_axis")
    return {
        **_read_state(options),
        **_read_experts(options, model),
        "loss": "chunked" if options.count(_TILES) > 1 else "plain",
        "offload": [name for option, name in _OFFLOADS.items() if options.truth(option)],
        "cp_exchange": options.choice(_STRATEGY, _EXCHANGES),
        **({"reduce_each_microbatch": not options.truth(_GATHER_ONCE)} if piped else {}),
    }
