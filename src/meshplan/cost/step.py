"""Seconds of a whole step: layers into stages, stages into a pipeline, then data parallelism."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from meshplan.cost.bubble import idle_time
from meshplan.cost.collectives import Route, exposed, send_route
from meshplan.cost.footprint import Footprint
from meshplan.cost.operators import Passes, memory_rate
from meshplan.cost.sharding import GATHERED_CHUNKS, Group, reduces_every_microbatch, regathers, transfer_of
from meshplan.cost.stages import Stage
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tree import Column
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


def _data_parallel(
    jobs: Jobs, k: Constants, pace: Pace, held: Footprint, groups: tuple[Group, Group], slowest: Column
) -> tuple[Column, Column]:
    """Exposed traffic, and the optimizer. Both are the first stage's, which starts and ends the step."""
    model, layout, trainer = jobs.model, jobs.layout, jobs.trainer
    layers = np.ceil(model.layers / layout.pp)
    ends = held.input_params + (layout.pp == 1) * (held.output_params - model.tied * held.table_params)
    params = layers * held.body.params + ends
    moved = transfer_of(jobs, k, groups[0], params, layers)
    forward, backward, across = moved.forward, moved.backward, moved.across
    held_params = params
    updated = params / np.where(layout.zero > 0, groups[0].shards.size, 1.0)
    if np.any(model.top_k):
        experts = (layers - model.leading_dense / layout.pp) * held.body.expert_params
        held_params = params + experts * (groups[1].shards.size > 1)
        moved = transfer_of(jobs, k, groups[1], experts, layers * (model.top_k > 0))
        forward, backward, across = forward + moved.forward, backward + moved.backward, across + moved.across
        updated = updated + experts / np.where(layout.zero > 0, groups[1].shards.size, 1.0)

    per_layer = reduces_every_microbatch(jobs)
    # Buckets hide behind the layers that follow, so the first and the last cannot.
    ability = np.where(trainer.whole_graph, k["whole_graph_dp_overlap"], k["dp_overlap"])
    ability = ability * trainer.overlaps_dp * layers / (layers + 0.5)
    # An interleaved rank finishes with its later chunks a whole round of microbatches early.
    window = slowest * (1 + (layout.pp - 1) * (1 - 1 / layout.vpp)) if np.any(layout.vpp > 1) else slowest
    window = np.minimum(window, slowest * jobs.microbatches)
    ahead = window * (pace.layer.forward / pace.layer.total)
    traffic = exposed(forward, ahead, ability) * np.where(regathers(jobs), jobs.microbatches, 1.0)
    traffic = traffic + exposed(backward, window - ahead, ability) * np.where(
        per_layer, jobs.microbatches, 1.0
    )
    # FSDP copies each layer into and out of its communication buffers, on the computing stream.
    copying = regathers(jobs) * trainer.dtensor * (k["gather_copy_bytes"] / memory_rate(jobs, k))
    traffic = traffic + copying * jobs.microbatches * held_params * (groups[0].shards.size > 1)
    refetches = trainer.dtensor & (layout.vpp > GATHERED_CHUNKS)
    if np.any(refetches):  # torch then gathers every chunk again, both ways, in each round of microbatches
        again = forward * refetches * (2 * np.maximum(jobs.microbatches / layout.pp, 1) - 1)
        traffic = traffic + exposed(again, slowest * jobs.microbatches, ability)
    if np.any(across):
        traffic = traffic + exposed(across, window - ahead, ability * k["replica_overlap"])
    streamed = np.where(trainer.whole_graph, k["whole_graph_optimizer_bytes"], k["optimizer_bytes"])
    fixed = np.where(trainer.whole_graph, 0.0, k["step_overhead"])
    return traffic, updated * streamed / memory_rate(jobs, k) + fixed


def step_time(
    jobs: Jobs, k: Constants, pace: Pace, held: Footprint, groups: tuple[Group, Group], stages: list[Stage]
) -> Step:
    layer = layer_time(jobs, k, pace)
    slowest = reduce(np.maximum, (stage_time(layer, pace, stage) for stage in stages[:3]))
    work = slowest * jobs.microbatches
    sending, bubble = _pipeline(jobs, k, pace, layer, slowest, hop_time(jobs, k, held))
    traffic, optimizer = _data_parallel(jobs, k, pace, held, groups, slowest)
    # Every collective waits for its slowest rank, and the slowest of many is slower.
    jitter = np.where(jobs.machine.torus, k["tpu_jitter"], k["gpu_jitter"]) * np.log2(jobs.machine.chips)
    stragglers = work * jitter
    total = (work + sending + bubble + traffic + optimizer + stragglers) * k["measured_time"]
    return Step(work, sending, bubble, traffic, optimizer, stragglers, total)
