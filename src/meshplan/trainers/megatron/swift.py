"""ms-swift's `megatron sft` and `megatron pt`. Defaults are from megatron_args.py in ms-swift 4.6."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from meshplan.errors import InputError, shown
from meshplan.launch_files.config_format import Invocation, Reading
from meshplan.launch_files.options import Options, Settings, key_of, text_of
from meshplan.spec.job import Job
from meshplan.spec.recipe import CHOICES
from meshplan.trainers.megatron import activations
from meshplan.trainers.megatron.read import current_settings, read_flags
from meshplan.trainers.megatron.translation import Translated, with_valued_switches

_COMMANDS = ("sft", "pt", "rlhf")
_DEFAULTS: dict[str, Any] = {
    "--micro_batch_size": 1,
    "--global_batch_size": 16,
    "--recompute_granularity": "selective",
    "--cross_entropy_loss_fusion": "true",
    "--use_distributed_optimizer": "true",
    "--moe_token_dispatcher_type": "alltoall",
    "--moe_grouped_gemm": "true",
    **{f"--{name}_parallel_size": 1 for name in ("tensor_model", "pipeline_model", "context")},
    **{f"--expert_{name}_parallel_size": 1 for name in ("model", "tensor")},
}
# What it does without being asked, and has no option for.
_BUILT_IN = {
    "--attention-dropout": 0,
    "--hidden-dropout": 0,
    "--no-create-attention-mask-in-dataloader": "true",
}
_TYPES = {"bfloat16": "--bf16", "float16": "--fp16", "float32": "--fp32"}
_TARGETS = {
    "all-linear": CHOICES["lora_targets"][:-1],
    "linear_qkv": ("q", "k", "v"),
    "linear_proj": ("o",),
    "linear_fc1": ("gate", "up"),
    "linear_fc2": ("down",),
}
_MEGATRON_ONLY = (
    "--cuda-graph",
    "--cpu-offloading",
    "--num-distributed",
    "--moe-flex",
    "--moe-router",
    "--no-",
)


def command_at(words: list[str]) -> int | None:
    """Where `sft`, `pt` or `rlhf` stands."""
    pairs = enumerate(pairwise(word.rpartition("/")[2] for word in words), 1)
    return next((at for at, (first, second) in pairs if first == "megatron" and second in _COMMANDS), None)


def recognises(words: list[str], document: dict[Any, Any]) -> bool:
    own = {
        "micro_batch_size",
        "tensor_model_parallel_size",
        "expert_model_parallel_size",
        "recompute_granularity",
    }
    return command_at(words) is not None or ("dataset" in document and not own.isdisjoint(document))


def _options(call: Invocation, words: list[str]) -> tuple[Options, dict[str, str]]:
    """The options, and the environment variables. A configuration file may add to both."""
    options, document = Options(_DEFAULTS), call.document or {}
    named = words[1] if words[:1] == ["--config"] and words[1:] else "".join(words[:1])
    if named.endswith((".yaml", ".yml", ".json")):
        document = call.open_document(named)
    for name, value in document.items():
        if name != "ENV":
            options.add(str(name), *map(text_of, value if isinstance(value, list) else [value]))
    options.add_flags(words)
    options.accept("--config")
    listed = document.get("ENV")
    environment = {str(key): str(value) for key, value in listed.items()} if isinstance(listed, dict) else {}
    names = ("NNODES", "NPROC_PER_NODE")
    return options, environment | {name: value for name in names if (value := call.variables.get(name))}


def _chips(environment: dict[str, str]) -> int | None:
    counts = environment.get("NNODES", "1"), environment.get("NPROC_PER_NODE", "1")
    if all(count.isdecimal() and 0 < int(count[:9]) < 10**6 for count in counts):
        return int(counts[0]) * int(counts[1])
    return None


def _translate(options: Options) -> Translated:
    flags = with_valued_switches(options, _DEFAULTS | _BUILT_IN)
    flags.rename("--packing_length" if flags.has("--packing_length") else "--max_length", "--seq-length")
    flags.accept("--max_length")
    if not (flags.has("--fp16") or flags.has("--bf16")):
        flags.fill(flags.choice("--torch_dtype", _TYPES) or "--bf16")
    backend = flags.peek("--attention_backend") or ""
    if backend.startswith("flash_"):
        flags.add("--attention_backend", "flash")
        flags.fill("--flash-attention-version", backend.removeprefix("flash_"))
    if flags.peek("--optimizer") == "muon":  # only dist_muon shards its state
        flags.drop(["--use_distributed_optimizer"])
    return flags


def _read_lora(flags: Options) -> dict[str, Any] | None:
    kinds = {"full": False, "lora": True, "lora_llm": True}
    asked = [flags.choice(name, kinds) for name in ("--tuner_type", "--train_type")]
    if not (any(asked) or flags.has("--adapters") or flags.has("--mcore_adapter")):
        flags.accept("--lora_rank", "--target_modules")
        return None
    modules = flags.values.get("target-modules") or ["all-linear"]
    if set(modules) <= set(_TARGETS):
        flags.accept("--target_modules")
    targets = [target for name in modules for target in _TARGETS.get(name, ())]
    return {"rank": flags.whole("--lora_rank") or 8, "targets": targets or _TARGETS["all-linear"]}


def read(call: Invocation) -> Reading:
    at = command_at(call.words)
    options, environment = _options(call, call.words[at + 1 :] if at else [])
    if (at and call.words[at] == "rlhf") or options.has("--rlhf_type"):
        raise InputError(
            f"it trains by {shown(options.peek('--rlhf_type') or 'dpo')} with megatron rlhf, which runs "
            "further models or samples. For the trained model alone, check it as megatron sft."
        )
    flags, notes = _translate(options), list[str]()
    reading = read_flags(
        replace(call, words=[]), flags, notes, _chips(environment) if at or environment else None
    )
    model = reading.model
    if model and not flags.has("--hidden-size"):
        # ms-swift drops a checkpoint's multi-token-prediction layers unless it is asked for them.
        mtp_layers = min(flags.whole("--mtp_num_layers", least=0) or 0, 64)
        model = model.model_copy(update={"mtp_layers": mtp_layers})
    if not flags.present("--packing"):
        options.add("unpacked-samples")
        notes.append("It does not pack samples. Each is priced at the full length, which is the worst case.")
    return replace(reading, model=model, recipe=reading.recipe | {"lora": _read_lora(flags)})


def settings_for(job: Job, options: Options) -> Settings:
    """Only what ms-swift has. A job that needs more does not read back, and so is not advised."""
    settings = current_settings(job, _translate(options))
    chunks = settings.pop("--num-virtual-stages-per-pipeline-rank")
    settings |= {
        "--virtual-pipeline-model-parallel-size": chunks,
        activations.GRANULARITY: job.layout.recompute,
        "--moe-enable-deepep": job.recipe.dispatcher == "deepep" or None,
    }
    spelt: Settings = {}
    for flag, value in settings.items():
        name = f"--{key_of(flag).replace('-', '_')}"
        if flag.startswith("--") and not flag.startswith(_MEGATRON_ONLY):
            is_on = (options.peek(name) or "").lower() == "true"
            spelt[name] = "true" if value is True else "false" if value is None and is_on else value
    return spelt
