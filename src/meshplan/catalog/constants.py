"""The constants of the cost model. `python -m meshplan.evidence.refit` regenerates their file."""

from dataclasses import dataclass
from typing import Any

from meshplan.catalog.shipped import DATA, shipped

CONSTANTS_FILE = DATA / "constants.json"

# Factors by which a profile's measurements differ from the model. They are 1 without a profile.
MEASURED_LINKS = tuple(
    f"measured_{span}_{figure}"
    for span in ("inside", "outside")
    for figure in ("gather", "exchange", "latency")
)
MEASURED = (*MEASURED_LINKS, "measured_time", "measured_activations", "measured_need")


@dataclass(frozen=True)
class Constant:
    """`spread` is the prior's standard deviation in the logarithm; zero holds a constant at its prior."""

    value: float
    prior: float
    spread: float
    low: float
    high: float
    fitted_to: str  # "time" or "memory"
    meaning: str


def constants_file() -> dict[str, Any]:
    return shipped(CONSTANTS_FILE.name)


def constants() -> dict[str, Constant]:
    return {name: Constant(**fields) for name, fields in constants_file()["constants"].items()}


def fitted_values() -> dict[str, float]:
    return {name: each.value for name, each in constants().items()} | dict.fromkeys(MEASURED, 1.0)
