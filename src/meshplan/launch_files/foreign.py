"""Recognise the files and commands of trainers that are not read, to refuse them by name."""

import re
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any

from meshplan.errors import InputError
from meshplan.launch_files.options import flattened, key_of
from meshplan.readers.text import SCRIPT_SUFFIXES

_BY_FLAGS = (
    "To price it, give its model and settings as flags: meshplan estimate MODEL --hardware NAME --chips N "
    "--seq-len N --batch N --micro-batch N --tp N --pp N --trainer {}."
)
_GENERATES = "It also generates text and holds several models, which meshplan does not price."
_ITS_COMMAND = "Save the training command in it as a shell script, and check that."

# What it is, the way forward, and patterns of dotted keys that must all be present.
_DOCUMENTS: tuple[tuple[str, str, tuple[str, ...]], ...] = (
    ("a GPT-NeoX configuration", _BY_FLAGS.format("deepspeed"), ("(pipe|model)-parallel-size",)),
    (
        "a GPT-NeoX configuration",
        _BY_FLAGS.format("deepspeed"),
        ("num-layers", "pos-emb|seq-length", "hidden-size"),
    ),
    ("a nanotron configuration", _BY_FLAGS.format("nanotron"), (r"parallelism\.(dp|tp)", r"tokens\..*")),
    ("an llm-foundry configuration", _BY_FLAGS.format("fsdp"), ("device-train-microbatch-size",)),
    ("an llm-foundry configuration", _BY_FLAGS.format("fsdp"), ("max-duration", r"train-loader\..*")),
    ("a Primus experiment", _BY_FLAGS.format("megatron (or torchtitan)"), (r"modules\.\w+-trainer\..*",)),
    (
        "a Megatron-MoE-ModelZoo configuration, whose sizes come from that repository's scripts",
        "Save the pretrain_gpt.py command that they print as a shell script, and check that.",
        (r"MODEL-ARGS\..*",),
    ),
    ("a verl configuration for reinforcement learning", _GENERATES, (r"actor-rollout-ref\..*",)),
    ("a NeMo-RL configuration", _GENERATES, (r"policy\.generation\..*",)),
    (
        "a NeMo or Megatron-Bridge configuration",
        _BY_FLAGS.format("megatron"),
        (r"exp-manager\..*|model\.tensor-model-parallel-size",),
    ),
    ("a NeMo AutoModel configuration", _BY_FLAGS.format("fsdp"), (r"step-scheduler\..*",)),
    ("a LitGPT configuration", _BY_FLAGS.format("fsdp"), (r"train\.micro-batch-size", "out-dir")),
    ("an OLMo configuration", _BY_FLAGS.format("fsdp"), (r"model\.d-model", r"model\.n-layers")),
    ("a Levanter configuration", _BY_FLAGS.format("other"), (r"trainer\.train-batch-size", r"model\..*")),
    ("a Kubernetes manifest", _ITS_COMMAND, ("apiVersion", "kind")),
    ("a SkyPilot task", _ITS_COMMAND, ("run", r"resources\..*")),
    ("a Jupyter notebook, which is never run", _BY_FLAGS.format("NAME"), ("nbformat", "cells")),
    (
        "a Python project's settings, and no launch",
        "Give the training script.",
        (r"(build-system|tool)\..*",),
    ),
    ("a job", "Give it to meshplan estimate.", (r"model(\..*)?", r"cluster\.(hardware|chips)")),
    ("a model's config.json", "Give it to meshplan plan, or as --model beside a launch.", ("architectures",)),
)
# What it is, the way forward, and a pattern for one of its words.
_COMMANDS = (
    ("verl, for reinforcement learning", _GENERATES, r"verl\.trainer\.main\w*|\+*actor_rollout_ref\..*"),
    ("OpenRLHF", _GENERATES, r"openrlhf\.cli\.train_(ppo|rm|dpo|kto)\w*"),
    ("GPT-NeoX", _BY_FLAGS.format("deepspeed"), r"(.*/)?deepy\.py"),
    ("nanotron", _BY_FLAGS.format("nanotron"), r"(.*/)?nanotron/run_train\.py"),
    ("llm-foundry", _BY_FLAGS.format("fsdp"), r"composer|llmfoundry"),
    ("Primus", _BY_FLAGS.format("megatron (or torchtitan)"), r"(.*/)?primus-cli|.*primus/cli/main\.py"),
    (
        "NeMo or Megatron-Bridge",
        _BY_FLAGS.format("megatron"),
        r"(.*/)?megatron_gpt_\w+\.py|\+*model\.tensor_model_parallel_size=.*|nemo",
    ),
    ("LitGPT", _BY_FLAGS.format("fsdp"), r"litgpt"),
    ("Colossal-AI", _BY_FLAGS.format("other"), r"colossalai"),
)
_PYTHON = re.compile(
    r"^(?:#!.*python|import [\w.]+(?: as \w+|, .*)?$|from [\w.]+ import |def \w+\()", re.MULTILINE
)
_NO_TRAINING = ("pip", "pip3", "uv", "conda", "git", "ls", "cp", "mv", "rm", "ln", "which", "pkill", "grep")


def refuse_other_code(text: str, name: str) -> None:
    """Refuse Python and other code, before it is parsed as a shell script."""
    path = PurePath(name.lower())
    is_script = path.suffix in SCRIPT_SUFFIXES or "<<" in text or "python -c" in text
    if path.suffix == ".py" or (not is_script and _PYTHON.search(text[:20_000])):
        fix = _BY_FLAGS.format("NAME")
        raise InputError(
            f"{name} is Python code, which is never run. Check the command that starts it. {fix}"
        )
    if path.stem in ("dockerfile", "makefile") or path.suffix in (".md", ".rst", ".bat", ".ps1"):
        raise InputError(f"{name} is not a shell script. {_ITS_COMMAND}")


def refuse_foreign_document(document: dict[Any, Any]) -> None:
    keys = "\n".join(key_of(name)[:200] for name, _ in flattened(document))
    for kind, way_forward, patterns in _DOCUMENTS:
        if all(re.search(f"^(?:{pattern})$", keys, re.MULTILINE) for pattern in patterns):
            raise InputError(f"this is {kind}, so check does not read it. {way_forward}")


def foreign_command(words: list[str]) -> InputError | None:
    if not words or words[0] in _NO_TRAINING:
        return None
    # The value of an option, such as a job's name, says nothing of the program.
    pairs = zip(["", *words], words[:200], strict=False)
    programs = [
        word[:300]
        for before, word in pairs
        if not before.startswith("--") or "=" in before + word or "." in word
    ]
    for kind, way_forward, pattern in _COMMANDS:
        if any(map(re.compile(pattern).fullmatch, programs)):
            return InputError(f"it starts {kind}, which check does not read. {way_forward}")
    return None


def refuse_named_documents(
    words: Iterable[str], open_document: Callable[[str], dict[Any, Any] | None]
) -> None:
    """A script that no format knows may still name a configuration that says what it is."""
    paths = [word.rpartition("=")[2] for word in words if word.endswith((".yaml", ".yml"))]
    for document in filter(None, map(open_document, paths[-5:])):
        refuse_foreign_document(document)


def no_launch(kind: str, titles: Iterable[str]) -> InputError:
    known = f"check reads those of {', '.join(dict.fromkeys(titles))}."
    return InputError(f"no training launch was found in this {kind}. {known} {_BY_FLAGS.format('NAME')}")
