"""What runs measured, beside what the model predicts for the same thing."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from meshplan.cost.arrays import Column, take
from meshplan.cost.memory import reserved, runtime_bytes
from meshplan.cost.price import Price
from meshplan.cost.table import Constants, Jobs
from meshplan.formatting import GIB
from meshplan.spec.columns import Array
from meshplan.spec.job import Job, Measured
from meshplan.trainers.table import table_of

_NOTHING = Measured()


def source_of(run: Job) -> str:
    return run.source.key if run.source else "own"


def project_of(run: Job) -> str:
    """The team behind a run. One team's sources tend to err alike, so they are left out together."""
    return (run.source and run.source.project) or source_of(run)


def is_doubtful(run: Job) -> bool:
    """Whether to keep the run out of the fit: its source is unclear, or a job cannot describe it."""
    return bool(run.source and (run.source.unmodelled or run.source.trust == "low"))


@dataclass(frozen=True)
class Observed:
    """Arrays over runs. What a run did not measure is NaN."""

    runs: tuple[Job, ...]
    tables: tuple[tuple[Array, Jobs], ...]  # groups of runs: their indices, and their table
    sources: Array
    projects: Array
    moe: Array
    time: Array
    memory: Array  # in bytes
    memory_kind: Array
    ran_out: Array

    @classmethod
    def of(cls, runs: Sequence[Job], figures: Mapping[str, float] | None = None) -> Self:
        measured = [run.measured or _NOTHING for run in runs]
        # Every job of a table pays for the terms that any of them needs, so simple models get their own
        # tables.
        alike: dict[tuple[bool, ...], list[int]] = defaultdict(list)
        for row, run in enumerate(runs):
            alike[run.model.moe is None, set(run.model.mixer_pattern) <= set("AW")].append(row)
        return cls(
            tuple(runs),
            tuple(
                (np.array(rows), table_of([runs[row] for row in rows], figures)) for rows in alike.values()
            ),
            np.array([source_of(run) for run in runs]),
            np.array([project_of(run) for run in runs]),
            np.array([run.model.moe is not None for run in runs]),
            np.array([each.step_time_s for each in measured], dtype=float),
            np.array([None if each.oom else each.peak_memory_gib for each in measured], dtype=float) * GIB,
            np.array([each.memory_kind or "allocated" for each in measured]),
            np.array([bool(each.oom) for each in measured]),
        )

    def priced(self, k: Constants, figure: Callable[[Price, Array], Column]) -> Array:
        """`figure(price, indices)` for all the runs. Constants with several values give a row for each."""
        parts = [
            figure(Price(table, {name: take(each, rows) for name, each in k.items()}), rows)
            for rows, table in self.tables
        ]
        found = np.empty((*np.broadcast_shapes(*(np.shape(part)[:-1] for part in parts)), len(self.runs)))
        for (rows, _), part in zip(self.tables, parts, strict=True):
            found[..., rows] = part
        return found

    def step_s(self, k: Constants) -> Array:
        return self.priced(k, lambda price, _: price.step.total)

    def fullness(self, k: Constants) -> Array:
        return self.priced(k, lambda price, _: price.fullness)

    def time_errors(self, k: Constants) -> Array:
        """The logarithm of predicted over measured."""
        return np.asarray(np.log(self.step_s(k) / self.time))

    def memory_errors(self, k: Constants) -> Array:
        def reading(price: Price, rows: Array) -> Column:
            kind = self.memory_kind[rows]
            cached = reserved(price.jobs, price.k, price.footprint, price.allocated)
            return np.where(
                kind == "allocated",
                price.allocated,
                cached + (kind == "device") * runtime_bytes(price.jobs, price.k),
            )

        return np.asarray(np.log(self.priced(k, reading) / self.memory))
