"""Tensor parallelism: each split part of a layer all-gathers its input and reduces its output."""

from collections.abc import Iterator

import numpy as np

from meshplan.cost.arrays import Column
from meshplan.cost.collectives import Route, all_gather_route, exposed, span_of
from meshplan.cost.dimensions import PartShape
from meshplan.cost.operations import Collective, Operation, Passes
from meshplan.cost.recompute import Recomputed
from meshplan.cost.table import Constants, Jobs


def tp_route(jobs: Jobs, k: Constants) -> Route:
    return all_gather_route(jobs.machine, k, span_of(jobs.machine, jobs.layout.tp, 1))


def column_parallel_collectives(
    jobs: Jobs, route: Route, count: Column, recomputed: Column = 0.0
) -> Iterator[Operation]:
    """Before column-split matmuls. With sequence parallelism their input is gathered."""
    size = jobs.residual_bytes * count * (jobs.layout.tp > 1)
    sp = jobs.layout.sp
    # The weight gradient needs the whole input too, so a trainer that saved only its share gathers it again.
    gathers_again = np.logical_not(jobs.runtime.keeps_gathered_input) & jobs.trains_weights
    yield Collective(
        Passes(1.0, gathers_again, recomputed=recomputed) * sp, "tp", "all_gather", size, route, count
    )
    yield Collective(Passes(backward=sp), "tp", "reduce_scatter", size, route, count)
    yield Collective(Passes(backward=~sp), "tp", "all_reduce", size, route, count)


def row_parallel_collectives(
    jobs: Jobs, route: Route, count: Column, recomputed: Column = 0.0, recomputed_without_sp: Column = 0.0
) -> Iterator[Operation]:
    """After a row-split matmul, whose partial results are summed."""
    size = jobs.residual_bytes * count * (jobs.layout.tp > 1)
    sp = jobs.layout.sp
    yield Collective(Passes(1.0, recomputed=recomputed) * sp, "tp", "reduce_scatter", size, route, count)
    yield Collective(Passes(backward=sp), "tp", "all_gather", size, route, count)
    yield Collective(
        Passes(1.0, recomputed=recomputed_without_sp) * ~sp, "tp", "all_reduce", size, route, count
    )


def tp_operations(jobs: Jobs, route: Route, part: PartShape, recomputed: Recomputed) -> Iterator[Operation]:
    whole, is_split = recomputed.whole(jobs, part), 1.0 * (part.split_params > 0)
    redoes_reduction = 1.0 if part is jobs.model.mixer else np.logical_not(jobs.runtime.stops_recompute_early)
    yield from column_parallel_collectives(jobs, route, is_split, whole + recomputed.alternate)
    # The every-other-matmul policy keeps the result of a reduce-scatter, but repeats an all-reduce.
    yield from row_parallel_collectives(
        jobs, route, is_split, whole * redoes_reduction, (whole + recomputed.alternate) * redoes_reduction
    )


def exposed_tp(jobs: Jobs, k: Constants, traffic: Passes, matmuls: Passes) -> Passes:
    """The traffic that the matmuls beside it do not hide."""
    runtime, model = jobs.runtime, jobs.model
    overlaps = jobs.layout.tp_overlap & (runtime.overlaps_tp_in_mla | (model.mixer.latent == 0))
    share = np.where(runtime.whole_graph, k["whole_graph_overlap"], overlaps * k["tp_overlap"])
    backward_share = np.maximum(share, runtime.overlaps_tp_backward * k["tp_async_overlap"])
    forward = exposed(traffic.forward, matmuls.forward, share)
    return Passes(
        forward,
        exposed(traffic.backward, matmuls.backward + matmuls.weight, backward_share),
        recomputed=traffic.recomputed * (forward / np.maximum(traffic.forward, 1e-30)),
    )
