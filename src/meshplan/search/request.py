"""What to search for, and what a search returns. Field names are the JSON keys."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from meshplan.estimator.result import Estimate
from meshplan.formatting import Result, count
from meshplan.search.describe import layout_text
from meshplan.spec.base import Count, Value
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Job, Layout, Stack, Workload
from meshplan.spec.model import Model
from meshplan.spec.recipe import Recipe


class PlanRequest(Value):
    model: Model
    cluster: Cluster
    workload: Workload
    trainers: tuple[str, ...] = ()  # empty: each one that runs this model on this hardware
    layout: Layout = Field(default_factory=Layout)  # the keys that are set are pinned
    stack: Stack = Field(default_factory=Stack)  # likewise
    recipe: Recipe = Field(default_factory=Recipe)  # likewise
    top: Annotated[Count, Field(le=100)] = 5

    def changed(self, part: str, **values: object) -> "PlanRequest":
        return self.model_copy(update={part: getattr(self, part).model_copy(update=values)})


@dataclass(frozen=True)
class Plan(Result):
    job: Job
    estimate: Estimate
    exportable: bool = False  # whether `meshplan export` can write its launch files

    def row(self) -> dict[str, Any]:
        """One flat record, for a data frame."""
        job, estimate = self.job, self.estimate
        return {
            "model": job.model.name,
            "hardware": job.cluster.hardware_name,
            "chips": job.cluster.chips,
            **dict(job.workload),
            "trainer": job.stack.framework,
            **dict(job.layout),
            "tp_overlap": job.stack.tp_overlap,
            **{
                key: getattr(estimate, key)
                for key in ("step_time_s", "tokens_per_s", "mfu", "fits", "bottleneck")
            },
            "allocated_gib": estimate.memory.allocated_gib,
            "reserved_gib": estimate.memory.reserved_gib,
        }

    def __repr__(self) -> str:
        return f"<Plan {self.job.stack.framework} {layout_text(self.job)}: {self.estimate.summary()}>"


@dataclass(frozen=True)
class Alternative(Result):
    """A change to the request that the search may not make by itself, and the best plan with it."""

    change: str
    job: Job
    estimate: Estimate

    def figures(self) -> str:
        memory, speed = self.estimate.memory, count(self.estimate.tokens_per_s)
        host = f" and {memory.host_gib:,.0f} GiB of the host's RAM" if memory.host_gib >= 0.5 else ""
        return f"{speed} tokens/s, in {memory.needed_gib:.1f} of {memory.capacity_gib:.1f} GiB{host}"

    def against(self, plan: Plan) -> str:
        gain = self.estimate.tokens_per_s / plan.estimate.tokens_per_s - 1
        if gain >= 0.005:
            brings = f"be {gain:.0%} faster"
        elif plan.estimate.memory.verdict != "fits":
            brings = "fit safely"
        else:
            brings = f"give {self.figures()}"
        change = self.change[0].lower() + self.change[1:]
        return f"If you accept other numerics, you could {change} That would {brings}."


@dataclass(frozen=True)
class Ranking(Result):
    searched: int  # legal layouts that were priced in full
    search_cpu_s: float
    plans: tuple[Plan, ...]  # best first; empty if nothing fits
    why: str  # why the winner wins, or why there is none
    too_close_to_call: int  # how many of the plans after the first may really be as fast
    nearest_miss: Plan | None  # when nothing fits, the layout that needs least memory
    fixes: tuple[str, ...]  # and what would make one fit
    notes: tuple[str, ...]  # trainers left out, and what a riskier choice would bring
    ruled_out: int = 0  # the other layouts, which a bound or a trainer's rule dropped before pricing
    alternatives: tuple[Alternative, ...] = ()  # the plans behind `fixes`, or changes of numerics that help
    nearby: tuple[Plan, ...] = ()  # over 5% more tokens a second, with another batch or with chips left idle

    def __repr__(self) -> str:
        lines = [f"{place}. {plan!r}" for place, plan in enumerate(self.plans, 1)]
        return "\n".join(
            [f"Ranking of {self.searched:,} layouts", *lines, self.why, *self.fixes, *self.notes]
        )
