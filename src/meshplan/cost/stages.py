"""Which layers each pipeline rank holds. This is the rule of `spec/stages.py`, written over arrays."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.table import Jobs
from meshplan.spec.columns import DUALPIPE, INTERLEAVED, ZBV, ZERO_BUBBLE


@dataclass(frozen=True)
class Stage:
    """One rank of the pipeline. It holds `vpp` chunks, each a run of consecutive layers."""

    rank: Column
    layers: Column  # multi-token prediction included
    leading: Column  # those of them that are leading dense layers
    first_chunk: Column  # layers in its first chunk
    has_embedding: Column
    has_head: Column


def _slots(jobs: Jobs) -> tuple[Column, Column]:
    """How many layers every chunk gets, and how many chunks get one more.

    The layers that the first and last stages give up are dealt out as if they were there.
    """
    layout = jobs.layout
    slots = jobs.model.layers + layout.first_stage_less + layout.last_stage_less
    each = np.floor(slots / (layout.pp * layout.vpp))
    return each, slots - each * layout.pp * layout.vpp


def stage_of(jobs: Jobs, rank: Column) -> Stage:
    model, layout = jobs.model, jobs.layout
    pp, vpp = layout.pp, layout.vpp
    per_chunk, spare = _slots(jobs)
    v_shaped = ((layout.schedule == ZBV) | (layout.schedule == DUALPIPE)) & (pp > 1)
    extra = np.where(
        v_shaped, 1.0 * (rank < spare) + (2 * pp - 1 - rank < spare), np.ceil((spare - rank) / pp)
    )
    has_embedding = rank == 0
    has_head = rank == np.where(v_shaped, 0, pp - 1)
    given_up = has_embedding * layout.first_stage_less
    layers = per_chunk * vpp + extra - given_up + has_head * (model.mtp_layers - layout.last_stage_less)
    first_chunk = per_chunk + (rank < spare) - given_up
    start = np.maximum(rank * per_chunk + np.minimum(rank, spare) - layout.first_stage_less, 0) * (rank > 0)
    leading = np.clip(model.leading_dense - start, 0, np.minimum(first_chunk, layers))
    return Stage(rank, layers, leading, first_chunk, has_embedding, has_head)


def head_chunk_layers(jobs: Jobs) -> Column:
    """The layers in the last chunk of all, which also has the head."""
    return _slots(jobs)[0] - jobs.layout.last_stage_less + jobs.model.mtp_layers


def typical_stage(jobs: Jobs) -> Stage:
    """The first stage, which starts and ends the step, as it is when the layers are dealt evenly."""
    model, pp = jobs.model, jobs.layout.pp
    layers = np.ceil(model.layers / pp)
    return Stage(
        0, layers + (pp == 1) * model.mtp_layers, model.leading_dense / pp, layers, np.True_, pp == 1
    )


def slowest_candidates(jobs: Jobs) -> list[Stage]:
    """The stages that could be slowest: early ranks get the leftover layers, and the last has the head."""
    last = jobs.layout.pp - 1
    ranks = [0 * last, *[last] * any_job(last), *[np.minimum(last, 1)] * any_job(last > 1)]
    return [stage_of(jobs, rank) for rank in ranks]


def fullest_candidates(jobs: Jobs) -> list[Stage]:
    """The stages that could need most memory. Where one does not apply to a job, rank 0 stands in."""
    model, layout, ranks = jobs.model, jobs.layout, []
    last, (per_chunk, spare) = layout.pp - 1, _slots(jobs)
    # The first rank that has experts in every layer.
    if any_job(leads := (model.leading_dense > 0) & (last > 1)):
        slots_before = model.leading_dense + layout.first_stage_less
        first_all_moe = np.ceil(
            np.maximum(slots_before / (per_chunk + 1), (slots_before - spare) / np.maximum(per_chunk, 1))
        )
        ranks.append(np.clip(first_all_moe, 0, last) * leads)
    # Later ranks can hold more if weight gradients are deferred, or in torch's pipelines of few microbatches.
    grows = (layout.schedule >= ZERO_BUBBLE) | (jobs.runtime.fsdp2 & (jobs.microbatches < 2 * layout.pp))
    if any_job(defers := grows & (last > 1)):
        ranks += [np.maximum(spare % layout.pp - 1, 0) * defers, (last - 1) * defers]
    # Under few microbatches, interleaved ranks up to this one run all their forward passes first.
    if any_job(capped := grows & (layout.schedule == INTERLEAVED) & (last > 1)):
        ranks.append(np.clip(last - np.floor((jobs.microbatches - 1) / 2), 0, last) * capped)
    return slowest_candidates(jobs) + [stage_of(jobs, rank) for rank in ranks]
