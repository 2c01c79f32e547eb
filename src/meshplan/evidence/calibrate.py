"""Adjust the model to a user's own measurements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import exp

import numpy as np

from meshplan.catalog.constants import Constant, constants, fitted_values
from meshplan.catalog.hardware import chip_of, hardware_named, hardware_names, with_figures
from meshplan.cost.machine import least_step_seconds
from meshplan.errors import InputError
from meshplan.evidence.likeness import likeness, work_traits_of
from meshplan.evidence.links import link_factors
from meshplan.evidence.observed import Observed
from meshplan.evidence.outliers import outlying, with_outliers
from meshplan.evidence.solver import Problem, solve
from meshplan.evidence.tuning import Tuning
from meshplan.formatting import GIB
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Job, Measured
from meshplan.spec.profile import Profile

# Standard deviations of log(time): of one run's noise, and of a cluster's overall speed.
_RUN_NOISE, _CLUSTER_NOISE = 0.02, 0.1
_UNSHARED = 0.1  # the part of a run's leftover error that a repeat of the run would not share
_MOST_LOG_ERROR = 1.0  # the most log error that passes on to similar jobs; more is likely a wrong unit
_WRONG_UNIT_RATIO = 300  # A run this many times slower than its estimate was probably given in milliseconds.
# Links vary between clusters much more than chips do, so these constants get a wider prior.
_LINKS = ("scale_up_efficiency", "scale_out_efficiency")
_LINK_SPREAD = 0.5
_ACTIVATIONS = Constant(1.0, 1.0, 0.2, 0.25, 4.0, "memory", "Saved activations against the model's count")


def _name(run: Job, place: int) -> str:
    return f"Run {place if run.id is None else run.id}"


def check_measured(runs: Sequence[Job]) -> None:
    for place, run in enumerate(runs, 1):
        measured = run.measured or Measured()
        if not (measured.step_time_s or measured.peak_memory_gib or measured.oom is not None):
            raise InputError(
                f"{_name(run, place)} has no measurement. "
                "Add measured.step_time_s or measured.peak_memory_gib."
            )


def check_possible(runs: Sequence[Job]) -> None:
    """Refuse a run that measured more than its chips can do, or whose time is in another unit."""
    for place, run in enumerate(runs, 1):
        name, measured, chip = _name(run, place), run.measured or Measured(), chip_of(run.cluster)
        least_s = least_step_seconds(run.model, run.cluster, run.workload, is_lora=bool(run.recipe.lora))
        if measured.step_time_s and measured.step_time_s < least_s:
            raise InputError(
                f"{name}: a step of {measured.step_time_s:g} s implies "
                f"{least_s / measured.step_time_s:.0%} of the "
                f"peak of {chip.name}, which needs at least {least_s:.3g} s. Check the batch, "
                "the chips and the unit."
            )
        if (measured.peak_memory_gib or 0) * GIB > 1.02 * chip.hbm_bytes:
            raise InputError(
                f"{name}: measured.peak_memory_gib is {measured.peak_memory_gib:g}, but {chip.name} has "
                f"{chip.hbm_bytes / GIB:.1f} GiB. Check the unit, or set cluster.hbm_gib."
            )
    for place, ratio in outlying(runs, Tuning(fitted_values())).items():
        if ratio > _WRONG_UNIT_RATIO and (measured := runs[place].measured or Measured()).step_time_s:
            raise InputError(
                f"{_name(runs[place], place + 1)}: measured.step_time_s is {measured.step_time_s:g}, "
                f"{ratio:,.0f} times the estimate. If that is in milliseconds, give it in seconds."
            )


def _free(kind: str, k: Mapping[str, float]) -> dict[str, Constant]:
    """The constants that are fitted to `kind` ("time" or "memory"), with `k` as their priors."""
    return {
        name: replace(each, prior=k[name], spread=max(each.spread, _LINK_SPREAD * (name in _LINKS)))
        for name, each in constants().items()
        if each.fitted_to == kind and each.spread
    }


def adjusted(
    k: Mapping[str, float], runs: Sequence[Job], hardware: str, figures: Mapping[str, float]
) -> Tuning:
    """Fit the constants to the runs, with `k` as the prior, and an overall speed factor for each chip.

    The error that remains for each run then corrects similar jobs, by Gaussian process regression.
    """
    observed, values = Observed.of(runs, figures), dict(k)
    names, groups = np.unique([run.cluster.hardware_name for run in runs], return_inverse=True)
    noise, levels = np.full(len(runs), _RUN_NOISE), np.ones(len(names))
    if (sized := np.isfinite(observed.memory)).any():
        free = _free("memory", k) | {"measured_activations": _ACTIVATIONS}
        values = solve(Problem(observed.memory_errors, free, groups, sized * 1.0, noise, levels * 1e-4), k)[0]
    timed = np.isfinite(observed.time)
    own = np.flatnonzero(timed & (names == hardware)[groups]).tolist()
    if not own:
        return Tuning(values, figures)
    problem = Problem(
        observed.time_errors, _free("time", k), groups, timed * 1.0, noise * 3, levels * _CLUSTER_NOISE
    )
    values, offsets = solve(problem, values)
    values["measured_time"] = exp(offsets[names == hardware].item())
    known = [runs[row] for row in own]
    traits = list(work_traits_of(known))
    covariance = likeness(traits, traits) + _UNSHARED * np.eye(len(own))
    pulls = np.linalg.solve(
        covariance, -observed.time_errors(values)[own].clip(-_MOST_LOG_ERROR, _MOST_LOG_ERROR)
    )
    return Tuning(values, figures, tuple(known), tuple(pulls.tolist()))


def _measured_chip(profile: Profile) -> Hardware:
    """The chip that the profile's links were measured on. One not in the catalogue gets placeholders."""
    if profile.hardware in hardware_names():
        return with_figures(hardware_named(profile.hardware), profile.figures, at="figures")
    speed = max(link.bus_bandwidth for link in profile.links) / 0.7
    unknown = {"name": profile.hardware, "bf16_flops": 1e12, "hbm_bytes": 1e9, "hbm_bandwidth": 1e9}
    links = {"scale_up_bandwidth": speed, "scale_out_bandwidth": speed}
    return Hardware.parse(unknown | links | profile.figures, at="figures")


def _before_runs(profile: Profile, hardware: str) -> tuple[Tuning, list[Job]]:
    """The tuning from the profile's figures and links alone, and the runs that are still to be fitted."""
    k, own = fitted_values(), hardware == profile.hardware
    figures = dict(profile.figures) if own else {}
    if own and profile.links:
        chip = _measured_chip(profile)
        k |= link_factors(profile.links, chip, k)
        # The factors are relative to these bandwidths, so these override any that a job states.
        if any(link.nodes == 1 for link in profile.links):
            figures["scale_up_bandwidth"] = chip.scale_up_bandwidth
        if any(link.nodes > 1 for link in profile.links):
            figures["scale_out_bandwidth"] = chip.scale_out_bandwidth
    runs = [run for run in profile.runs if not figures or run.cluster.hardware_name == hardware]
    return Tuning(k, figures), runs


def _untimed(run: Job) -> Job:
    measured = (run.measured or Measured()).model_copy(update={"step_time_s": None})
    return run.model_copy(update={"measured": measured})


def tuned(profile: Profile, hardware: str) -> Tuning:
    """Calibrate to a profile. Outlying step times are kept out of the fit, and move only their own job."""
    check_measured(profile.runs)
    prior, runs = _before_runs(profile, hardware)
    if not runs:
        return prior
    outliers = {} if profile.spread else outlying(runs, prior)
    usable = [_untimed(run) if place in outliers else run for place, run in enumerate(runs)]
    tuning = adjusted(prior.constants, usable, hardware, prior.figures)
    own = [runs[place] for place in outliers if runs[place].cluster.hardware_name == hardware]
    return with_outliers(tuning, own) if own else tuning


def outlier_warnings(profile: Profile) -> list[str]:
    warnings = []
    effect = (
        "It moves every job on that chip."
        if profile.spread
        else ("It moves only the same model on the same cluster; --spread applies it to unlike jobs too.")
    )
    for hardware in dict.fromkeys(run.cluster.hardware_name for run in profile.runs):
        prior, runs = _before_runs(profile, hardware)
        warnings += [
            f"{_name(runs[place], profile.runs.index(runs[place]) + 1)} took {ratio:.2f} times its estimate, "
            f"far outside the interval. Look for the cause with `meshplan diagnose`. {effect}"
            for place, ratio in outlying(runs, prior).items()
            if runs[place].cluster.hardware_name == hardware
        ]
    return warnings


@dataclass(frozen=True)
class RunFit:
    id: str | int | None
    measured_s: float
    before_s: float
    after_s: float


def run_fits(profile: Profile) -> list[RunFit]:
    """Each timed run of a profile, predicted without the profile and with it."""
    fits: list[RunFit] = []
    timed = [run for run in profile.runs if run.measured and run.measured.step_time_s]
    for hardware in dict.fromkeys(run.cluster.hardware_name for run in timed):
        runs = [run for run in timed if run.cluster.hardware_name == hardware]
        tuning = tuned(profile, hardware)
        plain, measured = Observed.of(runs), Observed.of(runs, tuning.figures)
        before = plain.time_errors(fitted_values())
        after = measured.time_errors(tuning.constants_for(work_traits_of(runs)))
        columns = (plain.time, plain.time * np.exp(before), plain.time * np.exp(after))
        fits += map(RunFit, [run.id for run in runs], *(column.tolist() for column in columns))
    return fits
