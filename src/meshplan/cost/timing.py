"""From a microbatch's operations to its seconds."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from meshplan.cost.arrays import Column
from meshplan.cost.attention import attention_seconds
from meshplan.cost.context_parallel import exposed_cp
from meshplan.cost.experts import exposed_ep
from meshplan.cost.kernels import GemmTimer, memory_rate
from meshplan.cost.launches import launch_seconds
from meshplan.cost.offload import exposed_offload, host_rate
from meshplan.cost.operations import (
    Attention,
    Collective,
    Gemm,
    HostTransfer,
    Launches,
    MemoryPass,
    Operation,
    Passes,
)
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tensor_parallel import exposed_tp

Counted = Iterable[tuple[Column, Operation]]  # operations, each with how many there are of it
_ARITHMETIC = ("matmul", "attention", "memory_bound")


def raw_seconds(jobs: Jobs, k: Constants, operations: Counted) -> dict[str, Passes]:
    """Seconds by cause, before any overlap. Launches are left to `work_of`."""
    seconds: dict[str, Passes] = defaultdict(Passes)
    timer = None
    for count, operation in operations:
        match operation:
            case Gemm(runs):
                timer = timer or GemmTimer(jobs, k)
                seconds["matmul"] += runs * count * timer.seconds(operation)
            case Attention():
                seconds["attention"] += attention_seconds(jobs, k, operation) * count
            case MemoryPass(runs, size):
                seconds["memory_bound"] += runs * (size * (count / memory_rate(jobs, k)))
            case Collective(runs, axis, kind, size, route, calls):
                phases = 2 if kind == "all_reduce" else 1  # a reduce-scatter, and then an all-gather
                seconds[axis] += runs * (count * phases) * route.time(size, calls)
            case HostTransfer(runs, size):
                seconds["offload"] += runs * (size * (count / host_rate(jobs, k)))
    return seconds


@dataclass(frozen=True)
class Work:
    """Seconds of one microbatch in some part of the model. Traffic counts only where it is exposed."""

    causes: dict[str, Passes]
    passes: Passes  # their sum

    def by_cause(self) -> dict[str, Column]:
        """Total seconds by cause, with recomputation taken out of the others as a cause of its own."""
        recomputed = {cause: self.causes[cause].recomputed for cause in _ARITHMETIC}
        totals = {cause: each.total - recomputed.get(cause, 0.0) for cause, each in self.causes.items()}
        return totals | {"recompute": sum(recomputed.values())}


def work_of(jobs: Jobs, k: Constants, operations: Counted, fixed_s: Column = 0.0) -> Work:
    """Seconds of some operations after overlap. `fixed_s` is host time that is never hidden."""
    operations = list(operations)
    seconds = raw_seconds(jobs, k, operations)
    arithmetic = seconds["matmul"] + seconds["attention"] + seconds["memory_bound"]
    if "tp" in seconds:
        seconds["tp"] = exposed_tp(jobs, k, seconds["tp"], seconds["matmul"])
    if "cp" in seconds:
        seconds["cp"] = exposed_cp(jobs, k, seconds["cp"], seconds["attention"])
    # Expert and offload traffic can overlap all the time counted so far, including exposed traffic.
    busy = arithmetic + seconds.get("tp", Passes()) + seconds.get("cp", Passes())
    if "ep" in seconds:
        seconds["ep"] = exposed_ep(jobs, k, seconds["ep"], busy.total)
        busy += seconds["ep"]
    if "offload" in seconds:
        seconds["offload"] = exposed_offload(k, seconds["offload"], busy)
        busy += seconds["offload"]
    seconds["launch"] = Passes(fixed_s, fixed_s) * 0.5
    if launches := [(count, each) for count, each in operations if isinstance(each, Launches)]:
        seconds["launch"] += launch_seconds(jobs, k, launches, busy)
    return Work(dict(seconds), busy + seconds["launch"])
