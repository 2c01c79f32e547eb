"""The trainers that a request is searched with, and the tree of each one's layouts."""

from dataclasses import fields
from itertools import product
from typing import Any

import numpy as np

from meshplan.catalog.hardware import chip_of
from meshplan.cost.dimensions import dimensions_of
from meshplan.cost.table import Jobs
from meshplan.errors import InputError
from meshplan.evidence.likeness import work_traits
from meshplan.evidence.profiles import tuning_for
from meshplan.evidence.tuning import Tuning
from meshplan.search.choices import FEW, Choices
from meshplan.search.columns import size_of
from meshplan.search.request import PlanRequest
from meshplan.search.space import Space
from meshplan.search.sweep import Tree
from meshplan.spec.columns import Layouts, Recipes
from meshplan.spec.job import Layout, Stack
from meshplan.spec.profile import Profile
from meshplan.spec.recipe import SWITCHES, Recipe
from meshplan.spec.stages import SPLITS_BACKWARD
from meshplan.spec.validity import check_recipe
from meshplan.trainers.base import Trainer
from meshplan.trainers.presets import Situation, check_offered, resolved_recipe, runtime_of
from meshplan.trainers.registry import EXPORT_TARGETS, TRAINERS, trainer_named, trainer_of_framework
from meshplan.trainers.table import attended_len, is_widened, machine_for

MAX_MESHES = 4_000_000  # past this, the degrees are thinned out
_FINE_TUNER = "transformers"


def _usual_trainers(request: PlanRequest) -> list[Trainer]:
    chip = chip_of(request.cluster)
    usual = [each for each in TRAINERS.values() if each.default_on(chip)]
    if chip.fabric == "torus":
        return usual
    if request.recipe.lora or request.recipe.sharded_by:
        return [EXPORT_TARGETS[_FINE_TUNER]]
    is_small = request.cluster.chips == 1 or chip.fabric == "pcie" or request.recipe.optimizer_state == "8bit"
    return usual + [EXPORT_TARGETS[_FINE_TUNER]] * is_small


def trainers_for(request: PlanRequest) -> tuple[list[Trainer], list[str]]:
    """The trainers to search, and why others that would usually be are not."""
    chip, names, precision = chip_of(request.cluster), request.trainers, request.workload.precision
    check_recipe(request.recipe, request.model, request.workload, request.layout, request.stack)
    check_offered(request.recipe, precision, "other", chip)
    if "framework" in request.stack.model_fields_set:
        framework = trainer_of_framework(request.stack.framework)
        if names and names != (framework,):
            raise InputError(
                f"stack.framework is {framework}, but the trainer is {names[0]}. Give one of them."
            )
        names = (framework,)
    asked = list({trainer.name: trainer for trainer in map(trainer_named, names)}.values())
    able, errors = [], []
    for trainer in asked or _usual_trainers(request):
        try:
            check_offered(request.recipe, precision, trainer.framework, chip)
            if reason := trainer.unsupported(request.model, chip, request.workload):
                raise InputError(reason)
            able.append(trainer)
        except InputError as error:
            errors.append(error)
    if errors and (asked or not able):
        advice = "" if errors[0].field else " Choose another trainer, chip or precision."
        raise InputError(f"{errors[0]}{advice}", field=errors[0].field)
    return able, [str(error) for error in errors]


def _stack(request: PlanRequest, trainer: Trainer) -> Stack:
    usual = dict(trainer.stack)
    if request.layout.schedule in SPLITS_BACKWARD and not trainer.for_tpus:
        usual["compile"] = False  # torch cannot split the backward pass of a compiled block
    pinned = {key: getattr(request.stack, key) for key in request.stack.model_fields_set}
    return Stack.parse(usual | pinned | {"framework": trainer.framework})


def _fixed_numerics(request: PlanRequest, trainer: Trainer) -> dict[str, Any]:
    """Recipe keys that change the trained weights, held equal over all the layouts of a search.

    They are also equal over all trainers, unless the user names one. Otherwise a trainer could win only
    because it keeps its weights or gradients in 16 bits.
    """
    recipe = request.recipe
    fixed = {key: values[0] for key, values in trainer.switches.items() if key not in SWITCHES}
    if not (request.trainers or "framework" in request.stack.model_fields_set):
        fixed["master_weights"] = "fp32"
        if not (recipe.lora or recipe.sharded_by or recipe.master_weights == "none"):
            fixed["gradients"] = "fp32"
    if request.stack.bf16_gradients:
        fixed.pop("gradients", None)
    return fixed


def _stated_recipe(
    request: PlanRequest, situation: Situation, fixed: dict[str, Any], library: str | None
) -> Recipe:
    """The user's keys, and those of `fixed` that the trainer would not have anyway."""
    own = {"sharded_by": library} | request.recipe.stated()
    usual = resolved_recipe(situation, Recipe.parse(own))
    return Recipe.parse({key: value for key, value in fixed.items() if getattr(usual, key) != value} | own)


def _zero_stages(choices: Choices) -> list[int]:
    pinned = choices.request.recipe.offload
    offloads_state = choices.offloads_state if pinned is None else bool(set(pinned) - {"activations"})
    needs_no_library = choices.shards_only_to_offload() and not offloads_state
    return choices.of("zero", [0] if needs_no_library else choices.trainer.zero_stages)


def _spaces(choices: Choices, tuning: Tuning) -> list[Space]:
    """A space for each ZeRO stage and sharding library. Those with equal runtimes and recipes share one."""
    request, trainer, workload = choices.request, choices.trainer, choices.request.workload
    stack, fixed = _stack(request, trainer), _fixed_numerics(request, trainer)
    library = request.recipe.sharded_by
    libraries = [library] if library else trainer.switches.get("sharded_by", [None])
    machine = machine_for(request.cluster, workload.precision, is_widened(request.recipe), tuning.figures)
    dimensions = dimensions_of(request.model, attended_len(workload, request.cluster))
    any_layout = Layouts(*[np.array(1)] * len(fields(Layouts)))
    is_measured = any(run.stack.framework == stack.framework for run in tuning.sized)
    spaces: dict[object, Space] = {}
    for zero, library in product(_zero_stages(choices), libraries):
        # Ask for the usual recipe with ep above 1, so that it has no switch that only some layouts allow.
        layout = Layout(zero=zero, ep=2, recompute="selective")
        situation = Situation(request.model, workload, chip_of(request.cluster), stack, layout)
        stated = _stated_recipe(request, situation, fixed, library if zero else None)
        usual, runtime = resolved_recipe(situation, stated), runtime_of(situation, stated)
        alike = runtime, usual.model_copy(update={"reduce_each_microbatch": None})
        zeros = sorted({zero, *(spaces[alike].zeros if alike in spaces else ())})
        recipe = Recipes(*(column.reshape(()) for column in vars(Recipes.of([usual])).values()))
        sizes = float(workload.seq_len), float(workload.global_batch)
        table = Jobs(dimensions, machine, runtime, recipe, *sizes, any_layout)
        spaces[alike] = Space(choices, stack, zeros, usual, table, is_measured)
    return list(spaces.values())


def trees_of(
    request: PlanRequest,
    profile: Profile | None = None,
    limit: int | None = None,
    *,
    offloads_state: bool = True,
) -> tuple[list[Tree], list[str]]:
    """Each trainer's trees, and notes on what was left out. `limit` bounds the meshes of one tree."""
    trainers, notes = trainers_for(request)
    tuning = tuning_for(profile, request.cluster.hardware_name)

    def spaces(*, sparse: bool) -> list[Space]:
        return [
            space
            for trainer in trainers
            for space in _spaces(Choices(request, trainer, sparse, offloads_state), tuning)
        ]

    found = spaces(sparse=False)
    if any(size_of(space.dense) * size_of(space.experts) > (limit or MAX_MESHES) for space in found):
        found = spaces(sparse=True)
        notes.append(
            f"These counts have so many divisors that the search kept to at most {FEW} values of "
            "each degree. "
            "Pin a degree to search the rest in full."
        )
    work = request.model, request.cluster, request.workload
    traits = [work_traits(*work, space.stack, request.recipe) for space in found]
    return [
        Tree(space, tuning.constants_for([each])) for space, each in zip(found, traits, strict=True)
    ], notes
