"""The operations on a stage's weights and gradients: gathering, reducing, offloading and updating them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.collectives import all_gather_route, send_route
from meshplan.cost.footprint import Footprint, Params
from meshplan.cost.layer import part_counts
from meshplan.cost.offload import offloads
from meshplan.cost.operations import Collective, CollectiveKind, HostTransfer, MemoryPass, Operation, Passes
from meshplan.cost.optimizers import muon_collectives, muon_matmuls
from meshplan.cost.sharding import GATHERED_CHUNKS, Group, State, reduces_every_microbatch, regathers
from meshplan.cost.stages import Stage
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tensor_parallel import tp_route
from meshplan.spec.columns import INTERLEAVED

_SCALARS = 8.0  # bytes of the loss and of the gradient's norm


@dataclass(frozen=True)
class StateOperations:
    """Operations on weights and gradients, grouped by how often they run.

    Each can overlap the pass that its `runs` list it under. The all-reduce over replicas comes last, so it is
    listed under `weight`.
    """

    each_microbatch: list[Operation] = field(default_factory=list)
    once: list[Operation] = field(default_factory=list)
    update: list[Operation] = field(default_factory=list)  # at the optimizer step; never overlapped
    refetch: list[Operation] = field(default_factory=list)  # all-gathers of layers, `refetch_count` times
    refetch_ends: list[Operation] = field(default_factory=list)  # the same for the embedding and the head


def _add(operations: StateOperations, each: Column, operation: Collective | HostTransfer) -> None:
    """Add an operation that runs for every microbatch in jobs where `each` holds, and else once a step."""
    for listed, chosen in ((operations.each_microbatch, each), (operations.once, np.logical_not(each))):
        if any_job(chosen) and any_job(operation.runs.total):
            listed.append(replace(operation, runs=operation.runs * chosen))


def _add_group_traffic(
    jobs: Jobs,
    k: Constants,
    operations: StateOperations,
    state: State,
    group: Group,
    params: Params,
    head: Params,
    calls: Column,
) -> None:
    """Add the all-gathers and reductions of one group's `params`.

    `head` is the part of them that stays gathered from the forward to the backward pass.
    """
    layout, runtime = jobs.layout, jobs.runtime
    weights, gradients = state.total("gathered", params), state.total("wire", params)
    route = all_gather_route(jobs.machine, k, group.shards)

    def collective(runs: Passes, kind: CollectiveKind, size: Column) -> Collective:
        return Collective(runs, "dp", kind, size, route, calls)

    has_peers = group.shards.size > 1
    gathers = has_peers & (layout.zero > 0)
    each_pass = regathers(jobs)
    always_syncs = runtime.syncs_each_microbatch & (layout.pp == 1)
    _add(operations, each_pass | always_syncs, collective(Passes(forward=gathers), "all_gather", weights))
    regathered = weights - state.total("gathered", head)
    _add(operations, True, collective(Passes(backward=gathers & each_pass), "all_gather", regathered))

    reduces_each = reduces_every_microbatch(jobs) | always_syncs
    all_reduces = layout.zero <= runtime.all_reduces_up_to
    _add(
        operations,
        reduces_each,
        collective(Passes(backward=has_peers & all_reduces), "all_reduce", gradients),
    )
    _add(
        operations,
        reduces_each,
        collective(Passes(backward=has_peers & ~all_reduces), "reduce_scatter", gradients),
    )
    if any_job(replicated := group.replicas.size > 1):
        shard = collective(Passes(weight=replicated), "all_reduce", gradients / group.shards.size)
        _add(
            operations, always_syncs, replace(shard, route=all_gather_route(jobs.machine, k, group.replicas))
        )

    if any_job(refetches := gathers & runtime.fsdp2 & (layout.pp > 1)):
        ends = state.total("gathered", Params(ends=params.ends))
        operations.refetch.append(collective(Passes(refetches), "all_gather", weights - ends))
        operations.refetch_ends.append(replace(collective(Passes(refetches), "all_gather", ends), calls=0.0))
    # FSDP2 copies weights into and out of its buffers on the computing stream, so nothing hides that.
    if any_job(copies := has_peers & each_pass & runtime.fsdp2):
        operations.each_microbatch.append(MemoryPass(Passes(copies), weights * k["gather_copy_passes"]))
    if any_job(jobs.recipe.has("optimizer", "muon")):
        matrices = params.layers + params.experts
        wire_bytes = state.kinds[0].wire * has_peers
        operations.update.extend(muon_collectives(jobs, k, group.shards, matrices, wire_bytes))


def refetch_count(jobs: Jobs, rank: Column = 0) -> Column:
    """How many extra times a step all-gathers the average chunk, in torch's pipelines.

    Torch keeps only three chunks gathered. In each round of microbatches a rank runs its chunks first to
    last, and then last to first, so only the three nearest to each change of direction are still gathered
    when they are needed again.
    """
    layout = jobs.layout
    rounds = np.maximum(np.floor(jobs.microbatches / jobs.layout.pp), 1)
    runs_ahead = (layout.schedule == INTERLEAVED) & (2 * rank < layout.pp)
    gathers = (
        GATHERED_CHUNKS + 2 * rounds * (layout.vpp - GATHERED_CHUNKS) + 2 * (rounds > 1) * (1 + runs_ahead)
    )
    return (layout.vpp > GATHERED_CHUNKS) * (gathers / layout.vpp - 1)


def ends_refetch_count(jobs: Jobs, rank: Column = 0) -> Column:
    """The same for the chunk with the embedding on rank 0, and for the chunk with the head on other ranks."""
    layout = jobs.layout
    rounds = np.maximum(np.floor(jobs.microbatches / jobs.layout.pp), 1)
    settles = (layout.schedule != INTERLEAVED) & (layout.vpp == GATHERED_CHUNKS + 1)
    first = np.minimum(rounds + (rounds > 1), np.where(settles, 2, np.inf))
    return (layout.vpp > GATHERED_CHUNKS) * np.where(rank == 0, first, rounds - 1)


def _add_shared_weight_traffic(
    jobs: Jobs, k: Constants, footprint: Footprint, state: State, stage: Stage, operations: StateOperations
) -> None:
    """Sum the gradients of weights that are replicated over tp, or tied across a pipeline's two ends."""
    model, layout, trained = jobs.model, jobs.layout, jobs.trains_weights
    if any_job(split := (layout.tp > 1) & trained):
        counts = part_counts(jobs, stage.layers, stage.leading)
        each = reduces_every_microbatch(jobs)
        # With sp, each rank applies the replicated weights to different tokens, so all their gradients need
        # summing. Without sp, only those of the query and key norms do.
        whole = sum(count * part.whole_params for part, count in zip(model.parts, counts, strict=True))
        norms = counts[0] * (model.mixer.normed > 0) * 2 * model.mixing.qk_dim
        params = np.where(layout.sp, whole + stage.has_head * model.output_params, norms)
        is_summed = (layout.pp > 1) | (np.logical_not(each) & (jobs.microbatches > 1))
        size = params * np.where(is_summed, state.kinds[0].wire, jobs.machine.element_bytes)
        _add(operations, each, Collective(Passes(weight=split), "dp", "all_reduce", size, tp_route(jobs, k)))
    if any_job(tied := model.tied & (stage.has_embedding ^ stage.has_head) & trained):
        embedding = state.total("wire", footprint.embedding) / np.where(
            jobs.runtime.fsdp2, state.ordinary.shards.size, 1.0
        )
        route = send_route(jobs.machine, k, layout.dp * layout.cp * layout.tp, layout.pp)
        operations.update.append(Collective(Passes(weight=tied), "pp", "send_recv", embedding, route))


def _add_offload_traffic(jobs: Jobs, state: State, params: Params, operations: StateOperations) -> None:
    weights = state.total("host_weights", params)
    gradients = state.total("host_gradients", params)
    _add(operations, regathers(jobs), HostTransfer(Passes(1.0, regathers(jobs)), weights))
    operations.each_microbatch.append(HostTransfer(Passes(backward=1.0), gradients))
    # An update on the host takes the gradients there and brings the weights back. XLA instead brings the
    # optimizer's state to the chip, and back again.
    updated = state.total("updated", params) * jobs.machine.element_bytes * offloads(jobs, "optimizer")
    exchanged = updated * (gradients == 0) + updated * ~offloads(jobs, "weights")
    streamed = 2 * state.total("host_optimizer", params)
    operations.update.append(
        HostTransfer(Passes(weight=1.0), np.where(jobs.runtime.whole_graph, streamed, exchanged))
    )


def _update(jobs: Jobs, k: Constants, state: State, stage: Stage, params: Params) -> Iterator[Operation]:
    """The optimizer step on the chip."""
    on_chip = jobs.runtime.whole_graph | ~offloads(jobs, "optimizer")
    touched = (
        state.total("optimizer", params)
        + state.total("host_optimizer", params)
        + 6 * state.total("updated", params)
    )
    passes = np.where(jobs.runtime.whole_graph, k["whole_graph_update_passes"], k["update_passes"])
    yield MemoryPass(Passes(weight=on_chip), touched * passes)
    if any_job(jobs.recipe.has("optimizer", "muon")):
        layout, (ordinary, experts, *_) = jobs.layout, state.kinds
        shares = ordinary.updated / layout.tp, experts.updated / (layout.ep * layout.etp)
        for part, count in zip(jobs.model.parts, part_counts(jobs, stage.layers, stage.leading), strict=True):
            yield from muon_matmuls(jobs, part, count * shares[0], count * shares[1])


def state_operations(
    jobs: Jobs, k: Constants, footprint: Footprint, state: State, stage: Stage
) -> StateOperations:
    operations, params = StateOperations(), footprint.params_of(jobs, stage)
    head = footprint.outputs * stage.has_head
    _add_group_traffic(
        jobs, k, operations, state, state.ordinary, replace(params, experts=0.0), head, stage.layers
    )
    if any_job(jobs.model.top_k):
        calls = stage.layers * (jobs.model.top_k > 0)
        _add_group_traffic(
            jobs, k, operations, state, state.experts, Params(experts=params.experts), Params(), calls
        )
    _add_shared_weight_traffic(jobs, k, footprint, state, stage, operations)
    if any_job(offloads(jobs, "optimizer") | offloads(jobs, "weights")):
        _add_offload_traffic(jobs, state, params, operations)
    runs = Passes(weight=jobs.machine.chips > 1)
    operations.update.append(Collective(runs, "dp", "all_reduce", _SCALARS, tp_route(jobs, k), calls=0.0))
    operations.update.extend(_update(jobs, k, state, stage, params))
    return operations
