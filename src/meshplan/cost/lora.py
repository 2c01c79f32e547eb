"""LoRA: small trained adapters beside frozen weights, which may be quantised."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from meshplan.cost.arrays import Column, maximum
from meshplan.cost.dimensions import LAYER_TARGETS, Adapter, PartShape
from meshplan.cost.operations import Gemm, Launches, MemoryPass, Operation, Passes
from meshplan.cost.table import Constants, Jobs

# Bytes per frozen weight. NF4 has a byte of scale for 64 weights (Dettmers et al. 2023, arXiv 2305.14314).
_BASE_BYTES = {"16bit": 2.0, "8bit": 1.0, "4bit": 0.5 + 0.127 / 8, "fp32": 4.0}
_DEEP = 4096.0  # an inner dimension at which a matmul runs at full speed
OUTPUT_TARGETS = ("o", "down")  # the others read the part's normed input
INPUT_TARGETS = tuple(name for name in LAYER_TARGETS if name not in OUTPUT_TARGETS)


def stacks_experts(jobs: Jobs) -> Column:
    """Grouped kernels need each kind of matrix as one tensor for all the experts."""
    return jobs.recipe.has("expert_kernels", "grouped")


def adapters_of(jobs: Jobs, part: PartShape, targets: tuple[str, ...] = LAYER_TARGETS) -> Adapter:
    """The adapters of those `targets` that the job trains, summed into one."""
    chosen = [
        (jobs.recipe.has("lora_targets", name), adapter)
        for name, adapter in zip(LAYER_TARGETS, part.adapters, strict=True)
        if name in targets
    ]
    total = Adapter(
        *(sum(used * getattr(each, key) for used, each in chosen) for key in vars(part.adapters[0]))
    )
    by_peft = jobs.runtime.peft_adapters
    return replace(
        total,
        count=total.count - by_peft * total.merged_count,
        inputs=total.inputs - by_peft * total.merged_inputs,
        routed_width=total.routed_width + (by_peft & stacks_experts(jobs)) * total.stacked_width,
    )


def adapter_params(jobs: Jobs, part: PartShape) -> Column:
    adapters, layout = adapters_of(jobs, part), jobs.layout
    widths = (adapters.inputs + adapters.outputs) / layout.tp + adapters.routed_width / (
        layout.ep * layout.etp
    )
    return jobs.recipe.lora_rank * widths


def head_adapter_params(jobs: Jobs) -> Column:
    model = jobs.model
    return (
        jobs.recipe.has("lora_targets", "head")
        * jobs.recipe.lora_rank
        * (model.hidden + model.vocab)
        / jobs.layout.tp
    )


def frozen_bytes(jobs: Jobs) -> tuple[Column, Column]:
    """Bytes per frozen weight of a layer, and of the embedding and the head, which are never quantised."""
    base = jobs.recipe.pick("lora_base", _BASE_BYTES)
    return base, np.maximum(base, jobs.machine.element_bytes)


def is_quantised(jobs: Jobs) -> Column:
    return jobs.recipe.has("lora_base", "8bit", "4bit")


def dequantised_bytes(jobs: Jobs) -> Column:
    """A quantised weight is expanded for each matmul, one at a time. Gate and up are separate matrices."""
    model = jobs.model
    widest = maximum(model.dense.activated, model.sparse.activated, model.mixer.activated)
    return is_quantised(jobs) * widest * model.hidden / jobs.layout.tp * jobs.machine.element_bytes


def _active_width(jobs: Jobs, adapters: Adapter) -> Column:
    """Inputs and outputs of the adapters that one token passes through."""
    return adapters.inputs + adapters.outputs + adapters.routed_width * jobs.model.top_k / jobs.model.experts


def lora_operations(
    jobs: Jobs, k: Constants, part: PartShape, params: Column, recomputed: Column
) -> Iterator[Operation]:
    """What adapters, and a quantised base, add to a part that has `params` frozen weights."""
    adapters, size, rank = adapters_of(jobs, part), jobs.machine.element_bytes, jobs.recipe.lora_rank
    width = _active_width(jobs, adapters) / jobs.layout.tp
    # An adapter's two matmuls are thin. Their FLOPs are priced at full speed, and their slowness as memory
    # traffic.
    yield Gemm(Passes(1.0, 1.0, 1.0, recomputed) * (rank / _DEEP), jobs.tokens, width, _DEEP)
    passes = np.where(jobs.recipe.fused_kernels, k["fused_lora_passes"], k["lora_passes"])
    yield MemoryPass(Passes(1.0, 1.5, recomputed=recomputed), jobs.tokens * width * size * passes)
    yield Launches(Passes(1 / 3, 2 / 3, recomputed=recomputed / 3), adapters.count * k["lora_kernels"])
    expanded = is_quantised(jobs) * params * (frozen_bytes(jobs)[0] + size) * k["dequantise_passes"]
    yield MemoryPass(Passes(1.0, 1.0, recomputed=recomputed), expanded)
    yield Launches(Passes(0.5, 0.5, recomputed=recomputed / 2), is_quantised(jobs) * k["dequantise_kernels"])


def flops_saved(jobs: Jobs) -> Column:
    """FLOPs per token that LoRA saves: the frozen weights' gradients, less the adapters' own FLOPs."""
    model = jobs.model
    widths = sum(part.per_layer * _active_width(jobs, adapters_of(jobs, part)) for part in model.parts)
    adapted = model.layers * jobs.recipe.lora_rank * widths + head_adapter_params(jobs) * jobs.layout.tp
    return np.where(jobs.trains_weights, 0.0, model.matmul_flops - 6 * adapted)
