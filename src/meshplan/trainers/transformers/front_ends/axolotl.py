"""Axolotl. Paths are in axolotl 0.21; the keys of earlier releases are read too."""

import re
from typing import Any

from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.launchers import visible_chips
from meshplan.launch_files.options import Settings, key_of
from meshplan.spec.job import Job
from meshplan.trainers.accelerate import config as accelerate
from meshplan.trainers.transformers import arguments as keys
from meshplan.trainers.transformers.front_ends import common, sharding, sources
from meshplan.trainers.transformers.front_ends.front_end import FrontEnd
from meshplan.trainers.transformers.front_ends.sharding import Zero
from meshplan.trainers.transformers.front_ends.translation import Translation
from meshplan.trainers.transformers.settings import library_of

# utils/schemas/{config,training,peft}.py
_SCRIPT = keys.Script(
    "Axolotl",
    defaults={"max_length": 512, keys.MICRO_BATCH: 1, "use_peft": False},
    spellings={
        common.MODEL: ("base_model",),
        "config_name": ("base_model_config",),
        "max_length": ("sequence_len",),
        keys.MICRO_BATCH: ("micro_batch_size",),
        "packing": ("sample_packing",),
        "optim": ("optimizer",),
        "finetuning_type": ("adapter",),
        "context_parallel_size": (
            "context_parallel_size",
            "sequence_parallel_degree",
            "context_parallel.size",
        ),
    },
)
# What `axolotl fetch deepspeed_configs` writes.
_SHIPPED = {
    "zero1.json": Zero(1, overlap=True),
    "zero2.json": Zero(2, ("optimizer",), overlap=True),
    **dict.fromkeys(("zero3.json", "zero3_bf16.json"), Zero(3, overlap=True)),
    "zero3_bf16_cpuoffload_params.json": Zero(3, ("weights",), overlap=True),
    "zero3_bf16_cpuoffload_all.json": Zero(3, ("optimizer", "weights"), overlap=True),
}
_OTHER_TRAINING = {
    "process_reward_model": "reward training",
    "kd_trainer": "distillation",
    "num_labels": "the training of a classifier",
    "is_multimodal": "training with a vision tower",
}
_LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"
_LIGER_LOSS, _LIGER_LAYERS = "liger_fused_linear_cross_entropy", ("liger_rms_norm", "liger_glu_activation")
# By the class of a plugin that is not modelled, its effect on memory.
_PLUGINS: dict[str, Any] = {
    **dict.fromkeys(("LigerPlugin", "CutCrossEntropyPlugin", "LMEvalPlugin", "SwanLabPlugin"), None),
    **dict.fromkeys(("ContextParallelPlugin", "ExpertParallelPlugin"), None),
    **dict.fromkeys(("SpectrumPlugin", "KernelsPlugin"), "saves"),
    **dict.fromkeys(("LLMCompressorPlugin", "GrokfastPlugin", "DenseMixerPlugin"), "costs"),
}


def _arguments_at(names: list[str]) -> int | None:
    for at, name in enumerate(names):
        if name == "axolotl.cli.train" or names[max(at - 1, 0) : at + 1] == ["axolotl", "train"]:
            return at + 1
    return None


def _owns(document: dict[Any, Any]) -> bool:
    telling = {"datasets", "pretraining_dataset", "sequence_len", "micro_batch_size", "adapter"}
    return "base_model" in document and not telling.isdisjoint(document)


def _translate(arguments: Translation, call: Invocation, at: int) -> Invocation:
    words = [word for word in call.words[at:] if word != "--"]  # the launcher's options follow `--`
    positional = [word for word in words[:1] if not word.startswith("--")]
    path = next(iter(positional or filter(sources.is_document, words)), None)
    sources.add_configuration(arguments, call, at, path)
    arguments.add_flags(words)
    _refuse_other_training(arguments)
    _sharding(arguments, call)
    _numerics(arguments, call)
    _recomputation(arguments)
    _kernels(arguments)
    common.note_padding(arguments, packed=arguments.is_on("packing") or arguments.has("pretraining_dataset"))
    return call if sources.has_launcher(call, at) else _sized(arguments, call)


def _refuse_other_training(arguments: Translation) -> None:
    if arguments.word("rl") in ("ebft", "gdpo"):
        raise common.refuse("reinforcement training", f"rl {arguments.word('rl')}")
    if sign := next((key for key in arguments.values if key.startswith("diffusion")), None):
        raise common.refuse("the training of a diffusion model", arguments.spelled(sign))
    if not arguments.is_set("reward_model"):
        common.refuse_if_set(arguments, _OTHER_TRAINING)


def _sized(arguments: Translation, call: Invocation) -> Invocation:
    """cli/main.py hands these flags to its launcher, which otherwise takes every visible GPU."""
    each = arguments.number("nproc_per_node") or arguments.number("num_processes")
    if arguments.is_on("use_ray"):
        each = arguments.number("ray_num_workers") or 1
    if arguments.word("launcher") == "python":
        each = 1
    nodes = arguments.number("nnodes") if arguments.has("nproc_per_node") else None
    if not each and not isinstance(call.chips, int):
        each = visible_chips(call.variables)
    return sources.with_processes(arguments, call, each, nodes)


def _sharding(arguments: Translation, call: Invocation) -> None:
    """utils/trainer.py, prepare_optim_env and setup_parallelism_envs."""
    configured = any(key.startswith("fsdp-config.") for key in arguments.values)
    sharding.expand_tables(arguments, call, _SHIPPED)
    arguments.imply({"fsdp": " ".join(accelerate.trainer_fsdp(arguments)) or configured or None})
    ep = arguments.number("expert_parallel_size") or 1
    shard, copies = arguments.number("dp_shard_size"), arguments.number("dp_replicate_size")
    if shard:  # experts are spread over chips that shard the other weights
        arguments.imply({"parallelism_config_dp_shard_size": shard * ep})
        arguments.spellings["parallelism-config-dp-shard-size"] = "dp_shard_size"
    if copies:
        arguments.imply({"parallelism_config_dp_replicate_size": copies})
    if ep > 1:
        arguments.layout["ep"] = ep
    kernel = arguments.word("context_parallel.backend") or arguments.word("ring_attn_func")
    by_heads = arguments.sharded_by == "deepspeed" and not arguments.has("sequence_parallel_degree")
    gathers = kernel == "varlen_llama3" or (not kernel and arguments.is_on("packing"))
    sharding.split(
        arguments,
        tp=arguments.number("tensor_parallel_size"),
        cp=arguments.number("context_parallel_size"),
        exchange="all-to-all" if by_heads or kernel == "ulysses" else "all-gather" if gathers else "ring",
    )


def _is_fsdp2(arguments: Translation) -> bool:
    """The list under `fsdp` configured FSDP1, which 0.21 no longer has."""
    version = arguments.word("fsdp_version") or ("1" if arguments.written("fsdp") else "2")
    return arguments.has("fsdp") and version == "2"


def _numerics(arguments: Translation, call: Invocation) -> None:
    """utils/config/__init__.py, resolve_dtype; loaders/adapter.py."""
    automatic = arguments.word("bf16") in ("auto", "")
    bf16 = arguments.is_set("bfloat16") | (not automatic and arguments.is_set("bf16"))
    fp16 = arguments.is_set("fp16") | arguments.is_set("float16")
    precision = "bf16" if bf16 else "fp16" if fp16 else common.usual_half(call) if automatic else "fp32"
    arguments.accept("float32")
    if arguments.is_on("fp8"):
        gathers = arguments.is_on("fp8_enable_fsdp_float8_all_gather")
        arguments.imply({"enable_fsdp_float8_all_gather": gathers})
        precision = "fp8"
    # monkeypatch/accelerate/fsdp2.py leaves out Accelerate's upcast of the shards to fp32.
    if fsdp2 := _is_fsdp2(arguments):
        arguments.imply({"mixed_precision": None})
    common.set_precision(arguments, call, precision, autocast=not fsdp2)
    if arguments.is_on("gptq") and not arguments.states("quantization_bit"):
        arguments.imply({"quantization_bit": 4})
    if arguments.word("peft_autocast_adapter_dtype") == "false":
        arguments.imply({"adapter_dtype": "bf16"})
    listed = arguments.written("lora_target_modules")
    every = arguments.is_on("lora_target_linear")
    common.set_targets(arguments, f"all-linear {listed}" if every else listed.strip("[]") or "default")
    common.set_optimizer(arguments, arguments.word("optim"), full=not arguments.is_set("finetuning_type"))


def _recomputation(arguments: Translation) -> None:
    """core/builders/base.py, _configure_gradient_checkpointing."""
    mode, offloads = arguments.word(keys.CHECKPOINTING), arguments.word("activation_offloading")
    by_mode = mode in ("offload", "offload_disk", "unsloth")
    offloading = by_mode or arguments.is_set("activation_offloading")
    if offloading and offloads != "hidden_states" and arguments.is_set("finetuning_type"):
        arguments.notes.append(
            "Its layers are priced as recomputed and their inputs as offloaded. With adapters, Axolotl 0.21 "
            "offloads every activation instead; `activation_offloading: hidden_states` keeps what is priced."
        )
    recomputes = by_mode or arguments.is_on(keys.CHECKPOINTING)
    arguments.imply({keys.CHECKPOINTING: recomputes, "activation_offloading": offloading})


def _plugins(arguments: Translation) -> list[str]:
    return re.findall(r"[A-Za-z_][\w.]*", arguments.written("plugins"))


def _kernels(arguments: Translation) -> None:
    """A plugin's options do nothing unless the plugin is listed: integrations/{liger,cut_cross_entropy}/."""
    plugins = [name.rpartition(".")[2] for name in _plugins(arguments)]
    for name in plugins[:20]:
        if name not in _PLUGINS:
            arguments.add_as(f"plugin-{name}", "plugins", name)
        elif _PLUGINS[name]:
            arguments.list_unmodelled(_PLUGINS[name], f"plugins: {name}")
    layers = [arguments.is_on(name) for name in (*_LIGER_LAYERS, "liger_swiglu")]
    loss, liger = arguments.is_on(_LIGER_LOSS), "LigerPlugin" in plugins
    arguments.set_defaults({"cut_cross_entropy": "CutCrossEntropyPlugin" in plugins})
    cut = arguments.is_on("cut_cross_entropy")
    if ((loss or any(layers)) and not liger) or (cut and "CutCrossEntropyPlugin" not in plugins):
        arguments.notes.append(
            "It sets options of a plugin that `plugins` does not list. They have no effect."
        )
    arguments.imply(
        {
            keys.LIGER: liger and (loss or any(layers)),
            keys.LIGER_LOSS: loss,
            keys.LIGER_LAYERS: any(layers),
            "chunked_loss": arguments.is_on("chunked_cross_entropy")
            | (cut and "CutCrossEntropyPlugin" in plugins)
            | (liger and loss),
            "torch_compile": arguments.is_set("torch_compile"),  # `auto` is on
        }
    )
    if arguments.is_on("eager_attention"):
        arguments.imply({"attn_implementation": "eager"})


def _switches(job: Job, arguments: Translation) -> Settings:
    recipe, settings = job.recipe, dict[str, Any]()
    offload, full = recipe.offload or (), job.layout.recompute == "full"
    by_fsdp = arguments.truth(accelerate.RECOMPUTE)
    now = arguments.is_on(keys.CHECKPOINTING), arguments.is_on("activation_offloading")
    if now != (wanted := (full and not by_fsdp, "activations" in offload)) and wanted != (False, True):
        arguments.set_defaults({keys.CHECKPOINTING: False, "activation_offloading": False})
        settings[keys.CHECKPOINTING] = wanted[0]
        settings["activation_offloading"] = wanted[1] and ("hidden_states" if recipe.lora else True)
    if library_of(job) == "fsdp":
        section = {accelerate.OFFLOAD: "weights" in offload}
        if not arguments.written("fsdp"):
            section[accelerate.RESHARD] = job.layout.zero == 3
        for name in section:
            arguments.spellings.setdefault(key_of(name), name.replace("fsdp_", "fsdp_config."))
        settings |= section | ({} if arguments.has("fsdp") else {"fsdp_version": 2})
    return settings | _kernel_switches(job, arguments)


def _kernel_switches(job: Job, arguments: Translation) -> Settings:
    """Liger comes with Axolotl, so it is what advice turns on. No advice turns a kernel off."""
    liger, wanted = arguments.is_on(keys.LIGER), list[str]()
    if job.recipe.fused_kernels and not (job.stack.compile or (liger and arguments.is_on(keys.LIGER_LAYERS))):
        wanted += [*_LIGER_LAYERS, "liger_rope"]
    if job.recipe.loss == "chunked" and not arguments.is_on("chunked_loss"):
        wanted.append(_LIGER_LOSS)
    plugins = _plugins(arguments)
    listed = not wanted or any(name.endswith("LigerPlugin") for name in plugins)
    return dict.fromkeys(wanted, True) | ({} if listed else {"plugins": [*plugins, _LIGER_PLUGIN]})


FRONT_END = FrontEnd("axolotl", _SCRIPT, _arguments_at, _owns, _translate, _switches)
