"""From a trainer and a year to a full recipe. The facts are in each trainer's presets.toml."""

import tomllib
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Self

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import AttentionKernel, Job, Layout, Stack, Workload
from meshplan.spec.model import Model
from meshplan.spec.precision import NUMBER_FORMATS
from meshplan.spec.recipe import CHOICES, EXPERT_KEYS, QUANTISED_KEYS, Recipe
from meshplan.spec.runtime import KERNELS, Runtime
from meshplan.spec.validity import modules_of
from meshplan.trainers.registry import EXPORT_TARGETS, trainer_of_framework
from meshplan.trainers.torchtitan.attention import is_hopper_or_later


@dataclass(frozen=True)
class Situation:
    """All that a trainer's usual choices depend on."""

    model: Model
    workload: Workload
    chip: Hardware
    stack: Stack
    layout: Layout

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(job.model, job.workload, chip_of(job.cluster), job.stack, job.layout)


@cache
def facts_in(folder: str) -> list[dict[str, Any]]:
    """Those that hold for every trainer, then the folder's own. A later fact overrules an earlier one."""
    here = Path(__file__).parent
    files = here / "presets.toml", here / folder / "presets.toml"
    return [fact for path in files for fact in tomllib.loads(path.read_text(encoding="utf-8"))["fact"]]


def _folder_of(stack: Stack, chip: Hardware) -> str:
    """All that runs on a TPU goes through XLA. An unknown trainer that compiles is taken to be like it."""
    if chip.fabric == "torus" or (stack.framework == "other" and stack.compile):
        return "maxtext"
    return trainer_of_framework(stack.framework)


def _conditions(situation: Situation, stated: Recipe) -> tuple[tuple[str, Any], ...]:
    """What a fact's `when` can ask about."""
    model, layout, stack = situation.model, situation.layout, situation.stack
    return (
        ("year", stack.year),
        ("compile", stack.compile),
        ("precision", situation.workload.precision),
        ("vendor", situation.chip.vendor),
        ("experts", model.moe is not None),
        ("windows", "W" in model.mixer_pattern and (model.window or 0) < situation.workload.seq_len),
        ("sinks", "sinks" in model.traits),
        ("sparse_attention", model.sparse is not None),
        ("linear_attention", model.linear_attention is not None),
        ("documents", situation.workload.document_len is not None),
        ("bf16", bool(situation.chip.bf16_flops)),
        ("hopper_or_later", is_hopper_or_later(situation.chip)),
        ("offload", bool(stated.offload)),
        ("zero", layout.zero),
        ("pipeline", layout.pp > 1),
        ("expert_parallel", layout.ep > 1),
        ("lora", stated.lora is not None),
        (
            "sharded_by",
            stated.sharded_by or ("fsdp" if layout.zero > 1 else "deepspeed" if layout.zero else None),
        ),
        ("master_weights", stated.master_weights or ""),
    )


@lru_cache(maxsize=4096)
def _usual(folder: str, conditions: tuple[tuple[str, Any], ...]) -> dict[str, dict[str, Any]]:
    now, usual = dict(conditions), {"recipe": dict[str, Any](), "runtime": dict[str, Any]()}
    for fact in facts_in(folder):
        wanted = fact.get("when", {}).items()
        if fact.get("since", 0) <= now["year"] <= fact.get("until", 9999) and all(
            now[key] in (value if isinstance(value, list) else [value]) for key, value in wanted
        ):
            for part, values in usual.items():
                values |= fact.get(part, {})
    return usual


def usual_values(situation: Situation, stated: Recipe) -> dict[str, dict[str, Any]]:
    """The keys of the `recipe` and of the `runtime` that the facts give."""
    return _usual(_folder_of(situation.stack, situation.chip), _conditions(situation, stated))


def resolved_recipe(situation: Situation, stated: Recipe) -> Recipe:
    """Every key: as stated, or else the usual one. A key that cannot apply to the job is None."""
    model, stack = situation.model, situation.stack
    values = dict(usual_values(situation, stated)["recipe"])
    if stack.bf16_gradients:
        values |= {"gradients": "bf16", "gradient_traffic": "bf16"}
    if stated.gradients not in (None, values["gradients"]):
        values.pop("gradient_traffic", None)
    modules = tuple(name for name in modules_of(model) if name in values.get("recompute_modules", ()))
    values |= {"offload": (), "recompute_modules": modules or None} | stated.stated()
    values.setdefault("gradient_traffic", values["gradients"])
    if situation.layout.recompute != "selective":
        values["recompute_modules"] = None
    if model.moe is None:
        values |= dict.fromkeys(EXPERT_KEYS)
    if not NUMBER_FORMATS[situation.workload.precision].quantised:
        values |= dict.fromkeys(QUANTISED_KEYS, False)
    return _recipe(tuple(values.items()))


@lru_cache(maxsize=4096)
def _recipe(items: tuple[tuple[str, Any], ...]) -> Recipe:
    return Recipe.parse(dict(items), at="recipe")


def _best_kernel(stack: Stack, chip: Hardware) -> AttentionKernel:
    if stack.year <= 2021 or (chip.bf16_flops is None and chip.vendor == "nvidia"):
        return "naive"
    if chip.fabric == "torus":
        return "flash3"
    if stack.year == 2022:
        return "flash1"
    hopper_or_later = chip.vendor == "nvidia" and (chip.bf16_flops or 0) > 5e14
    return "flash3" if hopper_or_later and stack.year >= 2024 else "flash2"


def runtime_of(situation: Situation, stated: Recipe) -> Runtime:
    stack, values = situation.stack, dict(usual_values(situation, stated)["runtime"])
    kernel = KERNELS.index(_best_kernel(stack, situation.chip))
    if newest := values.pop("newest_attention", None):
        kernel = min(kernel, KERNELS.index(newest))
    values["attention_kernel"] = KERNELS.index(stack.attention) if stack.attention else kernel
    return Runtime(**values | ({} if stack.dp_overlap else {"overlaps_dp": False}))


def recipe_of(job: Job) -> Recipe:
    return resolved_recipe(Situation.of(job), job.recipe)


def recipe_in_effect(job: Job) -> dict[str, Any]:
    """The recipe, with None for each key that has no effect in this layout."""
    layout, recipe = job.layout, dict(recipe_of(job))
    idle = {
        "cp_exchange": layout.cp == 1,
        "loss_parallel": layout.tp == 1,
        "sharded_by": job.cluster.chips == 1 and not recipe["offload"],
        "gradient_traffic": job.cluster.chips == 1,
        "reduce_each_microbatch": job.microbatches == 1 or layout.zero < 2 or layout.dp * layout.cp == 1,
    }
    return {key: None if idle.get(key) else value for key, value in recipe.items()}


def with_recipe(job: Job) -> Job:
    """The same job, with its recipe spelt out in full."""
    return job.model_copy(update={"recipe": recipe_of(job)})


def check_offered(recipe: Recipe, precision: str, framework: str, chip: Hardware) -> None:
    """Raise InputError for a value that this chip, or any release of this trainer, cannot have."""
    trainer = EXPORT_TARGETS.get(trainer_of_framework(framework))
    limits = [(chip.name, never_on(chip)), *([(trainer.title, dict(trainer.never))] if trainer else [])]
    for key, value in ({"precision": precision} | recipe.stated()).items():
        field = f"{'workload' if key == 'precision' else 'recipe'}.{key}"
        for owner, never in limits:
            names = value if isinstance(value, tuple) else (value,)
            if lacking := [name for name in names if name in never.get(key, ())]:
                refused = {name for _, each in limits for name in each.get(key, ())}
                known = NUMBER_FORMATS if key == "precision" else CHOICES.get(key, ())
                working = [name for name in known if name not in refused]
                fix = f"Use {' or '.join(working)}." if working else "Leave it out."
                raise InputError(
                    f"{field} is {str(lacking[0]).lower()}, which {owner} lacks. {fix}", field=field
                )


def never_on(chip: Hardware) -> dict[str, tuple[Any, ...]]:
    never: dict[str, tuple[Any, ...]] = {
        "precision": tuple(name for name in NUMBER_FORMATS if not chip.peak_flops(name))
    }
    if chip.fabric == "torus":
        never |= {"dispatcher": ("deepep", "hybridep"), "cuda_graphs": ("partial", "full")}
    elif chip.vendor == "amd":
        never["dispatcher"] = ("hybridep",)
    elif chip.vendor == "nvidia" and (chip.fabric == "pcie" or not chip.bf16_flops):
        never["dispatcher"] = ("deepep", "hybridep")  # both need NVLink, and bf16
    return never
