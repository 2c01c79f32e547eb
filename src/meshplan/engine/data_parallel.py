"""Data parallelism, from plain replicas to fully sharded weights, one layer at a time.

| zero | fp32 weights and Adam's state | compute weights     | gradients                           |
|------|-------------------------------|---------------------|-------------------------------------|
| 0    | whole                         | whole               | all-reduced once a step             |
| 1    | sharded                       | gathered once       | reduce-scattered once a step        |
| 2    | sharded                       | gathered once       | reduce-scattered every microbatch   |
| 3    | sharded                       | gathered every pass | reduce-scattered every microbatch   |

Replicas of a sharded group all-reduce their shards once a step. In a pipeline, torch keeps the gathered
weights and reduces once, so that 2 and 3 behave like 1.
"""

import warnings
from typing import Any, cast

from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info
from torch.distributed.tensor import Shard

from meshplan.engine.meshes import Meshes, local
from meshplan.engine.model import Chunk
from meshplan.spec.job import Job


def share_weights(chunk: Chunk, meshes: Meshes, job: Job, precision: MixedPrecisionPolicy) -> None:
    # With resharding, the V-shaped schedules silently leave the last stage without gradients.
    reshard = job.layout.zero == 3 and job.layout.pp == 1
    units: list[tuple[nn.Module | None, bool]] = [(layer, reshard) for layer in chunk.layers.values()]
    if not chunk.tie():  # a tied weight belongs to the outermost unit, which covers both of its uses
        units += [(chunk.embedding, reshard), (chunk.output, False)]  # the backward pass begins at the head
    for module, frees in [*units, (chunk, False)]:
        if module is not None:
            share_unit(module, meshes, job, precision, reshard=frees)


def share_unit(
    module: nn.Module, meshes: Meshes, job: Job, precision: MixedPrecisionPolicy, *, reshard: bool
) -> None:
    """Make the module one unit of FSDP, whose weights are gathered and reduced together."""
    # Views are a danger only to in-place operations, and the model has none.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    layout = job.layout
    dense = sparse = _replicas_and_shards(meshes.dense, "dp")
    if layout.ep * layout.etp * layout.tp > 1:
        sparse = _replicas_and_shards(meshes.sparse, "expert")
    groups: dict[DeviceMesh, Any] = {mesh: _get_mesh_info(mesh) for mesh in (dense, sparse)}

    def place(weight: nn.Parameter) -> ShardPlacementResult:
        shape, shards = local(weight).shape, sparse.size(-1)
        if len(shape) < 3:
            return ShardPlacementResult(Shard(0), groups[dense])
        # Where the shards do not divide the experts, FSDP would pad them, so each expert is split instead.
        inside = shape[0] % shards and not shape[1] % shards
        return ShardPlacementResult(Shard(1 if inside else 0), groups[sparse])

    if layout.zero == 0 and not job.model.moe:  # experts need a group of their own, which only FSDP allows
        replicate(module, mesh=meshes.dense["dp_replicate"], mp_policy=precision)
    else:
        fully_shard(
            module, mesh=dense, mp_policy=precision, reshard_after_forward=reshard, shard_placement_fn=place
        )
    # The loss is already divided by the tokens of the whole step, so gradients are summed. A divisor of 1
    # is also the only one that is safe here: on a mesh of one rank, torch applies it twice.
    shared = cast(FSDPModule, module)
    shared.set_gradient_divide_factor(1)
    shared.set_force_sum_reduction_for_comms(True)


def _replicas_and_shards(mesh: DeviceMesh, prefix: str) -> DeviceMesh:
    replicas, shards = f"{prefix}_replicate", f"{prefix}_shard"
    return mesh[replicas, shards] if mesh[replicas].size() > 1 else mesh[shards]


def before_microbatch(chunk: Chunk, zero: int, *, last: bool) -> None:
    """Leave resharding and gradient reduction to the last microbatch, as far as the ZeRO stage allows."""
    shared = cast(FSDPModule, chunk)
    shared.set_reshard_after_backward(last or zero == 3)
    shared.set_requires_gradient_sync(last or zero >= 2)
    shared.set_requires_all_reduce(last)
