"""Which kind of part each layer has, in the ways that configs say it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from meshplan.readers.families.config import Config, Keys
from meshplan.readers.families.family import Entries

LAYER_TYPES = {"full_attention": "A", "attention": "A", "sliding_attention": "W"}
LINEAR_TYPES = {"full_attention": "A", "linear_attention": "L"}


class Rule:
    """Gives a letter for each layer. Of two `letters`, the first is for all that the rule does not pick."""

    def read(self, config: Config, layers: int) -> str:
        raise NotImplementedError

    def entries(self, pattern: str) -> Entries:
        """What a config must say to give the pattern, if this rule can."""
        return {}


@dataclass(frozen=True)
class ByIndex(Rule):
    letter: Callable[[Config, int], str]

    def read(self, config: Config, layers: int) -> str:
        return "".join(self.letter(config, index) for index in range(layers))


def always(letter: str) -> Rule:
    return ByIndex(lambda config, index: letter)


@dataclass(frozen=True)
class Every(Rule):
    """The second letter in the last layer of each interval."""

    letters: str
    interval: int
    key: Keys = ()

    def read(self, config: Config, layers: int) -> str:
        interval = config.count(self.key, self.interval)
        return "".join(self.letters[(index + 1) % interval == 0] for index in range(layers))

    def entries(self, pattern: str) -> Entries:
        return {self.key: pattern.find(self.letters[1]) + 1 or len(pattern) + 1} if self.key else {}


@dataclass(frozen=True)
class After(Rule):
    """The second letter after some leading layers."""

    letters: str
    leading: int
    key: Keys = ()

    def read(self, config: Config, layers: int) -> str:
        leading = config.count(self.key, self.leading, least=0)
        return "".join(self.letters[index >= leading] for index in range(layers))

    def entries(self, pattern: str) -> Entries:
        return {self.key: pattern.count(self.letters[0])} if self.key else {}


@dataclass(frozen=True)
class At(Rule):
    """The second letter in the layers whose numbers a key lists."""

    letters: str
    key: str
    otherwise: Rule

    def read(self, config: Config, layers: int) -> str:
        listed = config.indices(self.key)
        if listed is None:
            return self.otherwise.read(config, layers)
        return "".join(self.letters[index in listed] for index in range(layers))

    def entries(self, pattern: str) -> Entries:
        return {self.key: [index for index, letter in enumerate(pattern) if letter == self.letters[1]]}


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

    def entries(self, pattern: str) -> Entries:
        names = {letter: name for name, letter in reversed(list(self.meanings.items()))}
        return {self.key: [names.get(letter, letter) for letter in pattern]}


def listed_experts(otherwise: Rule) -> Rule:
    return Listed({"dense": "D", "sparse": "E"}, otherwise, "mlp_layer_types")
