"""The pipeline bubble: formulas, over arrays, for the idle time that the simulator finds for equal stages.

A step lasts as long as its longest chain of dependent work, so each formula is the longest of a few chains.

p, v and m are pp, vpp and microbatches. f, b and w are the seconds of a forward pass, of the input's gradient
and of the weights' gradient. h is a hop: one send between neighbouring stages.

GPipe and 1F1B are always exact. The others are within 2% of the simulated step while a hop takes at most a
tenth of a chunk's forward pass and, for the three that defer weight gradients, while w <= f <= 1.1 b.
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
    """Seconds for which a rank waits in a step.

    The times given are for one microbatch, summed over all of the rank's chunks.
    """
    kind, *columns = map(
        np.asarray, (schedule, pp, vpp, microbatches, forward_s, backward_input_s, backward_weight_s, hop_s)
    )
    idle = np.asarray(_one_forward_one_backward(kind, *columns))
    for each, form in ((ZERO_BUBBLE, _zero_bubble), (ZBV, _zbv), (DUALPIPE, _dualpipe)):
        chosen = kind == each
        if chosen.any():
            chosen = np.broadcast_to(chosen & (columns[0] > 1), idle.shape)
            p, v, m, f, b, w, h = (np.broadcast_to(column, idle.shape)[chosen] for column in columns)
            idle[chosen] = form(p, v, m, f / v, b / v, w / v, h)
    return idle


def _stalls(p: Array, count: Array) -> Array:
    """Round trips between neighbours that 1F1B waits for: it has no slack in which to hide a hop."""
    return np.asarray(np.floor((count - 1) * (p - 1) / p))


def round_size(p: Array, m: Array) -> Array:
    """Microbatches in a round, about pp. A round goes through all of a rank's chunks before the next."""
    return np.asarray(m / np.maximum(np.floor(m / p), 1))


def _one_forward_one_backward(
    kind: Array, p: Array, v: Array, m: Array, f: Array, b: Array, w: Array, h: Array
) -> Array:
    """GPipe, 1F1B and interleaved 1F1B, which all idle while the pipeline fills and drains.

    With fewer microbatches than ranks, a rank also waits before each of its later chunks.
    """
    fill, later_chunks, group = p - 1, v - 1, round_size(p, m)
    # In a first or last round of at most pp microbatches, no other work is left to hide the hops.
    exposed_rounds = 1.0 * (group <= p) + (group < p + 1)
    hops = 2 * (fill + _stalls(p, m) * ((v == 1) & (kind != GPIPE))) + later_chunks * p * exposed_rounds
    return np.asarray((fill + later_chunks * np.maximum(p - m, 0)) * (f + b + w) / v + hops * h * (p > 1))


def _zero_bubble(p: Array, v: Array, m: Array, f: Array, b: Array, w: Array, h: Array) -> Array:
    """Zero-bubble (Qi et al. 2023): deferred weight gradients fill the idle time of the drain, and hide hops.

    Here and below, f, b and w are the times of one chunk.
    """
    fill, gap, w = p - 1, (v - 1) * np.maximum(p - m, 0), np.minimum(w, f)
    stalls = np.minimum(_stalls(p, m), fill)
    hops = 2 * (fill + stalls) + (v - 1) * p * (round_size(p, m) <= p)
    full = (fill + gap) * f + fill * b - (np.minimum(m, p) - 1) * w + hops * h
    steady_stalls = _stalls(p, np.where(round_size(p, m) < p + 1, v * m, m)) - fill
    full += np.maximum(2 * h - w, 0) * np.maximum(steady_stalls, 0)
    unfilled = (fill + gap) * (f + b) - (v * m - 1) * w + 2 * (p * v - 1 + stalls) * h
    return np.asarray(np.maximum(full, unfilled))


def _unfilled_v(p: Array, m: Array, f: Array, b: Array) -> Array:
    """Idle time of a V-shaped schedule that has no more microbatches than ranks.

    A microbatch passes from the first rank to the last and back, once forward and once backward.
    """
    missing = np.maximum(p - m, 0)
    return np.asarray(2 * missing * f + 2 * (p - 1) * b + (p - 1 - missing) * np.maximum(f - b, 0))


def _zbv(p: Array, v: Array, m: Array, f: Array, b: Array, w: Array, h: Array) -> Array:
    """ZB-V: each rank has an early and a late chunk, and weight gradients are deferred."""
    fill, w = p - 1, np.minimum(w, f)
    spare = np.clip(m - p, 0, fill)  # microbatches past pp, whose weight gradients fill the first wait
    waiting = _unfilled_v(p, m, f, b) - 2 * spare * w + (4 * fill + 2 * np.maximum(spare - 1, 0)) * h
    filled = fill * b + (fill - spare) * (b - w) + (4 * fill - 2 + spare) * h
    return np.asarray(np.maximum(waiting, filled + (fill + spare - 1) * np.maximum(f - b, 0)))


def _dualpipe(p: Array, v: Array, m: Array, f: Array, b: Array, w: Array, h: Array) -> Array:
    """DualPipeV runs a forward and a backward pass as one piece, so hops stall it as they do 1F1B."""
    fill = p - 1
    paired = np.maximum((fill - 1) * f + 2 * fill * b, 2 * fill * f + fill * b - 2 * fill * h)
    paired -= 2 * (np.minimum(m, 2 * p) - p - 1) * np.minimum(w, f)
    return np.asarray(
        np.where(m > p, paired, _unfilled_v(p, m, f, b)) + fill * w + (4 * fill + 2 * _stalls(p, m)) * h
    )


def _warmup_forwards(schedule: Array, pp: Array, vpp: Array, microbatches: Array, rank: Array) -> Array:
    """Forward passes that a rank runs before it settles into one forward and one backward by turns."""
    later_ranks = pp - 1 - rank
    # The interleaved schedule runs twice as far ahead, so that sends can overlap (Narayanan et al. 2021).
    ahead = np.where((schedule == INTERLEAVED) & (vpp > 1), 2 * later_ranks, later_ranks)
    return np.asarray((vpp - 1) * np.ceil(round_size(pp, microbatches)) + ahead)


def chunks_in_flight(
    schedule: ArrayLike, pp: ArrayLike, vpp: ArrayLike, microbatches: ArrayLike, rank: ArrayLike
) -> Array:
    """The most forward passes of a chunk whose activations a rank holds at once."""
    schedule, pp, vpp, microbatches, rank = map(np.asarray, (schedule, pp, vpp, microbatches, rank))
    in_flight = _warmup_forwards(schedule, pp, vpp, microbatches, rank) + 1
    # Zero-bubble defers `rank` weight gradients, each of which keeps its activations.
    in_flight = in_flight + rank * (schedule == ZERO_BUBBLE)
    in_flight = np.where(schedule == GPIPE, vpp * microbatches, in_flight)
    if (v_shaped := (schedule == ZBV) | (schedule == DUALPIPE)).any():
        full_v = 2 * pp + (schedule == DUALPIPE)
        in_flight = np.where(v_shaped, np.minimum(full_v, microbatches + rank + 1), in_flight)
    return np.asarray(np.minimum(in_flight, vpp * microbatches), dtype=np.int64)
