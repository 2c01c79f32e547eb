"""The peak under PyTorch's FSDP2 and pipeline schedules, as the fullest of the moments where it can come.

Each moment is given in bytes beyond the stage's state. `meshplan rehearse` counts the same tensors.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from meshplan.cost.footprint import Footprint
from meshplan.cost.in_flight import in_flight
from meshplan.cost.sharding import Group, State, regathers, stored_bytes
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


def in_pipeline(
    jobs: Jobs, held: Footprint, stage: Stage, states: tuple[State, State], reducing: Column
) -> tuple[Column, Column, Column]:
    """Gradients not yet made, saved activations, and the peak."""
    layout, size, count = jobs.layout, jobs.machine.element_bytes, jobs.microbatches
    schedule, vpp, body = layout.schedule, layout.vpp, held.body
    layer, table = body.params + body.expert_params, held.table_params
    chunks, saved = in_flight(jobs, held, stage)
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
    starved = count < 2 * layout.pp
    last_chunk = np.where(vpp > 1, (stage.layers - stage.first_chunk) / np.maximum(vpp - 1, 1), stage.layers)
    splits = (schedule == ZERO_BUBBLE) | (schedule == ZBV)
    if np.any(splits):
        # Until its weight gradient, a chunk keeps its activations and the gradients of its matmuls' outputs.
        # That gradient then stays beside the fp32 sum until the chunk's next backward pass.
        waiting = (schedule == ZERO_BUBBLE) * np.minimum(stage.rank, count - 1)
        deferred = held.deferred_bytes * np.where(
            stage.predicts, np.floor(stage.layers / vpp), stage.layers / vpp
        )
        begun = np.where(starved, last_chunk, stage.layers - stage.embeds * stage.first_chunk)
        unsummed = (begun * layer + stage.predicts * table) * (count > 2)
        logits = stage.predicts * held.logit_bytes
        held_now = held_now + waiting * deferred + splits * size * unsummed
        in_layer = np.where(splits, held.working_bytes + deferred / 2 + 3 * logits, in_layer)
        in_head = np.where(splits, held.loss_bytes, in_head)
    steady = _most((stage.layers > 0) * in_layer, stage.predicts * in_head, stage.embeds * in_embedding)
    steady = steady + stage.predicts * held.logit_bytes
    reduced = np.maximum((stage.embeds | stage.predicts) * table, (stage.layers > 0) * layer) * (
        reducing - size
    )
    # With enough microbatches, the pipeline is still full when every chunk has a whole gradient.
    full = np.maximum(held_now + steady, reduced)
    if not np.any(starved):
        return 0.0, saved, buffers + full
    in_first = np.maximum((stage.first_chunk > 0) * in_layer, stage.embeds * in_embedding)
    parts = _Parts(chunks >= vpp * count, last_chunk, held_now, steady, in_first, reduced)
    gradients, early, late, left = _in_turn(jobs, held, stage, states, parts)
    peak = np.where(starved, np.minimum(np.maximum(early, late), full), full) + buffers
    saved = np.where(starved & (late > early), left, saved)
    absent = np.clip(saved - peak, 0, gradients)  # at the least
    return absent, np.minimum(saved, np.maximum(peak + absent, 0)), peak


class _Parts(NamedTuple):
    all_forward: Column  # every forward pass comes before the first backward pass
    last_chunk: Column  # its layers
    in_flight: Column
    working: Column  # in whichever backward pass needs most
    working_first: Column  # in the first chunk's
    reducing: Column


def _in_turn(
    jobs: Jobs, held: Footprint, stage: Stage, states: tuple[State, State], parts: _Parts
) -> tuple[Column, Column, Column, Column]:
    """With few microbatches, a rank's chunks go backward in turn, and each is reduced as it ends.

    Gives the whole gradients, the peaks in the last chunk and in the first, and what is still saved then.
    """
    layout, body, count = jobs.layout, held.body, jobs.microbatches

    def stored(kind: str, layers: Column, tables: Column) -> Column:
        params = layers * body.params + tables * held.table_params
        return stored_bytes(states, kind, params, layers * body.expert_params)

    alone, ends = layout.vpp == 1, 1.0 * stage.embeds + stage.predicts
    gradients = stored("gradients", stage.layers, ends)
    made = stored("gradients", parts.last_chunk, stage.predicts | (alone & stage.embeds))
    at_first = parts.all_forward * (parts.in_flight + parts.working)
    after_first = parts.in_flight - parts.all_forward * parts.last_chunk * body.saved_bytes + made
    after_first = after_first + np.where(count > 1, parts.working, parts.reducing)
    rest = stage.layers - stage.first_chunk, stage.predicts & np.logical_not(alone)
    first = stage.first_chunk * (body.params + body.expert_params) + (ends - rest[1]) * held.table_params
    freed = stored("gradients", *rest) - stored("weights", *rest) + stored("copies", stage.layers, ends)
    freed = freed - jobs.machine.element_bytes * first
    # In a V, the later chunk is not done when the earlier begins.
    behind = (layout.schedule >= ZBV) * np.maximum(count - (layout.pp - stage.rank), 0)
    left = ((count - 1) * stage.first_chunk + np.maximum(behind - 1, 0) * parts.last_chunk) * body.saved_bytes
    late = (left + parts.working_first) * (count > 1) - (behind == 0) * freed
    return (
        gradients,
        np.maximum(at_first, after_first) - gradients,
        np.maximum(late, parts.reducing - freed),
        left,
    )
