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
from meshplan.handoff.comment import find_comment, with_comment
from meshplan.handoff.open_inputs import with_all_questions
from meshplan.handoff.reading_job import cluster_of, job_of, unsized
from meshplan.handoff.training_call import File, Opener, Source, source_of, training_calls
from meshplan.launch_files.config_format import ConfigFormat, Given, Invocation
from meshplan.launch_files.launchers import launch_size
from meshplan.launch_files.options import Options, ask_for
from meshplan.launch_files.shell.script import Call, Script
from meshplan.launch_files.shell.unknown import is_unknown, names_in, readable, unknown_parts
from meshplan.readers.text import DOCUMENT_SUFFIXES, MIB, name_of, read_text
from meshplan.spec.job import Job
from meshplan.trainers.registry import EXPORT_TARGETS, trainer_of_framework

MAX_BYTES = MIB // 2
_INCIDENTAL = re.compile(r"PATH|DIR|ADDR|PORT|RANK|CUDA|NCCL|WANDB")  # variables that are not worth a note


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
    config_format: ConfigFormat
    job: Job
    options: Options
    states_model: bool  # the files give the model's shape
    notes: tuple[str, ...]
    trainer: str | None  # the trainer to search for advice; None for a fork, whose rules we do not know
    unread: dict[str, str]  # options that are not modelled and may change time or memory: key and text
    unseen: tuple[str, ...]  # parts of the script that could not be read, and may hold more options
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
        """Find a file that the launch names.

        A script is often checked away from its cluster, where its paths do not exist. So for /a/b/ds.json
        this also tries a/b/ds.json, b/ds.json and ds.json, beside the script.
        """
        # A script at an absolute path, such as /opt/conda/etc/conda.sh, sets up tools and is not followed.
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
    source = reader.source(given, as_meant=False)  # first, as a syntax error already names its file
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
        """Read it as the shell would run it. If a broken line makes that fail, join the lines and retry."""
        source = self.source(given, as_meant=False)
        try:
            return self._last_call(source, given)
        except InputError:
            if not source.is_cut:
                raise
        return self._last_call(self.source(given, as_meant=True), given)

    def _last_call(self, source: Source, given: Given) -> Launch:
        """Read the last training command, unless it is unknown which of several would run."""
        *earlier, (config_format, call) = training_calls(source, self._open)
        launch = self._read(source, config_format, call, given)
        if unused := sorted(set(given.variables) - source.script.consulted):
            raise InputError(f"--set {unused[0][:60]} has no effect: the script does not use that variable.")
        others = [each for each in earlier if each[1].words != call.words]
        rival = self._other_job(source, others, given, launch.job) if call.doubt else None
        if rival is None:
            note = f"It starts training {len(others) + 1} times. This is the last, on line {call.line}."
            return replace(launch, notes=(note, *launch.notes)) if others else launch
        if names_in(doubt := unknown_parts(call.doubt, rival.doubt)):
            raise ask_for("which of its jobs is meant", doubt)
        branch = f"the branch that starts training: line {call.line} was read, and not line {rival.line}"
        return replace(launch, unseen=(*launch.unseen, branch))

    def _other_job(
        self, source: Source, calls: list[tuple[ConfigFormat, Call]], given: Given, job: Job
    ) -> Call | None:
        """A call that trains something other than `job`. Of many, only the first and last two are read."""
        for config_format, call in calls[:2] + calls[2:][-2:]:
            with suppress(InputError):
                if self._read(source, config_format, call, given).job != job:
                    return call
        return None

    def _read(self, source: Source, config_format: ConfigFormat, call: Call, given: Given) -> Launch:
        script, notes, opened = source.script, list(source.notes), list[str]()

        def open_named(path: str) -> File | None:
            opened.append(path)
            return (readable(path), script.files[path]) if path in script.files else self._open(path)

        comment = next(filter(None, (find_comment(text) for _, text in self._opened)), {})
        unset = [f"${each[:40]}" for each in script.assumed_unset if not _INCIDENTAL.search(each[:100])]
        if unset and not comment:
            notes.append(
                f"These variables were taken to be unset, so their defaults apply: {', '.join(unset[:12])}. "
                "Give other values with --set."
            )
        values = {name: " ".join(words) for name, words in call.environment.items()} | dict(given.variables)
        variables = _Environment(values, script.consulted)
        chips, each = launch_size(
            [*call.outer, call.words], variables, lambda path: (open_named(path) or ("", None))[1], notes
        )
        cluster = cluster_of(given, comment, chips, each, notes)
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
        reading = config_format.read(invocation)
        job = with_comment(job_of(config_format, reading, given, comment, cluster, notes), comment)
        holders = list(dict.fromkeys(readable(word)[:200] for word in reading.options.unresolved))[:20]
        if holders:
            notes.append(
                f"The script does not give {', '.join(holders)}, which may hold more options. Pass "
                "--set NAME=VALUE for a variable (--set NAME= if it is empty), and write out a $(…)."
            )
        edits = {f"its own edits to {readable(path)[:200]}" for path in script.rewritten if path in opened}
        return Launch(
            config_format=config_format,
            job=job,
            options=reading.options,
            states_model=bool(reading.model),
            notes=(*notes, *reading.notes),
            trainer=_trainer_of(config_format, job),
            unread=reading.options.unread(config_format.harmless),
            unseen=(*holders, *sorted(edits)),
            origin=Origin(tuple(self._opened), self.open_file, given, script, call),
        )


def _trainer_of(config_format: ConfigFormat, job: Job) -> str | None:
    """Forks of Megatron, which run on DeepSpeed or add LoRA, do not follow Megatron's rules."""
    trainer = trainer_of_framework(job.stack.framework)
    is_changed = trainer != "megatron" or job.recipe.lora is not None
    is_fork = is_changed and config_format.trainer == "megatron"
    return trainer if trainer in EXPORT_TARGETS and not is_fork else None
