"""Which cluster sizes can be rented, and an upper bound on the speed of each."""

from collections.abc import Sequence

from meshplan.catalog.hardware import chip_of, host_size
from meshplan.catalog.tpu_slices import no_such_slice
from meshplan.cost.machine import least_step_seconds
from meshplan.errors import InputError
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


def most_tokens_per_s(request: PlanRequest) -> float:
    """An upper bound on speed, so that clusters that are too small need no search."""
    work = request.model, request.cluster, request.workload
    return _BEST_MFU * request.workload.tokens / least_step_seconds(*work, is_lora=bool(request.recipe.lora))


def spare_chips(requests: Sequence[PlanRequest], nodes: int) -> int:
    """The chips in so many nodes, which must be the same for all the requests."""
    sizes = {nodes * host_size(request.cluster) for request in requests}
    if len(sizes) > 1:
        raise InputError(
            "spare_nodes needs nodes of one size. Plan for each kind of chip alone.", field="spare_nodes"
        )
    return sizes.pop()


def without_spares(request: PlanRequest, nodes: int) -> PlanRequest:
    chips = request.cluster.chips - spare_chips([request], nodes)
    if chips < 1:
        raise InputError(
            f"spare_nodes {nodes} leaves none of the {request.cluster.chips:,} chips to train on. Lower it.",
            field="spare_nodes",
        )
    cluster = (
        Cluster.parse(dict(request.cluster) | {"chips": chips}, at="cluster") if nodes else request.cluster
    )
    return request.model_copy(update={"cluster": cluster})
