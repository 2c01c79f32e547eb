"""A table of training runs: size, tokens and final loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from meshplan.errors import InputError, shown, suggestion
from meshplan.readers.loss_columns import ROLES, in_bits, unit_of
from meshplan.readers.loss_header import cell_at, choose_columns, find_header
from meshplan.readers.table_numbers import cell_number, decimal_mark
from meshplan.readers.tables import MAX_TABLE_BYTES, Row
from meshplan.readers.text import name_of, read_bytes

# The least and the most that a real run can have.
_PLAUSIBLE = {
    "params": (1e3, 1e15),
    "tokens": (1e3, 1e18),
    "unique_tokens": (1e3, 1e18),
    "flops": (1e7, 1e32),
    "loss": (1e-4, 1e3),
}
_UNFINISHED = {"crashed", "failed", "killed", "running", "preempted", "diverged", "pending"}
_SUMMARIES = {"total", "totals", "grand total", "subtotal", "sum", "average", "mean", "median"}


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
    header, rows, notes = find_header(data, name, named)
    chosen = choose_columns(header, rows, named, name)
    state = chosen.pop("state", None)
    cells = {role: [cell_at(row, index) for row in rows] for role, index in chosen.items()}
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


def _number(row: Row, role: str, column: _Column, name: str) -> float | None:
    try:
        return cell_number(
            cell_at(row, column.index), mark=column.mark, unit=column.unit, small=role == "loss"
        )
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
            f"{name}: the median run has {ratio:.3g} tokens a parameter, so a column must be in another "
            "unit. Put the unit in its header, as in 'tokens (M)', or write the numbers in full."
        )


def _check_row(row: Row, header: list[str], state: int | None) -> None:
    if row.problem:
        raise _UnusableRowError(row.problem)
    if any(cell != "" for cell in row.cells[len(header) :]):
        raise _UnusableRowError(f"{len(row.cells)} cells under {len(header)} headers; quote any with a comma")
    if state is not None and str(cell_at(row, state)).lower() in _UNFINISHED:
        raise _UnusableRowError(f"the run is marked {shown(cell_at(row, state))}, so its loss is not final")
    if str(cell_at(row, 0)).lower().rstrip(":") in _SUMMARIES:
        raise _UnusableRowError(f"{shown(cell_at(row, 0))} is a summary, not a run")


def _run(row: Row, layout: dict[str, _Column], name: str) -> Run:
    values = {}
    for role, column in layout.items():
        cell, value = cell_at(row, column.index), _number(row, role, column, name)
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
