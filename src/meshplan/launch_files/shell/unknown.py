"""Values that only running the script would give.

Such a value is a marker inside an ordinary string: the variable's name between two NUL characters. So
"$DIR/data" keeps its known part, and a message can ask for DIR.
"""

import re

_MARK = re.compile("\0([^\0]*)\0")  # text files hold no NUL


def unknown(name: str = "") -> str:
    """What stands for the variable `name`. Without a name, it is the output of a command."""
    return f"\0{name}\0"


def is_unknown(text: str) -> bool:
    return "\0" in text


def unknown_parts(*texts: str) -> str:
    """The markers in these texts, each once. Empty if all is known."""
    return "".join(dict.fromkeys(found[0] for text in texts for found in _MARK.finditer(text)))


def names_in(text: str) -> list[str]:
    return [name for name in dict.fromkeys(_MARK.findall(text)) if name]


def known_part(text: str) -> str:
    return _MARK.sub("", text)


def named(text: str, name: str) -> str:
    """Name each nameless marker after the variable that now holds it, so that --set can supply it."""
    return _MARK.sub(lambda found: unknown(found[1] or name), text)


def readable(text: str) -> str:
    return _MARK.sub(lambda found: f"${found[1]}" if found[1] else "$(…)", text)
