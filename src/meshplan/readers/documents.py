"""JSON, YAML and TOML as plain data. Nothing in a document is ever run."""

import json
import re
from collections import Counter
from pathlib import Path, PurePath
from typing import Any, Literal

from meshplan.errors import InputError, shown
from meshplan.readers.text import MIB, name_of, read_text

Format = Literal["JSON", "YAML", "TOML"]

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
MAX_BYTES: dict[Format, int] = {"JSON": 16 * MIB, "YAML": 8 * MIB, "TOML": MIB // 4}
_MAX_TOML_DOTS = 256  # tomllib's work grows with the square of a dotted key's length

_SUFFIXES: dict[str, Format] = {".json": "JSON", ".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}
_OTHER_SUFFIXES = (".csv", ".tsv", ".xlsx", ".html", ".md", ".py", ".sh", ".sbatch", ".slurm", ".gz")
_FIRST_LINE = re.compile(r"^[ \t]*+([^\s#].{0,200})", re.MULTILINE)
_TOML_LINE = re.compile(r"""\[\[? *[A-Za-z_][\w.-]* *\]\]?\s*(#|$)|[\w."'-]+\s*=""")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def format_of(text: str, name: str) -> Format:
    """The format that the name's suffix gives, or else the one that the first line shows."""
    if known := _SUFFIXES.get(PurePath(name).suffix.lower()):
        return known
    first = _FIRST_LINE.search(text)
    if first and _TOML_LINE.match(first[1]):
        return "TOML"
    return "JSON" if first and first[1][0] in "{[" else "YAML"


def document_text(data: Any, name: str) -> str:
    """Plain data in the format that the name's suffix gives. Without one that does, JSON."""
    suffix = PurePath(name).suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        raise InputError(f"{name} would hold data, not {suffix[1:]}. End its name in .json, .yaml or .toml.")
    text = json.dumps(data, indent=None if suffix in (".jsonl", ".ndjson") else 2) + "\n"
    if _SUFFIXES.get(suffix) == "YAML":
        from meshplan.readers.yaml_data import yaml_text

        return yaml_text(json.loads(text))
    if _SUFFIXES.get(suffix) == "TOML":
        import tomlkit

        # TOML has no null, which means the same as leaving a key out.
        plain = json.loads(text, object_hook=lambda keys: {k: v for k, v in keys.items() if v is not None})
        text = tomlkit.dumps(plain)
        if len(text) > MAX_BYTES["TOML"]:
            raise InputError(f"{name} would be too large to read back as TOML. End its name in .json.")
    return text


def read_document(path: Path) -> Any:
    return parse_document(read_text(path, limit=max(MAX_BYTES.values())), name_of(path))


def parse_document(text: str, name: str) -> Any:
    """The one document in a text. `name` is for messages, and its suffix gives the format."""
    documents = parse_documents(text, name)
    if len(documents) > 1:
        raise InputError(f"{name} holds a second document at line {documents[1][0]}. Keep one.")
    return documents[0][1]


def parse_documents(text: str, name: str) -> list[tuple[int, Any]]:
    """Each document with the line on which it starts. There is at least one; only YAML has more."""
    text = text.removeprefix("\ufeff")
    if text.lstrip().startswith("```"):
        raise InputError(f"{name} starts with a Markdown fence. Remove the two ``` lines.")
    kind = format_of(text, name)
    if len(text) > MAX_BYTES[kind]:
        raise InputError(
            f"{name} is over the limit of {MAX_BYTES[kind] / MIB:g} MiB for {kind}. "
            "Check the path; many jobs go in JSON Lines."
        )
    if not _FIRST_LINE.search(text):
        documents = []
    elif kind == "YAML":
        from meshplan.readers.yaml_data import yaml_documents

        _check_values(sum(map(text.count, (",", "\n", "[", "{", "- ", "? "))), name)
        documents = yaml_documents(text, name, max_depth=MAX_DEPTH)
    else:
        documents = [(1, parse_json(text, name) if kind == "JSON" else _parse_toml(text, name))]
    if not documents:
        raise InputError(f"{name} is empty. Check that it is the right file, and that it was saved.")
    return documents


class _RepeatedKeyError(Exception):
    pass


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise _RepeatedKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def parse_json(text: str, name: str, *, line: int | None = None) -> Any:
    """JSON, with the bare NaN and Infinity that Python writes. `line` places a part of a file."""
    where = f"{name}, line {line}" if line else name
    containers = text.count("{") + text.count("[")
    _check_values(containers + text.count(","), where)
    try:
        data = _DECODER.decode(text)
        if _SURROGATE.search(text):
            json.dumps(data, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {(line or 1) + error.lineno - 1}, column {error.colno}: not valid JSON. "
            + _json_fix(error)
        ) from None
    except _RepeatedKeyError as error:
        raise InputError(f"{where}: the key {shown(error.args[0])} is given twice. Keep one.") from None
    except RecursionError:
        raise _too_deep(where) from None
    except UnicodeEncodeError:
        raise InputError(f"{where}: a \\u escape is half of a character. Remove it.") from None
    except ValueError:
        raise InputError(f"{where}: a number has thousands of digits. Shorten it.") from None
    if containers > MAX_DEPTH:
        _check_depth(data, where)
    return data


def _json_fix(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 40]
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("}", "]"))):
        return "Remove the comma before the closing bracket."
    if after.startswith(("//", "/*", "#")):
        return "Remove the comment, or save the file as YAML."
    if after.startswith(("'", "“", "”", "\u2018")):
        return 'Use straight double quotes (").'
    if after.startswith(("True", "False", "None")):
        return "Write true, false and null in lower case."
    if after.startswith("\xa0"):
        return "Replace its non-breaking spaces with plain ones."
    if not after or error.msg.startswith("Unterminated"):
        return "It ends too early. Check that it is whole, and that every bracket and quote is closed."
    if error.msg == "Extra data":
        return "More follows the end of the document. Remove it."
    found = shown(after.partition("\n")[0], 24)
    return f"{error.msg.removesuffix(' at')} at {found}. Correct it."


def _parse_toml(text: str, name: str) -> Any:
    import tomllib

    for number, line in enumerate(text.split("\n"), 1):
        if line.count(".") > _MAX_TOML_DOTS:
            raise InputError(f"{name}, line {number} is over the limit of {_MAX_TOML_DOTS} dots. Split it.")
    try:
        data = tomllib.loads(text + "\n")  # so that an error on the last line has a number
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        problem = str(error)[:200]
        repeated = "overwrite" in problem or "twice" in problem or "Duplicate" in problem
        fix = "Give each key once." if repeated else 'Write key = value, with text such as "70B" in quotes.'
        raise InputError(f"{name} is not valid TOML: {problem}. {fix}") from None
    _check_depth(data, name)
    return data


def _check_values(separators: int, where: str) -> None:
    """Counting commas and brackets is enough to refuse a huge document before it is parsed."""
    if separators > MAX_VALUES:
        raise InputError(f"{where} is over the limit of {MAX_VALUES:,} values. Split it, or use JSON Lines.")


def _too_deep(where: str) -> InputError:
    return InputError(f"{where}: nesting is over the limit of {MAX_DEPTH} levels. Flatten it.")


def _check_depth(data: Any, where: str) -> None:
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    if level:
        raise _too_deep(where)


def check_version(data: Any, kind: str) -> None:
    """Refuse a later format by its version, before its new keys are mistaken for misspellings."""
    version = data.get("version", 1) if isinstance(data, dict) else 1
    if type(version) is int and version > 1:
        raise InputError(
            f"This {kind} has version {shown(version)}, and this meshplan reads version 1. Upgrade meshplan."
        )
    if version != 1 or isinstance(version, bool):
        raise InputError(f"version cannot be {shown(version)}. Use 1.")
