"""The order in which one pipeline rank does its work, under each schedule.

A pass is F (forward), B (backward to the input alone), W (the weight gradient that B left) or BW (both at
once). F& is a forward that is run as one piece with the backward after it. A local chunk is one of the
rank's own chunks, numbered in the order of the forward pass.
"""

from collections import Counter
from itertools import groupby, islice

from meshplan.spec.job import Schedule

Pass = tuple[str, int]  # kind, local chunk
Work = tuple[str, int, int]  # kind, local chunk, microbatch

_OLDEST = -1  # in place of a chunk: whichever weight gradient has waited longest
_W = ("W", _OLDEST)


def rank_order(schedule: Schedule, pp: int, vpp: int, microbatches: int, rank: int) -> list[list[Work]]:
    """The rank's work in order, as pieces of one pass each, or two where F& joins them.

    A piece waits for all its inputs, and sends its outputs when it ends.
    """
    # The V-shaped orders need enough microbatches to fill the V; with fewer, the absent ones are skipped.
    if schedule == "zbv":
        passes = _zbv(pp, max(microbatches, 2 * pp - 1), rank)
    elif schedule == "dualpipe":
        passes = _dualpipe(pp, max(microbatches, 2 * pp), rank)
    else:
        passes = _looped(schedule, pp, vpp, microbatches, rank)
    pieces: list[list[Work]] = [[]]
    for kind, local_chunk, microbatch in _numbered(passes):
        if microbatch < microbatches:
            pieces[-1].append((kind.removesuffix("&"), local_chunk, microbatch))
        if kind != "F&" and pieces[-1]:
            pieces.append([])
    return pieces[:-1]


def _numbered(passes: list[Pass]) -> list[Work]:
    """Give each pass its microbatch's number. Each chunk takes the microbatches in order."""
    done: Counter[Pass] = Counter()
    deferred: list[Work] = []
    order = []
    for kind, local_chunk in passes:
        if kind == "W":
            order.append(
                deferred.pop(next(i for i, work in enumerate(deferred) if local_chunk in (work[1], _OLDEST)))
            )
            continue
        microbatch = done[kind[0], local_chunk]
        done[kind[0], local_chunk] += 1
        order.append((kind, local_chunk, microbatch))
        if kind == "B":
            deferred.append(("W", local_chunk, microbatch))
    return order


def _looped(schedule: Schedule, pp: int, vpp: int, microbatches: int, rank: int) -> list[Pass]:
    """Some forward passes to warm up, then forward and backward by turns, then the remaining backwards."""
    # Microbatches go round in groups of pp. A remainder is shared among them, as a short group would stall.
    rounds = max(microbatches // pp, 1)
    size, spare = divmod(microbatches, rounds)
    groups = [size + (index < spare) for index in range(rounds)]
    local_chunks = [local_chunk for group in groups for local_chunk in range(vpp) for _ in range(group)]
    lead = (pp - 1 - rank) * (2 if schedule == "interleaved" and vpp > 1 else 1)
    warm_up = (
        len(local_chunks) if schedule == "gpipe" else min((vpp - 1) * groups[0] + lead, len(local_chunks))
    )
    split = schedule == "zero-bubble"
    passes = [("F", local_chunk) for local_chunk in local_chunks[:warm_up]]
    for index, local_chunk in enumerate(local_chunks):
        if warm_up + index < len(local_chunks):
            passes.append(("F", local_chunks[warm_up + index]))
        passes.append(("B" if split else "BW", vpp - 1 - local_chunk))
        if split and index >= rank:
            passes.append(_W)
    return passes + [_W] * (min(rank, len(local_chunks)) if split else 0)


def _repeated(words: str, times: int) -> list[Pass]:
    """Words such as F0, B1 and W as passes, repeated."""
    return [_W if word == "W" else (word[:-1], int(word[-1])) for word in words.split()] * times


def _zbv(pp: int, microbatches: int, rank: int) -> list[Pass]:
    """Qi et al., Zero Bubble Pipeline Parallelism, section 6, in the order that PyTorch runs."""
    below = pp - rank
    return (
        _repeated("F0", 2 * below - 1)
        + _repeated("F1 F0", rank)
        + _repeated("F1 B1 W1", below)
        + _repeated("F0 B0 W0 F1 B1 W1", microbatches - pp)
        + _repeated("B0 B1", rank)
        + _repeated("B0 W0", below)
        + _repeated("W1", rank)
        + _repeated("W0", rank)
    )


def _dualpipe(pp: int, microbatches: int, rank: int) -> list[Pass]:
    """DualPipeV: one half of DeepSeek's two-way pipeline, folded into a V."""
    above, below = rank + 1, pp - rank - 1
    return (
        _repeated("F0", 2 * below)
        + _repeated("F0 F1", above)
        + _repeated("B1 W F1", below)
        + _repeated("F&0 BW1 F&1 BW0" if below else "F0 BW1 F&1 BW0", 1)
        + _repeated("F&0 BW1 F&1 BW0", microbatches - 2 * pp + rank)
        + _repeated("BW1 F&1 BW0", below)
        + _repeated("BW1 BW0", above)[:above]
        + _repeated("B1 B0", above)[above:]
        + _repeated("W B0", below)
        + _repeated("W", above)
    )


def refetches(
    schedule: Schedule, pp: int, vpp: int, microbatches: int, rank: int, kept_chunks: int
) -> list[int]:
    """How many extra times torch all-gathers each of a rank's chunks. It keeps only the next few needed."""
    order = rank_order(schedule, pp, vpp, microbatches, rank)
    local_chunks = [
        local_chunk
        for local_chunk, _ in groupby(local_chunk for piece in order for _, local_chunk, _ in piece)
    ]
    counts, kept = [-1] * vpp, set[int]()
    for start in range(len(local_chunks)):
        needed: set[int] = set()
        for local_chunk in islice(local_chunks, start, None):
            needed.add(local_chunk)
            if len(needed) == kept_chunks:
                break
        for local_chunk in needed - kept:
            counts[local_chunk] += 1
        kept = needed
    return counts
