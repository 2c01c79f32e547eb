"""The operations of one microbatch in each part of a layer, and in the embedding."""

from collections.abc import Iterator

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.attention import attention_operations
from meshplan.cost.context_parallel import cp_operations
from meshplan.cost.dimensions import PartShape
from meshplan.cost.experts import expert_operations, routed_elements, routed_tokens
from meshplan.cost.lora import lora_operations
from meshplan.cost.matmuls import matmul_operations
from meshplan.cost.operations import Launches, MemoryPass, Operation, Passes
from meshplan.cost.precision import cast_operations
from meshplan.cost.recompute import Recomputed, recomputed_shares
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tensor_parallel import row_parallel_collectives, tp_operations, tp_route


def _elementwise(jobs: Jobs, k: Constants, part: PartShape, recomputed: Recomputed) -> Iterator[Operation]:
    """Norms, residual adds, activations and rotary embeddings, with the casts and adapters beside them."""
    model, layout, runtime, size = jobs.model, jobs.layout, jobs.runtime, jobs.machine.element_bytes
    fused = np.where(runtime.whole_graph, k["whole_graph_traffic"], 1.0) * size
    # Ungated models have LayerNorm and GELU, which are single kernels anyway. Only RMSNorm, rotary embeddings
    # and gating run as several kernels when unfused.
    is_eager = np.logical_not(jobs.recipe.fused_kernels) & model.gated
    unfused = fused * np.where(is_eager, k["eager_traffic"], 1.0)
    redone = recomputed.whole(jobs, part) + recomputed.alternate
    residual = jobs.residual_tokens * (model.hidden * np.maximum(part.norms, 1) + part.latent)
    per_element = k["residual_passes"] * np.where(runtime.fuses_norms, fused, unfused)
    yield MemoryPass(Passes(1.0, 1.5, recomputed=recomputed.norms), residual * per_element)
    inner = jobs.tokens * (part.projected + part.activated) / layout.tp
    inner_redone = (
        recomputed.mla_up + recomputed.alternate
        if part is model.mixer
        else np.maximum(recomputed.activation, redone)
    )
    yield MemoryPass(Passes(1.0, 1.5, recomputed=inner_redone), inner * (k["inner_passes"] * unfused))
    elements, params = residual + inner, part.split_params / layout.tp
    if any_job(part.routed_params):
        routed = routed_tokens(jobs, k) / layout.etp * (part.routed_projected + part.routed_activated)
        per_element = k["inner_passes"] * np.where(runtime.fuses_routing, fused, unfused)
        yield MemoryPass(Passes(1.0, 1.5, recomputed=recomputed.expert_activation), routed * per_element)
        elements = elements + routed + routed_elements(jobs, k) * (part.routed_params > 0)
        params = params + part.routed_params / (layout.ep * layout.etp)
    if any_job(
        accumulates := np.logical_not(runtime.fuses_accumulation | runtime.whole_graph) & jobs.trains_weights
    ):
        yield MemoryPass(Passes(weight=accumulates), params * k["accumulation_bytes"])
    # A gated block has about twice the operators of a plain one. Unfused, each is a kernel to launch.
    op_by_op = np.logical_not(jobs.recipe.fused_kernels) | runtime.calls_each_operator
    kernels = np.where(op_by_op, np.where(model.gated, k["eager_kernels"], k["ungated_eager_kernels"]), 1.0)
    kernels = kernels + k["parallel_kernels"] * ((layout.tp > 1) + np.log2(layout.cp))
    yield Launches(Passes(1 / 3, 2 / 3, recomputed=redone / 3), kernels / 2)
    if any_job(jobs.machine.quantised):
        yield from cast_operations(jobs, k, elements, params, redone)
    if any_job(jobs.recipe.lora_rank):
        yield from lora_operations(jobs, k, part, params, redone)


def part_operations(jobs: Jobs, k: Constants) -> list[list[Operation]]:
    """The operations of one token mixer, of one dense MLP and of one MoE block, in that order."""
    model, recomputed, route = jobs.model, recomputed_shares(jobs), tp_route(jobs, k)

    def operations_of(part: PartShape) -> Iterator[Operation]:
        for weight in part.weights:
            redone = recomputed.matmul(jobs, part, weight)
            yield from matmul_operations(jobs, k, weight, recomputed=redone, quantised=jobs.machine.quantised)
        yield from _elementwise(jobs, k, part, recomputed)
        if any_job(jobs.layout.tp > 1):
            yield from tp_operations(jobs, route, part, recomputed)
        if part is model.mixer:
            yield from attention_operations(jobs, recomputed)
            yield from cp_operations(jobs, k, recomputed)
        if part is model.sparse:
            yield from expert_operations(jobs, k, recomputed)

    return [list(operations_of(part)) if any_job(part.per_layer) else [] for part in model.parts]


def embedding_operations(jobs: Jobs, k: Constants) -> Iterator[Operation]:
    """Only the collectives of a split embedding: the lookup itself is too small to count."""
    if any_job(jobs.layout.tp > 1):
        yield from row_parallel_collectives(jobs, tp_route(jobs, k), 1.0)


def part_counts(jobs: Jobs, layers: Column, leading: Column) -> tuple[Column, Column, Column]:
    """The mixers, dense parts and expert parts in `layers` layers, of which the first `leading` are dense."""
    model = jobs.model
    body = (layers - leading) / np.maximum(model.layers - model.leading_dense, 1)
    dense = leading + body * np.maximum(model.dense.per_layer * model.layers - model.leading_dense, 0)
    return layers * model.mixer.per_layer, dense, body * model.sparse.per_layer * model.layers
