"""The precision, the software and the recipe of a torchtitan launch."""

import re
from math import ceil
from typing import Any

from meshplan.launch_files.config_format import Invocation, Reading
from meshplan.launch_files.options import Options, ask_for, key_of
from meshplan.launch_files.shell.unknown import unknown_parts
from meshplan.spec.model import Model
from meshplan.trainers.torchtitan.attention import KERNEL_OF, is_hopper_or_later
from meshplan.trainers.torchtitan.recipe_rules import largest_capacity
from meshplan.trainers.torchtitan.releases import OF_2024, V0_3, Release
from meshplan.trainers.torchtitan.shipped import toml_backend
from meshplan.trainers.torchtitan.switches import QUANTIZATIONS, ROTATIONS, CodeSwitches
from meshplan.trainers.torchtitan.write import BF16_STATE

_DTYPES = {"bfloat16": "bf16", "float32": "fp32"}
_FLOAT8_SWITCHES = (
    "float8.enable_float8_linear",
    "training.enable_float8_linear",
    "training.enable_fp8_linear",
)
_CONVERTER = re.compile(r"(?:quantize\.(?:linear|grouped_mm)\.)?(float8|mx)")
_CONVERTER_SECTIONS = "quantize.", "float8.", "mx."
_USUAL_FILTERS = {"output", "lm_head", "router.gate", "experts"}
_OPTIMIZERS = {"Adam": "adamw", "AdamW": "adamw", "Muon": "muon", "DistMuon": "muon", "SGD": "sgd"}


def _listed(options: Options, name: str) -> list[str]:
    """A list is JSON in a document, and words or commas on a command line. The option stays unread."""
    words = options.values.get(key_of(name)) or [options.peek(name) or ""]
    if missing := unknown_parts(*words):
        raise ask_for(options.spelled(name), missing)
    return re.findall(r"[\w.]+", " ".join(words)[:2000])


def toml_switches(release: Release, flavor: str) -> CodeSwitches:
    """The releases that read TOML have options for what is now Python code."""
    options = release.options
    converters = [_CONVERTER.fullmatch(each) for each in _listed(options, "model.converters")]
    kinds = {each[1] for each in converters if each}
    if all(converters):  # one that torchtitan does not ship may do anything
        options.accept("model.converters")
    filters = (key for key in options.values if key.endswith("fqns") and key.startswith(_CONVERTER_SECTIONS))
    options.accept(*(key for key in filters if set(_listed(options, key)) <= _USUAL_FILTERS))
    switched_on = [options.truth(name) for name in _FLOAT8_SWITCHES]
    if any(switched_on) or options.text("training.fp8_linear") not in (None, "false"):
        kinds.add("float8")
    if not kinds:  # their sections then do nothing
        options.accept(*(key for key in options.values if key.startswith(_CONVERTER_SECTIONS)))
    stated = {
        "attention": toml_backend(flavor) or "cudnn",
        "quantization": "mxfp8" if "mx" in kinds else "float8" if kinds else None,
        "chunked_loss": False,
        "cp_rotate_method": options.choice(
            release.name("rotation"), {name: name for name in ROTATIONS.values()}
        ),
        "comm_backend": options.choice(
            release.name("dispatcher"), {"standard": "standard", "deepep": "deepep"}
        ),
    }
    return CodeSwitches.parse({key: value for key, value in stated.items() if value is not None})


def _recomputation(
    reading: Reading, release: Release, some: int | None, layers: int
) -> tuple[str, int | None]:
    """The kind of recomputation, and the number of a stage's layers that it covers (None for all)."""
    name, options = release.name("recompute"), release.options
    if (options.peek(name) or "").replace("_", "-") == "memory-budget":
        return "none", None  # left unread, as it saves an amount that only the compiler knows
    kind = options.choice(name, {each: each for each in ("none", "selective", "full")}) or "selective"
    if (release.text("selective") or "op") == "op" or kind != "selective":
        return kind, some if kind == "full" else None
    every = release.count("selective", least=0) or 1
    some = ceil(layers / reading.layout["pp"]) // every
    return ("full", some if every > 1 else None) if some else ("none", None)


def _attention(
    reading: Reading, release: Release, switches: CodeSwitches, model: Model, call: Invocation
) -> None:
    backend, ours = switches.attention, "document_len" in switches.model_fields_set
    if backend in ("flex", "varlen") and not ours and not call.given.document_len:
        reading.notes.append(
            "Its attention stops at the ends of documents, so short ones run faster than priced. "
            "Pass --document-len with their mean length."
        )
    if switches.document_len:
        reading.workload["document_len"] = min(switches.document_len, reading.workload["seq_len"])
    sinks = "sinks" in model.traits
    if backend == "varlen" and not sinks and not is_hopper_or_later(call.chip):
        backend = "flash"
    if backend == "varlen" and sinks:  # the export has no such kernel, so the job cannot name it
        reading.notes.append("Its varlen attention may be faster than priced.")
    elif backend != "cudnn" or release.generation == V0_3:  # otherwise torch chose, as the year's preset says
        reading.stack["attention"] = KERNEL_OF[backend]


def _state(release: Release) -> dict[str, Any]:
    options = release.options
    stored = options.choice(release.name("stored_dtype"), _DTYPES) or "fp32"
    kernels = dict.fromkeys(("fused", "foreach", "for-loop"), stored) | {BF16_STATE: "bf16"}
    return {
        "optimizer": options.choice(release.name("optimizer"), _OPTIMIZERS) or "adamw",
        "master_weights": "fp32" if stored == "fp32" else "none",
        "gradients": stored,
        "gradient_traffic": options.choice(release.name("reduce_dtype"), _DTYPES),
        "optimizer_state": options.choice(release.name("optimizer_kernel"), kernels) or stored,
        "offload": ("optimizer", "weights") if release.is_on("offload") else (),
    }


def _experts(reading: Reading, release: Release, switches: CodeSwitches, model: Model) -> dict[str, Any]:
    balanced, overlaps, layout = release.is_on("balance"), release.is_on("ep_overlap"), reading.layout
    if model.moe is None:
        return {}
    share, backend = switches.non_blocking_capacity_factor, switches.comm_backend
    return {
        "routing": "balanced" if balanced else "learned",
        "dispatcher": "alltoall" if backend == "standard" else backend,
        "ep_overlap": overlaps and layout["ep"] > 1 and layout.get("schedule") == "dualpipe",
        "capacity_factor": share and round(float(share * largest_capacity(model.moe, layout["ep"])), 9),
    }


def read_recipe(
    reading: Reading, release: Release, switches: CodeSwitches, model: Model, call: Invocation
) -> None:
    """Complete a reading whose layout is known."""
    options, layout = release.options, reading.layout
    computed = options.choice(release.name("compute_dtype"), _DTYPES)
    precisions = {theirs: ours for ours, theirs in QUANTIZATIONS.items()}
    reading.workload["precision"] = precisions.get(switches.quantization or "", computed)
    _attention(reading, release, switches, model, call)

    options.accept(release.name("compiled_parts"))
    parts = _listed(options, release.name("compiled_parts"))
    if not release.name("compiled_parts"):
        parts = ["model"] if release.generation == OF_2024 else ["model", "loss"]
    compiled = parts if release.is_on("compile") else []
    reading.stack.update(year=release.year, compile="model" in compiled, tp_overlap=release.is_on("async_tp"))

    layout["recompute"], some = _recomputation(reading, release, switches.recompute_layers, model.layers)
    by_tensor = release.text("fp8_recipe") in (None, "tensorwise")  # the other recipes ignore the switch
    gathers_fp8 = release.is_on("fp8_gather") and by_tensor and switches.quantization == "float8"
    graphs = not release.is_on("no_graphs") and release.generation == V0_3 and call.chip.vendor == "nvidia"
    splits_loss = options.truth("training.enable_loss_parallel") or not options.has(
        "training.enable_loss_parallel"
    )
    recipe = {
        **_state(release),
        **_experts(reading, release, switches, model),
        "fp8_weights": gathers_fp8 and call.given.precision in (None, "fp8"),
        "loss": "chunked" if switches.chunked_loss else "fused" if "loss" in compiled else "plain",
        "loss_parallel": not release.is_on("no_loss_parallel") and splits_loss,
        "cuda_graphs": "full" if graphs else "none",
        "cp_exchange": {theirs: ours for ours, theirs in ROTATIONS.items()}[switches.cp_rotate_method],
        "recompute_layers": some if call.given.recompute in (None, "full") else None,
    }
    reading.recipe.update({key: value for key, value in recipe.items() if value is not None})
