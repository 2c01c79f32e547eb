"""Compare two jobs by what a trainer would run, ignoring labels and keys that have no effect."""

from typing import Any

from meshplan.launch_files.models import shape_of
from meshplan.launch_files.splits import split_of
from meshplan.spec.job import Job
from meshplan.trainers.presets import recipe_in_effect
from meshplan.trainers.registry import EXPORT_TARGETS, trainer_of_framework


def meaning_of(job: Job) -> dict[str, Any]:
    """Everything that a trainer must be told about the job, under keys such as "layout.tp"."""
    layout, stack = job.layout, job.stack
    spread = {key: value for key, value in layout if not key.endswith("_stage_less")}
    spread["stages"] = split_of(job)
    software = {key: value for key, value in stack if key not in ("year", "bf16_gradients")}
    software["attention"] = stack.attention if stack.attention in ("naive", "flash1") else None
    if layout.tp == 1:
        spread["sp"] = software["tp_overlap"] = False
    if layout.pp == 1:
        spread["schedule"] = None
    if layout.zero == 0 or layout.shard * layout.cp == 1:
        spread |= {"zero": 0, "shard": 1}
    workload = dict(job.workload)
    workload["document_len"] = job.workload.document_len is not None  # a trainer is told only to mask them
    sections = {
        "model": shape_of(job.model, job.workload.seq_len),
        "cluster": {"chips": job.cluster.chips},
        "workload": workload,
        "layout": spread,
        "stack": software,
        "recipe": recipe_in_effect(job),
    }
    meaning = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    trainer = EXPORT_TARGETS.get(trainer_of_framework(stack.framework))
    return trainer.exporter.canonical(job, meaning) if trainer else meaning


def differences(one: Job, other: Job) -> list[str]:
    """The keys of `meaning_of` in which the jobs differ."""
    first, second = meaning_of(one), meaning_of(other)
    return [key for key, value in first.items() if second.get(key, value) != value]
