"""The cost model's entry point: from a table of jobs to their seconds and bytes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshplan.cost.arrays import Column, any_job, maximum
from meshplan.cost.footprint import Footprint, footprint_of
from meshplan.cost.layer import embedding_operations, part_operations
from meshplan.cost.loss import head_operations
from meshplan.cost.memory import capacity_of, host_bytes, needed, peak_bytes
from meshplan.cost.offload import activation_transfers
from meshplan.cost.rank import Rank
from meshplan.cost.sharding import State, state_of
from meshplan.cost.stages import fullest_candidates, slowest_candidates
from meshplan.cost.step import MicrobatchTimes, StateTimes, Step, state_times, step_time
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.timing import Work, work_of


@dataclass(frozen=True)
class Price:
    """Each figure is worked out when it is first asked for."""

    jobs: Jobs
    k: Constants

    @cached_property
    def footprint(self) -> Footprint:
        return footprint_of(self.jobs, self.k)

    @cached_property
    def state(self) -> State:
        return state_of(self.jobs)

    @cached_property
    def work(self) -> tuple[Work, Work, Work]:
        """Seconds of one microbatch in the average layer, the head and the embedding."""
        jobs, k = self.jobs, self.k
        parts = zip(jobs.model.parts, part_operations(jobs, k), strict=True)
        layer = [(part.per_layer, operation) for part, operations in parts for operation in operations]
        if any_job(jobs.recipe.has("offload", "activations")):
            layer += [(1.0, operation) for operation in activation_transfers(self.footprint.offloaded_bytes)]
        microbatch_overhead = np.where(jobs.runtime.whole_graph, 0.0, k["microbatch_time"])
        head = work_of(
            jobs, k, ((1.0, operation) for operation in head_operations(jobs, k)), microbatch_overhead
        )
        return (
            work_of(jobs, k, layer),
            head,
            work_of(jobs, k, ((1.0, each) for each in embedding_operations(jobs, k))),
        )

    @cached_property
    def times(self) -> MicrobatchTimes:
        return MicrobatchTimes(*(work.passes for work in self.work))

    @cached_property
    def state_times(self) -> StateTimes:
        return state_times(self.jobs, self.k, self.footprint, self.state)

    @cached_property
    def step(self) -> Step:
        return step_time(self.jobs, self.k, self.times, self.state_times)

    @cached_property
    def ranks(self) -> list[Rank]:
        return [
            Rank(self.jobs, self.k, self.footprint, self.state, stage)
            for stage in fullest_candidates(self.jobs)
        ]

    @cached_property
    def allocated(self) -> Column:
        """Peak bytes of live tensors, on the fullest chip."""
        return maximum(*map(peak_bytes, self.ranks))

    @property
    def fullness(self) -> Column:
        """The memory that a job needs, divided by the chip's capacity. Above 1 it runs out."""
        return self.fullness_at(self.allocated)

    def fullness_at(self, allocated: Column) -> Column:
        return needed(self.jobs, self.k, allocated) / capacity_of(self.jobs, self.k)

    @property
    def host_bytes(self) -> Column:
        """The most that one chip offloads."""
        return maximum(*map(host_bytes, self.ranks))

    def knowing(self, **figures: object) -> "Price":
        """Preset some cached properties, to reuse figures that were computed for a larger table."""
        self.__dict__.update(figures)
        return self

    def breakdown(self) -> dict[str, Column]:
        """The step by cause, on its slowest stage."""
        step, stages = self.step, slowest_candidates(self.jobs)
        totals = np.broadcast_arrays(*map(self.times.on, stages))
        slowest = np.argmax(totals, axis=0)
        seconds = {
            cause: getattr(step, cause)
            for cause in ("pp", "bubble", "dp", "offload", "optimizer", "stragglers")
        }
        for work, name in zip(self.work, ("layers", "has_head", "has_embedding"), strict=True):
            count = (
                np.choose(slowest, [getattr(stage, name) for stage in stages]) * step.work / maximum(*totals)
            )
            for cause, each in work.by_cause().items():
                seconds[cause] = seconds.get(cause, 0.0) + count * each
        return {cause: value * self.k["measured_time"] for cause, value in seconds.items()}
