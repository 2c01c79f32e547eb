"""Whether a launch fits, how fast it is, and which options would make it better."""

from dataclasses import dataclass
from pathlib import Path

from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_job
from meshplan.estimator.result import Estimate
from meshplan.handoff.launch import Launch, read_launch
from meshplan.launch_files.config_format import Given
from meshplan.launch_files.options import Change
from meshplan.search.rank import fastest
from meshplan.search.request import PlanRequest
from meshplan.spec.job import Job, Layout, Stack
from meshplan.spec.profile import Profile
from meshplan.trainers.presets import with_recipe
from meshplan.trainers.refusal import refusal

WORTHWHILE = 1.03  # a smaller gain is within what the estimate can tell apart
_SEARCH_LIMIT = 600_000  # layouts; a larger search is made with coarser choices, to stay quick


@dataclass(frozen=True)
class Better:
    """The fastest layout that fits, for the same trainer, cluster and batch."""

    job: Job
    estimate: Estimate
    speedup: float  # the launch's step time over this one's
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Check:
    trainer: str
    job: Job
    estimate: Estimate
    refusal: str | None  # the trainer's rule that the layout breaks
    better: Better | None
    unmodelled: tuple[str, ...]  # options that may change time or memory, and that the estimate ignores
    notes: tuple[str, ...]


def check_launch(path: Path, given: Given | None = None, profile: Profile | None = None) -> Check:
    launch = read_launch(path, given or Given())
    job, trainer = launch.job, launch.dialect.trainer
    estimate, broken, notes = estimate_job(job, profile), refusal(job, trainer), launch.notes
    try:
        better = _better(launch, estimate, profile, sound=estimate.memory.verdict == "fits" and not broken)
    except InputError as error:
        better, notes = None, (*notes, f"No other layouts were tried. {error}")
    return Check(trainer, job, estimate, broken, better, launch.unmodelled, notes)


def _better(launch: Launch, estimate: Estimate, profile: Profile | None, *, sound: bool) -> Better | None:
    job, trainer = launch.job, launch.dialect.trainer
    kept = {"year", "attention"} | ({"compile"} if trainer in ("deepspeed", "accelerate") else set())
    request = PlanRequest(
        model=job.model,
        cluster=job.cluster,
        workload=job.workload,
        trainers=(trainer,),
        # Megatron's FSDP has checkpoints of its own, so moving to or from it is more than a change of flags.
        layout=Layout(zero=max(job.layout.zero, 1)) if trainer == "megatron" else Layout(),
        stack=Stack.parse({key: getattr(job.stack, key) for key in kept}),
    )
    plan = fastest(request, profile, limit=_SEARCH_LIMIT)
    if plan is None:
        return None
    speedup = estimate.step_time_s / plan.estimate.step_time_s
    changes = tuple(
        launch.options.changes_to(launch.dialect.settings_for(with_recipe(plan.job), launch.options))
    )
    if not changes or (sound and speedup < WORTHWHILE):
        return None
    return Better(plan.job, plan.estimate, speedup, changes)
