"""Bytes that a part of a layer keeps for its backward pass, for one microbatch on one chip."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from meshplan.cost import eager_modules
from meshplan.cost.arrays import Column, any_job, plus
from meshplan.cost.context_parallel import cp_saved_bytes
from meshplan.cost.dimensions import PartShape
from meshplan.cost.experts import gathered_token_bytes, routed_elements, routed_tokens
from meshplan.cost.lora import INPUT_TARGETS, OUTPUT_TARGETS, adapters_of
from meshplan.cost.precision import saved_operand_bytes
from meshplan.cost.recompute import Recomputed
from meshplan.cost.table import Constants, Jobs
from meshplan.spec.columns import FULL
from meshplan.spec.runtime import NAIVE

SCORE_BYTES = 5  # softmax output, dropout mask and dropout output (Korthikanti et al. 2022)

Saved = list[tuple[Column, Column]]  # each tensor's bytes, and the share of layers that recompute it


@dataclass(frozen=True)
class _Elements:
    """A part's activations, in elements."""

    part: PartShape
    is_mixer: bool
    split: Column  # tokens / tp: multiply by a width that tp splits to get its elements
    residual: Column  # the chip's share of the residual stream
    whole: Column  # the residual stream, gathered
    normed: Column  # the input of the first matmuls
    projected: Column  # their outputs
    activated: Column  # the input of the last matmul
    dispatched: Column  # the same three for the routed experts
    routed_projected: Column
    routed_activated: Column

    @classmethod
    def of(cls, jobs: Jobs, k: Constants, part: PartShape) -> Self:
        split, routed = jobs.tokens / jobs.layout.tp, any_job(part.routed_params)
        residual = jobs.residual_tokens * jobs.model.hidden
        whole = jobs.tokens * jobs.model.hidden
        routed_split = routed_tokens(jobs, k) / jobs.layout.etp if routed else 0.0
        return cls(
            part=part,
            is_mixer=part is jobs.model.mixer,
            split=split,
            residual=residual,
            whole=whole,
            normed=np.where(jobs.runtime.keeps_gathered_input & (part.split_params > 0), whole, residual),
            projected=split * part.projected,
            activated=split * part.activated,
            dispatched=routed_elements(jobs, k) * (part.routed_params > 0) if routed else 0.0,
            routed_projected=routed_split * part.routed_projected,
            routed_activated=routed_split * part.routed_activated,
        )


def _input_copies(jobs: Jobs, part: PartShape, targets: tuple[str, ...]) -> Column:
    """A matmul's input is saved only for a weight gradient: that of the weight itself, or of its adapters."""
    if not any_job(jobs.recipe.lora_rank):
        return 1.0
    adapters = adapters_of(jobs, part, targets).count
    return np.where(
        jobs.trains_weights,
        1.0,
        np.where(jobs.runtime.copies_adapter_input, adapters, np.minimum(adapters, 1)),
    )


def _saved_tensors(jobs: Jobs, k: Constants, sizes: _Elements, recomputed: Recomputed) -> Saved:
    part, runtime, size, operand = (
        sizes.part,
        jobs.runtime,
        jobs.machine.element_bytes,
        saved_operand_bytes(jobs),
    )
    # Unfused kernels also save their intermediates: the gate's activation, and fp32 values inside norms.
    eager = np.logical_not(jobs.recipe.fused_kernels) & jobs.model.gated
    in_norms = k["eager_norm_bytes"] * (eager & np.logical_not(runtime.fuses_norms))
    normed = sizes.normed * operand * _input_copies(jobs, part, INPUT_TARGETS)
    saved: Saved = [
        (
            sizes.residual * part.norms * size + 2 * jobs.residual_tokens * part.latent * size,
            recomputed.layers,
        ),
        (normed + sizes.residual * part.norms * in_norms, recomputed.norms),
    ]
    if sizes.is_mixer:
        mixing = jobs.model.mixing
        scores = sizes.split * mixing.heads * jobs.seq_len * mixing.softmax_share * SCORE_BYTES
        projected = sizes.projected * np.where(jobs.recipe.fp8_attention, 1.0, size)
        return [
            *saved,
            (projected, np.where(part.latent > 0, recomputed.mla_up, recomputed.layers)),
            (sizes.split * part.normed * size * eager, recomputed.norms),
            (scores * (runtime.attention_kernel == NAIVE) + cp_saved_bytes(jobs), recomputed.attention),
            # The output projection needs attention's output, unless a compiler redoes attention for it too.
            (sizes.activated * size, np.where(runtime.whole_graph, recomputed.attention, recomputed.layers)),
        ]
    whole = recomputed.whole(jobs, part)
    activated = operand * _input_copies(jobs, part, OUTPUT_TARGETS) + size * eager
    saved += [
        (sizes.projected * size, whole),
        (sizes.activated * activated, np.maximum(recomputed.activation, whole)),
    ]
    if any_job(part.routed_params):
        inputs = operand * jobs.trains_weights
        outputs = np.where(runtime.combines_experts_in_fp32, 4.0, size)
        outputs = outputs * np.logical_not(runtime.scales_inside_experts)
        intermediates = size * eager * runtime.expert_intermediates
        saved += [
            (sizes.dispatched * (inputs + outputs) + sizes.routed_projected * size, whole),
            (sizes.routed_activated * (inputs + intermediates), recomputed.expert_activation),
        ]
    return saved


def _every_other_matmul(jobs: Jobs, sizes: _Elements) -> Column:
    """Elements that torchtitan's selective policy keeps: every other matmul's output, and collectives'.

    Measured peaks, and a count of torchtitan's own step, show that a low precision keeps no more.
    """
    model, layout, part = jobs.model, jobs.layout, sizes.part
    scattered = sizes.residual * (layout.sp & (layout.tp > 1))
    if sizes.is_mixer:
        keys = sizes.split * np.minimum(model.mixing.kv_heads * model.mixing.qk_dim, part.projected / 2)
        # Naive attention makes its scores with a batched matmul, in fp32, and the policy keeps all of those.
        scores = sizes.split * model.mixing.heads * jobs.seq_len * model.mixing.softmax_share
        scores = scores * (jobs.runtime.attention_kernel == NAIVE) * 4 / jobs.machine.element_bytes
        return sizes.residual + sizes.projected + sizes.activated + scattered - keys + scores
    first = sizes.projected * np.where(model.gated, 0.5, 1.0)
    # Nothing needs the last matmul's output, so a compiler drops it.
    last = (
        (sizes.whole * model.gated + scattered)
        * (part.split_params > 0)
        * np.logical_not(jobs.recipe.fused_kernels)
    )
    # A norm after the part does need it, as in Gemma and OLMo.
    last = last + sizes.residual * (jobs.recipe.fused_kernels & (part.norms > 1))
    returned = sizes.split * model.hidden * (layout.etp > 1) * (part.routed_params > 0)
    return first + last + 2 * sizes.dispatched * (layout.ep > 1) + returned


def saved_bytes(jobs: Jobs, k: Constants, part: PartShape, recomputed: Recomputed) -> tuple[Column, Column]:
    """Bytes saved without any recomputation, and bytes saved with the job's recomputation.

    The second leaves out the input of a recomputed layer, which the caller adds.
    """
    if not any_job(eager := jobs.runtime.eager_modules):
        return _saved_by_kernels(jobs, k, part, recomputed)
    everything = eager_modules.saved_bytes(jobs, k, part)
    # The caller counts a recomputed layer's input in 16 bits. Add the rest here if it is fp32.
    wider = (
        jobs.tokens
        * jobs.model.hidden
        * (eager_modules.residual_element_bytes(jobs) - jobs.machine.element_bytes)
    )
    kept = everything * (1 - recomputed.layers) + recomputed.layers * wider * (part is jobs.model.mixer)
    counted = everything * k["measured_activations"], kept * k["measured_activations"]
    if np.all(eager):
        return counted
    others = _saved_by_kernels(jobs, k, part, recomputed)
    return np.where(eager, counted[0], others[0]), np.where(eager, counted[1], others[1])


def _saved_by_kernels(
    jobs: Jobs, k: Constants, part: PartShape, recomputed: Recomputed
) -> tuple[Column, Column]:
    elements = _Elements.of(jobs, k, part)
    everything: Column = 0.0
    kept: Column = 0.0
    for size, share in _saved_tensors(jobs, k, elements, recomputed):
        everything, kept = plus(everything, size), plus(kept, size * (1 - share))
    if any_job(recomputed.alternate):
        outputs = _every_other_matmul(jobs, elements) * jobs.machine.element_bytes
        kept = np.where(recomputed.alternate > 0, np.minimum(outputs, everything), kept)
    return everything * k["measured_activations"], kept * k["measured_activations"]


def deferred_bytes(jobs: Jobs, k: Constants, part: PartShape) -> Column:
    """Gradients of the matmuls' outputs, which stay while the weight gradients wait."""
    sizes = _Elements.of(jobs, k, part)
    inner = sizes.projected + sizes.routed_projected + sizes.split * part.normed + sizes.dispatched
    return (
        inner + sizes.whole * (part.split_params > 0) + sizes.residual * part.norms
    ) * jobs.machine.element_bytes


def backward_workspace(jobs: Jobs, k: Constants, layer_bytes: Column) -> Column:
    """The most that gradients of activations add to the `layer_bytes` that a layer has saved."""
    model = jobs.model
    workspace = layer_bytes * k["backward_workspace"] + jobs.residual_bytes
    if any_job(op_by_op := jobs.runtime.frees_gradients & np.logical_not(jobs.recipe.fused_kernels)):
        # Where each operator runs alone, the tensors can be counted.
        sizes = _Elements.of(jobs, k, model.sparse)
        inner = sizes.split * np.maximum(model.dense.activated, model.sparse.activated)
        combining = np.where(jobs.runtime.combines_experts_in_fp32, 4, 2) * sizes.dispatched
        routed = np.maximum(combining, 2 * sizes.routed_activated - sizes.dispatched)
        largest = np.maximum(inner + np.maximum(inner, sizes.whole * jobs.layout.sp * (inner > 0)), routed)
        workspace = np.where(op_by_op, (sizes.residual + largest) * jobs.machine.element_bytes, workspace)
    if any_job(eager := jobs.runtime.eager_modules):
        # An unfused norm saves a copy of its input, so a recomputed layer holds its input twice.
        input_twice = (jobs.layout.recompute == FULL) & ~jobs.recipe.fused_kernels
        workspace = np.where(
            eager, eager_modules.backward_workspace(jobs, k) + input_twice * jobs.residual_bytes, workspace
        )
    return workspace + 2 * gathered_token_bytes(jobs) if any_job(model.top_k) else workspace
