"""Accelerate's YAML, on its own or behind `accelerate launch`."""

from typing import Any

from meshplan.trainers.accelerate import config
from meshplan.trainers.transformers.read import read
from meshplan.trainers.transformers.unmodelled import format_of


def _recognises(words: list[str], document: dict[Any, Any]) -> bool:
    return config.is_config(document) or config.launches(words)


FORMATS = (format_of("Accelerate", "accelerate", _recognises, read, priority=10),)
