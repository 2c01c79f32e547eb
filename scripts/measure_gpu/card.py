"""The card that the jobs run on, as a cluster of one chip."""

from dataclasses import dataclass
from functools import partial

import torch

from meshplan.catalog.hardware import hardware_named
from meshplan.engine.launch import Report, World, launch
from meshplan.engine.probe import cluster_here
from meshplan.errors import InputError
from meshplan.formatting import GIB
from meshplan.spec.cluster import Cluster

_IDLE_BYTES = 2 * GIB  # our own CUDA context, and a desktop's
_SAME_MEMORY = 0.05  # CUDA reports a little less than the catalogue's figure, which is nvidia-smi's


@dataclass(frozen=True)
class Card:
    product: str  # as the driver calls it
    free_bytes: int
    total_bytes: int


def cluster_on(world: World, hardware: str | None) -> Cluster:
    """Another process looks, so that this one holds no memory on the card."""
    if world.device_type == "cpu":
        if hardware:
            raise InputError("--hardware names a GPU, but these rows would be a CPU's. Leave it out.")
        return launch(partial(_probed, world), world)
    if not torch.cuda.device_count():
        raise InputError(
            f"PyTorch {torch.__version__} sees no GPU. Check nvidia-smi and that this is a CUDA build, "
            "or pass --device cpu to try tiny models."
        )
    return cluster_of(launch(_card, world), hardware)


def cluster_of(card: Card, hardware: str | None) -> Cluster:
    try:
        chip = hardware_named(hardware or card.product)
    except InputError:
        if hardware:
            raise
        raise InputError(
            f"The catalogue has no GPU called {card.product!r}. If it is one that `meshplan hardware` lists "
            "under another name, pass --hardware NAME."
        ) from None
    if not chip.bf16_flops:
        raise InputError(f"The jobs train in bf16, which {chip.name} lacks. Use a newer GPU.")
    if (used := card.total_bytes - card.free_bytes) > _IDLE_BYTES:
        raise InputError(
            f"{used / GIB:.1f} GiB of the GPU's memory is in use, which would spoil the measurements. "
            "Wait until it is idle, or choose another with CUDA_VISIBLE_DEVICES."
        )
    differs = abs(card.total_bytes / chip.hbm_bytes - 1) > _SAME_MEMORY
    return Cluster(hardware=chip.name, chips=1, hbm_gib=card.total_bytes / GIB if differs else None)


def _card(device: torch.device, _: Report) -> Card:
    return Card(torch.cuda.get_device_name(device), *torch.cuda.mem_get_info(device))


def _probed(world: World, device: torch.device, _: Report) -> Cluster:
    return cluster_here(world, device)
