"""Changing some keys of a job, and deriving again the keys that depended on them."""

from collections.abc import Mapping
from typing import Any

from meshplan.spec.job import Job
from meshplan.spec.precision import NUMBER_FORMATS
from meshplan.spec.recipe import QUANTISED_KEYS

PARTS = ("cluster", "workload", "layout", "stack", "recipe")
Parts = Mapping[str, Mapping[str, Any]]  # by part of a job, the keys to set

# Keys whose values follow from other keys, and so are worked out again when those change.
_FOLLOWS = {
    "dp": {"chips", "tp", "cp", "pp"},
    "shard": {"chips", "dp", "tp", "cp", "pp"},
    "sp": {"tp"},
    "vpp": {"schedule"},
    "schedule": {"vpp"},
    "first_stage_less": {"pp", "vpp", "schedule"},
    "last_stage_less": {"pp", "vpp", "schedule"},
    "recompute": {"recompute_layers", "recompute_modules"},
    "recompute_layers": {"recompute", "recompute_modules"},
    "recompute_modules": {"recompute", "recompute_layers"},
}


def _nested_keys(key: str, value: Any) -> dict[str, Any] | None:
    """`overrides` and `lora` hold keys of their own. A bare number for `lora` is its rank."""
    if key == "lora" and isinstance(value, int | str):
        return {"rank": value}
    has_keys = isinstance(value, Mapping) or hasattr(value, "model_fields_set")
    return dict(value) if key in ("overrides", "lora") and has_keys else None


def merged_keys(stated: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Of one part of a job. Each key of `over` replaces its own value and no other."""
    result = {**stated, **over}
    for key, value in over.items():
        old, new = _nested_keys(key, stated.get(key)), _nested_keys(key, value)
        if old and new:
            result[key] = old | new
    return result


def following_keys(job: Job, parts: Parts) -> set[str]:
    """The keys whose values were derived from those that `parts` change, such as dp when tp changes."""
    new = {
        key: str(value).strip().lower()
        for name, part in parts.items()
        for key, value in part.items()
        if str(value).strip().lower() != str(getattr(getattr(job, name), key, None)).lower()
    }
    following = {key for key, causes in _FOLLOWS.items() if causes & new.keys()}
    if job.layout.shard != job.layout.dp:
        following.discard("shard")
    if job.layout.sp != (job.layout.tp > 1):
        following.discard("sp")
    if new.get("pp") == "1":
        following |= {"vpp", "schedule"}
    if new.get("precision") in NUMBER_FORMATS and not NUMBER_FORMATS[new["precision"]].quantised:
        following |= set(QUANTISED_KEYS)
    if "gradients" in new and job.recipe.gradient_traffic == job.recipe.gradients:
        following.add("gradient_traffic")
    return following - {key for part in parts.values() for key in part}


def changed(job: Job, **parts: Mapping[str, Any]) -> Job:
    """`parts` are cluster, workload, layout, stack and recipe, each with the keys to change."""
    if not any(parts.values()):
        return job
    stale = following_keys(job, parts)
    kept = {name: {key: value for key, value in getattr(job, name) if key not in stale} for name in PARTS}
    merged = {name: merged_keys(values, parts.get(name, {})) for name, values in kept.items()}
    return Job.parse({"id": job.id, "model": job.model, **merged})
