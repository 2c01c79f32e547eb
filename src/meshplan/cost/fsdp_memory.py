"""The peak under PyTorch's FSDP2 without a pipeline, as the fullest of the moments where it can come.

Each moment is given in bytes beyond the stage's state. `meshplan rehearse` counts the same tensors.
"""

from functools import reduce

import numpy as np

from meshplan.cost.footprint import Footprint
from meshplan.cost.sharding import Group, State, regathers
from meshplan.cost.table import Jobs
from meshplan.cost.tree import Column

FIRST_GRADIENTS = 0.27  # of a layer's weights: its last matmul's, which exist while its activations still do


def most(*moments: Column) -> Column:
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
    in_layer = 2 * gathered * layer + most(working, size * layer - body.saved_bytes, gathered * layer)
    layer_reduced = gathered * layer + body.params * reducing[0] + body.expert_params * reducing[1]
    table_reduced = table * (reducing[0] - single * states[0].copies)
    below_top = np.maximum(layer * flat + in_layer + layer_done, layer_reduced) + outermost
    start = most(
        held.loss_bytes + gathered * table,
        apart * (table_reduced + gathered * layer),
        in_layer + outermost + apart * (table * flat + table_done),
        below_top - body.saved_bytes + apart * table_done,
    )
    end = most(
        below_top + body.saved_bytes - 2 * layer_done + apart * gathered * (table - layer),
        layer * flat + table * (gathered + size + 2 * tied * size),
        table_reduced,
    )
    return saved + start - single * gradients, end - table_done - single * copies
