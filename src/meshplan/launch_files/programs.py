"""The training program in a command line: where it stands, and whether it trains."""

import re
from itertools import pairwise

from meshplan.launch_files.shell.unknown import known_part

TORCHTITAN_SCRIPTS = ("run_train.sh", "run_llama_train.sh")  # they start torchrun on one node
_LAUNCHER_MODULES = ("torch.distributed", "accelerate.", "deepspeed.")
_OTHER_WORK = re.compile(
    r"(?<![a-z])(eval|evaluate|evaluation|infer|inference|generate|generation|decode|predict|serve|server"
    r"|merge|convert|converter|export|preprocess)(?![a-z])"
)
_TRAINING = re.compile(r"train|tun(e|ing)|sft|clm")
CONFIG_FLAGS = ("--config", "--config_file", "--config-file")


def base_names(words: list[str]) -> list[str]:
    return [word.rpartition("/")[2] for word in words]


def program_at(words: list[str]) -> int | None:
    """The place of the Python script or module, which follows any launcher and its options."""
    for at, (before, word) in enumerate(pairwise(["", *words])):
        is_module = before in ("-m", "--module") and re.fullmatch(r"[A-Za-z_][\w.]*", word[:200])
        if word.endswith((".py", ".train", *TORCHTITAN_SCRIPTS)):
            return at
        # srun has a -m of its own, which takes a plain word such as `block`.
        if is_module and not word.startswith(_LAUNCHER_MODULES) and re.search(r"[._]", word):
            return at
    return None


def _program_name(words: list[str]) -> str:
    at = program_at(words)
    return "" if at is None else base_names(words)[at][-200:].lower()


def is_named_for_training(words: list[str]) -> bool:
    return bool(_TRAINING.search(_program_name(words)))


def is_other_work(words: list[str]) -> bool:
    """Whether the program's name says that it evaluates, serves or converts a model, as eval.py does."""
    return bool(_OTHER_WORK.search(_program_name(words))) and not is_named_for_training(words)


def only_evaluates(words: list[str]) -> bool:
    """Whether the flags of a program that can train tell it not to."""
    flags = {word.partition("=")[0].replace("_", "-") for word in words}
    by_trainer = bool(flags & {"--do-eval", "--do-predict"}) and "--do-train" not in flags
    return by_trainer or bool(flags & {"--skip-train", "--eval-only", "--task"})


def configuration_named(words: list[str]) -> str | None:
    """The YAML or JSON file of a program's options: its first argument, or the value of --config."""
    at = program_at(words)
    arguments = [] if at is None else [part for word in words[at + 1 :] for part in word.split("=", 1)]
    paths = [path for flag, path in pairwise(arguments) if flag in CONFIG_FLAGS] + arguments[:1]
    return next((path for path in paths if known_part(path).endswith((".yaml", ".yml", ".json"))), None)
