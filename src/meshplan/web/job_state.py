"""A job as keys of the page's state, so that the Plan view can take it over."""

from typing import Any

from meshplan.catalog.models import model_named, model_names
from meshplan.readers.hardware import hardware_from
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Job
from meshplan.spec.recipe import SWITCHES
from meshplan.web.plan_question import STACK_KEYS, flattened, pins_of
from meshplan.web.scene import CLUSTER_KEYS


def hardware_state(hardware: Hardware) -> dict[str, Any]:
    return hardware.model_dump(exclude_none=True, exclude={"sources"})


def _hardware(job: Job) -> str | dict[str, Any]:
    """The page has no field for overrides, so a chip that has any becomes the user's own."""
    hardware, overrides = job.cluster.hardware, job.cluster.overrides
    if isinstance(hardware, str):
        return (
            hardware_state(hardware_from({"base": hardware, **overrides}, name=hardware))
            if overrides
            else hardware
        )
    return hardware_state(hardware) | (overrides or {})


def work_state(job: Job) -> dict[str, Any]:
    """All that the user chooses, and nothing that a search would."""
    model, work = job.model, job.workload
    is_preset = model.name in model_names() and model_named(model.name) == model
    numerics = {key: value for key, value in job.recipe.to_dict().items() if key not in SWITCHES}
    return {
        "model": model.name if is_preset else model,
        "hardware": _hardware(job),
        "chips": job.cluster.chips,
        **{key: getattr(job.cluster, key) for key in CLUSTER_KEYS},
        "seq_len": work.seq_len,
        "batch": work.global_batch,
        "precision": None if work.precision == "bf16" else work.precision,
        "plan.document_len": work.document_len,
        **flattened(numerics, "plan.recipe."),
    }


def job_state(job: Job, *, undecided: bool = False) -> dict[str, Any]:
    """With `plan.exact`, blanks take the trainer's usual values, so the page prices this very job."""
    layout, pins = job.layout, pins_of(job)
    follow_the_chips = {"dp", *["shard"] * (layout.shard == layout.dp)}
    pins = {key: value for key, value in pins.items() if key not in follow_the_chips}
    stack = {key: getattr(job.stack, key) for key in STACK_KEYS}
    if job.stack.bf16_gradients:
        stack["recipe.gradients"] = "bf16"
    return (
        work_state(job)
        | flattened(pins | stack | {"exact": True, "undecided": undecided or None}, "plan.")
        | {"view": "plan"}
    )
