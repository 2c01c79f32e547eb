"""A pipeline split as Megatron's flags, and back."""

import re
from itertools import groupby

from meshplan.errors import InputError, shown
from meshplan.launch_files.options import Options, Settings
from meshplan.launch_files.splits import lighter_ends, split_of
from meshplan.spec.job import Job
from meshplan.trainers.megatron import hybrids

_LAYOUT = "--pipeline-model-parallel-layout"
_CHUNKS = "--num-virtual-stages-per-pipeline-rank"
_CHUNK_LAYERS = "--num-layers-per-virtual-pipeline-stage"
_ENDS = ("--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers")
SLOTS = ("--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split")
_LONGEST_LAYOUT = 20_000
_MOST_CHUNKS = 5000


def stage_settings(job: Job) -> Settings:
    layout, split = job.layout, split_of(job)
    settings: Settings = dict.fromkeys((_LAYOUT, _CHUNKS, _CHUNK_LAYERS, *_ENDS, *SLOTS))
    if job.model.mamba:
        return settings | {hybrids.PATTERN: hybrids.pattern_of(job.model, split)}
    if len(set(split)) == 1:
        return settings | {_CHUNKS: layout.vpp if layout.vpp > 1 else None}
    first, *middle, last = ("t" * layers if layers < 4 else f"t*{layers}" for layers in split)
    runs = [(chunk, len(list(run))) for chunk, run in groupby(middle)]
    between = "".join(f"({chunk}|)*{times}" if times > 1 else f"{chunk}|" for chunk, times in runs)
    return settings | {_LAYOUT: f"E{first}|{between}{last}{'m' * job.model.mtp_layers}L"}


def _unrolled(text: str) -> list[int]:
    """The layers of each chunk in a layout such as Et*3|(tt|)*29,m|L, where t is a layer."""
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
    if "|" in (pattern := options.text(hybrids.PATTERN) or ""):
        return hybrids.chunks_in(pattern.strip("'\""))
    if text := options.text(_LAYOUT):
        return _unrolled(text)
    if text := options.text("--num-layer-list"):  # MindSpeed's
        return [
            int(count) if count.isdecimal() else -1
            for count in re.findall(r"[^, ]{1,5}", text[:_MOST_CHUNKS])
        ]
    first_slot, last_slot = map(options.present, SLOTS)
    slots, chunk = layers + first_slot + last_slot, options.whole(_CHUNK_LAYERS)
    vpp = max(slots // pp // chunk, 1) if chunk else options.whole(_CHUNKS) or 1
    if pp * vpp > _MOST_CHUNKS:
        raise InputError(f"the pipeline has {pp * vpp} chunks for {layers} layers. Use fewer.")
    first, last = (options.whole(flag) for flag in _ENDS)
    if options.present("--standalone-embedding-stage") and pp > 1:  # of older releases
        return [0, *[layers // (pp - 1)] * (pp - 1)]
    others = max(pp - bool(first) - bool(last), 1)
    ranks = [(slots - (first or 0) - (last or 0)) // others] * pp
    ranks[0] = first or ranks[0]
    ranks[-1] = last or ranks[-1]
    split = [rank // vpp for rank in ranks] * vpp
    split[0] -= first_slot
    split[-1] -= last_slot
    return split


def read_split(options: Options, layers: int, pp: int) -> list[int]:
    """The layers of each chunk."""
    split = _split(options, layers, pp)
    if sum(split) != layers or len(split) % pp or min(split) < 0:
        raise InputError(
            f"Megatron cannot split {layers} layers over {pp} stages with these flags. Choose a number of "
            f"stages and chunks that divides them, or give {_LAYOUT}."
        )
    return split if pp > 1 else [layers]


def stages_of(split: list[int], pp: int, notes: list[str]) -> dict[str, int | str]:
    if pp == 1:
        return {}
    vpp = len(split) // pp
    return {"vpp": vpp, "schedule": "interleaved" if vpp > 1 else "1f1b", **lighter_ends(split, notes)}
