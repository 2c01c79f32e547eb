"""From a launch script, an argument list or a trainer's configuration to a job."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from os.path import isfile
from pathlib import Path, PurePath
from typing import Any

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError
from meshplan.handoff.note import Note, find_note, with_hints
from meshplan.launch_files.config_format import ConfigFormat, Given, Invocation, Reading, parse_configuration
from meshplan.launch_files.launchers import launch_size, slurm_environment
from meshplan.launch_files.models import preset_like, shape_of
from meshplan.launch_files.options import Options, ask_for, text_of
from meshplan.launch_files.shell.script import Call, Script, read_script
from meshplan.launch_files.shell.unknown import is_unknown, known_part, readable
from meshplan.readers.text import MIB, name_of, naming, read_text
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.trainers.registry import EXPORT_TARGETS, trainer_of_framework

MAX_BYTES = MIB // 2
_DOCUMENT_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
_DOCUMENT_START = re.compile(r"""\s*(?:\{\s*"|\[\s*"[^$]|\[[a-z_.]+\]\s|---\s|[A-Za-z_][\w.-]*:\s)""")
_INCIDENTAL = re.compile(r"PATH|DIR|ADDR|PORT|RANK|CUDA|NCCL|WANDB")
_KINDS = (
    "a Megatron script or argument list, a torchtitan command, a DeepSpeed JSON, an Accelerate YAML, "
    "or a MaxText command or YAML"
)

Opener = Callable[[str], tuple[str, str] | None]


@dataclass(frozen=True)
class Launch:
    dialect: ConfigFormat
    job: Job
    options: Options
    states_model: bool
    unmodelled: tuple[str, ...]
    notes: tuple[str, ...]


def read_launch(path: Path, given: Given) -> Launch:
    def open_nearby(wanted: str) -> tuple[str, str] | None:
        """Scripts are often read away from their cluster, so try ever shorter ends of the path."""
        # Shell code from elsewhere on this machine sets up tools, not the run.
        foreign = wanted.startswith("/") and not wanted.endswith(_DOCUMENT_SUFFIXES)
        whole = [] if foreign or is_unknown(wanted) else [path.parent / wanted, Path(wanted)]
        parts = PurePath(wanted.rpartition("\0")[2].lstrip("/")).parts[-8:]
        for place in whole + [path.parent.joinpath(*parts[at:]) for at in range(len(parts))]:
            if isfile(place):
                return place.name, read_text(place, limit=MAX_BYTES)
        return None

    return parse_launch(read_text(path, limit=MAX_BYTES), name_of(path), given, open_nearby)


def parse_launch(text: str, name: str, given: Given, open_file: Opener = lambda path: None) -> Launch:
    """`open_file` gives the name and text of a file that this one names, if it is at hand."""
    texts, notes = [text], list[str]()

    def include(path: str) -> str | None:
        found = open_file(path)
        texts.extend(found[1:] if found else ())
        return found and found[1]

    document = _document(text, name)
    if document is None:
        environment = slurm_environment(text)
        script = read_script(text, name, environment=environment, pinned=given.variables, include=include)
        notes += [f"It sources {readable(path)[:200]}, which is not beside it." for path in script.unread[:5]]
    else:
        script = Script([Call(1, list(map(text_of, document)), "")] if isinstance(document, list) else [])

    def open_named(path: str) -> tuple[str, str] | None:
        return (readable(path), script.files[path]) if path in script.files else open_file(path)

    with naming(name):
        if unused := sorted(set(given.variables) - script.consulted):
            raise InputError(f"--set {unused[0][:60]} has no effect: the script does not use that variable.")
        calls = _joined(script.calls, notes)
        dialect, at = _training_call(calls, document if isinstance(document, dict) else {}, notes)
        commands = [call.words for call in calls[: at + 1] if call.line == calls[at].line or at == 0]
        note = next(filter(None, map(find_note, texts)), {})
        unset = [f"${each[:40]}" for each in script.assumed_unset if not _INCIDENTAL.search(each[:100])]
        if unset and not note:
            notes.append(
                f"It was read with these unset, so their defaults apply: {', '.join(unset[:12])}. See --set."
            )
        chips, each = launch_size(text, commands, script.variables)
        cluster = _cluster(given, note, chips, each, notes)
        known = _unsized(cluster)
        invocation = Invocation(
            words=commands[-1] if commands else [],
            document=document if isinstance(document, dict) else None,
            variables=script.variables,
            open=open_named,
            given=given,
            chip=chip_of(known),
            chips=known.chips if "chips" in cluster else chips,
            slices=known.slices,
        )
        reading = dialect.read(invocation)
        job = with_hints(_job(dialect, reading, given, note, cluster, notes), note)
    harmless = dialect.harmless  # Accelerate may hand the job on to DeepSpeed
    if (trainer := trainer_of_framework(job.stack.framework)) != dialect.trainer:
        dialect = EXPORT_TARGETS[trainer].formats[0]
    if reading.options.unresolved:
        holders = readable(", ".join(dict.fromkeys(reading.options.unresolved)))[:200]
        notes.append(f"Taken to hold no options, as the script does not give them: {holders}. See --set.")
    unmodelled = tuple(reading.options.unasked(harmless, dialect.harmless))
    return Launch(dialect, job, reading.options, bool(reading.model), unmodelled, (*notes, *reading.notes))


def _document(text: str, name: str) -> dict[Any, Any] | list[Any] | None:
    """The data of a configuration file or a JSON argument list. None for a script."""
    body = re.sub(r"^[ \t]*(#|//).*", "", text, flags=re.MULTILINE)
    if PurePath(name).suffix.lower() not in _DOCUMENT_SUFFIXES and (
        text.startswith("#!") or not _DOCUMENT_START.match(body)
    ):
        return None
    data = parse_configuration(text, name)
    return data if isinstance(data, dict | list) else {}


def _joined(calls: list[Call], notes: list[str]) -> list[Call]:
    """Lines that start with an option belong to the command above them."""
    joined: list[Call] = []
    for call in calls:
        if not (joined and call.words[:1] and call.words[0].startswith("--")):
            joined.append(call)
            continue
        if not joined[-1].words[0].startswith("--") and not any("backslash" in note for note in notes):
            notes.append(
                f"Line {call.line} was read as part of the command above it, but the shell would end that "
                "command first. Look for a comment or a missing backslash just above."
            )
        joined[-1].words.extend(call.words)
    return joined


def _training_call(calls: list[Call], document: dict[Any, Any], notes: list[str]) -> tuple[ConfigFormat, int]:
    found = []
    formats = [each for trainer in EXPORT_TARGETS.values() for each in trainer.formats]
    formats.sort(key=lambda each: -each.priority)
    for at, words in enumerate([call.words for call in calls] or [[]]):
        plain = list(map(known_part, words))
        found += [(dialect, at) for dialect in formats if dialect.recognises(plain, document)][:1]
    if not found:
        hidden = [word for call in calls for word in call.words if word and not known_part(word)]
        if hidden and any(word.endswith(".py") for call in calls for word in call.words):
            raise ask_for("the training command", "".join(hidden[-5:]))
        is_job = " It is a job: use meshplan estimate." if {"model", "cluster"} <= set(document) else ""
        raise InputError(f"no training launch was found. Give {_KINDS}.{is_job}")
    if len(found) > 1 and len(lines := {calls[at].line for _, at in found}) > 1:
        notes.append(
            f"It starts training on {len(lines)} lines. This is the last, line {calls[found[-1][1]].line}."
        )
    return found[-1]


def _unsized(cluster: dict[str, Any]) -> Cluster:
    """The cluster before its size is known, for the figures of its chip."""
    return Cluster.parse({"chips": cluster.get("slices") or 1} | cluster, at="cluster")


def _cluster(given: Given, note: Note, chips: object, each: int | None, notes: list[str]) -> dict[str, Any]:
    noted: dict[str, Any] = note.get("cluster", {})
    if given.cluster.get("hardware", noted.get("hardware")) != noted.get("hardware"):
        noted = {}
    cluster = noted | dict(given.cluster)
    if "hardware" not in cluster:
        raise InputError("it does not say which hardware it runs on. Pass --hardware, as in --hardware h100.")
    domain = chip_of(_unsized(cluster)).scale_up_domain
    total = cluster.get("chips", chips)
    if each and not noted and domain <= 16 and each != domain and isinstance(total, int) and total > each > 1:
        cluster.setdefault("chips_per_node", each)
    if isinstance(chips, int) and total != chips:
        notes.append(f"Its launcher starts {chips} processes; it is priced on {total} chips, as asked.")
    return cluster


def _job(
    dialect: ConfigFormat,
    reading: Reading,
    given: Given,
    note: Note,
    cluster: dict[str, Any],
    notes: list[str],
) -> Job:
    model = (
        given.model or reading.model or (Model.parse(note["shape"], at="model") if "shape" in note else None)
    )
    if model is None:
        raise InputError("it does not give the model's shape. Pass --model, with a preset or a config.json.")
    if reading.model and shape_of(model) != shape_of(reading.model):
        notes.append("--model differs from the shape in the file, and is priced in its place.")
    if model.name == "model" and not note and (preset := preset_like(model)):
        model = model.model_copy(update={"name": preset.name, "family": preset.family})
    if given.vocab:
        model = Model.parse(model.to_dict() | {"vocab": given.vocab}, at="model")
    workload = reading.workload | ({"precision": given.precision} if given.precision else {})
    workload |= {"document_len": given.document_len} if given.document_len else {}
    layout = reading.layout | ({"recompute": given.recompute} if given.recompute else {})
    if model.moe is None:
        layout = layout | {"etp": 1}
    return Job.parse(
        {
            "model": model,
            "cluster": cluster | reading.cluster,
            "workload": workload,
            "layout": layout,
            "stack": {"framework": EXPORT_TARGETS[dialect.trainer].framework} | reading.stack,
            "recipe": reading.recipe | dict(given.recipe),
        }
    )
