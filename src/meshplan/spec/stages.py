"""Which layers each pipeline chunk and rank holds."""

FIXED_VPP = {"gpipe": 1, "1f1b": 1, "zbv": 2, "dualpipe": 2}  # the other schedules take any
SPLITS_BACKWARD = ("zero-bubble", "zbv", "dualpipe")  # into the inputs' gradients and the weights'


def chunk_layers(layers: int, chunks: int, first_less: int, last_less: int) -> list[int]:
    """Layers in each chunk.

    The first and last chunks get `first_less` and `last_less` fewer, to make room for the embedding and the
    loss. Where the layers do not divide evenly, early chunks get one more.
    """
    if chunks == 1:
        return [layers]
    each, spare = divmod(layers + first_less + last_less, chunks)
    counts = [each + (chunk < spare) for chunk in range(chunks)]
    counts[0] -= first_less
    counts[-1] -= last_less
    return counts


def rank_of_chunk(chunk: int, pp: int, schedule: str) -> int:
    """Chunks are dealt to ranks 0, 1, 2, 0, 1, 2; in the V-shaped schedules, to 0, 1, 2, 2, 1, 0."""
    lap, place = divmod(chunk, pp)
    return pp - 1 - place if schedule in ("zbv", "dualpipe") and lap % 2 else place
