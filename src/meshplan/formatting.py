"""Numbers as people read them."""

import math
from importlib import import_module
from typing import Any

from pydantic import BaseModel

GIB = 2**30


def significant(value: float, digits: int = 3) -> str:
    """1234.5 as 1,234 and 0.012345 as 0.0123, never with an exponent in the everyday range."""
    if value == 0 or not 1e-6 <= abs(value) < 1e15:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def count(value: float) -> str:
    """70.6e9 as 70.6B."""
    if abs(value) >= 1e15:
        return f"{value:.3g}".replace("e+", "e")
    for scale, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= 0.9995 * scale:
            return f"{value / scale:.3g}{suffix}"
    return f"{value:.3g}"


def seconds(value: float) -> str:
    """A duration in the unit that suits it."""
    for least, scale, unit in ((172800, 86400, "days"), (7200, 3600, "h"), (600, 60, "min"), (1, 1, "s")):
        if value >= least:
            return f"{significant(value / scale)} {unit}"
    if value == 0:
        return "0 s"
    return f"{significant(value * 1e3)} ms" if value >= 1e-3 else f"{significant(value * 1e6)} µs"


def chance_text(chance: float) -> str:
    """Rounded down, and never as a certainty."""
    return "under 1%" if chance < 0.01 else "over 99%" if chance > 0.99 else f"{math.floor(100 * chance)}%"


def unpacked(value: Any) -> dict[str, Any]:
    """One level of a result or a spec. As `default` of `json.dumps`, it is much quicker than `plain`."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_none=True)
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def plain(value: Any) -> Any:
    """Results and specs as the dicts and lists that JSON takes."""
    if isinstance(value, float | int | str) or value is None:
        return value
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return {key: plain(each) for key, each in (value if isinstance(value, dict) else unpacked(value)).items()}


class Result:
    """The base of the dataclasses that the API returns."""

    def _repr_html_(self) -> str | None:
        """How a notebook shows it. The charts lie in a higher layer, so they are looked up only now."""
        html: str | None = import_module("meshplan.charts.notebook").html_of(self)
        return html

    def to_dict(self) -> dict[str, Any]:
        """What the command line prints with --json."""
        data: dict[str, Any] = plain(self)
        return data
