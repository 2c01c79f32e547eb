"""A trainer's options as a file gives them.

`Options` remembers which ones a reader has asked for. The rest are reported as not modelled, so that no
option is ever ignored in silence.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from meshplan.errors import InputError, shown, suggestion
from meshplan.launch_files.shell.unknown import is_unknown, known_part, names_in, readable, unknown_parts
from meshplan.readers.text import naming
from meshplan.spec.quantity import parse_count, parse_quantity

Choice = TypeVar("Choice")
# Options by name. True is a bare switch, a tuple several words, and None an option that must be absent.
Settings = dict[str, Any]

_FLAG = re.compile(r"--[A-Za-z]")
_HOLDS_OPTIONS = re.compile(r"ARGS|OPT|FLAGS|EXTRA|PARAMS", re.IGNORECASE)
_TAKES_A_LIST = re.compile(r"data|split|files?$|ranks|tags")
_REMARK = re.compile(r"(^|\.)(-*comment[-\d]*|//.*)$")  # a key that serves as a comment in JSON
_TRUTH = dict.fromkeys(("", "true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
# The inputs that a file may leave open: the flag of `check` that gives each, and its key in a job.
OPEN_INPUTS = {
    "--hardware": "cluster.hardware",
    "--chips": "cluster.chips",
    "--model": "model",
    "--vocab": "model.vocab",
    "--seq-len": "workload.seq_len",
    "--micro-batch": "layout.micro_batch",
    "--batch": "workload.global_batch",
}


@dataclass(frozen=True)
class Change:
    """An edit to one option. None means absent, and an empty text a bare switch."""

    option: str
    old: str | None
    new: str | None


def key_of(name: str) -> str:
    """One spelling for each option: --seq_length and seq-length both become seq-length."""
    return name.lstrip("-").replace("_", "-")


def any_of(*lists: str) -> re.Pattern[str]:
    """Matches the key of any listed option. Names are separated by spaces, and * stands for any text."""
    names = (re.escape(key_of(name)).replace(r"\*", ".*") for each in lists for name in each.split())
    return re.compile(f"^(?:{'|'.join(names)})$")


def text_of(value: object) -> str:
    if isinstance(value, tuple):
        return " ".join(value)
    return value if isinstance(value, str) else json.dumps(value, default=str)


def flattened(document: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `flattened`: {"a.b": 1} becomes {"a": {"b": 1}}."""
    document: dict[str, Any] = {}
    for name, value in settings.items():
        *path, last = name.split(".")
        table = document
        for part in path:
            table = table.setdefault(part, {})
        table[last] = value
    return document


def _normal(text: str | None) -> str | None:
    return text and text.lower().removesuffix(".0")


def _may_hold_options(word: str, key: str, values: list[str]) -> bool:
    """Whether a word that the script does not give, such as $EXTRA, could be more than a value of `key`."""
    if known_part(word) or not is_unknown(word):
        return False
    is_spare = not key or (bool(values) and not _TAKES_A_LIST.search(key))
    return is_spare or any(map(_HOLDS_OPTIONS.search, names_in(word)))


def ask_for(subject: str, value: str, flag: str | None = None) -> InputError:
    """The error for a `value` that only running the script would give. `flag` can supply it instead."""
    variables = " ".join(f"--set {name}=VALUE" for name in names_in(value)[:5])
    fix = " or ".join(filter(None, [flag, variables]))
    variable = next((f"variables.{name}" for name in names_in(value)), None)
    causes = ", ".join(f"${name}" for name in names_in(value)) or "$(…)"
    return InputError(
        f"{subject} depends on {causes[:200]}, which cannot be known without running the "
        f"script. {f'Pass {fix}.' if fix else 'Write the value out.'}",
        field=OPEN_INPUTS.get((flag or "").partition(" ")[0], variable),
    )


class Options:
    """Options by name, in which hyphens and underscores are alike. `defaults` are the trainer's own.

    The methods that return a value mark the option as modelled. `has` and `peek` do not.
    """

    def __init__(self, defaults: Mapping[str, object] | None = None) -> None:
        self.values: dict[str, list[str]] = {}
        self.spellings: dict[str, str] = {}
        self.defaults: dict[str, str | None] = {}
        self.optional: list[str] = []  # options that advice need not add, as another one says the same
        self.unresolved: list[str] = []  # words that may hold further options
        self._asked: set[str] = set()
        self._doubts: dict[str, str] = {}  # for an option that may or may not be passed: what decides that
        self.set_defaults(defaults or {})

    def set_defaults(self, defaults: Mapping[str, object]) -> None:
        self.defaults |= {
            key_of(name): None if value is None else text_of(value) for name, value in defaults.items()
        }

    def absorb(self, other: "Options") -> None:
        """Add the other's options. Where both have one, the other's value wins."""
        self.values |= other.values
        self.spellings |= other.spellings
        self.unresolved += other.unresolved
        self._doubts |= other._doubts

    def add(self, name: str, *values: str) -> None:
        key = key_of(known_part(name))
        self.values[key], self.spellings[key] = list(values), known_part(name)
        self._doubts[key] = unknown_parts(name)

    def add_flags(self, words: list[str]) -> None:
        key, values = "", list[str]()
        for word in words:
            if _FLAG.match(word):
                name, equals, value = word.partition("=")
                self.add(name, *([value] if equals else []))
                key = key_of(known_part(name))
                values = self.values[key]
                continue
            if _may_hold_options(word, key, values):
                self.unresolved.append(word)
            values.append(word)

    def add_document(self, document: Mapping[Any, Any], prefix: str = "") -> None:
        for name, value in flattened(document, prefix):
            if value is not None:
                self.add(name, text_of(value))

    def has(self, name: str) -> bool:
        return key_of(name) in self.values

    def accept(self, *names: str) -> None:
        """Mark options as modelled, so that they are not reported."""
        self._asked.update(map(key_of, names))

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            self.values.pop(key_of(name), None)

    def peek(self, name: str) -> str | None:
        """The first value, even if parts of it are unknown. The option is not marked as modelled."""
        key = key_of(name)
        return "".join(self.values[key][:1]) if key in self.values else self.defaults.get(key)

    def spelled(self, name: str) -> str:
        return self.spellings.get(key_of(name), name)[:100]

    def text(self, name: str, *, flag: str | None = None) -> str | None:
        self.accept(name)
        value = self.peek(name)
        if missing := unknown_parts(value or "", self._doubts.get(key_of(name), "")):
            raise ask_for(self.spelled(name), missing, flag)
        return value

    def words(self, name: str) -> list[str]:
        """All of an option's values."""
        values = self.values.get(key_of(name), [])
        self.text(name)
        if missing := unknown_parts(*values):
            raise ask_for(self.spelled(name), missing)
        return values

    def present(self, name: str) -> bool:
        """Whether a switch that takes no value is given."""
        self.accept(name)
        following = self.values.get(key_of(name))
        if missing := self._doubts.get(key_of(name)):
            raise ask_for(self.spelled(name), missing)
        self.unresolved += [word for word in following or [] if not known_part(word)]
        return following is not None

    def truth(self, name: str) -> bool:
        return bool(self.choice(name, _TRUTH))

    def choice(self, name: str, meanings: Mapping[str, Choice]) -> Choice | None:
        value = self.text(name)
        by_lower = {key.lower(): meaning for key, meaning in meanings.items()}
        if value is not None and value.lower() not in by_lower:
            fix = suggestion(value, filter(None, meanings))
            raise InputError(f"{self.spelled(name)} cannot be {shown(value)}. {fix}")
        return None if value is None else by_lower[value.lower()]

    def whole(self, name: str, *, least: int = 1, flag: str | None = None) -> int | None:
        """A whole number, or None if the option is absent and has no default."""
        value = self.text(name, flag=flag)
        if value is None:
            return None
        try:
            number = parse_count(value)
        except InputError:
            number = least - 1
        if not least <= number < 2**40:
            raise InputError(
                f"{self.spelled(name)} is {shown(value)}, but it should be a whole number from {least} up."
            )
        return number

    def count(self, name: str, *, least: int = 1, flag: str | None = None, given: int | None = None) -> int:
        """A number that must be there. `given`, from the command-line flag `flag`, wins over the file."""
        self.accept(name)
        number = given or self.whole(name, least=least, flag=flag)
        if number is None:
            holders = " ".join(dict.fromkeys(self.unresolved))
            if holders and not flag:
                raise ask_for(f"{name}, which is missing, perhaps", holders)
            fix = f"Pass {flag}." if flag else "Add it."
            raise InputError(f"{name} is missing. {fix}", field=OPEN_INPUTS.get(flag or ""))
        return number

    def numbers(self, table: Mapping[str, tuple[str, int]]) -> dict[str, int]:
        """Read several numbers. `table` maps each option to its key in the result and its default."""
        found = {key: (self.whole(name, least=0), default) for name, (key, default) in table.items()}
        return {key: default if number is None else number for key, (number, default) in found.items()}

    def amount(self, name: str) -> float:
        value = self.text(name)
        with naming(self.spelled(name)):
            return parse_quantity(value)

    def unread(self, *harmless: re.Pattern[str]) -> dict[str, str]:
        """By key, the options that may change time or memory and were not read, as they were written."""
        return {
            key[:200]: readable(" ".join([self.spellings[key], *filter(known_part, values[:8])]))[:200]
            for key, values in self.values.items()
            if key not in self._asked and not any(each.search(key[:200]) for each in (*harmless, _REMARK))
        }

    def changes_to(self, settings: Settings) -> Iterator[Change]:
        """The edits that would give these settings. An option that already has its value needs none."""
        for name, value in settings.items():
            is_switch = value is True and name.startswith("--")
            new = None if value is None else "" if is_switch else text_of(value)
            words, default = self.values.get(key_of(name)), self.defaults.get(key_of(name))
            old = None if words is None else " ".join(filter(known_part, words))
            now = default if old is None or old == "-1" else old
            if is_switch and old and _TRUTH.get(old.lower()):
                now = ""  # `--flag true` is the same as the bare switch
            if new is None:
                needed = old is not None and (old == "" or now != default)
            else:
                needed = _normal(now) != _normal(new)
            if needed and name not in self.optional:
                yield Change(self.spelled(name), old and readable(old), new)
