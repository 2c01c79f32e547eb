"""The accelerators that meshplan knows."""

from functools import cache, lru_cache
from typing import Any

from meshplan.catalog.shipped import shipped
from meshplan.errors import InputError, shown, suggestion
from meshplan.formatting import GIB
from meshplan.spec.cluster import Cluster
from meshplan.spec.hardware import Hardware

LARGEST_HOST = 16  # larger domains are racks or pods, which a scheduler fills with whole groups
_GIVEN = {"basis": "estimated", "note": "given by the user"}


def hardware_names() -> list[str]:
    return list(shipped("hardware.json")["chips"])


@cache
def hardware_named(name: str) -> Hardware:
    chips, key = shipped("hardware.json")["chips"], name.strip().lower()
    if key not in chips:
        raise InputError(f"Unknown hardware {shown(name)}. {suggestion(name, chips)}")
    return Hardware.parse({"name": key, **chips[key]})


def with_figures(hardware: Hardware, figures: dict[str, Any], *, at: str = "cluster.overrides") -> Hardware:
    """A copy of a chip with some figures replaced."""
    if not figures:
        return hardware
    sources = dict(hardware.sources) | dict.fromkeys(figures, _GIVEN)
    return Hardware.parse(dict(hardware) | {"sources": sources} | figures, at=at)


def variant_of(cluster: Cluster) -> dict[str, Any] | None:
    """The known variant that the memory size identifies, with its `note` and `figures`."""
    for variant in shipped("hardware.json")["variants"]:
        if (variant["of"], variant["hbm_gib"]) == (cluster.hardware, cluster.hbm_gib):
            return dict(variant)
    return None


@lru_cache(maxsize=1024)
def chip_of(cluster: Cluster) -> Hardware:
    """The cluster's chip, with all that the cluster says of it applied."""
    chip = hardware_named(cluster.hardware) if isinstance(cluster.hardware, str) else cluster.hardware
    variant = variant_of(cluster)
    figures: dict[str, Any] = dict(variant["figures"]) if variant else {}
    if cluster.hbm_gib:
        figures["hbm_bytes"] = cluster.hbm_gib * GIB
    if cluster.scale_out_gbit_per_chip:
        figures["scale_out_bandwidth"] = cluster.scale_out_gbit_per_chip * 1e9 / 8
    # Hosts of a rack-scale domain or a pod are joined by the fast fabric, so their size sets no boundary.
    if cluster.chips_per_node and chip.scale_up_domain <= LARGEST_HOST:
        figures["scale_up_domain"] = cluster.chips_per_node
    return with_figures(chip, figures | (cluster.overrides or {}))


def usual_flops(chip: Hardware) -> float:
    """The peak that a chip is quoted at: in 16 bits, where it has them."""
    return chip.bf16_flops or chip.fp16_flops or chip.fp32_flops or 0


def rated_power_w(chip: Hardware) -> float:
    """The power at which the catalogue's speeds hold. A chip of the user's own is at its rating."""
    rated: float = shipped("hardware.json")["chips"].get(chip.name, {}).get("tdp_w") or chip.tdp_w or 1.0
    return rated
