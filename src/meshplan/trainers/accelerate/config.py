"""Accelerate's YAML, the flags of `accelerate launch` and the Trainer's own `fsdp`, read and written."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from meshplan.errors import InputError
from meshplan.launch_files.config_format import Invocation, data_parallel
from meshplan.launch_files.options import Settings, flattened
from meshplan.launch_files.scripts import nodes_of
from meshplan.spec.job import Job
from meshplan.trainers.deepspeed import config as deepspeed
from meshplan.trainers.transformers.arguments import ACCUMULATION, SYNC_EACH_BATCH, Arguments
from meshplan.trainers.transformers.launcher_config import LauncherConfig

KIND, RECOMPUTE = "distributed_type", "fsdp_activation_checkpointing"
RESHARD, STRATEGY, OFFLOAD = "fsdp_reshard_after_forward", "fsdp_sharding_strategy", "fsdp_offload_params"
_EXCHANGE, _FP8_GATHER = "parallelism_config_cp_comm_strategy", "enable_fsdp_float8_all_gather"
_WRAPPING = "fsdp_auto_wrap_policy"
_SIZES = {name: f"parallelism_config_{name}_size" for name in ("dp_replicate", "dp_shard", "tp", "cp")}
# FSDP1's strategies: the ZeRO stage, and whether it shards only within a node. It numbers them 1 to 5.
STRATEGIES = {
    "full_shard": (3, False),
    "shard_grad_op": (2, False),
    "no_shard": (0, False),
    "hybrid_shard": (3, True),
    "hybrid_shard_zero2": (2, True),
}
_SPELT_STRATEGIES = {
    **STRATEGIES,
    **{str(number): meaning for number, meaning in enumerate(STRATEGIES.values(), start=1)},
    **{"true": (3, False), "false": (2, False)},  # FSDP2's switch
}
_EXCHANGES = {"allgather": "all-gather", "alltoall": "ring"}  # torch rotates the keys with all-to-alls
_PRECISIONS = {"no": None, "false": None, "bf16": "bf16", "fp16": "fp16", "fp8": "fp8"}
_KINDS = {"FSDP": "fsdp", "DEEPSPEED": "deepspeed"} | dict.fromkeys(("MULTI_GPU", "NO", "false"), "")
# The configurations that `trl --accelerate_config` knows by name: trl/accelerate_configs/.
_NAMED: dict[str, dict[str, Any]] = {
    "single_gpu": {KIND: "NO", "num_processes": 1},
    "multi_gpu": {KIND: "MULTI_GPU", "num_processes": 8},
    **{f"fsdp{version}": {KIND: "FSDP", "num_processes": 8} for version in (1, 2)},
    **{
        f"zero{stage}": {KIND: "DEEPSPEED", "num_processes": 8, "deepspeed_config": {"zero_stage": stage}}
        for stage in (1, 2, 3)
    },
}


def is_config(document: Mapping[Any, Any]) -> bool:
    return KIND in document


def launches(words: list[str]) -> bool:
    names = [word.rpartition("/")[2] for word in words]
    return ("accelerate", "launch") in pairwise(names) or "accelerate.commands.launch" in names


def add_config(arguments: Arguments, call: Invocation, document: Mapping[Any, Any]) -> None:
    """The launcher merges its sections into one list of options."""
    section = document.get("deepspeed_config")
    for name, value in flattened({key: each for key, each in document.items() if key != "deepspeed_config"}):
        arguments.add_document({name.rpartition(".")[2]: value})
    if document and not arguments.has(KIND):
        raise InputError(f"{KIND} is empty. Use FSDP, DEEPSPEED or MULTI_GPU.")
    arguments.sharded_by = arguments.choice(KIND, _KINDS) or None
    if arguments.sharded_by == "deepspeed" and isinstance(section, dict):
        path = section.get("deepspeed_config_file")
        deepspeed.add_config(arguments, section | (call.open_document(str(path)) if path else {}))


def add_launcher(arguments: Arguments, call: Invocation, words: list[str], script: Arguments) -> None:
    """`words` come before the script's own. `trl` takes the launcher's flags among the script's."""
    flags = Arguments()
    if launches(words):
        start = next(at for at, word in enumerate(words) if word.endswith("launch"))
        flags.add_flags(words[start:-1])
    named = script.peek("--accelerate_config") or ""
    if path := flags.peek("--config_file") or named:
        add_config(arguments, call, _NAMED.get(named) or call.open_document(path))
    for library in ("fsdp", "deepspeed"):
        if flags.present(f"--use_{library}"):
            arguments.sharded_by = library
    if arguments.sharded_by == "deepspeed":
        if json_path := flags.peek("--deepspeed_config_file"):
            deepspeed.add_config(arguments, call.open_document(json_path))
        own = [name for name in deepspeed.RENAMED if flags.has(name) and name != ACCUMULATION]
        deepspeed.add_config(arguments, {name: flags.text(name) for name in own})
        flags.drop(own)
    arguments.accept("--config_file", "--accelerate_config", "--use_fsdp", "--use_deepspeed")
    arguments.absorb(flags)


def precision_of(arguments: Arguments) -> str | None:
    return arguments.choice("mixed_precision", _PRECISIONS)


def is_compiled(arguments: Arguments) -> bool:
    return (arguments.text("dynamo_backend") or "no").lower() not in ("no", "false")


def chips_of(arguments: Arguments, call: Invocation) -> int | None:
    """`num_processes` from the YAML, unless the command or --chips gives the number."""
    arguments.accept("num_processes")
    stated = (
        None if isinstance(call.chips, int) else arguments.whole("num_processes", least=-1, flag="--chips")
    )
    return stated if stated and stated > 0 else None


def trainer_fsdp(arguments: Arguments) -> list[str]:
    """The words of the Trainer's own `fsdp` option, such as full_shard and offload. Empty if it is off."""
    name = arguments.name("fsdp")
    text = " ".join(arguments.words(name) or ["true"]) if arguments.has(name) else ""
    return [word for word in re.findall(r"\w+", text.lower()) if word not in ("false", "none")]


def read_fsdp(arguments: Arguments, call: Invocation, chips: int) -> LauncherConfig:
    tp, cp = (arguments.whole(_SIZES[name]) or 1 for name in ("tp", "cp"))
    dp, words = data_parallel(chips, tp * cp), trainer_fsdp(arguments)
    if unknown := set(words) - {*STRATEGIES, "true", "auto_wrap", "offload"}:
        raise InputError(f"fsdp cannot be {min(unknown)[:60]}. Use one of {', '.join(STRATEGIES)}.")
    stated = [STRATEGIES[word] for word in words if word in STRATEGIES]
    stated += filter(None, (arguments.choice(name, _SPELT_STRATEGIES) for name in (STRATEGY, RESHARD)))
    zero, within_nodes = stated[0] if stated else (3, False)
    copies, shard = arguments.whole(_SIZES["dp_replicate"]) or 1, arguments.whole(_SIZES["dp_shard"])
    if shard and shard * copies not in (1, dp):
        raise InputError(
            f"{_SIZES['dp_shard']} {shard} × {copies} replicas is not dp {dp}. Correct it, or --chips."
        )
    nodes = arguments.whole("num_machines")
    usual_node = call.given.cluster.get("chips_per_node") or min(call.chip.scale_up_domain, 8)
    node = chips // nodes if nodes else usual_node
    arguments.set_defaults(
        {_SIZES["dp_shard"]: dp, RECOMPUTE: False, OFFLOAD: False, RESHARD: True, _EXCHANGE: "allgather"}
        | {_SIZES[name]: 1 for name in ("dp_replicate", "tp", "cp")}
    )
    if zero and (arguments.peek(_WRAPPING) or "").upper() == "NO_WRAP":  # the whole model is gathered at once
        arguments.add_as("unwrapped-layers", arguments.spelled(_WRAPPING), "NO_WRAP")
    offloads = [arguments.truth(OFFLOAD), arguments.truth("fsdp_cpu_offload"), "offload" in words]
    if zero == 2 and any(offloads):
        arguments.add_as(
            "gathered-weights", "offload without resharding,", "which keeps the weights on the chip"
        )
    recipe = {
        "reduce_each_microbatch": arguments.is_on(SYNC_EACH_BATCH) and zero > 0,
        "cp_exchange": arguments.choice(_EXCHANGE, _EXCHANGES),
        **({"loss_parallel": False} if tp > 1 else {}),
    }
    if precision_of(arguments) == "fp8":
        by_torchao = (arguments.text("backend") or arguments.text("fp8_backend") or "ao").lower() == "ao"
        recipe["fp8_weights"] = by_torchao and (
            arguments.truth(_FP8_GATHER) or not arguments.has(_FP8_GATHER)
        )
    return LauncherConfig(
        chips,
        {"tp": tp, "cp": cp, "etp": tp, "sp": False, "zero": zero}
        | {"shard": max(min(node, dp) if within_nodes else dp // copies, 1)},
        recipe,
        offload=("optimizer", "weights") * any(offloads)
        + ("activations",) * arguments.truth(f"{RECOMPUTE}_offload"),
        recomputes=arguments.truth(RECOMPUTE),
    )


def fsdp_settings(job: Job) -> Settings:
    """The layout and the switches, as FSDP2 has them."""
    layout = job.layout
    sizes = {
        "dp_replicate": layout.dp // layout.shard,
        "dp_shard": layout.shard,
        "tp": layout.tp,
        "cp": layout.cp,
    }
    exchange = next((name for name, ours in _EXCHANGES.items() if ours == job.recipe.cp_exchange), None)
    return {
        RESHARD: layout.zero == 3,
        OFFLOAD: "weights" in (job.recipe.offload or ()),
        **{key: sizes[name] for name, key in _SIZES.items()},
        _EXCHANGE: exchange if layout.cp > 1 else "allgather",
    }


def config_of(job: Job, *, sharded: bool, recomputes: bool, mixed_precision: str) -> dict[str, Any]:
    fp8 = mixed_precision == "fp8"
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        KIND: "FSDP" if sharded else "MULTI_GPU" if job.cluster.chips > 1 else "NO",
        "num_machines": nodes_of(job)[0],
        "num_processes": job.cluster.chips,
        "mixed_precision": mixed_precision,
        **({"fp8_config": {"backend": "AO", _FP8_GATHER: bool(job.recipe.fp8_weights)}} if fp8 else {}),
    }
    if not sharded:
        return config
    settings = fsdp_settings(job)
    config["fsdp_config"] = {
        "fsdp_version": 2,
        _WRAPPING: "TRANSFORMER_BASED_WRAP",
        "fsdp_state_dict_type": "FULL_STATE_DICT",
        # Accelerate refuses this together with torchao's fp8.
        "fsdp_cpu_ram_efficient_loading": not fp8 and job.layout.tp == 1,
        RECOMPUTE: recomputes,
        **{key: settings.pop(key) for key in (RESHARD, OFFLOAD)},
    }
    return config | ({"parallelism_config": settings} if job.cluster.chips > 1 else {})
