"""The published scaling laws, and well-known models to compare with."""

import json
import math
from functools import cache
from pathlib import Path
from typing import Any

from meshplan.errors import InputError, shown, suggestion
from meshplan.spec.law import Law

DEFAULT_LAW = "besiroglu"
REPEATED_DATA_LAW = "muennighoff"
MOE_LAW = "moe"


@cache
def _catalogue() -> dict[str, Any]:
    data: dict[str, Any] = json.loads((Path(__file__).parent / "data" / "laws.json").read_bytes())
    return data


def law_names() -> list[str]:
    return list(_catalogue()["laws"])


def _with_experts(law: dict[str, Any], terms: dict[str, float], expansion: float) -> dict[str, float]:
    """At a fixed number of experts the joint law has the dense form, with other constants."""
    offset = 1 / (1 / terms["start"] - 1 / terms["limit"])
    saturating = 1 / (1 / (expansion - 1 + offset) + 1 / terms["limit"])
    scales = {key: law[key] * saturating ** terms[key] for key in ("A", "B")}
    return scales | {key: law[key] + terms[key] * math.log(saturating) for key in ("alpha", "beta")}


def law_named(name: str, *, expansion: float = 1) -> Law:
    """`expansion` is experts over active experts. Only the mixture-of-experts law depends on it."""
    laws, key = _catalogue()["laws"], name.strip().lower()
    if key not in laws:
        raise InputError(f"Unknown law {shown(name)}. {suggestion(name, laws)}")
    law = laws[key] | {"name": key, "fitted_on": _catalogue()["extents"][laws[key]["fitted_on"]]}
    if terms := law.pop("by_experts", None):
        law |= _with_experts(law, terms, expansion)
        law["title"] += ", dense" if expansion == 1 else f", 1 expert in {expansion:.3g} active"
    return Law.parse(law)


def known_models() -> list[tuple[str, float, float]]:
    """Name, parameters and training tokens."""
    return [(each["name"], each["params"], each["tokens"]) for each in _catalogue()["known_models"]]
