"""A table of training runs: size, tokens and final loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import median

from meshplan.errors import InputError, Key, listed, shown, suggestion
from meshplan.readers.loss_columns import ROLES, candidates, in_bits, unit_of
from meshplan.readers.table_numbers import cell_number, decimal_mark
from meshplan.readers.tables import MAX_ROWS, MAX_TABLE_BYTES, TITLE_ROWS, Cell, Row, sheets, too_many_rows
from meshplan.readers.text import name_of, read_bytes

# The least and the most that a real run can have.
_PLAUSIBLE = {
    "params": (1e3, 1e15),
    "tokens": (1e3, 1e18),
    "unique_tokens": (1e3, 1e18),
    "flops": (1e7, 1e32),
    "loss": (1e-4, 1e3),
}
_HEADER_CELLS = 4000  # searched for a header before giving up
_UNFINISHED = {"crashed", "failed", "killed", "running", "preempted", "diverged", "pending"}
_SUMMARIES = {"total", "totals", "grand total", "subtotal", "sum", "average", "mean", "median"}
_USUAL = {"params": "params, N or model size", "tokens": "tokens, D or FLOPs", "loss": "loss"}


@dataclass(frozen=True)
class Run:
    line: int
    params: float
    tokens: float
    loss: float
    unique_tokens: float | None = None


@dataclass(frozen=True)
class SkippedRow:
    line: int
    reason: str


@dataclass(frozen=True)
class LossTable:
    name: str
    runs: tuple[Run, ...]
    columns: dict[str, str]  # the header that each role was read from
    skipped: tuple[SkippedRow, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Column:
    index: int
    header: str
    unit: float
    mark: str | None


class _UnusableRowError(Exception):
    pass


def read_losses(path: Path, columns: Mapping[str, str] | None = None) -> LossTable:
    return parse_losses(read_bytes(path, limit=MAX_TABLE_BYTES), name_of(path), columns)


def parse_losses(data: bytes, name: str, columns: Mapping[str, str] | None = None) -> LossTable:
    """`columns` gives the header for any role whose name is unusual or ambiguous."""
    named = dict(columns or {})
    for role in named.keys() - set(ROLES):
        raise InputError(f"Unknown column role {shown(role)}. {suggestion(role, ROLES)}")
    header, rows, notes = _locate(data, name, named)
    chosen = _choose(header, rows, named, name)
    state = chosen.pop("state", None)
    cells = {role: [_at(row, index) for row in rows] for role, index in chosen.items()}
    marks = {role: decimal_mark(column, small=role == "loss") for role, column in cells.items()}
    shared = set(marks.values()) - {None}
    fallback = shared.pop() if len(shared) == 1 else None
    layout = {
        role: _Column(i, header[i], 1 if role == "loss" else unit_of(header[i]), marks[role] or fallback)
        for role, i in chosen.items()
    }
    _check_units(layout, rows, name)
    runs, skipped = [], []
    for row in rows:
        try:
            _check_row(row, header, state)
            runs.append(_run(row, layout, name))
        except _UnusableRowError as error:
            skipped.append(SkippedRow(row.line, str(error)))
    _check_ratio(runs, name)
    if in_bits(loss := layout["loss"].header):
        notes += (f"{shown(loss)} is in bits, so the law's losses are too, unlike those of published laws.",)
    return LossTable(name, tuple(runs), {r: c.header for r, c in layout.items()}, tuple(skipped), notes)


def _at(row: Row, index: int) -> Cell:
    return row.cells[index] if index < len(row.cells) else ""


def _texts(row: Row) -> list[str]:
    return [" ".join(str(cell).split()) for cell in row.cells]


def _missing(found: Mapping[str, object]) -> list[str]:
    """Any two of size, tokens and FLOPs give the third."""
    sizes = [role for role in ("params", "tokens") if role not in found]
    return (sizes[:-1] if "flops" in found else sizes) + ([] if "loss" in found else ["loss"])


def _locate(data: bytes, name: str, named: dict[str, str]) -> tuple[list[str], list[Row], tuple[str, ...]]:
    """The header that names most of what is needed, and the rows under it."""
    options = []
    for sheet in sheets(data, name):
        top = list(islice(sheet.rows, TITLE_ROWS + 1))
        looked_at = 0
        for place, row in enumerate(top):
            looked_at += len(row.cells) - row.cells.count("")
            found = candidates(_texts(row), named)
            absent = len(_missing(found)) + len(named.keys() - found.keys())
            options.append(((absent, -len(row.cells) if absent else 0), sheet, top[place:]))
            if not absent or looked_at > _HEADER_CELLS:
                break
        if options and options[-1][0][0] == 0 and sheet.title is None:
            break
    if not options:
        raise InputError(f"{name} is empty. It needs a header and one row for each run.")
    _, sheet, top = min(options, key=lambda option: option[0])
    rows = list(islice(chain(top[1:], sheet.rows), MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise too_many_rows(name)
    others = [shown(other.title) for rank, other, _ in options if rank[0] == 0 and other is not sheet]
    note = f"Read the sheet {shown(sheet.title)}, and not {', '.join(others)}. Put first the one to fit."
    return _texts(top[0]), rows, (note,) if others else ()


def _has_numbers(rows: list[Row], index: int) -> bool:
    filled = (cell for row in rows if (cell := _at(row, index)) != "")
    return any(cell_number(cell, mark=".") is not None for cell in islice(filled, 500))


def _column_key(role: str) -> Key:
    return Key(f"{role}_column", "HEADER")


def _choose(header: list[str], rows: list[Row], named: dict[str, str], name: str) -> dict[str, int]:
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
        if role != "state" and any(_at(row, i) != _at(row, columns[0]) for i in columns[1:] for row in rows)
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


def _number(row: Row, role: str, column: _Column, name: str) -> float | None:
    try:
        return cell_number(_at(row, column.index), mark=column.mark, unit=column.unit, small=role == "loss")
    except InputError as error:
        raise InputError(f"{name}, line {row.line}, {shown(column.header)}: {error}") from None


def _check_units(layout: dict[str, _Column], rows: list[Row], name: str) -> None:
    """A column in unstated millions would otherwise lose its small rows and misread its large ones."""
    for role, column in layout.items():
        least = _PLAUSIBLE[role][0]
        values = [value for row in rows[:500] if (value := _number(row, role, column, name)) and value > 0]
        if role != "loss" and values and min(values) < least and max(values) < 1e3 * least:
            unit = "PFLOPs" if role == "flops" else "B"
            raise InputError(
                f"{name}: {shown(column.header)} runs from {min(values):g} to {max(values):g}, too small to "
                f"count {role}. Put the unit in the header, as in {shown(f'{column.header} ({unit})')}, "
                "or write the numbers in full."
            )


def _check_ratio(runs: list[Run], name: str) -> None:
    ratio = median(run.tokens / run.params for run in runs) if runs else 1
    if not 1e-3 < ratio < 1e6:
        raise InputError(
            f"{name}: the middle run has {ratio:.3g} tokens a parameter, so a column must be in another "
            "unit. Put the unit in its header, as in 'tokens (M)', or write the numbers in full."
        )


def _check_row(row: Row, header: list[str], state: int | None) -> None:
    if row.problem:
        raise _UnusableRowError(row.problem)
    if any(cell != "" for cell in row.cells[len(header) :]):
        raise _UnusableRowError(f"{len(row.cells)} cells under {len(header)} headers; quote any with a comma")
    if state is not None and str(_at(row, state)).lower() in _UNFINISHED:
        raise _UnusableRowError(f"the run is marked {shown(_at(row, state))}, so its loss is not final")
    if str(_at(row, 0)).lower().rstrip(":") in _SUMMARIES:
        raise _UnusableRowError(f"{shown(_at(row, 0))} is a summary, not a run")


def _run(row: Row, layout: dict[str, _Column], name: str) -> Run:
    values = {}
    for role, column in layout.items():
        cell, value = _at(row, column.index), _number(row, role, column, name)
        least, most = _PLAUSIBLE[role]
        if cell == "" and role == "unique_tokens":  # the run repeated nothing
            continue
        if value is None:
            what = "empty" if cell == "" else f"{shown(cell, 40)}, not a number"
            raise _UnusableRowError(f"{role} is {what}")
        if not least <= value <= most:
            raise _UnusableRowError(f"{role} is {shown(cell, 40)}, outside {least:g} to {most:g}")
        values[role] = value
    if flops := values.pop("flops", None):
        known, other = ("params", "tokens") if "params" in values else ("tokens", "params")
        values[other] = flops / (6 * values[known])
        if not _PLAUSIBLE[other][0] <= values[other] <= _PLAUSIBLE[other][1]:
            raise _UnusableRowError(f"its FLOPs imply {values[other]:.3g} {other}; check their unit")
    return Run(row.line, **values)
