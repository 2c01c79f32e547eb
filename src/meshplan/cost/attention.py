"""Attention and the other token mixers, apart from their projections, which are ordinary matmuls."""

from collections.abc import Iterator

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.kernels import clock, matmul_rate, memory_rate, padded
from meshplan.cost.operations import Attention, Operation, Passes
from meshplan.cost.recompute import Recomputed
from meshplan.cost.table import Constants, Jobs
from meshplan.spec.runtime import FLASH1, FLASH2, FLASH3, NAIVE

AMPERE_FLOPS, HOPPER_FLOPS, V5P_FLOPS = 312e12, 989e12, 459e12  # the chips that the kernels were written for
_HOPPER_ATTENTION_FLOPS = 600e12  # the speed at which softmax_width and attention_edge are stated
# Flash's backward pass recomputes the scores, so it has five matmuls where the FLOP count has four.
_SCORES_AGAIN = 1.25


def attention_operations(jobs: Jobs, recomputed: Recomputed) -> Iterator[Operation]:
    mixing, tokens = jobs.model.mixing, jobs.tokens / jobs.layout.tp
    softmax = 2 * mixing.heads * (mixing.qk_dim + mixing.v_dim) * mixing.keys * mixing.softmax_share
    runs = Passes(forward=1.0, backward=2.0, recomputed=recomputed.attention)
    yield Attention(runs, tokens * mixing.heads, tokens * (softmax + mixing.scan_flops))


def attention_seconds(jobs: Jobs, k: Constants, attention: Attention) -> Passes:
    mixing, runs = jobs.model.mixing, attention.runs
    forward = _flash(jobs, k, attention.queries)
    backward = _SCORES_AGAIN * forward
    if any_job(naive := jobs.runtime.attention_kernel == NAIVE):
        slow_forward, slow_backward = _naive(jobs, k, attention.queries)
        forward = np.where(naive, slow_forward, forward)
        backward = np.where(naive, slow_backward, backward)
    scan = _scan(jobs, k, attention.queries / mixing.heads) if any_job(mixing.scan_flops > 0) else 0.0
    forward = forward * mixing.softmax_share + scan
    backward = backward * mixing.softmax_share + scan
    return Passes(runs.forward * forward, runs.backward * backward, recomputed=runs.recomputed * forward)


def _scan(jobs: Jobs, k: Constants, tokens: Column) -> Column:
    """Seconds of the recurrence in linear attention or Mamba.

    It steps through the sequence in order, and that part of its time does not shrink with fewer heads.
    """
    mixing = jobs.model.mixing
    peak_ratio = jobs.machine.bf16_flops / HOPPER_FLOPS
    # A scan gains little from a chip faster than an H100. On a slower chip it slows in proportion.
    rate = HOPPER_FLOPS * k["scan_efficiency"] * np.minimum(peak_ratio, peak_ratio ** k["scan_growth"])
    serial_steps = (mixing.scan_flops > 0) * (1 - mixing.softmax_share) * jobs.seq_len / jobs.layout.cp
    return tokens * mixing.scan_flops / rate + serial_steps * k["scan_step"]


def _flash_kernel(jobs: Jobs, k: Constants) -> tuple[Column, Column]:
    """The flash kernel's generation, and the share of the peak that it reaches."""
    machine = jobs.machine
    # AMD's own kernels are tuned for its chips, so they count as the newest. Torch's stock kernels are not.
    stock = machine.amd & jobs.runtime.fsdp2 & (jobs.runtime.attention_kernel < FLASH3)
    kernel = np.where(machine.amd & np.logical_not(stock), FLASH3, jobs.runtime.attention_kernel)
    native_efficiency = np.where(
        kernel == FLASH1,
        k["flash1_efficiency"],
        np.where(kernel == FLASH2, k["flash2_efficiency"], k["flash3_efficiency"]),
    )
    # On a newer chip a kernel speeds up less than the peak does, as softmax and old instructions limit it.
    peak_ratio = np.maximum(machine.bf16_flops / np.where(kernel == FLASH3, HOPPER_FLOPS, AMPERE_FLOPS), 1.0)
    lag: Column = np.where(kernel == FLASH3, k["softmax_lag"], k["old_kernel_lag"])
    on_gpu = (
        native_efficiency
        * peak_ratio**-lag
        * np.where(stock, k["amd_stock_attention"], np.where(machine.amd, k["amd_attention"], 1.0))
        * np.minimum(machine.bf16_efficiency / 0.75, 1.0)
    )
    on_tpu = k["tpu_attention_efficiency"] * np.maximum(machine.bf16_flops / V5P_FLOPS, 1.0) ** -lag
    return kernel, np.where(machine.torus, on_tpu, on_gpu)


def _flash(jobs: Jobs, k: Constants, queries: Column) -> Column:
    """Seconds of a flash kernel's forward pass."""
    mixing, machine = jobs.model.mixing, jobs.machine
    kernel, efficiency = _flash_kernel(jobs, k)

    def width(size: Column) -> Column:
        power_of_two = 2 ** np.ceil(np.log2(size))
        return np.where(
            machine.torus, padded(size, 128), np.where(kernel == FLASH1, power_of_two, padded(size, 32))
        )

    rate = machine.bf16_flops * efficiency
    # Softmax and masked keys are counted as matmul FLOPs, so a faster kernel counts more of them.
    overhead_scale = np.where(machine.torus, 1.0, np.sqrt(rate / _HOPPER_ATTENTION_FLOPS))
    # The efficiencies are for heads of 128; softmax costs the same whatever their width.
    softmax = k["softmax_width"] * overhead_scale
    per_key = 2 * (width(mixing.qk_dim) + width(mixing.v_dim) + softmax) * 256 / (256 + softmax)
    # Blocks that the mask cuts through are computed whole, and each step of ring attention adds more.
    edge = np.where(machine.torus, k["tpu_attention_edge"], k["attention_edge"] * overhead_scale)
    ring_steps = (jobs.layout.cp - 1) * np.logical_not(jobs.recipe.has("cp_exchange", "all-to-all"))
    keys = mixing.keys + edge * (1 + k["ring_edge"] * ring_steps)
    rate = rate * np.where(jobs.recipe.fp8_attention, k["fp8_attention_speedup"], 1.0)
    padded_queries = queries + k["attention_idle_waves"] * machine.cores * 128
    return padded_queries * keys * per_key / (rate * clock(jobs, k)) + k["attention_start"]


def _naive(jobs: Jobs, k: Constants, queries: Column) -> tuple[Column, Column]:
    """The whole score matrix goes through memory several times. Seconds of a forward and a backward run."""
    mixing = jobs.model.mixing
    scores = queries * jobs.seq_len
    width = padded(mixing.qk_dim, 64) + padded(mixing.v_dim, 64)
    unaligned = np.where(mixing.qk_dim % 8 > 0, k["unaligned_slowdown"], 1.0)
    math = 2 * scores * width * unaligned / matmul_rate(jobs, k, quantised=False)
    traffic = scores * k["naive_score_bytes"] / memory_rate(jobs, k)
    return math + traffic, math + 0.65 * traffic


def rotary_table_bytes(jobs: Jobs) -> Column:
    """A cosine and a sine in fp32 for each position of the whole sequence, which cp does not split.

    Latent attention rotates only the part of a key that its values lack, with one angle for two elements.
    """
    mixing = jobs.model.mixing
    pairs = np.where(jobs.model.mixer.latent > 0, (mixing.qk_dim - mixing.v_dim) / 2, mixing.qk_dim)
    return 8 * jobs.seq_len * np.maximum(pairs, 0) * mixing.softmax_share
