"""Megatron-DeepSpeed: Megatron-LM of 2021 to 2023, with DeepSpeed's optimizer, pipeline and experts.

The meanings and defaults are those of megatron/arguments.py in Microsoft's fork and in BigScience's.
"""

from dataclasses import replace
from typing import Any

from meshplan.errors import InputError
from meshplan.launch_files.config_format import Invocation, Reading
from meshplan.launch_files.options import Options, Settings, key_of
from meshplan.spec.job import Job
from meshplan.trainers.deepspeed.buffer_sizes import accept_usual_sizes
from meshplan.trainers.megatron.layout import DEGREES, ETP
from meshplan.trainers.megatron.read import legacy_settings, options_of, read_flags
from meshplan.trainers.megatron.stages import SLOTS
from meshplan.trainers.megatron.translation import Translated

_CONFIG, _STAGE = "--deepspeed_config", "zero_optimization.stage"
_SIGNS = {"deepspeed", "deepspeed-config", "zero-stage", "no-pipeline-parallel", "ds-sequence-parallel-size"}
_SYNONYMS = {
    "--moe-expert-parallel-size": DEGREES["ep"],
    "--ds-sequence-parallel-size": DEGREES["cp"],
    "--topk": "--moe-router-topk",
    "--moe-loss-coeff": "--moe-aux-loss-coeff",
    "--cpu-optimizer": "--optimizer-cpu-offload",
}
_DEFAULTS = {
    "--transformer-impl": "local",
    "--cp-comm-type": "a2a",
    "--moe-router-topk": 1,
    "--moe-aux-loss-coeff": 0.1,
    "--moe-token-dispatcher-type": "alltoall",
}
# The flags say the same, and DeepSpeed asserts that they agree.
_REPEATED = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_OFFLOADS = {"offload_optimizer": "optimizer", "offload_param": "weights"}


def has_signs(words: list[str]) -> bool:
    return any(key_of(word.partition("=")[0]) in _SIGNS for word in words if word.startswith("--"))


def _add_configuration(call: Invocation, options: Options, notes: list[str]) -> None:
    """Many scripts make it from a template as they run. Its name is then left unread, and so reported."""
    path = options.peek(_CONFIG)
    try:
        options.add_document(call.open_document(path) if path else {})
        options.accept(_CONFIG)
    except InputError:
        if options.has("--zero-stage"):
            options.accept(_CONFIG)
        notes.append("Its DeepSpeed configuration could not be read, so only the flags count.")


def _translate_experts(flags: Translated, layers: int) -> None:
    counts = set(flags.words("--num-experts"))
    if len(counts) > 1:
        raise InputError(
            "--num-experts differs from layer to layer, and a model here has one count. "
            "Give the largest for all layers, to see an upper bound."
        )
    interval = flags.whole("--expert-interval") or 2
    residual = flags.choice("--mlp-type", {"standard": False, "residual": True})
    split = flags.present("--enable-expert-tensor-parallelism")
    drops = not flags.present("--disable-moe-token-dropping")
    capacity = flags.text("--moe-train-capacity-factor") or 1.0
    if counts <= {"1"}:
        flags.drop(["--num-experts", DEGREES["ep"]])
        return
    flags.add("--moe-layer-freq", str([int((layer + 1) % interval == 0) for layer in range(layers)]))
    flags.fill("--n-shared-experts", int(bool(residual)))
    if not split:
        flags.fill(ETP, 1)
    if drops:
        flags.fill("--moe-expert-capacity-factor", capacity)
        flags.fill("--moe-pad-expert-input-to-capacity")


def _translate(options: Options) -> Translated:
    flags = Translated(options)
    for old, new in _SYNONYMS.items():
        flags.rename(old, new)
    for name, value in _DEFAULTS.items():
        flags.fill(name, value)
    _translate_experts(flags, min(flags.whole("--num-layers") or 0, 2048))
    if "embedding" in (flags.text("--pp-partition-method") or "") and (flags.whole(DEGREES["pp"]) or 1) > 1:
        for slot in SLOTS:
            flags.fill(slot)
    for half in ("bf16", "fp16"):
        if flags.peek(f"{half}.enabled") == "true" and not (flags.has("--bf16") or flags.has("--fp16")):
            flags.fill(f"--{half}")
    if (flags.peek("train_batch_size") or "").isdecimal():
        flags.fill("--global-batch-size", flags.peek("train_batch_size"))
    for key in [key for key in flags.values if key.endswith(".enabled") and flags.peek(key) == "false"]:
        flags.accept(*(each for each in flags.values if each.startswith(key.removesuffix("enabled"))))
    flags.accept(*_REPEATED, "bf16.enabled", "fp16.enabled", "--deepspeed", "--no-pipeline-parallel")
    return flags


def _read_zero(flags: Options, precision: str, notes: list[str]) -> int:
    stages = {str(stage): stage for stage in range(4)}
    flagged, configured = flags.choice("--zero-stage", stages), flags.choice(_STAGE, stages)
    stage = (flagged if configured is None else configured) or 0
    if stage == 0 and precision == "bf16":
        notes.append(
            "At stage 0, DeepSpeed's bf16 optimizer shards its state itself. It is priced as zero 1."
        )
        return 1
    return stage


def read(call: Invocation) -> Reading:
    options, notes = options_of(call), list[str]()
    _add_configuration(call, options, notes)
    flags = _translate(options)
    reading = read_flags(call, flags, notes)
    offload = {name for key, name in _OFFLOADS.items() if _is_offloaded(flags, key)}
    offload |= {"optimizer"} if flags.truth("zero_optimization.cpu_offload") else set()
    own = ("gradients", "gradient_traffic")  # DeepSpeed's, and not Megatron's
    recipe: dict[str, Any] = {key: value for key, value in reading.recipe.items() if key not in own}
    zero = _read_zero(flags, reading.workload["precision"], notes)
    notes += accept_usual_sizes(flags, zero)
    overlap = (
        flags.truth("zero_optimization.overlap_comm")
        if flags.has("zero_optimization.overlap_comm")
        else zero == 3
    )
    return replace(
        reading,
        layout=reading.layout | {"zero": zero},
        stack=reading.stack | {"framework": "deepspeed", "dp_overlap": overlap},
        recipe=recipe | {"offload": (*recipe["offload"], *offload)},
        notes=[note for note in notes if "--moe-permute-fusion" not in note],
    )


def _is_offloaded(flags: Options, key: str) -> bool:
    return flags.choice(f"zero_optimization.{key}.device", {"cpu": True, "nvme": True, "none": False}) is True


def settings_for(job: Job, options: Options) -> Settings:
    settings = legacy_settings(job, options) | {"--zero-stage": job.layout.zero}
    if options.has(_STAGE):
        settings[_STAGE] = job.layout.zero
    if options.has("train_micro_batch_size_per_gpu"):
        settings["train_micro_batch_size_per_gpu"] = job.layout.micro_batch
    return settings | ({"--moe-expert-parallel-size": job.layout.ep} if job.model.moe else {})
