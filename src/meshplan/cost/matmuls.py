"""The three matmuls of a weight: forward, the input's gradient and the weight's gradient."""

from collections.abc import Iterator

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.dimensions import Weight
from meshplan.cost.experts import routed_tokens
from meshplan.cost.kernels import TILE
from meshplan.cost.operations import Gemm, Operation, Passes
from meshplan.cost.table import Constants, Jobs


def matmul_operations(
    jobs: Jobs, k: Constants, weight: Weight, *, recomputed: Column, quantised: Column
) -> Iterator[Operation]:
    layout, count, size = jobs.layout, weight.count, jobs.machine.element_bytes
    tokens = np.where(weight.column | weight.row, jobs.tokens, jobs.residual_tokens) * weight.uses
    groups: Column = 1.0
    split_degree = layout.tp
    if any_job(weight.routed):
        experts = np.where(weight.routed, jobs.model.experts / layout.ep, 1.0)
        tokens = np.where(weight.routed, routed_tokens(jobs, k) * weight.uses / experts, tokens)
        split_degree = np.where(weight.routed, layout.etp, layout.tp)
        looped = jobs.recipe.has("expert_kernels", "looped")
        groups = np.where(looped, 1.0, experts)
        count = count * np.where(looped, experts, 1.0)
    outputs = weight.outputs / np.where(weight.column, split_degree, 1)
    inputs = weight.inputs / np.where(weight.row, split_degree, 1)
    ragged = (outputs % TILE > 0) | (inputs % TILE > 0)
    yield Gemm(
        Passes(forward=count, recomputed=count * recomputed),
        tokens,
        outputs,
        inputs,
        groups,
        quantised,
        size,
        ragged,
    )
    yield Gemm(Passes(backward=count), tokens, inputs, outputs, groups, quantised, size, ragged)
    if any_job(jobs.trains_weights):
        stored = jobs.recipe.pick("gradients", {"fp32": 4.0, "bf16": 2.0})
        # A matmul that accumulates the gradient reads the running sum, and writes it back.
        written = np.where(jobs.runtime.fuses_accumulation, 2 * stored, size)
        yield Gemm(
            Passes(weight=count * jobs.trains_weights),
            outputs,
            inputs,
            tokens,
            groups,
            quantised,
            written,
            ragged,
        )
