"""LLaMA-Factory's second trainer, which USE_V1 selects. Paths are in llamafactory/v1/ of 0.9.5."""

from itertools import pairwise
from typing import Any

from meshplan.errors import InputError
from meshplan.launch_files.config_format import Invocation, data_parallel
from meshplan.launch_files.options import Settings
from meshplan.spec.job import Job
from meshplan.trainers.accelerate import config as accelerate
from meshplan.trainers.transformers import arguments as keys
from meshplan.trainers.transformers.front_ends import common, llama_factory, sharding
from meshplan.trainers.transformers.front_ends.front_end import FrontEnd
from meshplan.trainers.transformers.front_ends.translation import Translation

# config/training_args.py and plugins/model_plugins/peft.py
_SCRIPT = keys.Script(
    "LLaMA-Factory",
    defaults={"max_length": 2048, keys.MICRO_BATCH: 1, keys.CHECKPOINTING: True, "bf16": True, "lora_r": 8}
    | {"use_peft": False},
    spellings={
        common.MODEL: ("model",),
        "max_length": ("cutoff_len",),
        keys.MICRO_BATCH: ("micro_batch_size",),
        keys.CHECKPOINTING: ("enable_activation_checkpointing",),
        "finetuning_type": ("peft_config.name",),
        "lora_r": ("peft_config.r",),
        "lora_target_modules": ("peft_config.target_modules",),
        "quantization_bit": ("quant_config.quantization_bit",),
        "deepspeed": ("dist_config.config_file",),
    },
)
_RESHARD, _OFFLOAD = "dist_config.reshard_after_forward", "dist_config.offload_params"


def _arguments_at(names: list[str]) -> int | None:
    commands = (
        at + 2
        for at, (name, verb) in enumerate(pairwise(names))
        if verb == "sft" and name in llama_factory.PROGRAMS
    )
    return next(commands, None)


def _owns(document: dict[Any, Any]) -> bool:
    return {"model", "train_dataset"} <= set(document) and not {"template", "cutoff_len"}.isdisjoint(document)


def _translate(arguments: Translation, call: Invocation, at: int) -> Invocation:
    call = llama_factory.gather(arguments, call, at)
    if arguments.word("model_class") not in ("", "llm"):
        raise common.refuse("the training of a classifier or another kind of model", "model_class")
    sharding.expand_tables(arguments, call, llama_factory.SHIPPED)
    if arguments.word("dist_config.name") == "fsdp2":  # plugins/trainer_plugins/distributed/fsdp2.py
        arguments.set_defaults({_RESHARD: True, _OFFLOAD: False})
        arguments.imply({"fsdp": True, keys.SYNC_EACH_BATCH: True, "reduce_dtype": "fp32"})
        arguments.imply(
            {accelerate.RESHARD: arguments.is_on(_RESHARD), accelerate.OFFLOAD: arguments.is_on(_OFFLOAD)}
        )
    cp = arguments.number("dist_config.cp_size")
    sharding.split(arguments, tp=None, cp=cp, exchange="all-to-all")
    llama_factory.price_freezing_as_full(arguments)
    common.set_precision(arguments, call, "bf16" if arguments.is_on("bf16") else "fp32", autocast=True)
    common.set_targets(arguments, arguments.written("lora_target_modules") or "all")
    arguments.imply({keys.LIGER: arguments.word("kernel_config.name") == "liger_kernel"})
    arguments.imply({"lora_dropout": arguments.word("peft_config.lora_dropout") or 0.05})
    arguments.imply({"attn_implementation": arguments.word("flash_attn"), keys.ACCUMULATION: 1})
    if not (batch := arguments.number("global_batch_size")):
        return call
    each = data_parallel(call.chip_count(), cp or 1) * (
        call.given.micro_batch or arguments.number(keys.MICRO_BATCH) or 1
    )
    if batch % each and not call.given.batch:
        raise InputError(
            f"global_batch_size {batch} is no multiple of {each}, a microbatch on every replica. "
            "Correct it, or --chips."
        )
    arguments.imply({keys.ACCUMULATION: max(batch // each, 1)})
    return call


def _switches(job: Job, arguments: Translation) -> Settings:
    settings: Settings = {}
    if job.microbatches > 1 or arguments.has("global_batch_size"):
        settings["global_batch_size"] = job.workload.global_batch
    if arguments.sharded_by == "fsdp":
        settings |= {_RESHARD: job.layout.zero == 3, _OFFLOAD: "weights" in (job.recipe.offload or ())}
    return settings


FRONT_END = FrontEnd("llama_factory_v1", _SCRIPT, _arguments_at, _owns, _translate, _switches)
