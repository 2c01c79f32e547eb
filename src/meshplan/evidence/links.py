"""Measured collectives, against a chip's specification and against what the model would have assumed."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil
from statistics import geometric_mean

from meshplan.catalog.hardware import LARGEST_HOST
from meshplan.cost.collectives import (
    Span,
    all_gather_route,
    all_to_all_route,
    scale_out_rate,
    scale_up_rate,
)
from meshplan.cost.machine import machine_of
from meshplan.cost.table import Constants
from meshplan.errors import InputError
from meshplan.spec.cluster import Cluster
from meshplan.spec.hardware import Hardware
from meshplan.spec.profile import Link

_FAR_BELOW = 0.5  # of the specification
# The most of the fast links' specified speed that an all-gather reaches. Only an all-reduce gets more, where
# the switches do the summing.
_RING_CEILING = 0.85
_LATENCY_RANGE = (0.5, 4.0)  # limits on the factor, as a test without small messages only extrapolates


def _span(link: Link, chip: Hardware) -> Span:
    racked = chip.scale_up_domain > LARGEST_HOST
    domains = ceil(link.chips / chip.scale_up_domain) if racked else link.nodes
    return Span(float(link.chips), link.chips / domains, float(domains))


def specified_bandwidth(link: Link, chip: Hardware) -> float:
    """The bus bandwidth that nccl-tests would report if the links ran at their specified speed."""
    span = _span(link, chip)
    fast = chip.scale_up_bandwidth * (2 * (chip.torus_axes or 1) if chip.fabric == "torus" else 1)
    if span.domains == 1:
        return fast
    if link.collective == "send_recv":
        return chip.scale_out_bandwidth
    if link.collective == "all_to_all":
        return float(min(fast, chip.scale_out_bandwidth * (span.size - 1) / (span.size - span.inside)))
    return (
        float(min(fast, chip.scale_out_bandwidth * span.inside))
        if span.inside > 1
        else chip.scale_out_bandwidth
    )


def is_far_below(link: Link, chip: Hardware) -> bool:
    return link.bus_bandwidth < _FAR_BELOW * specified_bandwidth(link, chip)


def may_overstate(link: Link) -> bool:
    """Between two nodes a tree sends each byte once, and the bus bandwidth counts it almost twice."""
    return link.collective == "all_reduce" and link.nodes == 2 and link.chips > 2


def describe(link: Link) -> str:
    nodes = f"{link.nodes} nodes" if link.nodes > 1 else "one node"
    return f"{link.collective} over {link.chips} chips in {nodes} reached {link.bus_bandwidth / 1e9:.3g} GB/s"


def check_links(links: Sequence[Link], chip: Hardware) -> list[str]:
    """Refuse what the chip cannot do, and warn of what it should do much better."""
    warnings = []
    for link in links:
        specified = specified_bandwidth(link, chip)
        # Summing in the switches, or NCCL's tree over two nodes, can report up to twice the links' speed.
        lifted = link.collective == "all_reduce" or link.nodes == 2
        if link.bus_bandwidth > specified * (2.0 if lifted else 1.25):
            raise InputError(
                f"{describe(link)}, more than the links of {chip.name} can carry ({specified / 1e9:.3g} "
                "GB/s). "
                "Check --hardware, or give the network's speed with --scale-out-gbit."
            )
        if is_far_below(link, chip):
            warnings.append(
                f"{describe(link)}, far below the {specified / 1e9:.3g} GB/s that the links of "
                f"{chip.name} are specified for. Check the fabric before you book on it."
            )
        elif may_overstate(link) and all(may_overstate(each) or each.nodes == 1 for each in links):
            warnings.append(
                f"{describe(link)}, but over two nodes NCCL's tree reports up to twice the network's speed. "
                "It is taken only as an upper limit. Run all_gather_perf too, or use four nodes."
            )
    return warnings


def link_factors(links: Sequence[Link], chip: Hardware, k: Constants) -> dict[str, float]:
    """The `measured_` constants that make the model reproduce the links."""
    precision = next(each for each in ("bf16", "fp16", "fp32") if chip.peak_flops(each))
    found: dict[str, list[float]] = defaultdict(list)
    for link in links:
        machine = machine_of(Cluster(hardware=chip, chips=link.chips), chip, precision)
        span = _span(link, chip)
        where = "inside" if span.domains == 1 else "outside"
        route = (all_to_all_route if link.collective == "all_to_all" else all_gather_route)(machine, k, span)
        if link.collective == "all_to_all":
            found[f"{where}_exchange"].append(
                link.bus_bandwidth * route.per_byte * span.size / (span.size - 1)
            )
            continue
        if where == "inside":
            assumed = scale_up_rate(machine, k, span)
            ceiling = _RING_CEILING * specified_bandwidth(link, chip)
        else:
            lanes = 1 if link.collective == "send_recv" else span.inside
            assumed = lanes * scale_out_rate(machine, k, span)
            ceiling = lanes * chip.scale_out_bandwidth
            ceiling = min(ceiling, assumed) if may_overstate(link) else ceiling
        gathers = link.collective in ("all_gather", "reduce_scatter")
        found[f"{where}_{'gather' if gathers else 'other'}"].append(
            min(link.bus_bandwidth, ceiling) / assumed
        )
        if link.collective != "send_recv":
            ratio = link.latency_s / (route.latency * (1 if gathers else 2))
            found[f"{where}_latency"].append(min(max(ratio, _LATENCY_RANGE[0]), _LATENCY_RANGE[1]))
    means = {name: geometric_mean(map(float, values)) for name, values in found.items()}
    factors = {}
    for where in ("inside", "outside"):
        # A slow fabric is slow for every collective, but a quick all-reduce promises nothing of the others.
        gather = means.get(f"{where}_gather", means.get(f"{where}_other", 1.0))
        factors[f"measured_{where}_gather"] = gather
        factors[f"measured_{where}_exchange"] = means.get(f"{where}_exchange", min(gather, 1.0))
        factors[f"measured_{where}_latency"] = means.get(f"{where}_latency", 1.0)
    return factors
