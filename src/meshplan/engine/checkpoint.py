"""Checkpoints that any layout can resume: FOLDER/step-N holds torch's files and our `checkpoint.json`."""

import json
import os
import pickle
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader

from meshplan.engine.meshes import local
from meshplan.engine.model import SECOND_COPY
from meshplan.errors import InputError, shown
from meshplan.files import write_text
from meshplan.readers.documents import read_document
from meshplan.spec.base import Count, CountOrZero, Value
from meshplan.spec.job import Workload
from meshplan.spec.model import Model

MANIFEST = "checkpoint.json"
_DRAFT = ".unfinished"


class Manifest(Value):
    """What was being trained, and how far it had come."""

    version: Literal[1] = 1
    step: CountOrZero  # steps done
    steps: Count
    learning_rate: float
    seed: CountOrZero
    data_crc32: CountOrZero
    model: Model
    workload: Workload


def step_folder(folder: Path, step: int) -> Path:
    return folder / f"step-{step}"


def saved_steps(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"step-([0-9]+)", each.parent.name) for each in folder.glob(f"*/{MANIFEST}"))
    return sorted(int(match[1]) for match in matches if match)


def check_folder(folder: Path, steps: Iterable[int], *, force: bool) -> None:
    """Refuse before training if a save would fail, or replace anything."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot write checkpoints to {folder}: {nearest} is not a writable folder.")
    for path in (step_folder(folder, step) for step in steps):
        if os.path.lexists(path) and not (force and (path / MANIFEST).is_file()):
            fix = "pass --force to replace it" if (path / MANIFEST).is_file() else "move it away"
            raise InputError(f"{path} already exists. Choose another folder, or {fix}.")


def open_checkpoint(path: Path) -> tuple[Path, Manifest]:
    """A step's folder, or the latest in a folder of them."""
    if not os.path.isfile(path / MANIFEST):
        steps = saved_steps(path) if os.path.isdir(path) else []
        if not steps:
            raise InputError(f"{path} holds no checkpoint. Give the folder that --checkpoint wrote.")
        path = step_folder(path, steps[-1])
    return path, Manifest.parse(read_document(path / MANIFEST), at=str(path / MANIFEST))


def changes(saved: Manifest, now: Manifest, path: Path) -> list[str]:
    """Warnings of what differs from the run that saved the checkpoint. Refuses what cannot differ."""
    was, wanted = saved.model.to_dict(), now.model.to_dict()
    for key in sorted((was.keys() | wanted.keys()) - {"name", "family"}):
        if was.get(key) != wanted.get(key):
            raise InputError(
                f"model.{key} is {shown(wanted.get(key))}, but it is {shown(was.get(key))} in {path}. "
                "Resume with the same model."
            )
    if saved.step >= now.steps:
        raise InputError(
            f"--steps is {now.steps}, but {path} has done {saved.step}. Give the total to reach."
        )
    words = {
        "steps": "--steps",
        "learning_rate": "--learning-rate",
        "seed": "--seed",
        "data_crc32": "the data",
    }
    changed = [
        words.get(key, key) for key in (*words, "workload") if getattr(saved, key) != getattr(now, key)
    ]
    if not changed:
        return []
    return [f"Changed since {path}, so losses will differ from that run's: {', '.join(changed)}."]


def save(state: dict[str, Tensor], folder: Path, manifest: Manifest) -> Path:
    """Every rank calls this. The checkpoint gets its name only once it is whole."""
    final, draft = step_folder(folder, manifest.step), folder / _DRAFT
    if dist.get_rank() == 0:
        discard_unfinished(folder)
    dist.barrier()
    state_dict_saver.save(_without_copies(state), checkpoint_id=draft)
    if dist.get_rank() == 0:
        write_text(draft / MANIFEST, json.dumps(manifest.to_dict(), indent=2) + "\n", force=False)
        replaced = folder / ".replaced"
        if final.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            final.rename(replaced)
        draft.rename(final)
        shutil.rmtree(replaced, ignore_errors=True)
    dist.barrier()
    return final


def discard_unfinished(folder: Path) -> None:
    """Remove what a save left behind when it was cut short."""
    shutil.rmtree(folder / _DRAFT, ignore_errors=True)


def load(state: dict[str, Tensor], path: Path) -> None:
    """Every rank calls this, to fill its own shares."""
    try:
        state_dict_loader.load(_without_copies(state), storage_reader=_SafeReader(path))
    except (CheckpointException, OSError, EOFError, pickle.UnpicklingError):
        raise InputError(f"{path} is damaged or incomplete. Resume from an earlier step.") from None
    with torch.no_grad():
        for name in state.keys() - _without_copies(state).keys():
            local(state[name]).copy_(local(state[name.removesuffix(SECOND_COPY)]))


def _without_copies(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in state.items() if not name.endswith(SECOND_COPY)}


class _SafeReader(FileSystemReader):
    """Torch's index of a checkpoint is a pickle, which could otherwise run any code."""

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    _ALLOWED = re.compile(
        r"torch\.distributed\.checkpoint\.(metadata:(\w*Meta(data)?|MetadataIndex|TensorProperties"
        r"|_MEM_FORMAT_ENCODING)|filesystem:_StorageInfo)"
        r"|torch:(Size|float32)|torch\.serialization:_get_layout|pathlib(\._local)?:PosixPath"
    )

    def find_class(self, module: str, name: str) -> Any:
        if not self._ALLOWED.fullmatch(f"{module}:{name}"):
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint")
        return super().find_class(module, name)
