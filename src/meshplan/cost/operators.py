"""Seconds that one chip spends in matmuls and memory-bound operators."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.anatomy import Matmul, PartShape
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.traffic import routed_elements
from meshplan.cost.tree import Column

TILE = 128
TILE_AREA = 2 * TILE * TILE  # outputs that one core computes at a time


@dataclass(frozen=True)
class Passes:
    forward: Column
    backward: Column  # the gradient of the input
    weight: Column = 0.0  # the gradient of the weights

    @property
    def total(self) -> Column:
        return self.forward + self.backward + self.weight

    def __add__(self, other: "Passes") -> "Passes":
        return Passes(
            self.forward + other.forward, self.backward + other.backward, self.weight + other.weight
        )

    def __mul__(self, factor: Column) -> "Passes":
        return Passes(self.forward * factor, self.backward * factor, self.weight * factor)


def padded(size: Column, multiple: Column) -> Column:
    return np.ceil(size / multiple) * multiple


def memory_rate(jobs: Jobs, k: Constants) -> Column:
    return jobs.machine.hbm_bandwidth * k["memory_efficiency"]


def clock(jobs: Jobs, k: Constants) -> Column:
    """Its speed under its power cap, against that at its rating."""
    return jobs.machine.power_share ** k["power_exponent"]


def matmul_rate(jobs: Jobs, k: Constants, *, wide: bool = False) -> Column:
    """FLOP/s of a large matmul in a long run, where heat and power hold a chip below its best burst."""
    machine = jobs.machine
    peak = machine.wide_flops if wide else machine.peak_flops
    best = machine.wide_efficiency if wide else machine.efficiency
    affordable = k["gpu_sustained"] * machine.density ** -k["throttle_exponent"]
    if not wide:
        affordable = affordable * np.where(machine.fp8, k["fp8_affordable"], 1.0)
    on_gpu = (best**-6.0 + affordable**-6.0) ** (-1 / 6)  # the lesser, smoothly
    return peak * np.where(machine.torus, best * k["tpu_sustained"], on_gpu) * clock(jobs, k)


def local_shape(jobs: Jobs, matmul: Matmul) -> tuple[Column, Column, Column, Column]:
    """Groups, rows in each, outputs and inputs of a matmul on one chip."""
    layout = jobs.layout
    rows = np.where(matmul.column | matmul.row, jobs.tokens, jobs.stream_tokens) * matmul.uses
    groups: Column = 1.0
    ways = layout.tp
    if np.any(matmul.routed):
        groups = np.where(matmul.routed, jobs.model.experts / layout.ep, 1.0)
        rows = np.where(matmul.routed, jobs.routed_tokens * matmul.uses / groups, rows)
        ways = np.where(matmul.routed, layout.etp, layout.tp)
    outputs = matmul.outputs / np.where(matmul.column, ways, 1)
    return groups, rows, outputs, matmul.inputs / np.where(matmul.row, ways, 1)


def matmul_time(jobs: Jobs, k: Constants, matmul: Matmul, *, wide: bool = False) -> Passes:
    """Each pass is a roofline over whole tiles, with a part-filled last wave and a ramp along the sum."""
    machine = jobs.machine
    groups, rows, outputs, inputs = local_shape(jobs, matmul)
    ragged = (outputs % TILE > 0) | (inputs % TILE > 0)
    rows, outputs, inputs = padded(rows, TILE), padded(outputs, TILE), padded(inputs, TILE)
    per_flop = 2 / matmul_rate(jobs, k, wide=wide)
    ramp = k["matmul_ramp"]
    if np.any(matmul.routed):
        grouped = _grouped_efficiency(jobs, k) * np.where(ragged, k["ragged_efficiency"], 1.0)
        per_flop = per_flop / np.where(groups > 1, grouped, 1.0)
        ramp = ramp + (groups > 1) * k["grouped_ramp"] * moe_age(jobs, k)
    idle = k["idle_wave_share"] * machine.cores * TILE_AREA
    per_byte = groups / memory_rate(jobs, k)
    read = machine.element_bytes / np.where(machine.fp8 & (not wide), 2, 1)

    def one_pass(area: Column, depth: Column, operands: Column, written: Column) -> Column:
        math = (groups * area + idle) * (depth + ramp) * per_flop
        # Operands are read again for each block of outputs that the cache can serve.
        operands = np.maximum(operands, 2 * area * depth / k["cache_block"])
        traffic = (operands * read + area * written) * per_byte
        return np.sqrt(math * math + traffic * traffic) * matmul.count

    left, right, weights = rows * inputs, rows * outputs, inputs * outputs
    accumulated = np.where(jobs.trainer.fuses_accumulation, 2 * jobs.trainer.gradient_bytes, 2.0)
    return Passes(
        one_pass(right, inputs, left + weights, machine.element_bytes),
        one_pass(left, outputs, right + weights, machine.element_bytes),
        one_pass(weights, rows, left + right, accumulated),
    )


def _grouped_efficiency(jobs: Jobs, k: Constants) -> Column:
    on_gpu = np.where(tuned_experts(jobs), k["grouped_efficiency"], k["plain_grouped_efficiency"])
    return np.where(jobs.machine.torus, k["tpu_grouped_efficiency"], on_gpu)


def _traffic_factors(jobs: Jobs, k: Constants) -> tuple[Column, Column]:
    """Memory traffic against the fused kernels of 2024: of fused operators, and of the others."""
    trainer = jobs.trainer
    age = np.clip(2024 - trainer.year, -2, 5)
    fused = np.where(trainer.whole_graph, k["whole_graph_traffic"], k["fusion_gain"] ** age)
    # LayerNorm and GELU are single kernels even in eager mode; RMSNorm, rotary and gating are not.
    return fused, fused * (1 + trainer.eager * jobs.model.gated * (k["eager_traffic"] - 1))


def _accumulation_time(jobs: Jobs, k: Constants, part: PartShape) -> Column:
    """Adding a microbatch's gradients to their sum, where the matmul does not."""
    layout, trainer = jobs.layout, jobs.trainer
    params = part.split_params / layout.tp + part.routed_params / (layout.ep * layout.etp)
    apart = np.logical_not(trainer.fuses_accumulation | trainer.whole_graph)
    return params * (apart * k["accumulation_bytes"] / memory_rate(jobs, k))


def elementwise_time(jobs: Jobs, k: Constants, part: PartShape) -> Passes:
    """Norms, residual adds, activations, rotary embeddings, fp8 casts, routing and adding up gradients."""
    model, machine, trainer = jobs.model, jobs.machine, jobs.trainer
    stream = jobs.stream_tokens * (model.hidden * np.maximum(part.norms, 1) + part.latent)
    inner = jobs.tokens * (part.projected + part.activated) / jobs.layout.tp
    fused, unfused = _traffic_factors(jobs, k)
    passes = stream * k["stream_passes"] * np.where(trainer.fuses_norms, fused, unfused)
    passes, elements = passes + inner * k["inner_passes"] * unfused, stream + inner
    if np.any(part.routed_params):
        routed = jobs.tokens * (part.routed_projected + part.routed_activated) / jobs.layout.tp
        permuted = routed_elements(jobs) * (part.routed_params > 0)
        passes = passes + routed * k["inner_passes"] * np.where(tuned_experts(jobs), fused, unfused)
        passes = passes + permuted * k["permute_passes"] * moe_lag(jobs, k)
        elements = elements + routed + permuted
    casts = machine.fp8 * np.where(trainer.fp8_engine, k["fp8_cast_passes"], k["unfused_cast_passes"])
    forward = (passes + casts * elements) * machine.element_bytes / memory_rate(jobs, k)
    return Passes(forward, 1.5 * forward, _accumulation_time(jobs, k, part))


def tuned_experts(jobs: Jobs) -> Column:
    """FSDP without expert parallelism is taken to wrap a plain Hugging Face model."""
    return jobs.trainer.tuned_experts & ((jobs.layout.ep > 1) | np.logical_not(jobs.trainer.dtensor))


def moe_age(jobs: Jobs, k: Constants) -> Column:
    """What routing costs against the software of 2025. Its kernels are still improving."""
    return np.where(jobs.trainer.year >= 2026, k["moe_2026"], 1.0)


def moe_lag(jobs: Jobs, k: Constants) -> Column:
    """What routing costs against a tuned stack of 2025."""
    return moe_age(jobs, k) * np.where(tuned_experts(jobs), 1.0, k["plain_routing"])
