"""A script with the Trainer's or TRL's arguments, as flags or in a file."""

from typing import Any

from meshplan.launch_files.options import key_of
from meshplan.launch_files.programs import base_names
from meshplan.trainers.transformers import front_ends
from meshplan.trainers.transformers.arguments import MICRO_BATCH
from meshplan.trainers.transformers.other_training import method_named
from meshplan.trainers.transformers.read import read
from meshplan.trainers.transformers.unmodelled import format_of

_TELLING = {key_of(MICRO_BATCH), "model-name-or-path"}


def _recognises(words: list[str], document: dict[Any, Any]) -> bool:
    names = base_names(words)
    flags = {key_of(word.partition("=")[0]) for word in words if word.startswith("--")}
    scripts = [name for name in names if name.endswith(".py")]
    by_name = any("sft" in name or method_named(name) for name in scripts) and "config" in flags
    by_trl = "trl" in names[:-1] and (method_named(words[names.index("trl") + 1]) or "sft" in names)
    # Scripts that merge, convert or serve a model name one too, but they have no batch and no training to do.
    trains = key_of(MICRO_BATCH) in flags or (
        "model-name-or-path" in flags and bool(flags & {"do-train", "learning-rate"})
    )
    return bool(trains or by_name or by_trl or _TELLING & {key_of(str(key)) for key in document})


FORMATS = (format_of("Transformers", "transformers", _recognises, read, priority=5), *front_ends.FORMATS)
