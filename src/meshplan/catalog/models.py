"""The models that meshplan knows by name."""

import re
from functools import cache
from typing import Any

from meshplan.catalog.shipped import DATA, shipped
from meshplan.errors import InputError, shown, suggestion
from meshplan.spec.model import Model

PRESETS_FILE = DATA / "models.json"
# Owners that publish others' models again under the same name.
_MIRRORS = ("unsloth", "nousresearch")
_FOUR_BIT = re.compile(r"(-unsloth)?-bnb-4bit$")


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
    """A preset, by its name or by a well-known Hub id, which then stays its name."""
    if is_preset(name):
        return _preset(_key(name))
    if preset := preset_of_hub_id(name):
        return _preset(preset).model_copy(update={"name": name.strip()})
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
    """For a preset, under its name or a Hub id, the `hub_id` to load and the `url` that gave its shape."""
    preset = model.name if model.name in _presets() else preset_of_hub_id(model.name)
    if preset is None or model != _preset(preset).model_copy(update={"name": model.name}):
        return None
    source: dict[str, str] = _presets()[preset]["source"]
    return source | ({} if preset == model.name else {"hub_id": model.name})


def preset_of_hub_id(hub_id: str) -> str | None:
    """The preset with this repository's shape. Only listed ids and their mirrors count: none is guessed."""
    owner, _, name = _key(hub_id).partition("/")
    if owner not in _MIRRORS:
        return _by_hub_id().get(f"{owner}/{name}")
    name = _FOUR_BIT.sub("", name)
    return next((preset for known, preset in _by_hub_id().items() if known.endswith(f"/{name}")), None)


def is_stored_in_4_bits(hub_id: str) -> bool:
    """Whether this is a bitsandbytes mirror, which loads only as a frozen 4-bit base."""
    return bool(_FOUR_BIT.search(_key(hub_id)))


@cache
def _by_hub_id() -> dict[str, str]:
    return {
        _key(hub_id): name
        for name, entry in _presets().items()
        for hub_id in (entry["source"]["hub_id"], *entry.get("same_shape", ()))
    }
