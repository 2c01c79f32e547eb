"""What runs measured, beside what the model predicts for the same thing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from meshplan.cost.footprint import footprint
from meshplan.cost.memory import reserved
from meshplan.cost.price import fullest, price
from meshplan.cost.table import Constants, Jobs
from meshplan.formatting import GIB
from meshplan.spec.columns import Array
from meshplan.spec.job import Job, Measured

_NOTHING = Measured()


def source_of(run: Job) -> str:
    return run.source.key if run.source else "own"


def offloads(run: Job) -> bool:
    """Such a run keeps activations in host memory, which a job cannot say."""
    return bool(run.source and "offload" in (run.source.note or "").lower())


@dataclass(frozen=True)
class Observed:
    """Arrays over runs. What a run did not measure is NaN."""

    runs: tuple[Job, ...]
    table: Jobs
    sources: Array
    moe: Array
    time: Array
    memory: Array  # in bytes
    memory_is_reserved: Array

    @classmethod
    def of(cls, runs: Sequence[Job], figures: Mapping[str, float] | None = None) -> Self:
        measured = [run.measured or _NOTHING for run in runs]
        peaks = [
            None if offloads(run) or each.oom else each.peak_memory_gib
            for run, each in zip(runs, measured, strict=True)
        ]
        return cls(
            tuple(runs),
            Jobs.of(runs, figures),
            np.array([source_of(run) for run in runs]),
            np.array([run.model.moe is not None for run in runs]),
            np.array([each.step_time_s for each in measured], dtype=float),
            np.array(peaks, dtype=float) * GIB,
            np.array([each.memory_kind == "reserved" for each in measured]),
        )

    def time_errors(self, k: Constants) -> Array:
        """The logarithm of predicted over measured. Constants that are columns give a row for each."""
        return np.asarray(np.log(price(self.table, k).step.total / self.time))

    def memory_errors(self, k: Constants) -> Array:
        held = footprint(self.table, k)
        allocated = fullest(self.table, k, held)[0]
        predicted = np.where(self.memory_is_reserved, reserved(self.table, k, held, allocated), allocated)
        return np.asarray(np.log(predicted / self.memory))

    def fullness(self, k: Constants) -> Array:
        return np.asarray(fullest(self.table, k, footprint(self.table, k))[1])
