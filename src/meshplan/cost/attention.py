"""Seconds that one chip spends in attention and the other token mixers, besides their matmuls."""

import numpy as np

from meshplan.cost.operators import Passes, clock, matmul_rate, memory_rate, padded
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tree import Column
from meshplan.trainers.behaviour import FLASH1, FLASH2, FLASH3, NAIVE

AMPERE_FLOPS, HOPPER_FLOPS, V5P_FLOPS = 312e12, 989e12, 459e12  # the chips that the kernels were written for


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


def _flash_kernel(jobs: Jobs, k: Constants) -> tuple[Column, Column]:
    """Its generation, and the share of the peak that it reaches."""
    machine = jobs.machine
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
    return kernel, np.where(machine.torus, on_tpu, on_gpu)


def _flash(jobs: Jobs, k: Constants, queries: Column) -> Passes:
    mixing, machine = jobs.model.mixing, jobs.machine
    kernel, efficiency = _flash_kernel(jobs, k)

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
    forward = busy * keys * per_key / (machine.wide_flops * efficiency * clock(jobs, k))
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
