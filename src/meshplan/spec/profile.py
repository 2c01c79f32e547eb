"""What has been measured on a user's own cluster."""

from typing import Annotated, Literal

from pydantic import Field

from meshplan.spec.base import Amount, Count, Value
from meshplan.spec.job import Job

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]


class Link(Value):
    """One collective, timed as latency + bytes on the bus / bus bandwidth, in nccl-tests' terms."""

    collective: Collective
    chips: Annotated[Count, Field(ge=2)]
    nodes: Count
    latency_s: Annotated[float, Field(ge=0, le=10)]
    bus_bandwidth: Annotated[Amount, Field(ge=1e3)]


class Profile(Value):
    """Holds measurements, not fitted constants, so that it stays true when the model improves."""

    version: Literal[1] = 1
    hardware: str  # the chip of the figures and the links; each run names its own
    figures: dict[str, float] = Field(default_factory=dict)  # measured figures of `Hardware`, by name
    links: tuple[Link, ...] = ()
    runs: Annotated[tuple[Job, ...], Field(max_length=2000)] = ()

    def covers(self, hardware: str) -> bool:
        return hardware == self.hardware or any(run.cluster.hardware_name == hardware for run in self.runs)

    def __hash__(self) -> int:
        return hash((self.hardware, self.links, len(self.runs)))
