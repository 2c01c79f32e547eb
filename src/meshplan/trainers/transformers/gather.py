"""Collect a launch's options: the launcher's, the script's flags, and the files that they name."""

import re
from collections.abc import Mapping
from typing import Any

from meshplan.errors import InputError
from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.programs import CONFIG_FLAGS, base_names, configuration_named, program_at
from meshplan.readers.documents import parse_json
from meshplan.trainers.accelerate import config as accelerate
from meshplan.trainers.deepspeed import config as deepspeed
from meshplan.trainers.transformers.arguments import (
    CHECKPOINTING,
    EARLY_TRL,
    TRAINER,
    TRL,
    UNSEEN,
    Arguments,
    Script,
)

# Options that hold keys and values: as a table in YAML, as JSON text, or in a file.
TABLES = (
    *(f"{CHECKPOINTING}_kwargs", "activation_checkpointing_kwargs", "accelerator_config"),
    *("liger_kernel_config", "model_init_kwargs", "fsdp_config"),
)
_TRL_PROGRAM = re.compile(r"(trl|(run_)?sft\.py|trl\.scripts\.\w+|planned_train\.py)")
_TRL_KEYS = ("use_peft", "dataset_text_field", "dataset_num_proc", "packing_strategy", "assistant_only_loss")


def program_of(call: Invocation) -> tuple[str, int]:
    """The script's name, such as sft.py or `trl sft`, and the place of its first argument."""
    names, at = base_names(call.words), program_at(call.words)
    if "trl" in names[: -1 if at is None else at]:
        command = names.index("trl") + 1
        return f"trl {names[command]}", command + 1
    if at is not None:
        return names[at], at + 1
    return "", next((at for at, word in enumerate(call.words) if word.startswith("--")), 0)


def gather(call: Invocation) -> Arguments:
    """All options of the launch. Flags win over the script's file, as they do in TRL."""
    (program, at), document = program_of(call), call.document or {}
    launcher_only = accelerate.is_config(document) or deepspeed.is_config(document)
    arguments, flags = Arguments(as_flags=bool(call.words)), Arguments()
    flags.add_flags(call.words[at:])
    if accelerate.is_config(document):
        accelerate.add_config(arguments, call, document)
    elif launcher_only:
        deepspeed.add_config(arguments, document)
    elif call.words:
        accelerate.add_launcher(arguments, call, call.words[:at], flags)
        if path := flags.peek("--config") or configuration_named(call.words):
            document, arguments.as_flags = call.open_document(path), False
        arguments.accept(*CONFIG_FLAGS)
    if not launcher_only:
        add_document(arguments, call, document)
    arguments.absorb(flags)
    expand_tables(arguments, call)
    arguments.script = UNSEEN if launcher_only else _script(arguments, program)
    if document.get("max_length", 0) is None and not (flags.has("max_length") or call.given.seq_len):
        raise InputError(
            "max_length is null, so the data decides it. Pass --seq-len with the longest sequence."
        )
    return arguments


def add_document(arguments: Arguments, call: Invocation, document: Mapping[Any, Any]) -> None:
    """A script's YAML or JSON. DeepSpeed's configuration may stand inside it."""
    inner = document.get("deepspeed")
    arguments.add_document({key: value for key, value in document.items() if value is not inner})
    if isinstance(inner, dict):
        deepspeed.add_config(arguments, inner)
    else:
        arguments.add_document({"deepspeed": inner})


def _table_in(arguments: Arguments, call: Invocation, name: str) -> Mapping[Any, Any]:
    arguments.accept(name)
    text = (arguments.peek(name) or "").strip() if arguments.has(name) else ""
    if text.lower() in ("", "none", "null"):
        return {}
    if not text.startswith("{"):
        return call.open_document(text)
    table: dict[Any, Any] = parse_json(arguments.text(name) or "", arguments.spelled(name))
    return table


def expand_tables(arguments: Arguments, call: Invocation) -> None:
    """Add the keys of options that hold JSON or name a file, such as `deepspeed` and `fsdp_config`."""
    for name in TABLES:
        arguments.add_document(_table_in(arguments, call, name), f"{name}.")
    for name in arguments.names("deepspeed"):
        if table := _table_in(arguments, call, name):
            deepspeed.add_config(arguments, table)
    if arguments.values.get("deepspeed") == [] and arguments.sharded_by != "deepspeed":
        _add_script_made_deepspeed(arguments)
    for key in [key for key in arguments.values if key.startswith("fsdp-config.")]:
        spelling, value = arguments.spellings[key], arguments.text(key)
        arguments.drop([key])
        arguments.add_as(f"fsdp_{spelling.partition('.')[2].removeprefix('fsdp_')}", spelling, value)


def _add_script_made_deepspeed(arguments: Arguments) -> None:
    """With a bare --deepspeed, the script builds the configuration, as in DeepSpeed's own examples."""
    stage = arguments.whole("--zero_stage", least=0)
    arguments.sharded_by = "deepspeed"
    if stage is None:
        arguments.add_as("unknown-sharding", "the DeepSpeed configuration", "that the script builds")
    else:
        arguments.add_as(deepspeed.STAGE, arguments.spelled("--zero_stage"), stage)
    if not any(map(arguments.states, ("bf16", "fp16"))):
        arguments.set_defaults({"bf16": True})
        arguments.notes.append("It leaves the precision to your script, so bf16 is assumed. See --precision.")


def _script(arguments: Arguments, program: str) -> Script:
    if not (_TRL_PROGRAM.fullmatch(program.partition(" ")[0]) or any(map(arguments.has, _TRL_KEYS))):
        return TRAINER
    return EARLY_TRL if arguments.has("max_seq_length") or arguments.has("torch_dtype") else TRL
