"""Number formats and the optimizer: their rules, their flags, and how the flags read.

Citations are files of megatron-core 0.19.2, and of Transformer Engine (TE) 2.21.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from meshplan.trainers.base import Candidates, Rule
from meshplan.trainers.megatron import chips

if TYPE_CHECKING:
    from meshplan.launch_files.options import Options, Settings
    from meshplan.spec.job import Job

_FP8_RECIPES = {"fp8": "tensorwise", "fp8-block": "blockwise", "mxfp8": "mxfp8"}
_OPTIMIZERS = {"adamw": "adam", "muon": "muon", "lion": "lion", "sgd": "sgd"}
_OTHER_OPTIMIZER_NAMES = {"adamw": "adamw", "dist_muon": "muon"}
_STATES = {"fp32": "fp32", "bf16": "bf16", "8bit": "fp8"}
_MOMENTS = ("--exp-avg-dtype", "--exp-avg-sq-dtype")
_PRECISION_AWARE = "--use-precision-aware-optimizer"
_FSDP_GRADIENTS, _FSDP_TRAFFIC = "--megatron-fsdp-main-grads-dtype", "--megatron-fsdp-grad-comm-dtype"
_GRADIENT_TYPES = {"fp32": "fp32", "bf16": "bf16", "fp16": "bf16", "auto": None}
_TILES = {"fp8-block": 16, "mxfp8": 32, "nvfp4": 32}  # TE's quantised matmuls take sides in these multiples


def rules(jobs: Candidates) -> Iterator[Rule]:
    yield from _precision_rules(jobs)
    yield from _optimizer_rules(jobs)
    yield from _gradient_rules(jobs)


def _precision_rules(jobs: Candidates) -> Iterator[Rule]:
    model, layout, recipe, precision = jobs.model, jobs.layout, jobs.recipe, jobs.workload.precision
    nvidia, capability = jobs.chip.vendor == "nvidia", chips.capability(jobs.chip)
    # TE, quantization.py: check_fp8_block_scaling_support and the like.
    if precision == "fp8-block":
        yield np.asarray(nvidia and capability >= chips.HOPPER), "Hopper or later for fp8-block"
    if precision == "mxfp8":
        yield np.asarray(capability == chips.BLACKWELL), "a data-centre Blackwell for mxfp8"
    if precision == "nvfp4":
        yield np.asarray(nvidia), "an NVIDIA chip for nvfp4"
        # core/distributed/fsdp has no code for 4-bit tensors.
        yield ~recipe.fp8_weights | (layout.zero < 2), "zero 1 for fp8_weights in nvfp4"
    if tile := _TILES.get(precision):  # TE, tensor/mxfp8_tensor.py and nvfp4_tensor.py
        tokens = jobs.workload.seq_len * layout.micro_batch // (layout.cp * np.where(layout.sp, layout.tp, 1))
        yield tokens % tile == 0, f"each chip's tokens in multiples of {tile}, for {precision}"
        widths = [("ffn", model.ffn, "tp")] if "D" in model.feed_forward_pattern else []
        if moe := model.moe:
            widths += [("expert_ffn", moe.expert_ffn, "etp"), ("shared_ffn", moe.shared_ffn, "tp")]
        for name, width, degree in widths:
            yield (
                width % (getattr(layout, degree) * tile) == 0,
                f"{degree} to divide {name} {width} into multiples of {tile}, for {precision}",
            )
    # training/arguments.py leaves fp8_dot_product_attention out of the parser.
    yield ~recipe.fp8_attention, "fp8_attention off: Megatron Bridge has it, but pretrain_gpt.py has no flag"
    # Only core/optimizer/distrib_optimizer.py quantises the master weights into the model's.
    yield (
        ~recipe.fp8_weights | ((layout.zero > 0) & recipe.has("optimizer", "adamw")),
        "adamw and zero 1 or more for fp8_weights",
    )


def _optimizer_rules(jobs: Candidates) -> Iterator[Rule]:
    layout, recipe = jobs.layout, jobs.recipe
    adam, emerging = recipe.has("optimizer", "adamw"), recipe.has("optimizer", "muon", "lion")
    yield recipe.lora_rank == 0, "lora left out: pretrain_gpt.py trains all weights (ms-swift has adapters)"
    yield recipe.has("optimizer", *_OPTIMIZERS), f"one of the optimizers {', '.join(_OPTIMIZERS)}"
    yield recipe.has("master_weights", "fp32"), "master_weights fp32"
    # core/optimizer/distrib_optimizer.py, which FSDP uses too.
    yield ~recipe.has("optimizer", "sgd") | (layout.zero == 0), "zero 0 for sgd"
    # training/arguments.py, core/optimizer/__init__.py and layer_wise_optimizer.py.
    yield ~emerging | (layout.zero < 2), "zero 0 or 1 for muon and lion"
    yield ~emerging | (layout.zero == 0) | (layout.shard == layout.dp), "shard equal to dp for muon and lion"
    if (precision := jobs.workload.precision) in ("fp16", "fp32"):
        yield ~emerging, f"bf16, not {precision}, for muon and lion"
    # core/optimizer/optimizer_config.py: both run through the precision-aware optimizer.
    whole = recipe.has("optimizer_state", "fp32")
    yield whole | (adam & (layout.zero > 0)), "adamw and zero 1 or more for an optimizer_state below fp32"
    on_chip = ~recipe.has("offload", "optimizer")
    yield on_chip | (adam & (layout.zero == 1)), "adamw and zero 1 to offload the optimizer"
    yield on_chip | whole, "optimizer_state fp32 to offload the optimizer"  # the host runs torch's AdamW
    yield on_chip | ~recipe.fp8_weights, "fp8_weights off to offload the optimizer"  # training/arguments.py


def _gradient_rules(jobs: Candidates) -> Iterator[Rule]:
    """core/distributed/param_and_grad_buffer.py sends the buffer that it accumulates in."""
    recipe, fsdp = jobs.recipe, jobs.layout.zero >= 2
    alike = recipe.gradients == recipe.gradient_traffic
    if jobs.workload.precision == "fp16":  # its optimizer copies 16-bit gradients to fp32
        alike = alike | recipe.has("gradients", "fp32")
        # core/optimizer/distrib_optimizer.py unscales every gradient, and FSDP leaves empty shards without.
        yield ~fsdp, "zero 0 or 1 for fp16"
    yield fsdp | alike, "gradient_traffic the same as gradients, or else zero 2 or 3"
    if jobs.workload.precision == "fp32":
        yield fsdp | recipe.has("gradients", "fp32"), "fp32 gradients for fp32 weights"
    yield recipe.reduce_each_microbatch == fsdp, "reduce_each_microbatch on with zero 2 or 3, and else off"


def libraries(job: Job) -> list[str]:
    return ["emerging-optimizers"] * (job.recipe.optimizer in ("muon", "lion"))


def precision_settings(job: Job) -> Settings:
    precision = job.workload.precision
    return {
        "--bf16": precision not in ("fp16", "fp32"),
        "--fp16": precision == "fp16",
        # With a scale for each small block, gradients do not need the wider range of e5m2.
        "--fp8-format": precision in _FP8_RECIPES and ("hybrid" if precision == "fp8" else "e4m3"),
        "--fp8-recipe": _FP8_RECIPES.get(precision),
        "--fp4-format": precision == "nvfp4" and "e2m1",
        "--fp4-recipe": precision == "nvfp4" and "nvfp4",
    }


def weight_settings(job: Job) -> Settings:
    precision, stored = job.workload.precision, bool(job.recipe.fp8_weights)
    return {
        "--fp8-param-gather": stored and precision != "nvfp4",
        "--fp4-param-gather": stored and precision == "nvfp4",
        "--reuse-grad-buf-for-mxfp8-param-ag": stored and precision == "mxfp8" and job.layout.zero < 2,
    }


def optimizer_settings(job: Job) -> Settings:
    recipe = job.recipe
    narrow = recipe.optimizer_state != "fp32" and _STATES[recipe.optimizer_state or "fp32"]
    return {
        "--optimizer": _OPTIMIZERS.get(recipe.optimizer or ""),
        # Muon's sharding by layers has no place for experts' biases, which Adam updates.
        "--no-use-layer-wise-param-layout": recipe.optimizer == "muon" and "expert_bias" in job.model.traits,
        _PRECISION_AWARE: bool(narrow),
        **dict.fromkeys(_MOMENTS, narrow),
    }


def offload_settings(job: Job) -> Settings:
    offloaded = "optimizer" in (job.recipe.offload or ())
    flags = dict.fromkeys(("--optimizer-cpu-offload", "--overlap-cpu-optimizer-d2h-h2d"), offloaded)
    return flags | ({_PRECISION_AWARE: True} if offloaded else {}) | {"--optimizer-offload-fraction": None}


def gradient_settings(job: Job) -> Settings:
    recipe, precision = job.recipe, job.workload.precision
    if job.layout.zero >= 2:
        return {_FSDP_GRADIENTS: recipe.gradients, _FSDP_TRAFFIC: recipe.gradient_traffic}
    return {
        "--grad-reduce-in-bf16": recipe.gradients == "bf16",
        "--accumulate-allreduce-grads-in-fp32": precision == "fp16" and recipe.gradient_traffic == "fp32",
    }


def read_precision(options: Options) -> str:
    halves = [name for name in ("bf16", "fp16") if options.present(f"--{name}")]
    recipes = {name: precision for precision, name in _FP8_RECIPES.items()} | {"delayed": "fp8"}
    fp8 = "fp8" if options.peek("--fp8-recipe") == "custom" else options.choice("--fp8-recipe", recipes)
    older = [options.present(flag) for flag in ("--fp8-hybrid", "--fp8-e4m3")]
    if options.peek("--fp4-recipe") == "nvfp4":
        options.accept("--fp4-recipe")
    if options.text("--fp4-format"):
        return "nvfp4"
    if options.choice("--fp8-format", {"hybrid": True, "e4m3": True}) or any(older):
        return fp8 or "fp8"
    return halves[0] if halves else "fp32"


def read_optimizer(options: Options) -> dict[str, Any]:
    """An optimizer that a recipe has no name for is left unread, and so reported."""
    names = {name: key for key, name in _OPTIMIZERS.items()} | _OTHER_OPTIMIZER_NAMES
    known = (options.peek("--optimizer") or "adam").lower() in names
    optimizer = options.choice("--optimizer", names) if known else None
    states = {name: key for key, name in _STATES.items()} | {"fp16": "bf16"}
    moments = {states.get(options.peek(flag) or "", "fp32") for flag in _MOMENTS}
    state = next(name for name in _STATES if name in moments)  # of two that differ, the wider
    options.accept(*(flag for flag in _MOMENTS if states.get(options.peek(flag) or "") == state))
    if options.peek("--main-params-dtype") == "fp32":
        options.accept("--main-params-dtype")
    if not options.present(_PRECISION_AWARE) or options.has("--optimizer-cpu-offload"):
        state = "fp32"
    if optimizer == "muon":
        options.accept("--no-use-layer-wise-param-layout")
    return {
        "optimizer": optimizer or "adamw",
        "master_weights": "fp32",
        "optimizer_state": "8bit" if options.present("--use-bnb-optimizer") else state,
    }


def read_offload(options: Options) -> bool:
    """Offloading a fraction of the state is priced as offloading all. The fraction is then reported."""
    share = "--optimizer-offload-fraction"
    text = options.peek(share) or "1"
    asked = options.present("--optimizer-cpu-offload")
    if not asked or not re.fullmatch(r"0*\.\d*[1-9]\d*", text):
        options.accept(share)
    options.accept("--overlap-cpu-optimizer-d2h-h2d")
    return asked and text.strip("0.") != ""


def read_weights(options: Options, precision: str) -> bool:
    if options.has("--optimizer-cpu-offload"):  # only delayed scaling allows both, and then it is reported
        return False
    fp8, fp4 = options.present("--fp8-param-gather"), options.present("--fp4-param-gather")
    options.accept("--reuse-grad-buf-for-mxfp8-param-ag")
    return fp4 if precision == "nvfp4" else fp8 and precision in _FP8_RECIPES


def read_gradients(options: Options, precision: str, zero: int) -> dict[str, Any]:
    narrow = options.present("--grad-reduce-in-bf16")
    wide = options.present("--accumulate-allreduce-grads-in-fp32")
    narrow |= options.choice("--main-grads-dtype", _GRADIENT_TYPES) == "bf16"
    stored, sent = (options.choice(flag, _GRADIENT_TYPES) for flag in (_FSDP_GRADIENTS, _FSDP_TRAFFIC))
    if zero >= 2 and not options.has("--use-custom-fsdp"):
        stored = stored or ("fp32" if precision == "fp32" else "bf16")
        return {"gradients": stored, "gradient_traffic": sent or stored}
    stored = "bf16" if narrow and precision != "fp32" else "fp32"
    return {"gradients": stored, "gradient_traffic": "bf16" if precision == "fp16" and not wide else stored}
