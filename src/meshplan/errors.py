"""The two ways in which a request can fail, and help in wording them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches


@dataclass(frozen=True)
class Key:
    """A key of the input, where a message names it. Each front end has its own word for it."""

    name: str  # dotted, such as "layout.tp"
    example: str | None = None  # a value to show, where the message asks for the key

    def __str__(self) -> str:
        return self.name if self.example is None else f"{self.name} {self.example}"


class InputError(ValueError):
    """The input is wrong. The message names the cause and the fix.

    `field` is the dotted key at fault. The message is made of texts and `Key`s, and one that starts with
    its field has that for its first `Key`.
    """

    def __init__(self, *parts: object, field: str | None = None) -> None:
        if field and parts and isinstance(parts[0], str) and parts[0].startswith((f"{field} ", f"{field}:")):
            parts = (Key(field), parts[0].removeprefix(field), *parts[1:])
        super().__init__("".join(map(str, parts)))
        self.parts, self.field = parts, field

    def worded(self, name_of: Callable[[Key], str]) -> str:
        """The message in a front end's own terms."""
        return "".join(name_of(part) if isinstance(part, Key) else str(part) for part in self.parts)

    def within(self, where: str) -> "InputError":
        """The same fault, placed in a file or a part of one."""
        return InputError(f"{where}: ", *self.parts, field=self.field)


def listed(items: Sequence[object]) -> list[object]:
    """The parts of "a, b and c"."""
    joiners = [*[", "] * (len(items) - 2), " and "]
    return [*items[:1], *(part for pair in zip(joiners, items[1:], strict=False) for part in pair)]


class NoAnswerError(Exception):
    """The input is sound, but nothing satisfies it."""


def shown(value: object, limit: int = 60) -> str:
    """Quote a user's value in a message, on one line and at a readable length."""
    try:
        text = repr(value)
    except ValueError:  # an integer with more digits than Python will print
        return "a huge number"
    return text if len(text) <= limit else text[: limit - 1] + "…"


def suggestion(name: str, valid: Iterable[str]) -> str:
    """The nearest valid names, or the list of them when none is near."""
    names = sorted(valid)
    by_lower = {each.lower(): each for each in names}
    wanted = name[:100].lower()
    close = get_close_matches(wanted, by_lower, n=3, cutoff=0.6)
    begun = [each for each in by_lower if len(wanted) > 2 and each.startswith(wanted)][:3]
    close = begun or close or [each for each in by_lower if len(wanted) > 1 and wanted in each][:3]
    if close:
        return f"Did you mean {' or '.join(by_lower[each] for each in close)}?"
    return f"Choose from {', '.join(names[:30])}{', …' if len(names) > 30 else '.'}"
