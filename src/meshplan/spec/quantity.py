"""Quantities as people write them: 70B, 15T, 4Mi, 1e22, 16,384."""

import math
import re
from decimal import Decimal

from meshplan.errors import InputError, shown

_DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12, "p": 10**15}
_SCALES = _DECIMAL | {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_QUANTITY = re.compile(
    r"([+-]?(?:[1-9]\d{0,2}(?:[,_ ]\d{3})+(?:\.\d*)?|\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?) ?([a-z]{0,2})",
    re.ASCII,
)


def _exact(value: object) -> Decimal:
    if isinstance(value, str) and len(value) <= 100:
        match = _QUANTITY.fullmatch(" ".join(value.lower().split()))
        if match and match[2] in _SCALES:
            return Decimal(re.sub("[,_ ]", "", match[1])) * _SCALES[match[2]]
    elif isinstance(value, int) and not isinstance(value, bool):
        return Decimal(value)
    elif isinstance(value, float) and math.isfinite(value):
        return Decimal(repr(float(value)))
    elif not isinstance(value, bool) and hasattr(value, "__index__"):
        return Decimal(value.__index__())
    raise InputError(f"{shown(value)} is not a number. Write it like 8192, 70B, 1.5e12 or 4Mi.")


def parse_quantity(value: object) -> float:
    """k, M, B (or G), T and P are powers of 1,000; Ki, Mi, Gi and Ti are powers of 1,024."""
    number = float(_exact(value))
    if not math.isfinite(number):
        raise InputError(f"{shown(value)} is too large. Check its exponent.")
    return number


def parse_count(value: object) -> int:
    """A quantity that must be whole. It is never rounded."""
    if type(value) is int:
        return value
    number = _exact(value)
    if number != number.to_integral_value():
        raise InputError(
            f"{shown(value)} is not a whole number. Use {math.floor(number)} or {math.ceil(number)}."
        )
    return int(number)
