"""Seconds of one microbatch in the average layer and in the head. Neither depends on dp or pp."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.anatomy import Matmul, PartShape
from meshplan.cost.attention import attention_time
from meshplan.cost.collectives import exchange_route, exposed, gather_route, span_of
from meshplan.cost.operators import (
    Passes,
    elementwise_time,
    matmul_time,
    memory_rate,
    moe_age,
    moe_lag,
    tuned_experts,
)
from meshplan.cost.recompute import redone
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.traffic import cp_bytes, dispatch_bytes, pooled_bytes, stream_bytes
from meshplan.cost.tree import Column
from meshplan.spec.columns import FULL
from meshplan.trainers.behaviour import COPIED

NOTHING = Passes(0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Work:
    """Seconds by cause, and the same seconds by pass."""

    matmul: Column
    attention: Column
    memory_bound: Column
    recompute: Column
    launch: Column
    tp: Column
    cp: Column
    ep: Column
    passes: Passes


def _matmuls(jobs: Jobs, k: Constants, part: PartShape) -> tuple[Passes, Column]:
    """Their time, and the time of those that recomputation runs again."""
    total, again = NOTHING, 0.0
    for matmul in part.matmuls:
        time = matmul_time(jobs, k, matmul)
        total, again = total + time, again + time.forward * redone(jobs).matmul(part, matmul)
    return total * part.per_layer, again * part.per_layer


def _tensor_parallel(jobs: Jobs, k: Constants, parts: Column, matmuls: Passes) -> Passes:
    """Each part gathers its input and scatters its output, in each direction."""
    route = gather_route(jobs.machine, k, span_of(jobs.machine, jobs.layout.tp, 1))
    both = 2 * parts * route.time(stream_bytes(jobs))
    overlapped = np.where(jobs.layout.tp_overlap, k["tp_overlap"], 0.0)
    share = np.where(jobs.trainer.whole_graph, k["whole_graph_overlap"], overlapped)
    # Megatron reduces the input's gradient while it computes the weight's, whatever the flag says.
    backward_share = np.maximum(share, np.where(jobs.trainer.fuses_accumulation, k["tp_async_overlap"], 0.0))
    return Passes(
        exposed(both, matmuls.forward, share),
        exposed(both, matmuls.backward + matmuls.weight, backward_share),
    )


def _context_parallel(jobs: Jobs, k: Constants, attention: Passes) -> Passes:
    """Keys and values go round the ring; on the way back their gradients go with them."""
    layout = jobs.layout
    route = gather_route(jobs.machine, k, span_of(jobs.machine, layout.cp, layout.tp))
    ring = route.time(cp_bytes(jobs)) * jobs.model.mixer.per_layer
    share = np.where(jobs.trainer.overlaps_cp, k["cp_overlap"], 0.0)
    # Without a ring, ranks gather all keys and then wait for whichever has most of the causal triangle.
    uneven = np.where(jobs.trainer.overlaps_cp, 0.0, k["cp_imbalance"]) * (1 - 1 / layout.cp)
    hidden = Passes(exposed(ring, attention.forward, share), exposed(2 * ring, attention.backward, share))
    return hidden + attention * uneven


def _expert_parallel(jobs: Jobs, k: Constants) -> Passes:
    """Tokens go to their experts and come back, and expert tensor parallelism gathers them."""
    model, machine, layout = jobs.model, jobs.machine, jobs.layout
    span = span_of(machine, layout.ep, layout.etp)
    # A dispatcher made for experts sends a token once to each place that needs it.
    tuned = tuned_experts(jobs) & (jobs.trainer.year >= 2025) & np.logical_not(jobs.trainer.whole_graph)

    def copies(places: Column) -> Column:
        return np.where(
            tuned, places * (1 - (1 - 1 / places) ** model.top_k) / np.maximum(model.top_k, 1), 1.0
        )

    route = exchange_route(machine, k, span, copies(layout.ep), copies(span.domains))
    exchange = route.time(
        dispatch_bytes(jobs) * np.where(tuned & machine.fp8, 0.75, 1.0)
    )  # one way is in fp8
    gather = gather_route(machine, k, span_of(machine, layout.etp, 1)).time(pooled_bytes(jobs))
    exchange = exchange * np.where(tuned, moe_age(jobs, k), 1.0)  # the newest hide part of it
    each_way = 2 * (exchange + gather) * model.sparse.per_layer
    return Passes(each_way, each_way)


def _launch(jobs: Jobs, k: Constants, busy: Column) -> Column:
    """The gaps between kernels, and the time for which the chip outruns the host that feeds it."""
    model, layout, trainer = jobs.model, jobs.layout, jobs.trainer
    # Transformer Engine launches a matmul for each expert, where others launch one grouped kernel.
    looped = trainer.fuses_accumulation * k["expert_kernels"] * model.experts / layout.ep
    routing = model.sparse.per_layer * (k["moe_kernels"] + looped) * moe_lag(jobs, k)
    kernels = 1 + routing + k["parallel_kernels"] * ((layout.tp > 1) + np.log2(layout.cp))
    kernels = (
        kernels * np.where(jobs.machine.fp8, k["fp8_kernels"], 1.0) * (1 + (layout.recompute == FULL) / 3)
    )
    host = np.where(trainer.whole_graph, 0.0, k["host_time"]) * kernels
    host = host * np.where(trainer.dtensor & (trainer.eager > 0) & (layout.tp > 1), k["dtensor_host"], 1.0)
    busy = busy + k["kernel_gaps"] * kernels
    return np.sqrt(np.sqrt(busy**4 + host**4)) - busy + k["kernel_gaps"] * kernels


def layer_work(jobs: Jobs, k: Constants) -> Work:
    model, again = jobs.model, redone(jobs)
    matmuls, elementwise, matmuls_again = NOTHING, NOTHING, 0.0
    for part in model.parts:
        if np.any(part.per_layer):
            time, time_again = _matmuls(jobs, k, part)
            matmuls, matmuls_again = matmuls + time, matmuls_again + time_again
            elementwise = elementwise + elementwise_time(jobs, k, part) * part.per_layer
    attention = attention_time(jobs, k) * model.mixer.per_layer
    shared_experts = model.sparse.per_layer * (model.sparse.split_params > 0)
    tp = _tensor_parallel(jobs, k, model.mixer.per_layer + model.dense.per_layer + shared_experts, matmuls)
    cp = _context_parallel(jobs, k, attention)
    ep = _expert_parallel(jobs, k) if np.any(model.sparse.per_layer) else NOTHING
    recompute = matmuls_again + again.elementwise * elementwise.forward + again.attention * attention.forward
    tp = tp + Passes(0.0, again.tp * tp.forward)
    cp = cp + Passes(0.0, again.attention * cp.forward)
    ep = ep + Passes(0.0, again.ep * ep.forward)
    passes = matmuls + attention + elementwise + tp + cp + ep + Passes(0.0, recompute)
    launch = _launch(jobs, k, passes.total)
    return Work(
        matmuls.total,
        attention.total,
        elementwise.total,
        recompute,
        launch,
        tp.total,
        cp.total,
        ep.total,
        passes * (1 + launch / passes.total),
    )


def head_matmul(jobs: Jobs) -> Matmul:
    return Matmul(jobs.model.vocab, jobs.model.hidden, column=True, count=1.0)


def head_work(jobs: Jobs, k: Constants) -> Work:
    """The output matmul and the loss, once more for each multi-token prediction layer."""
    model, heads = jobs.model, 1 + jobs.model.mtp_layers
    matmuls = matmul_time(jobs, k, head_matmul(jobs), wide=True) * heads
    per_logit = np.where(jobs.trainer.loss == COPIED, k["copied_loss_traffic"], k["loss_traffic"])
    loss = heads * jobs.tokens * model.vocab / jobs.layout.tp * per_logit / memory_rate(jobs, k)
    tp = _tensor_parallel(jobs, k, heads / 2, NOTHING)
    launch = k["microbatch_time"] * np.where(jobs.trainer.whole_graph, 0.0, 1.0)
    passes = matmuls + tp + Passes(loss + launch, loss + launch) * 0.5
    return Work(matmuls.total, 0.0, loss, 0.0, launch, tp.total, 0.0, 0.0, passes)
