"""Memory reports: every stage by kind, and the largest microbatch that fits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Literal

import numpy as np

from meshplan.cost.footprint import footprint
from meshplan.cost.memory import TIGHT, capacity_of, needed, peak_of, reserved, storage_of
from meshplan.cost.price import fullest
from meshplan.cost.sharding import groups_of, stored_bytes
from meshplan.cost.stages import stage_of
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tree import take
from meshplan.estimator.result import Memory, StageMemory
from meshplan.formatting import GIB
from meshplan.spec.base import divisors
from meshplan.spec.job import Job

_divisors = lru_cache(maxsize=1024)(divisors)


def verdict_of(fullness: float) -> Literal["fits", "tight", "out of memory"]:
    return "fits" if fullness <= TIGHT else "tight" if fullness <= 1 else "out of memory"


def stage_memories(table: Jobs, k: Constants) -> list[tuple[StageMemory, ...]]:
    pp = table.layout.pp
    ends = np.cumsum(pp)
    owner = np.repeat(np.arange(len(pp)), pp)
    ranks = np.arange(len(owner)) - (ends - pp)[owner]
    jobs = take(table, owner)
    held, stage = footprint(jobs, k), stage_of(jobs, ranks)
    storage = storage_of(jobs, k, held, groups_of(jobs))
    peak = peak_of(jobs, held, storage, stage)
    weights, gradients, optimizer = (
        stored_bytes(storage.states, kind, peak.params, peak.expert_params)
        for kind in ("weights", "gradients", "optimizer")
    )
    kinds = [weights, gradients - peak.absent_gradients, optimizer, peak.activations]
    kinds += [
        np.maximum(peak.allocated - sum(kinds), 0),
        peak.allocated,
        reserved(jobs, k, held, peak.allocated),
    ]
    columns = [np.broadcast_to(kind / GIB, ranks.shape).tolist() for kind in kinds]
    stages = list(map(StageMemory, ranks.tolist(), stage.layers.astype(int).tolist(), *columns))
    return [tuple(stages[end - size : end]) for end, size in zip(ends.tolist(), pp.tolist(), strict=True)]


def _largest_micro_batches(jobs: Sequence[Job], table: Jobs, k: Constants) -> list[int]:
    options = [_divisors(job.workload.global_batch // job.layout.dp) for job in jobs]
    owner = np.repeat(np.arange(len(jobs)), [len(each) for each in options])
    sizes = np.array([size for each in options for size in each])
    trials = take(table, owner)
    trials = replace(trials, layout=replace(trials.layout, micro_batch=sizes))
    largest = np.zeros(len(jobs), dtype=int)
    np.maximum.at(largest, owner, sizes * (fullest(trials, k, footprint(trials, k))[1] <= 1))
    return list(largest.tolist())


def memories(jobs: Sequence[Job], table: Jobs, k: Constants) -> list[Memory]:
    stages = stage_memories(table, k)
    allocated, capacity = (
        np.array([max(s.allocated_gib for s in each) for each in stages]),
        capacity_of(table, k) / GIB,
    )
    verdicts = map(verdict_of, (needed(table, k, allocated) / capacity).tolist())
    reserved_gib = [max(stage.reserved_gib for stage in each) for each in stages]
    largest = _largest_micro_batches(jobs, table, k)
    return list(map(Memory, allocated.tolist(), reserved_gib, capacity.tolist(), verdicts, largest, stages))
