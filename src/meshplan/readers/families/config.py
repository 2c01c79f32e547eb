"""Typed access to a Hugging Face config, with messages in the config's own key names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshplan.errors import InputError, shown, suggestion
from meshplan.spec.quantity import parse_count
from meshplan.spec.shapes import MAX_LAYERS

# Spellings of one key. The first that is set wins. A dot leads into a section.
Keys = str | tuple[str, ...]
LARGEST = 2**24


def spellings(keys: Keys) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else keys


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]
    path: str = ""  # the keys that lead here, each followed by a dot

    def get(self, key: str) -> Any:
        section, dot, rest = key.partition(".")
        return self.section(section).get(rest) if dot else self.values.get(key)

    def changed(self, **values: object) -> "Config":
        return Config({**self.values, **values}, self.path)

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def refusal(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.path}{key} is {shown(self.get(key))}. {problem}")

    def _spelling(self, keys: Keys) -> str | None:
        return next((key for key in spellings(keys) if key in self), None)

    def count(self, keys: Keys, default: int | None = None, *, least: int = 1, most: int = LARGEST) -> int:
        """A whole number. Without a default, the key must be set."""
        key = self._spelling(keys)
        if key is None:
            if default is None:
                raise InputError(f"{self.path}{spellings(keys)[-1]} is missing. Add it.")
            return default
        try:
            number = parse_count(self.get(key))
        except InputError:
            number = least - 1
        if not least <= number <= most:
            raise self.refusal(key, f"Use a whole number from {least} to {most:,}.")
        return number

    def optional(self, keys: Keys, default: int | None = None) -> int | None:
        """A number that null or 0 switches off, and that has its default only when the key is absent."""
        stated = self._spelling(keys) or any(key in self.values for key in spellings(keys))
        return (self.count(keys, 0, least=0) or None) if stated else default

    def layers(self, keys: Keys, default: int | None) -> int:
        return self.count(keys, default, most=MAX_LAYERS)

    def flag(self, keys: Keys, default: bool = False) -> bool:
        key = self._spelling(keys)
        if key is None:
            return default
        if self.get(key) not in (True, False):
            raise self.refusal(key, "Use true or false.")
        return bool(self.get(key))

    def only(self, key: str, *supported: object) -> None:
        """Refuse an option that changes the model in a way that is not counted."""
        if key in self and self.get(key) not in supported:
            raise self.refusal(
                key,
                f"meshplan counts this family only with {shown(supported[0])}. "
                "Use that, or describe the model as an inline shape (docs/models.md).",
            )

    def section(self, key: str) -> "Config":
        values = self.values.get(key)
        if values is not None and not isinstance(values, Mapping):
            raise InputError(
                f"{self.path}{key} is {shown(values)}. It should be an object with keys and values."
            )
        return Config(values or {}, f"{self.path}{key}.")

    def indices(self, key: str) -> set[int] | None:
        """A list of layer numbers."""
        if key not in self:
            return None
        values = self.get(key)
        if not isinstance(values, list | tuple) or any(type(each) is not int for each in values):
            raise self.refusal(key, "It should be a list of layer numbers.")
        return set(values)

    def letters(
        self, key: str, meanings: Mapping[Any, str], layers: int | None, *, spare: bool = False
    ) -> str | None:
        """A list with an entry for each layer, as a pattern. With `spare`, it may run on past the last."""
        entries = self.get(key)
        if not entries:
            return None
        if not isinstance(entries, list | tuple | str):
            raise self.refusal(key, "It should be a list with one entry for each layer.")
        if len(entries) > 2 * MAX_LAYERS:
            raise self.refusal(key, f"That is over the limit of {MAX_LAYERS:,} layers. Shorten it.")
        for entry in entries:
            if not isinstance(entry, str | int) or entry not in meanings:
                fix = suggestion(shown(entry).strip("'"), map(str, meanings))
                raise InputError(f"{self.path}{key} holds {shown(entry)}, which this family lacks. {fix}")
        if layers and (len(entries) < layers or (len(entries) > layers and not spare)):
            raise InputError(
                f"{self.path}{key} has {len(entries)} entries for {layers} layers. Give one for each layer."
            )
        return "".join(meanings[entry] for entry in entries[:layers])
