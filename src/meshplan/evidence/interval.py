"""The 80% interval of a step time, from the errors on projects that the fit had not seen."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from meshplan.catalog.constants import constants_file
from meshplan.evidence.likeness import likeness, traits_of
from meshplan.evidence.observed import project_of
from meshplan.spec.columns import Array
from meshplan.spec.job import Job

COVERAGE = 0.8
# Shares of the error's variance: common to all jobs on a cluster, and shared only by similar jobs.
_COMMON, _LOCAL = 0.3, 0.62
_SCARCITY = 0.5  # how much wider the interval is where no project at all covers the hardware, or the trainer


@dataclass(frozen=True)
class Evidence:
    """How many projects cover each chip and each trainer."""

    hardware: dict[str, int]
    trainers: dict[str, int]

    @classmethod
    def of(cls, runs: Sequence[Job]) -> Self:
        keyed = [(project_of(run), run) for run in runs]
        hardware = Counter(name for _, name in {(key, run.cluster.hardware_name) for key, run in keyed})
        trainers = Counter(name for _, name in {(key, run.stack.framework) for key, run in keyed})
        return cls(dict(sorted(hardware.items())), dict(sorted(trainers.items())))

    def widening(self, job: Job) -> float:
        # "other" is a different trainer each time, so no project covers it.
        trainer = 0 if job.stack.framework == "other" else self.trainers.get(job.stack.framework, 0)
        hardware = self.hardware.get(job.cluster.hardware_name, 0)
        return 1 + _SCARCITY * (1 / (1 + hardware) + 1 / (1 + trainer))


def kinds_of(job: Job) -> tuple[str, ...]:
    """The kinds of run whose errors bear on this job. Its interval is the widest of theirs.

    Fine-tuning is a kind of its own, as it is often bound by the host, and hosts differ.
    """
    if job.recipe.lora or job.stack.framework == "transformers":
        return ("finetuning", "moe") if job.model.moe else ("finetuning",)
    return ("moe",) if job.model.moe else ("dense",)


def width_of(job: Job, widths: Mapping[str, float]) -> float:
    return max(widths[kind] for kind in kinds_of(job))


@cache
def shipped_evidence() -> Evidence:
    return Evidence(**constants_file()["evidence"])


def _narrowing(jobs: Sequence[Job], runs: Sequence[Job]) -> Array:
    """The factor by which the user's runs shrink each job's interval, as in a Gaussian process."""

    def covariance(these: Sequence[Job]) -> Array:
        return _COMMON + _LOCAL * likeness(
            [traits_of(job) for job in these], [traits_of(run) for run in runs]
        )

    across = covariance(jobs)
    explained = np.linalg.solve(covariance(runs) + (1 - _COMMON - _LOCAL) * np.eye(len(runs)), across.T)
    return np.asarray(np.sqrt(1 - (across * explained.T).sum(axis=1)))


def half_widths(jobs: Sequence[Job], runs: Sequence[Job] = ()) -> Array:
    """Half of each 80% interval, in the logarithm of time. `runs` are the user's own, on the same chip."""
    widths, evidence = constants_file()["interval"], shipped_evidence()
    plain = np.array([width_of(job, widths) * evidence.widening(job) for job in jobs])
    return plain * _narrowing(jobs, runs) if runs else plain
