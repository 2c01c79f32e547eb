"""Whether a launch fits, how fast it is, and which options would make it better."""

from dataclasses import dataclass

from meshplan.errors import InputError
from meshplan.estimator.result import Estimate
from meshplan.handoff.advice import Adviser, estimates_of
from meshplan.handoff.launch import Launch
from meshplan.handoff.training_call import File
from meshplan.launch_files.options import Change
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile


@dataclass(frozen=True)
class Better:
    """The job that the launch becomes with these changes, on the same cluster and with the same numerics."""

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
    undecided_by: tuple[str, ...]  # those of them that could change the verdict, and parts that were not seen
    notes: tuple[str, ...]


def check_and_fix(launch: Launch, profile: Profile | None = None) -> tuple[Check, dict[File, str]]:
    """Returns the result, and the new text of each file that the advice changes."""
    (estimate,) = estimates_of(launch, [launch.job], profile)
    notes, better, texts = launch.notes, None, {}
    adviser = Adviser(launch, estimate, profile)
    try:
        if advice := adviser.advice():
            speedup, texts = estimate.step_time_s / advice.estimate.step_time_s, advice.edited.texts
            better = Better(advice.edited.launch.job, advice.estimate, speedup, advice.edited.changes)
        elif adviser.unplaced:
            notes += (
                "A better layout needs settings that these files do not hold. `meshplan plan` shows it.",
            )
    except InputError as error:
        notes += (f"No other layouts were tried. {error}",)
    trainer, undecided = launch.trainer or launch.config_format.trainer, undecided_by(launch, estimate)
    check = Check(
        trainer, launch.job, estimate, estimate.refusal, better, launch.unmodelled, undecided, notes
    )
    return check, texts


def undecided_by(launch: Launch, estimate: Estimate) -> tuple[str, ...]:
    """The options that are not modelled and could change the verdict.

    One that only saves memory cannot overturn "fits", and one that only costs memory cannot overturn "out of
    memory".
    """
    config_format, verdict = launch.config_format, estimate.memory.verdict
    irrelevant = [config_format.speed_only]
    if verdict == "fits":
        irrelevant.append(config_format.saves_memory)
    elif verdict == "out of memory":
        irrelevant.append(config_format.costs_memory)
    options = (text for key, text in launch.unread.items() if not any(p.search(key) for p in irrelevant))
    return (*options, *launch.unseen)
