"""Many layouts at once. Every column is an array, and all of them broadcast against each other."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import NDArray

from meshplan.spec.job import Job, Recompute, Schedule

Array = NDArray[Any]

RECOMPUTES: tuple[Recompute, ...] = get_args(Recompute)
NO_RECOMPUTE, SELECTIVE, FULL = range(3)
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)
GPIPE, ONE_F_ONE_B, INTERLEAVED, ZERO_BUBBLE, ZBV, DUALPIPE = range(6)


@dataclass(frozen=True)
class Layouts:
    """The fields of `Layout`, and the one of `Stack` that a search varies. Choices are indices."""

    dp: Array
    tp: Array
    cp: Array
    pp: Array
    ep: Array
    etp: Array
    zero: Array
    shard: Array
    sp: Array
    vpp: Array
    micro_batch: Array
    recompute: Array
    schedule: Array
    first_stage_less: Array
    last_stage_less: Array
    tp_overlap: Array

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> Self:
        coded = {
            "recompute": [RECOMPUTES.index(job.layout.recompute) for job in jobs],
            "schedule": [SCHEDULES.index(job.layout.schedule) for job in jobs],
            "tp_overlap": [job.stack.tp_overlap for job in jobs],
        }
        return cls(
            **{
                field.name: np.array(
                    coded.get(field.name) or [getattr(job.layout, field.name) for job in jobs]
                )
                for field in fields(cls)
            }
        )
