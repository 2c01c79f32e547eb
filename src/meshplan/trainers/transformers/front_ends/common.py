"""Translations that several front ends need."""

import re

from meshplan.errors import InputError
from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.shell.unknown import known_part
from meshplan.trainers.transformers.front_ends.translation import Translation
from meshplan.trainers.transformers.optimizers import OPTIMIZERS

MODEL = "model_name_or_path"
# Words in a pattern for LoRA's targets that name a part of the model, and no matrix.
_PARTS = {"model", "language_model", "layers", "mlp", "self_attn", "cross_attn", "proj", "d", "w"}
_SAME_OPTIMIZER = {
    **dict.fromkeys(("optimi_adamw", "adopt_adamw", "adamc", "stable_adamw"), "adamw_torch"),
    **dict.fromkeys(("ao_adamw_8bit", "ao_adamw_fp8"), "adamw_torch_8bit"),
}


def set_precision(
    arguments: Translation, call: Invocation, precision: str, *, autocast: bool, loaded: str | None = None
) -> None:
    """`loaded` is the type of the weights, if it differs from the precision.

    --precision wins over the file.
    """
    precision = call.given.precision or precision
    half = precision if precision in ("fp16", "fp32") else "bf16"
    mixed = autocast or half == "fp16"  # torch cannot train in fp16 without its loss scaler
    flags = {name: mixed and precision == name for name in ("bf16", "fp16")}
    arguments.imply({**flags, "dtype": loaded or half})
    if precision != half:
        arguments.imply({"mixed_precision": "fp8"})
    elif arguments.sharded_by == "deepspeed" and half != "fp32":
        arguments.imply({half: True})


def usual_half(call: Invocation) -> str:
    return "bf16" if call.chip.bf16_flops else "fp16"


def set_targets(arguments: Translation, text: str) -> None:
    """From a list of modules or a regular expression, which is searched for names and never run."""
    names = [name for name in re.findall(r"[A-Za-z][\w-]*", text) if name not in _PARTS]
    arguments.imply({"lora_target_modules": " ".join(names)})


def set_optimizer(arguments: Translation, word: str, *, full: bool) -> None:
    """`word` is a value of the Trainer's `optim`, or of a front end's extension of it."""
    option, known = arguments.name("optim"), _SAME_OPTIMIZER.get(word, word)
    four_bit = word.endswith(("adamw_4bit", "adamw_torch_4bit"))  # priced with 8
    # The driver moves a paged optimizer's state to the host when the chip runs short. Adapters have little.
    if full and (four_bit or (word.startswith("paged") and word in OPTIMIZERS)):
        arguments.list_unmodelled("saves", option, arguments.written("optim") or word)
    arguments.imply({"optim": "adamw_torch_8bit" if four_bit else known})


def note_padding(arguments: Translation, *, packed: bool) -> None:
    if not packed:
        arguments.notes.append(
            "Its samples are not packed, so this is the worst case: every one as long as the limit."
        )


def refuse(kind: str, sign: str) -> InputError:
    """The error for a kind of training that is not modelled. `sign` is the option that shows it."""
    return InputError(
        f"it is {kind} (it has {known_part(sign)[:80]}), which meshplan does not price. "
        "It checks pre-training and supervised fine-tuning of language models."
    )


def refuse_if_set(arguments: Translation, kinds: dict[str, str]) -> None:
    """`kinds` maps an option to the kind of training that it turns on."""
    for option, kind in kinds.items():
        if arguments.is_set(option):
            raise refuse(kind, f"{arguments.spelled(option)} {arguments.written(option)}".strip())
