"""The two ways in which a request can fail, and help in wording them."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The input is wrong. The message names the cause and the fix."""

    def __init__(self, *args: object, field: str | None = None) -> None:
        super().__init__(*args)
        self.field = field  # the dotted key at fault, such as "layout.tp", so that a front end can mark it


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
