"""How each dense scheme cuts a layer's arrays, and the order in which it computes and communicates."""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Literal

from meshplan.roofline.expression import Expression, Number, Symbol
from meshplan.roofline.symbols import DP, TP, B, D, E, F

Collective = Literal["AllGather", "ReduceScatter", "AllReduce"]


@dataclass(frozen=True)
class Axis:
    """One dimension of an array, and the degree that divides it."""

    size: Symbol
    split: Symbol | None = None

    @property
    def local(self) -> Expression:
        return self.size / self.split if self.split else self.size


@dataclass(frozen=True)
class Step:
    """A matmul, or a collective on one array."""

    text: str
    over: Symbol | None = None
    bytes: Expression | None = None
    blocking: bool = False  # the next matmul needs it; the others can be prefetched or deferred
    avoidable: bool = False  # not needed if the forward pass's gathered copy is kept


@dataclass(frozen=True)
class Sharding:
    key: str
    arrays: dict[str, tuple[Axis, Axis]]
    forward: tuple[Step, ...]
    backward: tuple[Step, ...]
    forward_bytes: Symbol
    backward_bytes: Symbol


def moved(steps: tuple[Step, ...], *, over: Symbol | None = None, regather: bool = False) -> Expression:
    """The bytes of these steps' collectives, or of those over one degree."""
    sizes = [
        step.bytes
        for step in steps
        if step.bytes and over in (None, step.over) and (regather or not step.avoidable)
    ]
    return reduce(add, sizes) if sizes else Number(0)


def _sharding(
    key: str, title: str, *, batch: bool = False, weights: bool = False, tensor: bool = False
) -> Sharding:
    """A scheme is which of three things it splits: the batch, the stored weights, and each matmul."""
    tp, stored = TP if tensor else None, DP if weights else None
    tokens, width = Axis(B, DP if batch else None), Axis(F, tp)
    activation = 2 * B * D / DP if batch else 2 * B * D
    weight = 2 * D * E * F / TP if tensor else 2 * D * E * F

    def on_activations(kind: Collective, array: str, *, again: bool = False) -> list[Step]:
        return (
            [Step(f"{kind} {array}", TP, activation, blocking=not again, avoidable=again)] if tensor else []
        )

    def gather(array: str) -> list[Step]:
        return [Step(f"AllGather {array}", DP, weight)] if weights else []

    def reduced(array: str) -> list[Step]:
        if weights:
            return [Step(f"ReduceScatter {array}", DP, weight)]
        return [Step(f"AllReduce {array}", DP, 2 * weight)] if batch else []

    forward = (
        *on_activations("AllGather", "X"),
        *gather("W₁"),
        Step("H = X · W₁"),
        *gather("W₂"),
        Step("Y = H · W₂"),
        *on_activations("ReduceScatter", "Y"),
    )
    backward = (
        *on_activations("AllGather", "dY"),
        Step("dW₂ = Hᵀ · dY"),
        *reduced("dW₂"),
        *gather("W₂"),
        Step("dH = dY · W₂ᵀ"),
        *on_activations("AllGather", "X", again=True),
        Step("dW₁ = Xᵀ · dH"),
        *reduced("dW₁"),
        *gather("W₁"),
        Step("dX = dH · W₁ᵀ"),
        *on_activations("ReduceScatter", "dX"),
    )
    return Sharding(
        key,
        {"X": (tokens, Axis(D, tp)), "W₁": (Axis(D, stored), width), "W₂": (width, Axis(D, stored))},
        forward,
        backward,
        Symbol(
            f"{key}_forward_bytes",
            "V_fwd",
            f"{title}: moved in a layer's forward pass",
            "bytes",
            moved(forward),
        ),
        Symbol(
            f"{key}_backward_bytes",
            "V_bwd",
            f"{title}: moved in a layer's backward pass",
            "bytes",
            moved(backward),
        ),
    )


SHARDINGS = {
    each.key: each
    for each in (
        _sharding("dp", "DP", batch=True),
        _sharding("fsdp", "FSDP", batch=True, weights=True),
        _sharding("tp", "TP", tensor=True),
        _sharding("fsdp_tp", "FSDP + TP", batch=True, weights=True, tensor=True),
    )
}
