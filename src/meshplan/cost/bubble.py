"""The pipeline bubble: closed forms of what the simulator finds for even stages, over arrays.

A step lasts as long as its longest chain of dependent work, so each form is the longest of a few chains.
They are within 2% of the simulated step while a hop takes at most a tenth of a chunk's forward pass and,
for the three schedules that defer weight gradients, while W <= F <= 1.1 B. GPipe and 1F1B are exact always.

p, v and m are pp, vpp and microbatches. f, b and w are the seconds of a forward pass, of the input's gradient
and of the weights' gradient. h is a hop: one send between neighbouring stages.
"""

import numpy as np
from numpy.typing import ArrayLike

from meshplan.spec.columns import DUALPIPE, GPIPE, INTERLEAVED, ZBV, ZERO_BUBBLE, Array


def idle_time(
    schedule: ArrayLike,
    pp: ArrayLike,
    vpp: ArrayLike,
    microbatches: ArrayLike,
    forward_s: ArrayLike,
    backward_input_s: ArrayLike,
    backward_weight_s: ArrayLike,
    hop_s: ArrayLike = 0.0,
) -> Array:
    """The step less a rank's own work. Times are one rank's, for one microbatch over all its chunks."""
    code, *columns = map(
        np.asarray, (schedule, pp, vpp, microbatches, forward_s, backward_input_s, backward_weight_s, hop_s)
    )
    idle = np.asarray(_fused(code, *columns))
    for each, form in ((ZERO_BUBBLE, _zero_bubble), (ZBV, _zbv), (DUALPIPE, _dualpipe)):
        chosen = code == each
        if chosen.any():
            chosen = np.broadcast_to(chosen & (columns[0] > 1), idle.shape)
            p, v, m, f, b, w, h = (np.broadcast_to(column, idle.shape)[chosen] for column in columns)
            idle[chosen] = form(p, v, m, f / v, b / v, w / v, h)
    return idle


def _stalls(p: Array, count: Array) -> Array:
    """Round trips between neighbours that 1F1B waits for: it has no slack in which to hide a hop."""
    return np.asarray(np.floor((count - 1) * (p - 1) / p))


def _group(p: Array, m: Array) -> Array:
    """Microbatches in a round of a looped schedule, on average."""
    return np.asarray(m / np.maximum(np.floor(m / p), 1))


def _fused(code: Array, p: Array, v: Array, m: Array, f: Array, b: Array, w: Array, h: Array) -> Array:
    """GPipe, 1F1B and interleaved: fill and drain, and a wait on every lap if the ring is not full."""
    fill, extra_laps, group = p - 1, v - 1, _group(p, m)
    # A first or last round of no more than pp microbatches has nothing to do while they go round the ring.
    bare_rounds = 1.0 * (group <= p) + (group < p + 1)
    hops = 2 * (fill + _stalls(p, m) * ((v == 1) & (code != GPIPE))) + extra_laps * p * bare_rounds
    return np.asarray((fill + extra_laps * np.maximum(p - m, 0)) * (f + b + w) / v + hops * h * (p > 1))


def _zero_bubble(p: Array, v: Array, m: Array, f: Array, b: Array, w: Array, h: Array) -> Array:
    """Here and below, times are a chunk's. Deferred weight gradients fill the drain, and hide hops."""
    fill, gap, w = p - 1, (v - 1) * np.maximum(p - m, 0), np.minimum(w, f)
    stalls = np.minimum(_stalls(p, m), fill)
    hops = 2 * (fill + stalls) + (v - 1) * p * (_group(p, m) <= p)
    full = (fill + gap) * f + fill * b - (np.minimum(m, p) - 1) * w + hops * h
    steady_stalls = _stalls(p, np.where(_group(p, m) < p + 1, v * m, m)) - fill
    full += np.maximum(2 * h - w, 0) * np.maximum(steady_stalls, 0)
    starved = (fill + gap) * (f + b) - (v * m - 1) * w + 2 * (p * v - 1 + stalls) * h
    return np.asarray(np.maximum(full, starved))


def _one_trip(p: Array, m: Array, f: Array, b: Array) -> Array:
    """Down and up the V and back, when there are no more microbatches than ranks."""
    missing = np.maximum(p - m, 0)
    return np.asarray(2 * missing * f + 2 * (p - 1) * b + (p - 1 - missing) * np.maximum(f - b, 0))


def _zbv(p: Array, v: Array, m: Array, f: Array, b: Array, w: Array, h: Array) -> Array:
    fill, w = p - 1, np.minimum(w, f)
    spare = np.clip(m - p, 0, fill)  # microbatches past pp, whose weight gradients fill the first wait
    waiting = _one_trip(p, m, f, b) - 2 * spare * w + (4 * fill + 2 * np.maximum(spare - 1, 0)) * h
    filled = fill * b + (fill - spare) * (b - w) + (4 * fill - 2 + spare) * h
    return np.asarray(np.maximum(waiting, filled + (fill + spare - 1) * np.maximum(f - b, 0)))


def _dualpipe(p: Array, v: Array, m: Array, f: Array, b: Array, w: Array, h: Array) -> Array:
    """A forward and a backward run as one piece, so that hops stall it as they do 1F1B."""
    fill = p - 1
    paired = np.maximum((fill - 1) * f + 2 * fill * b, 2 * fill * f + fill * b - 2 * fill * h)
    paired -= 2 * (np.minimum(m, 2 * p) - p - 1) * np.minimum(w, f)
    return np.asarray(
        np.where(m > p, paired, _one_trip(p, m, f, b)) + fill * w + (4 * fill + 2 * _stalls(p, m)) * h
    )


def chunks_in_flight(
    schedule: ArrayLike, pp: ArrayLike, vpp: ArrayLike, microbatches: ArrayLike, rank: ArrayLike
) -> Array:
    """The most chunk-microbatches that a rank holds between a forward and its weight gradient."""
    code, p, v, m, r = map(np.asarray, (schedule, pp, vpp, microbatches, rank))
    after = p - 1 - r
    # Interleaving warms up twice as far ahead; zero-bubble keeps `rank` more for their weight gradients.
    lead = after + after * ((code == INTERLEAVED) & (v > 1)) + r * (code == ZERO_BUBBLE)
    held = np.where(code == GPIPE, m, (v - 1) * np.ceil(_group(p, m)) + lead + 1)
    if (code >= ZBV).any():
        held = np.where(code >= ZBV, np.minimum(2 * p + (code == DUALPIPE), m + r + 1), held)
    return np.asarray(np.minimum(held, v * m), dtype=np.int64)
