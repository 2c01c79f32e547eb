"""What the configuration of Accelerate or DeepSpeed says about a job."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class LauncherConfig:
    """`layout` and `recipe` hold keys of the job format."""

    chips: int
    layout: dict[str, Any]
    recipe: dict[str, Any] = field(default_factory=dict)
    offload: tuple[str, ...] = ()
    precision: str | None = None
    micro_batch: int | None = None
    global_batch: int | None = None
    accumulation: int | None = None
    recomputes: bool = False
    dp_overlap: bool = True

    @property
    def dp(self) -> int:
        return int(self.chips // (self.layout.get("tp", 1) * self.layout.get("cp", 1)))
