"""The operations that set one chip's price, counted for comparison with a rehearsal."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from meshplan.catalog.constants import fitted_values
from meshplan.cost.arrays import Column
from meshplan.cost.data_parallel import state_operations
from meshplan.cost.layer import embedding_operations, part_counts, part_operations
from meshplan.cost.loss import head_operations
from meshplan.cost.memory import peak_bytes
from meshplan.cost.operations import Attention, Collective, Gemm, Operation
from meshplan.cost.price import Price
from meshplan.cost.rank import Rank
from meshplan.cost.schedules import refetches
from meshplan.cost.sharding import GATHERED_CHUNKS
from meshplan.cost.stages import stage_of
from meshplan.cost.step import pipeline_send
from meshplan.errors import InputError
from meshplan.spec.columns import ZBV
from meshplan.spec.job import Job
from meshplan.spec.stages import chunk_layers
from meshplan.trainers.table import table_of


@dataclass(frozen=True)
class OperationCounts:
    """A collective's bytes are those of the whole array; for all_to_all and send_recv, those sent."""

    matmul_flops: float
    attention_flops: float
    collective_bytes: dict[str, float]
    peak_bytes: float


def step_operations(rank: Rank, refetched: tuple[float, float]) -> Iterator[tuple[Column, Operation]]:
    """Each operation of the rank's step, with how many there are of it."""
    jobs, k, stage, layout, microbatches = (
        rank.jobs,
        rank.k,
        rank.stage,
        rank.jobs.layout,
        rank.jobs.microbatches,
    )
    state = state_operations(jobs, k, rank.footprint, rank.state, stage)
    # The ends of the pipeline send only one way. In ZBV and DualPipe, the last rank's two chunks are
    # neighbours, so nothing is sent between them.
    sends = (
        layout.vpp
        - (1.0 * stage.has_embedding + stage.has_head) / 2
        - ((layout.schedule >= ZBV) & (stage.rank == layout.pp - 1))
    )
    each_microbatch = [
        *zip(part_counts(jobs, stage.layers, stage.leading), part_operations(jobs, k), strict=True),
        (stage.has_embedding, embedding_operations(jobs, k)),
        (stage.has_head, head_operations(jobs, k)),
        (sends, [pipeline_send(jobs, k)]),
        (1.0, state.each_microbatch),
    ]
    yield from (
        (number * microbatches, each) for number, operations in each_microbatch for each in operations
    )
    yield from ((1.0, each) for each in (*state.once, *state.update))
    for repeats, operations in zip(refetched, (state.refetch, state.refetch_ends), strict=True):
        yield from ((repeats, each) for each in operations)


def _refetched(job: Job, stage: int) -> tuple[float, float]:
    """How many extra times a stage all-gathers its average layer, and its embedding or head.

    The estimate's formulas assume equal chunks. A rehearsal can have unequal ones, so this walks the
    schedule.
    """
    layout = job.layout
    if layout.vpp <= GATHERED_CHUNKS:
        return 0.0, 0.0
    counts = refetches(layout.schedule, layout.pp, layout.vpp, job.microbatches, stage, GATHERED_CHUNKS)
    ends = layout.first_stage_less, layout.last_stage_less
    layers = chunk_layers(job.model.layers, layout.pp * layout.vpp, *ends)[stage :: layout.pp]
    return float(np.dot(counts, layers)) / max(sum(layers), 1), counts[0 if stage == 0 else -1]


def count_operations(job: Job, stage: int = 0) -> OperationCounts:
    if not 0 <= stage < job.layout.pp:
        raise InputError(f"The stage is {stage}, but pp {job.layout.pp} has stages 0 to {job.layout.pp - 1}.")
    priced = Price(table_of([job]), fitted_values())
    rank = Rank(
        priced.jobs, priced.k, priced.footprint, priced.state, stage_of(priced.jobs, np.array([stage]))
    )
    sums: dict[str, float] = defaultdict(float)
    for count, operation in step_operations(rank, _refetched(job, stage)):
        runs = count * (0.0 + operation.runs.total)
        if isinstance(operation, Collective):
            sums[operation.kind] += float(np.sum(runs * operation.bytes))
        elif isinstance(operation, Gemm | Attention):
            sums[type(operation).__name__] += float(np.sum(runs * operation.flops))
    flops = sums.pop("Gemm"), sums.pop("Attention", 0.0)
    return OperationCounts(
        *flops, {kind: size for kind, size in sums.items() if size}, peak_bytes(rank).item()
    )
