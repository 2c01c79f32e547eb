"""Seconds of a whole step: layers into stages, stages into a pipeline, then data parallelism."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.arrays import Column, any_job, maximum
from meshplan.cost.bubble import idle_time
from meshplan.cost.collectives import exposed, send_route
from meshplan.cost.data_parallel import StateOperations, ends_refetch_count, refetch_count, state_operations
from meshplan.cost.footprint import Footprint
from meshplan.cost.offload import host_update_seconds
from meshplan.cost.operations import Collective, Operation, Passes
from meshplan.cost.sharding import State
from meshplan.cost.stages import Stage, slowest_candidates, typical_stage
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.timing import raw_seconds


@dataclass(frozen=True)
class MicrobatchTimes:
    layer: Passes  # the average one
    head: Passes
    embedding: Passes

    def on(self, stage: Stage) -> Column:
        return (
            stage.layers * self.layer.total
            + stage.has_head * self.head.total
            + stage.has_embedding * self.embedding.total
        )


@dataclass(frozen=True)
class Step:
    work: Column  # of the slowest stage, over all microbatches
    pp: Column
    bubble: Column
    dp: Column
    offload: Column
    optimizer: Column
    stragglers: Column
    total: Column


@dataclass(frozen=True)
class StateTimes:
    """Seconds of the operations on weights and gradients, before any overlap. No schedule changes them.

    `each_` figures are paid for every microbatch, and `once_` figures once a step.
    """

    each_dp: Passes
    once_dp: Passes
    each_offload: Passes
    once_offload: Passes
    refetch_dp: Column
    refetch_ends_dp: Column
    exposed_dp: Column  # nothing can overlap these
    exposed_pp: Column
    exposed_offload: Column
    optimizer: Column


def _seconds(jobs: Jobs, k: Constants, operations: list[Operation]) -> dict[str, Passes]:
    return raw_seconds(jobs, k, ((1.0, operation) for operation in operations))


def state_times(jobs: Jobs, k: Constants, footprint: Footprint, state: State) -> StateTimes:
    stage = typical_stage(jobs)
    operations: StateOperations = state_operations(jobs, k, footprint, state, stage)
    each, once, update, refetch, ends = (_seconds(jobs, k, listed) for listed in vars(operations).values())
    on_host = host_update_seconds(jobs, k, state.total("updated", footprint.params_of(jobs, stage)))
    overhead = np.where(jobs.runtime.whole_graph, 0.0, k["step_overhead"])
    return StateTimes(
        each["dp"],
        once["dp"],
        each["offload"],
        once["offload"],
        refetch_dp=refetch["dp"].total,
        refetch_ends_dp=ends["dp"].total,
        exposed_dp=update["dp"].total + each["memory_bound"].total * jobs.microbatches,
        exposed_pp=update["pp"].total,
        exposed_offload=update["offload"].total,
        optimizer=update["memory_bound"].total + update["matmul"].total + on_host + overhead,
    )


def pipeline_send(jobs: Jobs, k: Constants) -> Collective:
    """A chunk's output going to the next stage, and its gradient coming back."""
    layout = jobs.layout
    route = send_route(jobs.machine, k, layout.dp * layout.cp * layout.tp, layout.pp)
    # Each tp rank sends a part. But torch sends what a rank holds, which without sp is all of it.
    size = jobs.residual_bytes / np.where(jobs.runtime.fsdp2 & ~layout.sp, 1, layout.tp)
    return Collective(Passes(1.0, 1.0) * (layout.pp > 1), "pp", "send_recv", size, route)


def hop_time(jobs: Jobs, k: Constants) -> Column:
    send = pipeline_send(jobs, k)
    return send.runs.forward * send.route.time(send.bytes)


def _whole_model(jobs: Jobs, times: MicrobatchTimes) -> Column:
    return (
        (jobs.model.layers + jobs.model.mtp_layers) * times.layer.total
        + times.head.total
        + times.embedding.total
    )


def least_stage_time(jobs: Jobs, times: MicrobatchTimes) -> Column:
    """The slowest stage's time, under the best of all ways to deal whole layers to the stages."""
    layers = jobs.model.layers + jobs.model.mtp_layers
    pp = jobs.layout.pp
    layer = times.layer.total
    head = times.head.total / layer
    without_head = np.ceil((layers + np.ceil(head)) / pp)
    with_head = np.maximum(np.ceil((layers - (pp - 1) * np.floor(head)) / pp), 0) + head
    return np.maximum(np.minimum(without_head, with_head) * layer, _whole_model(jobs, times) / pp)


def _pipeline(jobs: Jobs, k: Constants, times: MicrobatchTimes, slowest: Column) -> tuple[Column, Column]:
    """Seconds spent sending, and seconds spent idle."""
    layout, layer = jobs.layout, times.layer
    if not any_job(layout.pp > 1):
        return 0.0, 0.0
    # The slowest stage never waits after its first microbatch, so the other stages set the fill and drain
    # time.
    others = np.maximum(_whole_model(jobs, times) - slowest, 0) / np.maximum(layout.pp - 1, 1)
    forward = others * (layer.forward / layer.total)
    weight = others * (layer.weight / layer.total)
    microbatches, hop = jobs.microbatches, hop_time(jobs, k)
    idle = idle_time(
        layout.schedule, layout.pp, layout.vpp, microbatches, forward, others - forward - weight, weight, hop
    )
    blocking = np.where(jobs.runtime.overlaps_p2p & (layout.vpp > 1), k["p2p_overlapped"], k["p2p_blocking"])
    return (layout.vpp * blocking) * (2 * microbatches * hop), idle


def _dp_overlap(jobs: Jobs, k: Constants) -> Column:
    """The share of dp traffic that can be hidden. The first and last transfers have nothing to overlap."""
    runtime = jobs.runtime
    layers = np.ceil(jobs.model.layers / jobs.layout.pp)
    overlaps = runtime.overlaps_dp & (runtime.overlaps_sharded_dp | (jobs.layout.zero == 0))
    share = np.where(runtime.whole_graph, k["whole_graph_dp_overlap"], k["dp_overlap"])
    return share * overlaps * layers / (layers + 0.5)


def _exposed_over_step(
    jobs: Jobs,
    k: Constants,
    each: Passes,
    once: Passes,
    share: Column,
    times: MicrobatchTimes,
    slowest: Column,
) -> Column:
    """Seconds of traffic in a step that computation does not hide.

    `each` runs for every microbatch and `once` runs once. A microbatch's forward and backward passes are two
    windows of computation, and each transfer that hides in one leaves less of it for the next.
    """
    layout, microbatches = jobs.layout, jobs.microbatches
    share_forward = times.layer.forward / times.layer.total
    total = 0.0
    windows = {"forward": 0.0, "backward": 0.0}
    # Traffic that runs once has a longer window: an interleaved rank is done with its later chunks a whole
    # round before the step ends.
    head_start = slowest * (layout.pp - 1) * (1 - 1 / layout.vpp)
    for traffic, repeats, extra_window in ((each, microbatches, slowest), (once, 1.0, head_start)):
        windows["forward"] = windows["forward"] + extra_window * share_forward
        windows["backward"] = windows["backward"] + extra_window * (1 - share_forward)
        for seconds, window, hidden_share in (
            (traffic.forward, "forward", share),
            (traffic.backward, "backward", share),
            (traffic.weight, "backward", share * k["replica_overlap"]),
        ):
            if any_job(seconds):
                unhidden = exposed(seconds, windows[window], hidden_share)
                windows[window], total = windows[window] - (seconds - unhidden), total + unhidden * repeats
    return total


def _jitter(jobs: Jobs, k: Constants) -> Column:
    """The share that stragglers add: collectives wait for the slowest rank, and more ranks make it slower."""
    return np.where(jobs.machine.torus, k["tpu_jitter"], k["gpu_jitter"]) * np.log2(jobs.machine.chips)


def step_time(jobs: Jobs, k: Constants, times: MicrobatchTimes, state: StateTimes) -> Step:
    slowest = maximum(least_stage_time(jobs, times), *map(times.on, slowest_candidates(jobs)))
    work = slowest * jobs.microbatches
    sending, bubble = _pipeline(jobs, k, times, slowest)
    dp = _exposed_over_step(jobs, k, state.each_dp, state.once_dp, _dp_overlap(jobs, k), times, slowest)
    if any_job(state.refetch_dp):
        again = state.refetch_dp * refetch_count(jobs) + state.refetch_ends_dp * ends_refetch_count(jobs)
        dp = dp + exposed(again, work, _dp_overlap(jobs, k))
    # Copies to the host also run while the chip waits for the network.
    waiting = slowest + dp / jobs.microbatches
    offload = _exposed_over_step(
        jobs, k, state.each_offload, state.once_offload, k["offload_overlap"], times, waiting
    )
    parts = (
        work,
        sending + state.exposed_pp,
        bubble,
        dp + state.exposed_dp,
        offload + state.exposed_offload,
        state.optimizer,
    )
    stragglers = work * _jitter(jobs, k)
    return Step(*parts, stragglers, (sum(parts) + stragglers) * k["measured_time"])


def least_step_time(
    jobs: Jobs,
    k: Constants,
    times: MicrobatchTimes,
    state: StateTimes | None = None,
    bubble_share: Column = 0.0,
) -> Column:
    """A lower bound on the step time under any schedule and, without `state`, under any sharding.

    `bubble_share` is the smallest bubble of any schedule, as a share of 1F1B's.
    """
    slowest, count = least_stage_time(jobs, times), jobs.microbatches
    stage = slowest * (1 + _jitter(jobs, k))
    # A slower stage would shorten the bubble, but by less than it adds to each microbatch.
    least = stage * count + bubble_share * (_whole_model(jobs, times) - slowest)
    if state is not None:
        each, once = state.each_dp.total * count, state.once_dp.total
        copied = state.each_offload.total * count + state.once_offload.total
        unhidden = (each + once) * (1 - _dp_overlap(jobs, k)) + copied * (1 - k["offload_overlap"])
        least = np.maximum(least + unhidden, (each + once) * (jobs.layout.pp == 1))
        least = least + state.exposed_dp + state.exposed_offload + state.optimizer
    return least * k["measured_time"]
