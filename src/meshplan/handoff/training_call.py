"""Which of a file's commands starts training, and which format reads it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from meshplan.errors import InputError
from meshplan.launch_files import foreign, programs
from meshplan.launch_files.config_format import ConfigFormat, not_found, parse_configuration
from meshplan.launch_files.options import ask_for, text_of
from meshplan.launch_files.shell.script import Call, Script, read_script
from meshplan.launch_files.shell.unknown import known_part, readable
from meshplan.readers.documents import format_of
from meshplan.readers.text import DOCUMENT_SUFFIXES
from meshplan.trainers.registry import EXPORT_TARGETS

_DOCUMENT_START = re.compile(r"""\s*(?:\{\s*"|\[\s*"[^$]|\[[a-z_.]+\]\s|---\s|[A-Za-z_][\w.-]*:\s)""")
_MOST_OPENED = 8
_SPACED_BACKSLASH = re.compile(r"\\[ \t]+\n")

File = tuple[str, str]  # a name and a text
Opener = Callable[[str], File | None]


@dataclass
class Source:
    """A launch file, as far as it can be read without knowing the trainer."""

    kind: str  # for messages, such as "script" or "YAML file"
    document: dict[Any, Any] | None
    script: Script
    notes: list[str] = field(default_factory=list)
    is_cut: bool = False  # the shell ends a command before its author meant it to


def document_in(text: str, name: str) -> dict[Any, Any] | list[Any] | None:
    """The data of a configuration file or a JSON argument list. None for a script."""
    body = re.sub(r"^[ \t]*(#|//).*", "", text, flags=re.MULTILINE)
    if PurePath(name).suffix.lower() not in DOCUMENT_SUFFIXES and (
        text.startswith("#!") or not _DOCUMENT_START.match(body)
    ):
        return None
    data = parse_configuration(text, name)
    return data if isinstance(data, dict | list) else {}


def source_of(file: File, pinned: dict[str, str], open_file: Opener, *, as_meant: bool) -> Source:
    """`as_meant` joins the lines of a command that the shell would cut short."""
    name, text = file

    def mended(code: str) -> str:
        return _SPACED_BACKSLASH.sub(lambda found: f"{found[0][1:-1]}\\\n", code) if as_meant else code

    def include(path: str) -> str | None:
        found = open_file(path)
        return found and mended(found[1])

    if name.lower().endswith(".py") or (document := document_in(text, name)) is None:
        foreign.refuse_other_code(text, name)
        script = read_script(mended(text), name, pinned=pinned, include=include)
        notes = [f"It sources {readable(path)[:200]}, which is not beside it." for path in script.unread[:5]]
        source = Source("script", None, script, notes, is_cut=bool(_SPACED_BACKSLASH.search(text)))
        if as_meant:
            notes.append(
                "As saved, the shell would cut its command short, at a space after a backslash, a comment or "
                "a missing backslash. It is priced with its lines joined. Mend that before you run it."
            )
        script.calls = _joined(source, as_meant)
        return source
    calls = [Call(1, list(map(text_of, document)) if isinstance(document, list) else [], "")]
    kind = f"{format_of(text, name)} file"
    return Source(kind, document if isinstance(document, dict) else None, Script(calls))


def _joined(source: Source, as_meant: bool) -> list[Call]:
    """Handle lines that start with --.

    In a file that only lists arguments, they belong together. After a command, they were meant to continue
    it, but the shell would not run them so: they are joined only if `as_meant`.
    """
    calls: list[Call] = []
    for call in source.script.calls:
        words = [word for word in call.words if word.strip() or not word]
        if not (calls and words[:1] and words[0].startswith("--")):
            if words:
                calls.append(replace(call, words=words))
        elif as_meant or calls[-1].words[0].startswith("--"):
            calls[-1].words.extend(words)
        elif not any("backslash" in note for note in source.notes):
            source.is_cut = True
            source.notes.append(
                f"Line {call.line}, from {readable(words[0])[:60]} on, never reaches the trainer and is not "
                "priced: the shell ends the command first. Look just above for a space after a backslash, a "
                "comment or a missing backslash."
            )
    return calls


def training_calls(source: Source, open_file: Opener) -> list[tuple[ConfigFormat, Call]]:
    """The commands that would start training, in order, each with its format. There is at least one."""
    formats = [each for trainer in EXPORT_TARGETS.values() for each in trainer.formats]
    formats.sort(key=lambda each: -each.priority)
    foreign.refuse_foreign_document(source.document or {})
    found: list[tuple[tuple[bool, ...], ConfigFormat, Call]] = []
    refusals, named = [], _configurations_named(source)
    for at, call in enumerate(source.script.calls):
        words = list(map(known_part, call.words))
        if refusal := foreign.foreign_command(words):
            refusals.append(refusal)
        elif not programs.is_other_work(words):
            document = (_document_at(named[at], source, open_file) if at in named else source.document) or {}
            if matching := next((each for each in formats if each.recognises(words, document)), None):
                found.append((_signs_of_training(matching, call, words), matching, call))
    if not found:
        raise refusals[-1] if refusals else _no_training(source, formats, open_file)
    surest = max(signs for signs, _, _ in found)
    calls = [(each, call) for signs, each, call in found if signs == surest]
    return [(each, call) for each, call in calls if call.exits == calls[0][1].exits]


def _signs_of_training(config_format: ConfigFormat, call: Call, words: list[str]) -> tuple[bool, ...]:
    """Strongest first. Of several commands that a format recognises, only those with the best signs count."""
    return (
        not call.followed,  # or else the script that it starts holds the real command
        not programs.only_evaluates(words),
        # A program that prepares the data may be given the same configuration file.
        config_format.recognises(words, {}) or programs.is_named_for_training(words),
    )


def _configurations_named(source: Source) -> dict[int, str]:
    """By the number of a call, the configuration file that it is given. Only the last few are opened."""
    paths = enumerate(programs.configuration_named(call.words) for call in source.script.calls)
    return dict([(at, path) for at, path in paths if path][-_MOST_OPENED:])


def _document_at(path: str, source: Source, open_file: Opener) -> dict[Any, Any] | None:
    """None if the file is missing or damaged. The format that needs it says which."""
    written = source.script.files
    try:
        found = (readable(path), known_part(written[path])) if path in written else open_file(path)
        data = found and parse_configuration(found[1], found[0])
    except InputError:
        return None
    return data if isinstance(data, dict) else None


def _no_training(source: Source, formats: list[ConfigFormat], open_file: Opener) -> InputError:
    words = [word for call in source.script.calls for word in call.words]
    foreign.refuse_named_documents(words, lambda path: _document_at(path, source, open_file))
    hidden = [word for word in words if word and not known_part(word)]
    if hidden and any(word.endswith(".py") for word in words):
        return ask_for("the training command", "".join(hidden[-5:]))
    for path in _configurations_named(source).values():
        if path not in source.script.files and not open_file(path):
            return not_found(path)
    return foreign.no_launch(source.kind, (each.title for each in reversed(formats)))
