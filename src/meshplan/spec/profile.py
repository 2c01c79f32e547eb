"""What has been measured on a user's own cluster."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from meshplan.errors import shown
from meshplan.spec.base import Amount, Count, Value
from meshplan.spec.cluster import MAX_CHIPS
from meshplan.spec.hardware import Rate
from meshplan.spec.job import Job

MAX_RUNS = MAX_LINKS = 2000

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]


class Link(Value):
    """One collective, timed as latency + bytes on the bus / bus bandwidth, in nccl-tests' terms."""

    collective: Collective
    chips: Annotated[Count, Field(ge=2, le=MAX_CHIPS)]
    nodes: Count
    latency_s: Annotated[float, Field(ge=0, le=10)]
    bus_bandwidth: Rate

    @model_validator(mode="after")
    def _no_empty_node(self) -> Self:
        if self.nodes > self.chips:
            raise ValueError(f"nodes is {shown(self.nodes)}, more than the {self.chips} chips. Lower it.")
        return self


class Profile(Value):
    """Holds measurements, not fitted constants, so that it stays true when the model improves."""

    version: Literal[1] = 1
    hardware: str  # the chip of the figures and the links; each run names its own
    figures: dict[str, Amount] = Field(default_factory=dict)  # measured figures of `Hardware`, by name
    links: Annotated[tuple[Link, ...], Field(max_length=MAX_LINKS)] = ()
    runs: Annotated[tuple[Job, ...], Field(max_length=MAX_RUNS)] = ()
    spread: bool | None = None  # whether runs far from their estimate also move unlike jobs

    def covers(self, hardware: str) -> bool:
        return hardware == self.hardware or any(run.cluster.hardware_name == hardware for run in self.runs)

    def __hash__(self) -> int:
        return hash((self.hardware, self.links, len(self.runs)))
