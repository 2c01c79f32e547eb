"""The list of operations. Time, traffic, FLOPs and memory are all sums over it.

Each part of the model, and each technique, yields the operations that it adds. All sizes are one chip's.
"""

from dataclasses import dataclass
from typing import Literal

from meshplan.cost.arrays import Column, plus, times
from meshplan.cost.collectives import Route

CollectiveKind = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send_recv"]


@dataclass(frozen=True, slots=True)
class Passes:
    """One number for each pass of a microbatch: either how often an operation runs in it, or its seconds."""

    forward: Column = 0.0
    backward: Column = 0.0  # the gradient of the input
    weight: Column = 0.0  # the gradient of the weights
    recomputed: Column = 0.0  # the forward pass again, under activation checkpointing

    @property
    def total(self) -> Column:
        return plus(plus(self.forward, self.backward), plus(self.weight, self.recomputed))

    def __add__(self, other: "Passes") -> "Passes":
        return Passes(
            plus(self.forward, other.forward),
            plus(self.backward, other.backward),
            plus(self.weight, other.weight),
            plus(self.recomputed, other.recomputed),
        )

    def __mul__(self, factor: Column) -> "Passes":
        return Passes(
            *(times(each, factor) for each in (self.forward, self.backward, self.weight, self.recomputed))
        )


@dataclass(frozen=True, slots=True)
class Gemm:
    """`groups` products, each of a `rows` × `depth` matrix and a `depth` × `columns` one."""

    runs: Passes
    rows: Column
    columns: Column
    depth: Column
    groups: Column = 1.0
    quantised: Column = False
    output_bytes: Column = 2.0  # moved for each output
    ragged: Column = False  # the weight's sides are not whole tiles

    @property
    def flops(self) -> Column:
        return 2 * self.groups * self.rows * self.columns * self.depth


@dataclass(frozen=True, slots=True)
class Attention:
    """A token mixer's work apart from its projections. `runs` counts in units of one forward pass."""

    runs: Passes
    queries: Column  # tokens × heads
    flops: Column


@dataclass(frozen=True, slots=True)
class MemoryPass:
    """Operators that are bound by the chip's memory bandwidth."""

    runs: Passes
    bytes: Column


@dataclass(frozen=True, slots=True)
class Collective:
    """`bytes` are those of the whole array; for all_to_all and send_recv, those that a rank delivers."""

    runs: Passes
    axis: Literal["tp", "cp", "ep", "dp", "pp"]
    kind: CollectiveKind
    bytes: Column
    route: Route
    calls: Column = 1.0  # how many calls carry those bytes; each pays the latency


@dataclass(frozen=True, slots=True)
class HostTransfer:
    """Bytes that cross the link to the host, one way."""

    runs: Passes
    bytes: Column


@dataclass(frozen=True, slots=True)
class Launches:
    """Kernels, counted in units of what a plain dense layer launches."""

    runs: Passes
    kernels: Column
    dynamic: bool = False  # their shapes follow the routing, so the host must first read the token counts


Operation = Gemm | Attention | MemoryPass | Collective | HostTransfer | Launches

# The moments of a step at which memory can peak, in order: loading the model; the loss; the backward passes
# of the head, of the last (top) layer, of the first (bottom) layer and of the embedding; the last gradient
# reduction; the optimizer's update.
LOADING, LOSS, HEAD, TOP_LAYER, BOTTOM_LAYER, EMBEDDING, REDUCTION, UPDATE = range(8)
MOMENT_NAMES = ("loading", "loss", *["start of backward"] * 2, *["end of backward"] * 3, "optimizer step")
EARLY = (LOSS, HEAD, TOP_LAYER)  # while all the saved activations are still alive
BACKWARD = (*EARLY, BOTTOM_LAYER, EMBEDDING)
TRAINING = (*BACKWARD, REDUCTION, UPDATE)


@dataclass(frozen=True, slots=True)
class Buffer:
    """Bytes that are in memory at the moments in `alive`. Negative bytes correct another of that name."""

    name: str
    bytes: Column
    alive: tuple[int, ...] = TRAINING
    kind: Literal["weights", "gradients", "optimizer", "activations", "buffers"] = "buffers"
