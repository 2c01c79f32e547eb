"""The peak under PyTorch's FSDP2 and pipeline schedules, as the fullest of the moments where it can come.

Each moment is given in bytes beyond the stage's state. `meshplan rehearse` counts the same tensors.
"""

from functools import reduce

import numpy as np

from meshplan.cost.bubble import chunks_in_flight
from meshplan.cost.footprint import Footprint
from meshplan.cost.sharding import Group, State, regathers
from meshplan.cost.stages import Stage
from meshplan.cost.table import Jobs
from meshplan.cost.tree import Column
from meshplan.spec.columns import DUALPIPE, INTERLEAVED, ZBV, ZERO_BUBBLE

FIRST_GRADIENTS = 0.27  # of a layer's weights: its last matmul's, which exist while its activations still do


def _most(*moments: Column) -> Column:
    return reduce(np.maximum, moments)


def reducing_bytes(jobs: Jobs, group: Group) -> Column:
    """For each parameter being reduced: the flat buffer, and beside it its source or its result."""
    result = 1 / group.shards.size + (group.shards.size == 1)  # a lone rank divides into a further copy
    return jobs.trainer.reduce_bytes + np.maximum(
        jobs.machine.element_bytes, jobs.trainer.reduce_bytes * result
    )


def without_pipeline(
    jobs: Jobs,
    held: Footprint,
    states: tuple[State, State],
    reducing: tuple[Column, Column],
    saved: Column,
    gradients: Column,
    copies: Column,
) -> tuple[Column, Column]:
    """The fullest moment near the start of the backward pass, and near its end.

    Each unit prefetches the weights of the next, and keeps its flat gradient until the next has its own.
    """
    size, flat, tied = jobs.machine.element_bytes, jobs.trainer.reduce_bytes, jobs.model.tied
    table, body, gathered = held.table_params, held.body, regathers(jobs) * size
    layer = body.params + body.expert_params
    # With one microbatch, gradients come and whole weights go as the backward pass moves on.
    single = jobs.microbatches == 1
    changes = [single * (state.gradients - state.copies) for state in states]
    table_done, layer_done = table * changes[0], body.params * changes[0] + body.expert_params * changes[1]
    working = held.working_bytes + FIRST_GRADIENTS * size * layer
    in_layer = 2 * gathered * layer + _most(working, size * layer - body.saved_bytes, gathered * layer)
    layer_reduced = body.params * reducing[0] + body.expert_params * reducing[1]
    below_top = np.maximum(
        layer * flat + in_layer + layer_done, gathered * layer + layer_reduced
    ) + tied * table * (gathered + size)
    start = _most(
        held.loss_bytes + gathered * table,
        (1 - tied) * (table * (reducing[0] - single * states[0].copies) + gathered * layer),
        in_layer + table * np.where(tied, gathered + size, flat) + (1 - tied) * table_done,
        below_top - body.saved_bytes + (1 - tied) * table_done,
    )
    end = _most(
        below_top + body.saved_bytes - 2 * layer_done + (1 - tied) * gathered * (table - layer),
        layer * flat + table * (gathered + size + 2 * tied * size),
        table * (reducing[0] - single * states[0].copies),
    )
    return saved + start - single * gradients, end - table_done - single * copies


def in_pipeline(jobs: Jobs, held: Footprint, stage: Stage, reducing: Column) -> tuple[Column, Column]:
    """Saved activations and the peak, once every chunk has a whole gradient and the pipeline is full."""
    layout, size, count = jobs.layout, jobs.machine.element_bytes, jobs.microbatches
    schedule, vpp, body = layout.schedule, layout.vpp, held.body
    layer = body.params + body.expert_params
    chunks = chunks_in_flight(schedule, layout.pp, vpp, count, stage.rank)
    layers = chunks * stage.layers / vpp
    saved = layers * body.saved_bytes + chunks * stage.leading / vpp * (
        held.leading.saved_bytes - body.saved_bytes
    )
    # Receive buffers exist for every microbatch. Schedules of several chunks also keep all that they send.
    links = 2 * vpp - stage.embeds - stage.predicts * 1
    sends = links - 2 * ((schedule >= ZBV) & (stage.rank == layout.pp - 1))
    buffers = held.boundary_bytes * (links * count + (schedule >= INTERLEAVED) * (sends * count - 2 * chunks))
    # A chunk that waits for its weight gradient keeps the gradient of each matmul's output as well.
    waiting = np.where(schedule == ZERO_BUBBLE, stage.rank, 0)
    deferred = held.deferred_bytes * stage.layers / vpp
    heads = stage.predicts * (held.logit_bytes + waiting * held.logit_bytes * 4)
    working = (stage.layers > 0) * np.maximum(
        held.working_bytes + FIRST_GRADIENTS * size * layer, size * layer - body.saved_bytes
    )
    working = working + (schedule >= ZERO_BUBBLE) * (deferred + stage.predicts * 3 * held.logit_bytes)
    tables = stage.embeds | stage.predicts
    steady = _most(
        working,
        stage.predicts * np.maximum(held.loss_bytes, size * held.table_params + held.logit_bytes),
        stage.embeds * (size * held.table_params - stage.first_chunk * body.saved_bytes),
    )
    reduced = np.maximum(tables * held.table_params, (stage.layers > 0) * layer) * (reducing - size)
    return saved, buffers + np.maximum(saved + waiting * deferred + heads + steady, reduced)
