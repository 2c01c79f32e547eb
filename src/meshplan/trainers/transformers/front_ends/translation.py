"""A front end's options, together with their translation for the shared reader."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from meshplan.launch_files.options import key_of, text_of
from meshplan.trainers.transformers.arguments import Arguments, Script

_OFF = ("false", "no", "off", "none", "null", "0", "0.0", "[]")


class Translation(Arguments):
    """`values` stay as the user wrote them, for messages and advice. The reader sees `implied` first."""

    def __init__(self, script: Script) -> None:
        super().__init__(script)
        self.implied: dict[str, str | None] = {}
        # Keys of a job for which the shared reader has no option. They win over its result.
        self.cluster: dict[str, Any] = {}
        self.layout: dict[str, Any] = {}
        self.recipe: dict[str, Any] = {}

    def imply(self, meanings: Mapping[str, object]) -> None:
        """Set options of the shared reader. None hides one that means something else to this front end."""
        for key, value in meanings.items():
            self.accept(*self.names(key))
            self.implied[key_of(self.names(key)[0])] = None if value is None else text_of(value)

    def has(self, name: str) -> bool:
        key = key_of(name)
        return self.implied[key] is not None if key in self.implied else super().has(name)

    def peek(self, name: str) -> str | None:
        return self.implied.get(key_of(name), super().peek(name))

    def words(self, name: str) -> list[str]:
        return (self.text(name) or "").split() if key_of(name) in self.implied else super().words(name)

    def written(self, key: str) -> str:
        """All the words of the user's own value, with its unknown parts. Empty if there is none."""
        return " ".join(self.values.get(key_of(self.name(key)), []))

    def is_set(self, key: str) -> bool:
        """Whether an option of any type is given, and not switched off."""
        name = self.name(key)
        return self.has(name) and (self.text(name) or "").strip().lower() not in _OFF

    def accept_switched_off(self, *patterns: re.Pattern[str]) -> None:
        """Mark the matching options as modelled if they are off, as they then have no effect."""
        off = [key for key in self.values if (self.peek(key) or "").lower() in _OFF]
        self.accept(*(key for key in off if any(each.match(key[:200]) for each in patterns)))

    def list_unmodelled(self, direction: Literal["saves", "costs"], option: str, value: object = "") -> None:
        """Report an option whose effect on memory depends on its value, or on other options."""
        self.add_as(f"{direction}-memory-{key_of(option)}", self.spelled(option), value)
