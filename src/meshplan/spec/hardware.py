"""One accelerator and the links that it has."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from meshplan.spec.base import Amount, Count, Value
from meshplan.spec.precision import NUMBER_FORMATS

Rate = Annotated[Amount, Field(ge=1e3, le=1e21)]


class Provenance(Value):
    """Where one figure comes from."""

    basis: Literal["spec", "measured", "estimated"]
    url: str | None = None
    note: str | None = None


class Hardware(Value):
    """Figures are per chip, in dense FLOP/s, bytes and one-way bytes/s."""

    name: str
    vendor: Literal["nvidia", "amd", "google", "other"] = "other"
    year: Annotated[Count, Field(ge=2000, le=2100)] = 2024
    bf16_flops: Rate | None = None
    fp16_flops: Rate | None = None
    fp8_flops: Rate | None = None
    fp4_flops: Rate | None = None
    fp32_flops: Rate | None = None
    # The best that a large matmul has been seen to sustain, as a share of the peak.
    matmul_efficiency: Annotated[Amount, Field(ge=0.01, le=1)] = 0.75
    matmul_fp8_efficiency: Annotated[Amount, Field(ge=0.01, le=1)] | None = None
    cores: Annotated[Count, Field(le=100_000)] = 132  # units that each work on one matmul tile at a time
    hbm_bytes: Rate
    hbm_bandwidth: Rate
    # switch: NVLink. mesh: a direct link to each peer. pcie: a shared host bus. torus: TPU ICI.
    fabric: Literal["switch", "mesh", "pcie", "torus"] = "switch"
    scale_up_bandwidth: Rate  # over all of a chip's fast links together; on a torus, over one link
    scale_up_domain: Annotated[Count, Field(le=2**20)] = 8  # chips in a node, NVLink domain or pod
    scale_out_bandwidth: Rate
    host_link_bandwidth: Rate | None = None  # to the host's memory, for offloading; None is PCIe 4 x16
    host_bytes: Rate | None = None  # the host's memory, divided by its chips
    torus_axes: Annotated[Count, Field(le=3)] | None = None
    torus_wraps_at: Count | None = None  # an axis closes into a ring at multiples of this length
    tdp_w: Amount | None = None
    sources: dict[str, Provenance] = Field(default_factory=dict, repr=False)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not (self.bf16_flops or self.fp16_flops or self.fp32_flops):
            raise ValueError("no peak speed is given. Add bf16_flops, in dense FLOP/s.")
        if self.fabric == "torus" and not self.torus_axes:
            raise ValueError("a torus needs torus_axes. Add 2 or 3.")
        return self

    def __hash__(self) -> int:
        return hash((self.name, self.hbm_bytes, self.scale_out_bandwidth, self.scale_up_domain))

    def peak_flops(self, precision: str) -> float | None:
        """The dense peak at a precision, or None where the chip lacks it."""
        number_format, half = NUMBER_FORMATS[precision], self.bf16_flops or self.fp16_flops
        if number_format.needs_fp4_cores and not self.fp4_flops:
            return None
        if number_format.quantised:
            return self.fp8_flops if number_format.bits == 8 else self.fp4_flops
        return {
            "bf16": self.bf16_flops,
            "fp16": None if self.fabric == "torus" else self.fp16_flops or self.bf16_flops,
            "fp32": self.fp32_flops or (half and half / 2),  # TF32 runs at half the 16-bit rate
        }[precision]
