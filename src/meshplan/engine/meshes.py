"""The ranks of a job, arranged along its axes of parallelism, and a rank's share of a tensor."""

from dataclasses import dataclass
from math import gcd
from typing import Any

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the "fake" backend)
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from meshplan.spec.job import Layout


def local(tensor: Tensor) -> Tensor:
    """This rank's share."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class Meshes:
    """Three views of the same ranks. The last axis of each joins neighbours."""

    dense: DeviceMesh  # pp, dp_replicate, dp_shard, tp; context-parallel ranks share weights as dp ranks do
    tokens: DeviceMesh  # pp and dp, cp, tp
    sparse: DeviceMesh  # pp, expert_replicate, expert_shard, ep, etp

    def group_axes(self) -> dict[str, str]:
        """The axis that each process group serves, by the group's name."""
        return {
            mesh.get_group(axis).group_name: axis
            for mesh in (self.tokens, self.sparse, self.dense)
            for axis in mesh.mesh_dim_names or ()
            if not axis.startswith("_")
        }


def build_meshes(layout: Layout, device_type: str) -> Meshes:
    copies = layout.dp * layout.cp
    shard = layout.shard * layout.cp if layout.zero else 1
    spread = layout.ep * layout.etp
    expert_copies = copies * layout.tp // spread
    expert_shard = gcd(expert_copies, max(shard * layout.tp // spread, 1)) if layout.zero else 1
    world = init_device_mesh(device_type, (layout.pp * copies * layout.tp,), mesh_dim_names=("world",))

    def view(**sizes: int) -> DeviceMesh:
        # Axes that carry nothing get no communicator: each costs threads on a CPU and memory on a GPU.
        idle = [axis for axis, size in sizes.items() if size == 1 or axis.startswith("_")]
        backends: dict[str, Any] = dict.fromkeys(sizes, dist.get_backend()) | dict.fromkeys(idle, "fake")
        return world._unflatten(0, tuple(sizes.values()), tuple(sizes), backends)

    return Meshes(
        dense=view(pp=layout.pp, dp_replicate=copies // shard, dp_shard=shard, tp=layout.tp),
        tokens=view(_outer=layout.pp * layout.dp, cp=layout.cp, _inner=layout.tp),
        sparse=view(
            _stages=layout.pp,
            expert_replicate=expert_copies // expert_shard,
            expert_shard=expert_shard,
            ep=layout.ep,
            etp=layout.etp,
        ),
    )
