"""ZeRO and FSDP: which ranks share a copy of the state, and the bytes that each then holds per parameter."""

from dataclasses import dataclass

import numpy as np

from meshplan.cost.arrays import Column, any_job, plus, times
from meshplan.cost.collectives import Span, span_of
from meshplan.cost.footprint import Params
from meshplan.cost.lora import frozen_bytes
from meshplan.cost.offload import offloads
from meshplan.cost.optimizers import has_master, master_bytes, moment_bytes, update_workspace_bytes
from meshplan.cost.precision import cached_weight_bytes, working_weight_bytes
from meshplan.cost.table import Jobs

GATHERED_CHUNKS = 3  # that torch's pipeline schedules keep at once
_GRADIENT_BYTES = {"fp32": 4.0, "bf16": 2.0}


@dataclass(frozen=True)
class Group:
    """The ranks that hold the same weights: `shards` split one copy, and `replicas` are whole copies."""

    shards: Span
    replicas: Span


def _group(jobs: Jobs, stride: Column) -> Group:
    """`stride` is the number of neighbouring ranks that split a weight: tp, or for experts ep × etp."""
    layout = jobs.layout
    stage = 1.0 * layout.dp * layout.cp * layout.tp
    one_copy = np.where(layout.zero > 0, 1.0 * layout.shard * layout.cp * layout.tp, stage)
    shards = np.maximum(one_copy / stride, 1.0)
    replicas = stage / (stride * shards)
    return Group(span_of(jobs.machine, shards, stride), span_of(jobs.machine, replicas, stride * shards))


def regathers(jobs: Jobs) -> Column:
    """Whether weights are fetched for every pass. A pipeline keeps them gathered for the whole step."""
    zero = jobs.layout.zero
    keeps_gathered = jobs.runtime.fsdp2 & (
        zero == 2
    )  # reshard_after_forward is off, even if shards are offloaded
    return ((zero == 3) | (offloads(jobs, "weights") & ~keeps_gathered)) & (jobs.layout.pp == 1)


def reduces_by_layer(jobs: Jobs) -> Column:
    """Whether each layer's gradient is sharded as soon as it is whole."""
    return (jobs.layout.zero >= 2) & (jobs.layout.pp == 1)


def reduces_every_microbatch(jobs: Jobs) -> Column:
    return reduces_by_layer(jobs) & (jobs.recipe.reduce_each_microbatch | (jobs.microbatches == 1))


@dataclass(frozen=True)
class Storage:
    """Bytes for each parameter of one kind."""

    # On the chip, all through the step.
    weights: Column = 0.0
    gradients: Column = 0.0
    optimizer: Column = 0.0
    copies: Column = 0.0  # gathered or cast weights
    fixed_copies: Column = 0.0  # quantised weights, and flat buffers
    # On the host.
    host_weights: Column = 0.0
    host_gradients: Column = 0.0
    host_optimizer: Column = 0.0
    # Only while its layer is running.
    gathered: Column = 0.0  # an all-gathered weight; 0 if it is never gathered
    fresh: Column = 0.0  # a gradient as autograd makes it
    wire: Column = 0.0  # a gradient as it is sent
    reducing: Column = 0.0  # a reduction's buffer, plus the larger of its input and its output
    # From its layer's backward pass to the end of the whole backward pass.
    all_reduced: Column = 0.0  # the buffer of an all-reduce across replicas
    # In the optimizer step.
    updated: Column = 0.0  # the share of the parameter that this chip updates
    update_workspace: Column = 0.0


@dataclass(frozen=True)
class State:
    """A `Storage` for each field of `Params`, and the groups that shard the parameters."""

    kinds: tuple[Storage, Storage, Storage, Storage]
    ordinary: Group  # for all but the routed experts; it includes the cp ranks
    experts: Group

    def total(self, what: str, params: Params) -> Column:
        """Bytes of one field of `Storage`, such as "gradients", over some parameters."""
        total: Column = 0.0
        for count, kind in zip(params.counts, self.kinds, strict=True):
            total = plus(total, times(count, getattr(kind, what)))
        return total


def _all_reduce_bytes(jobs: Jobs, group: Group, wire: Column, is_copied: Column) -> Column:
    """FSDP2 keeps each unit's all-reduce buffer until the backward pass ends (`AllReduceState` in torch).

    Usually the buffer becomes the gradient, and so costs nothing. It is extra memory if its content
    `is_copied` to another type or to the host, or is added to the gradient of an earlier microbatch.
    """
    runtime, layout = jobs.runtime, jobs.layout
    under_fsdp2 = runtime.fsdp2 & (layout.pp == 1) & ((layout.zero >= 2) | runtime.syncs_each_microbatch)
    shards = np.where(layout.zero > 0, group.shards.size, 1.0)
    if not any_job(replicated := under_fsdp2 & (group.replicas.size * group.shards.size > shards)):
        return 0.0
    is_added = runtime.syncs_each_microbatch & (jobs.microbatches > 1)
    return (replicated & (is_copied | is_added)) * wire / shards


def _storage(jobs: Jobs, group: Group, trained: Column, frozen: Column, *, in_layers: bool) -> Storage:
    """For one kind of parameter. `frozen` is the bytes of one weight, for jobs that do not train it."""
    layout, runtime, size = jobs.layout, jobs.runtime, jobs.machine.element_bytes
    zero, share, piped = layout.zero, 1 / group.shards.size, layout.pp > 1
    working = working_weight_bytes(jobs) if in_layers else size
    stored = np.where(runtime.weights_are_master & has_master(jobs), 4.0, working)
    stored = np.where(trained, stored, np.where(working < size, np.minimum(frozen, working), frozen))
    working = np.minimum(working, stored)
    # Where the stored weights are those that the optimizer updates, they are sharded whenever its state is.
    sharded = (zero == 3) | ((zero == 2) & runtime.weights_are_master) | ((zero == 1) & runtime.fsdp2)
    stays_whole = np.logical_not(regathers(jobs)) & (
        (sharded & (share < 1)) | (stored > size) | offloads(jobs, "weights")
    )
    torch_pipeline = runtime.fsdp2 & piped  # it keeps only a few chunks gathered
    copies = working * stays_whole * np.where(torch_pipeline, np.minimum(GATHERED_CHUNKS / layout.vpp, 1), 1)
    gradient_bytes, wire = (
        np.maximum(jobs.recipe.pick(key, _GRADIENT_BYTES), size) for key in ("gradients", "gradient_traffic")
    )
    gradient_bytes = np.where(torch_pipeline & (share < 1), np.maximum(gradient_bytes, wire), gradient_bytes)
    # Gradients that are not reduced after each microbatch accumulate unsharded. Torch's pipelines, and FSDP
    # under Hugging Face's Trainer, allocate the shard only when they reduce.
    accumulates_whole = (zero >= 2) & (share < 1) & np.logical_not(reduces_every_microbatch(jobs))
    shard = (
        np.where(torch_pipeline, 1.0, np.where(zero >= 2, share, 1.0))
        * (gradient_bytes + runtime.spare_gradient_bytes)
        * trained
    )
    whole = (accumulates_whole & np.logical_not(torch_pipeline) & trained) * np.where(
        piped, gradient_bytes, wire
    )
    weights = stored * np.where(sharded, share, 1.0)
    updated = np.where(zero >= 1, share, 1.0) * trained
    optimizer = (moment_bytes(jobs, in_layers=in_layers) + master_bytes(jobs)) * updated
    offloads_weights, offloads_optimizer = offloads(jobs, "weights"), offloads(jobs, "optimizer")
    offloads_gradients = (
        np.logical_not(runtime.whole_graph) & offloads_optimizer & (offloads_weights | (zero >= 2))
    )
    cached = cached_weight_bytes(jobs) * np.logical_not(regathers(jobs)) if in_layers else 0.0
    result = share + (share == 1)  # with one rank, averaging makes another whole copy
    # In torch's pipelines the whole gradients stay on the chip, and only their reduced shards are offloaded.
    shard_is_absent = (offloads_gradients & np.logical_not(torch_pipeline)) | (
        accumulates_whole & runtime.eager_modules & runtime.fsdp2
    )
    offloaded_shard = shard * np.where(torch_pipeline, share, 1.0) if any_job(offloads_optimizer) else 0.0
    return Storage(
        weights=weights * ~offloads_weights,
        gradients=shard * ~shard_is_absent + whole,
        optimizer=optimizer * ~offloads_optimizer,
        copies=copies,
        fixed_copies=cached + runtime.flat_buffer_bytes * ((zero > 0) & (share < 1) & trained),
        host_weights=times(weights, offloads_weights),
        host_gradients=times(offloaded_shard, offloads_gradients),
        host_optimizer=times(optimizer, offloads_optimizer),
        gathered=working * (sharded | offloads_weights | trained),
        fresh=size * trained,
        wire=wire * trained,
        reducing=(wire + np.maximum(size, wire * result)) * trained,
        all_reduced=_all_reduce_bytes(jobs, group, wire, (gradient_bytes != wire) | offloads_gradients)
        * trained,
        updated=updated,
        update_workspace=update_workspace_bytes(jobs) * updated * ~offloads_optimizer,
    )


def state_of(jobs: Jobs) -> State:
    layout, trained, has_experts = jobs.layout, jobs.trains_weights, any_job(jobs.model.top_k)
    ordinary, (frozen_layer, frozen_end) = _group(jobs, layout.tp), frozen_bytes(jobs)
    experts = _group(jobs, layout.ep * layout.etp) if has_experts else ordinary
    kinds = (
        _storage(jobs, ordinary, trained, frozen_layer, in_layers=True),
        _storage(jobs, experts, trained, frozen_layer, in_layers=True) if has_experts else Storage(),
        _storage(jobs, ordinary, trained, frozen_end, in_layers=False),
        _storage(jobs, ordinary, np.True_, 0.0, in_layers=False)
        if any_job(jobs.recipe.lora_rank)
        else Storage(),
    )
    return State(kinds, ordinary, experts)
