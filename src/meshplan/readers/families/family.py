"""A family as data: its default sizes, and the features by which it differs from a plain decoder.

Defaults are those of the family's class in transformers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from meshplan.readers.families.config import Config, Keys
from meshplan.spec.shapes import Trait

Draft = dict[str, Any]  # a model's keys, with a letter for every layer and perhaps parts that none uses
Step = Callable[[Config, Draft], None]  # adds to the draft what the config says of one feature


class Sizes(NamedTuple):
    """A family's defaults. None means derived: ffn is 4 × hidden, kv_heads is heads, and so on."""

    layers: int
    hidden: int
    ffn: int | None
    heads: int
    kv_heads: int | None
    head_dim: int | None
    vocab: int


class Names(NamedTuple):
    """The config's keys for `Sizes`. Empty where the family has none."""

    layers: Keys = "num_hidden_layers"
    hidden: Keys = "hidden_size"
    ffn: Keys = "intermediate_size"
    heads: Keys = "num_attention_heads"
    kv_heads: Keys = "num_key_value_heads"
    head_dim: Keys = "head_dim"
    vocab: Keys = "vocab_size"
    tied: Keys = "tie_word_embeddings"


_USUAL = Names()


class Family:
    """`features` are the traits that the family always has, and the steps that read its config, in order.

    `prepare` rewrites a config's unusual keys before anything reads them.
    """

    def __init__(
        self,
        sizes: Sizes,
        *features: Trait | Step,
        tied: bool = False,
        gated: bool = True,
        names: Names = _USUAL,
        prepare: Callable[[Config], Config] | None = None,
    ) -> None:
        self.sizes, self.tied, self.gated, self.names, self.prepare = sizes, tied, gated, names, prepare
        self.traits = [feature for feature in features if isinstance(feature, str)]
        self.steps = [feature for feature in features if not isinstance(feature, str)]

    def read(self, config: Config) -> Draft:
        config = self.prepare(config) if self.prepare else config
        draft = self._decoder(config)
        for step in self.steps:
            step(config, draft)
        return draft

    def _decoder(self, config: Config) -> Draft:
        sizes, names = self.sizes, self.names
        # A nested config omits sizes that equal its defaults. A whole one without them is damaged.
        nested = bool(config.path)
        layers = config.layers(names.layers, sizes.layers if nested else None)
        hidden = config.count(names.hidden, sizes.hidden if nested else None)
        heads = config.count(names.heads, sizes.heads)
        draft = {
            "layers": layers,
            "hidden": hidden,
            "ffn": config.count(names.ffn, sizes.ffn or 4 * hidden),
            "heads": heads,
            "kv_heads": config.optional(names.kv_heads, sizes.kv_heads) or heads,
            "vocab": config.count(names.vocab, sizes.vocab),
            "gated": self.gated,
            "tied": config.flag(names.tied, self.tied),
            "traits": list(self.traits),
            "mixers": "A" * layers,
            "feed_forwards": "D" * layers,
        }
        if names.head_dim:
            draft["head_dim"] = config.optional(names.head_dim, sizes.head_dim) or hidden // heads
        return draft
