"""Tables as rows of cells, from delimited text, JSON, JSON Lines or an Excel workbook."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from meshplan.errors import InputError
from meshplan.readers.documents import parse_json
from meshplan.readers.text import MIB, decode

MAX_TABLE_BYTES = 16 * MIB
MAX_ROWS = 20_000
MAX_COLUMNS = 2_000
TITLE_ROWS = 100  # rows that may stand above the header
_MAX_CELLS = 4_000_000
_MAX_UNPACKED = 32 * MIB
_MAX_SHEETS = 50
_MOST_LINES = 3 * MAX_ROWS + TITLE_ROWS  # blank ones too
_JSON_START = re.compile(r"\s*+(?:(?:#|//|```).*\n\s*+){0,100}+(\[\s*+[{\]]|\{)")
_RULE = re.compile(r":?-{2,}:?|:-:?|-:")  # under a Markdown table's header

Cell = str | float  # a float where the file itself says that the cell is a number


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[Cell]
    problem: str | None = None  # why the line could not be split into cells


@dataclass(frozen=True)
class Sheet:
    """One way to see a file as rows. They are read only when asked for, and blank ones are left out."""

    rows: Iterator[Row]
    title: str | None = None  # in a workbook


def sheets(data: bytes, name: str) -> list[Sheet]:
    """A workbook's sheets, or a text under each delimiter. The caller keeps the one whose header it knows."""
    if len(data) > MAX_TABLE_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_TABLE_BYTES // MIB} MiB. Keep one row a run.")
    if data.startswith(b"PK\x03\x04"):
        return _workbook(data, name)
    if data.startswith((b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")):
        raise InputError(f"{name} is .xls, Parquet, gzip or locked by a password. Save it as CSV or .xlsx.")
    text = decode(data, name).lstrip("\ufeff").rstrip("\x1a")
    is_json = _JSON_START.match(text)
    if text.count("\n") > _MOST_LINES * (16 if is_json else 1):  # indented JSON spends many lines on a row
        raise too_many_rows(name)
    if is_json:
        return [Sheet(_kept(_json_rows(text, name), name))]
    splits = [_delimited(text, delimiter, name) for delimiter in ",;\t|"] + [_aligned(text)]
    return [Sheet(_kept(rows, name)) for rows in splits]


def too_many_rows(name: str) -> InputError:
    return InputError(f"{name} is over the limit of {MAX_ROWS:,} rows. Keep the final loss of each run.")


def _too_wide(name: str) -> InputError:
    return InputError(
        f"{name} is over the limit of {MAX_COLUMNS:,} columns or {_MAX_CELLS:,} cells. "
        "Keep the columns for size, tokens and loss."
    )


def _kept(rows: Iterator[Row], name: str) -> Iterator[Row]:
    cells = 0
    for row in rows:
        cells += len(row.cells)
        if len(row.cells) > MAX_COLUMNS or cells > _MAX_CELLS:
            raise _too_wide(name)
        if row.problem or any(cell != "" and not _RULE.fullmatch(str(cell)) for cell in row.cells):
            yield row


def _cell(value: Any) -> Cell:
    if isinstance(value, float) or (type(value) is int and abs(value) < 1e300):
        return float(value)
    return "" if value is None else str(value).replace("\u200b", "").replace("\ufeff", "").strip()


def _delimited(text: str, delimiter: str, name: str) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if reader.line_num > line and any(
                "\n" in cell and cell.count(delimiter) >= len(cells) + 1 for cell in cells[-1:]
            ):
                yield Row(line, [], f"a quote is left open, which swallows lines up to {reader.line_num}")
            else:
                yield Row(line, [_cell(cell) for cell in cells[: MAX_COLUMNS + 1]])
            line = reader.line_num + 1
    except csv.Error:
        if delimiter in text:
            raise InputError(f"{name}, line {line}: a cell is far too long. Close its quote.") from None


def _aligned(text: str) -> Iterator[Row]:
    for line, content in enumerate(io.StringIO(text), 1):
        yield Row(line, list(content.split(maxsplit=MAX_COLUMNS - 1)))


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Cell]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key[:200]}.")
        else:
            yield prefix + key, _cell(value)


def _json_records(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Records with their lines, or with their places in a list. A line that is not JSON gives its error."""
    try:
        whole = parse_json(text, name)
    except InputError:
        if not re.search(r"^\{.*\}[ \t,]*$", text[:MIB], re.MULTILINE) and "\n" in text.strip():
            raise
        for line, content in enumerate(text.split("\n"), 1):
            if content.strip(" \t[],"):
                try:
                    yield line, parse_json(content.strip().removesuffix(","), name, line=line)
                except InputError as error:
                    yield line, error
        return
    if isinstance(whole, dict):
        lists = [value for value in whole.values() if isinstance(value, list)]
        columns, data = whole.get("columns"), whole.get("data")
        if isinstance(columns, list) and isinstance(data, list):  # a Weights & Biases table
            names = [str(column) for column in columns[: MAX_COLUMNS + 1]]
            whole = [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in data]
        else:
            whole = lists[0] if len(lists) == 1 else [whole]
    yield from enumerate(whole, 1)


def _json_rows(text: str, name: str) -> Iterator[Row]:
    records = list(islice(_json_records(text, name), MAX_ROWS + 1))
    if len(records) > MAX_ROWS:
        raise too_many_rows(name)
    flat = {line: dict(_flat(record)) for line, record in records if isinstance(record, dict)}
    header = list(dict.fromkeys(key for record in flat.values() for key in record))
    if len(header) * len(records) > _MAX_CELLS:
        raise _too_wide(name)
    yield Row(0, list(header))
    for line, record in records:
        if line in flat:
            yield Row(line, [flat[line].get(key, "") for key in header])
        else:
            cause = str(record).partition(f"line {line}")[2].partition(": ")[2].partition(". ")[0]
            yield Row(line, [], cause if isinstance(record, InputError) else "not a JSON object")


def _damaged(name: str) -> InputError:
    return InputError(f"{name} is a damaged Excel workbook, or not one. Save it again as .xlsx or CSV.")


def _workbook(data: bytes, name: str) -> list[Sheet]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED:
                raise InputError(
                    f"{name} unpacks to over the limit of {_MAX_UNPACKED // MIB} MiB. Save the runs as CSV."
                )
            # Rows with values, counted in the raw XML, because parsing that many takes seconds.
            if any(archive.read(m).count(b"</c></row>") > MAX_ROWS + TITLE_ROWS for m in archive.infolist()):
                raise too_many_rows(name)
        with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter here
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    except InputError:
        raise
    except Exception:  # a damaged archive surfaces as any error of zipfile, zlib or the XML parser
        raise _damaged(name) from None
    if len(book.worksheets) > _MAX_SHEETS:
        raise InputError(f"{name} is over the limit of {_MAX_SHEETS} sheets. Keep the one with the runs.")
    return [Sheet(_kept(_sheet_rows(sheet, name), name), sheet.title) for sheet in book.worksheets]


def _sheet_rows(sheet: Any, name: str) -> Iterator[Row]:
    sheet.reset_dimensions()  # the stated size is often wrong
    try:
        for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
            if line > 2**20:  # Excel's own last row
                break
            if any(value is not None for value in values):
                yield Row(line, [_cell(value) for value in values])
    except Exception:
        raise _damaged(name) from None
