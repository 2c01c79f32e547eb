"""torchtune. Paths are in torchtune 0.6.1; the keys that came after that release are read too."""

import re
from typing import Any

from meshplan.catalog.models import model_named, model_names
from meshplan.errors import InputError, shown
from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.options import Settings, key_of
from meshplan.launch_files.shell.unknown import readable
from meshplan.spec.job import Job
from meshplan.trainers.accelerate import config as accelerate
from meshplan.trainers.transformers import arguments as keys
from meshplan.trainers.transformers.front_ends import common, sharding, sources
from meshplan.trainers.transformers.front_ends.front_end import FrontEnd
from meshplan.trainers.transformers.front_ends.translation import Translation
from meshplan.trainers.transformers.other_training import method_named

_BUILDER, _LOSS, _OPTIMIZER = (f"{part}._component_" for part in ("model", "loss", "optimizer"))
_RECOMPUTE, _OFFLOAD = "enable_activation_checkpointing", "enable_activation_offloading"
_RESHARD, _FSDP_OFFLOAD = "fsdp_reshard_after_forward", "fsdp_cpu_offload"
# recipes/{full,lora}_finetune_*.py and models/*/_model_builders.py
_SCRIPT = keys.Script(
    "torchtune",
    defaults={"lora_r": 8},
    spellings={
        common.MODEL: (_BUILDER,),
        "max_length": ("tokenizer.max_seq_len", "dataset.max_seq_len"),
        keys.MICRO_BATCH: ("batch_size",),
        "packing": ("dataset.packed",),
        "optim": (_OPTIMIZER,),
        "torch_compile": ("compile", "compile.model"),
        "activation_offloading": (_OFFLOAD,),
        "lora_r": ("model.lora_rank",),
    },
)
# Builders whose names differ from the preset's by more than punctuation.
_PRESETS = {
    **{f"qwen2_{size.replace('.', '_')}": f"qwen2.5-{size}" for size in ("0.5b", "1.5b", "7b")},
    **{"phi4_14b": "phi-4", "qwen3_moe_30b_a3b": "qwen3-30b-a3b", "qwen3_moe_235b_a22b": "qwen3-235b-a22b"},
    **{"llama4_scout_17b_16e": "llama-4-scout", "llama4_maverick_17b_128e": "llama-4-maverick"},
    **{f"code_llama2_{size}b": f"codellama-{size}b" for size in (7, 13, 70)},
}
# By class name in lower case, the Trainer's name for it. bitsandbytes' AdamW keeps fp32 moments.
_OPTIMIZERS = {
    **dict.fromkeys(("adamw", "adam", "_adamw"), "adamw_torch"),
    **dict.fromkeys(("adamw8bit", "adam8bit", "adamwfp8"), "adamw_8bit"),
    **dict.fromkeys(("pagedadamw8bit", "pagedadam8bit"), "paged_adamw_8bit"),
    **dict.fromkeys(("pagedadamw", "pagedadam", "pagedadamw32bit"), "paged_adamw_32bit"),
    **{"adamw4bit": "adamw_torch_4bit", "lion": "lion_32bit", "lion8bit": "lion_8bit"},
    **{"cpuoffloadoptimizer": "adamw_torch", "sgd": "sgd", "adafactor": "adafactor", "muon": "muon"},
}
_CHUNKED_LOSSES = ("CEWithChunkedOutputLoss", "LinearCrossEntropyLoss", "LigerLinearCrossEntropy")
_OTHER_TRAINING = {
    "teacher_model._component_": "distillation",
    "policy_model._component_": "PPO training",
    "grpo_samples": "GRPO training",
}
_SIZEABLE = 0.1  # of a chip's memory


def _arguments_at(names: list[str]) -> int | None:
    """The place of --config, in `tune run` of any recipe that trains."""
    runs = next((at for at in range(len(names)) if names[at : at + 2] == ["tune", "run"]), None)
    config = next((at for at, name in enumerate(names) if name.partition("=")[0] == "--config"), None)
    if runs is None or config is None:
        return None
    return None if re.match(r"generate|eleuther_eval|quantize", names[config - 1]) else config


def _owns(document: dict[Any, Any]) -> bool:
    parts = (document.get(name) for name in ("model", "policy_model"))
    return any(isinstance(part, dict) and "_component_" in part for part in parts)


def _translate(arguments: Translation, call: Invocation, at: int) -> Invocation:
    recipe = call.words[at - 1] if at else ""
    words = call.words[at:]
    if words and words[0].startswith("--config"):
        words = [*words[0].split("=", 1)[1:], *words[1:]]
    sources.add_configuration(arguments, call, 0, _found(call, words[0]) if words else None)
    sources.add_overrides(arguments, words[1:])
    sources.follow_references(arguments)
    _refuse_other_training(arguments, recipe)
    # _cli/run.py starts one process unless torchrun's options come before the recipe.
    if at and ("single_device" in recipe or call.words[at - 2] == "run"):
        call = sources.with_processes(arguments, call, 1, None)
    builder = _model(arguments)
    # training/precision.py: everything is held in `dtype`, adapters and moments too, and nothing is autocast.
    precision = "fp8" if arguments.is_on("enable_fp8_training") else arguments.word("dtype") or "fp32"
    common.set_precision(arguments, call, precision, autocast=False)
    arguments.imply({"adapter_dtype": arguments.word("dtype")})
    _optimizer(arguments, full=not _adapters(arguments, builder))
    _sharding(arguments, call)
    _recomputation(arguments)
    _loss(arguments, call)
    if not (arguments.states("max_length") or call.given.seq_len):
        raise InputError(
            "tokenizer.max_seq_len is null, so the data decides it. Pass --seq-len with the longest sequence."
        )
    common.note_padding(arguments, packed=arguments.is_on("packing"))
    return call


def _found(call: Invocation, path: str) -> str:
    """A name without a suffix is one of torchtune's own files, which differ from release to release."""
    places = (path, f"{path}.yaml", f"recipes/configs/{path}.yaml")
    found = next(filter(None, (sources.nearby(call, place) for place in places)), None)
    if found or sources.is_document(path) or not re.fullmatch(r"[\w./-]+", path):
        return found or path
    raise InputError(
        f"it names torchtune's own configuration {shown(readable(path), 200)}. Copy that beside this script, "
        f"with: tune cp {path[:200]} {path.rpartition('/')[2][:100]}.yaml"
    )


def _refuse_other_training(arguments: Translation, recipe: str) -> None:
    common.refuse_if_set(arguments, _OTHER_TRAINING)
    loss, builder = (arguments.text(name) or "" for name in (_LOSS, _BUILDER))
    for sign in (loss.rpartition(".")[2], recipe.rpartition("/")[2], builder):
        if method := method_named(sign.removesuffix("Loss")):
            raise common.refuse(f"{method} training", sign)
    if "vision" in builder:
        raise common.refuse("training with a vision tower", builder)
    if "classifier" in builder:
        raise common.refuse("the training of a classifier", builder)
    if not arguments.has(_OPTIMIZER):
        raise common.refuse("a file for generation, evaluation or quantisation", "no optimizer")


def _model(arguments: Translation) -> str:
    """Finds the preset, and returns the builder's name."""
    builder = (arguments.text(_BUILDER) or "").rpartition(".")[2]
    name = re.sub(r"^q?lora_|_(base|instruct)$", "", builder)
    by_letters = {re.sub(r"[-.]", "", each): each for each in model_names()}
    arguments.imply({common.MODEL: _PRESETS.get(name) or by_letters.get(name.replace("_", "")) or "unknown"})
    return builder


def _adapters(arguments: Translation, builder: str) -> bool:
    """Returns whether there are any."""
    lora = "lora_" in builder or arguments.has("model.lora_attn_modules")
    if arguments.word("model.encoder_trainable") not in ("", "frozen", "false"):
        arguments.list_unmodelled(
            "costs", "model.encoder_trainable", arguments.written("model.encoder_trainable")
        )
    lora = lora and arguments.word("model.decoder_trainable") != "full"
    targets = [arguments.text("model.lora_attn_modules") or ""]
    targets += ["gate_proj up_proj down_proj"] * arguments.is_on("model.apply_lora_to_mlp")
    targets += ["lm_head"] * arguments.is_on("model.apply_lora_to_output")
    common.set_targets(arguments, " ".join(targets))
    arguments.set_defaults({"model.quantize_base": builder.startswith("qlora")})
    arguments.imply({"use_peft": lora, "load_in_4bit": arguments.is_on("model.quantize_base")})
    arguments.imply({"lora_dropout": arguments.text("model.lora_dropout")})
    return lora


def _optimizer(arguments: Translation, *, full: bool) -> None:
    component = arguments.word("optim")
    name = component.rpartition(".")[2]
    common.set_optimizer(arguments, _OPTIMIZERS.get(name, component), full=full)
    if component.startswith("bitsandbytes") and _OPTIMIZERS.get(name) == "adamw_torch":
        arguments.recipe["optimizer_state"] = "fp32"
    if name == "cpuoffloadoptimizer":
        arguments.recipe["offload"] = ("optimizer", *["activations"] * arguments.is_on(_OFFLOAD))


def _sharding(arguments: Translation, call: Invocation) -> None:
    """training/_distributed.py: the distributed recipes all use FSDP2, and reduce after each microbatch."""
    arguments.set_defaults({_RESHARD: True, _FSDP_OFFLOAD: False})
    offloads, reshards = arguments.is_on(_FSDP_OFFLOAD), arguments.is_on(_RESHARD)
    shard = arguments.whole("data_parallel_shard_dim", least=-1) or -1
    copies = arguments.number("data_parallel_replicate_dim") or 1
    tp, cp = arguments.number("tensor_parallel_dim"), arguments.number("context_parallel_dim")
    rotation = arguments.word("context_parallel_rotate_method")
    arguments.imply({"fsdp": call.chips != 1 or offloads or None, keys.SYNC_EACH_BATCH: True})
    arguments.imply({accelerate.OFFLOAD: offloads, accelerate.RESHARD: reshards})
    arguments.imply({"parallelism_config_dp_replicate_size": copies})
    if shard > 0:
        arguments.imply({"parallelism_config_dp_shard_size": shard})
        arguments.spellings["parallelism-config-dp-shard-size"] = "data_parallel_shard_dim"
    sharding.split(arguments, tp=tp, cp=cp, exchange="ring" if rotation == "alltoall" else "all-gather")
    if arguments.is_on("enable_loss_parallel") and (tp or 1) > 1:
        arguments.recipe["loss_parallel"] = True


def _recomputation(arguments: Translation) -> None:
    """recipes/full_finetune_distributed.py follows `ac_mode` or the switch, and with both it does nothing."""
    arguments.set_defaults({_RECOMPUTE: False})
    switched = arguments.is_on(_RECOMPUTE)
    mode, option = arguments.word("ac_mode"), arguments.word("ac_option")
    recomputes = (not switched and mode in ("full", "selective")) if mode else switched
    every = int(option[:9]) if mode == "selective" and option.isdecimal() else None
    arguments.imply({keys.CHECKPOINTING: recomputes, keys.EVERY_N_LAYERS: every or None})


def _loss(arguments: Translation, call: Invocation) -> None:
    """modules/loss/: uncompiled, autograd still keeps every chunk's log-probabilities, in fp32."""
    name = (arguments.text(_LOSS) or "").rpartition(".")[2]
    arguments.imply({keys.LIGER: False, "chunked_loss": name in _CHUNKED_LOSSES})
    if name not in (*_CHUNKED_LOSSES, "CrossEntropyLoss", ""):
        arguments.add_as("unknown-loss", _LOSS, name)
    preset = arguments.peek(_BUILDER) or ""
    model = call.given.model or (model_named(preset) if preset in model_names() else None)
    if name not in _CHUNKED_LOSSES[:2] or not model or arguments.is_on("torch_compile"):
        return
    length = call.given.seq_len or arguments.number("max_length") or 0
    kept = 4 * model.vocab * length * (call.given.micro_batch or arguments.number(keys.MICRO_BATCH) or 0)
    arguments.notes.append(
        f"Without `compile`, its chunked loss keeps up to {kept / 2**30:.1f} GiB of log-probabilities, "
        "which are not counted."
    )
    if kept > _SIZEABLE * call.chip.hbm_bytes:
        arguments.list_unmodelled("costs", _LOSS, f"{name} without compile")


def _switches(job: Job, arguments: Translation) -> Settings:
    settings: Settings = {} if arguments.has("ac_mode") else {_RECOMPUTE: job.layout.recompute == "full"}
    if arguments.sharded_by == "fsdp":
        wanted = {_RESHARD: job.layout.zero == 3, _FSDP_OFFLOAD: "weights" in (job.recipe.offload or ())}
        for name, on in wanted.items():
            if arguments.has(name):
                settings[name] = on
            elif arguments.is_on(name) != on:
                # Under its own name, a new key would be taken for Accelerate's, and find no place here.
                arguments.spellings[key_of(f"own_{name}")] = name
                settings[f"own_{name}"] = on
    if "activations" in (job.recipe.offload or ()) and job.layout.recompute == "full":
        settings[_OFFLOAD] = True
    return settings


FRONT_END = FrontEnd("torchtune", _SCRIPT, _arguments_at, _owns, _translate, _switches)
