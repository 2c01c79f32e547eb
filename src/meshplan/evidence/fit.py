"""Fit the constants to runs, and again without each project."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from meshplan.catalog.constants import constants, fitted_values
from meshplan.evidence.observed import Observed, is_doubtful, project_of, source_of
from meshplan.evidence.solver import Problem, solve
from meshplan.spec.job import Job

# Standard deviations of log(measurement): of a run within its source, and of a source's offset.
TIME_NOISE, MOE_TIME_NOISE, MEMORY_NOISE = 0.04, 0.1, 0.04
SOURCE_NOISE, MOE_SOURCE_NOISE = 0.06, 0.06
PROJECT_NOISE = 0.02  # of a project's offset, which all its sources share
_INDEPENDENT_RUNS = 3  # a source's runs err alike, so together they count as at most this many


def _problem(observed: Observed, kind: str, without: Collection[str]) -> Problem:
    # A source's dense and MoE runs go through different code, so each kind has an offset of its own.
    _, first, groups, sizes = np.unique(
        np.char.add(observed.sources, observed.moe.astype(str)),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    timed = kind == "time"
    return Problem(
        errors=observed.time_errors if timed else observed.memory_errors,
        free={name: each for name, each in constants().items() if each.fitted_to == kind and each.spread},
        sources=groups,
        weights=np.minimum(_INDEPENDENT_RUNS / sizes[groups], 1) * ~np.isin(observed.sources, list(without)),
        noise=np.where(observed.moe & timed, MOE_TIME_NOISE, TIME_NOISE if timed else MEMORY_NOISE),
        source_noise=np.where(observed.moe[first] & timed, MOE_SOURCE_NOISE, SOURCE_NOISE),
        projects=np.unique(observed.projects, return_inverse=True)[1],
        project_noise=PROJECT_NOISE,
    )


@dataclass(frozen=True)
class Fitter:
    """The runs that measured a step time (`timed`), and those that measured memory (`sized`)."""

    timed: Observed
    sized: Observed

    @classmethod
    def of(cls, runs: Sequence[Job]) -> Self:
        runs = [run for run in runs if not is_doubtful(run)]
        everything = Observed.of(runs)
        return cls(
            *(
                Observed.of([run for run, value in zip(runs, values, strict=True) if np.isfinite(value)])
                for values in (everything.time, everything.memory)
            )
        )

    def fit(
        self, without: Collection[str] = (), kinds: Collection[str] = ("memory", "time")
    ) -> dict[str, float]:
        """Fit `without` some sources. It starts from the priors, as the shipped values have seen them all."""
        values = fitted_values() | {name: each.prior for name, each in constants().items()}
        for kind in kinds:
            observed = self.timed if kind == "time" else self.sized
            values = solve(_problem(observed, kind, without), values)[0]
        return values


def left_out_constants(
    runs: Sequence[Job], progress: Callable[[int, int], None] | None = None
) -> dict[str, dict[str, float]]:
    """For each project, the constants that the other projects give."""
    fitter, found, sources = Fitter.of(runs), {}, defaultdict(set)
    for run in runs:
        sources[project_of(run)].add(source_of(run))
    for done, project in enumerate(sorted(sources), 1):
        found[project] = fitter.fit(sources[project])
        if progress:
            progress(done, len(sources))
    return found


def lone_constants(runs: Sequence[Job], least: float = 0.01) -> dict[str, str]:
    """The fitted constants that affect the runs of only one project, each with that project.

    A constant affects a run if changing it by its prior's spread changes the run's log error by over `least`.
    """
    fitter, values, found = Fitter.of(runs), fitted_values(), {}
    for name, each in constants().items():
        observed = fitter.timed if each.fitted_to == "time" else fitter.sized
        errors = observed.time_errors if each.fitted_to == "time" else observed.memory_errors
        if each.spread:
            moved = (
                np.abs(errors(values | {name: values[name] * np.exp(-each.spread)}) - errors(values)) > least
            )
            if len(projects := set(observed.projects[moved].tolist())) == 1:
                found[name] = projects.pop()
    return found
