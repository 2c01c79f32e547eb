"""Hugging Face configs to models: one small reader for each `model_type`."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from meshplan.errors import InputError, shown
from meshplan.readers.families import deepseek, gemma, gpt, inkling, llama, minimax, nemotron_h, qwen
from meshplan.readers.families.config import Config, Draft, Reader
from meshplan.spec.model import Model
from meshplan.spec.model_checks import MIXERS_OF, NEEDS
from meshplan.spec.patterns import dense_first, shortest_unit, spread_windows

READERS: dict[str, Reader] = {
    family: reader
    for module in (deepseek, gemma, gpt, inkling, llama, minimax, nemotron_h, qwen)
    for family, reader in module.READERS.items()
}
ALIASES = {"kimi_k2": "deepseek_v3"}
# Multimodal models, and the family of the decoder in their `text_config` where it does not name one.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "inkling_mm_model": "inkling_text",
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_linear",
    "llama4": "llama4_text",
    "llava": "llama",
    "minimax_m3_vl": "minimax_m3_vl_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_ENCODER = re.compile(r"bert|electra|mpnet|^vit|^clip|^siglip|^esm|^dino|^wav2vec")
_INLINE = (
    "describe it as an inline shape: a file such as "
    '{"layers": 32, "hidden": 4096, "ffn": 14336, "heads": 32, "kv_heads": 8, "vocab": 128256}. '
    "docs/models.md has every key."
)


def read_config(values: Mapping[str, Any], name: str) -> Model:
    family, config = _decoder_config(Config(values))
    if family != "gemma4_text":
        config.only("per_layer_config", {})
    return Model.parse({"name": name, "family": family, **_tidy(READERS[family](config))})


def _decoder_config(config: Config) -> tuple[str, Config]:
    family = _family(config, None)
    if family in WRAPPERS:
        if "text_config" not in config:
            raise InputError(f"text_config is missing from this {family} config. Add the decoder's sizes.")
        text = config.section("text_config")
        inherited = {
            "tie_word_embeddings": config.values.get("tie_word_embeddings"),
            "num_mtp_layers": config.section("mtp_config").values.get("num_nextn_predict_layers"),
        }
        config = Config(inherited | dict(text.values), text.path)
        family = _family(config, WRAPPERS[family])
    return WRAPPERS.get(family, family), config


def _family(config: Config, default: str | None) -> str:
    family = config.values.get("model_type") or default
    if family is None:
        raise InputError(f"model_type is missing, so the family is unknown. Add it, or {_INLINE}")
    if not isinstance(family, str):
        raise config.refusal("model_type", "It should be the name of a family, such as llama.")
    family = ALIASES.get(family, family)
    if family in READERS or family in WRAPPERS:
        return family
    if config.values.get("is_encoder_decoder") or _ENCODER.search(family):
        kind = "an encoder-decoder" if config.values.get("is_encoder_decoder") else "an encoder"
        raise InputError(
            f"{config.path}model_type {shown(family)} is {kind}, and meshplan plans decoders. "
            f"To plan a decoder of its size, {_INLINE}"
        )
    near = get_close_matches(family[:100].lower(), [*READERS, *WRAPPERS], n=1, cutoff=0.8)
    raise InputError(
        f"{config.path}model_type {shown(family)} is not a family that meshplan knows"
        f"{f' (the nearest is {near[0]})' if near else ''}. Its weights are never guessed, so {_INLINE}"
    )


def _tidy(draft: Draft) -> Draft:
    """Drop the parts that no layer uses, and the patterns that the plain keys imply."""
    layers, mixers, feed_forwards = draft["layers"], draft.pop("mixers"), draft.pop("feed_forwards")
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
    idle = {name for name, needed in NEEDS.items() if not draft.get(needed)}
    draft["traits"] = [trait for trait in draft["traits"] if trait not in idle]
    return {key: value for key, value in draft.items() if key not in idle}
