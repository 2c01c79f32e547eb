"""Convert between the layers of each pipeline chunk and `first_stage_less` and `last_stage_less`."""

from meshplan.spec.job import Job
from meshplan.spec.stages import chunk_layers


def split_of(job: Job) -> list[int]:
    layout = job.layout
    return chunk_layers(
        job.model.layers, layout.pp * layout.vpp, layout.first_stage_less, layout.last_stage_less
    )


def lighter_ends(split: list[int], notes: list[str]) -> dict[str, int]:
    """The two keys that give this split. If none do, the nearest, with a note."""
    layers, chunks = sum(split), len(split)
    sizes = {size + step for size in (*split[:2], *split[-2:], max(split)) for step in (-1, 0)}
    pairs = {(size + spare - split[0], size - split[-1]) for size in sizes for spare in (0, 1)} | {(0, 0)}

    def distance(less: tuple[int, int]) -> tuple[int, bool, int]:
        ours = chunk_layers(layers, chunks, *less)
        moved = sum(abs(one - other) for one, other in zip(ours, split, strict=True))
        return moved + layers * (min(ours) < 0), min(less) < 0, abs(less[0]) + abs(less[1])

    less = min(sorted(pairs), key=distance)
    if distance(less)[0]:
        notes.append(
            f"Its chunks hold {split} layers; they are priced as {chunk_layers(layers, chunks, *less)}."
        )
    return {"first_stage_less": less[0], "last_stage_less": less[1]}
