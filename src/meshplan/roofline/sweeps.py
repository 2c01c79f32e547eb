"""The formulas along one input, as curves that a reader can drag a marker over."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from meshplan.roofline import dense, mixed
from meshplan.roofline.expression import Scope
from meshplan.roofline.notation import quantity
from meshplan.roofline.symbols import PER_CHIP, TP, B, G, N
from meshplan.roofline.walk import Walk
from meshplan.spec.columns import Array

MAX_SEQUENCES = 2**24
_WIDEST_TP = 128
_BATCHES = np.unique(np.round(np.outer(2.0 ** np.arange(25), [1, 1.25, 1.5, 1.75])))
_BATCHES = _BATCHES[_BATCHES <= MAX_SEQUENCES]

Lines = Callable[[Array], dict[str, Array | float]]


@dataclass(frozen=True)
class Curves:
    """Meant for logarithmic axes, so a value of zero or infinity is None."""

    x: list[float]
    lines: dict[str, list[float | None]]
    at: float  # where the marker is
    here: dict[str, float | None]  # the lines there
    stops: list[tuple[float, int]]  # where the marker can go, and the input that puts it there
    marks: dict[str, float]


def _rounded(values: Array) -> list[float | None]:
    return [float(f"{value:.4g}") if 0 < value < np.inf else None for value in values.tolist()]


def _curves(x: Array, lines: Lines, at: float, stops: Array, inputs: Array, **marks: float) -> Curves:
    inside = [mark for mark in marks.values() if x.min() < mark < x.max()]
    x = np.unique(np.append(x, [at, *inside]))
    drawn = {name: _rounded(np.broadcast_to(line, x.shape)) for name, line in lines(x).items()}
    index = int(np.searchsorted(x, at))
    return Curves(
        x=[float(f"{each:.5g}") for each in x.tolist()],
        lines=drawn,
        at=at,
        here={name: line[index] for name, line in drawn.items()},
        stops=[(float(f"{stop:.5g}"), int(value)) for stop, value in zip(stops, inputs, strict=True)],
        marks=marks,
    )


def _along_batch(
    lines: Lines, at: float, per_sequence: float, low: float, high: float, **marks: float
) -> Curves:
    stops = _BATCHES * per_sequence
    within = (stops >= min(low, at)) & (stops <= max(high, at))
    x = np.geomspace(min(low, at), max(high, at), 40)
    return _curves(x, lines, at, stops[within], _BATCHES[within], **marks)


def network_roofline(walk: Walk, seq_len: int) -> Curves:
    """The share of time spent computing under FSDP, against tokens per chip."""
    scopes = {"model": walk.scopes["all"], "twin": walk.scopes["twin"]}
    alone = scopes["model"]
    floor, twin_floor = (scope[dense.DP_FLOOR] for scope in scopes.values())

    def lines(per_chip: Array) -> dict[str, Array | float]:
        batch = per_chip * alone[N]
        return {name: dense.BUSY_SHARE.value(scope.but(batch_tokens=batch)) for name, scope in scopes.items()}

    span = twin_floor / 40, floor * 25
    return _along_batch(lines, alone[PER_CHIP], seq_len / alone[N], *span, floor=floor, twin_floor=twin_floor)


def batch_sweep(walk: Walk, seq_len: int) -> Curves:
    """All chips in FSDP, all in TP, and in the best mixture for each batch: as times and as ratios."""
    split, alone = walk.scopes["split"], walk.scopes["all"]

    def lines(batch: Array) -> dict[str, Array | float]:
        sharded = alone.but(batch_tokens=batch)
        tensor = sharded.but(tp=alone[N], dp=1.0, tp_axes=alone.given["dp_axes"])
        mixtures = mixed.at_fixed_chips(split.but(batch_tokens=batch), mixed.whole_splits(split)[:, None])
        math = dense.SHARDED.math.value(sharded)
        comms = {
            "fsdp": dense.SHARDED.comms.value(sharded),
            "tp": dense.TENSOR.comms.value(tensor),
            "mixed": mixed.MIXED.comms.value(mixtures).min(axis=0),
        }
        with np.errstate(divide="ignore"):
            return {"math": math, **comms, **{f"{name}_ratio": math / each for name, each in comms.items()}}

    least = alone[dense.DP_MIN_BATCH]
    return _along_batch(lines, split[B], seq_len, least / 300, least * 20, floor=least)


def _along_tp(scope: Scope, lines: Lines, widest: float, **marks: float) -> Curves:
    # The costs step where a group gains a second member, and where it leaves its domain.
    steps = np.array([1.001, scope[G] * 1.001, scope[N] / 1.001])
    x = np.append(np.geomspace(1, widest, 30), steps[(steps > 1) & (steps < widest)])
    stops = mixed.whole_splits(scope)
    stops = stops[stops <= widest]
    return _curves(x, lines, scope[TP], stops, stops, domain=scope[G], **marks)


def tp_sweep(walk: Walk) -> Curves:
    """TP alone, on ever more chips."""
    scope = walk.scopes["split"]

    def lines(tp: Array) -> dict[str, Array | float]:
        each = scope.but(tp=tp)
        return {"math": dense.TENSOR.math.value(each), "comms": dense.TENSOR.comms.value(each)}

    return _along_tp(scope, lines, max(_WIDEST_TP, scope[TP]), limit=scope[dense.TP_MAX])


def split_sweep(walk: Walk) -> Curves:
    """The same chips, from all FSDP to all TP."""
    scope = walk.scopes["split"]

    def lines(tp: Array) -> dict[str, Array | float]:
        each = mixed.at_fixed_chips(scope, tp)
        named = {"math": mixed.MIXED.math, "fsdp": mixed.T_FSDP, "tp": mixed.T_TP}
        return {name: symbol.value(each) for name, symbol in named.items()}

    return _along_tp(scope, lines, max(scope[N], 2), optimum=scope[mixed.TP_OPT])


@dataclass(frozen=True)
class Rung:
    tp: int
    ratio: str
    compute_bound: bool
    spans_domains: bool
    divides_chips: bool


def tp_ladder(walk: Walk) -> list[Rung]:
    """The verdict on TP alone at each usual degree."""
    scopes = {tp: walk.scopes["split"].but(tp=float(tp)) for tp in (2, 4, 8, 16, 32, 64)}
    return [
        Rung(
            tp,
            quantity(scope[dense.TENSOR.ratio], "ratio"),
            bool(scope[dense.TENSOR.compute_bound]),
            tp > scope[G],
            walk.scopes["split"][N] % tp == 0,
        )
        for tp, scope in scopes.items()
    ]
