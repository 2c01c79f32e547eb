"""Seconds that one chip spends in matmuls, attention and memory-bound operators."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.anatomy import Matmul, PartShape
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tree import Column
from meshplan.trainers.behaviour import FLASH1, FLASH2, FLASH3, NAIVE

TILE = 128
TILE_AREA = 2 * TILE * TILE  # outputs that one core computes at a time
AMPERE_FLOPS, HOPPER_FLOPS, V5P_FLOPS = 312e12, 989e12, 459e12  # the chips that the kernels were written for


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


def _clock(jobs: Jobs, k: Constants) -> Column:
    return jobs.machine.power_share ** k["power_exponent"]


def matmul_rate(jobs: Jobs, k: Constants, *, wide: bool = False) -> Column:
    """FLOP/s of a large matmul in a long run, where heat and power hold a chip below its best burst."""
    machine = jobs.machine
    peak = machine.wide_flops if wide else machine.peak_flops
    best = machine.wide_efficiency if wide else machine.efficiency
    affordable = k["gpu_sustained"] * machine.density ** -k["throttle_exponent"]
    if not wide:
        affordable = affordable * np.where(machine.fp8, k["fp8_affordable"], 1.0)
    on_gpu = (best**-6.0 + affordable**-6.0) ** (-1 / 6)
    return peak * np.where(machine.torus, best * k["tpu_sustained"], on_gpu) * _clock(jobs, k)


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
    on_gpu = np.where(jobs.trainer.tuned_experts, k["grouped_efficiency"], k["plain_grouped_efficiency"])
    return np.where(jobs.machine.torus, k["tpu_grouped_efficiency"], on_gpu)


def attention_time(jobs: Jobs, k: Constants) -> Passes:
    """The weightless part of the average token mixer."""
    mixing, machine, kernel = jobs.model.mixing, jobs.machine, jobs.trainer.kernel
    queries = jobs.tokens * mixing.heads / jobs.layout.tp
    softmax = _flash(jobs, k, queries)
    if np.any(kernel == NAIVE):
        softmax = softmax * (kernel != NAIVE) + _naive(jobs, k, queries) * (kernel == NAIVE)
    scan = jobs.tokens * mixing.scan_flops / jobs.layout.tp / (machine.wide_flops * k["scan_efficiency"])
    mixed: Passes = softmax * mixing.softmax_share + Passes(scan, 2 * scan)
    return mixed


def _flash(jobs: Jobs, k: Constants, queries: Column) -> Passes:
    mixing, machine = jobs.model.mixing, jobs.machine
    # AMD's own kernels are written for its chips, whatever generation they are named after. Torch's are not.
    stock = machine.amd & jobs.trainer.dtensor & (jobs.trainer.kernel < FLASH3)
    kernel = np.where(machine.amd & np.logical_not(stock), FLASH3, jobs.trainer.kernel)
    at_home = np.where(
        kernel == FLASH1,
        k["flash1_efficiency"],
        np.where(kernel == FLASH2, k["flash2_efficiency"], k["flash3_efficiency"]),
    )
    # On a later chip a kernel gains less than the peak does: softmax and old instructions hold it back.
    newer = np.maximum(machine.wide_flops / np.where(kernel == FLASH3, HOPPER_FLOPS, AMPERE_FLOPS), 1.0)
    lag: Column = np.where(kernel == FLASH3, k["softmax_lag"], k["old_kernel_lag"])
    on_gpu = (
        at_home
        * newer**-lag
        * np.where(stock, k["amd_stock_attention"], np.where(machine.amd, k["amd_attention"], 1.0))
        * np.minimum(machine.wide_efficiency / 0.75, 1.0)
    )
    on_tpu = k["tpu_attention_efficiency"] * np.maximum(machine.wide_flops / V5P_FLOPS, 1.0) ** -lag
    efficiency = np.where(machine.torus, on_tpu, on_gpu)

    def width(size: Column) -> Column:
        power_of_two = 2 ** np.ceil(np.log2(size))
        return np.where(
            machine.torus, padded(size, 128), np.where(kernel == FLASH1, power_of_two, padded(size, 32))
        )

    # The efficiencies are for heads of 128; softmax costs the same whatever their width.
    softmax = k["softmax_width"]
    per_key = 2 * (width(mixing.qk_dim) + width(mixing.v_dim) + softmax) * 256 / (256 + softmax)
    # Blocks on the mask's edge are computed whole, and each ring step has edges of its own.
    edge = np.where(machine.torus, k["tpu_attention_edge"], k["attention_edge"])
    keys = mixing.keys + edge * (1 + k["ring_edge"] * (jobs.layout.cp - 1))
    busy = queries + k["idle_wave_share"] * machine.cores * 128
    forward = busy * keys * per_key / (machine.wide_flops * efficiency * _clock(jobs, k))
    return Passes(forward, 2.5 * forward)


def _naive(jobs: Jobs, k: Constants, queries: Column) -> Passes:
    """The whole score matrix goes through memory several times."""
    mixing = jobs.model.mixing
    scores = queries * jobs.seq_len
    width = padded(mixing.qk_dim, 64) + padded(mixing.v_dim, 64)
    unaligned = np.where(mixing.qk_dim % 8 > 0, k["unaligned_slowdown"], 1.0)
    math = 2 * scores * width * unaligned / matmul_rate(jobs, k, wide=True)
    traffic = scores * k["naive_score_bytes"] / memory_rate(jobs, k)
    return Passes(math + traffic, 2 * math + 1.3 * traffic)


def elementwise_time(jobs: Jobs, k: Constants, part: PartShape) -> Passes:
    """Norms, residual adds, activations, rotary embeddings, fp8 casts, routing and adding up gradients."""
    model, machine, trainer, layout = jobs.model, jobs.machine, jobs.trainer, jobs.layout
    stream = jobs.stream_tokens * (model.hidden * np.maximum(part.norms, 1) + part.latent)
    inner = jobs.tokens * (part.projected + part.activated) / jobs.layout.tp
    # LayerNorm and GELU are single kernels even in eager mode; RMSNorm, rotary and gating are not.
    fused = np.where(trainer.whole_graph, k["whole_graph_traffic"], k["fusion_gain"] ** _age(jobs))
    unfused = fused * (1 + trainer.eager * model.gated * (k["eager_traffic"] - 1))
    passes = stream * k["stream_passes"] * np.where(trainer.fuses_norms, fused, unfused)
    passes, elements = passes + inner * k["inner_passes"] * unfused, stream + inner
    if np.any(part.routed_params):
        routed = jobs.tokens * (part.routed_projected + part.routed_activated) / jobs.layout.tp
        permuted = jobs.routed_tokens * model.top_k * model.routed_width * (part.routed_params > 0)
        passes = passes + routed * k["inner_passes"] * np.where(trainer.tuned_experts, fused, unfused)
        passes = passes + permuted * k["permute_passes"] * moe_lag(jobs, k)
        elements = elements + routed + permuted
    casts = machine.fp8 * np.where(trainer.fp8_engine, k["fp8_cast_passes"], k["unfused_cast_passes"])
    forward = (passes + casts * elements) * machine.element_bytes / memory_rate(jobs, k)
    params = part.split_params / layout.tp + part.routed_params / (layout.ep * layout.etp)
    apart = np.logical_not(trainer.fuses_accumulation | trainer.whole_graph)
    accumulation = params * (apart * k["accumulation_bytes"] / memory_rate(jobs, k))
    return Passes(forward, 1.5 * forward, accumulation)


def _age(jobs: Jobs) -> Column:
    return np.clip(2024 - jobs.trainer.year, -2, 5)


def moe_age(jobs: Jobs, k: Constants) -> Column:
    """What routing costs against the software of 2025. Its kernels are still improving."""
    return np.where(jobs.trainer.year >= 2026, k["moe_2026"], 1.0)


def moe_lag(jobs: Jobs, k: Constants) -> Column:
    return moe_age(jobs, k) * np.where(jobs.trainer.tuned_experts, 1.0, k["plain_routing"])
