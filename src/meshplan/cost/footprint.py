"""Parameters and saved activations of one layer on one chip. Neither depends on dp or pp."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.anatomy import PartShape
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.traffic import cp_bytes, stream_bytes
from meshplan.cost.tree import Column
from meshplan.spec.columns import FULL, NO_RECOMPUTE
from meshplan.trainers.behaviour import (
    ALL_BUT_CHEAP,
    ALL_BUT_SCORES,
    CHUNKED,
    COPIED,
    EVERY_OTHER_MATMUL,
    IN_PLACE,
    LOSS_CHUNKS,
    NAIVE,
)

SCORE_BYTES = 5  # softmax output, dropout mask and dropout output (Korthikanti et al. 2022)


@dataclass(frozen=True)
class Holding:
    params: Column
    expert_params: Column
    saved_bytes: Column  # for each microbatch in flight


@dataclass(frozen=True)
class Footprint:
    leading: Holding  # a dense layer before the first with experts
    body: Holding  # the average of the rest
    input_params: Column
    output_params: Column
    table_params: Column  # those of either that are the embedding or the head
    working_bytes: Column  # of the layer that is in its backward pass
    deferred_bytes: Column  # gradients of a layer's matmul outputs, kept while its weight gradients wait
    loss_bytes: Column
    logit_bytes: Column
    boundary_bytes: Column  # what a chip holds of the residual stream
    sent_bytes: Column  # to the next pipeline stage; tensor-parallel ranks each send a part


def _saved(jobs: Jobs, k: Constants, part: PartShape) -> tuple[Column, Column]:
    """Bytes that a part saves without recomputation, and with the selective kind."""
    model, layout, trainer, size = jobs.model, jobs.layout, jobs.trainer, jobs.machine.element_bytes
    is_mixer = part is model.mixer
    split, stream = jobs.tokens / layout.tp, jobs.stream_tokens * model.hidden
    operand = np.where(jobs.machine.fp8 & trainer.fp8_engine, 1.0, size)  # of what only a matmul needs
    whole = jobs.tokens * model.hidden
    normed = np.where(trainer.keeps_gathered_input & (part.split_params > 0), whole, stream)
    projected = split * (part.projected + part.routed_projected)
    activated = split * (part.activated + part.routed_activated)
    dispatched = jobs.routed_tokens * model.top_k * model.routed_width * (part.routed_params > 0)
    # Tuned stacks apply the router's weights inside the experts, and so need not keep their outputs.
    weighs_outputs = np.logical_not(
        trainer.tuned_experts & trainer.fuses_accumulation & (trainer.year >= 2025)
    )
    plain = (stream * part.norms + 2 * jobs.stream_tokens * part.latent + projected) * size
    plain = plain + (normed + dispatched) * operand + dispatched * size * weighs_outputs
    plain = plain + activated * (size if is_mixer else operand)
    # Eager mode also keeps what lies between its kernels: the gate's activation, and fp32 inside norms.
    in_norms = stream * part.norms * k["eager_norm_bytes"] * np.logical_not(trainer.fuses_norms)
    between = in_norms + (split * part.normed * size if is_mixer else activated * size)
    plain = plain + between * trainer.eager * model.gated
    # Selective recomputation of every other matmul also keeps whatever has been exchanged.
    scattered = stream * (layout.sp & (layout.tp > 1))
    scores = 0.0
    if is_mixer:
        mixing = model.mixing
        matrix = split * mixing.heads * jobs.seq_len * mixing.softmax_share
        scores = matrix * SCORE_BYTES * (trainer.kernel == NAIVE)
        plain = plain + cp_bytes(jobs) * (1 - 1 / layout.cp) * np.logical_not(trainer.overlaps_cp)
        keys = split * np.minimum(mixing.kv_heads * mixing.qk_dim, part.projected / 2)
        alternate = stream + projected - keys + activated + scattered
    else:
        alternate = split * part.projected * np.where(model.gated, 0.5, 1.0)
        # Nothing needs the last matmul's output, so a compiler drops it.
        alternate = alternate + (whole * model.gated + scattered) * (part.split_params > 0) * trainer.eager
        returned = split * model.hidden * (layout.etp > 1) * (part.routed_params > 0)
        alternate = alternate + 2 * dispatched * (layout.ep > 1) + returned
    matmul_outputs = stream + projected + stream * is_mixer
    kept = np.where(trainer.selective == EVERY_OTHER_MATMUL, alternate, matmul_outputs) * size
    # Cheap to redo: norms, the experts' activation, and the expansion of latent attention.
    cheap = projected * size * (part.latent > 0) if is_mixer else split * part.routed_activated * operand
    kept = np.where(
        trainer.selective == ALL_BUT_CHEAP, plain - cheap - normed * operand, np.minimum(kept, plain)
    )
    kept = np.where(trainer.selective == ALL_BUT_SCORES, plain, kept)
    return (plain + scores) * k["measured_activations"], kept * k["measured_activations"]


def _backward_workspace(jobs: Jobs) -> Column:
    """The most that gradients of activations add to a layer's saved ones, when each operator runs alone."""
    model, size = jobs.model, jobs.machine.element_bytes
    split, whole = jobs.tokens / jobs.layout.tp, jobs.tokens * model.hidden
    inner = split * np.maximum(model.dense.activated, model.sparse.activated)
    dispatched = jobs.routed_tokens * model.top_k * model.routed_width
    routed = np.maximum(2 * dispatched, 2 * split * model.sparse.routed_activated - dispatched)
    most = np.maximum(inner + np.maximum(inner, whole * jobs.layout.sp * (inner > 0)), routed)
    return (jobs.stream_tokens * model.hidden + most) * size


def _deferred(jobs: Jobs, part: PartShape) -> Column:
    model, split = jobs.model, jobs.tokens / jobs.layout.tp
    dispatched = jobs.routed_tokens * model.top_k * model.routed_width * (part.routed_params > 0)
    outputs = split * (part.projected + part.routed_projected + part.normed) + dispatched
    outputs = outputs + model.hidden * (
        jobs.tokens * (part.split_params > 0) + jobs.stream_tokens * part.norms
    )
    return outputs * part.per_layer * jobs.machine.element_bytes


def _params(jobs: Jobs, part: PartShape) -> Column:
    """Norms and routers are replicated, and so are key and value heads when tp exceeds their number."""
    model, tp = jobs.model, jobs.layout.tp
    params = part.split_params / tp + part.whole_params
    if part is model.mixer:
        mixing = model.mixing
        head = model.hidden * (mixing.qk_dim + mixing.v_dim) * mixing.softmax_share
        params = params + head * np.maximum(1 - mixing.kv_heads / tp, 0)
    return params


def footprint(jobs: Jobs, k: Constants) -> Footprint:
    model, layout = jobs.model, jobs.layout
    boundary = jobs.stream_tokens * model.hidden * jobs.machine.element_bytes
    saved = [_saved(jobs, k, part) for part in model.parts]
    params = [_params(jobs, part) for part in model.parts]

    def holding(dense: Column, sparse: Column) -> tuple[Holding, Column]:
        counts = (model.mixer.per_layer, dense, sparse)
        plain, selective = (
            sum(n * each[kind] for n, each in zip(counts, saved, strict=True)) for kind in (0, 1)
        )
        kept = np.where(layout.recompute == NO_RECOMPUTE, plain, np.maximum(selective, boundary))
        kept = np.where(layout.recompute == FULL, boundary, kept)
        experts = sparse * model.sparse.routed_params / (layout.ep * layout.etp)
        return Holding(sum(n * each for n, each in zip(counts, params, strict=True)), experts, kept), plain

    rest = np.maximum(model.layers - model.leading_dense, 1)
    dense = np.maximum(model.dense.per_layer * model.layers - model.leading_dense, 0) / rest
    body, whole_layer = holding(dense, model.sparse.per_layer * model.layers / rest)
    table = model.vocab * model.hidden / layout.tp
    loss = jobs.trainer.loss
    per_logit: Column = np.where(loss == IN_PLACE, k["in_place_logit_bytes"], k["compiled_logit_bytes"])
    per_logit = np.where((loss == COPIED) | (loss == CHUNKED), k["copied_logit_bytes"], per_logit)
    per_logit = per_logit + ((loss == COPIED) & (layout.tp > 1)) * k["parallel_logit_bytes"]
    torch_eager = jobs.trainer.dtensor & (jobs.trainer.eager > 0)
    per_logit = per_logit / np.where(loss == CHUNKED, LOSS_CHUNKS, 1)
    logits = jobs.tokens * model.vocab / layout.tp
    gathered = np.where(jobs.trainer.keeps_gathered_input, stream_bytes(jobs), boundary)
    workspace = whole_layer * k["backward_workspace"] + stream_bytes(jobs)
    workspace = np.where(torch_eager, _backward_workspace(jobs), workspace)
    return Footprint(
        leading=holding(1.0, 0.0)[0],
        body=body,
        input_params=table + model.input_params,
        output_params=table + model.output_params,
        table_params=table,
        working_bytes=whole_layer - body.saved_bytes + workspace,
        deferred_bytes=sum(_deferred(jobs, part) for part in model.parts),
        loss_bytes=logits * per_logit * (1 + model.mtp_layers / 2) + boundary + gathered,
        logit_bytes=logits * jobs.machine.element_bytes / np.where(loss == CHUNKED, LOSS_CHUNKS, 1),
        boundary_bytes=boundary,
        sent_bytes=stream_bytes(jobs) / layout.tp,
    )
