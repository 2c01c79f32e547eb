"""What a pipeline rank holds: `spec.stages` over arrays."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.table import Jobs
from meshplan.cost.tree import Column
from meshplan.spec.columns import DUALPIPE, ZBV


@dataclass(frozen=True)
class Stage:
    rank: Column
    layers: Column  # multi-token prediction included
    leading: Column  # those of them that are leading dense layers
    first_chunk: Column  # layers in its first chunk
    largest_chunk: Column
    embeds: Column
    predicts: Column


def stage_of(jobs: Jobs, rank: Column) -> Stage:
    model, layout = jobs.model, jobs.layout
    pp, vpp = layout.pp, layout.vpp
    slots = model.layers + layout.first_stage_less + layout.last_stage_less
    each = np.floor(slots / (pp * vpp))
    spare = slots - each * pp * vpp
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
    return Stage(rank, layers, leading, first_chunk, each + (extra > 0), embeds, predicts)


def extreme_stages(jobs: Jobs) -> list[Stage]:
    """The slowest rank and the fullest are each among these: the first, the last, and the first two
    in the middle (the earlier holds more microbatches, the later has no leading dense layers)."""
    last = jobs.layout.pp - 1
    if not np.any(last):
        return [stage_of(jobs, last)]
    ranks = [0 * last, last]
    if np.any(last > 1):
        ranks.append(np.minimum(last, 1))
        if np.any(jobs.model.leading_dense):
            chunk = np.maximum(np.floor(jobs.model.layers / (jobs.layout.pp * jobs.layout.vpp)), 1)
            clear = np.ceil((jobs.model.leading_dense + jobs.layout.first_stage_less) / chunk)
            ranks.append(np.clip(clear, 0, last))
    return [stage_of(jobs, rank) for rank in ranks]
