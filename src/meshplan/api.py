"""The Python API. Each function takes what the command of the same purpose takes."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from meshplan.budget.decide import decide
from meshplan.budget.request import BudgetRequest
from meshplan.budget.result import Budget
from meshplan.catalog.hardware import hardware_named
from meshplan.cost.calendar import Reliability, TrainingRun
from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_jobs
from meshplan.estimator.result import Estimate
from meshplan.evidence.calibrate import check_measured, check_possible
from meshplan.handoff.export import export_files
from meshplan.laws import fit
from meshplan.laws.result import Fit
from meshplan.readers import hardware as hardware_files
from meshplan.readers import models
from meshplan.readers.jobs import job_from, read_job
from meshplan.readers.laws import load_law
from meshplan.readers.losses import read_losses
from meshplan.readers.profiles import read_profile
from meshplan.roofline.analysis import Roofline, roofline
from meshplan.roofline.setting import Setting
from meshplan.search.rank import search
from meshplan.search.request import Plan, PlanRequest, Ranking
from meshplan.search.scaling import RunTerms
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.spec.profile import Profile
from meshplan.spec.quantity import parse_quantity

PathLike = str | os.PathLike[str]
Keys = Mapping[str, Any]
Quantity = int | float | str  # such as 512, 1.5e13, "15T" or "4Mi"


def load_model(model: Model | Keys | PathLike) -> Model:
    """A preset, a config.json or its folder, a Hugging Face id, or a config or shape as a dict."""
    if isinstance(model, Model):
        return model
    if isinstance(model, str | os.PathLike):
        return models.load_model(os.fspath(model))
    return models.model_from_config(dict(model) if isinstance(model, Mapping) else model, "model")


def _chip(hardware: Hardware | Keys | PathLike) -> str | Hardware:
    if isinstance(hardware, str | os.PathLike):
        return hardware_files.load_hardware(os.fspath(hardware))
    return hardware_files.hardware_from(dict(hardware) if isinstance(hardware, Mapping) else hardware)


def load_hardware(hardware: Hardware | Keys | PathLike) -> Hardware:
    """A chip of the catalogue, a hardware file, or its keys as a dict."""
    chip = _chip(hardware)
    return hardware_named(chip) if isinstance(chip, str) else chip


def load_job(job: Job | Keys | PathLike) -> Job:
    """A job file, or its keys as a dict."""
    if isinstance(job, str | os.PathLike):
        return read_job(Path(job))
    return job_from(dict(job) if isinstance(job, Mapping) else job)


def _profile(profile: Profile | PathLike | None) -> Profile | None:
    return profile if profile is None or isinstance(profile, Profile) else read_profile(Path(profile))


def estimate(job: Job | Keys | PathLike, *, profile: Profile | PathLike | None = None) -> Estimate:
    """Step time, its causes, and memory."""
    return estimate_many([job], profile=profile)[0]


def estimate_many(
    jobs: Iterable[Job | Keys | PathLike], *, profile: Profile | PathLike | None = None
) -> list[Estimate]:
    """As `estimate`, and far quicker than calling it in a loop."""
    return estimate_jobs([load_job(job) for job in jobs], _profile(profile))


def plan(
    model: Model | Keys | PathLike,
    *,
    hardware: Hardware | Keys | PathLike,
    chips: Quantity,
    seq_len: Quantity,
    batch: Quantity,
    precision: str = "bf16",
    trainer: str | Iterable[str] = (),
    cluster: Keys | None = None,
    layout: Keys | None = None,
    stack: Keys | None = None,
    top: int = 5,
    profile: Profile | PathLike | None = None,
) -> Ranking:
    """Rank every legal layout. `cluster` has further keys of a job's cluster; `layout` and `stack` pin keys.

    If nothing fits, `plans` is empty, and `nearest_miss` and `fixes` say what to do.
    """
    for key in {"hardware", "chips"} & set(cluster or ()):
        raise InputError(f"cluster has the key {key}, which is an argument of its own. Leave it out.")
    request = {
        "model": load_model(model),
        "cluster": {"hardware": _chip(hardware), "chips": chips, **(cluster or {})},
        "workload": {"seq_len": seq_len, "global_batch": batch, "precision": precision},
        "trainers": (trainer,) if isinstance(trainer, str) else tuple(trainer),
        "layout": dict(layout or {}),
        "stack": dict(stack or {}),
        "top": top,
    }
    return search(PlanRequest.parse(request), _profile(profile))


def training_run(
    chosen: Plan, *, tokens: Quantity, price: Quantity | None = None, reliability: Keys | None = None
) -> TrainingRun:
    """Calendar days and cost of a plan, with failures and checkpoints. `price` is that of a chip-hour."""
    amount, rate = parse_quantity(tokens), None if price is None else parse_quantity(price)
    if amount <= 0 or (rate is not None and rate <= 0):
        raise InputError(f"tokens is {tokens} and price is {price}, but both should be above zero.")
    return RunTerms(amount, rate, Reliability.parse(dict(reliability or {}), at="reliability")).of(chosen)


def calibrate(runs: Iterable[Job | Keys | PathLike]) -> Profile:
    """A profile from jobs that have `measured`. Its `to_dict()`, saved as JSON, is a profile file."""
    jobs = [load_job(run) for run in runs]
    if not jobs:
        raise InputError("There is nothing to calibrate from. Give at least one run.")
    check_measured(jobs)
    check_possible(jobs)
    return Profile.parse({"hardware": jobs[0].cluster.hardware_name, "runs": jobs})


def export_job(job: Job | Keys | PathLike, *, to: str | None = None, slurm: bool = False) -> dict[str, str]:
    """A trainer's launch files, as names and texts. Nothing is written."""
    return export_files(load_job(job), to, slurm=slurm).files


def fit_law(losses: PathLike, *, resamples: int = 1000, columns: Mapping[str, str] | None = None) -> Fit:
    """Fit a scaling law to a table of runs. `columns` maps params, tokens, flops, loss or unique_tokens
    to its header, where that is unusual."""
    return fit.fit_law(read_losses(Path(losses), columns), resamples)


def plan_budget(
    *,
    law: Fit | PathLike | None = None,
    hardware: Hardware | Keys | PathLike | None = None,
    profile: Profile | PathLike | None = None,
    **terms: Any,
) -> Budget:
    """What to train. `terms` are those of `meshplan budget`, such as flops, or chips and days."""
    if law is not None:
        terms["law"] = law.law if isinstance(law, Fit) else load_law(os.fspath(law))
    if hardware is not None:
        terms["hardware"] = _chip(hardware)
    return decide(BudgetRequest.parse(terms), _profile(profile))


def rooflines(
    model: Model | Keys | PathLike, *, hardware: Hardware | Keys | PathLike, **setting: Any
) -> Roofline:
    """Each scheme's closed-form clocks. `setting` has batch_tokens, and any of dp, tp, pp, ep, sustained."""
    return roofline(load_model(model), load_hardware(hardware), Setting.parse(setting))
