"""The config.json from which transformers builds a model that has no weights yet."""

from typing import Any

from meshplan.errors import InputError
from meshplan.readers.hf_config import to_hf_config
from meshplan.spec.model import Model


def config_of(model: Model, seq_len: int = 8192) -> dict[str, Any] | None:
    try:
        return to_hf_config(model, seq_len)
    except InputError:
        return None


def family_of(model: Model) -> str | None:
    """The `model_type` that an export runs."""
    return model.family or (config_of(model) or {}).get("model_type")
