"""The best size at each budget, read from runs of equal FLOPs and not from the law's form."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from meshplan.laws.result import IsoFlop, IsoFlopCurve
from meshplan.laws.solver import Array
from meshplan.laws.surface import Surface, tokens_at, training_flops

_WINDOW = 0.14  # in ln(FLOPs): runs within 7% of a budget share it
_NEAR = np.log(4.1)  # a parabola holds only near its lowest point
_MOST_CURVES = 12
_LEAST_SPAN = 2.9  # from the smallest budget to the largest


def _groups(log_flops: Array) -> Iterator[NDArray[np.intp]]:
    """Runs of about equal FLOPs, the fullest group first."""
    left = np.argsort(log_flops)
    for _ in range(4 * _MOST_CURVES):
        sizes = np.searchsorted(log_flops[left], log_flops[left] + _WINDOW) - np.arange(len(left))
        if sizes.max(initial=0) < 3:
            return
        members = np.arange(sizes.argmax(), sizes.argmax() + sizes.max())
        yield left[members]
        left = np.delete(left, members)


def _curve(params: Array, tokens: Array, loss: Array, surface: Surface) -> IsoFlopCurve | None:
    flops = float(np.median(training_flops(params, tokens)))
    # The law only bridges the few per cent between a run's FLOPs and the group's.
    loss = loss * surface.loss(params, tokens_at(flops, params)) / surface.loss(params, tokens)
    centre = params[loss.argmin()]
    x = np.log(params / centre)
    near = np.abs(x) <= _NEAR
    if x[near].min() > -0.2 or x[near].max() < 0.2:
        near = np.abs(x) <= 2 * _NEAR
    if x[near].min() > -0.2 or x[near].max() < 0.2:  # the valley has only one side
        return None
    curvature, slope, level = np.polyfit(x[near], loss[near], 2)
    if curvature <= 0 or not x[near].min() < (lowest := -slope / (2 * curvature)) < x[near].max():
        return None
    runs = tuple(sorted(zip(params[near].tolist(), loss[near].tolist(), strict=True)))
    best_loss = float(level + slope * lowest / 2)
    return IsoFlopCurve(flops, float(centre * np.exp(lowest)), best_loss, float(curvature), runs)


def iso_flop(params: Array, tokens: Array, loss: Array, surface: Surface) -> IsoFlop | None:
    """None unless two budgets, well apart, each have runs on both sides of their best size."""
    groups = _groups(np.log(training_flops(params, tokens)))
    curves = [curve for rows in groups if (curve := _curve(params[rows], tokens[rows], loss[rows], surface))]
    curves = sorted(curves[:_MOST_CURVES], key=lambda curve: curve.flops)
    if len(curves) < 2 or curves[-1].flops < _LEAST_SPAN * curves[0].flops:
        return None
    budgets, sizes = np.log([(curve.flops, curve.params) for curve in curves]).T
    return IsoFlop(float(np.polyfit(budgets, sizes, 1)[0]), tuple(curves))
