"""Advice on changes that alter the trained weights, such as fp8. A search never makes them itself."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_jobs
from meshplan.search.nearby import WORTHWHILE
from meshplan.search.request import Alternative, Plan, PlanRequest
from meshplan.search.sweep import Tree, finalists
from meshplan.search.winner import fastest
from meshplan.spec.columns import coded
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.trainers.table import check_priceable

# These free memory, which another layout may turn into speed.
SMALLER_STATE: dict[str, dict[str, Any]] = {
    "Keep gradients in 16 bits (gradients bf16).": {"gradients": "bf16"},
    "Keep the optimizer's moments in 16 bits (optimizer_state bf16).": {"optimizer_state": "bf16"},
}
_BOTH_SMALLER = (
    "Keep gradients and the optimizer's moments in 16 bits (gradients bf16, optimizer_state bf16)."
)
# These speed up the winner as it is.
_FASTER_ARITHMETIC = (
    ("Run the matmuls in fp8 (precision fp8).", "workload", "precision", "fp8"),
    ("Run attention in fp8 (fp8_attention).", "recipe", "fp8_attention", True),
    ("Drop the tokens that overfill an expert (capacity_factor 1).", "recipe", "capacity_factor", 1.0),
)


def _with_state(tree: Tree, keys: dict[str, Any]) -> Tree:
    """The same tree with these recipe keys changed. It keeps what the tree has already computed."""
    space = tree.space
    if "gradients" in keys and not space.request.recipe.gradient_traffic:
        keys = keys | {"gradient_traffic": keys["gradients"]}
    recipe = replace(space.table.recipe, **{key: np.array(coded(key, value)) for key, value in keys.items()})
    changed = replace(
        space, usual=space.usual.model_copy(update=keys), table=replace(space.table, recipe=recipe), unmet=[]
    )
    changed.__dict__.update({name: value for name, value in vars(space).items() if name not in vars(changed)})
    return tree.with_space(changed)


def _with_only(job: Job, request: PlanRequest, keys: dict[str, Any], tried: dict[str, Any]) -> Job:
    """The job with `keys`, and with the rest of what was `tried` back in fp32."""
    undone = dict.fromkeys(tried, "fp32") | {"gradient_traffic": request.recipe.gradient_traffic}
    return job.model_copy(update={"recipe": job.recipe.model_copy(update=undone | keys)})


def _smaller_state(
    request: PlanRequest, profile: Profile | None, trees: list[Tree], winner: Plan
) -> Iterator[Alternative]:
    own = [tree for tree in trees if tree.space.stack.framework == winner.job.stack.framework]
    is_tight = winner.estimate.memory.verdict != "fits"
    ceiling = np.inf if is_tight else winner.estimate.step_time_s / WORTHWHILE
    changes = {
        change: keys
        for change, keys in SMALLER_STATE.items()
        if all(winner.estimate.recipe[key] == "fp32" and getattr(request.recipe, key) is None for key in keys)
    }

    together = {key: value for keys in changes.values() for key, value in keys.items()}
    if not together:
        return
    # Search once with all the changes, then see which of them its winner really needs.
    found = finalists([_with_state(tree, together) for tree in own], 1, ceiling).safe.ranked()
    options = changes | {_BOTH_SMALLER: together} if len(changes) > 1 else changes
    for job in (each.job() for each in found):
        trials = [_with_only(job, request, keys, together) for keys in options.values()]
        for change, trial, estimate in zip(options, trials, estimate_jobs(trials, profile), strict=True):
            if estimate.memory.verdict == "fits" and estimate.step_time_s < ceiling and not estimate.refusal:
                yield Alternative(change, trial, estimate)
                break


def _changed(plans: list[Plan], part: str, key: str, value: Any) -> Job | None:
    """The job of the first plan that allows this value, with the value set."""
    for job in (plan.job for plan in plans):
        with suppress(InputError):  # the model, the chip or the trainer cannot have it
            trial = Job.parse(dict(job) | {part: dict(getattr(job, part)) | {key: value}})
            check_priceable(trial)
            return trial
    return None


def _faster_arithmetic(
    request: PlanRequest, profile: Profile | None, plans: list[Plan]
) -> Iterator[Alternative]:
    trials = {}
    for change, part, key, value in () if request.recipe.lora else _FASTER_ARITHMETIC:
        is_unstated = getattr(getattr(request, part), key) in (None, "bf16")
        if is_unstated and (trial := _changed(plans, part, key, value)):
            trials[change] = trial
    estimates = estimate_jobs(list(trials.values()), profile)
    for (change, trial), estimate in zip(trials.items(), estimates, strict=True):
        gains = plans[0].estimate.step_time_s > WORTHWHILE * estimate.step_time_s
        if gains and estimate.fits and not estimate.refusal:
            yield Alternative(change, trial, estimate)


def _quantised_base(request: PlanRequest, profile: Profile | None, winner: Plan) -> Iterator[Alternative]:
    """Where frozen weights had to go to the host, a 4-bit copy may stay on the chip, or take less RAM."""
    lora = request.recipe.lora
    if lora and lora.base != "4bit" and "weights" in (winner.job.recipe.offload or ()):
        plan = fastest(request.changed("recipe", lora=lora.model_copy(update={"base": "4bit"})), profile)
        if plan and plan.estimate.memory.host_gib < winner.estimate.memory.host_gib:
            change = "Keep the frozen weights in 4 bits, as QLoRA does (lora_base 4bit)."
            yield Alternative(change, plan.job, plan.estimate)


def numerics_advice(
    request: PlanRequest, profile: Profile | None, trees: list[Tree], plans: list[Plan]
) -> Iterator[Alternative]:
    """The changes that beat the first plan by over 5%, make a tight fit safe, or spare the host's memory."""
    yield from _smaller_state(request, profile, trees, plans[0])
    yield from _faster_arithmetic(request, profile, plans)
    yield from _quantised_base(request, profile, plans[0])
