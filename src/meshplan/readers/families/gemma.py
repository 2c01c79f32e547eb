"""Gemma 1 to 4."""

from dataclasses import dataclass
from functools import partial

from meshplan.readers.families.config import Config
from meshplan.readers.families.family import Draft, Family, Sizes
from meshplan.readers.families.features import ATTENTION_BIAS, Flag, Number, Numbers, Only, Window
from meshplan.readers.families.layer_rules import LAYER_TYPES, Every, Listed

_GEMMA2 = Sizes(26, 2304, 9216, 8, 4, 256, 256000)
_GEMMA4 = _GEMMA2._replace(layers=30, vocab=262144)
_COMMON = Only("use_bidirectional_attention", False, "vision"), ATTENTION_BIAS  # otherwise it is an encoder
_SIXTH_FULL = Listed(LAYER_TYPES, Every("WA", 6))
_KEYS_AS_VALUES = Flag("attention_k_eq_v", "keys_as_values")
_SHARED_KEYS = (
    Numbers(shared_kv_layers=Number("num_kv_shared_layers", 0, off=True)),
    Flag("use_double_wide_mlp", "double_shared_kv_ffn"),
)
_EXPERT_KEYS = {"experts": "num_experts", "top_k": "top_k_experts", "expert_ffn": "moe_intermediate_size"}
_Gemma = partial(Family, tied=True)


@dataclass(frozen=True)
class _TwoAttentions:
    """The usual keys describe Gemma 4's window layers. Its full layers have wider heads."""

    window: int

    def __call__(self, config: Config, draft: Draft) -> None:
        draft["window"] = config.count("sliding_window", self.window)
        draft["mixers"] = _SIXTH_FULL.read(config, draft["layers"])[:-1] + "A"  # the last is always full
        draft["window_attention"] = {key: draft[key] for key in ("heads", "kv_heads", "head_dim")}
        draft["kv_heads"], draft["head_dim"] = _full_layer_heads(config, draft)


def _layer_embedding_and_experts(config: Config, draft: Draft) -> None:
    if dim := config.optional("hidden_size_per_layer_input", 256):
        draft["layer_embedding"] = {
            "vocab": config.count("vocab_size_per_layer_input", 262144),
            "dim": dim,
        }
    if config.flag("enable_moe_block"):
        sizes = {size: config.count(key) for size, key in _EXPERT_KEYS.items()}
        draft |= {"moe": sizes | {"shared_ffn": draft["ffn"]}, "feed_forwards": "E" * draft["layers"]}


def _full_layer_heads(config: Config, draft: Draft) -> tuple[int, int]:
    kv_heads, head_dim = draft["kv_heads"], draft["head_dim"]
    if "per_layer_config" not in config.values:
        if config.flag("attention_k_eq_v"):
            kv_heads = config.count("num_global_key_value_heads", kv_heads)
        return kv_heads, config.count("global_head_dim", 512)
    # A config that transformers has saved again spells the same thing out for each full layer.
    by_layer = config.section("per_layer_config")
    entries = [by_layer.section(key) for key in by_layer.values]
    full = {str(index) for index, letter in enumerate(draft["mixers"]) if letter == "A"}
    if not entries:
        return kv_heads, head_dim
    if (
        {str(key).lstrip("0") or "0" for key in by_layer.values} != full
        or any(entry.values != entries[0].values for entry in entries)
        or set(entries[0].values) - {"head_dim", "num_key_value_heads"}
    ):
        raise config.refusal(
            "per_layer_config", "Give every full layer, and no other, the same head_dim and key-value heads."
        )
    return entries[0].count("num_key_value_heads", kv_heads), entries[0].count("head_dim", head_dim)


FAMILIES = {
    "gemma": _Gemma(Sizes(28, 3072, 24576, 16, 16, 256, 256000), *_COMMON),
    "gemma2": _Gemma(_GEMMA2, "post_norms", *_COMMON, Window(4096, Every("WA", 2))),
    "gemma3_text": _Gemma(
        _GEMMA2._replace(vocab=262208),
        *("post_norms", "head_qk_norm", *_COMMON),
        Window(4096, Every("WA", 6, ("sliding_window_pattern", "_sliding_window_pattern"))),
    ),
    "gemma4_text": _Gemma(
        _GEMMA4,
        *("post_norms", "head_qk_norm", "router_scales", "branch_norms"),
        *(*_COMMON, _KEYS_AS_VALUES, *_SHARED_KEYS, _TwoAttentions(512), _layer_embedding_and_experts),
    ),
    "gemma4_unified_text": _Gemma(
        _GEMMA4, "post_norms", "head_qk_norm", *_COMMON, _KEYS_AS_VALUES, *_SHARED_KEYS, _TwoAttentions(1024)
    ),
}
