"""Hugging Face configs to models: an entry of data for each `model_type`."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from meshplan.errors import InputError, shown
from meshplan.readers.families import (
    deepseek,
    gemma,
    gpt,
    hybrids,
    inkling,
    llama,
    mamba,
    minimax,
    mixtures,
    qwen,
)
from meshplan.readers.families.config import Config
from meshplan.readers.families.family import Draft, Family
from meshplan.readers.families.multimodal import WRAPPERS, decoder_config, towers
from meshplan.spec.model import Model
from meshplan.spec.model_checks import MIXERS_OF, NEEDS
from meshplan.spec.patterns import dense_first, shortest_unit, spread_windows

FAMILIES: dict[str, Family] = {
    name: family
    for module in (deepseek, gemma, gpt, hybrids, inkling, llama, mamba, minimax, mixtures, qwen)
    for name, family in module.FAMILIES.items()
}
ALIASES = {"kimi_k2": "deepseek_v3"}
_ENCODER = re.compile(r"bert|electra|mpnet|^vit|^clip|^siglip|^esm|^dino|^wav2vec")
_INLINE = (
    "describe it as an inline shape: a file such as "
    '{"layers": 32, "hidden": 4096, "ffn": 14336, "heads": 32, "kv_heads": 8, "vocab": 128256}. '
    "docs/models.md has every key."
)


def read_config(values: Mapping[str, Any], name: str) -> Model:
    config = Config(values)
    family = _family(config, None)
    labels = {"name": name, "towers": towers(config) if family in WRAPPERS else []}
    if family in WRAPPERS:
        config = decoder_config(family, config)
        family = _family(config, WRAPPERS[family])
        family = WRAPPERS.get(family, family)
    if not family.startswith("gemma4"):
        config.only("per_layer_config", {})
    return Model.parse({**labels, "family": family, **_tidy(FAMILIES[family].read(config))})


def _family(config: Config, default: str | None) -> str:
    family = config.values.get("model_type") or default
    if family is None:
        raise InputError(f"model_type is missing, so the family is unknown. Add it, or {_INLINE}")
    if not isinstance(family, str):
        raise config.refusal("model_type", "It should be the name of a family, such as llama.")
    family = ALIASES.get(family, family)
    if family in FAMILIES or family in WRAPPERS:
        return family
    if config.values.get("is_encoder_decoder") or _ENCODER.search(family):
        kind = "an encoder-decoder" if config.values.get("is_encoder_decoder") else "an encoder"
        raise InputError(
            f"{config.path}model_type {shown(family)} is {kind}, and meshplan plans decoders. "
            f"To plan a decoder of its size, {_INLINE}"
        )
    near = get_close_matches(family[:100].lower(), [*FAMILIES, *WRAPPERS], n=1, cutoff=0.8)
    raise InputError(
        f"{config.path}model_type {shown(family)} is not a family that meshplan knows"
        f"{f' (the nearest is {near[0]})' if near else ''}. meshplan does not guess, so {_INLINE}"
    )


def _tidy(draft: Draft) -> Draft:
    """Drop the parts that no layer uses, and the patterns that the plain keys imply."""
    layers, mixers, feed_forwards = draft["layers"], draft.pop("mixers"), draft.pop("feed_forwards")
    if not draft.get("window"):
        mixers = mixers.replace("W", "A")
    for key, letters in MIXERS_OF.items():
        if set(letters).isdisjoint(mixers):
            draft.pop(key, None)
    draft["window_layers"] = sum(map(mixers.count, MIXERS_OF["window"]))
    if mixers != spread_windows(layers, draft["window_layers"]):
        draft["mixers"] = shortest_unit(mixers)
    dense_layers = layers - feed_forwards.count("E")
    if dense_layers == layers:
        draft.pop("moe", None)
    else:
        draft["moe"]["dense_layers"] = dense_layers
    if feed_forwards != dense_first(layers, dense_layers):
        draft["feed_forwards"] = shortest_unit(feed_forwards)
    present = {key for key, value in draft.items() if value}.union(draft["traits"])
    idle = {name for name, needed in NEEDS.items() if present.isdisjoint(needed)}
    draft["traits"] = [trait for trait in draft["traits"] if trait not in idle]
    return {key: value for key, value in draft.items() if key not in idle}
