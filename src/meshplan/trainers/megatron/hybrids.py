"""Models with Mamba layers, which Megatron builds from a pattern with one letter for each part."""

import re
from itertools import accumulate, pairwise
from typing import Any

from meshplan.errors import InputError, shown
from meshplan.launch_files.options import Options, Settings
from meshplan.spec.model import Model
from meshplan.spec.shapes import MAX_LAYERS

PATTERN = "--hybrid-layer-pattern"
SPEC = ("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec")
_RATIOS = {"--hybrid-attention-ratio": "*", "--hybrid-mlp-ratio": "-"}  # of older releases
_PARTS = {"M": ("M", "-"), "*": ("A", "-"), "-": ("-", "D"), "E": ("-", "E")}  # mixer, feed-forward part
_SIZES = {
    "--mamba-head-dim": ("head_dim", 64),
    "--mamba-state-dim": ("state", 128),
    "--mamba-num-groups": ("groups", 8),
}


def pattern_of(model: Model, split: list[int]) -> str:
    """In the pattern, | separates pipeline chunks, and / starts a multi-token-prediction layer."""
    letter_of = {parts: letter for letter, parts in _PARTS.items()}
    layers = zip(model.mixer_pattern, model.feed_forward_pattern, strict=True)
    letters = "".join(letter_of.get(parts, "M") for parts in layers)
    chunks = "|".join(letters[start:end] for start, end in pairwise([0, *accumulate(split)]))
    return chunks + f"/*{'E' if model.moe else '-'}" * model.mtp_layers


def hybrid_settings(model: Model) -> Settings:
    if model.mamba is None:
        return {}
    return {
        PATTERN: pattern_of(model, [model.layers]),
        "--spec": SPEC,
        "--mamba-num-heads": model.mamba.heads,
        **{flag: getattr(model.mamba, key) for flag, (key, _) in _SIZES.items()},
        "--squared-relu": not model.gated,
        "--position-embedding-type": "none",
    }


def _spread(letters: list[str], letter: str, count: int, gaps: int) -> None:
    """Turn `count` Mamba layers into another kind, with `gaps` runs of even length between them."""
    places = [at for at, kind in enumerate(letters) if kind == "M"]
    for turned in range(count):
        letters[places[int((turned + 1) * (len(places) - count) / gaps + 0.5) + turned]] = letter


def read_pattern(options: Options) -> str | None:
    """None for a model without Mamba layers."""
    text = options.text(PATTERN)
    if text:
        text = text.strip("'\"")
        if len(text) > 4 * MAX_LAYERS or not re.fullmatch(r"[M*E|-]+(/[M*E-]+)*", text):
            raise InputError(
                f"{options.spelled(PATTERN)} is {shown(text)}, but only M, *, - and E layers are read. "
                "Pass --model, with its config.json."
            )
        options.accept(*_RATIOS)
        return text
    if not (any(map(options.has, _RATIOS)) or "mamba" in (options.peek("--spec") or "")):
        return None
    letters = ["M"] * min(options.count("--num-layers"), MAX_LAYERS + 1)
    for flag, letter in _RATIOS.items():
        count = round(len(letters) * min(options.amount(flag), 2)) if options.has(flag) else 0
        if not 0 <= count <= letters.count("M"):
            raise InputError(f"{' and '.join(_RATIOS)} are shares of the layers. Keep their sum from 0 to 1.")
        _spread(letters, letter, count, count + (letter == "*"))
    return "".join(letters)


def chunks_in(pattern: str) -> list[int]:
    return [len(chunk) for chunk in pattern.partition("/")[0].split("|")]


def read_hybrid(options: Options, pattern: str, hidden: int) -> dict[str, Any]:
    parts = [_PARTS[letter] for letter in pattern.partition("/")[0].replace("|", "")]
    mixers, feed_forwards = ("".join(part[side] for part in parts) for side in (0, 1))
    shape: dict[str, Any] = {"mixers": mixers, "feed_forwards": feed_forwards}
    if "/" in pattern:
        shape["mtp_layers"] = pattern.count("/")
    if re.search(r"(mamba|hybrid)_layer_specs$", options.peek("--spec") or ""):
        options.accept("--spec")
    if "M" in mixers:
        sizes = options.numbers(_SIZES)
        heads = options.whole("--mamba-num-heads") or 2 * hidden // max(sizes["head_dim"], 1)
        shape["mamba"] = sizes | {"heads": heads}
    return shape
