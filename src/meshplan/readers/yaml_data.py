"""YAML as plain data, built from the parser's events so that limits hold before anything is expanded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from meshplan.errors import InputError, shown

MAX_ALIASED_VALUES = 1_000_000

_WORDS: dict[str, Any] = {"": None, "~": None} | {
    spelling: value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spelling in (word, word.title(), word.upper())
}
# YAML 1.1 reads 010 as 8 and 1:30 as 90. Here they stay text, for the field that gets them to judge.
_NUMBER = re.compile(
    r"[-+]?(?:(0|[1-9][0-9]{0,99})|(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
)
_STANDARD = "tag:yaml.org,2002:"
_TAGS = {_STANDARD + name for name in ("str", "int", "float", "bool", "null", "map", "seq")}


def _scalar(event: Any) -> Any:
    text: str = event.value
    if event.tag == _STANDARD + "str" or (event.style and not event.tag):
        return text
    if text in _WORDS:
        return _WORDS[text]
    number = _NUMBER.fullmatch(text) if len(text) <= 100 else None
    if number is None:
        return text
    return int(text) if number[1] else float(text)


@dataclass
class _Anchored:
    value: Any
    size: int
    height: int


class _Builder:
    def __init__(self, events: Iterator[Any], name: str, max_depth: int) -> None:
        self.events, self.name, self.max_depth = events, name, max_depth
        self.anchors: dict[str, _Anchored] = {}
        self.size = self.aliased = self.deepest = 0

    def refuse(self, event: Any, message: str) -> InputError:
        return InputError(f"{self.name}, line {event.start_mark.line + 1}: {message}")

    def value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if event.tag and event.tag not in _TAGS:
            tag = event.tag.replace(_STANDARD, "!!")
            raise self.refuse(event, f"the tag {shown(tag)} is not plain data. Write the value itself.")
        if not event.anchor:
            return self._written(event, depth)
        size, deepest, self.deepest = self.size, self.deepest, depth
        value = self._written(event, depth)
        self.anchors[event.anchor] = _Anchored(value, self.size - size, self.deepest - depth)
        self.deepest = max(deepest, self.deepest)
        return value

    def _written(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            self.size += 1 + len(event.value) // 32
            return _scalar(event)
        self.size += 1
        self._reach(event, depth + 1)
        if isinstance(event, yaml.MappingStartEvent):
            return self._mapping(depth + 1)
        items = []
        while not isinstance(item := next(self.events), yaml.SequenceEndEvent):
            items.append(self.value(item, depth + 1))
        return items

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self.refuse(event, "a key is not a plain name. Write it as key: value.")
            self.size += len(event.value) // 32
            key, value = event.value, self.value(next(self.events), depth)
            if key in own:
                raise self.refuse(event, f"the key {shown(key)} is given twice. Keep one.")
            if key != "<<" or event.style:
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise self.refuse(event, "<< merges keys and values only. Point it at a mapping.")
                merged.update({name: each for name, each in source.items() if name not in merged})
        return merged | own if merged else own

    def _alias(self, event: Any, depth: int) -> Any:
        target = self.anchors.get(event.anchor)
        if target is None:
            raise self.refuse(
                event, f"{shown('*' + event.anchor)} names no finished anchor. Define it first, or quote it."
            )
        self.size += target.size
        self.aliased += target.size
        if self.aliased > MAX_ALIASED_VALUES:
            raise self.refuse(
                event, f"aliases repeat over {MAX_ALIASED_VALUES:,} values, which is the limit. Use fewer."
            )
        self._reach(event, depth + target.height)
        return target.value

    def _reach(self, event: Any, depth: int) -> None:
        if depth > self.max_depth:
            raise self.refuse(event, f"nesting is over the limit of {self.max_depth} levels. Flatten it.")
        self.deepest = max(self.deepest, depth)


def _fix(nearby: str) -> str:
    if "\t" in nearby:
        return "Indent with spaces, not tabs."
    if "\xa0" in nearby:
        return "Replace its non-breaking spaces with plain ones."
    return "Check the indentation, brackets and quotes on that line and the one before."


def yaml_documents(text: str, name: str, *, max_depth: int) -> list[tuple[int, Any]]:
    """Each document that is not empty, with the line on which it starts."""
    events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    builder, documents = _Builder(events, name, max_depth), []
    try:
        for event in events:
            if isinstance(event, yaml.NodeEvent) and (value := builder.value(event, 0)) is not None:
                documents.append((event.start_mark.line + 1 if event.start_mark else 1, value))
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # some builds of libyaml look ahead and stop first
            raise InputError(
                f"{name}: nesting is over the limit of {max_depth} levels. Flatten it."
            ) from None
        lines = text.split("\n")
        index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
        raise InputError(
            f"{name}, line {index + 1}: not valid YAML ({error.problem}). "
            + _fix("".join(lines[max(index - 1, 0) : index + 1]))
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"{name} holds characters that YAML does not allow. Save it as UTF-8 text."
        ) from None
    return documents


class _Dumper(yaml.SafeDumper):
    """Quotes the string "1e9". PyYAML would leave it bare, and this reader would take it for a number."""


_Dumper.add_implicit_resolver(
    _STANDARD + "float", re.compile(f"(?:{_NUMBER.pattern})$"), list("-+.0123456789")
)


def yaml_text(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
