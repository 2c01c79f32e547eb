"""LLaMA-Factory. Paths are in llamafactory 0.9.5."""

from typing import Any

from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.launchers import visible_chips
from meshplan.launch_files.options import Settings, key_of
from meshplan.launch_files.programs import configuration_named
from meshplan.spec.job import Job
from meshplan.trainers.transformers import arguments as keys
from meshplan.trainers.transformers.front_ends import common, sharding, sources
from meshplan.trainers.transformers.front_ends.front_end import FrontEnd
from meshplan.trainers.transformers.front_ends.sharding import Zero
from meshplan.trainers.transformers.front_ends.translation import Translation

# hparams/{data,finetuning,model}_args.py, over the Trainer's own arguments
_SCRIPT = keys.Script(
    "LLaMA-Factory",
    defaults={"max_length": 2048, keys.MICRO_BATCH: 8, "finetuning_type": "lora", "lora_r": 8},
    spellings={
        "max_length": ("cutoff_len", "max_seq_length", "model_max_length"),
        "lora_r": ("lora_rank",),
        "lora_target_modules": ("lora_target",),
        keys.LIGER: ("enable_liger_kernel", "use_liger_kernel"),
    },
)
PROGRAMS = ("llamafactory-cli", "lmf", "llamafactory.cli")
# examples/deepspeed/
SHIPPED = {
    **{f"ds_z{stage}_config.json": Zero(stage) for stage in (0, 2, 3)},
    "ds_z2_offload_config.json": Zero(2, ("optimizer",)),
    "ds_z3_offload_config.json": Zero(3, ("optimizer", "weights")),
}
_NO_RECOMPUTE, _OFFLOADED_RECOMPUTE = "disable_gradient_checkpointing", "use_unsloth_gc"
_OTHER_TRAINING = {
    "use_kt": "training on the host's CPUs with KTransformers",
    "use_hyper_parallel": "training with HyperParallel",
    "use_asft_loss": "training against a reference model",
    **dict.fromkeys(("visual_inputs", "train_mm_proj_only"), "training with a vision tower"),
}


def _arguments_at(names: list[str]) -> int | None:
    """Its repository also has src/train.py, which is known by the options that follow it."""
    flags = {key_of(name.partition("=")[0]) for name in names if name.startswith("--")}
    telling = "finetuning-type" in flags or {"stage", "template"} <= flags
    for at, (name, following) in enumerate(zip(names, [*names[1:], ""], strict=False)):
        if name in PROGRAMS and following == "train":
            return at + 2
        if name.endswith(".py") and telling:
            return at + 1
    return None


def _owns(document: dict[Any, Any]) -> bool:
    telling = {"finetuning_type", "cutoff_len", "template"}
    return common.MODEL in document and not telling.isdisjoint(document)


def gather(arguments: Translation, call: Invocation, at: int) -> Invocation:
    """hparams/parser.py, read_args; launcher.py starts a process for every visible GPU."""
    words = call.words[at:]
    positional = words[0] if words and not words[0].startswith("--") else None
    sources.add_configuration(arguments, call, at, positional or configuration_named(call.words))
    if positional:
        sources.add_overrides(arguments, words[1:])
    else:
        arguments.add_flags(words)
    if call.variables.get("USE_RAY") or arguments.has("ray_num_workers"):
        return sources.with_processes(arguments, call, arguments.number("ray_num_workers") or 1, None)
    if at < 2 or call.words[at - 1] not in ("train", "sft"):
        return call
    return sources.sized_by_environment(arguments, call, call.variables, visible_chips(call.variables))


def _translate(arguments: Translation, call: Invocation, at: int) -> Invocation:
    call = gather(arguments, call, at)
    _refuse_other_uses(arguments, call)
    sharding.expand_tables(arguments, call, SHIPPED)
    price_freezing_as_full(arguments)
    full = arguments.word("finetuning_type") == "full"
    _precision(arguments, call, full=full)
    common.set_targets(arguments, arguments.written("lora_target_modules") or "all")
    common.set_optimizer(
        arguments, "muon" if arguments.is_on("use_muon") else arguments.word("optim"), full=full
    )
    # model/model_utils/checkpointing.py recomputes unless it is told not to.
    arguments.set_defaults({_NO_RECOMPUTE: False, _OFFLOADED_RECOMPUTE: False})
    recomputes = (not arguments.is_on(_NO_RECOMPUTE)) | arguments.is_on(keys.CHECKPOINTING)
    arguments.imply(
        {keys.CHECKPOINTING: recomputes, keys.CHECKPOINT_OFFLOAD: arguments.is_on(_OFFLOADED_RECOMPUTE)}
    )
    if arguments.word("flash_attn") in ("disabled", "off"):
        arguments.imply({"attn_implementation": "eager"})
    packed = arguments.is_on("packing") or arguments.is_on("neat_packing") or arguments.word("stage") == "pt"
    common.note_padding(arguments, packed=packed)
    return call


def price_freezing_as_full(arguments: Translation) -> None:
    if arguments.word("finetuning_type") == "freeze":
        arguments.list_unmodelled("saves", arguments.name("finetuning_type"), "freeze")
        arguments.imply({"finetuning_type": "full"})


def _refuse_other_uses(arguments: Translation, call: Invocation) -> None:
    common.refuse_if_set(arguments, _OTHER_TRAINING)
    if (
        arguments.is_on("use_mca")
        or call.variables.get("USE_MCA")
        or arguments.has("tensor_model_parallel_size")
    ):
        raise common.refuse("training through LLaMA-Factory's Megatron adapter", "that adapter's options")
    if call.document and not any(map(arguments.has, ("stage", "dataset", "tokenized_path", "do_train"))):
        raise common.refuse("a file for export or inference", "no stage and no dataset")
    if not arguments.is_on("do_train") and any(map(arguments.is_on, ("do_predict", "do_eval"))):
        raise common.refuse("an evaluation", "no do_train")


def _precision(arguments: Translation, call: Invocation, *, full: bool) -> None:
    """model/adapter.py, init_adapter: what is trained is cast to fp32, unless it is told otherwise."""
    flagged = [name for name in ("bf16", "fp16") if arguments.is_on(name)]
    pure = arguments.is_on("pure_bf16")
    upcast = full and not pure and (arguments.peek("use_badam") or "").lower() not in ("true", "1")
    unflagged = "fp32" if upcast or (arguments.sharded_by == "deepspeed" and not pure) else "bf16"
    precision = next(iter(flagged), unflagged)
    if arguments.is_on("fp8"):
        gathers = arguments.is_on("fp8_enable_fsdp_float8_all_gather")
        arguments.imply({"enable_fsdp_float8_all_gather": gathers})
        precision = "fp8"
    loaded = "fp32" if upcast else None
    common.set_precision(arguments, call, precision, autocast=bool(flagged) or upcast, loaded=loaded)


def _switches(job: Job, arguments: Translation) -> Settings:
    full, offloads = job.layout.recompute == "full", "activations" in (job.recipe.offload or ())
    off = {keys.CHECKPOINTING: False} if not full and arguments.written(keys.CHECKPOINTING) else {}
    return {_NO_RECOMPUTE: not full, _OFFLOADED_RECOMPUTE: offloads} | off


FRONT_END = FrontEnd("llama_factory", _SCRIPT, _arguments_at, _owns, _translate, _switches)
