"""Jobs from plain data and from files of one job or many."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError
from meshplan.readers.documents import check_version, parse_documents, parse_json
from meshplan.readers.hardware import hardware_from, load_hardware
from meshplan.readers.text import MIB, name_of, naming, read_text
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Job, Layout, Measured, Source, Stack, Workload
from meshplan.spec.model import MLA, Model, MoE
from meshplan.spec.recipe import Lora, Recipe

MAX_JOBS = 100_000
MAX_FILE_BYTES = 96 * MIB

_PARTS = (Job, Model, MoE, MLA, Cluster, Workload, Layout, Stack, Recipe, Lora, Measured, Source)
_KEYS = {key for part in _PARTS for key in part.model_fields}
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


class _Resolver:
    """Turns data into jobs, working out each distinct model and cluster once."""

    def __init__(self, base: Path | None, files: bool) -> None:
        self.base, self.files = base, files
        self.known: dict[tuple[str, str], Any] = {}

    def job(self, data: Any) -> Job:
        if not isinstance(data, dict):
            return Job.parse(data)
        _refuse_lookalikes(data)
        check_version(data, "job")
        data = _without_nulls(data)
        parts = {
            key: self._once(key, data[key], resolve)
            for key, resolve in (("model", self._model), ("cluster", self._cluster))
            if key in data
        }
        return Job.parse(data | parts | _suited_to_chip(data, parts.get("cluster")))

    def _once(self, part: str, value: Any, resolve: Callable[[Any], Any]) -> Any:
        if not isinstance(value, str | dict):
            return resolve(value)
        key = part, repr(value)
        if key not in self.known:
            try:
                self.known[key] = resolve(value)
            except InputError as error:  # kept, so that an unreachable Hub is not asked again for each job
                self.known[key] = str(error)
        if isinstance(self.known[key], str):
            raise InputError(self.known[key])
        return self.known[key]

    def _model(self, value: Any) -> Model:
        if not isinstance(value, str):
            return Model.parse(value, at="model")
        if self.files:
            from meshplan.readers.models import load_model

            return load_model(value, base=self.base)
        from meshplan.catalog.models import model_named

        return model_named(value)

    def _cluster(self, value: Any) -> Cluster:
        hardware = value.get("hardware") if isinstance(value, dict) else None
        if isinstance(hardware, dict):
            value = value | {"hardware": hardware_from(hardware, at="cluster.hardware")}
        elif isinstance(hardware, str):
            chip = load_hardware(hardware, base=self.base) if self.files else hardware.strip().lower()
            value = value | {"hardware": chip}
        cluster = Cluster.parse(value, at="cluster")
        chip_of(cluster)  # refuses an unknown name or override
        return cluster


def _without_nulls(data: dict[str, Any], depth: int = 2) -> dict[str, Any]:
    """Data frames and spreadsheets write null for a key that a row leaves out."""
    return {
        key: _without_nulls(value, depth - 1) if depth and isinstance(value, dict) else value
        for key, value in data.items()
        if value is not None or key not in _KEYS
    }


def _suited_to_chip(data: dict[str, Any], cluster: Cluster | None) -> dict[str, Any]:
    """The defaults for a chip that cannot run the usual ones."""
    if cluster is None:
        return {}
    chip, stack, workload = chip_of(cluster), data.get("stack", {}), data.get("workload")
    parts = {}
    if chip.fabric == "torus" and isinstance(stack, dict):
        parts["stack"] = {"framework": "maxtext"} | stack
    if chip.fp16_flops and not chip.bf16_flops and isinstance(workload, dict):
        parts["workload"] = {"precision": "fp16"} | workload
    return parts


def _refuse_lookalikes(data: dict[str, Any]) -> None:
    if "model" in data:
        return
    if "plans" in data:
        raise InputError("This is a list of plans, not a job. Give one plan's job: jq '.plans[0].job'.")
    if "job" in data:
        raise InputError("This holds a job under the key job. Give that part alone: jq '.job'.")
    if "model_type" in data or "architectures" in data:
        raise InputError(
            "This is a model's config, not a job. Name it as the model of a job, beside cluster and workload."
        )


def job_from(data: Any, *, base: Path | None = None, files: bool = True) -> Job:
    """A job from plain data. Paths in it start at `base`.

    With `files=False`, the model and the hardware must be presets or inline: no file is opened and
    nothing is fetched.
    """
    return _Resolver(base, files).job(data)


def read_job(path: Path) -> Job:
    """The job in a file that holds just one."""
    jobs = read_jobs(path)
    if len(jobs) > 1 or isinstance(jobs[0], BadJob):
        raise InputError(f"{name_of(path)} holds {len(jobs):,} jobs, but one is needed. Keep one.")
    return jobs[0]


def read_jobs(path: Path) -> list[Job | BadJob]:
    """The jobs in a file, or in standard input for `-`."""
    return parse_jobs(read_text(path, limit=MAX_FILE_BYTES), name_of(path), base=path.parent)


def parse_jobs(text: str, name: str, *, base: Path | None = None, files: bool = True) -> list[Job | BadJob]:
    """One job, a list, YAML documents or JSON Lines. A bad job among many is a `BadJob`; alone, it raises."""
    resolver = _Resolver(base, files)
    results: list[Job | BadJob] = []
    for where, data in _entries(text, name):
        if isinstance(data, BadJob):
            results.append(data)
            continue
        try:
            with naming(where):
                results.append(resolver.job(data))
        except InputError as error:
            given = data.get("id") if isinstance(data, dict) else None
            source = data.get("source") if isinstance(data, dict) else None
            key = str(source.get("key", "own")) if isinstance(source, dict) else "own"
            results.append(BadJob(given if type(given) in (int, str) else None, str(error), key))
    if not results:
        raise InputError(f"{name} holds no jobs. Check that it is the right file.")
    if len(results) == 1 and isinstance(results[0], BadJob):
        raise InputError(results[0].error)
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
