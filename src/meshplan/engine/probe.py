"""Measuring this machine or cluster: matmuls, memory and collectives."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from meshplan.catalog.hardware import hardware_names
from meshplan.engine.launch import Report, World, launch, world_for
from meshplan.engine.machine import chip_figures, chip_name, host_bytes, seconds_of
from meshplan.spec.cluster import Cluster
from meshplan.spec.hardware import Hardware
from meshplan.spec.profile import Collective, Link, Profile

_REPEATS = 9


def probe(ranks: int | None = None) -> Profile | None:
    """Measure on `ranks` ranks: by default every GPU, or two on a CPU. Under torchrun only rank 0 answers."""
    world = world_for(ranks)
    profile = launch(partial(_probe, world), world)
    return profile if world.leads else None


def _probe(world: World, device: torch.device, _: Report) -> Profile:
    figures, links = chip_figures(device, _REPEATS), []
    groups = [(dist.group.WORLD, world.nodes)] if world.ranks > 1 else []
    if 1 < world.nodes < world.ranks:
        groups.append((dist.new_subgroups(world.ranks // world.nodes)[0], 1))
    for group, nodes in groups:
        links += [_link(kind, group, nodes, device, _REPEATS) for kind in _COLLECTIVES]
    return Profile(hardware=chip_name(device), figures=figures, links=tuple(links))


def cluster_here(world: World, device: torch.device) -> Cluster:
    """The ranks as a cluster. A chip that the catalogue lacks is described by a brief probe."""
    name, per_node = chip_name(device), world.ranks // world.nodes
    if name in hardware_names():
        return Cluster(hardware=name, chips=world.ranks, chips_per_node=per_node)
    figures = chip_figures(device, 3)
    link = _link("all_reduce", dist.group.WORLD, world.nodes, device, 3) if world.ranks > 1 else None
    bandwidth = link.bus_bandwidth if link else figures["hbm_bandwidth"]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        size = {"hbm_bytes": gpu.total_memory, "cores": gpu.multi_processor_count}
    else:
        size = {"hbm_bytes": host_bytes() // per_node, "cores": torch.get_num_threads()}
    links = {"scale_up_bandwidth": bandwidth, "scale_out_bandwidth": bandwidth, "scale_up_domain": per_node}
    return Cluster(hardware=Hardware.parse({"name": name, **figures, **size, **links}), chips=world.ranks)


def _ring(whole: Tensor, other: Tensor, group: dist.ProcessGroup) -> None:
    moves = (dist.isend, whole, 1), (dist.irecv, other, -1)
    operations = [
        dist.P2POp(move, tensor, group=group, group_peer=(group.rank() + step) % group.size())
        for move, tensor, step in moves
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()


def _share(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    return whole[: len(whole) // group.size()]


_COLLECTIVES: dict[Collective, Callable[[Tensor, Tensor, dist.ProcessGroup], object]] = {
    "all_reduce": lambda whole, _, group: dist.all_reduce(whole, group=group),
    "all_gather": lambda whole, other, group: dist.all_gather_single(whole, _share(other, group), group),
    "reduce_scatter": lambda whole, other, group: dist.reduce_scatter_single(
        _share(other, group), whole, group=group
    ),
    "all_to_all": lambda whole, other, group: dist.all_to_all_single(other, whole, group=group),
    "send_recv": _ring,
}


def _link(
    kind: Collective, group: dist.ProcessGroup | None, nodes: int, device: torch.device, repeats: int
) -> Link:
    """A tiny message gives the latency, and a large one the bandwidth."""
    assert group is not None
    ranks = group.size()

    def timed(size: int) -> tuple[int, float]:
        whole, other = torch.zeros(2, max(size // 4 // ranks, 1) * ranks, device=device)
        return whole.nbytes, seconds_of(partial(_COLLECTIVES[kind], whole, other, group), device, repeats)

    (_, latency), (size, seconds) = timed(0), timed(2**29 if device.type == "cuda" else 2**23)
    on_bus = size * {"all_reduce": 2 * (ranks - 1) / ranks, "send_recv": 1}.get(kind, (ranks - 1) / ranks)
    latency = min(latency, seconds / 2)  # on a busy machine the tiny message can take as long as the large
    return Link(
        collective=kind,
        chips=ranks,
        nodes=nodes,
        latency_s=latency,
        bus_bandwidth=on_bus / (seconds - latency),
    )
