"""The trainers that a request is searched with, and the tree of each one's layouts."""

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


def _held(request: PlanRequest, trainer: Trainer) -> dict[str, Any]:
    """Keys that change the numerics are the same for all layouts, and all trainers unless one is named."""
    held = {key: values[0] for key, values in trainer.switches.items() if key not in SWITCHES}
    if not (request.trainers or "framework" in request.stack.model_fields_set):
        held["master_weights"] = "fp32"
    if request.stack.bf16_gradients:
        held.pop("gradients", None)
    return held | request.recipe.stated()


def _spaces(choices: Choices, tuning: Tuning) -> list[Space]:
    request, trainer = choices.request, choices.trainer
    stack, held, workload = _stack(request, trainer), _held(request, trainer), request.workload
    libraries = [held["sharded_by"]] if "sharded_by" in held else trainer.switches.get("sharded_by", [None])
    machine = machine_for(request.cluster, workload.precision, is_widened(request.recipe), tuning.figures)
    dimensions = dimensions_of(request.model, attended_len(workload, request.cluster))
    is_measured = any(run.stack.framework == stack.framework for run in tuning.sized)
    spaces: dict[object, Space] = {}
    pinned = request.recipe.offload
    offloads_state = choices.streams_weights if pinned is None else bool(set(pinned) - {"activations"})
    stages = [0] if choices.shards_only_to_offload() and not offloads_state else trainer.zero_stages
    for zero, library in product(choices.of("zero", stages), libraries):
        stated = Recipe.parse({"sharded_by": library if zero else None} | held)
        # With expert parallelism, so that no switch is usual here that some layouts cannot have.
        layout = Layout(zero=zero, ep=2, recompute="selective")
        situation = Situation(request.model, workload, chip_of(request.cluster), stack, layout)
        unheld = resolved_recipe(
            situation, stated.model_copy(update={key: getattr(request.recipe, key) for key in held})
        )
        stated = stated.model_copy(
            update={
                key: None
                for key in held.keys() - request.recipe.stated()
                if getattr(unheld, key) == held[key]
            }
        )
        usual, runtime = resolved_recipe(situation, stated), runtime_of(situation, stated)
        alike = runtime, usual.model_copy(update={"reduce_each_microbatch": None})
        zeros = sorted({zero, *(spaces[alike].zeros if alike in spaces else ())})
        recipe = Recipes(*(column.reshape(()) for column in vars(Recipes.of([usual])).values()))
        any_layout = Layouts(*[np.array(1)] * len(Layouts.__dataclass_fields__))
        sizes = float(workload.seq_len), float(workload.global_batch)
        table = Jobs(dimensions, machine, runtime, recipe, *sizes, any_layout)
        spaces[alike] = Space(choices, stack, zeros, usual, table, is_measured)
    return list(spaces.values())


def trees_of(
    request: PlanRequest,
    profile: Profile | None = None,
    limit: int | None = None,
    *,
    streams_weights: bool = True,
) -> tuple[list[Tree], list[str]]:
    """Each trainer's trees, and notes on what was left out. `limit` bounds the meshes of one tree."""
    (trainers, notes), tuning = trainers_for(request), tuning_for(profile, request.cluster.hardware_name)

    def spaces(*, sparse: bool) -> list[Space]:
        return [
            space
            for trainer in trainers
            for space in _spaces(Choices(request, trainer, sparse, streams_weights), tuning)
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
    return [Tree(space, tuning.constants_for([work_traits(*work, space.stack)])) for space in found], notes
