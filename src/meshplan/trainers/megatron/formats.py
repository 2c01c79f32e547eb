"""The files that start Megatron-LM, its forks and its wrappers."""

import re
from functools import partial
from typing import Any

from meshplan.launch_files.config_format import ConfigFormat
from meshplan.launch_files.options import key_of
from meshplan.trainers.megatron import deepspeed_fork, swift, unmodelled
from meshplan.trainers.megatron.layout import DEGREES
from meshplan.trainers.megatron.programs import TOOLS
from meshplan.trainers.megatron.read import read, settings_for

_OWN = {"num-layers", "hidden-size", "seq-length", "micro-batch-size", *map(key_of, DEGREES.values())}
_PROGRAM = re.compile(r"(^|/)pretrain_(gpt|mamba|hybrid)\.py$")


def _recognises(words: list[str], document: dict[Any, Any]) -> bool:
    names = {key_of(word.partition("=")[0]) for word in words if word.startswith("--")}
    if words[:1] in (["echo"], ["cp"], ["ls"], ["cat"], ["chmod"]) or any(
        TOOLS.search(word[-100:]) for word in words
    ):
        return False
    return "export" not in words[:2] and (len(names & _OWN) >= 2 or any(map(_PROGRAM.search, words[1:])))


def _recognises_fork(words: list[str], document: dict[Any, Any]) -> bool:
    return _recognises(words, document) and deepspeed_fork.has_signs(words)


_format = partial(
    ConfigFormat,
    trainer="megatron",
    harmless=unmodelled.HARMLESS,
    speed_only=unmodelled.SPEED_ONLY,
    saves_memory=unmodelled.SAVES_MEMORY,
    costs_memory=unmodelled.COSTS_MEMORY,
)
FORMATS = (
    _format("Megatron", recognises=_recognises, read=read, settings_for=settings_for, priority=50),
    _format(
        "Megatron-DeepSpeed",
        recognises=_recognises_fork,
        read=deepspeed_fork.read,
        settings_for=deepspeed_fork.settings_for,
        priority=55,
    ),
    _format(
        "ms-swift's Megatron",
        recognises=swift.recognises,
        read=swift.read,
        settings_for=swift.settings_for,
        priority=95,
    ),
)
