"""The shares of a chip's paper speeds that long runs sustain."""

from meshplan.spec.hardware import Hardware, Provenance

SOURCE = "https://github.com/ezyang/interactive-parallelize-transformer/tree/f089c16"
FACTORS = ("flops_factor", "link_factor", "network_factor")

_SHARES = {
    "tpu-v5p": (0.72, 0.95, 0.90),
    "tpu-v5e": (0.67, 0.95, 0.90),
    "h100": (0.73, 0.82, 0.85),
    "h800": (0.73, 0.80, 0.85),
    "b200": (0.69, 0.82, 0.85),
    "gb200": (0.70, 0.82, 0.85),
    "gb300": (0.70, 0.82, 0.85),
}
_MEASURED = {
    "flops_factor": ("h100", "b200"),
    "link_factor": ("h100", "h800"),
    "network_factor": tuple(_SHARES),
}
_RELATIVES = {"h200": "h100", "b300": "b200", "tpu-v4": "tpu-v5p", "tpu-v6e": "tpu-v5e", "tpu-v7": "tpu-v5p"}


def sustained_factors(hardware: Hardware) -> dict[str, float]:
    """An unlisted chip has its best matmul rate, and the usual shares for its kind of fabric."""
    _, *links = _SHARES["tpu-v5p" if hardware.fabric == "torus" else "h100"]
    shares = _SHARES.get(_RELATIVES.get(hardware.name, hardware.name), (hardware.matmul_efficiency, *links))
    return dict(zip(FACTORS, shares, strict=True))


def factor_source(hardware: Hardware, factor: str) -> Provenance:
    name = hardware.name
    if name in _SHARES:
        from_mfu = factor == "flops_factor" and hardware.fabric == "torus"
        note = "from end-to-end MFU, so it holds some communication" if from_mfu else None
        return Provenance(
            basis="measured" if name in _MEASURED[factor] else "estimated", url=SOURCE, note=note
        )
    if name in _RELATIVES:
        return Provenance(basis="estimated", note=f"as {_RELATIVES[name]}")
    own = "the best rate of a large matmul" if factor == "flops_factor" else "usual for this kind of fabric"
    return Provenance(basis="estimated", note=own)
