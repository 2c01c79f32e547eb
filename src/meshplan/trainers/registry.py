"""The trainers by name."""

from meshplan.errors import InputError, shown, suggestion
from meshplan.trainers import accelerate, deepspeed, maxtext, megatron, torchtitan, transformers
from meshplan.trainers.base import Trainer

# The ones that a search covers.
TRAINERS: dict[str, Trainer] = {
    module.TRAINER.name: module.TRAINER for module in (megatron, torchtitan, deepspeed, maxtext)
}
EXPORT_TARGETS: dict[str, Trainer] = TRAINERS | {
    module.TRAINER.name: module.TRAINER for module in (accelerate, transformers)
}


def trainer_named(name: str, among: dict[str, Trainer] = EXPORT_TARGETS) -> Trainer:
    key = name.strip().lower()
    if key not in among:
        raise InputError(f"Unknown trainer {shown(name)}. {suggestion(name, among)}")
    return among[key]


def trainer_of_framework(framework: str) -> str:
    """The name of the trainer that runs it. Where none does, its own, which `trainer_named` refuses."""
    return next((each.name for each in EXPORT_TARGETS.values() if each.framework == framework), framework)
