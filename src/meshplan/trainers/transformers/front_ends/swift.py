"""ms-swift's `swift sft` and `swift pt`. Paths are in ms-swift 4.6; the flags of 2 and 3 are read too."""

from itertools import pairwise
from typing import Any

from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.launchers import visible_chips
from meshplan.launch_files.options import Settings
from meshplan.spec.job import Job
from meshplan.trainers.accelerate import config as accelerate
from meshplan.trainers.transformers import arguments as keys
from meshplan.trainers.transformers.front_ends import common, sharding, sources
from meshplan.trainers.transformers.front_ends.front_end import FrontEnd
from meshplan.trainers.transformers.front_ends.sharding import Zero
from meshplan.trainers.transformers.front_ends.translation import Translation
from meshplan.trainers.transformers.read_recipe import dtype_of
from meshplan.trainers.transformers.settings import library_of

# arguments/ and trainers/arguments.py
_SCRIPT = keys.Script(
    "ms-swift",
    defaults={keys.MICRO_BATCH: 1, keys.CHECKPOINTING: True, "finetuning_type": "lora", "lora_r": 8},
    spellings={
        common.MODEL: ("model", "model_id_or_path", "model_type"),
        "max_length": ("packing_length", "max_length"),
        keys.MICRO_BATCH: (keys.MICRO_BATCH, "batch_size"),
        "dtype": ("torch_dtype", "dtype"),
        "adapter_dtype": ("lora_dtype",),
        "attn_implementation": ("attn_impl",),
        keys.EXPERTS: ("experts_impl",),
        "finetuning_type": ("tuner_type", "train_type", "sft_type"),
        "lora_r": ("lora_rank",),
        "lora_target_modules": ("target_regex", "target_modules", "lora_target_modules"),
        "quantization_bit": ("quant_bits", "quantization_bit"),
    },
)
# config/
_BUILT_IN = {
    **{f"zero{stage}": Zero(stage) for stage in range(4)},
    **dict.fromkeys(("zero2_offload", "zero2-offload"), Zero(2, ("optimizer",))),
    **dict.fromkeys(("zero3_offload", "zero3-offload"), Zero(3, ("optimizer", "weights"))),
    **{f"default-zero{stage}": Zero(stage) for stage in (2, 3)},
}
_USUAL_BATCH = 16  # sequences in a step, from which it works out the accumulation
_COMMANDS = ("swift sft", "swift pt", "swift rlhf")


def _arguments_at(names: list[str]) -> int | None:
    """`swift sft`, `-m swift.cli.sft`, or the file swift/cli/sft.py with flags that only ms-swift has."""
    telling = any(name.startswith(("--tuner_type", "--train_type", "--sft_type")) for name in names)
    megatron = any("model_parallel_size" in name or name.startswith("--micro_batch_size") for name in names)
    for at, (before, name) in enumerate(pairwise(["", *names])):
        by_file = name in ("sft.py", "pt.py", "llm_sft.py") and telling and not megatron
        if by_file or f"{before} {name}" in _COMMANDS or name.replace(".cli.", " ") in _COMMANDS:
            return at + 1
    return None


def _owns(document: dict[Any, Any]) -> bool:
    telling = {"tuner_type", "train_type", "ENV", "split_dataset_ratio", "attn_impl", "rlhf_type"}
    megatron = {"micro_batch_size", "tensor_model_parallel_size", "recompute_granularity"}
    return "model" in document and not telling.isdisjoint(document) and megatron.isdisjoint(document)


def _translate(arguments: Translation, call: Invocation, at: int) -> Invocation:
    words = call.words[at:]
    named = [word for before, word in pairwise(words) if before == "--config"]
    path = next(iter([word for word in words[:1] if sources.is_document(word)] + named), None)
    sources.add_configuration(arguments, call, at, path)
    arguments.add_flags(words)
    if at and call.words[at - 1].endswith("rlhf") and not arguments.has("rlhf_type"):
        raise common.refuse("DPO training", "swift rlhf")
    if arguments.word("task_type") not in ("", "causal_lm"):
        raise common.refuse(
            "the training of a classifier, embedder or reranker", f"task_type {arguments.word('task_type')}"
        )
    call = call if sources.has_launcher(call, at) else _sized(arguments, call)
    _sharding(arguments, call)
    _numerics(arguments, call)
    if not arguments.has(keys.ACCUMULATION) and isinstance(call.chips, int):
        each = call.chips * (call.given.micro_batch or arguments.number(keys.MICRO_BATCH) or 1)
        arguments.imply({keys.ACCUMULATION: -(-_USUAL_BATCH // each)})
    if not arguments.is_on("packing"):
        arguments.implied["packing-length"] = None
    common.note_padding(arguments, packed=arguments.is_on("packing"))
    return call


def _sized(arguments: Translation, call: Invocation) -> Invocation:
    """cli/main.py starts one process, unless the environment or the file's ENV says otherwise."""
    names = ("NPROC_PER_NODE", "NNODES", "CUDA_VISIBLE_DEVICES")
    variables = {name: call.variables.get(name) or arguments.peek(f"ENV.{name}") for name in names}
    visible = visible_chips(variables)
    # A file alone may be started with any environment, and --chips may stand for one that is not shown.
    alone = bool(visible) or (bool(call.words) and "chips" not in call.given.cluster)
    call = sources.sized_by_environment(arguments, call, variables, 1 if alone else None)
    each = variables["NPROC_PER_NODE"] or "1"
    if visible and each.isdecimal() and visible >= 2 * int(each[:9]) and "chips" not in call.given.cluster:
        arguments.list_unmodelled("saves", "device_map", f"over {visible} GPUs")  # utils/env.py, is_mp
    return call


def _sharding(arguments: Translation, call: Invocation) -> None:
    """arguments/sft_args.py, _init_deepspeed and _init_fsdp."""
    fsdp = arguments.written("fsdp")
    if fsdp == "fsdp2":
        arguments.imply({"fsdp": True, accelerate.RECOMPUTE: True})
    elif fsdp.endswith(".json"):
        document = call.open_document(sources.nearby(call, fsdp) or fsdp)
        arguments.add_document({"fsdp_config": document.get("fsdp_config")})
        arguments.imply({"fsdp": document.get("fsdp", True)})
    sharding.expand_tables(arguments, call, _BUILT_IN)
    tp, cp = arguments.number("deepspeed_autotp_size"), arguments.number("sequence_parallel_size")
    sharding.split(arguments, tp=tp, cp=cp, exchange="all-to-all")


def _numerics(arguments: Translation, call: Invocation) -> None:
    """base_args/model_args.py, _init_mixed_precision: weights in fp32 are trained under fp16 autocast."""
    loaded = dtype_of(arguments, "dtype")
    loaded = common.usual_half(call) if loaded in (None, "auto") else loaded
    usual = "bf16" if loaded == "bf16" else "fp16"
    arguments.set_defaults({name: name == usual for name in ("bf16", "fp16")})
    flagged = [name for name in ("bf16", "fp16") if arguments.is_on(name)]
    precision = next(iter(flagged), loaded or usual)
    common.set_precision(
        arguments, call, precision, autocast=bool(flagged), loaded="fp32" if loaded == "fp32" else None
    )
    method = arguments.word("quant_method")
    if method == "fp8" or arguments.word("quantization_bit") == "float8":
        arguments.imply({"quantization_bit": 8})
    elif not method and arguments.has("quant_bits"):  # base_args/quant_args.py
        arguments.notes.append("quant_bits has no effect without quant_method.")
        arguments.imply({"quantization_bit": 16})
    elif arguments.word("quantization_bit") == "0":
        arguments.imply({"quantization_bit": 16})
    arguments.set_defaults({"lora_dropout": 0.05} if arguments.word("finetuning_type") != "full" else {})
    common.set_targets(arguments, arguments.written("lora_target_modules").lower() or "all-linear")
    plugin = arguments.word("optimizer")  # optimizers/mapping.py
    optim = (
        arguments.word("optim") if plugin in ("", "default", "lorap") else plugin.replace("muonclip", "muon")
    )
    common.set_optimizer(arguments, optim, full=arguments.word("finetuning_type") == "full")
    if arguments.word("tuner_backend") == "unsloth":
        arguments.list_unmodelled("saves", "tuner_backend", "unsloth")


def _switches(job: Job, arguments: Translation) -> Settings:
    settings = sharding.built_in_settings(job, arguments, _BUILT_IN)
    if not arguments.has(accelerate.KIND) and arguments.written("fsdp") in ("", "fsdp2"):
        settings["fsdp"] = "fsdp2" if library_of(job) == "fsdp" else None
    # Its default depends on the microbatch, so the accumulation is written out when that changes.
    usual = -(-_USUAL_BATCH // (job.cluster.chips * job.layout.micro_batch))
    if not arguments.written(keys.ACCUMULATION) and job.microbatches != usual:
        settings[keys.ACCUMULATION] = job.microbatches
    return settings


FRONT_END = FrontEnd("swift", _SCRIPT, _arguments_at, _owns, _translate, _switches)
