"""DeepSpeed's JSON, on its own or behind a launch command."""

import re
from typing import Any

from meshplan.trainers.deepspeed import config
from meshplan.trainers.transformers.read import read
from meshplan.trainers.transformers.unmodelled import format_of


def _recognises(words: list[str], document: dict[Any, Any]) -> bool:
    flagged = any(re.fullmatch(r"--deepspeed([_-]config)?(=.*)?", word) for word in words)
    return flagged or config.is_config(document)


FORMATS = (format_of("DeepSpeed", "deepspeed", _recognises, read, priority=20),)
