"""Gemma 1 to 4."""

from meshplan.readers.families.common import (
    LAYER_TYPES,
    Sizes,
    attention_bias,
    decoder,
    every,
    listed_windows,
    routed,
    when,
    windowed,
)
from meshplan.readers.families.config import Config, Draft, Reader
from meshplan.spec.shapes import Trait

_GEMMA2 = Sizes(26, 2304, 9216, 8, 4, 256, 256000)


def _gemma(config: Config, sizes: Sizes, *traits: Trait) -> Draft:
    config.only("use_bidirectional_attention", False, "vision")  # otherwise it is an encoder
    return decoder(config, sizes, *attention_bias(config), *traits, tied=True)


def gemma(config: Config) -> Draft:
    return _gemma(config, Sizes(28, 3072, 24576, 16, 16, 256, 256000))


def gemma2(config: Config) -> Draft:
    draft = _gemma(config, _GEMMA2, "post_norms")
    return listed_windows(config, draft, config.optional("sliding_window", 4096), every(draft, 2, "A", "W"))


def gemma3(config: Config) -> Draft:
    draft = _gemma(config, _GEMMA2._replace(vocab=262208), "post_norms", "head_qk_norm")
    usual = every(draft, config.count(("sliding_window_pattern", "_sliding_window_pattern"), 6), "A", "W")
    return listed_windows(config, draft, config.optional("sliding_window", 4096), usual)


def gemma4(config: Config) -> Draft:
    draft = _gemma(
        config,
        _GEMMA2._replace(layers=30, vocab=262144),
        *("post_norms", "head_qk_norm", "router_scales", "branch_norms"),
        *when(config, "attention_k_eq_v", "keys_as_values"),
        *when(config, "use_double_wide_mlp", "double_shared_kv_ffn"),
    )
    mixers = config.letters("layer_types", LAYER_TYPES, draft["layers"]) or every(draft, 6, "A", "W")
    draft = windowed(draft, config.count("sliding_window", 512), mixers[:-1] + "A")  # the last is always full
    draft["window_attention"] = {key: draft[key] for key in ("heads", "kv_heads", "head_dim")}
    draft["kv_heads"], draft["head_dim"] = _full_layer_heads(config, draft)
    draft["shared_kv_layers"] = config.count("num_kv_shared_layers", 0, least=0)
    if dim := config.optional("hidden_size_per_layer_input", 256):
        draft["layer_embedding"] = {"vocab": config.count("vocab_size_per_layer_input", 262144), "dim": dim}
    if not config.flag("enable_moe_block"):
        return draft
    experts, top_k = config.count("num_experts"), config.count("top_k_experts")
    return routed(draft, experts, top_k, config.count("moe_intermediate_size"), shared_ffn=draft["ffn"])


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


READERS: dict[str, Reader] = {"gemma": gemma, "gemma2": gemma2, "gemma3_text": gemma3, "gemma4_text": gemma4}
