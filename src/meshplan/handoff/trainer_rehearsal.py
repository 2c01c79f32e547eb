"""Run a job's export in its own trainer, without the accelerators, and compare the peak with the estimate.

A trainer takes part by having rehearsal.py in its folder, with `PYTHON`, `REQUIREMENTS` and `ENVIRONMENT`,
and beside it rehearsal_script.py. The script runs in the trainer's Python, on a folder with the export and
job.json. It prints JSON lines: any number with `progress`, and last either `peak_bytes` and `basis` (and,
if it likes, the `stage` and the bytes of `parts`) or `refused`.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from meshplan.errors import InputError, shown
from meshplan.estimator.estimate import estimate_job
from meshplan.formatting import GIB
from meshplan.handoff.export import export_files, write_export
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.trainers.base import Trainer
from meshplan.trainers.presets import with_recipe
from meshplan.trainers.registry import EXPORT_TARGETS, trainer_of_framework

STAGE_VARIABLE = "MESHPLAN_STAGE"  # the pipeline stage that a script should count, if it counts only one
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "LANG", "OMP_NUM_THREADS")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "disabled"}


@dataclass(frozen=True)
class TrainerRehearsal:
    """Bytes are for one chip. Field names are the JSON keys."""

    trainer: str
    version: str
    stage: int
    peak_bytes: int | None  # None if the trainer refused the job
    estimated_bytes: int
    capacity_bytes: int
    basis: str | None  # what the trainer's figure counts
    refused: str | None
    parts: dict[str, int] = field(default_factory=dict)  # of the trainer's figure, in its own terms


def _module_name(trainer: Trainer) -> str:
    return f"{trainer.export_package}.rehearsal"


def _trainer_of(job: Job) -> Trainer:
    able = {name: each for name, each in EXPORT_TARGETS.items() if find_spec(_module_name(each))}
    trainer = able.get(trainer_of_framework(job.stack.framework))
    if trainer is None:
        frameworks = ", ".join(dict.fromkeys(each.framework for each in able.values()))
        raise InputError(
            f"stack.framework is {job.stack.framework}, which cannot be rehearsed without its accelerators. "
            f"Use one of {frameworks}, or leave out --with-trainer.",
            field="stack.framework",
        )
    return trainer


def _how_to_install(trainer: Trainer, needs: ModuleType) -> str:
    folder = f"{trainer.name}-env"
    return (
        f"Make one, and pass --python {folder}/bin/python:\n"
        f"  python{needs.PYTHON} -m venv {folder}\n"
        f"  {folder}/bin/pip install {shlex.join(needs.REQUIREMENTS)}"
    )


def _interpreter(python: str | None) -> str:
    """Symbolic links are not resolved, as Python finds its virtual environment from the link's path."""
    if python is None:
        return sys.executable
    path = Path(python).expanduser()
    found = shutil.which(
        str(path / "bin" / "python" if path.is_dir() else path if os.sep in python else python)
    )
    if found is None:
        raise InputError(f"--python is {shown(python, 200)}, which is no program. Give the path of a Python.")
    return os.path.abspath(found)


@cache
def _without_network() -> tuple[str, ...]:
    """The words that start a command with no network, where Linux lets a user do that."""
    words = ("unshare", "--user", "--map-root-user", "--net")
    with suppress(OSError):
        if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
            return words
    return ()


def _last_answer(lines: Iterable[str], on_progress: Callable[[str], None]) -> dict[str, Any]:
    """The script's last JSON answer. The trainer prints to the same stream, so other lines are skipped."""
    answer: dict[str, Any] = {}
    for line in lines:
        try:
            message = json.loads(line) if line.startswith("{") else {}
        except ValueError:
            continue
        if "progress" in message:
            on_progress(str(message["progress"]))
        elif "peak_bytes" in message or "refused" in message:
            answer = message
    return answer


def _run(
    command: list[str], folder: Path, environment: dict[str, str], on_progress: Callable[[str], None]
) -> dict[str, Any] | str:
    """The script's answer, or else the last line of its error output."""
    with (folder / "errors.log").open("w+", encoding="utf-8", errors="replace") as errors:
        # In a session of its own, Ctrl-C reaches only us, and all that it starts can be stopped together.
        with subprocess.Popen(
            [*_without_network(), *command],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                answer = _last_answer(process.stdout or (), on_progress)
                status = process.wait()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if answer:
            return answer
        if status == -signal.SIGKILL:
            return "it was killed, perhaps for lack of memory"
        errors.seek(0)
        lines = [line.strip() for line in errors if line.strip()]
        raised = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception"))]
        return (raised or lines or [f"it ended with status {status}"])[-1][:400]


def rehearse_with_trainer(
    job: Job,
    python: str | None = None,
    *,
    stage: int | None = None,
    profile: Profile | None = None,
    on_progress: Callable[[str], None] = lambda words: None,
) -> TrainerRehearsal:
    """`python` has the trainer installed (default: this one). `stage` defaults to the fullest stage."""
    if stage is not None and not 0 <= stage < job.layout.pp:
        raise InputError(
            f"--stage is {stage}, but layout.pp is {job.layout.pp}. Use 0 to {job.layout.pp - 1}."
        )
    trainer, interpreter = _trainer_of(job), _interpreter(python)
    export, memory = export_files(job), estimate_job(job, profile).memory
    fullest = max(memory.stages, key=lambda each: each.allocated_gib).stage
    needs = import_module(_module_name(trainer))
    script = Path(str(needs.__file__)).with_name("rehearsal_script.py")
    with TemporaryDirectory(prefix="meshplan-") as temporary:
        folder = Path(temporary)
        write_export(export, folder / "export", force=False)
        (folder / "export" / "job.json").write_text(json.dumps(with_recipe(job).to_dict()), encoding="utf-8")
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ} | _OFFLINE
        environment |= {"HOME": temporary, "TMPDIR": temporary, **needs.ENVIRONMENT}
        environment[STAGE_VARIABLE] = str(fullest if stage is None else stage)
        answer = _run(
            [interpreter, "-P", str(script), str(folder / "export")], folder, environment, on_progress
        )
    if isinstance(answer, str):
        raise InputError(
            f"{python or 'This Python'} could not run {trainer.title} ({answer.rstrip('.')}). "
            f"It takes Python {needs.PYTHON} with {trainer.title} {trainer.version}. "
            f"{_how_to_install(trainer, needs)}"
        )
    counted = answer.get("stage", fullest)
    return TrainerRehearsal(
        trainer=trainer.name,
        version=trainer.version,
        stage=counted,
        peak_bytes=None if "refused" in answer else int(answer["peak_bytes"]),
        estimated_bytes=round(memory.stages[counted].allocated_gib * GIB),
        capacity_bytes=round(memory.capacity_gib * GIB),
        basis=answer.get("basis"),
        refused=answer.get("refused"),
        parts=answer.get("parts", {}),
    )
