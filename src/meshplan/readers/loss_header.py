"""Where a table of runs has its header, and which of its columns to read."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import NamedTuple

from meshplan.errors import InputError, Key, listed, shown, suggestion
from meshplan.readers.loss_columns import ROLES, candidates
from meshplan.readers.table_numbers import cell_number
from meshplan.readers.tables import (
    MAX_ROWS,
    TITLE_ROWS,
    Cell,
    Row,
    Sheet,
    sheets,
    too_many_rows,
)

_HEADER_CELLS = 4000  # searched for a header before giving up
_USUAL = {"params": "params, N or model size", "tokens": "tokens, D or FLOPs", "loss": "loss"}


def cell_at(row: Row, index: int) -> Cell:
    return row.cells[index] if index < len(row.cells) else ""


def _texts(row: Row) -> list[str]:
    return [" ".join(str(cell).split()) for cell in row.cells]


def _missing(found: Mapping[str, object]) -> list[str]:
    """Any two of size, tokens and FLOPs give the third."""
    sizes = [role for role in ("params", "tokens") if role not in found]
    return (sizes[:-1] if "flops" in found else sizes) + ([] if "loss" in found else ["loss"])


class _Header(NamedTuple):
    """A row that may be the header."""

    absent: int  # needed columns that it does not name
    sheet: Sheet
    rows: list[Row]  # it, and those after it that have been read

    @property
    def rank(self) -> tuple[int, int]:
        """Of rows that lack as much, the widest gives the most helpful message."""
        return self.absent, -len(self.rows[0].cells) if self.absent else 0


def _possible_headers(sheet: Sheet, named: dict[str, str]) -> Iterator[_Header]:
    top, looked_at = list(islice(sheet.rows, TITLE_ROWS + 1)), 0
    for index, row in enumerate(top):
        looked_at += len(row.cells) - row.cells.count("")
        found = candidates(_texts(row), named)
        absent = len(_missing(found)) + len(named.keys() - found.keys())
        yield _Header(absent, sheet, top[index:])
        if not absent or looked_at > _HEADER_CELLS:
            return


def find_header(
    data: bytes, name: str, named: dict[str, str]
) -> tuple[list[str], list[Row], tuple[str, ...]]:
    """The header that names most of what is needed, the rows under it, and any note for the user."""
    options: list[_Header] = []
    for sheet in sheets(data, name):
        options += _possible_headers(sheet, named)
        if sheet.title is None and options and not options[-1].absent:  # the delimiter is found
            break
    if not options:
        raise InputError(f"{name} is empty. It needs a header and one row for each run.")
    best = min(options, key=lambda option: option.rank)
    rows = list(islice(chain(best.rows[1:], best.sheet.rows), MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise too_many_rows(name)
    others = [shown(each.sheet.title) for each in options if not each.absent and each is not best]
    note = f"Read the sheet {shown(best.sheet.title)}, and not {', '.join(others)}. Put first the one to fit."
    return _texts(best.rows[0]), rows, (note,) if others else ()


def _has_numbers(rows: list[Row], index: int) -> bool:
    filled = (cell for row in rows if (cell := cell_at(row, index)) != "")
    return any(cell_number(cell, mark=".") is not None for cell in islice(filled, 500))


def _column_key(role: str) -> Key:
    return Key(f"{role}_column", "HEADER")


def choose_columns(header: list[str], rows: list[Row], named: dict[str, str], name: str) -> dict[str, int]:
    """The index of the column for each role."""
    found = candidates(header, named)
    for role in sorted(named.keys() - found.keys()):
        raise InputError(f"{name} has no column {shown(named[role])}. {suggestion(named[role], header)}")
    if absent := _missing(found):
        seen = ", ".join(shown(text, 30) for text in header[:12]) + (", …" if len(header) > 12 else "")
        raise InputError(
            f"{name} has no column for {' or '.join(absent)} among {seen}. "
            f"Add a header that calls it {'; '.join(_USUAL[role] for role in absent)}, or name it with ",
            *listed([_column_key(role) for role in absent]),
            ".",
            field=f"{absent[0]}_column",
        )
    filled = {
        role: [index for index in columns if _has_numbers(rows, index)] or columns[:1]
        for role, columns in found.items()
    }
    if {"params", "tokens", "flops"} <= filled.keys():
        del filled["flops" if _has_numbers(rows, filled["tokens"][0]) else "tokens"]
    _refuse_ambiguity(filled, header, rows, name)
    if len({columns[0] for columns in filled.values()}) < len(filled):
        raise InputError(f"{name}: one column is named for two roles. Give each its own.")
    return {role: filled[role][0] for role in (*ROLES, "state") if role in filled}


def _refuse_ambiguity(filled: dict[str, list[int]], header: list[str], rows: list[Row], name: str) -> None:
    """Ask about every role at once."""
    unsure = {
        role: [header[index] for index in columns]
        for role, columns in filled.items()
        if role != "state"
        and any(cell_at(row, i) != cell_at(row, columns[0]) for i in columns[1:] for row in rows)
    }
    if not unsure:
        return
    causes = "; ".join(
        f"the {role} column is ambiguous, between {' and '.join(map(shown, headers[:8]))}"
        for role, headers in unsure.items()
    )
    if any(len(set(headers)) == 1 for headers in unsure.values()):
        raise InputError(f"{name}: {causes}. Rename all but one.")
    keys = listed([_column_key(role) for role in unsure])
    raise InputError(f"{name}: {causes}. Choose with ", *keys, ".", field=f"{next(iter(unsure))}_column")
