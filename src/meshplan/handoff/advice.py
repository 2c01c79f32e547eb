"""Search for a better way to run a launch.

Advice is always proved: the files are edited in memory and read again, and the job that is reported is the
one that was read.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_jobs
from meshplan.estimator.result import Estimate
from meshplan.handoff.edit import Edited, edited_launches
from meshplan.handoff.launch import Launch
from meshplan.handoff.meaning import differences
from meshplan.search.request import PlanRequest
from meshplan.search.winner import fastest
from meshplan.spec.base import divisors
from meshplan.spec.change import changed
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.spec.recipe import SWITCHES, Recipe
from meshplan.trainers.presets import recipe_of, with_recipe

WORTHWHILE = 1.03  # a smaller gain is within what the estimate can tell apart
_MOST_MESHES = 600_000  # past this the search keeps fewer values of each degree, to stay quick
_VERDICTS = ("fits", "tight", "out of memory")
_NUMERICS = tuple(key for key in Recipe.model_fields if key not in SWITCHES)
_KEPT = ("model.", "cluster.", "workload.", *(f"recipe.{key}" for key in _NUMERICS))

_SEARCHES = 2

Pins = dict[str, dict[str, Any]]  # the values that the search must keep, by section of a job


@dataclass(frozen=True)
class Advice:
    edited: Edited
    estimate: Estimate


def _follows_rules(launch: Launch) -> bool:
    """The rules describe what we export. Forks, front ends and some uses of DeepSpeed can do more."""
    job = launch.job
    shards_4bit = any(key.startswith("bnb-4bit-quant-storage") for key in launch.options.values)
    uses_deepspeed = "deepspeed" in (job.stack.framework, job.recipe.sharded_by)
    exceeds_export = uses_deepspeed and (job.layout.tp > 1 or shards_4bit)
    return bool(launch.trainer) and launch.config_format.follows_rules and not exceeds_export


def estimates_of(launch: Launch, jobs: list[Job], profile: Profile | None) -> list[Estimate]:
    """Estimates of the launch's job or of variants of it, without a refusal where the rules do not apply."""
    estimates = estimate_jobs(jobs, profile)
    return estimates if _follows_rules(launch) else [replace(each, refusal=None) for each in estimates]


class Adviser:
    def __init__(self, launch: Launch, estimate: Estimate, profile: Profile | None) -> None:
        self.launch, self.estimate, self.profile = launch, estimate, profile
        self.unplaced = False  # a better job exists, but no edit of the files reaches it

    def advice(self) -> Advice | None:
        """The best edit that was found. None if no edit is clearly better."""
        pins, found = self._pins(), list[Advice]()
        for _ in range(_SEARCHES if self.launch.trainer else 0):
            plan = fastest(self._request(pins), self.profile, limit=_MOST_MESHES)
            if plan is None:
                break
            if not self._improves(plan.estimate):
                return _best(found)
            proved, missed = self._proved(plan.job)
            found += proved
            if proved and not missed:
                return proved[0]
            # The files have no option for some of the changes. Search again without changing those keys.
            self.unplaced, held = True, self._current_values(missed)
            if not held:
                break
            pins = {part: keys | held.get(part, {}) for part, keys in pins.items()}
        for job in self._nearby():
            if proved := self._proved(job)[0]:
                return _best(found + proved)
        return _best(found)

    def _pins(self) -> Pins:
        """Keep what changes the numerics, and what the user gave by flag, as no edit would override that."""
        job, given, recipe = self.launch.job, self.launch.origin.given, recipe_of(self.launch.job)
        layout = {
            key: getattr(job.layout, key) for key in ("micro_batch", "recompute") if getattr(given, key)
        }
        stack = ["year", "attention"]
        if self.launch.trainer == "megatron":
            # Its FSDP has its own checkpoint format, so moving to or from it is more than a change of flags.
            layout["zero"] = max(job.layout.zero, 1)
        elif self.launch.trainer not in ("torchtitan", "maxtext"):
            stack.append("compile")  # the user's own model code may not compile
        held = (*_NUMERICS, *given.recipe, "sharded_by")  # another library would need other checkpoints
        return {
            "layout": layout,
            "stack": {key: getattr(job.stack, key) for key in stack},
            "recipe": {key: value for key, value in recipe.stated().items() if key in held},
        }

    def _current_values(self, dotted_keys: list[str]) -> Pins:
        job, held = with_recipe(self.launch.job), dict[str, dict[str, Any]]()
        for part, _, key in (name.partition(".") for name in dotted_keys):
            if (value := getattr(getattr(job, part), key, None)) is not None and key not in ("dp", "shard"):
                held.setdefault(part, {})[key] = value
        return held

    def _request(self, pins: Pins) -> PlanRequest:
        job = self.launch.job
        setting = {"model": job.model, "cluster": job.cluster, "workload": job.workload}
        return PlanRequest.parse({**setting, "trainers": (self.launch.trainer,), **pins})

    def _improves(self, other: Estimate) -> bool:
        ours, theirs = _order(self.estimate), _order(other)
        quicker = theirs[0] == ours[0] and ours[1] >= WORTHWHILE * theirs[1]
        is_needed = self.estimate.refusal is not None or theirs[0] < ours[0]
        return other.fits and not other.refusal and (is_needed or quicker)

    def _proved(self, job: Job) -> tuple[list[Advice], list[str]]:
        """Edit the files towards `job`. Returns the edits that are better, and the keys that none reached."""
        launch, found, missed = self.launch, list[Advice](), list[str]()
        for edited in edited_launches(
            launch, launch.config_format.settings_for(with_recipe(job), launch.options)
        ):
            after = edited.launch
            missed = differences(job, after.job)
            keeps_numerics = not any(key.startswith(_KEPT) for key in differences(launch.job, after.job))
            if keeps_numerics and after.unread.keys() <= launch.unread.keys():
                (estimate,) = estimates_of(after, [after.job], self.profile)
                if self._improves(estimate):
                    found.append(Advice(edited, estimate))
            if not missed:
                return found[-1:], missed
        return found, missed or differences(job, launch.job)

    def _nearby(self) -> list[Job]:
        """Jobs that change only the microbatch or the recomputation, which every trainer can. Best first."""
        job, pinned = self.launch.job, self._pins()["layout"]
        sizes = [size for size in divisors(job.workload.global_batch // job.layout.dp) if size <= 64]
        jobs = []
        for size in [job.layout.micro_batch] if "micro_batch" in pinned else sizes:
            for kind in {job.layout.recompute, *(() if "recompute" in pinned else ("none", "full"))}:
                with suppress(InputError):
                    jobs.append(changed(job, layout={"micro_batch": size, "recompute": kind}))
        priced = zip(estimates_of(self.launch, jobs, self.profile), jobs, strict=True)
        better = sorted(
            (each for each in priced if self._improves(each[0])), key=lambda each: _order(each[0])
        )
        return [job for _, job in better[:3]]


def _best(found: list[Advice]) -> Advice | None:
    return min(found, key=lambda each: _order(each.estimate), default=None)


def _order(estimate: Estimate) -> tuple[int, float]:
    """Lower is better: first the verdict on memory, then the step time."""
    return _VERDICTS.index(estimate.memory.verdict), estimate.step_time_s
