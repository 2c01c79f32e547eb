"""The published scaling laws, and well-known models to compare with."""

import math
from typing import Any

from meshplan.catalog.shipped import shipped
from meshplan.errors import InputError, shown, suggestion
from meshplan.spec.law import Law

DEFAULT_LAW = "besiroglu"
REPEATED_DATA_LAW = "muennighoff"
MOE_LAW = "moe"


def law_names() -> list[str]:
    return list(shipped("laws.json")["laws"])


def _with_experts(law: dict[str, Any], terms: dict[str, float], expansion: float) -> dict[str, float]:
    """At a fixed number of experts the joint law has the dense form, with other constants."""
    offset = 1 / (1 / terms["start"] - 1 / terms["limit"])
    saturating = 1 / (1 / (expansion - 1 + offset) + 1 / terms["limit"])
    scales = {key: law[key] * saturating ** terms[key] for key in ("A", "B")}
    return scales | {key: law[key] + terms[key] * math.log(saturating) for key in ("alpha", "beta")}


def law_named(name: str, *, expansion: float = 1) -> Law:
    """`expansion` is experts over active experts. Only the mixture-of-experts law depends on it."""
    laws, key = shipped("laws.json")["laws"], name.strip().lower()
    if key not in laws:
        raise InputError(f"Unknown law {shown(name)}. {suggestion(name, laws)}")
    law = laws[key] | {"name": key, "fitted_on": shipped("laws.json")["extents"][laws[key]["fitted_on"]]}
    if terms := law.pop("by_experts", None):
        law |= _with_experts(law, terms, expansion)
        law["title"] += ", dense" if expansion == 1 else f", 1 expert in {expansion:.3g} active"
    return Law.parse(law)


def known_models() -> list[tuple[str, float, float]]:
    """Name, parameters and training tokens."""
    return [(each["name"], each["params"], each["tokens"]) for each in shipped("laws.json")["known_models"]]
