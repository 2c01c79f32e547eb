"""What most families' configs have in common. Defaults are those of the family's class in transformers."""

from collections.abc import Callable
from typing import NamedTuple

from meshplan.readers.families.config import Config, Draft, Keys
from meshplan.spec.patterns import dense_first
from meshplan.spec.shapes import Trait

LAYER_TYPES = {"full_attention": "A", "attention": "A", "sliding_attention": "W"}
ATTENTION_BIAS: tuple[Trait, ...] = ("qkv_bias", "out_bias")


class Sizes(NamedTuple):
    """A family's defaults. None follows from the other sizes."""

    layers: int
    hidden: int
    ffn: int | None
    heads: int
    kv_heads: int | None
    head_dim: int | None
    vocab: int


def decoder(
    config: Config,
    sizes: Sizes,
    *traits: Trait,
    tied: bool = False,
    layers: Keys = "num_hidden_layers",
    hidden: Keys = "hidden_size",
    ffn: Keys = "intermediate_size",
    heads: Keys = "num_attention_heads",
) -> Draft:
    """The plain decoder in a config. The last four arguments name its keys."""
    # A nested config is saved without the sizes that equal its defaults. A whole one without them is damaged.
    nested = bool(config.path)
    depth = config.layers(layers, sizes.layers if nested else None)
    width = config.count(hidden, sizes.hidden if nested else None)
    head_count = config.count(heads, sizes.heads)
    return {
        "layers": depth,
        "hidden": width,
        "ffn": config.count(ffn, sizes.ffn or 4 * width),
        "heads": head_count,
        "kv_heads": config.optional("num_key_value_heads", sizes.kv_heads) or head_count,
        "head_dim": config.optional("head_dim", sizes.head_dim) or width // head_count,
        "vocab": config.count("vocab_size", sizes.vocab),
        "tied": config.flag("tie_word_embeddings", tied),
        "traits": list(traits),
        "mixers": "A" * depth,
        "feed_forwards": "D" * depth,
    }


def when(config: Config, key: Keys, *traits: Trait, default: bool = False) -> tuple[Trait, ...]:
    """The traits that a flag switches on."""
    return traits if config.flag(key, default) else ()


def attention_bias(config: Config, *, default: bool = False) -> tuple[Trait, ...]:
    return when(config, "attention_bias", *ATTENTION_BIAS, default=default)


def each_layer(draft: Draft, letter: Callable[[int], str]) -> str:
    return "".join(map(letter, range(draft["layers"])))


def every(draft: Draft, interval: int, letter: str, others: str) -> str:
    """`letter` in the last layer of each `interval`, and `others` in the rest."""
    return each_layer(draft, lambda index: others if (index + 1) % interval else letter)


def windowed(draft: Draft, window: int | None, mixers: str | None = None) -> Draft:
    """A window in the layers marked W, which by default are all."""
    return draft | {"window": window, "mixers": mixers or "W" * draft["layers"]} if window else draft


def listed_windows(config: Config, draft: Draft, window: int | None, usual: str | None = None) -> Draft:
    """As `windowed`, in a family whose `layer_types` may replace the usual pattern."""
    return windowed(draft, window, config.letters("layer_types", LAYER_TYPES, draft["layers"]) or usual)


def routed(
    draft: Draft, experts: int, top_k: int, expert_ffn: int, shared_ffn: int = 0, pattern: str | None = None
) -> Draft:
    """Experts in the layers marked E, which by default are all."""
    moe = {"experts": experts, "top_k": top_k, "expert_ffn": expert_ffn, "shared_ffn": shared_ffn}
    return draft | {"moe": moe, "feed_forwards": pattern or "E" * draft["layers"]}


def listed_experts(config: Config, draft: Draft, key: str, dense_layers: int) -> str:
    """The pattern that `mlp_layer_types` lists, or else experts after the leading dense layers of `key`."""
    listed = config.letters("mlp_layer_types", {"dense": "D", "sparse": "E"}, draft["layers"])
    return listed or dense_first(draft["layers"], config.count(key, dense_layers, least=0))


def mtp_layers(config: Config) -> int:
    """Only the multi-token-prediction layers that a config declares."""
    keys = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
    return config.count(keys, 0, least=0)
