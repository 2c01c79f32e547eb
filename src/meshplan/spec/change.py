"""A job with some of its keys changed."""

from collections.abc import Mapping
from typing import Any

from meshplan.spec.job import Job

# Keys of a layout whose defaults follow from other keys, and so are worked out again when those change.
_FOLLOWS = {
    "dp": {"chips", "tp", "cp", "pp"},
    "shard": {"chips", "dp", "tp", "cp", "pp"},
    "vpp": {"schedule"},
    "schedule": {"vpp"},
    "first_stage_less": {"pp", "vpp", "schedule"},
    "last_stage_less": {"pp", "vpp", "schedule"},
}


def changed(job: Job, **parts: Mapping[str, Any]) -> Job:
    """`parts` are cluster, workload, layout, stack and recipe, each with the keys to change."""
    keys = {key for part in parts.values() for key in part}
    if not keys:
        return job
    data = {name: dict(getattr(job, name)) for name in ("cluster", "workload", "layout", "stack", "recipe")}
    stale = {key for key, causes in _FOLLOWS.items() if causes & keys}
    if job.layout.tp == 1 and "tp" in keys:
        stale.add("sp")
    if str(parts.get("layout", {}).get("pp")) == "1":
        stale |= {"vpp", "schedule"}
    data["layout"] = {key: value for key, value in data["layout"].items() if key not in stale}
    merged = {name: values | dict(parts.get(name, {})) for name, values in data.items()}
    return Job.parse({"id": job.id, "model": job.model, **merged})
