"""Data parallelism: who shares state with whom, and what that costs in bytes held and seconds waited."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.collectives import Span, gather_route, span_of
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tree import Column

GATHERED_CHUNKS = 3  # that torch's pipeline schedules keep at once


@dataclass(frozen=True)
class Group:
    """The ranks that hold the same weights: `shards` split one copy, and `replicas` are whole copies."""

    shards: Span
    replicas: Span


def groups_of(jobs: Jobs) -> tuple[Group, Group]:
    """For ordinary weights, which context-parallel ranks share too, and for routed experts."""
    layout = jobs.layout
    stage = 1.0 * layout.dp * layout.cp * layout.tp
    one_copy = np.where(layout.zero > 0, 1.0 * layout.shard * layout.cp * layout.tp, stage)

    def group(stride: Column) -> Group:
        shards = np.maximum(one_copy / stride, 1.0)
        return Group(
            span_of(jobs.machine, shards, stride),
            span_of(jobs.machine, stage / (stride * shards), stride * shards),
        )

    ordinary = group(layout.tp)
    return ordinary, group(layout.ep * layout.etp) if np.any(jobs.model.top_k) else ordinary


def regathers(jobs: Jobs) -> Column:
    """Whether weights are gathered for every pass. A pipeline keeps them gathered for the whole step."""
    return (jobs.layout.zero == 3) & (jobs.layout.pp == 1)


def reduces_every_microbatch(jobs: Jobs) -> Column:
    return (jobs.layout.zero >= 2) & (jobs.layout.pp == 1)


@dataclass(frozen=True)
class State:
    """Bytes held for each parameter."""

    weights: Column
    gradients: Column
    optimizer: Column
    copies: Column  # gathered or cast weights that stay for the whole step

    @property
    def total(self) -> Column:
        return self.weights + self.gradients + self.optimizer + self.copies


def stored_bytes(states: tuple[State, State], kind: str, params: Column, expert_params: Column) -> Column:
    """One kind of state, such as "gradients", over ordinary parameters and routed experts'."""
    ordinary, experts = states
    return params * getattr(ordinary, kind) + expert_params * getattr(experts, kind)


def state_of(jobs: Jobs, group: Group) -> State:
    trainer, zero, size = jobs.trainer, jobs.layout.zero, jobs.machine.element_bytes
    share = 1 / group.shards.size
    # Where the weights are the optimizer's master copy, they are sharded whenever gradients are.
    sharded = (zero == 3) | ((zero == 2) & trainer.frees_gradients) | ((zero == 1) & trainer.dtensor)
    copied = np.logical_not(regathers(jobs)) & ((sharded & (share < 1)) | (trainer.weight_bytes > size))
    accumulates = (zero >= 2) & (jobs.layout.pp > 1) & (share < 1)
    gradients = np.where(zero >= 2, share, 1.0) + accumulates
    # In torch's pipelines a chunk's shard is only made from its whole gradient, and few chunks stay gathered.
    piped = trainer.dtensor & (jobs.layout.pp > 1)
    copied = copied * np.where(piped, np.minimum(GATHERED_CHUNKS / jobs.layout.vpp, 1), 1)
    quantised = jobs.machine.fp8 & np.logical_not(trainer.frees_gradients | sharded) & (trainer.year < 2025)
    return State(
        weights=trainer.weight_bytes * np.where(sharded, share, 1.0),
        gradients=trainer.gradient_bytes * np.where(piped, 1.0, gradients),
        optimizer=trainer.optimizer_bytes * np.where(zero >= 1, share, 1.0),
        copies=size * copied + quantised + trainer.flat_buffer_bytes * ((zero > 0) & (share < 1)),
    )


@dataclass(frozen=True)
class Transfer:
    """Seconds to move some parameters' weights or gradients once."""

    forward: Column  # gathering weights
    backward: Column  # reducing gradients, and gathering weights again
    across: Column  # reducing over replicas, once a step
    sharded_params: Column  # those that have to be gathered at all
    updated_params: Column  # by this chip's optimizer


def transfer_of(jobs: Jobs, k: Constants, group: Group, params: Column, calls: Column) -> Transfer:
    machine, zero = jobs.machine, jobs.layout.zero
    route = gather_route(machine, k, group.shards)
    gather = route.time(params * np.where(machine.fp8, k["fp8_gather_bytes"], machine.element_bytes), calls)
    gradient = (
        params
        * jobs.trainer.reduce_bytes
        * np.where(jobs.trainer.fuses_accumulation & (jobs.trainer.reduce_bytes > 2), k["wire_share"], 1.0)
    )
    reduce = route.time(gradient, calls)
    across = 2 * gather_route(machine, k, group.replicas).time(gradient / group.shards.size, calls)
    return Transfer(
        gather * (zero > 0),
        reduce * np.where(zero > jobs.trainer.all_reduces_up_to, 1, 2) + gather * regathers(jobs),
        across,
        params * (group.shards.size > 1),
        params / np.where(zero > 0, group.shards.size, 1.0),
    )
