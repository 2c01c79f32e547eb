"""The clusters that can really be had, and the best that any of them could do."""

from meshplan.catalog.hardware import chip_of
from meshplan.catalog.tpu_slices import no_such_slice
from meshplan.cost.machine import host_size, peak_of
from meshplan.search.request import PlanRequest
from meshplan.spec.cluster import Cluster

_BEST_MFU = 0.8  # no layout of any chip reaches this


def is_real_size(cluster: Cluster, chips: int) -> bool:
    """Whole nodes or a power of two within one, and on TPUs slices that exist."""
    slices, node, chip = cluster.slices or 1, host_size(cluster), chip_of(cluster)
    if chips % slices:
        return False
    if chip.fabric == "torus":
        too_large = bool(cluster.slices) and chips > slices * chip.scale_up_domain
        return not (too_large or no_such_slice(cluster.model_copy(update={"chips": chips})))
    return chips % node == 0 or (chips < node and chips.bit_count() == 1)


def most_tokens_per_s(request: PlanRequest, chips: int) -> float:
    """A bound that spares the search of clusters that are too small to matter."""
    workload = request.workload
    flops = request.model.flops_per_token(workload.document_len or workload.seq_len)
    needed = flops * (2 / 3 if request.recipe.lora else 1)
    return _BEST_MFU * chips * peak_of(chip_of(request.cluster), workload.precision) / needed
