"""A pipeline split as Megatron's flags, and back."""

import re
from itertools import groupby

from meshplan.errors import InputError, shown
from meshplan.handoff.options import Options, Settings
from meshplan.spec.job import Job
from meshplan.spec.stages import chunk_layers

_LAYOUT = "--pipeline-model-parallel-layout"
_CHUNKS = "--num-virtual-stages-per-pipeline-rank"
_CHUNK_LAYERS = "--num-layers-per-virtual-pipeline-stage"
_ENDS = ("--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers")
_SLOTS = ("--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split")
_LONGEST_LAYOUT = 20_000
_MOST_CHUNKS = 5000


def stage_settings(job: Job) -> Settings:
    layout = job.layout
    split = chunk_layers(
        job.model.layers, layout.pp * layout.vpp, layout.first_stage_less, layout.last_stage_less
    )
    settings: Settings = dict.fromkeys((_LAYOUT, _CHUNKS, _CHUNK_LAYERS, *_ENDS, *_SLOTS))
    if len(set(split)) == 1:
        return settings | {_CHUNKS: layout.vpp if layout.vpp > 1 else None}
    first, *middle, last = ("t" * layers if layers < 4 else f"t*{layers}" for layers in split)
    runs = [(chunk, len(list(run))) for chunk, run in groupby(middle)]
    between = "".join(f"({chunk}|)*{times}" if times > 1 else f"{chunk}|" for chunk, times in runs)
    return settings | {_LAYOUT: f"E{first}|{between}{last}{'m' * job.model.mtp_layers}L"}


def _unrolled(text: str) -> list[int]:
    unrolled, room = text.strip("'\"").replace(",", "").replace("\\", "")[:_LONGEST_LAYOUT], _LONGEST_LAYOUT

    def repeat(found: re.Match[str]) -> str:
        nonlocal room
        room -= len(found[1]) * int(found[2])
        return found[1] * int(found[2]) if room > 0 else "?"

    for pattern in (r"\(([^()]+)\)\*([0-9]{1,5})", r"(.)\*([0-9]{1,5})"):
        unrolled = re.sub(pattern, repeat, unrolled)
    if not re.fullmatch(r"E[tm|]*L", unrolled):
        raise InputError(f"{_LAYOUT} is {shown(text)}. Write it like Et*3|(tt|)*29,m|L.")
    return [chunk.count("t") for chunk in unrolled.split("|")]


def _split(options: Options, layers: int, pp: int) -> list[int]:
    if text := options.text(_LAYOUT):
        return _unrolled(text)
    first_slot, last_slot = map(options.present, _SLOTS)
    slots, chunk = layers + first_slot + last_slot, options.whole(_CHUNK_LAYERS)
    vpp = max(slots // pp // chunk, 1) if chunk else options.whole(_CHUNKS) or 1
    if pp * vpp > _MOST_CHUNKS:
        raise InputError(f"the pipeline has {pp * vpp} chunks for {layers} layers. Use fewer.")
    first, last = (options.whole(flag) for flag in _ENDS)
    others = max(pp - bool(first) - bool(last), 1)
    ranks = [(slots - (first or 0) - (last or 0)) // others] * pp
    ranks[0] = first or ranks[0]
    ranks[-1] = last or ranks[-1]
    split = [rank // vpp for rank in ranks] * vpp
    split[0] -= first_slot
    split[-1] -= last_slot
    return split


def read_stages(options: Options, layers: int, pp: int, notes: list[str]) -> dict[str, int | str]:
    """The keys of the job's layout. A split that they cannot describe gets the nearest, with a note."""
    split = _split(options, layers, pp)
    if sum(split) != layers or len(split) % pp or min(split) < 0:
        raise InputError(
            f"Megatron cannot split {layers} layers over {pp} stages with these flags. Choose a number of "
            f"stages and chunks that divides them, or give {_LAYOUT}."
        )
    if pp == 1:
        return {}
    sizes = {size + step for size in (*split[:2], *split[-2:], max(split)) for step in (-1, 0)}
    pairs = {(size + spare - split[0], size - split[-1]) for size in sizes for spare in (0, 1)} | {(0, 0)}

    def distance(less: tuple[int, int]) -> tuple[int, bool, int]:
        ours = chunk_layers(layers, len(split), *less)
        moved = sum(abs(one - other) for one, other in zip(ours, split, strict=True))
        return moved + layers * (min(ours) < 0), min(less) < 0, abs(less[0]) + abs(less[1])

    less, vpp = min(sorted(pairs), key=distance), len(split) // pp
    if distance(less)[0]:
        notes.append(
            f"Its chunks hold {split} layers; they are priced as {chunk_layers(layers, len(split), *less)}."
        )
    schedule = "interleaved" if vpp > 1 else "1f1b"
    return {"vpp": vpp, "schedule": schedule, "first_stage_less": less[0], "last_stage_less": less[1]}
