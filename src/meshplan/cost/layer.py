"""The operations of one microbatch in each part of a layer, and in the embedding."""

from collections.abc import Iterator

import numpy as np

from meshplan.cost.attention import attention_operations
from meshplan.cost.context_parallel import cp_operations
from meshplan.cost.dimensions import PartShape
from meshplan.cost.experts import expert_operations, routed_elements, routed_tokens
from meshplan.cost.lora import lora_operations
from meshplan.cost.matmuls import matmul_operations
from meshplan.cost.operations import Launches, MemoryPass, Operation, Passes
from meshplan.cost.precision import cast_operations
from meshplan.cost.recompute import Recomputed, recomputed
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tensor_parallel import leaving, tp_operations, tp_route
from meshplan.cost.tree import Column, some


def _elementwise(jobs: Jobs, k: Constants, part: PartShape, redone: Recomputed) -> Iterator[Operation]:
    """Norms, residual adds, activations and rotary embeddings, with the casts and adapters beside them."""
    model, layout, runtime, size = jobs.model, jobs.layout, jobs.runtime, jobs.machine.element_bytes
    fused = np.where(runtime.whole_graph, k["whole_graph_traffic"], 1.0) * size
    # LayerNorm and GELU are single kernels anyway. It is RMSNorm, rotary and gating that come apart.
    is_eager = np.logical_not(jobs.recipe.fused_kernels) & model.gated
    unfused, again = (
        fused * np.where(is_eager, k["eager_traffic"], 1.0),
        redone.whole(jobs, part) + redone.alternate,
    )
    residual = jobs.residual_tokens * (model.hidden * np.maximum(part.norms, 1) + part.latent)
    per_element = k["residual_passes"] * np.where(runtime.fuses_norms, fused, unfused)
    yield MemoryPass(Passes(1.0, 1.5, redone=redone.norms), residual * per_element)
    inner = jobs.tokens * (part.projected + part.activated) / layout.tp
    inner_again = (
        redone.mla_up + redone.alternate if part is model.mixer else np.maximum(redone.activation, again)
    )
    yield MemoryPass(Passes(1.0, 1.5, redone=inner_again), inner * (k["inner_passes"] * unfused))
    elements, params = residual + inner, part.split_params / layout.tp
    if some(part.routed_params):
        routed = routed_tokens(jobs, k) / layout.etp * (part.routed_projected + part.routed_activated)
        per_element = k["inner_passes"] * np.where(runtime.fuses_routing, fused, unfused)
        yield MemoryPass(Passes(1.0, 1.5, redone=redone.expert_activation), routed * per_element)
        elements = elements + routed + routed_elements(jobs, k) * (part.routed_params > 0)
        params = params + part.routed_params / (layout.ep * layout.etp)
    if some(adds := np.logical_not(runtime.fuses_accumulation | runtime.whole_graph) & jobs.trains_weights):
        yield MemoryPass(Passes(weight=adds), params * k["accumulation_bytes"])
    # A gated block has about twice the operators of a plain one. Unfused, each is a kernel to launch.
    stepwise = np.logical_not(jobs.recipe.fused_kernels) | runtime.calls_each_operator
    kernels = np.where(stepwise, np.where(model.gated, k["eager_kernels"], k["ungated_eager_kernels"]), 1.0)
    kernels = kernels + k["parallel_kernels"] * ((layout.tp > 1) + np.log2(layout.cp))
    yield Launches(Passes(1 / 3, 2 / 3, redone=again / 3), kernels / 2)
    if some(jobs.machine.quantised):
        yield from cast_operations(jobs, k, elements, params, again)
    if some(jobs.recipe.lora_rank):
        yield from lora_operations(jobs, k, part, params, again)


def part_operations(jobs: Jobs, k: Constants) -> list[list[Operation]]:
    """For each of the model's three kinds of part, the operations of one such part."""
    model, redone, route = jobs.model, recomputed(jobs), tp_route(jobs, k)

    def of(part: PartShape) -> Iterator[Operation]:
        for weight in part.weights:
            again = redone.matmul(jobs, part, weight)
            yield from matmul_operations(jobs, k, weight, redone=again, quantised=jobs.machine.quantised)
        yield from _elementwise(jobs, k, part, redone)
        if some(jobs.layout.tp > 1):
            yield from tp_operations(jobs, route, part, redone)
        if part is model.mixer:
            yield from attention_operations(jobs, redone)
            yield from cp_operations(jobs, k, redone)
        if part is model.sparse:
            yield from expert_operations(jobs, k, redone)

    return [list(of(part)) if some(part.per_layer) else [] for part in model.parts]


def embedding_operations(jobs: Jobs, k: Constants) -> Iterator[Operation]:
    """The lookup itself is too small to count."""
    if some(jobs.layout.tp > 1):
        yield from leaving(jobs, tp_route(jobs, k), 1.0)


def part_counts(jobs: Jobs, layers: Column, leading: Column) -> tuple[Column, Column, Column]:
    """The mixers, dense parts and expert parts in `layers` layers, of which the first `leading` are dense."""
    model = jobs.model
    body = (layers - leading) / np.maximum(model.layers - model.leading_dense, 1)
    dense = leading + body * np.maximum(model.dense.per_layer * model.layers - model.leading_dense, 0)
    return layers * model.mixer.per_layer, dense, body * model.sparse.per_layer * model.layers
