"""Numbers in a table's cells, in any country's spelling: 1.3B, 1,3 Mrd, 1.300.000, 1 300 000, 2×10^21."""

import math
import re
import unicodedata
from collections.abc import Iterable

from meshplan.errors import InputError, shown
from meshplan.readers.tables import Cell
from meshplan.spec.quantity import parse_quantity

SCALES = {
    word: scale
    for scale, words in {
        1e3: "k thousand thousands",
        1e6: "m mn mio million millions",
        1e9: "b g bn mrd billion billions",
        1e12: "t tn trillion trillions",
    }.items()
    for word in words.split()
}
_NUMBER = re.compile(r"([+-]?[\d.,]*\d[.,]?)(e[+-]?\d{1,3})?([a-z]*)", re.ASCII)
# Bold, italics and code, as Markdown, HTML and LaTeX mark a table's best rows. Struck-out text stays out.
_MARKUP = re.compile(r"^[*_`$]+|[*_`$]+$|</?(?:b|i|u|em|strong)>|\\(?:textbf|mathbf|underline)\{|\}(?=\$?$)")
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,300 and 1.300 are one number or another
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:[.,]\d{2,3})*[.,]\d{3}")


def _parts(text: str) -> tuple[str, str, str] | None:
    """Digits with their marks, exponent, and suffix."""
    if len(text) > 100:
        return None
    if not text.isascii():
        text = re.sub("10(?=[⁰¹²³⁴-⁹])", "10^", text).replace("−", "-").replace("’", "'")
        text = unicodedata.normalize("NFKC", text)
    text = _MARKUP.sub("", text.lower().strip("=\"'")).strip()
    text = re.sub(r"(?<=\d)[ _'](?=\d{3}(?!\d))| (?=[a-z])", "", re.sub(r" ?[×x*·] ?10\^", "e", text))
    match = _NUMBER.fullmatch(text)
    return (match[1], match[2] or "", match[3]) if match else None


def _own_mark(digits: str, exponent: str) -> str | None:
    """The decimal mark that these digits prove, if they prove one."""
    marks = re.findall("[.,]", digits)
    if not marks or (not exponent and _EITHER_WAY.fullmatch(digits)):
        return None
    if len(marks) > 1 and len(set(marks)) == 1:
        return "." if marks[0] == "," else ","
    return str(marks[-1])


def decimal_mark(cells: Iterable[Cell], *, small: bool = False) -> str | None:
    """The mark that a column uses, if it shows just one. `small` numbers have no thousands to group."""
    found = set()
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell) and (parts := _parts(cell)):
            found.add(_own_mark(parts[0], "small" if small else parts[1]))
    found.discard(None)
    return found.pop() if len(found) == 1 else None


def cell_number(cell: Cell, *, mark: str | None, unit: float = 1, small: bool = False) -> float | None:
    """The cell's value, or None if it holds no finite number. A suffix overrides the column's `unit`."""
    if isinstance(cell, float):
        return cell * unit if math.isfinite(cell * unit) else None
    if (parts := _parts(cell)) is None:
        return None
    digits, exponent, suffix = parts
    mark = _own_mark(digits, "small" if small else exponent) or mark
    if mark is None and "," in digits:
        raise InputError(
            f"{shown(cell)} may have a decimal comma or a thousands separator, and the table does not show "
            "which. Write it without the comma."
        )
    whole, _, fraction = digits.partition(mark or ".")
    if not (whole.lstrip("+-") or "0").isdigit() and not _GROUPED.fullmatch(whole):
        return None
    plain = f"{re.sub('[.,]', '', whole)}.{fraction}{exponent}"
    try:
        if suffix in SCALES or not suffix:
            value = parse_quantity(plain) * SCALES.get(suffix, unit)
        else:
            value = parse_quantity(plain + suffix)
    except InputError:
        return None
    return value if math.isfinite(value) else None
