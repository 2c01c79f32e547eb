"""The recipe of a script: its adapters, number formats, optimizer and kernels."""

import re
from typing import Any

from meshplan.catalog.models import is_stored_in_4_bits
from meshplan.errors import InputError, shown
from meshplan.launch_files.config_format import Given
from meshplan.spec.model import Model
from meshplan.spec.module_names import EVERY_TARGET
from meshplan.spec.recipe import Recipe
from meshplan.trainers.transformers import adapters
from meshplan.trainers.transformers.arguments import (
    EXPERTS,
    LIGER,
    LIGER_LAYERS,
    LIGER_LOSS,
    TRAINER,
    Arguments,
)
from meshplan.trainers.transformers.optimizers import OPTIMIZERS
from meshplan.trainers.transformers.script_rules import has_liger_kernels

DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16", "torch.bfloat16"), "bf16"),
    **dict.fromkeys(("float16", "fp16", "half", "torch.float16"), "fp16"),
    **dict.fromkeys(("float32", "fp32", "float", "torch.float32"), "fp32"),
    **dict.fromkeys(("auto", "none"), "auto"),
}
# The end of a name such as Qwen2.5-7B-AWQ, which says that the checkpoint is quantised.
_QUANTISED = re.compile(r"[-_.](gptq|awq|aqlm|bnb|nf4|int[48]|[48]-?bit)(?![a-z]).*", re.IGNORECASE)
_METHODS = ("lora", "qlora", "full", "none", "")


def dtype_of(arguments: Arguments, key: str) -> str | None:
    return arguments.choice(arguments.name(key), DTYPES)


def lora_of(arguments: Arguments, model: Model | None, given: Given) -> dict[str, Any] | None:
    """The rank, the targets and the base if it is quantised. None for full training."""
    method, base = arguments.word("finetuning_type"), _quantised_base(arguments)
    if method not in _METHODS:
        raise InputError(
            f"{arguments.spelled(arguments.name('finetuning_type'))} is {shown(method)}, which meshplan "
            "does not price. It knows full training, LoRA and QLoRA."
        )
    rank = arguments.whole(arguments.name("lora_r"), least=0)
    listed = arguments.name("lora_target_modules")
    named = " ".join(arguments.words(listed)) or arguments.text(listed)
    decided = bool(method) or arguments.states("use_peft") or "use_peft" in arguments.script.defaults
    switched = [arguments.is_on("use_peft"), arguments.is_on("use_qlora"), method.endswith("lora")]
    if given.recipe.get("lora"):
        lora = Recipe.parse({"lora": given.recipe["lora"]}, at="recipe").lora
        return dict(lora) if lora else None
    if not (any(switched) or (rank and not decided)):
        if base:
            raise InputError(
                f"it loads a {base} base, which cannot be trained without adapters. Pass --lora RANK."
            )
        return None
    if not rank:
        arguments.notes.append("It gives no LoRA rank, so PEFT's 8 is assumed. See --lora.")
    return {"rank": rank or 8, "targets": _targets(arguments, named, model)} | (
        {"base": base} if base else {}
    )


def quantised_suffix(model_name: str) -> str:
    found = _QUANTISED.search(model_name.rpartition("/")[2][:200])
    return found[0] if found else ""


def report_unseen_adapters(arguments: Arguments, program: str) -> None:
    """A user's own script may add LoRA in its code. Its name, or an option such as --lora_alpha, hints so."""
    if any(map(arguments.states, ("use_peft", "finetuning_type"))):
        return
    hints = [key for key in arguments.values if key.startswith("lora-")]
    if "lora" in program.lower() or (hints and arguments.script is TRAINER):
        arguments.add_as("unknown-adapters", "any LoRA", "that the script adds in its code")
        arguments.notes.append("No option turns LoRA on, so all weights are taken to be trained. See --lora.")


def _quantised_base(arguments: Arguments) -> str | None:
    bits, hub_id = arguments.word("quantization_bit"), arguments.peek(arguments.name("model_name_or_path"))
    if suffix := quantised_suffix(hub_id or "").lower():
        bits = "8" if re.search(r"int8|8-?bit", suffix) else "4"
        if re.search(r"aqlm|int[23]|[23]-?bit", suffix):
            arguments.add_as("unknown-quantisation", "a base of under 4 bits,", suffix[1:])
    four = [arguments.is_on("load_in_4bit"), arguments.is_on("use_qlora"), is_stored_in_4_bits(hub_id or "")]
    eight = arguments.is_on("load_in_8bit") or bits == "8"
    if bits not in ("", "4", "8", "16", "32"):
        raise InputError(f"it quantises the base to {shown(bits)} bits. meshplan prices 4 and 8.")
    if any(four) or bits == "4" or (arguments.word("finetuning_type") == "qlora" and not eight):
        return "4bit"
    return "8bit" if eight else None


def _targets(arguments: Arguments, named: str | None, model: Model | None) -> list[str]:
    if named == "default":
        return sorted(adapters.default_targets(model))
    targets, unknown = adapters.targets_named(named or "", model)
    if unknown:
        arguments.add_as("unknown-lora-targets", "LoRA on", " ".join(unknown[:8]))
    if not targets:
        arguments.notes.append(
            "It names no LoRA targets that are known, so every matrix but the head is assumed."
        )
    return sorted(targets or EVERY_TARGET)


def report_dropout(arguments: Arguments, *, stores_activations: bool) -> None:
    """LoRA dropout stores a copy of each adapter's input. That costs memory if layers are not recomputed."""
    rate = arguments.peek("lora_dropout") or "0"
    if stores_activations or not rate.strip("0."):
        arguments.accept("lora_dropout")
    if stores_activations and rate.strip("0."):
        arguments.add_as("unknown-lora-dropout", arguments.spelled("lora_dropout"), rate)


def numerics(
    arguments: Arguments, lora: dict[str, Any] | None, precision: str, *, mixed: bool, pretrained: bool
) -> dict[str, Any]:
    """How weights, gradients and state are stored. `mixed` says whether autocast is on."""
    library, loaded = arguments.sharded_by, dtype_of(arguments, "dtype")
    quantised = bool(lora and lora.get("base") in ("4bit", "8bit"))
    has_checkpoint = pretrained or bool(lora)
    if library == "deepspeed":  # it casts the whole model
        half = precision != "fp32"
    else:  # transformers 5 loads a checkpoint in its own type, and makes a new model in fp32
        half = loaded in ("bf16", "fp16") or (loaded != "fp32" and precision != "fp32" and has_checkpoint)
        if half and loaded is None and pretrained and (lora or not library):
            arguments.notes.append("It does not give a dtype for the weights, so 16 bits are assumed.")
    trained_half = half and precision == "bf16"
    recipe: dict[str, Any] = {}
    adapter = dtype_of(arguments, "adapter_dtype")
    if lora:
        cast = quantised and precision == "bf16" and arguments.script.casts_quantised_adapters
        trained_half = adapter == "bf16" if adapter else cast  # PEFT makes them fp32
        recipe["lora"] = {
            "base": "16bit" if half else "fp32",
            "fp32_activations": quantised and not half and precision != "fp32",
        } | lora
    if library == "fsdp" and mixed and not (lora and lora.get("base") == "4bit"):
        trained_half = False  # accelerate/utils/fsdp_utils.py upcasts the shards
    stored = "bf16" if trained_half else "fp32"
    traffic = dtype_of(arguments, "reduce_dtype") or precision
    return recipe | {
        "master_weights": "none" if trained_half else "fp32",
        "optimizer_state": stored,
        "gradients": stored,
        "gradient_traffic": stored if library != "fsdp" else "fp32" if traffic == "fp32" else "bf16",
    }


def optimizer(arguments: Arguments) -> dict[str, Any]:
    """An optimizer that is not modelled is priced as AdamW, and listed."""
    word = arguments.word("optim") or "adamw_torch_fused"
    if word not in OPTIMIZERS:
        arguments.add_as("unknown-optimizer", arguments.spelled(arguments.name("optim")), word)
    name, state = OPTIMIZERS.get(word, ("adamw", None))
    return {"optimizer": name} | ({"optimizer_state": state} if state else {})


def kernels(arguments: Arguments, model: Model | None, *, compiled: bool) -> dict[str, Any]:
    arguments.set_defaults({arguments.name(key): True for key in (LIGER_LOSS, LIGER_LAYERS)})
    liger = arguments.is_on(LIGER)
    if liger and model and model.family and not has_liger_kernels(model):
        arguments.notes.append(f"Liger Kernel has nothing for {model.family} models, so it has no effect.")
        liger = False
    by_liger = arguments.is_on(LIGER_LOSS) and liger and not arguments.states("chunked_loss")
    chunked = arguments.is_on("chunked_loss") or by_liger
    if chunked and not liger and not arguments.states("chunked_loss"):
        arguments.notes.append(
            f"The loss is priced as chunked, as {arguments.script.title} computes it. Earlier releases keep "
            "whole logits: for those pass --loss plain."
        )
    recipe = {
        "loss": "chunked" if chunked else "fused" if compiled else "plain",
        "fused_kernels": compiled | (arguments.is_on(LIGER_LAYERS) & liger),
    }
    if (experts := arguments.word(EXPERTS)) and (model is None or model.moe):
        recipe["expert_kernels"] = "looped" if experts == "eager" else "grouped"
    return recipe
