"""Which kernels a chip has. Megatron and Transformer Engine ask CUDA for its compute capability."""

from meshplan.spec.hardware import Hardware

VOLTA, AMPERE, ADA, HOPPER, BLACKWELL, BLACKWELL_RTX = 70, 80, 89, 90, 100, 120
_HBM_BANDWIDTH = 1.5e12  # Hopper's cards have more, and Ada's less
_MI250_DIE_BYTES = 64 * 2**30
_SHARED_BY_DIES = (
    *("bf16_flops", "cores", "hbm_bytes", "hbm_bandwidth"),
    *("scale_up_bandwidth", "scale_out_bandwidth", "host_bytes"),
)


def capability(chip: Hardware) -> int:
    """The compute capability of an NVIDIA chip with these figures."""
    if not chip.bf16_flops:
        return VOLTA
    if not chip.fp8_flops:
        return AMPERE
    if chip.fp4_flops:
        return BLACKWELL_RTX if chip.fabric == "pcie" else BLACKWELL
    return ADA if chip.hbm_bandwidth < _HBM_BANDWIDTH else HOPPER


def has_nvlink(chip: Hardware) -> bool:
    return chip.vendor == "nvidia" and chip.fabric == "switch"


def has_multicast(chip: Hardware) -> bool:
    """It takes an NVSwitch of the third generation, which boards of four GPUs do without."""
    return has_nvlink(chip) and capability(chip) >= HOPPER and chip.scale_up_domain >= 8


def mi250_die_figures(chip: Hardware) -> dict[str, float]:
    """An MI250X is two dies, and software sees each as a GPU of its own. Empty for any other chip."""
    if not chip.name.startswith("mi250") or chip.hbm_bytes <= _MI250_DIE_BYTES:
        return {}
    halves = {name: figure / 2 for name in _SHARED_BY_DIES if (figure := getattr(chip, name))}
    return halves | {"scale_up_domain": 2 * chip.scale_up_domain}
