"""The interface between a trainer's folder and `export` and `check`."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from meshplan.errors import InputError, shown
from meshplan.launch_files.options import Options, Settings, ask_for
from meshplan.launch_files.programs import program_at
from meshplan.launch_files.shell.unknown import is_unknown, readable, unknown_parts
from meshplan.readers.documents import parse_document
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Job
from meshplan.spec.model import Model

_STRING_OR_SLACK = re.compile(r"""("(?:[^"\\\n]|\\.)*+"?)|(?://|#).*|,(?=(?:\s|(?://|#).*+)*+[]}])""")
_PLAIN_ENTRY = re.compile(r"""[ \t]*["']?[\w.-]+["']?: [^\[{]*""")  # a key and one value
_NUL_STAND_IN = "\u2400"  # no parser takes the NUL that marks an unknown value


@dataclass(frozen=True)
class Draft:
    """What a trainer contributes to an export. `handoff/script_text.py` makes launch.sh of it."""

    command: list[str]  # shell code: the training command, one line per item
    prelude: list[str] = field(default_factory=list)  # shell code to run before it
    environment: Settings = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # name and text; the command finds them in $HERE
    supply: dict[str, str] = field(default_factory=dict)  # variables for the user to set, and their meanings
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Given:
    """The values that the user gave as flags of `check`. They win over the file."""

    model: Model | None = None
    vocab: int | None = None
    cluster: Mapping[str, Any] = field(default_factory=dict)  # keys of `Cluster`
    seq_len: int | None = None
    batch: int | None = None
    micro_batch: int | None = None
    precision: str | None = None
    recompute: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    recipe: Mapping[str, Any] = field(default_factory=dict)  # keys of `Recipe`
    document_len: int | None = None


@dataclass(frozen=True)
class Invocation:
    """The input of a reader: a training command in `words`, or a configuration file in `document`."""

    words: list[str]
    document: dict[Any, Any] | None
    variables: Mapping[str, str]
    open: Callable[[str], tuple[str, str] | None]  # the name and text of a file that it names
    given: Given
    chip: Hardware
    chips: int | InputError  # the error to raise if the launcher does not give the number
    slices: int | None
    outer: tuple[list[str], ...] = ()  # the commands that it runs under, such as srun or xpk

    def open_document(self, path: str) -> dict[Any, Any]:
        found = self.open(path)
        if found is None:
            raise not_found(path)
        name, text = found
        document = _parse_with_unknowns(text, name) if is_unknown(text) else parse_configuration(text, name)
        if not isinstance(document, dict):
            raise InputError(f"{name} should hold keys and values. Check that it is the right file.")
        return document

    @property
    def program(self) -> str:
        """The Python script or module that is started. Empty for a bare list of arguments."""
        at = program_at(self.words)
        return "" if at is None else self.words[at]

    @property
    def arguments(self) -> list[str]:
        """The words after the program."""
        at = program_at(self.words)
        return self.words if at is None else self.words[at + 1 :]

    def chip_count(self, implied: int | None = None) -> int:
        """The launcher's number, or else `implied`, which the trainer's own options may give."""
        if isinstance(self.chips, int):
            return self.chips
        if implied is None:
            raise self.chips
        return implied


@dataclass(frozen=True)
class Reading:
    """The output of a reader. Each dictionary holds keys of that section of a job file."""

    model: Model | None
    cluster: dict[str, Any]
    workload: dict[str, Any]
    layout: dict[str, Any]
    stack: dict[str, Any]
    options: Options
    notes: list[str] = field(default_factory=list)
    recipe: dict[str, Any] = field(default_factory=dict)


_NOTHING = re.compile(r"(?!)")


@dataclass(frozen=True)
class ConfigFormat:
    """One kind of file that starts a trainer, and how to read it.

    The four patterns sort the options that `read` does not ask for. They are matched against each option's
    `key_of`. An option that matches none of them is unknown, and then `check` gives no verdict.
    """

    title: str
    trainer: str
    recognises: Callable[[list[str], dict[Any, Any]], bool]  # given a command's words and its document
    read: Callable[[Invocation], Reading]
    # For advice: the options that would set this job's layout and recipe, spelled to suit the file's options.
    settings_for: Callable[[Job, Options], Settings]
    harmless: re.Pattern[str]  # options without effect on time or memory
    speed_only: re.Pattern[str] = _NOTHING  # not modelled, but they leave memory alone
    saves_memory: re.Pattern[str] = _NOTHING  # not modelled, and they can only lower it
    costs_memory: re.Pattern[str] = _NOTHING  # not modelled, and they can only raise it
    priority: int = 0  # of the formats that recognise a file, the highest reads it
    follows_rules: bool = True  # False for a wrapper that can run jobs which the trainer's rules refuse


@dataclass(frozen=True)
class Exporter:
    """How to write one trainer's files."""

    lacks: Callable[[Model, int | None], list[str]]  # the parts of a model it cannot build, given seq_len
    write: Callable[[Job], Draft]  # every key of the job's recipe has a value
    # Where several values of a key give the same run, it replaces them with one, to compare as equal.
    # It takes and returns the dictionary of `handoff.meaning.meaning_of`.
    canonical: Callable[[Job, dict[str, Any]], dict[str, Any]] = lambda job, meaning: meaning


def not_found(path: str) -> InputError:
    return InputError(
        f"it names the configuration {shown(readable(path), 200)}, which was not found. "
        "Put that file beside this one, or check that file itself."
    )


def without_json_comments(text: str) -> str:
    """Comments and trailing commas become spaces, so that all else keeps its place."""
    return _STRING_OR_SLACK.sub(lambda found: found[1] or " " * len(found[0]), text)


def parse_configuration(text: str, name: str) -> Any:
    if re.search(r'"(zero_optimization|train_\w*batch_size\w*)"', text):
        # DeepSpeed's own reader takes comments and trailing commas, so people's files have them.
        text = without_json_comments(text)
    return parse_document(text, name)


def _parse_with_unknowns(text: str, name: str) -> Any:
    """Parse a here-document in which values such as `output_dir: $OUT` are unknown.

    They are asked for only if a reader needs them. An unknown part outside a value could be any keys.
    """

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restored(each) for key, each in value.items()}
        return value.replace(_NUL_STAND_IN, "\0") if isinstance(value, str) else value

    if all(_PLAIN_ENTRY.fullmatch(line) for line in text.split("\n") if is_unknown(line)):
        with suppress(InputError):
            return restored(parse_configuration(text.replace("\0", _NUL_STAND_IN), name))
    raise ask_for(name, unknown_parts(text))


def data_parallel(chips: int, replica: int) -> int:
    """dp, where `replica` is the number of chips that hold one copy of the model."""
    if chips % replica:
        raise InputError(
            f"one replica takes {replica} chips, which does not divide the {chips} of the launch. "
            "Pass --chips with the real number."
        )
    return chips // replica


def batch_of(options: Options, name: str, given: Given, otherwise: int) -> int:
    options.accept(name)
    return given.batch or max(options.whole(name, least=-1, flag="--batch") or 0, 0) or otherwise  # -1: unset
