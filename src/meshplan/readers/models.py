"""MODEL as users give it: a preset, a config.json, a folder, a shape of our own, or a Hugging Face id."""

import os
import re
from pathlib import Path
from typing import Any

from meshplan.catalog.models import is_preset, model_named, preset_of_hub_id
from meshplan.errors import InputError, shown
from meshplan.readers.documents import check_version, read_document
from meshplan.readers.hub import download_config
from meshplan.readers.text import DOCUMENT_SUFFIXES, name_of, naming
from meshplan.spec.model import Model

_HUB_ID = re.compile(r"(?:https://(?:huggingface|hf)\.co/)?(\w[\w.-]{0,95}/\w[\w.-]{0,95})/?", re.ASCII)


def load_model(name_or_path_or_hub_id: str, *, base: Path | None = None) -> Model:
    """A preset's name wins over a file's. Relative paths start at `base`."""
    text = name_or_path_or_hub_id
    if is_preset(text):
        return model_named(text)
    if not text.strip() or "\0" in text:
        raise InputError(f"The model is {shown(text)}. Give a preset, a config.json or a Hugging Face id.")
    path = (base or Path()) / os.path.expanduser(text)
    if os.path.isdir(path):
        if not os.path.lexists(path / "config.json"):
            raise InputError(f"The folder {path} holds no config.json. Give the file itself.")
        return _read(path / "config.json")
    if os.path.lexists(path) or text.lower().endswith(DOCUMENT_SUFFIXES):
        return _read(path)
    if hub_id := _HUB_ID.fullmatch(text.strip()):
        known = preset_of_hub_id(hub_id[1])
        return model_named(hub_id[1]) if known else _read(download_config(hub_id[1]), hub_id[1])
    if "/" in text or "\\" in text:
        raise InputError(f"{shown(text, 200)} does not exist, and is no Hugging Face id. Check the path.")
    return model_named(text)


def model_from_config(config: Any, name: str) -> Model:
    """A parsed config.json, or a shape in our own format, which keeps its own name if it has one."""
    if not isinstance(config, dict):
        raise InputError(f"The model is {shown(config)}, but it should be an object with keys and values.")
    if "model_type" not in config:
        if isinstance(config.get("model"), dict):  # a job, or the output of `meshplan model --json`
            return model_from_config(config["model"], name)
        if not config.keys().isdisjoint(("layers", "hidden", "heads")):
            check_version(config, "model shape")
            return Model.parse({"name": name} | {key: config[key] for key in config if key != "version"})
    from meshplan.readers.families import read_config  # presets do without the readers

    return read_config(config, name)


def _read(path: Path, hub_id: str | None = None) -> Model:
    config = read_document(path)
    folder = Path(os.path.abspath(path)).parent.name
    with naming(hub_id or name_of(path)):
        return model_from_config(
            config, hub_id or (folder if path.stem == "config" and folder else path.stem)
        )
