"""The models that meshplan knows by name."""

import re
from functools import cache
from typing import Any

from meshplan.catalog.shipped import DATA, shipped
from meshplan.errors import InputError, shown, suggestion
from meshplan.spec.model import Model

PRESETS_FILE = DATA / "models.json"


def _presets() -> dict[str, Any]:
    presets: dict[str, Any] = shipped(PRESETS_FILE.name)["models"]
    return presets


def _key(name: str) -> str:
    return name.strip().lower()


def model_names() -> list[str]:
    return list(_presets())


def is_preset(name: str) -> bool:
    return _key(name) in _presets()


def model_named(name: str) -> Model:
    if is_preset(name):
        return _preset(_key(name))
    by_letters = {re.sub(r"\W|_", "", each): each for each in _presets()}
    respelt = by_letters.get(re.sub(r"\W|_", "", _key(name)))
    fix = f"Did you mean {respelt}?" if respelt else suggestion(name, _presets())
    raise InputError(
        f"Unknown model {shown(name)}. {fix} "
        "`meshplan model` lists the presets; a config.json or a Hugging Face id (owner/name) also works."
    )


@cache
def _preset(key: str) -> Model:
    return Model.parse({"name": key, **_presets()[key]["shape"]})


def model_source(model: Model) -> dict[str, str] | None:
    """For a preset, its `hub_id` and the `url` of the config that it was made from."""
    if model.name in _presets() and model == _preset(model.name):
        return dict(_presets()[model.name]["source"])
    return None


def preset_of_hub_id(hub_id: str) -> str | None:
    matches = (name for name, entry in _presets().items() if _key(entry["source"]["hub_id"]) == _key(hub_id))
    return next(matches, None)
