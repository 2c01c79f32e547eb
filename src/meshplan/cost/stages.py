"""What a pipeline rank holds: `spec.stages` over arrays."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.table import Jobs
from meshplan.cost.tree import Column
from meshplan.spec.columns import DUALPIPE, ZBV, ZERO_BUBBLE


@dataclass(frozen=True)
class Stage:
    rank: Column
    layers: Column  # multi-token prediction included
    leading: Column  # those of them that are leading dense layers
    first_chunk: Column  # layers in its first chunk
    embeds: Column
    predicts: Column


def _slots(jobs: Jobs) -> tuple[Column, Column]:
    """How many every chunk has, and how many chunks have one more."""
    layout = jobs.layout
    slots = jobs.model.layers + layout.first_stage_less + layout.last_stage_less
    each = np.floor(slots / (layout.pp * layout.vpp))
    return each, slots - each * layout.pp * layout.vpp


def stage_of(jobs: Jobs, rank: Column) -> Stage:
    model, layout = jobs.model, jobs.layout
    pp, vpp = layout.pp, layout.vpp
    each, spare = _slots(jobs)
    v_shaped = ((layout.schedule == ZBV) | (layout.schedule == DUALPIPE)) & (pp > 1)
    extra = np.where(
        v_shaped, 1.0 * (rank < spare) + (2 * pp - 1 - rank < spare), np.ceil((spare - rank) / pp)
    )
    embeds, predicts = rank == 0, rank == np.where(v_shaped, 0, pp - 1)
    given_up = embeds * layout.first_stage_less
    layers = each * vpp + extra - given_up + predicts * (model.mtp_layers - layout.last_stage_less)
    first_chunk = each + (rank < spare) - given_up
    start = np.maximum(rank * each + np.minimum(rank, spare) - layout.first_stage_less, 0) * (rank > 0)
    leading = np.clip(model.leading_dense - start, 0, np.minimum(first_chunk, layers))
    return Stage(rank, layers, leading, first_chunk, embeds, predicts)


def extreme_stages(jobs: Jobs) -> list[Stage]:
    """The slowest rank is among the first three of these, and the fullest is among them all or close."""
    model, layout = jobs.model, jobs.layout
    last = layout.pp - 1
    if not np.any(last):
        return [stage_of(jobs, last)]
    ranks = [0 * last, last]
    if np.any(last > 1):
        each, spare = _slots(jobs)
        ranks.append(np.minimum(last, 1))
        if np.any(model.leading_dense):  # the first rank that has experts in every layer
            ahead = model.leading_dense + layout.first_stage_less
            clear = np.ceil(np.maximum(ahead / (each + 1), (ahead - spare) / np.maximum(each, 1)))
            ranks.append(np.clip(clear, 0, last))
        if np.any(layout.schedule >= ZERO_BUBBLE):  # these hold more the later the rank
            ranks += [np.maximum(spare % layout.pp - 1, 0), np.maximum(last - 1, 0)]
    return [stage_of(jobs, rank) for rank in ranks]
