"""The job's own estimate, and the estimates of small changes to it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_job, estimate_jobs
from meshplan.handoff.launch import Launch
from meshplan.search.request import Plan
from meshplan.spec.change import changed
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.trainers.table import check_priceable

Edit = Mapping[str, Mapping[str, Any]]  # the parts of a job, each with the keys to change


@dataclass(frozen=True)
class Baseline:
    job: Job
    launch: Launch | None = None  # the user's own options, in which to word a fix
    profile: Profile | None = None

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.job, estimate_job(self.job, self.profile))

    @property
    def step_s(self) -> float:
        return self.plan.estimate.step_time_s

    @property
    def chip(self) -> Hardware:
        return chip_of(self.job.cluster)

    @property
    def uses_network(self) -> bool:
        return self.job.cluster.chips > self.chip.scale_up_domain or (self.job.cluster.slices or 1) > 1

    def edited(self, edit: Edit) -> Job | None:
        """None where the edit makes no job that can be priced."""
        try:
            job = changed(self.job, **edit)
            check_priceable(job)
        except InputError:
            return None
        return job

    def with_each(self, edits: Iterable[Edit]) -> list[Plan | None]:
        jobs = [self.edited(edit) for edit in edits]
        estimates = iter(estimate_jobs(list(filter(None, jobs)), self.profile))
        return [Plan(job, next(estimates)) if job else None for job in jobs]
