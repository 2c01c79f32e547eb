"""Seconds that one chip takes for a matmul, or for a pass over its memory."""

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.operations import Gemm
from meshplan.cost.table import Constants, Jobs

TILE = 128
TILE_AREA = 2 * TILE * TILE  # outputs that one core computes at a time


def padded(size: Column, multiple: Column) -> Column:
    return np.ceil(size / multiple) * multiple


def memory_rate(jobs: Jobs, k: Constants) -> Column:
    return jobs.machine.hbm_bandwidth * k["memory_efficiency"]


def clock(jobs: Jobs, k: Constants) -> Column:
    """The chip's speed under its power cap, as a share of that at its rated power."""
    return jobs.machine.power_share ** k["power_exponent"]


def matmul_rate(jobs: Jobs, k: Constants, *, quantised: bool) -> Column:
    """FLOP/s of a large matmul in a long run, where heat and power hold a chip below its best burst."""
    machine = jobs.machine
    peak = machine.peak_flops if quantised else machine.bf16_flops
    best = machine.efficiency if quantised else machine.bf16_efficiency
    power_limited = k["gpu_sustained"] * machine.density ** -k["throttle_exponent"]
    if quantised:
        power_limited = power_limited * np.where(machine.four_bit, k["fp4_affordable"], k["fp8_affordable"])
        peak = peak * np.where(machine.scales_in_software, k["software_scaling_efficiency"], 1.0)
    on_gpu = (best**-6.0 + power_limited**-6.0) ** (-1 / 6)  # a smooth minimum of the two
    return peak * np.where(machine.torus, best * k["tpu_sustained"], on_gpu) * clock(jobs, k)


class GemmTimer:
    """Times the matmuls of a table of jobs, working out once what they have in common."""

    def __init__(self, jobs: Jobs, k: Constants) -> None:
        self.jobs, self.k, self.per_byte = jobs, k, 1 / memory_rate(jobs, k)
        self.plain_rate = matmul_rate(jobs, k, quantised=False)
        self.low_rate = (
            matmul_rate(jobs, k, quantised=True) if any_job(jobs.machine.quantised) else self.plain_rate
        )
        self.idle_outputs = k["idle_wave_share"] * jobs.machine.cores * TILE_AREA
        on_gpu = np.where(
            jobs.runtime.tuned_grouped_gemm, k["grouped_efficiency"], k["stock_grouped_efficiency"]
        )
        self.grouped_efficiency = np.where(jobs.machine.torus, k["tpu_grouped_efficiency"], on_gpu)

    def seconds(self, gemm: Gemm) -> Column:
        """A fixed start, plus a smooth maximum of arithmetic and memory traffic. See docs/model.md."""
        k, machine = self.k, self.jobs.machine
        rows, columns, depth = (padded(side, TILE) for side in (gemm.rows, gemm.columns, gemm.depth))
        rate: Column = np.where(gemm.quantised, self.low_rate, self.plain_rate)
        per_flop, ramp = 2 / rate, k["matmul_ramp"]
        if any_job(grouped := gemm.groups > 1):
            efficiency = self.grouped_efficiency * np.where(gemm.ragged, k["ragged_efficiency"], 1.0)
            per_flop = per_flop / np.where(grouped, efficiency, 1.0)
            ramp = ramp + grouped * k["grouped_ramp"]
        outputs = rows * columns
        math = (gemm.groups * outputs + self.idle_outputs) * (depth + ramp) * per_flop
        # The cache holds the operands of only one block of outputs, so each block reads its own from memory.
        operands = depth * np.maximum(rows + columns, outputs * (2 / k["cache_block"]))
        read = np.where(gemm.quantised, machine.operand_bytes, machine.element_bytes)
        traffic = (operands * read + outputs * gemm.output_bytes) * (gemm.groups * self.per_byte)
        return np.sqrt(math * math + traffic * traffic) + k["matmul_start"]
