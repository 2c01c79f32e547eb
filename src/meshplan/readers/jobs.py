"""Jobs from plain data and from files of one job or many."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from meshplan.errors import InputError
from meshplan.readers.documents import parse_documents, parse_json
from meshplan.readers.job_resolver import Resolver
from meshplan.readers.text import MIB, name_of, read_text
from meshplan.spec.change import Parts
from meshplan.spec.job import Job

MAX_JOBS = 100_000
MAX_FILE_BYTES = 96 * MIB

_LINE = re.compile(r"^[ \t]*+(?!//|```)[^\s#].*", re.MULTILINE)  # neither a comment nor a Markdown fence
_ONE_LINE_OBJECT = re.compile(r'^\{ *".*\}[ \t]*$', re.MULTILINE)
_INDENTED_OBJECT = re.compile(r"^\{[ \t]*\n(?:[ \t].*+\n)*+\}?", re.MULTILINE)
_ID = re.compile(r'"id"\s*:\s*(?:"([^"\\]{0,200})"|(-?[0-9]{1,18})\s*[,}])')


@dataclass(frozen=True)
class BadJob:
    """One job of many that could not be read. The error says where it stands."""

    id: int | str | None
    error: str
    source: str = "own"  # its source.key, so that a score can count it against that source


def job_from(data: Any, *, base: Path | None = None, files: bool = True, over: Parts | None = None) -> Job:
    """A job from plain data, with the keys of `over` laid over it. Paths in the data start at `base`.

    With `files=False`, the model and the hardware must be presets or inline: no file is opened and
    nothing is fetched.
    """
    return Resolver(base, files, over).job(data)


def request_from(data: dict[str, Any], *, files: bool = True) -> dict[str, Any]:
    """The data of a search, with names and defaults as in a job. The trainer is the search's to choose."""
    return Resolver(None, files).resolved(data)


def read_job(path: Path, over: Parts | None = None) -> Job:
    """The job in a file that holds just one."""
    return only_job(read_jobs(path, over), name_of(path))


def only_job(jobs: list[Job | BadJob], name: str) -> Job:
    if len(jobs) > 1 or isinstance(jobs[0], BadJob):
        raise InputError(f"{name} holds {len(jobs):,} jobs, but one is needed. Keep one.")
    return jobs[0]


def read_jobs(path: Path, over: Parts | None = None, notes: list[str] | None = None) -> list[Job | BadJob]:
    """The jobs in a file, or in standard input for `-`."""
    text = read_text(path, limit=MAX_FILE_BYTES)
    return parse_jobs(text, name_of(path), base=path.parent, over=over, notes=notes)


def parse_jobs(
    text: str,
    name: str,
    *,
    base: Path | None = None,
    files: bool = True,
    over: Parts | None = None,
    notes: list[str] | None = None,
) -> list[Job | BadJob]:
    """One job, a list, YAML documents or JSON Lines. A bad job among many is a `BadJob`; alone, it raises.

    `notes` is told of the keys that had to follow those of `over`.
    """
    resolver, last_error = Resolver(base, files, over, notes), None
    results: list[Job | BadJob] = []
    for where, data in _entries(text, name):
        if isinstance(data, BadJob):
            results.append(data)
            continue
        try:
            results.append(resolver.job(data))
        except InputError as error:
            last_error = error.within(where)
            given = data.get("id") if isinstance(data, dict) else None
            source = data.get("source") if isinstance(data, dict) else None
            key = str(source.get("key", "own")) if isinstance(source, dict) else "own"
            results.append(BadJob(given if type(given) in (int, str) else None, str(last_error), key))
    if not results:
        raise InputError(f"{name} holds no jobs. Check that it is the right file.")
    if len(results) == 1 and isinstance(results[0], BadJob):
        raise last_error or InputError(results[0].error)
    return results


def _entries(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Where each job stands, and its data."""
    if pattern := _record_pattern(text, name):
        for line, record in _records(text, pattern, name):
            try:
                data = parse_json(record, name, line=line)
            except InputError as error:
                given = _ID.search(record)
                data = BadJob(given and (int(given[2]) if given[2] else given[1]), str(error))
            yield f"{name}, line {line}", data
        return
    documents = parse_documents(text, name)
    _check_count(sum(len(data) if isinstance(data, list) else 1 for _, data in documents), name)
    for line, data in documents:
        where = f"{name}, line {line}" if len(documents) > 1 else name
        if isinstance(data, list):
            yield from ((f"{where}, job {index}", each) for index, each in enumerate(data, 1))
        else:
            yield where, data


def _record_pattern(text: str, name: str) -> re.Pattern[str] | None:
    """What matches one job of a run of JSON objects, or None for a single document."""
    suffix, first = PurePath(name).suffix.lower(), _LINE.search(text)
    if not first or suffix in (".yaml", ".yml", ".toml") or first[0].startswith("---"):
        return None
    line, is_named = first[0].strip(), suffix in (".jsonl", ".ndjson")
    if line.startswith("[") and not line.endswith("]"):
        return None
    if line == "{":  # indented, as jq prints them
        if "\n{" in text and not _INDENTED_OBJECT.sub("", text).strip():
            return _INDENTED_OBJECT
        return _LINE if is_named and _ONE_LINE_OBJECT.search(text) else None
    if text.find("\n{", first.end()) < 0:
        return _LINE if is_named and not line.startswith("[") else None
    return _LINE if is_named or _ONE_LINE_OBJECT.search(text) else None


def _records(text: str, pattern: re.Pattern[str], name: str) -> Iterator[tuple[int, str]]:
    spans = []
    for match in pattern.finditer(text):
        spans.append(match.span())
        _check_count(len(spans), name)
    line, last = 1, 0
    for start, end in spans:
        line, last = line + text.count("\n", last, start), start
        yield line, text[start:end]


def _check_count(count: int, name: str) -> None:
    if count > MAX_JOBS:
        raise InputError(f"{name} is over the limit of {MAX_JOBS:,} jobs. Split it.")
