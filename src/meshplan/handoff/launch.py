"""From a launch script, an argument list or a trainer's configuration to a job."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import isfile
from pathlib import Path, PurePath
from typing import Any

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError
from meshplan.handoff.missing import with_all_questions
from meshplan.handoff.note import find_note, with_hints
from meshplan.handoff.reading_job import cluster_of, job_of, unsized
from meshplan.handoff.training_call import DOCUMENT_SUFFIXES, File, Opener, Source, source_of, training_calls
from meshplan.launch_files.config_format import ConfigFormat, Given, Invocation
from meshplan.launch_files.launchers import launch_size
from meshplan.launch_files.options import Options, ask_for
from meshplan.launch_files.shell.script import Call, Script
from meshplan.launch_files.shell.unknown import doubts, is_unknown, names_in, readable
from meshplan.readers.text import MIB, name_of, read_text
from meshplan.spec.job import Job
from meshplan.trainers.registry import EXPORT_TARGETS, trainer_of_framework

MAX_BYTES = MIB // 2
_INCIDENTAL = re.compile(r"PATH|DIR|ADDR|PORT|RANK|CUDA|NCCL|WANDB")


@dataclass(frozen=True)
class Origin:
    """What a launch was read from, so that it can be edited and read again."""

    files: tuple[File, ...]  # the launch file, then those that it names
    open_file: Opener
    given: Given
    script: Script
    call: Call


@dataclass(frozen=True)
class Launch:
    dialect: ConfigFormat
    job: Job
    options: Options
    states_model: bool
    notes: tuple[str, ...]
    trainer: str | None  # whose layouts are open to it; None for a fork, which has its own
    unread: dict[str, str]  # by key, the options that may change time or memory and are not modelled
    unseen: tuple[str, ...]  # parts of the script that may hold further options
    origin: Origin

    @property
    def unmodelled(self) -> tuple[str, ...]:
        return tuple(self.unread.values())

    def edited(self, texts: Mapping[File, str]) -> "Launch":
        """What would be read if these files had these texts."""

        def open_file(path: str) -> File | None:
            found = self.origin.open_file(path)
            return found and (found[0], texts.get(found, found[1]))

        name, text = self.origin.files[0]
        return _Reader((name, texts.get((name, text), text)), open_file).launch(self.origin.given)


def read_launch(path: Path, given: Given) -> Launch:
    def open_nearby(wanted: str) -> File | None:
        """Scripts are often read away from their cluster, so try ever shorter ends of the path."""
        # Shell code from elsewhere on this machine sets up tools, not the run.
        foreign = wanted.startswith("/") and not wanted.endswith(DOCUMENT_SUFFIXES)
        whole = [] if foreign or is_unknown(wanted) else [path.parent / wanted, Path(wanted)]
        parts = PurePath(wanted.rpartition("\0")[2].lstrip("/")).parts[-8:]
        # A path with folders may start at the root of the repository that holds this file.
        above = [each.joinpath(*parts) for each in path.absolute().parents[1:6] if parts[1:] and not foreign]
        shortest = 2 if parts[1:] and parts[-1] == "config.json" else 1  # its folder tells which model it is
        ends = [path.parent.joinpath(*parts[at:]) for at in range(len(parts) - shortest + 1)]
        for place in whole + ends[:1] + above + ends[1:]:
            if isfile(place):
                return place.name, read_text(place, limit=MAX_BYTES)
        return None

    return parse_launch(read_text(path, limit=MAX_BYTES), name_of(path), given, open_nearby)


def parse_launch(text: str, name: str, given: Given, open_file: Opener = lambda path: None) -> Launch:
    """`open_file` gives the name and text of a file that this one names, if it is at hand."""
    reader = _Reader((name, text), open_file)
    source = reader.source(given, as_meant=False)  # a fault of syntax names its own file and line
    try:
        return reader.launch(given)
    except InputError as error:
        unknown = names_in("".join(word for call in source.script.calls for word in call.words))
        raise with_all_questions(error, given, reader.launch, unknown).within(name) from None


class _Environment(dict[str, str]):
    """A program's variables. It records which of them a format asks for."""

    def __init__(self, values: Mapping[str, str], consulted: set[str]) -> None:
        super().__init__(values)
        self.consulted = consulted

    def get(self, name: str, default: Any = None) -> Any:
        self.consulted.add(name)
        return super().get(name, default)


class _Reader:
    def __init__(self, file: File, open_file: Opener) -> None:
        self.file, self.open_file = file, open_file
        self._opened = {file: None}
        self._sources: dict[object, Source] = {}

    def _open(self, path: str) -> File | None:
        if found := self.open_file(path):
            self._opened[found] = None
        return found

    def source(self, given: Given, *, as_meant: bool) -> Source:
        key = tuple(given.variables.items()), as_meant
        if key not in self._sources:
            self._sources[key] = source_of(self.file, dict(given.variables), self._open, as_meant=as_meant)
        return self._sources[key]

    def launch(self, given: Given) -> Launch:
        """As the shell would run it. If that is no whole launch, as its author meant it."""
        source = self.source(given, as_meant=False)
        try:
            return self._last_call(source, given)
        except InputError:
            if not source.is_cut:
                raise
        return self._last_call(self.source(given, as_meant=True), given)

    def _last_call(self, source: Source, given: Given) -> Launch:
        *earlier, (dialect, call) = training_calls(source, self._open)
        launch = self._read(source, dialect, call, given)
        if unused := sorted(set(given.variables) - source.script.consulted):
            raise InputError(f"--set {unused[0][:60]} has no effect: the script does not use that variable.")
        rivals = [each for each in earlier if each[1].words != call.words]
        for other, rival in (rivals[:2] + rivals[2:][-2:]) * bool(call.doubt):
            with suppress(InputError):
                if self._read(source, other, rival, given).job != launch.job:
                    break
        else:
            note = f"It starts training {len(rivals) + 1} times. This is the last, on line {call.line}."
            return replace(launch, notes=(note, *launch.notes)) if rivals else launch
        if names_in(doubt := doubts(call.doubt, rival.doubt)):
            raise ask_for("which of its jobs is meant", doubt)
        branch = f"the branch that starts training: line {call.line} was read, and not line {rival.line}"
        return replace(launch, unseen=(*launch.unseen, branch))

    def _read(self, source: Source, dialect: ConfigFormat, call: Call, given: Given) -> Launch:
        script, notes, opened = source.script, list(source.notes), list[str]()

        def open_named(path: str) -> File | None:
            opened.append(path)
            return (readable(path), script.files[path]) if path in script.files else self._open(path)

        note = next(filter(None, (find_note(text) for _, text in self._opened)), {})
        unset = [f"${each[:40]}" for each in script.assumed_unset if not _INCIDENTAL.search(each[:100])]
        if unset and not note:
            notes.append(
                f"It was read with these unset, so their defaults apply: {', '.join(unset[:12])}. See --set."
            )
        values = {name: " ".join(words) for name, words in call.environment.items()} | dict(given.variables)
        variables = _Environment(values, script.consulted)
        chips, each = launch_size(
            [*call.outer, call.words], variables, lambda path: (open_named(path) or ("", None))[1], notes
        )
        cluster = cluster_of(given, note, chips, each, notes)
        known = unsized(cluster)
        invocation = Invocation(
            words=call.words,
            document=source.document,
            variables=variables,
            open=open_named,
            given=given,
            chip=chip_of(known),
            chips=known.chips if "chips" in cluster else chips,
            slices=known.slices,
            outer=call.outer,
        )
        reading = dialect.read(invocation)
        job = with_hints(job_of(dialect, reading, given, note, cluster, notes), note)
        holders = list(dict.fromkeys(readable(word)[:200] for word in reading.options.unresolved))[:20]
        if holders:
            notes.append(
                f"Taken to hold no options, as the script does not give them: {', '.join(holders)}. "
                "Give a variable with --set NAME=VALUE, or --set NAME= if it is empty. Write out a $(…)."
            )
        edits = {f"its own edits to {readable(path)[:200]}" for path in script.rewritten if path in opened}
        return Launch(
            dialect=dialect,
            job=job,
            options=reading.options,
            states_model=bool(reading.model),
            notes=(*notes, *reading.notes),
            trainer=_trainer_of(dialect, job),
            unread=reading.options.unread(dialect.harmless),
            unseen=(*holders, *sorted(edits)),
            origin=Origin(tuple(self._opened), self.open_file, given, script, call),
        )


def _trainer_of(dialect: ConfigFormat, job: Job) -> str | None:
    """Forks of Megatron, which run on DeepSpeed or add LoRA, do not follow Megatron's rules."""
    trainer = trainer_of_framework(job.stack.framework)
    is_changed = trainer != "megatron" or job.recipe.lora is not None
    is_fork = is_changed and dialect in EXPORT_TARGETS["megatron"].formats
    return trainer if trainer in EXPORT_TARGETS and not is_fork else None
