"""The operations on a stage's weights and gradients: gathering, reducing, offloading and updating them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from meshplan.cost.collectives import gather_route, send_route
from meshplan.cost.footprint import Footprint, Params
from meshplan.cost.layer import part_counts
from meshplan.cost.offload import offloads
from meshplan.cost.operations import Collective, HostTransfer, MemoryPass, Operation, Passes
from meshplan.cost.optimizers import muon_collectives, muon_matmuls
from meshplan.cost.sharding import GATHERED_CHUNKS, Group, State, reduces_every_microbatch, regathers
from meshplan.cost.stages import Stage
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tensor_parallel import tp_route
from meshplan.cost.tree import Column, some
from meshplan.spec.columns import INTERLEAVED

_SCALARS = 8.0  # bytes of the loss and of the gradient's norm


@dataclass(frozen=True)
class StateOperations:
    """An operation's pass says what it can hide behind. Reducing over replicas comes last, in `weight`."""

    each_microbatch: list[Operation] = field(default_factory=list)
    once: list[Operation] = field(default_factory=list)
    update: list[Operation] = field(default_factory=list)  # nothing hides these
    refetch: list[Operation] = field(default_factory=list)  # these run `refetch_count` times
    refetch_ends: list[Operation] = field(default_factory=list)  # and these `ends_refetch_count` times


def _schedule(operations: StateOperations, each: Column, operation: Collective | HostTransfer) -> None:
    """Add an operation that runs for every microbatch where `each`, and elsewhere once a step."""
    for listed, chosen in ((operations.each_microbatch, each), (operations.once, np.logical_not(each))):
        if some(chosen) and some(operation.runs.total):
            listed.append(replace(operation, runs=operation.runs * chosen))


def _share(
    jobs: Jobs,
    k: Constants,
    operations: StateOperations,
    state: State,
    group: Group,
    params: Params,
    head: Params,
    calls: Column,
) -> None:
    """Add the gathers and reductions of one group's `params`. The `head` stays gathered between passes."""
    layout, runtime, shared = jobs.layout, jobs.runtime, group.shards.size > 1
    weights, gradients = state.total("gathered", params), state.total("wire", params)
    route, eager = (
        gather_route(jobs.machine, k, group.shards),
        runtime.syncs_each_microbatch & (layout.pp == 1),
    )
    gathers, again, each = shared & (layout.zero > 0), regathers(jobs), reduces_every_microbatch(jobs) | eager
    whole = layout.zero <= runtime.all_reduces_up_to
    _schedule(
        operations, again | eager, Collective(Passes(gathers), "dp", "all_gather", weights, route, calls)
    )
    rest = weights - state.total("gathered", head)
    _schedule(
        operations, True, Collective(Passes(backward=gathers & again), "dp", "all_gather", rest, route, calls)
    )
    _schedule(
        operations,
        each,
        Collective(Passes(backward=shared & whole), "dp", "all_reduce", gradients, route, calls),
    )
    _schedule(
        operations,
        each,
        Collective(Passes(backward=shared & ~whole), "dp", "reduce_scatter", gradients, route, calls),
    )
    if some(replicated := group.replicas.size > 1):
        shard, across = gradients / group.shards.size, gather_route(jobs.machine, k, group.replicas)
        _schedule(
            operations, eager, Collective(Passes(weight=replicated), "dp", "all_reduce", shard, across, calls)
        )
    if some(refetches := gathers & runtime.fsdp2 & (layout.pp > 1)):
        ends, runs = state.total("gathered", Params(ends=params.ends)), Passes(refetches)
        operations.refetch.append(Collective(runs, "dp", "all_gather", weights - ends, route, calls))
        operations.refetch_ends.append(Collective(runs, "dp", "all_gather", ends, route, 0.0))
    if some(copies := shared & again & runtime.fsdp2):  # into and out of its buffers, on the computing stream
        operations.each_microbatch.append(MemoryPass(Passes(copies), weights * k["gather_copy_passes"]))
    if some(jobs.recipe.has("optimizer", "muon")):
        matrices = params.layers + params.experts
        operations.update.extend(
            muon_collectives(jobs, k, group.shards, matrices, state.kinds[0].wire * shared)
        )


def refetch_count(jobs: Jobs, rank: Column = 0) -> Column:
    """How often the average chunk is gathered again, where a rank has more chunks than torch keeps.

    The rank walks up its chunks and down again in each round of microbatches, and keeps three at each turn.
    """
    layout, rounds = jobs.layout, np.maximum(np.floor(jobs.microbatches / jobs.layout.pp), 1)
    runs_ahead = (layout.schedule == INTERLEAVED) & (2 * rank < layout.pp)
    gathers = (
        GATHERED_CHUNKS + 2 * rounds * (layout.vpp - GATHERED_CHUNKS) + 2 * (rounds > 1) * (1 + runs_ahead)
    )
    return (layout.vpp > GATHERED_CHUNKS) * (gathers / layout.vpp - 1)


def ends_refetch_count(jobs: Jobs, rank: Column = 0) -> Column:
    """The same for the chunk that has the embedding, on rank 0, or else the head. Each is far from one
    turn."""
    layout, rounds = jobs.layout, np.maximum(np.floor(jobs.microbatches / jobs.layout.pp), 1)
    settles = (layout.schedule != INTERLEAVED) & (layout.vpp == GATHERED_CHUNKS + 1)
    first = np.minimum(rounds + (rounds > 1), np.where(settles, 2, np.inf))
    return (layout.vpp > GATHERED_CHUNKS) * np.where(rank == 0, first, rounds - 1)


def _across_the_model(
    jobs: Jobs, k: Constants, held: Footprint, state: State, stage: Stage, operations: StateOperations
) -> None:
    """Gradients of the weights that several tensor-parallel ranks, or both ends of a pipeline, hold."""
    model, layout, trained = jobs.model, jobs.layout, jobs.trains_weights
    if some(split := (layout.tp > 1) & trained):
        counts, each = part_counts(jobs, stage.layers, stage.leading), reduces_every_microbatch(jobs)
        # With sp, every replicated weight sees different tokens on each rank. Without, only q/k norms do.
        whole = sum(count * part.whole_params for part, count in zip(model.parts, counts, strict=True))
        norms = counts[0] * (model.mixer.normed > 0) * 2 * model.mixing.qk_dim
        params = np.where(layout.sp, whole + stage.predicts * model.output_params, norms)
        is_summed = (layout.pp > 1) | (np.logical_not(each) & (jobs.microbatches > 1))
        size = params * np.where(is_summed, state.kinds[0].wire, jobs.machine.element_bytes)
        _schedule(
            operations, each, Collective(Passes(weight=split), "dp", "all_reduce", size, tp_route(jobs, k))
        )
    if some(tied := model.tied & (stage.embeds ^ stage.predicts) & trained):
        table = state.total("wire", held.table) / np.where(
            jobs.runtime.fsdp2, state.ordinary.shards.size, 1.0
        )
        route = send_route(jobs.machine, k, layout.dp * layout.cp * layout.tp, layout.pp)
        operations.update.append(Collective(Passes(weight=tied), "pp", "send_recv", table, route))


def _offload(jobs: Jobs, state: State, params: Params, operations: StateOperations) -> None:
    weights, gradients = state.total("host_weights", params), state.total("host_gradients", params)
    _schedule(operations, regathers(jobs), HostTransfer(Passes(1.0, regathers(jobs)), weights))
    operations.each_microbatch.append(HostTransfer(Passes(backward=1.0), gradients))
    # The host's update needs the gradients, and returns the weights. A compiler fetches the state instead.
    updated = state.total("updated", params) * jobs.machine.element_bytes * offloads(jobs, "optimizer")
    exchanged = updated * (gradients == 0) + updated * ~offloads(jobs, "weights")
    streamed = 2 * state.total("host_optimizer", params)
    operations.update.append(
        HostTransfer(Passes(weight=1.0), np.where(jobs.runtime.whole_graph, streamed, exchanged))
    )


def _update(jobs: Jobs, k: Constants, state: State, stage: Stage, params: Params) -> Iterator[Operation]:
    on_chip = jobs.runtime.whole_graph | ~offloads(jobs, "optimizer")
    touched = (
        state.total("optimizer", params)
        + state.total("host_optimizer", params)
        + 6 * state.total("updated", params)
    )
    passes = np.where(jobs.runtime.whole_graph, k["whole_graph_update_passes"], k["update_passes"])
    yield MemoryPass(Passes(weight=on_chip), touched * passes)
    if some(jobs.recipe.has("optimizer", "muon")):
        layout, (ordinary, experts, *_) = jobs.layout, state.kinds
        shares = ordinary.updated / layout.tp, experts.updated / (layout.ep * layout.etp)
        for part, count in zip(jobs.model.parts, part_counts(jobs, stage.layers, stage.leading), strict=True):
            yield from muon_matmuls(jobs, part, count * shares[0], count * shares[1])


def state_operations(
    jobs: Jobs, k: Constants, held: Footprint, state: State, stage: Stage
) -> StateOperations:
    operations, params = StateOperations(), held.params_of(jobs, stage)
    head = held.outputs * stage.predicts
    _share(jobs, k, operations, state, state.ordinary, replace(params, experts=0.0), head, stage.layers)
    if some(jobs.model.top_k):
        calls = stage.layers * (jobs.model.top_k > 0)
        _share(jobs, k, operations, state, state.experts, Params(experts=params.experts), Params(), calls)
    _across_the_model(jobs, k, held, state, stage, operations)
    if some(offloads(jobs, "optimizer") | offloads(jobs, "weights")):
        _offload(jobs, state, params, operations)
    runs = Passes(weight=jobs.machine.chips > 1)
    operations.update.append(Collective(runs, "dp", "all_reduce", _SCALARS, tp_route(jobs, k), calls=0.0))
    operations.update.extend(_update(jobs, k, state, stage, params))
    return operations
