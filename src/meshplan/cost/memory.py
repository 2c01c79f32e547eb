"""Bytes on one chip of a pipeline stage at its peak."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from meshplan.cost.footprint import Footprint
from meshplan.cost.fsdp_memory import reducing_bytes, without_pipeline
from meshplan.cost.fsdp_pipeline_memory import in_pipeline
from meshplan.cost.in_flight import in_flight
from meshplan.cost.sharding import (
    Group,
    State,
    groups_of,
    reduces_every_microbatch,
    regathers,
    state_of,
    stored_bytes,
)
from meshplan.cost.stages import Stage, stage_of
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tree import Column, combine

TIGHT = 0.92  # of capacity: closer than this, the model's own error could decide

_Moment = tuple[Column, Column, Column]  # absent gradients, saved activations, and all bytes beyond the state


@dataclass(frozen=True)
class Storage:
    """What does not depend on the stage or the schedule."""

    ordinary: State
    experts: State
    reducing: tuple[Column, Column]  # bytes that FSDP2 needs to reduce a parameter of each kind
    fixed_buffers: Column
    head_gradient: Column
    layer_buffers: Column  # a layer's gathered weights and unreduced gradient, and the next one's weights
    table_buffers: Column  # the same for the embedding or the head

    @property
    def states(self) -> tuple[State, State]:
        return self.ordinary, self.experts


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
    unreduced = reduces_every_microbatch(jobs) * trainer.reduce_bytes
    moving = layer * (2 * regathers(jobs) * size + unreduced + (unreduced > 0) * size)
    return Storage(
        state_of(jobs, groups[0]),
        state_of(jobs, groups[1]),
        (reducing_bytes(jobs, groups[0]), reducing_bytes(jobs, groups[1])),
        # Fused accumulation hands autograd a stand-in gradient for each shape of weight, and keeps them.
        fixed_buffers=trainer.bucket_bytes * (jobs.layout.zero > 0)
        + trainer.fuses_accumulation * held.body.params * size,
        layer_buffers=moving * np.where(trainer.whole_graph, k["whole_graph_buffers"], 1.0),
        head_gradient=held.table_params * size * trainer.fuses_accumulation,
        table_buffers=held.table_params * (size + unreduced),
    )


@dataclass(frozen=True)
class _Rank:
    """One chip of a stage, and each way to find its fullest moment."""

    jobs: Jobs
    held: Footprint
    storage: Storage
    stage: Stage
    params: Column
    expert_params: Column
    end_params: Column  # those of `params` that are outside the layers

    def stored(self, kind: str) -> Column:
        return stored_bytes(self.storage.states, kind, self.params, self.expert_params)

    def in_general(self) -> _Moment:
        """The peak comes as the backward pass starts, or as it ends if gradients outweigh activations."""
        jobs, held, storage, stage = self.jobs, self.held, self.storage, self.stage
        saved, unpiped = in_flight(jobs, held, stage)[1], jobs.layout.pp == 1
        in_layer = (stage.layers > 0) * (held.working_bytes + storage.layer_buffers)
        start = saved + np.maximum(stage.predicts * (held.loss_bytes + storage.head_gradient), in_layer)
        if not np.any(unpiped):
            return 0.0, saved, start
        gathered = self.end_params * regathers(jobs) * jobs.machine.element_bytes
        absent = self._absent_gradients() * unpiped
        end = np.maximum(in_layer + held.body.saved_bytes, storage.table_buffers * (2 - jobs.model.tied))
        return self._fuller(absent, saved, start + gathered - absent, (end + gathered) * unpiped)

    def under_fsdp2(self) -> _Moment:
        return _either(self.jobs.layout.pp > 1, self._fsdp2_piped, self._fsdp2_alone)

    def _fsdp2_piped(self) -> _Moment:
        return in_pipeline(self.jobs, self.held, self.stage, self.storage.states, self.storage.reducing[0])

    def _fsdp2_alone(self) -> _Moment:
        jobs, held, storage = self.jobs, self.held, self.storage
        saved = in_flight(jobs, held, self.stage)[1]
        gradients, copies = self.stored("gradients"), self.stored("copies")
        start, end = without_pipeline(jobs, held, storage.states, storage.reducing, saved, gradients, copies)
        return self._fuller(self._absent_gradients(), saved, start, end)

    def _absent_gradients(self) -> Column:
        """Bytes not yet made as the backward pass starts, without a pipeline."""
        return (self.jobs.trainer.frees_gradients & (self.jobs.microbatches == 1)) * self.stored("gradients")

    def _fuller(self, absent: Column, saved: Column, start: Column, end: Column) -> _Moment:
        at_start, at_end = (absent, saved, start), (0.0, self.held.body.saved_bytes, end)
        return _either(end > start, lambda: at_end, lambda: at_start)


def peak_of(jobs: Jobs, held: Footprint, storage: Storage, stage: Stage) -> Peak:
    body = stage.layers - stage.leading
    ends = stage.embeds * held.input_params + stage.predicts * held.output_params
    ends = ends - (stage.embeds & stage.predicts & jobs.model.tied) * held.table_params
    params, expert_params = body * held.body.params + ends, 0.0
    if np.any(jobs.model.top_k):
        params, expert_params = params + stage.leading * held.leading.params, body * held.body.expert_params
    rank = _Rank(jobs, held, storage, stage, params, expert_params, ends)
    absent, saved, beyond = _either(jobs.trainer.dtensor, rank.under_fsdp2, rank.in_general)
    return Peak(params, expert_params, absent, saved, rank.stored("total") + storage.fixed_buffers + beyond)


def _either(condition: Column, chosen: Callable[[], _Moment], otherwise: Callable[[], _Moment]) -> _Moment:
    """`np.where` that works out only the sides that some job needs."""
    if np.all(condition):
        return chosen()
    if not np.any(condition):
        return otherwise()
    return combine(partial(np.where, condition), chosen(), otherwise())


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


def _pooled(jobs: Jobs, k: Constants, held: Footprint, allocated: Column) -> Column:
    """FSDP2 makes gradients on a stream of their own, where they cannot reuse what activations have freed.

    So even a step of one microbatch takes the room of both at once, as a step of two would.
    """
    apart = jobs.trainer.dtensor & reduces_every_microbatch(jobs) & (jobs.microbatches == 1)
    if not np.any(apart):
        return allocated
    twice = replace(jobs, global_batch=2 * jobs.global_batch)
    peak = peak_of(twice, held, storage_of(twice, k, held, groups_of(twice)), stage_of(twice, 0))
    return np.where(apart, np.maximum(peak.allocated, allocated), allocated)


def reserved(jobs: Jobs, k: Constants, held: Footprint, allocated: Column) -> Column:
    """It caches more while there is room. Each stream has a pool of its own, so sharding caches most."""
    trainer, least = jobs.trainer, needed(jobs, k, allocated)
    moved = (held.table_params + held.body.params + held.body.expert_params) * reduces_every_microbatch(jobs)
    share = np.where(trainer.fuses_accumulation, k["static_cache"], k["dynamic_cache"])
    pooled = _pooled(jobs, k, held, allocated)
    cached = np.where(trainer.whole_graph, 0.0, pooled * share + moved * k["stream_pool_bytes"])
    roomy = needed(jobs, k, pooled) + cached
    return np.maximum(np.minimum(roomy, capacity_of(jobs, k)), least)
