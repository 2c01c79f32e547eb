"""DeepSpeed's JSON, read and written. Paths are under deepspeed/runtime/."""

from collections.abc import Mapping
from typing import Any

from meshplan.errors import InputError
from meshplan.launch_files.config_format import Invocation, data_parallel
from meshplan.launch_files.options import Settings, flattened, nested
from meshplan.spec.job import Job
from meshplan.trainers.deepspeed.buffer_sizes import accept_usual_sizes
from meshplan.trainers.transformers.arguments import ACCUMULATION, MICRO_BATCH, Arguments
from meshplan.trainers.transformers.launcher_config import LauncherConfig

BATCH, _MICRO_BATCH = "train_batch_size", "train_micro_batch_size_per_gpu"
STAGE, OVERLAP = "zero_optimization.stage", "zero_optimization.overlap_comm"
OFFLOADS = {
    "optimizer": "zero_optimization.offload_optimizer.device",
    "weights": "zero_optimization.offload_param.device",
}
# The script has a flag of the same name as this key of the JSON, so the key is stored with a prefix.
_ACCUMULATION = f"config.{ACCUMULATION}"
_NO_MASTER, _HALF_STATE = "bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"
_GRADIENTS, _TRAFFIC = "data_types.grad_accum_dtype", "communication_data_type"
# The names that Accelerate and older releases use.
RENAMED = {
    "zero_stage": STAGE,
    ACCUMULATION: _ACCUMULATION,
    "offload_optimizer_device": OFFLOADS["optimizer"],
    "offload_param_device": OFFLOADS["weights"],
    "bfloat16.enabled": "bf16.enabled",
}
_TYPES = {"fp32": "fp32", "float32": "fp32"} | dict.fromkeys(("bf16", "bfp16", "bfloat16", "fp16"), "bf16")
_DEVICES = {"cpu": True, "nvme": True, "none": False}
_OPTIMIZERS = {
    **dict.fromkeys(("adam", "adamw", "fusedadam", "cpuadam", "deepspeedcpuadam"), "adamw"),
    **{name: name for name in ("lion", "muon", "sgd")},
}


def is_config(document: Mapping[Any, Any]) -> bool:
    return not {"zero_optimization", BATCH, _MICRO_BATCH}.isdisjoint(document)


def add_config(arguments: Arguments, document: Mapping[Any, Any]) -> None:
    """Add the JSON's keys. One whose value is "auto" is skipped, as the script's flags decide it."""
    arguments.sharded_by = "deepspeed"
    for name, value in flattened(document):
        if value is not None and str(value).strip().lower() != "auto":
            arguments.add_as(RENAMED.get(name, name), name, value)


def _agreed(arguments: Arguments, key: str, script_key: str) -> int | None:
    """A number that the JSON or the script may give. If both do, they must agree."""
    flag = arguments.name(script_key)
    stated = [name for name in (key, flag) if arguments.has(name)]
    values = {arguments.whole(name) for name in stated}
    if len(values) > 1:
        raise InputError(
            f"{arguments.spelled(key)} and {arguments.spelled(flag)} disagree. "
            'Make them equal, or the first "auto".'
        )
    if stated == [key]:  # advice changes it where it already stands
        arguments.optional += [flag, f"--{flag}"]
    elif key not in stated and (stated or arguments.as_flags):
        arguments.optional.append(key)
    return values.pop() if values else None


def read_config(arguments: Arguments, call: Invocation, chips: int | None) -> LauncherConfig:
    """`chips` is the number of processes in an Accelerate YAML, if there is one."""
    micro_batch = _agreed(arguments, _MICRO_BATCH, MICRO_BATCH)
    accumulation, batch = _agreed(arguments, _ACCUMULATION, ACCUMULATION), arguments.whole(BATCH)
    tp = arguments.whole("tensor_parallel.autotp_size", least=0) or 1
    cp = arguments.whole("parallelism_config_sp_size") or arguments.whole("sequence_parallel_size") or 1
    each = micro_batch * accumulation if micro_batch and accumulation else None
    chips = call.chip_count(chips or (batch // each * tp * cp if batch and each else None) or None)
    dp = data_parallel(chips, tp * cp)
    if batch and each and batch != dp * each and not call.given.batch:
        raise InputError(
            f"{BATCH} is {batch}, but {dp} {'chips' if dp == chips else 'replicas'} × {micro_batch} "
            f"sequences × {accumulation} steps is {dp * each}. Correct it, or --chips."
        )
    zero = arguments.whole(STAGE, least=0) or 0
    arguments.set_defaults({STAGE: 0, OVERLAP: zero == 3} | dict.fromkeys(OFFLOADS.values(), "none"))
    arguments.notes += accept_usual_sizes(arguments, zero)
    group = arguments.whole("zero_optimization.mics_shard_size", least=-1) or -1
    layout = {"zero": zero, "tp": tp, "etp": tp, "cp": cp, "sp": False}
    if group > 0:
        layout["shard"] = group
    offload = [name for name, key in OFFLOADS.items() if arguments.choice(key, _DEVICES)]
    offload += ["optimizer"] * arguments.truth("zero_optimization.cpu_offload")
    enabled = [name for name in ("bf16", "fp16") if arguments.truth(f"{name}.enabled")]
    return LauncherConfig(
        chips,
        layout,
        _recipe(arguments, zero) | ({"cp_exchange": "all-to-all"} if cp > 1 else {}),
        # zero/config.py: the weights leave the chip only at stage 3, and the optimizer from stage 1.
        offload=tuple(name for name in offload if zero >= (3 if name == "weights" else 1)),
        precision=enabled[0] if enabled else "fp32" if arguments.has("bf16.enabled") else None,
        micro_batch=micro_batch or (batch and batch // (dp * (accumulation or 1))) or None,
        global_batch=batch,
        accumulation=accumulation,
        dp_overlap=arguments.truth(OVERLAP),
    )


def _recipe(arguments: Arguments, zero: int) -> dict[str, Any]:
    recipe = {
        "master_weights": "none" if arguments.truth(_NO_MASTER) else "fp32",
        "optimizer_state": "bf16" if arguments.truth(_HALF_STATE) else "fp32",
        "gradients": arguments.choice(_GRADIENTS, _TYPES) or "bf16",
        "gradient_traffic": arguments.choice(_TRAFFIC, _TYPES) or "bf16",
        "reduce_each_microbatch": zero >= 2,
    }
    if optimizer := _OPTIMIZERS.get((arguments.peek("optimizer.type") or "").lower()):
        arguments.accept("optimizer.type")
        recipe["optimizer"] = optimizer
    return recipe


def settings_of(job: Job) -> Settings:
    """The layout and the switches."""
    offload = job.recipe.offload or ()
    return {
        STAGE: job.layout.zero,
        OVERLAP: job.stack.dp_overlap,
        _MICRO_BATCH: job.layout.micro_batch,
        _ACCUMULATION: job.microbatches,
        **{key: "cpu" if name in offload else "none" for name, key in OFFLOADS.items()},
    }


def config_of(job: Job) -> dict[str, Any]:
    recipe, precision = job.recipe, job.workload.precision
    settings = {BATCH: job.workload.global_batch, **settings_of(job), "gradient_clipping": "auto"}
    settings |= {f"{name}.enabled": precision == name for name in ("bf16", "fp16")}
    settings |= {
        _NO_MASTER: recipe.master_weights == "none" or None,
        _HALF_STATE: recipe.optimizer_state == "bf16" or None,
        _GRADIENTS: "fp32" if recipe.gradients == "fp32" else None,
        _TRAFFIC: "fp32" if recipe.gradient_traffic == "fp32" else precision,
        "zero_optimization.stage3_gather_16bit_weights_on_model_save": job.layout.zero == 3 or None,
    }
    for name, key in OFFLOADS.items():
        offloaded = name in (recipe.offload or ())
        settings |= {key.replace("device", "pin_memory"): True} if offloaded else {key: None}
    return nested(
        {name.removeprefix("config."): value for name, value in settings.items() if value is not None}
    )
