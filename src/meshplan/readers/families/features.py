"""The features that families are made of. Each reads some keys of a config into the draft of a shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from meshplan.readers.families.config import Config, Keys
from meshplan.readers.families.family import Draft
from meshplan.readers.families.layer_rules import LAYER_TYPES, Listed, Rule, always
from meshplan.spec.shapes import Trait


class Flag:
    """Traits that the model has if a key is true, or with `unless` if it is false."""

    def __init__(self, keys: Keys, *traits: Trait, default: bool = False, unless: bool = False) -> None:
        self.keys, self.traits, self.default, self.unless = keys, traits, default, unless

    def __call__(self, config: Config, draft: Draft) -> None:
        if config.flag(self.keys, self.default) != self.unless:
            draft["traits"] += self.traits


class Only:
    """An option whose other values change the model in a way that is not counted."""

    def __init__(self, key: str, *supported: object) -> None:
        self.key, self.supported = key, supported

    def __call__(self, config: Config, draft: Draft) -> None:
        config.only(self.key, *self.supported)


class Number(NamedTuple):
    """A whole number in a config. Without a default it is required. With `off`, null or 0 means none."""

    keys: Keys
    default: int | Callable[[Draft], int] | None = None
    off: bool = False

    def read(self, config: Config, draft: Draft) -> int:
        default = self.default(draft) if callable(self.default) else self.default
        return (config.optional(self.keys, default) or 0) if self.off else config.count(self.keys, default)


class Numbers:
    """Copies numbers from the config into the shape, or into its sub-object `part`."""

    def __init__(self, part: str | None = None, /, **keys: Number) -> None:
        self.part, self.keys = part, keys

    def __call__(self, config: Config, draft: Draft) -> None:
        target = draft.setdefault(self.part, {}) if self.part else draft
        for name, key in self.keys.items():
            if number := key.read(config, draft):
                target[name] = number


@dataclass(frozen=True)
class Mixers:
    """Which kind of attention, or other token mixer, each layer has."""

    rule: Rule

    def __call__(self, config: Config, draft: Draft) -> None:
        draft["mixers"] = self.rule.read(config, draft["layers"])


@dataclass(frozen=True)
class Window:
    """A window in all layers, or in those that `layer_types` or else the `usual` rule marks W."""

    default: int | None
    usual: Rule | None = None
    switch: str | None = None  # a flag without which there is no window
    key: Keys = "sliding_window"

    def __call__(self, config: Config, draft: Draft) -> None:
        if not self.switch or config.flag(self.switch):
            draft["window"] = config.optional(self.key, self.default)
        rule = (
            Listed(LAYER_TYPES, self.usual if draft.get("window") else _FULL) if self.usual else always("W")
        )
        draft["mixers"] = rule.read(config, draft["layers"])


_FULL, _ALL_EXPERTS = always("A"), always("E")


@dataclass(frozen=True)
class Experts:
    """Routed experts. The numbers are defaults, for a config that lacks their keys.

    Without `width`, experts are as wide as the dense MLP. A shared expert is stated in one of three ways: as
    a number of experts (`shared`), as a width (`shared_width`), or as the dense MLP itself (`beside_dense`).
    """

    count: int | None
    top_k: int | None
    width: int | None = None
    shared: int | None = None
    layers: Rule = _ALL_EXPERTS
    shared_width: int | None = None
    beside_dense: bool = False
    dense_below: int = 0  # a smaller count means a dense model
    count_key: Keys = ("num_local_experts", "num_experts")
    top_k_key: Keys = "num_experts_per_tok"
    width_key: Keys = "moe_intermediate_size"
    shared_key: Keys = "num_shared_experts"

    def __call__(self, config: Config, draft: Draft) -> None:
        pattern = self.layers.read(config, draft["layers"])
        if "E" not in pattern:
            return
        count = config.count(self.count_key, self.count, least=0 if self.dense_below else 1)
        if count < self.dense_below:
            return
        width = config.count(self.width_key, self.width) if self.width else draft["ffn"]
        top_k = config.count(self.top_k_key, self.top_k)
        shared = self.beside_dense * draft["ffn"]
        if self.shared is not None:
            shared = width * (config.optional(self.shared_key, self.shared) or 0)
        elif self.shared_width is not None:
            shared = config.count(self.shared_key, self.shared_width, least=0)
        draft["moe"] = {"experts": count, "top_k": top_k, "expert_ffn": width, "shared_ffn": shared}
        draft["feed_forwards"] = pattern


ATTENTION_BIAS = Flag("attention_bias", "qkv_bias", "out_bias")
MLP_BIAS = Flag("mlp_bias", "ffn_bias")
# Only the multi-token-prediction layers that a config declares.
MTP = Numbers(
    mtp_layers=Number(("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"), 0, off=True)
)
