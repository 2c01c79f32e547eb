"""The Python API. Each function takes what the command of the same purpose takes."""

import functools
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar

from meshplan.budget.decide import decide
from meshplan.budget.request import BudgetRequest
from meshplan.budget.result import Budget
from meshplan.catalog.hardware import hardware_named
from meshplan.cost.calendar import Reliability, TrainingRun
from meshplan.diagnosis.diagnose import diagnose as diagnosis_of
from meshplan.diagnosis.result import Diagnosis
from meshplan.errors import InputError, Key, shown
from meshplan.estimator.estimate import estimate_jobs
from meshplan.estimator.result import Estimate
from meshplan.evidence.calibrate import check_measured, check_possible, outlier_warnings
from meshplan.handoff.export import export_files
from meshplan.laws import fit
from meshplan.laws.result import Fit
from meshplan.readers import hardware as hardware_files
from meshplan.readers import models
from meshplan.readers.jobs import BadJob, job_from, read_job, read_jobs, request_from
from meshplan.readers.laws import load_law
from meshplan.readers.losses import parse_losses, read_losses
from meshplan.readers.profiles import read_profile
from meshplan.roofline.analysis import Roofline, roofline
from meshplan.roofline.setting import Setting
from meshplan.search.rank import search
from meshplan.search.request import Plan, PlanRequest, Ranking
from meshplan.search.scaling import RunTerms
from meshplan.spec.base import Count, Value
from meshplan.spec.batch import sequences_in
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.spec.profile import Profile
from meshplan.spec.quantity import parse_quantity
from meshplan.trainers.registry import trainer_named

PathLike = str | os.PathLike[str]
Keys = Mapping[str, Any]
Quantity = int | float | str  # such as 512, 1.5e13, "15T" or "4Mi"
AnyJob = Job | Plan | Keys | PathLike
_P = ParamSpec("_P")
_R = TypeVar("_R")
_ARGUMENTS = {"workload.global_batch": "batch", "cluster.hardware": "hardware", "cluster.chips": "chips"} | {
    f"workload.{key}": key for key in ("seq_len", "batch_tokens", "precision", "document_len")
}


class DataFrame(Protocol):
    def to_csv(self, *, index: bool) -> str: ...


def _argument(key: Key) -> str:
    """The keys of a cluster and a workload that `plan` takes as arguments of their own, and a column."""
    name = _ARGUMENTS.get(key.name, key.name)
    if name.endswith("_column"):
        return f'columns={{"{name.removesuffix("_column")}": …}}'
    if key.example is None:
        return name
    is_number = re.fullmatch(r"\d[\d.e]*", key.example)
    return f"{name}={key.example if is_number else repr(key.example)}"


def _naming_arguments(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Its refusals name keyword arguments."""

    @functools.wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except InputError as error:
            error.args = (error.worded(_argument),)
            raise

    return wrapped


class _Step(Value):
    seq_len: Count
    batch: Count | None
    batch_tokens: Count | None


def _sequences(seq_len: Quantity, batch: Quantity | None, batch_tokens: Quantity | None) -> int:
    step = _Step.parse({"seq_len": seq_len, "batch": batch, "batch_tokens": batch_tokens})
    if step.batch and not step.batch_tokens:
        return step.batch
    if step.batch or not step.batch_tokens:
        raise InputError("Give either batch, in sequences, or batch_tokens.", field="workload.global_batch")
    return sequences_in(step.batch_tokens, step.seq_len, batch_tokens)


def _names(trainer: str | Iterable[str]) -> tuple[str, ...]:
    return (trainer,) if isinstance(trainer, str) else tuple(trainer)


def load_model(model: Model | Keys | PathLike) -> Model:
    """A preset, a config.json or its folder, a Hugging Face id, or a config or shape as a dict."""
    if isinstance(model, Model):
        return model
    if isinstance(model, str | os.PathLike):
        return models.load_model(os.fspath(model))
    return models.model_from_config(dict(model) if isinstance(model, Mapping) else model, "model")


def _chip(hardware: Hardware | Keys | PathLike) -> str | Hardware:
    if isinstance(hardware, list | tuple):
        raise InputError(f"hardware is {shown(hardware)}, but it should be one chip. Call once for each.")
    if isinstance(hardware, str | os.PathLike):
        return hardware_files.load_hardware(os.fspath(hardware))
    return hardware_files.hardware_from(dict(hardware) if isinstance(hardware, Mapping) else hardware)


def load_hardware(hardware: Hardware | Keys | PathLike) -> Hardware:
    """A chip of the catalogue, a hardware file, or its keys as a dict."""
    chip = _chip(hardware)
    return hardware_named(chip) if isinstance(chip, str) else chip


def load_job(
    job: AnyJob,
    *,
    cluster: Keys | None = None,
    workload: Keys | None = None,
    layout: Keys | None = None,
    stack: Keys | None = None,
    recipe: Keys | None = None,
) -> Job:
    """A job file, its keys as a dict, or a plan's job. The other arguments change keys, as flags do."""
    parts = {"cluster": cluster, "workload": workload, "layout": layout, "stack": stack, "recipe": recipe}
    over = {name: keys for name, keys in parts.items() if keys is not None}
    if isinstance(cluster, Mapping) and cluster.get("hardware") is not None:
        over["cluster"] = {**cluster, "hardware": _chip(cluster["hardware"])}  # a path starts here
    if isinstance(job, Ranking):
        raise InputError("A ranking holds several plans. Give one, such as ranking.plans[0].")
    if isinstance(job, str | os.PathLike):
        return read_job(Path(job), over)
    data = job.job if isinstance(job, Plan) else dict(job) if isinstance(job, Mapping) else job
    return job_from(data, over=over)


def _jobs(jobs: Iterable[AnyJob] | PathLike) -> list[Job]:
    if not isinstance(jobs, str | os.PathLike):
        return [load_job(job) for job in jobs]
    entries = read_jobs(Path(jobs))
    for entry in entries:
        if isinstance(entry, BadJob):
            raise InputError(entry.error)
    return [entry for entry in entries if isinstance(entry, Job)]


def _profile(profile: Profile | PathLike | None) -> Profile | None:
    return profile if profile is None or isinstance(profile, Profile) else read_profile(Path(profile))


def estimate(
    job: AnyJob,
    *,
    cluster: Keys | None = None,
    workload: Keys | None = None,
    layout: Keys | None = None,
    stack: Keys | None = None,
    recipe: Keys | None = None,
    profile: Profile | PathLike | None = None,
) -> Estimate:
    """Step time, its causes, and memory. Keys such as recipe={"lora": 16} win over the job's."""
    whole = load_job(job, cluster=cluster, workload=workload, layout=layout, stack=stack, recipe=recipe)
    return estimate_many([whole], profile=profile)[0]


def estimate_many(
    jobs: Iterable[AnyJob] | PathLike, *, profile: Profile | PathLike | None = None
) -> list[Estimate]:
    """As `estimate`, for a list of jobs or a file of them, and far quicker than calling it in a loop."""
    return estimate_jobs(_jobs(jobs), _profile(profile))


@_naming_arguments
def plan(
    model: Model | Keys | PathLike,
    *,
    hardware: Hardware | Keys | PathLike,
    chips: Quantity,
    seq_len: Quantity,
    batch: Quantity | None = None,
    batch_tokens: Quantity | None = None,
    precision: str | None = None,
    document_len: Quantity | None = None,
    trainer: str | Iterable[str] = (),
    cluster: Keys | None = None,
    layout: Keys | None = None,
    stack: Keys | None = None,
    recipe: Keys | None = None,
    top: int = 5,
    profile: Profile | PathLike | None = None,
) -> Ranking:
    """Rank every legal layout. `layout`, `stack` and `recipe` pin keys; `cluster` has further ones.

    If nothing fits, `plans` is empty, and `nearest_miss` and `fixes` say what to do.
    """
    for key in {"hardware", "chips"} & set(cluster or ()):
        raise InputError(f"cluster has the key {key}, which is an argument of its own. Leave it out.")
    sequences = _sequences(seq_len, batch, batch_tokens)
    request = {
        "model": load_model(model),
        "cluster": {"hardware": _chip(hardware), "chips": chips, **(cluster or {})},
        "workload": {"seq_len": seq_len, "global_batch": sequences, "document_len": document_len}
        | ({} if precision is None else {"precision": precision}),
        "trainers": _names(trainer),
        "layout": dict(layout or {}),
        "stack": dict(stack or {}),
        "recipe": dict(recipe or {}),
        "top": top,
    }
    return search(PlanRequest.parse(request_from(request)), _profile(profile))


@_naming_arguments
def training_run(
    plan: AnyJob, *, tokens: Quantity, price: Quantity | None = None, reliability: Keys | None = None
) -> TrainingRun:
    """Calendar days and cost of a plan or job, with failures and checkpoints. `price` is per chip-hour."""
    amount, rate = parse_quantity(tokens), None if price is None else parse_quantity(price)
    if amount <= 0 or (rate is not None and rate <= 0):
        raise InputError(f"tokens is {tokens} and price is {price}, but both should be above zero.")
    chosen = plan if isinstance(plan, Plan) else Plan(job := load_job(plan), estimate(job))
    return RunTerms(amount, rate, Reliability.parse(dict(reliability or {}), at="reliability")).of(chosen)


def calibrate(runs: Iterable[AnyJob] | PathLike, *, spread: bool = False) -> Profile:
    """A profile from jobs that have `measured`. Its `to_dict()`, saved as JSON, is a profile file.

    A run far from its estimate gives a warning, and moves unlike jobs only with `spread`.
    """
    jobs = _jobs(runs)
    if not jobs:
        raise InputError("There is nothing to calibrate from. Give at least one run.")
    check_measured(jobs)
    check_possible(jobs)
    profile = Profile.parse(
        {"hardware": jobs[0].cluster.hardware_name, "runs": jobs, "spread": spread or None}
    )
    for warning in outlier_warnings(profile):
        warnings.warn(warning.replace("--spread", "spread=True"), stacklevel=2)
    return profile


def _paths(given: Iterable[PathLike] | PathLike) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


@_naming_arguments
def diagnose(
    job: AnyJob | None = None,
    *,
    logs: Iterable[PathLike] | PathLike = (),
    traces: Iterable[PathLike] | PathLike = (),
    nccl: Iterable[PathLike] | PathLike = (),
    step_time_s: float | None = None,
    tokens_per_s: float | None = None,
    mfu: float | None = None,
    profile: Profile | PathLike | None = None,
) -> Diagnosis:
    """Why a run is slow, or ran out of memory. `mfu` is a share, such as 0.22."""
    return diagnosis_of(
        None if job is None else load_job(job),
        logs=_paths(logs),
        traces=_paths(traces),
        nccl=_paths(nccl),
        step_time_s=step_time_s,
        tokens_per_s=tokens_per_s,
        mfu=mfu,
        profile=_profile(profile),
    )


def export_job(job: AnyJob, *, to: str | None = None, slurm: bool = False) -> dict[str, str]:
    """A trainer's launch files, as names and texts. Nothing is written."""
    whole = load_job(job)
    if to is not None and "framework" not in whole.stack.model_fields_set:
        whole = load_job(job, stack={"framework": trainer_named(to).framework})
    return export_files(whole, to, slurm=slurm).files


@_naming_arguments
def fit_law(
    losses: DataFrame | PathLike, *, resamples: int = 1000, columns: Mapping[str, str] | None = None
) -> Fit:
    """Fit a scaling law to a file or a pandas frame of runs. `columns` maps params, tokens, flops, loss
    or unique_tokens to its header, where that is unusual."""
    if isinstance(losses, str | os.PathLike):
        return fit.fit_law(read_losses(Path(losses), columns), resamples)
    if not hasattr(losses, "to_csv"):
        raise InputError(f"losses is {shown(losses)}, but it should be a path or a pandas DataFrame.")
    return fit.fit_law(
        parse_losses(losses.to_csv(index=False).encode(), "the data frame", columns), resamples
    )


@_naming_arguments
def plan_budget(
    *,
    law: Fit | PathLike | None = None,
    hardware: Hardware | Keys | PathLike | None = None,
    trainer: str | Iterable[str] = (),
    batch_tokens: Quantity | None = None,
    profile: Profile | PathLike | None = None,
    **terms: Any,
) -> Budget:
    """What to train. `terms` are those of `meshplan budget`, such as flops, or chips and days."""
    if law is not None:
        terms["law"] = law.law if isinstance(law, Fit) else load_law(os.fspath(law))
    if hardware is not None:
        terms["hardware"] = _chip(hardware)
    if trainer:
        terms["trainers"] = _names(trainer)
    if batch_tokens is not None:
        seq_len = terms.get("seq_len", BudgetRequest.model_fields["seq_len"].default)
        terms["batch"] = _sequences(seq_len, terms.get("batch"), batch_tokens)
    return decide(BudgetRequest.parse(terms), _profile(profile))


@_naming_arguments
def rooflines(
    model: Model | Keys | PathLike, *, hardware: Hardware | Keys | PathLike, **setting: Any
) -> Roofline:
    """Each scheme's times for arithmetic and communication. `setting` has batch_tokens, and any of dp,
    tp, pp, ep, sustained."""
    return roofline(load_model(model), load_hardware(hardware), Setting.parse(setting))
