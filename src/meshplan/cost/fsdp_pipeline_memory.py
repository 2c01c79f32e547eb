"""The peak under PyTorch's FSDP2 and pipeline schedules. Bytes are those beyond the stage's state."""

from dataclasses import dataclass, replace

import numpy as np

from meshplan.cost.footprint import Footprint
from meshplan.cost.fsdp_memory import FIRST_GRADIENTS, most
from meshplan.cost.in_flight import in_flight
from meshplan.cost.sharding import State, stored_bytes
from meshplan.cost.stages import Stage
from meshplan.cost.table import Jobs
from meshplan.cost.tree import Column
from meshplan.spec.columns import INTERLEAVED, ZBV, ZERO_BUBBLE


@dataclass(frozen=True)
class _Backward:
    """What waits through every backward pass, and what each kind of pass needs besides."""

    waiting: Column
    in_layer: Column
    in_head: Column
    in_embedding: Column


@dataclass(frozen=True)
class _Parts:
    all_forward: Column  # every forward pass comes before the first backward pass
    last_chunk: Column  # its layers
    in_flight: Column
    working: Column  # in whichever backward pass needs most
    working_first: Column  # in the first chunk's
    reducing: Column


def _link_buffers(jobs: Jobs, held: Footprint, stage: Stage) -> Column:
    """Receive buffers exist for every microbatch. Schedules of several chunks also keep all they send."""
    layout = jobs.layout
    links = 2 * layout.vpp - stage.embeds - stage.predicts * 1
    turns = 2 * ((layout.schedule >= ZBV) & (stage.rank == layout.pp - 1))
    sends = (layout.schedule >= INTERLEAVED) * (links - turns)
    return held.boundary_bytes * (links + sends) * jobs.microbatches


def _whole_backward(jobs: Jobs, held: Footprint, stage: Stage, chunks: Column, saved: Column) -> _Backward:
    size, body, table = jobs.machine.element_bytes, held.body, held.table_params
    layer = body.params + body.expert_params
    # For a chunk in flight, its input is among the link buffers, and its gradient is yet to be sent.
    among_buffers = (jobs.layout.schedule >= INTERLEAVED) * 2 * chunks * held.boundary_bytes
    working = held.working_bytes + FIRST_GRADIENTS * size * layer
    return _Backward(
        waiting=np.maximum(saved - among_buffers, 0),
        in_layer=np.maximum(working, size * layer - body.saved_bytes),
        in_head=np.maximum(held.loss_bytes, size * table + held.logit_bytes),
        in_embedding=size * table - stage.first_chunk * body.saved_bytes,
    )


def _with_deferral(jobs: Jobs, held: Footprint, stage: Stage, whole: _Backward, begun: Column) -> _Backward:
    """Until its weight gradient, a chunk keeps its activations and the gradients of its matmuls' outputs.

    That gradient then stays beside the fp32 sum until the chunk's next backward pass, in `begun` layers.
    """
    schedule, vpp, count = jobs.layout.schedule, jobs.layout.vpp, jobs.microbatches
    splits = (schedule == ZERO_BUBBLE) | (schedule == ZBV)
    if not np.any(splits):
        return whole
    put_off = (schedule == ZERO_BUBBLE) * np.minimum(stage.rank, count - 1)
    chunk = np.where(stage.predicts, np.floor(stage.layers / vpp), stage.layers / vpp)
    deferred, logits = held.deferred_bytes * chunk, stage.predicts * held.logit_bytes
    layer = held.body.params + held.body.expert_params
    unsummed = (begun * layer + stage.predicts * held.table_params) * (count > 2)
    return replace(
        whole,
        waiting=whole.waiting + put_off * deferred + splits * jobs.machine.element_bytes * unsummed,
        in_layer=np.where(splits, held.working_bytes + deferred / 2 + 3 * logits, whole.in_layer),
        in_head=np.where(splits, held.loss_bytes, whole.in_head),
    )


def in_pipeline(
    jobs: Jobs, held: Footprint, stage: Stage, states: tuple[State, State], reducing: Column
) -> tuple[Column, Column, Column]:
    """Gradients not yet made, saved activations, and the peak."""
    vpp, count, has_layers = jobs.layout.vpp, jobs.microbatches, stage.layers > 0
    chunks, saved = in_flight(jobs, held, stage)
    starved = count < 2 * jobs.layout.pp
    last_chunk = np.where(vpp > 1, (stage.layers - stage.first_chunk) / np.maximum(vpp - 1, 1), stage.layers)
    begun = np.where(starved, last_chunk, stage.layers - stage.embeds * stage.first_chunk)
    back = _with_deferral(jobs, held, stage, _whole_backward(jobs, held, stage, chunks, saved), begun)
    steady = most(has_layers * back.in_layer, stage.predicts * back.in_head, stage.embeds * back.in_embedding)
    steady = steady + stage.predicts * held.logit_bytes
    layer = held.body.params + held.body.expert_params
    largest_unit = np.maximum((stage.embeds | stage.predicts) * held.table_params, has_layers * layer)
    reduced = largest_unit * (reducing - jobs.machine.element_bytes)
    # With enough microbatches, the pipeline is still full when every chunk has a whole gradient.
    full, buffers = np.maximum(back.waiting + steady, reduced), _link_buffers(jobs, held, stage)
    if not np.any(starved):
        return 0.0, saved, buffers + full
    in_first = np.maximum((stage.first_chunk > 0) * back.in_layer, stage.embeds * back.in_embedding)
    parts = _Parts(chunks >= vpp * count, last_chunk, back.waiting, steady, in_first, reduced)
    gradients, early, late, left = _in_turn(jobs, held, stage, states, parts)
    peak = np.where(starved, np.minimum(np.maximum(early, late), full), full) + buffers
    saved = np.where(starved & (late > early), left, saved)
    absent = np.clip(saved - peak, 0, gradients)  # at the least
    return absent, np.minimum(saved, np.maximum(peak + absent, 0)), peak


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
