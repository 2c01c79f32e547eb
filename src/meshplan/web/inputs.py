"""The files that are chosen, pasted or dropped on the page, told apart by what they hold."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal

from pydantic import Field

from meshplan.catalog.hardware import hardware_names
from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_job
from meshplan.formatting import count
from meshplan.handoff.check import undecided_by
from meshplan.handoff.launch import MAX_BYTES
from meshplan.handoff.training_call import source_of, training_calls
from meshplan.readers.documents import parse_document
from meshplan.readers.hardware import hardware_from
from meshplan.readers.jobs import job_from
from meshplan.readers.logs import LogReading, read_whole_log
from meshplan.readers.losses import parse_losses
from meshplan.readers.models import model_from_config
from meshplan.readers.profiles import parse_profile
from meshplan.readers.stream import Text
from meshplan.readers.text import DOCUMENT_SUFFIXES, SCRIPT_SUFFIXES, naming
from meshplan.spec.law import Law
from meshplan.spec.model import Model
from meshplan.web import launch
from meshplan.web.job_state import hardware_state, job_state
from meshplan.web.uploads import Upload

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods")
_LOG_SUFFIXES = (".log", ".out", ".err", ".gz")
_SAYS_NOTHING = ("config", "pasted text")  # file names that every model would share


class Offered(Upload):
    page: dict[str, Any] = Field(default_factory=dict)  # a `LaunchQuestion`, if the page's state is valid


@dataclass(frozen=True)
class Opened:
    """`state` is the keys that the file sets. A file of the last four kinds stays with the page.

    A `beside` file is one that the opened launch file names, such as a DeepSpeed configuration.
    """

    kind: Literal["settings", "job", "launch", "beside", "log", "losses"]
    state: dict[str, Any] = field(default_factory=dict)


def _model(document: Any, stem: str) -> Model:
    model = model_from_config(document, stem)
    if model.name not in _SAYS_NOTHING:
        return model
    family = document.get("model_type") or "model"
    return model.model_copy(update={"name": f"{family}-{count(model.params).lower()}"})


def _as_document(file: Offered) -> Opened:
    """A job, a profile, a chip, a law or a config.json."""
    document, stem = parse_document(file.text, file.name), PurePath(file.name).stem
    keys = set(document) if isinstance(document, dict) else set()
    if "hardware" in keys and keys & {"figures", "links", "runs"}:
        profile = parse_profile(file.text, file.name)
        chip = {"hardware": profile.hardware} if profile.hardware in hardware_names() else {}
        return Opened("settings", {"profile": profile, **chip})
    with naming(file.name):
        if "phases" in keys:
            raise InputError("The page shows one job at a time. Give a file of phases to `meshplan plan`.")
        if {"model", "cluster"} <= keys:
            return Opened("job", job_state(job_from(document, files=False)))
        if keys & {"base", "hbm_bytes"}:
            return Opened("settings", {"hardware": hardware_state(hardware_from(document, name=stem))})
        if {"alpha", "beta"} <= keys:
            law = {"name": stem} | Law.parse(document).to_file()
            return Opened("settings", {"budget.law": law, "view": "budget"})
        return Opened("settings", {"model": _model(document, stem)})


def _check_is_a_launch(file: Offered) -> None:
    """It is one if it starts a trainer, or if only an unset variable keeps us from telling."""
    try:
        source = source_of((file.name, file.text), {}, lambda path: None, as_meant=True)
        training_calls(source, lambda path: None)
    except InputError as error:
        if not (error.field or "").startswith("variables."):
            raise (error if str(error).startswith(file.name) else error.within(file.name)) from None


def _as_launch(file: Offered) -> Opened:
    """A launch that cannot be estimated yet is still kept, and its card says what it lacks."""
    if len(file.data) > MAX_BYTES:
        raise InputError(f"{file.name} is too long for a launch file, and is no log or table of losses.")
    try:
        asked = launch.LaunchQuestion.parse(file.page | {"beside": (), "variables": "", "vocab": None})
        found = launch.read(asked, file, own_hardware=True)[0]
        undecided = bool(undecided_by(found, estimate_job(found.job, asked.profile)))
        return Opened("launch", job_state(found.job, undecided=undecided))
    except InputError:
        _check_is_a_launch(file)
    return Opened("launch", {"view": "plan"})


def _as_log(file: Offered) -> Opened:
    log = read_whole_log(Text(file.name, file.data), None)
    if not (isinstance(log.timing, LogReading) or log.out_of_memory or log.clues.names_a_cause):
        raise InputError(str(log.timing))
    return Opened("log", {"view": "plan"})


def _as_losses(file: Offered) -> Opened:
    parse_losses(file.data, file.name)
    return Opened("losses", {"view": "budget"})


def _readers(file: Offered) -> list[Callable[[Offered], Opened]]:
    """The likeliest first. If none can read the file, the first one's reason is given."""
    suffix, start = PurePath(file.name).suffix.lower(), file.data.lstrip(b"\xef\xbb\xbf \t\r\n")
    if suffix in (*SCRIPT_SUFFIXES, ".py") or start.startswith(b"#!"):
        return [_as_launch]
    if suffix in (*DOCUMENT_SUFFIXES, ".jsonl") or start.startswith(b"{"):
        return [_as_document, _as_launch, _as_losses, _as_log]
    return [_as_log, _as_launch, _as_losses, _as_document]


def _is_named_by_the_launch(file: Offered) -> bool:
    opened = file.page.get("launch") and Upload.parse(file.page["launch"])
    is_other = opened and file.name not in (opened.name, "pasted text")
    return bool(opened and is_other and not file.name.endswith(_LOG_SUFFIXES) and file.name in opened.text)


def open_file(file: Offered) -> Opened:
    suffix = PurePath(file.name).suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        return Opened("losses", {"view": "budget"})
    if suffix in _LOG_SUFFIXES:
        return Opened("log", {"view": "plan"})
    if _is_named_by_the_launch(file):
        return Opened("beside", {"view": "plan"})
    reasons = []
    for reader in _readers(file):
        try:
            return reader(file)
        except InputError as error:
            reasons.append(error)
    if _readers(file)[0] is _as_log:
        raise InputError(
            f"{file.name} is none of these: a launch file, a job, a log with step times, an out-of-memory "
            "message, a model's config.json or a table of losses. For a profiler trace or nccl-tests, "
            "use `meshplan diagnose`. To learn why it is no launch file, use `meshplan check`."
        )
    raise InputError(str(reasons[0]))
