"""What the page offers to choose from, and what it calls its fields."""

from typing import Any, get_args

from pydantic.fields import FieldInfo

from meshplan.catalog.hardware import hardware_names
from meshplan.catalog.laws import law_names
from meshplan.catalog.models import model_names
from meshplan.spec.job import AttentionKernel, Precision, Recompute, Schedule
from meshplan.spec.recipe import CHOICES, EXPERT_KEYS, SWITCHES, Lora, Recipe
from meshplan.trainers.registry import EXPORT_TARGETS
from meshplan.web.labels import LABELS
from meshplan.web.meanings import MEANINGS


def _recipe_field(key: str, field: FieldInfo) -> dict[str, Any]:
    """Drawn from the spec, so that a new key of the recipe reaches the page by itself."""
    names, annotation = CHOICES.get(key.replace(".", "_"), ()), str(field.annotation)
    if names:
        kind = "several" if "tuple" in annotation else "one"
    elif "bool" in annotation:
        kind = "switch"
    else:
        kind = "count" if key.endswith("_layers") else "number"
    return {
        "name": f"recipe.{key}",
        "kind": kind,
        "choices": names,
        "searched": key in SWITCHES,
        "needs": "lora" if key.startswith("lora.") else "experts" if key in EXPERT_KEYS else None,
    }


def _recipe_fields() -> list[dict[str, Any]]:
    fields = Recipe.model_fields | {f"lora.{key}": field for key, field in Lora.model_fields.items()}
    return [_recipe_field(key, field) for key, field in fields.items() if key not in ("lora", "lora.rank")]


def choices() -> dict[str, Any]:
    """`lists`, `labels` and `meanings` are by key of the page's state."""
    lists = {
        "model": model_names(),
        "hardware": hardware_names(),
        "precision": get_args(Precision),
        "plan.trainer": list(EXPORT_TARGETS),
        "plan.export": list(EXPORT_TARGETS),
        "plan.recompute": get_args(Recompute),
        "plan.schedule": get_args(Schedule),
        "plan.attention": get_args(AttentionKernel),
        "budget.law": law_names(),
    }
    return {"lists": lists, "labels": LABELS, "meanings": MEANINGS, "recipe": _recipe_fields()}
