"""The features that families are made of. Each reads its keys of a config, and can write them back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from meshplan.readers.families.config import Config, Keys
from meshplan.readers.families.family import Draft, Entries, Feature
from meshplan.readers.families.layer_rules import LAYER_TYPES, Listed, Rule, always
from meshplan.spec.model import Model
from meshplan.spec.shapes import Trait


class Flag(Feature):
    """Traits that a key switches on, or with `unless` off."""

    def __init__(self, keys: Keys, *traits: Trait, default: bool = False, unless: bool = False) -> None:
        self.keys, self.traits, self.default, self.unless = keys, traits, default, unless

    def __call__(self, config: Config, draft: Draft) -> None:
        if config.flag(self.keys, self.default) != self.unless:
            draft["traits"] += self.traits

    def entries(self, model: Model) -> Entries:
        value = (self.traits[0] in model.traits) != self.unless
        return {} if value == self.default else {self.keys: value}


class Only(Feature):
    """An option whose other values change the model in a way that is not counted."""

    def __init__(self, key: str, *supported: object) -> None:
        self.key, self.supported = key, supported

    def __call__(self, config: Config, draft: Draft) -> None:
        config.only(self.key, *self.supported)


@dataclass(frozen=True)
class Written(Feature):
    """A key that the shape does not hold, but without which transformers cannot build the family."""

    key: str
    value: object

    def __call__(self, config: Config, draft: Draft) -> None:
        pass

    def entries(self, model: Model) -> Entries:
        return {self.key: self.value}


class Key(NamedTuple):
    """A whole number in a config. Without a default it must be set. With `off`, null or 0 switches it off."""

    keys: Keys
    default: int | Callable[[Draft], int] | None = None
    off: bool = False

    def read(self, config: Config, draft: Draft) -> int:
        default = self.default(draft) if callable(self.default) else self.default
        return (config.optional(self.keys, default) or 0) if self.off else config.count(self.keys, default)


class Numbers(Feature):
    """Keys of the shape, or of one of its sub-objects, that each stand in one key of the config."""

    def __init__(self, part: str | None = None, /, **keys: Key) -> None:
        self.part, self.keys = part, keys

    def __call__(self, config: Config, draft: Draft) -> None:
        target = draft.setdefault(self.part, {}) if self.part else draft
        for name, key in self.keys.items():
            if number := key.read(config, draft):
                target[name] = number

    def entries(self, model: Model) -> Entries:
        source = getattr(model, self.part) if self.part else model
        if source is None:
            return {}
        values = {key: getattr(source, name) for name, key in self.keys.items()}
        return {
            key.keys: value or None for key, value in values.items() if value or (key.off and key.default)
        }


@dataclass(frozen=True)
class Mixers(Feature):
    rule: Rule

    def __call__(self, config: Config, draft: Draft) -> None:
        draft["mixers"] = self.rule.read(config, draft["layers"])

    def entries(self, model: Model) -> Entries:
        return self.rule.entries(model.mixer_pattern)


@dataclass(frozen=True)
class Window(Feature):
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

    def entries(self, model: Model) -> Entries:
        if self.switch and not model.window:
            return {}
        entries: Entries = {self.key: model.window}
        if self.switch:
            entries[self.switch] = True
        return entries | (Listed(LAYER_TYPES, self.usual).entries(model.mixer_pattern) if self.usual else {})


_FULL, _ALL_EXPERTS = always("A"), always("E")


@dataclass(frozen=True)
class Experts(Feature):
    """The numbers are defaults. Without `width`, experts are as wide as the dense feed-forward part.

    The shared part is `shared` such experts, or `shared_width` wide, or with `beside_dense` the dense part.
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

    def entries(self, model: Model) -> Entries:
        entries = self.layers.entries(model.feed_forward_pattern)
        if not (moe := model.moe):
            return entries or {self.count_key: self.dense_below - 1}
        entries |= {self.count_key: moe.experts, self.top_k_key: moe.top_k}
        if self.width:
            entries[self.width_key] = moe.expert_ffn
        if self.shared_width is not None:
            entries[self.shared_key] = moe.shared_ffn
        elif self.shared is not None:
            entries[self.shared_key] = moe.shared_ffn // moe.expert_ffn
        return entries


ATTENTION_BIAS = Flag("attention_bias", "qkv_bias", "out_bias")
MLP_BIAS = Flag("mlp_bias", "ffn_bias")
# Only the multi-token-prediction layers that a config declares.
MTP = Numbers(
    mtp_layers=Key(("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"), 0, off=True)
)
