"""A better job, and how to get there in the user's own options."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from meshplan.diagnosis.baseline import Baseline, Edit
from meshplan.errors import InputError
from meshplan.formatting import seconds
from meshplan.handoff.advice import Adviser
from meshplan.handoff.edit import edited_launches
from meshplan.handoff.launch import Launch
from meshplan.handoff.meaning import differences
from meshplan.launch_files.options import Change
from meshplan.search.describe import layout_text
from meshplan.search.request import Plan, PlanRequest
from meshplan.search.winner import fastest
from meshplan.spec.base import divisors
from meshplan.spec.job import Job, Stack
from meshplan.spec.profile import Profile
from meshplan.spec.recipe import SWITCHES, Recipe
from meshplan.trainers.presets import with_recipe
from meshplan.trainers.refusal import refusal
from meshplan.trainers.registry import EXPORT_TARGETS, trainer_of_framework

_SEARCH_LIMIT = 300_000  # layouts; a larger search is made with coarser choices, to stay quick


def _option_text(change: Change) -> str:
    joiner = " " if change.option.startswith("--") else "=" if change.option.isupper() else ": "
    value = change.old if change.new is None else change.new
    return f"{'remove' if change.new is None else 'set'} {change.option}{joiner + value if value else ''}"


def _value_text(value: object) -> str:
    return (", ".join(value) or "none") if isinstance(value, list) else str(value).lower()


def _key_changes(old: Job, new: Job) -> list[str]:
    before, after = with_recipe(old).to_dict(), with_recipe(new).to_dict()
    changes = [
        f"{part}.{key} to {_value_text(value)}"
        for part in ("layout", "stack", "recipe")
        for key, value in after.get(part, {}).items()
        if value != before.get(part, {}).get(key)
    ]
    return [f"set {', '.join(changes)}"] if changes else []


def _option_changes(launch: Launch, job: Job) -> list[str]:
    """Empty unless the edited files would be read as that very job."""
    settings = launch.config_format.settings_for(with_recipe(job), launch.options)
    for edited in edited_launches(launch, settings):
        if not differences(job, edited.launch.job):
            return [_option_text(change) for change in edited.changes]
    return []


def _sentence(edits: list[str]) -> str:
    text = ", ".join(edits)
    return f"{text[:1].upper()}{text[1:]}."


def how_to_reach(baseline: Baseline, job: Job) -> str:
    """The edits, as a sentence: in the launch file's options where it has them, or else in a job's keys."""
    edits = _option_changes(baseline.launch, job) if baseline.launch else []
    return _sentence(edits or _key_changes(baseline.job, job))


def runs(baseline: Baseline, job: Job) -> bool:
    """Whether the trainer has no objection to it that it did not have to the run itself."""
    trainer = baseline.launch.trainer if baseline.launch else trainer_of_framework(job.stack.framework)
    return (
        trainer is None
        or trainer not in EXPORT_TARGETS
        or refusal(job, trainer) in (None, refusal(baseline.job, trainer))
    )


@lru_cache(maxsize=8)
def _searched(job: Job, profile: Profile | None) -> Plan | None:
    """The fastest layout for the same trainer, which trains the same model."""
    numerics = {key: value for key, value in job.recipe.stated().items() if key not in SWITCHES}
    kept = {key: getattr(job.stack, key) for key in ("year", "attention", "bf16_gradients")}
    try:
        request = PlanRequest(
            model=job.model,
            cluster=job.cluster,
            workload=job.workload,
            trainers=(trainer_of_framework(job.stack.framework),),
            stack=Stack.parse(kept),
            recipe=Recipe.parse(numerics),
        )
        return fastest(request, profile, limit=_SEARCH_LIMIT)
    except InputError:  # a trainer that the search does not cover
        return None


def _single_changes(job: Job) -> Iterator[Edit]:
    """Each leaves the trained model as it is."""
    layout = job.layout
    for size in divisors(job.workload.global_batch // layout.dp)[:12]:
        yield {"layout": {"micro_batch": size}}
    for kind in ("none", "selective", "full"):
        yield {"layout": {"recompute": kind}}
    for zero in range(4):
        yield {"layout": {"zero": zero}}
    yield {"layout": {"shard": layout.dp}}
    for degree in ("tp", "cp", "pp", "ep"):
        for factor in (2, 4, 8):
            yield {"layout": {degree: getattr(layout, degree) * factor}}
    for loss in ("fused", "chunked"):
        yield {"recipe": {"loss": loss}}
    yield {"recipe": {"reduce_each_microbatch": True}}
    for part in ("optimizer", "activations"):
        yield {"recipe": {"offload": (*(job.recipe.offload or ()), part)}}
    if job.stack.attention == "naive":
        yield {"stack": {"attention": None}}


def _neighbours(baseline: Baseline) -> list[Plan]:
    """Fastest first."""
    plans = baseline.with_each(_single_changes(baseline.job))
    runnable = [plan for plan in plans if plan and runs(baseline, plan.job)]
    return sorted(runnable, key=lambda plan: plan.estimate.step_time_s)


def faster_plan(baseline: Baseline) -> tuple[Plan, str] | None:
    """A faster plan, and the edits that give it.

    For a launch file it is what `check` advises. For a job it is the fastest that fits, unless a single
    change comes within 5% of that.
    """
    if baseline.launch:
        with suppress(InputError):  # a search that cannot be made
            if advice := Adviser(baseline.launch, baseline.plan.estimate, baseline.profile).advice():
                edits = [_option_text(change) for change in advice.edited.changes]
                return Plan(advice.edited.launch.job, advice.estimate), _sentence(edits)
        return None
    single = next((plan for plan in _neighbours(baseline) if plan.estimate.memory.verdict == "fits"), None)
    best = _searched(baseline.job, baseline.profile)
    if single and (not best or single.estimate.step_time_s <= 1.05 * best.estimate.step_time_s):
        best = single
    return (best, how_to_reach(baseline, best.job)) if best else None


def cheapest_that_fits(baseline: Baseline, short_gib: float, *, through_loss: bool = False) -> str:
    """The run lacked at least `short_gib`, so a change must free that much even if the job should fit."""
    now = baseline.plan.estimate

    def fits(plan: Plan) -> bool:
        memory = plan.estimate.memory
        return memory.verdict == "fits" and now.memory.allocated_gib - memory.allocated_gib >= short_gib

    def keeps_layout(plan: Plan) -> bool:
        return plan.job.layout == baseline.job.layout and plan.job.recipe.loss != baseline.job.recipe.loss

    fitting = list(filter(fits, _neighbours(baseline)))
    if launch := baseline.launch:
        fitting = [plan for plan in fitting[:8] if _option_changes(launch, plan.job)] or fitting
    plan = next(filter(keeps_layout, fitting), None) if through_loss else None
    plan = plan or (fitting[0] if fitting else _searched(baseline.job, baseline.profile))
    if plan is None or not fits(plan):
        return "No layout for this trainer was found to fit. `meshplan plan` says what would."
    memory, how = plan.estimate.memory, how_to_reach(baseline, plan.job)
    return (
        f"{how} That is {layout_text(plan.job)}, which should need {memory.allocated_gib:.1f} GiB for "
        f"tensors instead of {now.memory.allocated_gib:.1f}, "
        f"and take {seconds(plan.estimate.step_time_s)} a step."
    )


def rebalanced(baseline: Baseline) -> str:
    """How to even out the pipeline, if the model knows a better split."""
    layout = baseline.job.layout
    plans = baseline.with_each(
        {"layout": {"first_stage_less": first, "last_stage_less": layout.last_stage_less + more}}
        for first in {layout.first_stage_less, 0, 1}
        for more in range(1, 5)
    )
    better = [
        plan
        for plan in filter(None, plans)
        if plan.estimate.step_time_s < baseline.step_s and runs(baseline, plan.job)
    ]
    best = min(better, key=lambda plan: plan.estimate.step_time_s, default=None)
    return how_to_reach(baseline, best.job) if best else ""
