"""The number formats that matmuls run in."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["bf16", "fp16", "fp8", "fp8-block", "mxfp8", "nvfp4", "fp32"]


@dataclass(frozen=True)
class NumberFormat:
    bits: int
    block: int | None = None  # elements that share a scale; None if a whole tensor or row does
    scale_bytes: int = 0
    needs_fp4_cores: bool = False  # only chips with fp4 tensor cores can apply these scales in hardware

    @property
    def quantised(self) -> bool:
        """Such a format is for the weights' matmuls only. Everything else stays in bf16."""
        return self.bits < 16

    @property
    def bytes(self) -> float:
        """Bytes of one element, including its share of the block's scale."""
        return self.bits / 8 + (self.scale_bytes / self.block if self.block else 0)


NUMBER_FORMATS: dict[str, NumberFormat] = {
    "bf16": NumberFormat(16),
    "fp16": NumberFormat(16),
    "fp8": NumberFormat(8),
    "fp8-block": NumberFormat(8, block=128, scale_bytes=4),
    "mxfp8": NumberFormat(8, block=32, scale_bytes=1, needs_fp4_cores=True),
    "nvfp4": NumberFormat(4, block=16, scale_bytes=1, needs_fp4_cores=True),
    "fp32": NumberFormat(32),
}
