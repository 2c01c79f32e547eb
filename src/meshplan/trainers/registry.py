"""The trainers by name."""

from meshplan.errors import InputError, shown, suggestion
from meshplan.trainers import accelerate, deepspeed, maxtext, megatron, torchtitan, transformers
from meshplan.trainers.base import Trainer

# `plan` searches these by default.
TRAINERS: dict[str, Trainer] = {
    module.TRAINER.name: module.TRAINER for module in (megatron, torchtitan, deepspeed, maxtext)
}
# All of them. `plan` searches these others only when the user or the recipe asks for one.
EXPORT_TARGETS: dict[str, Trainer] = TRAINERS | {
    module.TRAINER.name: module.TRAINER for module in (accelerate, transformers)
}


def trainer_named(name: str, among: dict[str, Trainer] = EXPORT_TARGETS) -> Trainer:
    key = name.strip().lower()
    if key not in among:
        raise InputError(f"Unknown trainer {shown(name)}. {suggestion(name, among)}")
    return among[key]


def trainer_of_framework(framework: str) -> str:
    """The trainer for a `stack.framework`. If there is none, the framework's own name."""
    return next((each.name for each in EXPORT_TARGETS.values() if each.framework == framework), framework)
