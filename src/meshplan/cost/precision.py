"""Low precisions: the casts around each matmul, and the quantised copies of the weights."""

from collections.abc import Iterator

import numpy as np

from meshplan.cost.arrays import Column
from meshplan.cost.operations import MemoryPass, Operation, Passes
from meshplan.cost.table import Constants, Jobs


def cast_operations(
    jobs: Jobs, k: Constants, elements: Column, params: Column, recomputed: Column
) -> Iterator[Operation]:
    """For a part whose matmuls touch `elements` activations and `params` weights."""
    machine, runtime = jobs.machine, jobs.runtime
    passes = np.where(runtime.fuses_casts, k["cast_passes"], k["unfused_cast_passes"])
    # Four bits also need a Hadamard transform, a second level of scales and stochastic rounding.
    passes = (
        passes * np.where(machine.four_bit, k["fp4_casts"], 1.0) * machine.quantised * machine.element_bytes
    )
    uncached = np.logical_not(jobs.recipe.fp8_weights | runtime.caches_quantised_weights)
    yield MemoryPass(Passes(1.0, 1.5, recomputed=recomputed), (elements + params * uncached) * passes)


def working_weight_bytes(jobs: Jobs) -> Column:
    """Bytes of one weight of a layer, as it is gathered and used."""
    return np.where(jobs.recipe.fp8_weights, jobs.machine.operand_bytes, jobs.machine.element_bytes)


def cached_weight_bytes(jobs: Jobs) -> Column:
    """Bytes per weight of the quantised copies that are cached between microbatches.

    The forward pass needs one unless weights are stored quantised, and the backward pass may need a
    transpose.
    """
    machine = jobs.machine
    copies = 1.0 * np.logical_not(jobs.recipe.fp8_weights) + machine.keeps_transpose
    return (machine.quantised & jobs.runtime.caches_quantised_weights) * copies * machine.operand_bytes


def saved_operand_bytes(jobs: Jobs) -> Column:
    """Bytes of one element of a saved activation that only a matmul needs."""
    machine = jobs.machine
    return np.where(
        machine.quantised & jobs.runtime.fuses_casts, machine.operand_bytes, machine.element_bytes
    )
