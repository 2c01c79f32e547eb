"""The whole model: a table of jobs to their seconds and bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from meshplan.cost.footprint import Footprint, footprint
from meshplan.cost.layer import Work, head_work, layer_work
from meshplan.cost.memory import capacity_of, needed, peak_of, storage_of
from meshplan.cost.sharding import Group, groups_of
from meshplan.cost.stages import Stage, extreme_stages
from meshplan.cost.step import Pace, Step, layer_time, stage_time, step_time
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tree import Column


@dataclass(frozen=True)
class Microbatch:
    """The half of the price that depends on neither dp, pp, sharding nor schedule.

    A search works it out once and uses it for every layout that shares it.
    """

    pace: Pace
    held: Footprint


@dataclass(frozen=True)
class Price:
    """Memory is half of the work, so it waits until it is asked for."""

    step: Step
    _memory: Callable[[], tuple[Column, Column]]

    @property
    def allocated(self) -> Column:
        """On the fullest chip."""
        return self._memory()[0]

    @property
    def fullness(self) -> Column:
        """What the allocator needs over what it can have. A job fits up to 1."""
        return self._memory()[1]


def _pace(layer: Work, head: Work) -> Pace:
    return Pace(layer.passes, head.passes, layer.ep)


def microbatch_of(jobs: Jobs, k: Constants) -> Microbatch:
    return Microbatch(_pace(layer_work(jobs, k), head_work(jobs, k)), footprint(jobs, k))


def fullest(
    jobs: Jobs,
    k: Constants,
    held: Footprint,
    groups: tuple[Group, Group] | None = None,
    stages: list[Stage] | None = None,
) -> tuple[Column, Column]:
    """Allocated bytes and fullness of the fullest chip."""
    storage = storage_of(jobs, k, held, groups or groups_of(jobs))
    peaks = (peak_of(jobs, held, storage, stage).allocated for stage in stages or extreme_stages(jobs))
    allocated = reduce(np.maximum, peaks)
    return allocated, allocated * (needed(jobs, k, 1.0) / capacity_of(jobs, k))


def price(jobs: Jobs, k: Constants, microbatch: Microbatch | None = None) -> Price:
    microbatch = microbatch or microbatch_of(jobs, k)
    groups, stages, held = groups_of(jobs), extreme_stages(jobs), microbatch.held
    step = step_time(jobs, k, microbatch.pace, held, groups, stages)
    return Price(step, cache(lambda: fullest(jobs, k, held, groups, stages)))


def breakdown(jobs: Jobs, k: Constants, step: Step) -> dict[str, Column]:
    """The step by cause, on its slowest stage."""
    layer, head = layer_work(jobs, k), head_work(jobs, k)
    pace, stages = _pace(layer, head), extreme_stages(jobs)[:3]
    each = layer_time(jobs, k, pace)
    slowest = np.argmax(np.broadcast_arrays(*(stage_time(each, pace, stage) for stage in stages)), axis=0)
    layers = np.choose(slowest, [stage.layers for stage in stages]) * jobs.microbatches
    heads = np.choose(slowest, [stage.predicts for stage in stages]) * jobs.microbatches
    causes = ("matmul", "attention", "memory_bound", "recompute", "launch", "tp", "cp", "ep")
    seconds = {cause: layers * getattr(layer, cause) + heads * getattr(head, cause) for cause in causes}
    seconds["ep"] = seconds["ep"] - layers * (layer.passes.total - each)
    seconds |= {cause: getattr(step, cause) for cause in ("pp", "bubble", "dp", "optimizer", "stragglers")}
    return {cause: value * k["measured_time"] for cause, value in seconds.items()}
