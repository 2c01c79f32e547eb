"""Parameters and saved activations of one layer on one chip. Neither depends on dp or pp."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.activations import backward_workspace, deferred_bytes, saved_bytes
from meshplan.cost.anatomy import PartShape
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.traffic import stream_bytes
from meshplan.cost.tree import Column
from meshplan.spec.columns import FULL, NO_RECOMPUTE
from meshplan.trainers.behaviour import CHUNKED, COPIED, IN_PLACE, LOSS_CHUNKS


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


def _params(jobs: Jobs, part: PartShape) -> Column:
    """Norms and routers are replicated, and so are key and value heads when tp exceeds their number."""
    model, tp = jobs.model, jobs.layout.tp
    params = part.split_params / tp + part.whole_params
    if part is model.mixer:
        mixing = model.mixing
        head = model.hidden * (mixing.qk_dim + mixing.v_dim) * mixing.softmax_share
        params = params + head * np.maximum(1 - mixing.kv_heads / tp, 0)
    return params


def _loss_bytes(jobs: Jobs, k: Constants) -> tuple[Column, Column]:
    """At the loss's peak, and of the logits alone."""
    loss, model, tp = jobs.trainer.loss, jobs.model, jobs.layout.tp
    logits = jobs.tokens * model.vocab / tp / np.where(loss == CHUNKED, LOSS_CHUNKS, 1)
    each: Column = np.where(loss == IN_PLACE, k["in_place_logit_bytes"], k["compiled_logit_bytes"])
    each = np.where((loss == COPIED) | (loss == CHUNKED), k["copied_logit_bytes"], each)
    each = each + ((loss == COPIED) & (tp > 1)) * k["parallel_logit_bytes"]
    return logits * each * (1 + model.mtp_layers / 2), logits * jobs.machine.element_bytes


def footprint(jobs: Jobs, k: Constants) -> Footprint:
    model, layout = jobs.model, jobs.layout
    boundary = jobs.stream_tokens * model.hidden * jobs.machine.element_bytes
    saved = [saved_bytes(jobs, k, part) for part in model.parts]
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
    loss, logits = _loss_bytes(jobs, k)
    gathered = np.where(jobs.trainer.keeps_gathered_input, stream_bytes(jobs), boundary)
    torch_eager = jobs.trainer.dtensor & (jobs.trainer.eager > 0)
    workspace = whole_layer * k["backward_workspace"] + stream_bytes(jobs)
    workspace = np.where(torch_eager, backward_workspace(jobs), workspace)
    return Footprint(
        leading=holding(1.0, 0.0)[0],
        body=body,
        input_params=table + model.input_params,
        output_params=table + model.output_params,
        table_params=table,
        working_bytes=whole_layer - body.saved_bytes + workspace,
        deferred_bytes=sum(deferred_bytes(jobs, part) * part.per_layer for part in model.parts),
        loss_bytes=loss + boundary + gathered,
        logit_bytes=logits,
        boundary_bytes=boundary,
        sent_bytes=stream_bytes(jobs) / layout.tp,
    )
