"""A script's variables, and the words that they expand to."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from meshplan.errors import InputError
from meshplan.launch_files.shell import syntax
from meshplan.launch_files.shell.arithmetic import calculate
from meshplan.launch_files.shell.syntax import Block, Part, Variable, Word
from meshplan.launch_files.shell.unknown import is_unknown, named, unknown, unknown_parts

MAX_WORK = 6_000_000  # characters expanded, with a fixed charge for each step
STEP = 60

Values = dict[str, tuple[str, ...]]  # a plain variable is an array of one


def _trimmed(value: str, operator: str, pattern: str) -> str:
    """`${value#pattern}` and its three relatives."""
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(operator) == 2 else lengths:
        cut = length if operator[0] == "#" else len(value) - length
        removed, kept = (value[:cut], value[cut:])[:: 1 if operator[0] == "#" else -1]
        if fnmatchcase(removed, pattern):
            return kept
    return value


class Variables(ABC):
    """`pinned` holds the values from --set, which win over the script's own."""

    def __init__(self, name: str, pinned: Mapping[str, str]) -> None:
        self.name, self.pinned = name, pinned
        numbered = max((int(key) for key in pinned if re.fullmatch(r"[1-9]\d?", key, re.ASCII)), default=0)
        self.values: Values = {"@": tuple(pinned.get(str(at + 1), "") for at in range(numbered))}
        self.exported: frozenset[str] = frozenset()
        self.consulted: set[str] = set()
        self.assumed_unset: dict[str, None] = {}  # the environment might set these, and so change the run
        self.testing = False  # a test sees an unset variable as empty, as it would in a clean environment
        self._work = 0

    @abstractmethod
    def output_of(self, body: Block) -> str:
        """What `$(body)` gives."""

    def spend(self, work: int) -> None:
        """Count work against a limit, so that no script can make the reader hang."""
        self._work += STEP + work
        if self._work > MAX_WORK:
            raise InputError(
                f"{self.name} expands past the limit of about {MAX_WORK // STEP:,} words. "
                "Give a file with only the launch command and its variables."
            )

    def assign(self, name: str, values: tuple[str, ...]) -> None:
        self.values[name] = tuple(named(value, name) for value in values)

    def environment(self) -> Values:
        """The variables that a program which starts now would get."""
        self.spend(len(self.exported))
        names = self.values if "*" in self.exported else self.exported  # * stands for `set -a`
        return {name: self.values[name] for name in names if name in self.values}

    def lookup(self, name: str) -> tuple[str, ...] | None:
        self.consulted.add(name)
        arguments = self.values["@"]
        if name in ("@", "*"):
            self.consulted.update(key for key in self.pinned if key.isdigit())
            return arguments
        if name == "#":
            return (str(len(arguments)),)
        if re.fullmatch(r"[1-9]\d?", name):
            return arguments[int(name) - 1 : int(name)] or None
        if name in ("0", "?", "$", "!", "-"):
            return (unknown(),)
        return (self.pinned[name],) if name in self.pinned else self.values.get(name)

    def scalar(self, name: str) -> str:
        values = self.lookup(name)
        return unknown(name) if values is None else "".join(values[:1])

    def entry(self, name: str, index: str) -> str:
        """An associative array's entries are kept as variables of their own."""
        key = re.sub(r"\$\{?(\w+)\}?", lambda found: self.scalar(found[1])[:100], index).strip("'\"")
        return f"{name}[{key}]"

    def joined(self, word: Word) -> str:
        """One string, as in an assignment."""
        return "".join(" ".join(self._expand(part)) for part in word)

    def fields(self, words: tuple[Word, ...] | list[Word]) -> list[str]:
        """The arguments that a command would get."""
        return [field for word in words for field in self._split(word)]

    def _split(self, word: Word) -> Iterator[str]:
        current: list[str] = []
        for part in word:
            values = self._expand(part)
            if not (part.quoted or isinstance(part, syntax.Text)):
                separator = self.separator()
                values = [piece for value in values for piece in separator.split(value)]
            for at, value in enumerate(values):
                if at and current:
                    yield "".join(current)
                    current = []
                if value or part.quoted:
                    current.append(value)
        if current:
            yield "".join(current)

    def separator(self) -> re.Pattern[str]:
        """What divides the words of an unquoted expansion."""
        marks = "".join(self.values.get("IFS", (" \t\n",)))[:20]
        return re.compile(f"[{re.escape(marks)}]+" if marks and not is_unknown(marks) else "(?!)")

    def _expand(self, part: Part) -> list[str]:
        match part:
            case syntax.Text():
                values = [part.value]
            case syntax.Arithmetic():
                values = [calculate(self.joined(part.expression), self.scalar)]
            case syntax.Substitution():
                values = [self.output_of(part.body)]
            case _:
                values = self._variable(part)
        self.spend(sum(map(len, values)) + 3 * len(values))
        return values

    def _selected(self, variable: Variable) -> list[str] | None:
        values = self.lookup(variable.name)
        index = variable.name if variable.name in ("@", "*") else variable.index or "0"
        if values is None or index == "@" or (index == "*" and variable.operator == "length"):
            return None if values is None else list(values)
        if index == "*":
            return [" ".join(values)]
        if variable.index and (entry := self.entry(variable.name, index)) in self.values:
            return list(self.values[entry])
        if index != "0":
            index = calculate(re.sub(r"[${}]", "", index), self.scalar)
        if is_unknown(index):
            return [named(index, variable.name)]
        return [values[int(index)]] if -len(values) <= int(index) < len(values) else None

    def _variable(self, variable: Variable) -> list[str]:
        name, operator, values = variable.name, variable.operator, self._selected(variable)
        absent = values is None or (operator.startswith(":") and not any(values))
        if (
            values is None
            and name not in self.values
            and (self.testing or operator.endswith(("-", "=", "+")))
        ):
            self.assumed_unset[name] = None
        match operator.removeprefix(":"):
            case "-" | "=" if absent:
                return self._default(variable)
            case "+":
                return [""] if absent else self._default(variable)
        if values is None:
            return [""] if self.testing or name in self.values else [unknown(name)]
        if operator.removeprefix(":") in ("", "-", "=", "?"):
            return values
        text = " ".join(values)
        if is_unknown(text):
            return [unknown_parts(text)]
        if operator == "length":
            return [str(len(values) if variable.index in ("@", "*") or name in "@*" else len(text))]
        if operator in ("^^", ",,"):
            return [text.upper() if operator == "^^" else text.lower()]
        pattern = self.joined(variable.operand)
        if operator == "other" or is_unknown(pattern) or len(text) > 500 or len(pattern) > 100:
            return [unknown()]
        self.spend(20 * len(text))
        return [_trimmed(text, operator, pattern)]

    def _default(self, variable: Variable) -> list[str]:
        value = self.joined(variable.operand)
        if variable.operator.endswith("="):
            self.assign(variable.name, (value,))
        return [value]
