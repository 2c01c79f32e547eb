"""What an estimate says. Field names are the JSON keys."""

from dataclasses import dataclass, field
from typing import Any, Literal

from meshplan.formatting import Result, count, seconds


@dataclass(frozen=True)
class Breakdown:
    """Seconds of one step, on the slowest pipeline stage. They sum to the step time.

    Communication counts only where it is exposed, that is, not hidden behind computation.
    """

    matmul: float
    attention: float
    memory_bound: float
    recompute: float
    launch: float
    tp: float
    cp: float
    ep: float
    pp: float
    bubble: float
    dp: float
    optimizer: float
    stragglers: float
    offload: float = 0.0


BREAKDOWN_LABELS = {
    "matmul": "matmuls",
    "attention": "attention",
    "memory_bound": "memory-bound operators",
    "recompute": "recomputation",
    "launch": "kernel launches",
    "tp": "tensor-parallel traffic",
    "cp": "context-parallel traffic",
    "ep": "expert traffic",
    "pp": "pipeline traffic",
    "bubble": "pipeline bubble",
    "dp": "data-parallel traffic",
    "optimizer": "optimizer",
    "stragglers": "waiting for slow ranks",
    "offload": "copies to and from the host",
}


@dataclass(frozen=True)
class StageMemory:
    """One chip of a pipeline stage at its peak. The five kinds sum to `allocated_gib`."""

    stage: int
    layers: int
    weights_gib: float
    gradients_gib: float
    optimizer_gib: float
    activations_gib: float
    buffers_gib: float  # gathered weights, logits and workspace
    allocated_gib: float
    reserved_gib: float


@dataclass(frozen=True)
class Alive:
    """Something that takes memory at the peak."""

    name: str
    gib: float


@dataclass(frozen=True)
class Memory:
    """The fullest chip. `capacity_gib` is what is left after the runtime and communication buffers."""

    allocated_gib: float
    reserved_gib: float
    capacity_gib: float
    verdict: Literal["fits", "tight", "out of memory"]
    max_micro_batch: int  # the largest that fits and divides the rank's batch; 0 if none does
    stages: tuple[StageMemory, ...]
    device_gib: float = 0.0  # what nvidia-smi would read: the reserved memory, the runtime and those buffers
    host_gib: float = 0.0  # offloaded to one host, by all its chips
    peak_moment: str = ""  # when in the step the peak comes
    alive: tuple[Alive, ...] = ()  # what makes up `allocated_gib` then, largest first
    needed_gib: float = 0.0  # `allocated_gib` plus fragmentation; the verdict goes by this
    range_gib: tuple[float, float] = (0.0, 0.0)  # its 80% interval
    fit_probability: float = 0.0  # "fits" means at least 0.95
    max_seq_len: int = 0  # the longest sequence that does not run out, at this microbatch


@dataclass(frozen=True)
class NearbyRun:
    """A published run that resembles the job."""

    id: str
    description: str
    url: str
    step_time_s: float


@dataclass(frozen=True)
class Estimate(Result):
    id: str | int | None
    step_time_s: float
    step_time_range_s: tuple[float, float]  # the 80% interval
    tokens_per_s: float
    mfu: float  # causal FLOPs over the dense peak at the job's precision
    mfu_unmasked: float  # the same with the whole attention matrix counted
    fits: bool
    bottleneck: str  # a key of `Breakdown`, or "compute"
    breakdown_s: Breakdown
    memory: Memory
    nearest_runs: tuple[NearbyRun, ...]  # empty when no published run is near
    notes: tuple[str, ...]
    recipe: dict[str, Any] = field(default_factory=dict)  # every key, resolved; null where it cannot apply
    refusal: str | None = None  # why today's release of the job's trainer would not run it

    def summary(self) -> str:
        memory = self.memory
        return (
            f"{seconds(self.step_time_s)} a step, {count(self.tokens_per_s)} tokens/s, MFU {self.mfu:.1%}, "
            f"{memory.allocated_gib:.1f} of {memory.capacity_gib:.1f} GiB ({memory.verdict})"
        )

    def __repr__(self) -> str:
        return f"<Estimate {self.summary()}>"
