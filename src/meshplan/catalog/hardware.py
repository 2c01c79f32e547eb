"""The accelerators that meshplan knows."""

from functools import cache, lru_cache
from typing import Any

from meshplan.catalog.chip_names import chip_called, chip_hint
from meshplan.catalog.shipped import shipped
from meshplan.errors import InputError, shown
from meshplan.formatting import GIB
from meshplan.spec.cluster import Cluster
from meshplan.spec.hardware import Hardware
from meshplan.spec.quantity import parse_quantity

LARGEST_HOST = 16  # larger domains are racks or pods, which a scheduler fills with whole groups
RACK_HOST = 4  # chips on a host of a rack-scale NVLink domain or a TPU pod
# By the last word of a figure's name: its unit, the least that any machine has, and an example.
_UNITS = {
    "flops": ("FLOP/s", 1e7, "989T for 989 TFLOP/s"),
    "bandwidth": ("bytes/s", 1e5, "450G for 450 GB/s"),
    "bytes": ("bytes", 1e6, "80Gi for 80 GiB"),
}
_GIVEN = {"basis": "estimated", "note": "given by the user"}


def hardware_names() -> list[str]:
    return list(shipped("hardware.json")["chips"])


@cache
def hardware_named(name: str) -> Hardware:
    chips, key = shipped("hardware.json")["chips"], name.strip().lower()
    if key not in chips:
        key = chip_called(name, {each: figures["hbm_bytes"] for each, figures in chips.items()}) or ""
    if not key:
        hint = chip_hint(name, list(chips))
        raise InputError(f"Unknown hardware {shown(name)}. {hint}", field="cluster.hardware")
    return Hardware.parse({"name": key, **chips[key]})


def check_units(figures: dict[str, Any], at: str, base: Hardware | None = None) -> None:
    """Refuse a figure that was plainly given in TFLOP/s, GB/s or GiB, without its suffix."""
    for key, value in figures.items():
        kind = str(key).rpartition("_")[2]
        if kind not in _UNITS or key not in Hardware.model_fields:
            continue
        unit, least, example = _UNITS[kind]
        if base and not key.startswith("scale_"):  # links do come a thousand times slower
            least = max(least, (getattr(base, key) or 0) / 500)
        try:
            too_small = 0 < parse_quantity(value) < least
        except InputError:
            continue  # the spec says what is wrong with it
        if too_small:
            field = f"{at}.{key}".lstrip(".")
            fix = f"Give it its suffix, as in {example}."
            raise InputError(f"{field} is {shown(value)}, far too little for {unit}. {fix}", field=field)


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
    check_units(cluster.overrides or {}, "cluster.overrides", chip)
    return with_figures(chip, figures | (cluster.overrides or {}))


def host_size(cluster: Cluster) -> int:
    """Chips that one host has room for."""
    domain = chip_of(cluster).scale_up_domain
    return cluster.chips_per_node or (domain if domain <= LARGEST_HOST else RACK_HOST)


def usual_flops(chip: Hardware) -> float:
    """The peak that a chip is quoted at: in 16 bits, where it has them."""
    return chip.bf16_flops or chip.fp16_flops or chip.fp32_flops or 0


def rated_power_w(chip: Hardware) -> float:
    """The power at which the catalogue's speeds hold. A chip of the user's own is at its rating."""
    rated: float = shipped("hardware.json")["chips"].get(chip.name, {}).get("tdp_w") or chip.tdp_w or 1.0
    return rated
