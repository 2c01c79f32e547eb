"""Where an option belongs in a YAML or JSON file. In the wrong place, a trainer would ignore it."""

from typing import Any

from meshplan.launch_files.editing.document import Path, path_of
from meshplan.launch_files.options import Change, Options
from meshplan.trainers.accelerate import config as accelerate
from meshplan.trainers.deepspeed import config as deepspeed

_OF_DEEPSPEED = ("zero_optimization.", "config.", "tensor_parallel.", "train_batch_size", "train_micro_batch")
_ACCELERATE_SECTIONS = {"fsdp_": "fsdp_config", "parallelism_config_": "parallelism_config"}


def is_launcher_option(name: str) -> bool:
    """Whether the option belongs to DeepSpeed or Accelerate, and not to the script that they start."""
    return name.startswith((*_OF_DEEPSPEED, *_ACCELERATE_SECTIONS, accelerate.KIND))


def place_in(data: dict[Any, Any], name: str, change: Change, options: Options) -> Path | None:
    """The path of keys for the option `name` in this document, or None if it belongs in another file."""
    if name.startswith(_OF_DEEPSPEED):
        path = _deepspeed_place(data, name)
        return (
            None if path is None or _value_at(data, path) == "auto" else path
        )  # "auto" is left to the script
    if deepspeed.is_config(data):
        return None
    if accelerate.is_config(data):
        return _accelerate_place(data, name, change) if is_launcher_option(name) else None
    if change.old is not None:
        return path_of(data, change.option)
    if name.startswith("fsdp_") and isinstance(data.get("fsdp_config"), dict):
        return "fsdp_config", name
    holds_options = any(key.partition(".")[0].replace("-", "_") in data for key in options.values)
    return tuple(change.option.split(".")) if holds_options and not is_launcher_option(name) else None


def _accelerate_place(data: dict[Any, Any], name: str, change: Change) -> Path | None:
    sections = (section for prefix, section in _ACCELERATE_SECTIONS.items() if name.startswith(prefix))
    return path_of(data, change.option) or next(((section, name) for section in sections), None)


def _deepspeed_place(data: dict[Any, Any], name: str) -> Path | None:
    steps = tuple(name.removeprefix("config.").split("."))
    if deepspeed.is_config(data):
        return steps
    if isinstance(data.get("deepspeed"), dict):
        return "deepspeed", *steps
    section = data.get("deepspeed_config")
    short = next((each for each, full in deepspeed.RENAMED.items() if full == name), None)
    if short and isinstance(section, dict) and "deepspeed_config_file" not in section:
        return "deepspeed_config", short
    return None


def _value_at(data: dict[Any, Any], path: Path) -> Any:
    part: Any = data
    for step in path:
        part = part.get(step) if isinstance(part, dict) else None
    return part
