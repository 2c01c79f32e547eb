"""The options that set a job's layout and switches, as a launch of a transformers model spells them."""

import json
from typing import Any

from meshplan.launch_files.options import Options, Settings, flattened, nested
from meshplan.spec.job import Job
from meshplan.trainers.accelerate import config as accelerate
from meshplan.trainers.deepspeed import config as deepspeed
from meshplan.trainers.transformers.arguments import (
    ACCUMULATION,
    CHECKPOINT_OFFLOAD,
    CHECKPOINTING,
    EARLY_TRL,
    EVERY_N_LAYERS,
    LIGER,
    LIGER_LAYERS,
    LIGER_LOSS,
    MICRO_BATCH,
    SYNC_EACH_BATCH,
    TRAINER,
    TRL,
    Arguments,
)
from meshplan.trainers.transformers.gather import TABLES


def library_of(job: Job) -> str | None:
    """The library that shards the job: fsdp, deepspeed or None. The job's recipe must be filled in."""
    layout, framework = job.layout, job.stack.framework
    if framework == "fsdp":
        offloads = {"optimizer", "weights"} & set(job.recipe.offload or ())
        return "fsdp" if layout.zero and (layout.shard * layout.cp > 1 or offloads) else None
    return "deepspeed" if framework == "deepspeed" else job.recipe.sharded_by


def recomputes_by_fsdp(job: Job) -> bool:
    """Whether FSDP does the activation checkpointing. It can only wrap every layer, and not with tp."""
    whole = job.layout.recompute == "full" and job.recipe.recompute_layers in (None, job.model.layers)
    return whole and library_of(job) == "fsdp" and job.layout.tp == 1


def every_n_layers(job: Job) -> int:
    layers, recomputed = job.model.layers, job.recipe.recompute_layers or job.model.layers
    return -(-layers // recomputed)


def as_flags(settings: Settings) -> Settings:
    """Keys of one table become one flag that holds JSON. Switches get a value, as some are on by default."""
    flags = nested({name: value for name, value in settings.items() if value is not None or "." not in name})
    return {
        f"--{name}": json.dumps(value) if isinstance(value, dict | bool) else value
        for name, value in flags.items()
    }


def _switches(job: Job, arguments: Arguments, *, by_fsdp: bool) -> dict[str, Any]:
    """The job's switches, by key of SPELLINGS. Options that the script may not have are left out."""
    recipe, script, full = job.recipe, arguments.script, job.layout.recompute == "full"
    offloads, chunked = "activations" in (recipe.offload or ()), recipe.loss == "chunked"
    switches: dict[str, Any] = {CHECKPOINTING: full and not by_fsdp}
    if script in (TRL, EARLY_TRL) or arguments.states("activation_offloading"):
        switches["activation_offloading"] = offloads
    if "activation_offloading" not in switches or arguments.is_on(CHECKPOINT_OFFLOAD):
        switches[CHECKPOINT_OFFLOAD] = offloads
    if arguments.states("chunked_loss"):
        switches["chunked_loss"] = chunked
    fused = bool(recipe.fused_kernels) and not job.stack.compile
    liger_loss = chunked and not switches.get("chunked_loss", arguments.is_on("chunked_loss"))
    switches[LIGER] = fused or liger_loss
    if switches[LIGER] and not arguments.as_flags:  # no flag takes Liger's table
        switches |= {LIGER_LAYERS: fused} | ({LIGER_LOSS: liger_loss} if liger_loss or not chunked else {})
    if library_of(job) == "fsdp" and job.microbatches > 1:
        switches[SYNC_EACH_BATCH] = bool(recipe.reduce_each_microbatch)
    return switches


def _fsdp_settings(job: Job, arguments: Arguments) -> Settings:
    """FSDP1 and the Trainer's --fsdp name a strategy, such as full_shard. FSDP2 takes sizes instead."""
    layout, settings = job.layout, accelerate.fsdp_settings(job)
    stage = 2 if layout.zero == 1 else layout.zero  # FSDP has no stage 1, and this is the nearest
    meaning = stage, stage > 0 and layout.shard < layout.dp
    strategy = next(name for name, each in accelerate.STRATEGIES.items() if each == meaning)
    words = accelerate.trainer_fsdp(arguments)
    if words or not arguments.has(accelerate.KIND):
        offload = ["offload"] * settings[accelerate.OFFLOAD]
        wanted = [strategy, *offload, "auto_wrap"]
        same = set(wanted) == {*("full_shard" if word == "true" else word for word in words), "auto_wrap"}
        return {} if same else {_spelt(arguments, arguments.name("fsdp")): " ".join(wanted)}
    named = [
        key
        for key in (accelerate.STRATEGY, accelerate.RESHARD)
        if "shard" in (arguments.peek(key) or "").lower()
    ]
    if named or arguments.has(accelerate.STRATEGY):
        return {
            (named or [accelerate.STRATEGY])[0]: strategy.upper(),
            accelerate.OFFLOAD: settings[accelerate.OFFLOAD],
        }
    return settings


def _spelt(arguments: Arguments, name: str) -> str:
    return f"--{name}" if arguments.as_flags else name


def settings_for(job: Job, arguments: Options) -> Settings:
    """The options that set the job. The script's own switches are listed only if they must change."""
    assert isinstance(arguments, Arguments)
    library, layout = library_of(job), job.layout
    settings: Settings = {}
    if library == "deepspeed":
        settings = deepspeed.settings_of(job)
        if arguments.has(deepspeed.BATCH):
            settings[deepspeed.BATCH] = job.workload.global_batch
    elif library == "fsdp":
        settings = _fsdp_settings(job, arguments)
    elif accelerate.trainer_fsdp(arguments):
        settings[_spelt(arguments, arguments.name("fsdp"))] = None
    if arguments.has(accelerate.KIND) and library != arguments.sharded_by:
        settings[accelerate.KIND] = (library or "multi_gpu").upper()
    in_yaml = arguments.has(accelerate.KIND) and not arguments.is_on(CHECKPOINTING)
    by_fsdp = recomputes_by_fsdp(job) and (in_yaml or arguments.truth(accelerate.RECOMPUTE))
    if library == "fsdp" and (by_fsdp or arguments.has(accelerate.RECOMPUTE)):
        settings[accelerate.RECOMPUTE] = by_fsdp
    changed: Settings = {
        arguments.name(key): on
        for key, on in _switches(job, arguments, by_fsdp=by_fsdp).items()
        if arguments.is_on(key) != on
    }
    checkpointing = arguments.name(CHECKPOINTING)
    if changed.get(checkpointing) is False and arguments.script is TRAINER and arguments.as_flags:
        changed[checkpointing] = None  # remove it: a user's own parser may not take `false`
    if (arguments.number(EVERY_N_LAYERS) or 1) != every_n_layers(job):
        changed[arguments.name(EVERY_N_LAYERS)] = every_n_layers(job)
    changed |= {
        arguments.name(MICRO_BATCH): layout.micro_batch,
        arguments.name(ACCUMULATION): job.microbatches,
    }
    return settings | (as_flags(_with_kept_keys(arguments, changed)) if arguments.as_flags else changed)


def _with_kept_keys(arguments: Arguments, changed: Settings) -> Settings:
    """A flag that holds JSON is replaced whole, so its other keys are written again."""
    kept: Settings = {}
    for table in TABLES:
        text = (arguments.peek(table) or "").strip()
        if text.startswith("{") and any(name.startswith(f"{table}.") for name in changed):
            kept |= dict(flattened(json.loads(text), f"{table}."))
    return kept | changed
