"""Edits to a shell script. Only the commands that the reader reached are touched."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from meshplan.launch_files.options import Change, text_of

_COMMENT = re.compile(r"(?<![^\s(`])#[^\n`]*")
_GAP = r"(?:[ \t]|\\\n)+"
_EXPANSION = r"\$\(\(.*?\)\)|\$\([^()\n]*\)|\$\{[^}\n]*\}"
_QUOTED = r"""\\"[^"\n]*\\"|"[^"\n]*"|'[^'\n]*'"""
_VALUE = rf"""(?!--)(?:{_QUOTED}|(?:{_EXPANSION}|[^\s"'\\);&`])+)"""
_DATUM = rf"{_QUOTED}|(?:{_EXPANSION}|[^\s,}}])+"  # in JSON or YAML
_VARIABLE = re.compile(r""""?\$\{?([A-Za-z_]\w*)\}?"?""")
_START = r"""(?<![^\s"'(=])"""


@dataclass(frozen=True)
class Style:
    """One way to write an edit. The caller tries each, and keeps the first that reads back correctly."""

    through_variables: bool  # change TP=2, instead of the $TP after the option
    quoted: bool  # quotes protect a value in a command, but inside a string they become part of it


STYLES = (Style(True, True), Style(False, True), Style(False, False))


class ScriptText:
    """A script under edit. `live` is a copy in which comments and branches that do not run are blanked."""

    def __init__(self, text: str, spans: Iterable[tuple[int, int]], end: int | None, style: Style) -> None:
        self.text, self.end, self.style = text, end, style  # `end` is that of the training command
        live = list(re.sub(r"[^\n]", " ", text))
        for start, stop in spans:
            live[start:stop] = text[start:stop]
        self.live = _COMMENT.sub(lambda found: " " * len(found[0]), "".join(live))

    def _splice(self, start: int, stop: int, new: str) -> None:
        self.text, self.live = (each[:start] + new + each[stop:] for each in (self.text, self.live))
        if self.end is not None and start <= self.end:
            self.end = max(self.end + len(new) - (stop - start), start)

    def _words(self, value: object) -> str:
        """A tuple is several words."""
        words = value if isinstance(value, tuple) else [text_of(value)]
        return shlex.join(words) if self.style.quoted else " ".join(words)

    def _sites(self, change: Change) -> list[re.Match[str]]:
        """Where the option stands, last first so that an edit does not move the rest.

        Group 1 is its value.
        """
        name, count = re.escape(change.option), len((change.old or "").split())
        if change.option.startswith("--"):
            values = (
                rf"(?:=|{_GAP})({_VALUE}(?:{_GAP}{_VALUE}){{0,{count - 1}}})" if count else r"()(?![\w.=-])"
            )
            pattern = _START + name + values
        elif _is_subcommand(change.option):
            pattern = rf"{_START}{name.replace(re.escape('-'), '[-_]')}:({_VALUE})"
        elif not re.search(pattern := rf"{_START}{name}=({_VALUE})", self.live):  # in a here-document, then
            leaf = re.escape(change.option.rpartition(".")[2])
            pattern = rf"""(?:^[ \t]*|"){leaf}"?[ \t]*:[ \t]*(?P<in_document>{_DATUM})"""
        return list(re.finditer(pattern, self.live, re.MULTILINE))[::-1]

    def change(self, change: Change, value: object) -> bool:
        """Change or remove an option. False if this text does not have it."""
        sites = self._sites(change)
        if len(sites) == 1 and self.style.through_variables and self._assign(sites[0][1], change):
            return True
        for site in sites:
            if change.new is None:
                self._remove(site, change.option)
            elif change.new == "":
                self._splice(site.start() + len(change.option), site.end(), "")
            elif site.groupdict().get("in_document"):
                self._splice(*site.span(1), json.dumps(value))
            else:
                self._splice(*site.span(1), " " * (not site[1]) + self._words(value))
        return bool(sites)

    def _assign(self, value: str, change: Change) -> bool:
        """If the value is a variable such as $TP, change the one line that sets it: TP=2 or TP=${TP:-2}."""
        variable = _VARIABLE.fullmatch(value)
        if not (variable and change.new and re.fullmatch(r"[\w.-]+", change.new)):
            return False
        setting = rf"""{variable[1]}=["']?(?:\$\{{\w+:?-)?|{variable[1]}:="""
        pattern = rf"""(?<![\w$])(?:{setting})["']?({re.escape(change.old or "")})(?![^\s"'}};])"""
        found = list(re.finditer(pattern, self.live))
        if len(found) == 1:
            self._splice(*found[0].span(1), change.new)
        return len(found) == 1

    def _line(self, start: int, stop: int) -> tuple[int, int]:
        return self.text.rfind("\n", 0, start) + 1, (self.text + "\n").index("\n", stop)

    def _remove(self, site: re.Match[str], option: str) -> None:
        start, stop = site.span()
        first, last = self._line(start, stop)
        before, rest = self.text[first:start].strip(), self.text[stop:last].strip()
        if option.isupper() and before in ("export", "") and not self.live[stop:last].strip():
            self._splice(self.text.index(before or option, first), stop, f"unset {option}")
        elif before or rest not in ("", "\\"):
            self._splice(start - (self.text[start - 1] == " " and bool(before)), stop, "")
        elif not rest and self.text[:first].endswith("\\\n"):  # the command now ends a line sooner
            self._splice(len(self.text[: first - 2].rstrip(" \t")), last, "")
        else:
            self._splice(first, last + 1, "")

    def add(self, change: Change, setting: object, neighbours: Iterable[str]) -> bool:
        """Add an option before the first of `neighbours` that occurs once, or else at the command's end."""
        option, value = change.option, self._words(setting) if change.new else ""
        if option.isupper():
            header = re.match(r"(?:[ \t]*+(?:#.*)?\n)*+", self.text)
            at = len(header[0].rstrip("\n")) + 1 if header and header[0].strip() else 0
            self._splice(at, at, f"export {option}={value}\n")
            return True
        joiner = " " if option.startswith("--") else ":" if _is_subcommand(option) else "="
        written = option + (joiner + value if value else "")
        for at in () if _is_subcommand(option) else self._places(neighbours, joiner):
            first, last = self._line(at, at)
            indent = self.text[first:at]
            continues = self.text[:last].endswith("\\") or self.text[:first].endswith("\\\n")
            self._splice(at, at, written + (" " if indent.strip() else " \\" * continues + f"\n{indent}"))
            return True
        if self.end is None or joiner == "=":
            return False
        subcommand = re.search(r"[\w-]+:\w+$", self.text[: self.end][-100:]) if joiner == " " else None
        at = self.end - len(subcommand[0]) if subcommand else self.end
        self._splice(at, at, f"{written} " if subcommand else f" {written}")
        return True

    def _places(self, neighbours: Iterable[str], joiner: str) -> Iterator[int]:
        for name in neighbours:
            if name.startswith("--") == (joiner == " ") and not name.isupper():
                ending = r"(?![\w.-])" if joiner == " " else "="
                found = list(re.finditer(rf"(?<!\S){re.escape(name)}{ending}", self.live))
                yield from [found[0].start()] if len(found) == 1 else []


def _is_subcommand(option: str) -> bool:
    """As in torchtitan's activation-checkpoint:full, which must come last."""
    return re.fullmatch(r"[a-z]+(-[a-z]+)+", option) is not None
