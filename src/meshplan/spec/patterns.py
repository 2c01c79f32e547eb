"""Which kind of part each layer has, as one letter a layer."""

from functools import lru_cache

MIXERS = {
    "A": "full attention",
    "W": "window attention",
    "L": "linear attention",
    "M": "Mamba-2",
    "B": "Mamba-1",
    "P": "attention and Mamba-2 in parallel",
    "G": "gated convolution",
    "S": "sparse attention",
    "R": "sparse attention that reuses an earlier choice of keys",
    "C": "compressed sparse attention",
    "H": "heavily compressed attention",
    "-": "none",
}
FEED_FORWARDS = {"D": "dense", "E": "experts", "-": "none"}


def repeated(unit: str, layers: int) -> str:
    return (unit * (layers // len(unit) + 1))[:layers]


def shortest_unit(pattern: str) -> str:
    """The shortest start of a pattern that gives all of it when repeated."""
    size = next(size for size in range(1, len(pattern) + 1) if pattern.startswith(pattern[size:]))
    return pattern[:size] if 2 * size <= len(pattern) else pattern


@lru_cache(maxsize=1024)
def spread_windows(layers: int, window_layers: int) -> str:
    """Full layers at even intervals, each after its run of window layers."""
    full = layers - window_layers
    return "".join("WA"[(index + 1) * full // layers - index * full // layers] for index in range(layers))


def dense_first(layers: int, dense_layers: int) -> str:
    return ("D" * dense_layers).ljust(layers, "E")[:layers]
