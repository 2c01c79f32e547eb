"""A number of chips, and how they differ from the catalogue's."""

from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, model_validator

from meshplan.spec.base import Amount, Count, Value, divisors, nearest_options
from meshplan.spec.hardware import Hardware

MAX_CHIPS = 2**20


def _hardware_kind(value: Any) -> str:
    return "<figures>" if isinstance(value, dict | Hardware) else "<name>"


class Cluster(Value):
    hardware: Annotated[
        Annotated[str, Tag("<name>")] | Annotated[Hardware, Tag("<figures>")], Discriminator(_hardware_kind)
    ]
    chips: Annotated[Count, Field(le=MAX_CHIPS)]
    chips_per_node: Annotated[Count, Field(le=MAX_CHIPS)] | None = None
    scale_out_gbit_per_chip: Annotated[Amount, Field(ge=0.001, le=1e6)] | None = None
    slices: Annotated[Count, Field(le=MAX_CHIPS)] | None = None
    hbm_gib: Annotated[Amount, Field(ge=0.001, le=1e6)] | None = None
    overrides: dict[str, float | str] | None = None  # any figure of `Hardware`, by name

    @model_validator(mode="after")
    def _equal_slices(self) -> Self:
        if self.slices and self.chips % self.slices:
            working = nearest_options(divisors(self.chips), self.slices)
            raise ValueError(
                f"slices is {self.slices}, which does not divide {self.chips} chips. Use one of {working}."
            )
        return self

    def __hash__(self) -> int:
        return hash((self.hardware, self.chips, self.scale_out_gbit_per_chip, self.hbm_gib))

    @property
    def hardware_name(self) -> str:
        return self.hardware if isinstance(self.hardware, str) else self.hardware.name
