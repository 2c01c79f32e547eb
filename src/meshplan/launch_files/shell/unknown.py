"""Values that only running the script would give. They travel inside strings, as marked names."""

import re

_MARK = re.compile("\0([^\0]*)\0")  # text files hold no NUL


def unknown(name: str = "") -> str:
    """What stands for the variable `name`. Without a name, it is the output of a command."""
    return f"\0{name}\0"


def is_unknown(text: str) -> bool:
    return "\0" in text


def doubts(*texts: str) -> str:
    """Only the unknown parts, each once."""
    return "".join(dict.fromkeys(found[0] for text in texts for found in _MARK.finditer(text)))


def names_in(text: str) -> list[str]:
    return [name for name in dict.fromkeys(_MARK.findall(text)) if name]


def known_part(text: str) -> str:
    return _MARK.sub("", text)


def named(text: str, name: str) -> str:
    """Commands' output takes the name of the variable that holds it, so that it can be asked for."""
    return _MARK.sub(lambda found: unknown(found[1] or name), text)


def readable(text: str) -> str:
    return _MARK.sub(lambda found: f"${found[1]}" if found[1] else "$(…)", text)
