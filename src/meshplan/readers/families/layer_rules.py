"""Which kind of part each layer has, in the ways that configs say it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from meshplan.readers.families.config import Config, Keys

LAYER_TYPES = {"full_attention": "A", "attention": "A", "sliding_attention": "W"}
LINEAR_TYPES = {"full_attention": "A", "linear_attention": "L"}


class Rule:
    """Gives a letter for each layer. A rule with two `letters` gives the second to the layers it picks."""

    def read(self, config: Config, layers: int) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class ByIndex(Rule):
    letter: Callable[[Config, int], str]

    def read(self, config: Config, layers: int) -> str:
        return "".join(self.letter(config, index) for index in range(layers))


def always(letter: str) -> Rule:
    return ByIndex(lambda config, index: letter)


@dataclass(frozen=True)
class Every(Rule):
    """Picks the last layer of each interval: Every("WA", 4) gives WWWAWWWA…"""

    letters: str
    interval: int
    key: Keys = ()

    def read(self, config: Config, layers: int) -> str:
        interval = config.count(self.key, self.interval)
        return "".join(self.letters[(index + 1) % interval == 0] for index in range(layers))


@dataclass(frozen=True)
class After(Rule):
    """Picks all but the first few layers: After("DE", 2) gives DDEEEE…"""

    letters: str
    leading: int
    key: Keys = ()

    def read(self, config: Config, layers: int) -> str:
        leading = config.count(self.key, self.leading, least=0)
        return "".join(self.letters[index >= leading] for index in range(layers))


@dataclass(frozen=True)
class At(Rule):
    """Picks the layers whose numbers a key lists."""

    letters: str
    key: str
    otherwise: Rule

    def read(self, config: Config, layers: int) -> str:
        listed = config.indices(self.key)
        if listed is None:
            return self.otherwise.read(config, layers)
        return "".join(self.letters[index in listed] for index in range(layers))


@dataclass(frozen=True)
class Listed(Rule):
    """An entry for each layer. With `spare`, the list may run on past the last."""

    meanings: Mapping[Any, str]
    otherwise: Rule
    key: str = "layer_types"
    spare: bool = False

    def read(self, config: Config, layers: int) -> str:
        listed = config.letters(self.key, self.meanings, layers, spare=self.spare)
        return listed or self.otherwise.read(config, layers)


def listed_experts(otherwise: Rule) -> Rule:
    return Listed({"dense": "D", "sparse": "E"}, otherwise, "mlp_layer_types")
