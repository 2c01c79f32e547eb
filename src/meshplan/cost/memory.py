"""Bytes on one chip of a pipeline stage at its peak."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.bubble import chunks_in_flight
from meshplan.cost.footprint import Footprint
from meshplan.cost.sharding import Group, State, reduces_every_microbatch, regathers, state_of
from meshplan.cost.stages import Stage
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tree import Column

TIGHT = 0.92  # of capacity: closer than this, the model's own error could decide


@dataclass(frozen=True)
class Storage:
    """What does not depend on the stage or the schedule."""

    ordinary: State
    experts: State
    layer_buffers: Column  # a layer's gathered weights and unreduced gradient, and the next one's weights
    table_buffers: Column  # the same for the embedding or the head


@dataclass(frozen=True)
class Peak:
    params: Column
    expert_params: Column
    absent_gradients: Column  # bytes not yet made when the peak comes
    activations: Column
    allocated: Column


def storage_of(jobs: Jobs, k: Constants, held: Footprint, groups: tuple[Group, Group]) -> Storage:
    size, trainer = jobs.machine.element_bytes, jobs.trainer
    layer = held.body.params + held.body.expert_params
    gathered = regathers(jobs) * size
    unreduced = reduces_every_microbatch(jobs) * trainer.reduce_bytes
    # Without fused accumulation, a weight's gradient is a tensor of its own before it is added.
    fresh = np.where(trainer.fuses_accumulation, 0.0, size)
    return Storage(
        state_of(jobs, groups[0]),
        state_of(jobs, groups[1]),
        layer_buffers=layer * (2 * gathered + (unreduced > 0) * (fresh + unreduced)),
        table_buffers=held.table_params * (fresh + unreduced),
    )


def _activations(jobs: Jobs, held: Footprint, stage: Stage) -> Column:
    layout = jobs.layout
    if not np.any(layout.pp > 1):
        layers, leading = stage.layers, stage.leading
    else:
        chunks = chunks_in_flight(layout.schedule, layout.pp, layout.vpp, jobs.microbatches, stage.rank)
        layers = chunks * (stage.layers / layout.vpp)
        leading = chunks * (stage.leading / layout.vpp)
    saved = layers * held.body.saved_bytes
    if np.any(leading):
        saved = saved + leading * (held.leading.saved_bytes - held.body.saved_bytes)
    return saved


def peak_of(jobs: Jobs, held: Footprint, storage: Storage, stage: Stage) -> Peak:
    """The peak comes as the backward pass starts, or as it ends if gradients outweigh activations."""
    model, trainer = jobs.model, jobs.trainer
    body = stage.layers - stage.leading
    ends = stage.embeds * held.input_params + stage.predicts * held.output_params
    ends = ends - (stage.embeds & stage.predicts & model.tied) * held.table_params
    params, expert_params = body * held.body.params + ends, 0.0
    if np.any(model.top_k):
        params, expert_params = params + stage.leading * held.leading.params, body * held.body.expert_params
    state = params * storage.ordinary.total + expert_params * storage.experts.total
    activations = _activations(jobs, held, stage)
    in_layer = (stage.layers > 0) * (held.working_bytes + storage.layer_buffers)
    start = activations + np.maximum(stage.predicts * held.loss_bytes, in_layer)
    absent = 0.0
    if np.any(jobs.layout.pp == 1):
        start = start + ends * regathers(jobs) * jobs.machine.element_bytes
        first_pass = trainer.frees_gradients & (jobs.microbatches == 1) & (jobs.layout.pp == 1)
        absent = first_pass * (
            params * storage.ordinary.gradients + expert_params * storage.experts.gradients
        )
        end = np.maximum(in_layer + held.body.saved_bytes, storage.table_buffers * (2 - model.tied))
        end = (end + ends * regathers(jobs) * jobs.machine.element_bytes) * (jobs.layout.pp == 1)
        late = end > start - absent
        absent, start = np.where(late, 0.0, absent), np.where(late, end, start)
        activations = np.where(late, held.body.saved_bytes, activations)
    return Peak(params, expert_params, absent, activations, state + start - absent)


def capacity_of(jobs: Jobs, k: Constants) -> Column:
    """What the allocator can have: the runtime and each communicator's buffers come first."""
    layout, machine = jobs.layout, jobs.machine
    communicators = (
        1.0 * (layout.dp > 1) + (layout.tp > 1) + (layout.cp > 1) + (layout.pp > 1) + (layout.ep > 1)
    )
    taken = np.where(machine.torus, 0.0, k["runtime_bytes"] + k["communicator_bytes"] * communicators)
    return machine.hbm_bytes - np.minimum(taken, machine.hbm_bytes / 4)


def needed(jobs: Jobs, k: Constants, allocated: Column) -> Column:
    """The least that the allocator can make do with, once it has given back all that it only caches."""
    return allocated * (1 + np.where(jobs.trainer.whole_graph, 0.0, k["fragmentation"]))


def reserved(jobs: Jobs, k: Constants, allocated: Column) -> Column:
    """It caches more while there is room, most of all when weights come and go on a side stream."""
    trainer = jobs.trainer
    cached = np.where(trainer.frees_gradients, k["sharded_cache"], k["static_cache"])
    least = needed(jobs, k, allocated)
    roomy = least + allocated * np.where(trainer.whole_graph, 0.0, cached)
    return np.maximum(np.minimum(roomy, capacity_of(jobs, k)), least)
