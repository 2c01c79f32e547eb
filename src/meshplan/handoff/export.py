"""From a job to the files that launch it."""

from dataclasses import dataclass, replace
from os.path import isfile
from pathlib import Path

from meshplan.catalog.hardware import LARGEST_HOST, chip_of, host_size
from meshplan.errors import InputError
from meshplan.files import check_writable, write_text
from meshplan.handoff.comment import comment_for
from meshplan.handoff.launch import Launch, parse_launch
from meshplan.handoff.meaning import differences, meaning_of
from meshplan.handoff.nearest import nearest_layout
from meshplan.handoff.script_text import launch_script, resized_slurm_script, slurm_script
from meshplan.launch_files.config_format import Draft, Given
from meshplan.launch_files.options import text_of
from meshplan.launch_files.scripts import nodes_of
from meshplan.readers.jobs import only_job, parse_jobs
from meshplan.readers.text import name_of, read_text
from meshplan.spec.job import CURRENT_YEAR, Job
from meshplan.spec.model import Model
from meshplan.spec.shapes import parts_text
from meshplan.trainers.base import Trainer
from meshplan.trainers.presets import with_recipe
from meshplan.trainers.refusal import refusal
from meshplan.trainers.registry import EXPORT_TARGETS, trainer_named
from meshplan.trainers.table import check_priceable

LAUNCH, SLURM = "launch.sh", "slurm.sbatch"


@dataclass(frozen=True)
class Export:
    trainer: str
    version: str  # of the trainer
    files: dict[str, str]  # by name, launch.sh first
    supply: tuple[str, ...]  # what the user must provide
    notes: tuple[str, ...]
    job: Job


def export_files(job: Job, trainer: str | None = None, *, slurm: bool = False) -> Export:
    """The files that launch the job on a trainer, by default the job's own.

    They are read back as `check` would read them. If that gives a different job, the export is refused.
    """
    target = _target_for(job, trainer)
    notes = _notes(job, target)
    job = job.model_copy(update={"stack": job.stack.model_copy(update={"framework": target.framework})})
    if reason := _model_refusal(job.model, target, job.workload.seq_len) or refusal(job, target.name):
        raise InputError(f"{reason} {_way_forward(job, target)}")
    check_priceable(job)  # the chip must have the precision and the switches too
    draft = target.exporter.write(with_recipe(job))
    draft = replace(draft, notes=[*draft.notes, *notes])
    launch = _read_back(job, target, draft)
    if lost := differences(job, launch.job):
        stated = ", ".join(f"{key} {text_of(meaning_of(job)[key])}" for key in lost)
        raise InputError(f"{target.title} cannot be set to {stated}. {_nearest(job, launch.job)}")
    comment = comment_for(job, launch.job) | ({} if launch.states_model else comment_for(job))
    files = {LAUNCH: launch_script(job, target, draft, comment), **draft.files}
    if slurm:
        files[SLURM] = slurm_script(job)
    supply = tuple(f"{name}: {meaning}" for name, meaning in draft.supply.items())
    return Export(target.name, target.version, files, supply, tuple(draft.notes), job)


def read_job_for(path: Path, trainer: str | None) -> Job:
    """The job in a file. If it names no framework, its omitted keys get the defaults of this trainer."""
    text, name = read_text(path), name_of(path)
    job = only_job(parse_jobs(text, name, base=path.parent), name)
    if trainer is None or "framework" in job.stack.model_fields_set:
        return job
    over = {"stack": {"framework": trainer_named(trainer).framework}}
    return only_job(parse_jobs(text, name, base=path.parent, over=over), name)


def write_export(export: Export, folder: Path, *, force: bool) -> list[Path]:
    """An earlier export's Slurm script is resized, or it would start this job on the old one's nodes."""
    files = dict(export.files)
    if SLURM not in files and isfile(folder / SLURM):
        files[SLURM] = resized_slurm_script(read_text(folder / SLURM), export.job, str(folder / SLURM))
    paths = [folder / name for name in files]
    check_writable(paths, force=force)
    for path, text in zip(paths, files.values(), strict=True):
        write_text(path, text, force=force, executable=text.startswith("#!"))
    return paths


def unexportable(model: Model, trainer: str, seq_len: int | None = None) -> str | None:
    """Why the trainer cannot build this model, if it cannot. A window of `seq_len` or more is ignored."""
    return _model_refusal(model, trainer_named(trainer), seq_len)


def _target_for(job: Job, trainer: str | None) -> Trainer:
    if trainer is not None:
        return trainer_named(trainer)
    for target in EXPORT_TARGETS.values():
        if target.framework == job.stack.framework:
            return target
    raise InputError(
        f"stack.framework is {job.stack.framework}, which has no export. "
        f"Pass --to with one of {', '.join(EXPORT_TARGETS)}."
    )


def _read_back(job: Job, target: Trainer, draft: Draft) -> Launch:
    def open_file(path: str) -> tuple[str, str] | None:
        name = path.rpartition("/")[2]
        return (name, draft.files[name]) if name in draft.files else None

    text = launch_script(job, target, draft, comment_for(job))
    return parse_launch(text, LAUNCH, Given(), open_file)


def _model_refusal(model: Model, target: Trainer, seq_len: int | None) -> str | None:
    missing = target.exporter.lacks(model, seq_len)
    if not missing:
        return None
    return f"The {target.title} export cannot build this model's {parts_text(missing)}."


def _notes(job: Job, target: Trainer) -> list[str]:
    unset = "learning rate, RoPE base, activation function" + (", router scoring" if job.model.moe else "")
    notes = [f"Set these yourself, as they do not change the cost and so a job lacks them: {unset}."]
    if job.stack.framework != target.framework:
        notes.append(f"The job names {job.stack.framework}, so its estimate does not hold for this trainer.")
    if job.stack.year < CURRENT_YEAR:
        notes.append(f"The job's estimate is for the software of {job.stack.year}; this version is newer.")
    (nodes, each), host = nodes_of(job), host_size(job.cluster)
    if nodes > 1 and each < host and chip_of(job.cluster).fabric != "torus":
        notes.append(f"All nodes run equally many processes, so each uses {each} of its {host} chips.")
    return notes + _rack_notes(job)


def _rack_notes(job: Job) -> list[str]:
    """Where NVLink joins several nodes, the estimate assumes things that only the user's site can arrange."""
    chip, (nodes, each) = chip_of(job.cluster), nodes_of(job)
    rack = chip.scale_up_domain
    if chip.fabric != "switch" or rack <= LARGEST_HOST or nodes == 1:
        return []
    notes = [
        f"The estimate assumes that all nodes are in one rack, whose {rack} chips share NVLink."
        if job.cluster.chips <= rack
        else "The estimate assumes that ranks are numbered rack by rack, and that a tp, cp or ep group "
        "which fits in one rack is not split between two."
    ]
    if with_recipe(job).recipe.dispatcher == "hybridep" and job.layout.ep * job.layout.etp > each:
        notes.append("It also assumes that HybridEP uses NVLink between nodes. Set HybridEP up for that.")
    return notes


def _nearest(job: Job, other: Job) -> str:
    """A sentence that lists the keys in which `other` differs from `job`."""
    job, other = with_recipe(job), with_recipe(other)
    changes = [
        f"{section}.{key} {'left out' if value is None else text_of(value)}"
        for section in ("workload", "layout", "stack", "recipe")
        for key, value in getattr(other, section)
        if value != getattr(getattr(job, section), key) and key != "year"
    ]
    return f"The nearest job that it can run has {', '.join(changes)}."


def _way_forward(job: Job, trainer: Trainer) -> str:
    """What to do about a job that the trainer refuses: change the layout, or use another trainer."""
    chip, seq_len = chip_of(job.cluster), job.workload.seq_len
    if not trainer.exporter.lacks(job.model, seq_len):
        precision = job.workload.precision if job.workload.precision in trainer.precisions else "bf16"
        changed = job.model_copy(
            update={"workload": job.workload.model_copy(update={"precision": precision})}
        )
        if chip.peak_flops(precision) and not trainer.unsupported(job.model, chip, changed.workload):
            near = nearest_layout(changed, trainer) if refusal(changed, trainer.name) else changed
            if near is not None:
                return _nearest(job, near)
            return f"No layout near it would run. Search for one: meshplan plan --trainer {trainer.name}."
    others = [
        name
        for name, other in EXPORT_TARGETS.items()
        if other.default_on(chip)
        and not other.unsupported(job.model, chip, job.workload)
        and not other.exporter.lacks(job.model, seq_len)
    ]
    return f"Plan for {' or '.join(others)} instead." if others else "Write its configuration by hand."
