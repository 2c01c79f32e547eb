"""What to search for, and what a search returns. Field names are the JSON keys."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from meshplan.estimator.result import Estimate
from meshplan.spec.base import Count, Value
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Job, Layout, Stack, Workload
from meshplan.spec.model import Model


class PlanRequest(Value):
    model: Model
    cluster: Cluster
    workload: Workload
    trainers: tuple[str, ...] = ()  # empty: each one that runs this model on this hardware
    layout: Layout = Field(default_factory=Layout)  # the keys that are set are pinned
    stack: Stack = Field(default_factory=Stack)  # likewise
    top: Annotated[Count, Field(le=100)] = 5


@dataclass(frozen=True)
class Plan:
    job: Job
    estimate: Estimate


@dataclass(frozen=True)
class Ranking:
    searched: int  # distinct legal layouts
    search_cpu_s: float
    plans: tuple[Plan, ...]  # best first; empty if nothing fits
    why: str  # why the winner wins, or why there is none
    too_close_to_call: int  # how many of the plans after the first may really be as fast
    nearest_miss: Plan | None  # when nothing fits, the layout that needs least memory
    fixes: tuple[str, ...]  # and what would make one fit
    notes: tuple[str, ...]  # trainers left out, and why
