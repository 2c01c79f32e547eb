"""Bytes on one chip: the buffers, and their sum at the fullest moment of a step."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from meshplan.cost.arrays import Column, any_job, maximum, plus
from meshplan.cost.attention import rotary_table_bytes
from meshplan.cost.eager_state import eager_state_buffers
from meshplan.cost.footprint import Footprint, Params
from meshplan.cost.launches import graph_pool_bytes
from meshplan.cost.operations import (
    BACKWARD,
    BOTTOM_LAYER,
    EARLY,
    HEAD,
    LOADING,
    LOSS,
    MOMENT_NAMES,
    TOP_LAYER,
    TRAINING,
    UPDATE,
    Buffer,
)
from meshplan.cost.pipeline_memory import ACTIVATIONS, pipeline_buffers
from meshplan.cost.rank import Rank
from meshplan.cost.sharding import State, reduces_by_layer, state_of
from meshplan.cost.sharding_memory import COPIES, GRADIENTS, passing_state, unit_buffers
from meshplan.cost.stages import stage_of
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.whole_graph_memory import whole_graph_buffers


def _state(rank: Rank) -> Iterator[Buffer]:
    """Weights, gradients and the optimizer's state."""
    jobs, runtime = rank.jobs, rank.jobs.runtime
    yield Buffer("weights", rank.whole("weights"), (LOADING, *TRAINING), "weights")
    yield Buffer(GRADIENTS, rank.whole("gradients"), kind="gradients")
    yield Buffer("optimizer state", rank.whole("optimizer"), kind="optimizer")
    yield Buffer(COPIES, rank.whole("copies"), TRAINING[:-1])
    yield Buffer("quantised or flattened weights", rank.whole("fixed_copies"))
    yield Buffer("the optimizer's temporaries", rank.whole("update_workspace"), (UPDATE,))
    yield Buffer("communication buckets", runtime.bucket_bytes * (jobs.layout.zero > 0), BACKWARD)
    if any_job(runtime.rotary_tables_in_each_layer):
        layers = runtime.rotary_tables_in_each_layer * rank.stage.layers
        yield Buffer("rotary embedding tables", layers * rotary_table_bytes(jobs))
    if any_job(runtime.loads_on_device):
        unsharded = rank.whole("gathered") * (runtime.loads_on_device & (rank.state.ordinary.shards.size > 1))
        yield Buffer("the whole model, before it is sharded", unsharded, (LOADING,))


def _microbatch(rank: Rank) -> Iterator[Buffer]:
    """Activations, logits, and the temporaries of the backward pass."""
    footprint = rank.footprint
    has_head = rank.stage.has_head
    fused = rank.jobs.runtime.fuses_accumulation
    yield Buffer(ACTIVATIONS, rank.saved, EARLY, "activations")
    yield Buffer(
        ACTIVATIONS, footprint.body.saved_bytes * (rank.stage.layers > 0), (BOTTOM_LAYER,), "activations"
    )
    yield Buffer("a layer's backward pass", rank.layer_workspace, (TOP_LAYER, BOTTOM_LAYER))
    yield Buffer("logits", has_head * footprint.loss_bytes, (LOSS,))
    # FSDP reduces the head's gradient only once the logits are gone.
    yield Buffer("logits", has_head * footprint.logit_bytes * ~reduces_by_layer(rank.jobs), (HEAD,))
    yield Buffer("the head's gradient", has_head * rank.embedding("fresh"), (HEAD,))
    if any_job(fused):  # the real gradient is summed in place, so autograd gets a cached dummy for each shape
        shapes = rank.state.total("fresh", replace(footprint.body.params, experts=0.0))
        yield Buffer("stand-in gradients", fused * shapes)
        yield Buffer("stand-in gradients", (fused & has_head) * rank.embedding("fresh"), (LOSS,))
    yield Buffer("CUDA graphs", graph_pool_bytes(rank.jobs, rank.k, rank.saved), EARLY)


def buffers_of(rank: Rank) -> list[Buffer]:
    """Buffers of one name add up. Negative bytes take away a part that is absent at those moments."""
    compiled = rank.jobs.runtime.whole_graph
    op_by_op = _state, _microbatch, passing_state, unit_buffers, pipeline_buffers, eager_state_buffers
    return [
        buffer if np.all(applies) else replace(buffer, bytes=applies * buffer.bytes)
        for applies, techniques in ((np.logical_not(compiled), op_by_op), (compiled, (whole_graph_buffers,)))
        if any_job(applies)
        for technique in techniques
        for buffer in technique(rank)
    ]


def bytes_by_moment(buffers: list[Buffer]) -> list[Column]:
    """For each moment, the sum of the buffers that are alive then."""
    by_lifetime: dict[tuple[int, ...], Column] = defaultdict(float)
    for buffer in buffers:
        by_lifetime[buffer.alive] = plus(by_lifetime[buffer.alive], buffer.bytes)
    totals: list[Column] = [0.0] * len(MOMENT_NAMES)
    for alive, size in by_lifetime.items():
        for moment in alive:
            totals[moment] = plus(totals[moment], size)
    return totals


def peak_bytes(rank: Rank) -> Column:
    return maximum(*bytes_by_moment(buffers_of(rank)))


def _host_state_bytes(state: State, params: Params) -> Column:
    weights, gradients = state.total("host_weights", params), state.total("host_gradients", params)
    return plus(plus(weights, gradients), state.total("host_optimizer", params))


def host_bytes(rank: Rank) -> Column:
    """What the chip has offloaded."""
    state = _host_state_bytes(rank.state, rank.params)
    if not any_job(rank.footprint.offloaded_bytes):
        return state
    return state + rank.layers_in_flight * rank.footprint.offloaded_bytes


def _average_stage(jobs: Jobs, footprint: Footprint) -> Params:
    """The layers' parameters on the average stage. The fullest stage has at least as many."""
    model, pp = jobs.model, jobs.layout.pp
    leading: Params = footprint.leading.params * (model.leading_dense / pp)
    body: Params = footprint.body.params * ((model.layers - model.leading_dense) / pp)
    return leading + body


def least_host_bytes(jobs: Jobs, footprint: Footprint, state: State) -> Column:
    return _host_state_bytes(state, _average_stage(jobs, footprint))


def least_bytes(jobs: Jobs, footprint: Footprint, state: State) -> Column:
    """A lower bound on the peak under any schedule."""
    model, pp, params = jobs.model, jobs.layout.pp, _average_stage(jobs, footprint)
    permanent = (
        state.total("weights", params)
        + state.total("optimizer", params)
        + state.total("fixed_copies", params)
    )
    gradients = state.total("gradients", params)
    saved = np.minimum(footprint.body.saved_bytes, footprint.leading.saved_bytes) * model.layers / pp
    # Rank r has at least min(m, pp - r) of m microbatches in flight: on average, over min(m, pp) / 2.
    in_flight = np.maximum(np.minimum(jobs.microbatches, pp) / 2, 1)
    gradients_come_late = jobs.runtime.frees_gradients & (jobs.microbatches < 2 * pp)
    active = saved * in_flight + (pp == 1) * np.maximum(footprint.working_bytes, footprint.loss_bytes)
    transient = np.where(gradients_come_late, np.maximum(gradients * (pp == 1), active), gradients + active)
    return permanent + np.where(jobs.runtime.whole_graph, 0.0, transient)  # XLA saves other tensors


def runtime_bytes(jobs: Jobs, k: Constants) -> Column:
    """What the runtime and each communicator's buffers take, outside the allocator."""
    layout, machine = jobs.layout, jobs.machine
    communicators = (
        1.0 * (layout.dp > 1) + (layout.tp > 1) + (layout.cp > 1) + (layout.pp > 1) + (layout.ep > 1)
    )
    taken = np.where(machine.torus, 0.0, k["runtime_bytes"] + k["communicator_bytes"] * communicators)
    return np.minimum(taken, machine.hbm_bytes / 4)


def capacity_of(jobs: Jobs, k: Constants) -> Column:
    return jobs.machine.hbm_bytes - runtime_bytes(jobs, k)


def needed(jobs: Jobs, k: Constants, allocated: Column) -> Column:
    """The least memory that the job runs in: its live tensors, plus fragmentation."""
    return allocated * (1 + np.where(jobs.runtime.whole_graph, 0.0, k["fragmentation"])) * k["measured_need"]


def _pooled(jobs: Jobs, k: Constants, footprint: Footprint, allocated: Column) -> Column:
    """The bytes that the allocator's pools must hold, which can be more than are ever alive at once.

    FSDP2 makes gradients on a CUDA stream of their own, whose pool cannot reuse what activations have freed.
    So even a step of one microbatch needs room for both at once, as a step of two would.
    """
    if not any_job(separate_pools := jobs.runtime.fsdp2 & reduces_by_layer(jobs) & (jobs.microbatches == 1)):
        return allocated
    two_microbatches = replace(
        jobs,
        global_batch=2 * jobs.global_batch,
        recipe=replace(jobs.recipe, reduce_each_microbatch=np.array(True)),
    )
    peak = peak_bytes(
        Rank(two_microbatches, k, footprint, state_of(two_microbatches), stage_of(two_microbatches, 0))
    )
    return np.where(separate_pools, np.maximum(peak, allocated), allocated)


def reserved(jobs: Jobs, k: Constants, footprint: Footprint, allocated: Column) -> Column:
    """Live tensors and the allocator's cache. Each CUDA stream has its own pool, so sharding caches most."""
    runtime, least, layer = jobs.runtime, needed(jobs, k, allocated), footprint.body.params
    moved = (footprint.embedding.ends + layer.layers + layer.experts) * reduces_by_layer(jobs)
    share = np.where(runtime.fuses_accumulation, k["static_cache"], k["dynamic_cache"])
    pooled = _pooled(jobs, k, footprint, allocated)
    cached = np.where(runtime.whole_graph, 0.0, pooled * share + moved * k["stream_pool_bytes"])
    return np.maximum(np.minimum(needed(jobs, k, pooled) + cached, capacity_of(jobs, k)), least)
