"""Memory reports: every stage by kind, what is alive at the peak, and the largest microbatch that fits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from meshplan.cost.arrays import Column, take
from meshplan.cost.memory import (
    buffers_of,
    bytes_by_moment,
    capacity_of,
    host_bytes,
    needed,
    reserved,
    runtime_bytes,
)
from meshplan.cost.operations import MOMENT_NAMES
from meshplan.cost.price import Price
from meshplan.cost.rank import Rank
from meshplan.cost.stages import stage_of
from meshplan.cost.table import Constants, Jobs
from meshplan.estimator.longest import longest_sequences
from meshplan.estimator.result import Alive, Memory, StageMemory
from meshplan.evidence.memory_odds import SAFE, Doubts, shipped_odds
from meshplan.formatting import GIB
from meshplan.spec.base import divisors
from meshplan.spec.columns import Array
from meshplan.spec.job import Job

_divisors = lru_cache(maxsize=1024)(divisors)
_KINDS = ("weights", "gradients", "optimizer", "activations", "buffers")
_LEAST_LISTED = 2**10  # bytes; less is what rounding leaves of a buffer that is gone


def verdict_of(fullness: float, chance: float) -> Literal["fits", "tight", "out of memory"]:
    return "out of memory" if fullness > 1 else "fits" if chance >= SAFE else "tight"


class _Stages:
    """Every stage of every job, as one table."""

    def __init__(self, table: Jobs, k: Constants) -> None:
        self.sizes = table.layout.pp
        self.starts = np.cumsum(self.sizes) - self.sizes
        owner = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self.numbers = np.arange(len(owner)) - self.starts[owner]
        priced = Price(take(table, owner), k)
        self.rank = Rank(priced.jobs, k, priced.footprint, priced.state, stage_of(priced.jobs, self.numbers))
        buffers = buffers_of(self.rank)
        totals = np.array([self.spread(total) for total in bytes_by_moment(buffers)])
        self.moment, self.allocated = totals.argmax(axis=0), totals.max(axis=0)
        self.reserved = reserved(priced.jobs, k, priced.footprint, self.allocated)
        self.by_name: dict[str, Column] = defaultdict(float)
        self.by_kind: dict[str, Column] = defaultdict(float)
        for buffer in buffers:
            size = buffer.bytes * np.isin(np.arange(len(MOMENT_NAMES)), buffer.alive)[self.moment]
            self.by_name[buffer.name] += size
            self.by_kind[buffer.kind] += size

    def spread(self, column: Column) -> Array:
        return np.broadcast_to(column, self.numbers.shape)

    def largest(self, column: Column) -> Array:
        """For each job, the largest value over its stages."""
        return np.maximum.reduceat(self.spread(column), self.starts)

    def reports(self) -> list[tuple[StageMemory, ...]]:
        figures = [*(np.maximum(self.by_kind[kind], 0) for kind in _KINDS), self.allocated, self.reserved]
        columns = [(self.spread(each) / GIB).tolist() for each in figures]
        stages = list(
            map(StageMemory, self.numbers.tolist(), self.rank.stage.layers.astype(int).tolist(), *columns)
        )
        return [
            tuple(stages[start : start + size])
            for start, size in zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        ]

    def peaks(self) -> list[tuple[str, tuple[Alive, ...]]]:
        """For each job's fullest stage, the moment of its peak and what is alive then, largest first."""
        is_fullest = self.allocated == np.repeat(self.largest(self.allocated), self.sizes)
        rows = np.minimum.reduceat(
            np.where(is_fullest, np.arange(len(is_fullest)), len(is_fullest)), self.starts
        )
        sizes = np.array([self.spread(each)[rows] for each in self.by_name.values()]).T.tolist()
        found = []
        for moment, row in zip(self.moment[rows].tolist(), sizes, strict=True):
            named = sorted(zip(self.by_name, row, strict=True), key=lambda pair: (-pair[1], pair[0]))
            found.append(
                (
                    MOMENT_NAMES[moment],
                    tuple(Alive(name, size / GIB) for name, size in named if size > _LEAST_LISTED),
                )
            )
        return found


def _largest_micro_batches(jobs: Sequence[Job], table: Jobs, k: Constants, fits: Array) -> list[int]:
    """For each job, the largest microbatch that does not run out of memory, or 0.

    If the job's own does not fit, only smaller ones count. A larger one might fit even so, as a step of one
    microbatch needs no room for accumulated gradients.
    """
    options = [_divisors(job.workload.global_batch // job.layout.dp) for job in jobs]
    owner = np.repeat(np.arange(len(jobs)), [len(each) for each in options])
    sizes = np.array([size for each in options for size in each])
    trials = take(table, owner)
    own = trials.layout.micro_batch
    trials = replace(trials, layout=replace(trials.layout, micro_batch=sizes))
    allowed = np.where(
        sizes == own, fits[owner], (Price(trials, k).fullness <= 1) & (fits[owner] | (sizes < own))
    )
    largest = np.zeros(len(jobs), dtype=int)
    np.maximum.at(largest, owner, sizes * allowed)
    return list(largest.tolist())


def memories(jobs: Sequence[Job], priced: Price, sized: Sequence[Job]) -> list[Memory]:
    """`sized` are the user's own runs that measured their memory."""
    table, k = priced.jobs, priced.k
    stages = _Stages(table, k)
    allocated, cached = stages.largest(stages.allocated), stages.largest(stages.reserved)
    fullness = priced.fullness_at(allocated)
    host = stages.largest(host_bytes(stages.rank)) * table.machine.host_chips
    odds, doubts, need = shipped_odds(), Doubts.of(jobs, sized), needed(table, k, allocated)
    low, high = (need * factor for factor in odds.interval(doubts))
    sizes = {
        "allocated_gib": allocated,
        "reserved_gib": cached,
        "capacity_gib": capacity_of(table, k),
        "device_gib": cached + runtime_bytes(table, k),
        "host_gib": host,
        "needed_gib": need,
    }
    chances, peaks = odds.fit_probability(doubts, fullness).tolist(), stages.peaks()
    columns: dict[str, Iterable[Any]] = {
        **{name: np.broadcast_to(size / GIB, len(jobs)).tolist() for name, size in sizes.items()},
        "range_gib": zip((low / GIB).tolist(), (high / GIB).tolist(), strict=True),
        "verdict": map(verdict_of, fullness.tolist(), chances),
        "fit_probability": chances,
        "max_micro_batch": _largest_micro_batches(jobs, table, k, fullness <= 1),
        "max_seq_len": longest_sequences(jobs, table, k, (fullness <= 1).tolist()),
        "stages": stages.reports(),
        "peak_moment": (moment for moment, _ in peaks),
        "alive": (alive for _, alive in peaks),
    }
    return [Memory(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
