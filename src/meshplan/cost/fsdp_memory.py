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
from meshplan.spec.columns import INTERLEAVED, ZBV, ZERO_BUBBLE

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
    body, gathered = held.body, regathers(jobs) * size
    layer = body.params + body.expert_params
    # The head and the embedding are units of their own, or else both stay in the outermost one.
    apart = np.logical_not(tied | jobs.trainer.keeps_embedding)
    table = held.table_params * np.where(apart | tied, 1, 2)
    outermost = np.logical_not(apart) * (table * gathered + held.table_params * size)
    # With one microbatch, gradients come and whole weights go as the backward pass moves on.
    single = jobs.microbatches == 1
    changes = [single * (state.gradients - state.copies) for state in states]
    table_done = table * changes[0]
    layer_done = body.params * changes[0] + body.expert_params * changes[1]
    working = held.working_bytes + FIRST_GRADIENTS * size * layer
    in_layer = 2 * gathered * layer + _most(working, size * layer - body.saved_bytes, gathered * layer)
    layer_reduced = gathered * layer + body.params * reducing[0] + body.expert_params * reducing[1]
    table_reduced = table * (reducing[0] - single * states[0].copies)
    below_top = np.maximum(layer * flat + in_layer + layer_done, layer_reduced) + outermost
    start = _most(
        held.loss_bytes + gathered * table,
        apart * (table_reduced + gathered * layer),
        in_layer + outermost + apart * (table * flat + table_done),
        below_top - body.saved_bytes + apart * table_done,
    )
    end = _most(
        below_top + body.saved_bytes - 2 * layer_done + apart * gathered * (table - layer),
        layer * flat + table * (gathered + size + 2 * tied * size),
        table_reduced,
    )
    return saved + start - single * gradients, end - table_done - single * copies


def layers_in_flight(jobs: Jobs, stage: Stage, chunks: Column) -> Column:
    """A rank's first chunk waits longest for its backward pass, which matters where chunks are uneven."""
    layout, count = jobs.layout, jobs.microbatches
    others = (stage.layers - stage.first_chunk) / np.maximum(layout.vpp - 1, 1)
    group = np.ceil(count / np.maximum(np.floor(count / layout.pp), 1))
    laps_ahead = (stage.first_chunk > others) & np.logical_not(stage.predicts)
    firsts = np.where(laps_ahead, np.minimum(np.minimum(2 * group, chunks - 1), count), group)
    firsts = np.where(layout.schedule >= ZBV, np.maximum(chunks - stage.rank - 1, chunks / 2), firsts)
    firsts = np.where(layout.vpp > 1, firsts, chunks)
    return firsts * stage.first_chunk + (chunks - firsts) * others


def in_pipeline(jobs: Jobs, held: Footprint, stage: Stage, reducing: Column) -> tuple[Column, Column]:
    """Saved activations and the peak, once the pipeline is full and every chunk has a whole gradient.

    With fewer than two microbatches for each stage, those two may never coincide, and this is too high.
    """
    layout, size, count = jobs.layout, jobs.machine.element_bytes, jobs.microbatches
    schedule, vpp, body = layout.schedule, layout.vpp, held.body
    layer, table = body.params + body.expert_params, held.table_params
    chunks = chunks_in_flight(schedule, layout.pp, vpp, count, stage.rank)
    saved = layers_in_flight(jobs, stage, chunks) * body.saved_bytes
    if np.any(stage.leading):
        saved = saved + chunks * stage.leading / vpp * (held.leading.saved_bytes - body.saved_bytes)
    # Receive buffers exist for every microbatch. Schedules of several chunks also keep all that they send;
    # for a chunk in flight, its input is among those buffers and its gradient is yet to be sent.
    links, keeps_sent = 2 * vpp - stage.embeds - stage.predicts * 1, schedule >= INTERLEAVED
    sends = keeps_sent * (links - 2 * ((schedule >= ZBV) & (stage.rank == layout.pp - 1)))
    buffers = held.boundary_bytes * (links + sends) * count
    held_now = np.maximum(saved - keeps_sent * 2 * chunks * held.boundary_bytes, 0)
    in_layer = np.maximum(
        held.working_bytes + FIRST_GRADIENTS * size * layer, size * layer - body.saved_bytes
    )
    in_head = np.maximum(held.loss_bytes, size * table + held.logit_bytes)
    in_embedding = size * table - stage.first_chunk * body.saved_bytes
    splits = (schedule == ZERO_BUBBLE) | (schedule == ZBV)
    if np.any(splits):
        # Until its weight gradient, a chunk keeps its activations and the gradients of its matmuls' outputs.
        # That gradient then stays beside the fp32 sum until the chunk's next backward pass.
        waiting = (schedule == ZERO_BUBBLE) * stage.rank
        deferred = held.deferred_bytes * np.where(
            stage.predicts, np.floor(stage.layers / vpp), stage.layers / vpp
        )
        unsummed = (stage.layers - stage.embeds * stage.first_chunk) * layer + stage.predicts * table
        logits = stage.predicts * held.logit_bytes
        held_now = held_now + waiting * deferred + splits * size * unsummed
        in_layer = np.where(splits, held.working_bytes + deferred / 2 + 3 * logits, in_layer)
        in_head = np.where(splits, held.loss_bytes, in_head)
    steady = _most((stage.layers > 0) * in_layer, stage.predicts * in_head, stage.embeds * in_embedding)
    largest = np.maximum((stage.embeds | stage.predicts) * table, (stage.layers > 0) * layer)
    return saved, buffers + np.maximum(
        held_now + steady + stage.predicts * held.logit_bytes, largest * (reducing - size)
    )
