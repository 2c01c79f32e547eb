"""Seconds of a whole step: layers into stages, stages into a pipeline, then data parallelism."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from meshplan.cost.bubble import idle_time
from meshplan.cost.collectives import Route, exposed, send_route
from meshplan.cost.footprint import Footprint
from meshplan.cost.operators import Passes, memory_rate
from meshplan.cost.sharding import (
    GATHERED_CHUNKS,
    Group,
    Transfer,
    reduces_every_microbatch,
    regathers,
    transfer_of,
)
from meshplan.cost.stages import Stage
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tree import Column, combine
from meshplan.spec.columns import DUALPIPE


@dataclass(frozen=True)
class Pace:
    """What the step needs to know of one microbatch's work."""

    layer: Passes
    head: Passes
    ep: Column  # the part of a layer that is expert traffic


@dataclass(frozen=True)
class Step:
    work: Column  # of the slowest stage, over all microbatches
    pp: Column
    bubble: Column
    dp: Column
    optimizer: Column
    stragglers: Column
    total: Column


def layer_time(jobs: Jobs, k: Constants, pace: Pace) -> Column:
    """DualPipe hides expert traffic, by running one microbatch's forward beside another's backward."""
    paired = (jobs.layout.schedule == DUALPIPE) & (jobs.layout.pp > 1)
    layer = pace.layer.total
    if not np.any(paired):
        return layer
    return layer - paired * (k["dualpipe_overlap"] * np.minimum(pace.ep, layer - pace.ep))


def stage_time(layer: Column, pace: Pace, stage: Stage) -> Column:
    return stage.layers * layer + stage.predicts * pace.head.total


def hop_time(jobs: Jobs, k: Constants, held: Footprint) -> Column:
    layout = jobs.layout
    route: Route = send_route(jobs.machine, k, layout.dp * layout.cp * layout.tp, layout.pp)
    return route.time(held.sent_bytes) * (layout.pp > 1)


def _pipeline(
    jobs: Jobs, k: Constants, pace: Pace, layer: Column, slowest: Column, hop: Column
) -> tuple[Column, Column]:
    """Seconds spent sending, and seconds spent idle."""
    model, layout = jobs.model, jobs.layout
    if not np.any(layout.pp > 1):
        return 0.0, 0.0
    whole = (model.layers + model.mtp_layers) * layer + pace.head.total
    # The slowest stage never waits once it is fed, so filling and draining go at the others' pace.
    others = np.maximum(whole - slowest, 0) / np.maximum(layout.pp - 1, 1)
    forward, weight = (
        others * (pace.layer.forward / pace.layer.total),
        others * (pace.layer.weight / pace.layer.total),
    )
    microbatches = jobs.microbatches
    idle = idle_time(
        layout.schedule, layout.pp, layout.vpp, microbatches, forward, others - forward - weight, weight, hop
    )
    blocking = np.where(jobs.trainer.overlaps_p2p & (layout.vpp > 1), k["p2p_overlapped"], k["p2p_blocking"])
    return (layout.vpp * blocking) * (2 * microbatches * hop), idle


def _stage_transfer(jobs: Jobs, k: Constants, held: Footprint, groups: tuple[Group, Group]) -> Transfer:
    """That of the first stage, which starts and ends the step."""
    model, pp = jobs.model, jobs.layout.pp
    layers = np.ceil(model.layers / pp)
    ends = held.input_params + (pp == 1) * (held.output_params - model.tied * held.table_params)
    moved = transfer_of(jobs, k, groups[0], layers * held.body.params + ends, layers)
    if not np.any(model.top_k):
        return moved
    experts = (layers - model.leading_dense / pp) * held.body.expert_params
    return combine(np.add, moved, transfer_of(jobs, k, groups[1], experts, layers * (model.top_k > 0)))


def _data_parallel(jobs: Jobs, k: Constants, pace: Pace, moved: Transfer, slowest: Column) -> Column:
    """The traffic that stays exposed."""
    layout, trainer, count = jobs.layout, jobs.trainer, jobs.microbatches
    # Buckets hide behind the layers that follow, so the first and the last cannot.
    layers = np.ceil(jobs.model.layers / layout.pp)
    share = np.where(trainer.whole_graph, k["whole_graph_dp_overlap"], k["dp_overlap"])
    overlaps = trainer.overlaps_dp & (trainer.overlaps_sharded_dp | (layout.zero == 0))
    share = share * overlaps * layers / (layers + 0.5)
    # An interleaved rank finishes with its later chunks a whole round of microbatches early.
    window = slowest * np.minimum(1 + (layout.pp - 1) * (1 - 1 / layout.vpp), count)
    ahead = window * (pace.layer.forward / pace.layer.total)
    reducing = exposed(moved.backward, window - ahead, share)
    traffic = exposed(moved.forward, ahead, share) * np.where(regathers(jobs), count, 1.0)
    traffic = traffic + reducing * np.where(reduces_every_microbatch(jobs), count, 1.0)
    if np.any(moved.across):  # it has only the part of the backward pass that the shards' traffic leaves
        left = window - ahead - (moved.backward - reducing)
        traffic = traffic + exposed(moved.across, left, share * k["replica_overlap"])
    refetches = trainer.dtensor & (layout.vpp > GATHERED_CHUNKS)
    if np.any(refetches):  # torch then gathers every chunk again, both ways, in each round of microbatches
        again = moved.forward * refetches * (2 * np.maximum(count / layout.pp, 1) - 1)
        traffic = traffic + exposed(again, slowest * count, share)
    # FSDP copies each layer into and out of its communication buffers, on the computing stream.
    copies = regathers(jobs) * trainer.dtensor * count * moved.sharded_params
    return traffic + copies * (k["gather_copy_bytes"] / memory_rate(jobs, k))


def _optimizer(jobs: Jobs, k: Constants, moved: Transfer) -> Column:
    compiled = jobs.trainer.whole_graph
    streamed = np.where(compiled, k["whole_graph_optimizer_bytes"], k["optimizer_bytes"])
    return moved.updated_params * streamed / memory_rate(jobs, k) + np.where(
        compiled, 0.0, k["step_overhead"]
    )


def step_time(
    jobs: Jobs, k: Constants, pace: Pace, held: Footprint, groups: tuple[Group, Group], stages: list[Stage]
) -> Step:
    layer = layer_time(jobs, k, pace)
    slowest = reduce(np.maximum, (stage_time(layer, pace, stage) for stage in stages[:3]))
    work = slowest * jobs.microbatches
    sending, bubble = _pipeline(jobs, k, pace, layer, slowest, hop_time(jobs, k, held))
    moved = _stage_transfer(jobs, k, held, groups)
    traffic, optimizer = _data_parallel(jobs, k, pace, moved, slowest), _optimizer(jobs, k, moved)
    # Every collective waits for its slowest rank, and the slowest of many is slower.
    jitter = np.where(jobs.machine.torus, k["tpu_jitter"], k["gpu_jitter"]) * np.log2(jobs.machine.chips)
    stragglers = work * jitter
    total = (work + sending + bubble + traffic + optimizer + stragglers) * k["measured_time"]
    return Step(work, sending, bubble, traffic, optimizer, stragglers, total)
