"""Models as launch files name and describe them."""

import re
from typing import Any

from meshplan.catalog.models import model_named, model_names, preset_of_hub_id
from meshplan.spec.model import Model


def shape_of(model: Model, seq_len: int | None = None) -> dict[str, Any]:
    """The keys that decide what is computed. Labels and keys that this model does not use are dropped."""
    shape = dict(model) | {"mixers": model.mixer_pattern, "feed_forwards": model.feed_forward_pattern}
    idle = ["name", "family", "towers", "window_layers"]
    if model.mla:
        idle += ["kv_heads", "head_dim"]
    if "D" not in shape["feed_forwards"]:
        idle.append("ffn")
    if "W" not in shape["mixers"] or (seq_len and (model.window or 0) >= seq_len):
        shape |= {"window": None, "mixers": shape["mixers"].replace("W", "A")}
    return {key: value for key, value in shape.items() if key not in idle}


def lost_in(model: Model, rebuilt: Model, seq_len: int | None) -> list[str]:
    """The keys and traits of a model that did not survive being written for a trainer and read again."""
    ours, theirs = shape_of(model, seq_len), shape_of(rebuilt, seq_len)
    traits = sorted(set(ours.pop("traits")).symmetric_difference(theirs["traits"]))
    keys = [key for key, value in ours.items() if theirs.get(key, value) != value]
    patterns = ("mixers", "feed_forwards")  # named only when no other key explains them
    lost = [key for key in keys if key not in patterns] + traits or keys
    return ["ungated feed-forward parts" if key == "gated" else key for key in lost]


def preset_like(model: Model) -> Model | None:
    """The preset with this shape. If several have it, the first."""
    presets = [each for each in map(model_named, model_names()) if each.hidden == model.hidden]
    shape = shape_of(model)
    return next((each for each in presets if shape_of(each) == shape), None)


def preset_called(text: str) -> Model | None:
    """The preset that a trainer's name for a model, a Hugging Face id or a folder stands for."""
    cached = re.search(r"models--([\w.-]+)--([\w.-]+)/snapshots/", text[-400:])  # Hugging Face's cache
    text = f"{cached[1]}/{cached[2]}" if cached else text.replace("___", ".")  # ModelScope's has ___ for dots
    name = re.sub(r"^meta-|-(instruct|base|hf|chat|it|pt)\b", "", text.rstrip("/").rpartition("/")[2].lower())
    by_letters = {re.sub(r"[-_]", "", each): each for each in model_names()}
    letters = re.sub(r"[-_]", "", name)
    # Versions can differ in shape, as Mistral's do, so the version is dropped only as a last resort.
    found = (
        preset_of_hub_id(text) or by_letters.get(letters) or by_letters.get(re.sub(r"v0\.\d$", "", letters))
    )
    return model_named(found) if found else None
