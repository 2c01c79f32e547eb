"""Edits to JSON, YAML and TOML."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import yaml

from meshplan.launch_files.config_format import without_json_comments
from meshplan.launch_files.options import key_of
from meshplan.readers.documents import format_of

Path = tuple[str, ...]


def paths_in(data: Mapping[Any, Any], prefix: Path = ()) -> Iterator[Path]:
    for key, value in data.items():
        yield (*prefix, str(key))
        if isinstance(value, Mapping):
            yield from paths_in(value, (*prefix, str(key)))


def path_of(data: Mapping[Any, Any], option: str) -> Path | None:
    """Where the option stands. Some formats name a key without its section."""
    wanted, paths = key_of(option), {key_of(".".join(path)): path for path in paths_in(data)}
    within = [path for key, path in paths.items() if key.endswith(f".{wanted}")]
    return paths.get(wanted) or (within[0] if len(within) == 1 else None)


def with_value(text: str, name: str, path: Path, value: Any) -> str | None:
    """The text with this key set, or removed if the value is None. None if the text has no room for it."""
    value = list(value) if isinstance(value, tuple) else value
    if (kind := format_of(text, name)) == "TOML":
        return _in_toml(text, path, value)
    try:
        return _Tree(text, kind == "JSON").set(path, value)
    except yaml.YAMLError:  # a corner of JSON that is no YAML, such as a key of over 1,024 characters
        return None


def _in_toml(text: str, path: Path, value: Any) -> str | None:
    import tomlkit

    try:
        table: Any = (document := tomlkit.parse(text))
        for key in path[:-1]:
            if key not in table:
                table[key] = tomlkit.table()
            if not isinstance(table := table[key], dict):
                return None
        if value is None:
            table.pop(path[-1], None)
        else:
            table[path[-1]] = value
        return tomlkit.dumps(document)
    except (tomlkit.exceptions.TOMLKitError, ValueError):
        return None


def _nested(path: Path, value: Any) -> Any:
    return {path[0]: _nested(path[1:], value)} if path else value


class _Tree:
    """Edits YAML or JSON text in place. YAML's parser reads both, and gives the position of every value."""

    def __init__(self, text: str, is_json: bool) -> None:
        self.text, self.is_json = text, is_json
        plain = without_json_comments(text).replace("\t", " ") if is_json else text
        self.root: Any = yaml.compose(plain, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._lines = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]

    def _at(self, mark: Any) -> int:
        return int(self._lines[mark.line] + mark.column)

    def _end(self, node: Any) -> int:
        """Where the node's last word ends. YAML's own end mark lies past any comments that follow."""
        while isinstance(node, yaml.CollectionNode) and not node.flow_style:
            node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
        return len(self.text[: self._at(node.end_mark)].rstrip())

    def _line_end(self, node: Any) -> int:
        return (self.text + "\n").index("\n", self._end(node))

    def _spliced(self, start: int, end: int, new: str) -> str:
        return self.text[:start] + new + self.text[end:]

    def _written(self, value: Any) -> str:
        is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w.-]*", value)
        return (
            str(value)
            if is_word and not self.is_json and yaml.safe_load(value) == value
            else json.dumps(value)
        )

    def set(self, path: Path, value: Any) -> str:
        mapping = self.root
        for depth, step in enumerate(path):
            entry = next((pair for pair in mapping.value if pair[0].value == step), None)
            rest = path[depth + 1 :]
            if entry is None:
                return self.text if value is None else self._added(mapping, path[depth:], value)
            if not (rest and isinstance(entry[1], yaml.MappingNode)):
                return (
                    self._removed(mapping, *entry)
                    if value is None
                    else self._replaced(entry[1], _nested(rest, value))
                )
            mapping = entry[1]
        return self.text

    def _replaced(self, node: Any, value: Any) -> str:
        start, written = self._at(node.start_mark), self._written(value)
        if isinstance(node, yaml.SequenceNode) and not node.flow_style and isinstance(value, list):
            old = [item.value for item in node.value]
            if value[: len(old)] == old:  # a list that only grows keeps its lines
                dash, end = " " * node.start_mark.column + "-", self._line_end(node)
                return self._spliced(
                    end, end, "".join(f"\n{dash} {self._written(each)}" for each in value[len(old) :])
                )
        if isinstance(node, yaml.CollectionNode) and not node.flow_style:
            written = f"  {written}"  # a block list may stand at its key's own depth, and a value may not
        if isinstance(value, str) and getattr(node, "style", None) in ("'", '"') and written == value:
            written = f"{node.style}{value}{node.style}"
        return self._spliced(
            start, max(self._end(node), start), " " * (self.text[start - 1] == ":") + written
        )

    def _added(self, mapping: Any, path: Path, value: Any) -> str:
        if not mapping.value:
            return self._replaced(mapping, _nested(path, value))
        first = mapping.value[0][0].start_mark
        indent = re.sub(r"\S", " ", self.text[self._lines[first.line] : self._at(first)])
        if mapping.flow_style:
            gap = f"\n{indent}" if first.line > mapping.start_mark.line else " "
            entry = f"{self._written(path[0])}: {self._written(_nested(path[1:], value))},{gap}"
            return self._spliced(self._at(first), self._at(first), entry)
        lines = "".join(f"\n{indent}{'  ' * depth}{step}:" for depth, step in enumerate(path))
        end = self._line_end(mapping)
        return self._spliced(end, end, f"{lines} {self._written(value)}")

    def _removed(self, mapping: Any, key: Any, value: Any) -> str:
        start, end = self._at(key.start_mark), self._end(value)
        if mapping.flow_style:
            if comma := re.compile(r"\s*, ?").match(self.text, end):
                end = comma.end()
            elif len(mapping.value) > 1:  # the last entry takes the comma before it along
                before = self.text.index(",", self._end(mapping.value[-2][1]))
                return self.text[:before] + self.text[before + 1 : start].rstrip(" \t\n") + self.text[end:]
        line_start, line_end = self._lines[key.start_mark.line], (self.text + "\n").index("\n", end)
        if (self.text[line_start:start] + self.text[end:line_end]).strip():
            return self._spliced(start, end, "")
        return self._spliced(line_start, line_end + 1, "")
