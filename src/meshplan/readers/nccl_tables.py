"""The tables in the output of nccl-tests and rccl-tests, as they stand."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from meshplan.errors import InputError
from meshplan.readers.stream import Source, marked_lines, source_name

MAX_LINES = 200_000  # of rows, rank lists and headers

TYPE_BYTES = {
    name: size
    for size, names in (
        (1, "int8 uint8 f8e4m3 f8e5m2 fp8_e4m3 fp8_e5m2"),
        (2, "half bfloat16"),
        (4, "float int32 uint32"),
        (8, "double int64 uint64"),
    )
    for name in names.split()
}
_HEADERS = ("Rank ", "_perf", "algbw", "Avg bus bandwidth", "nThread")
_MARKERS = (*_HEADERS, *TYPE_BYTES, "   0 ", " N/A")  # the last two find the rest of a torn row

_REAL = r"\d{1,12}(?:\.\d{1,9})?(?:e[-+]\d\d)?"
_TIMES = rf"({_REAL})\s+({_REAL})\s+({_REAL})(?:\s+(N/A|{_REAL})\*?)?"
_START = re.compile(
    rf"(?<![\w.])(\d{{1,15}})\s+(\d{{1,15}})\s+({'|'.join(TYPE_BYTES)})\b"
    r"(?:\s+(sum|prod|max|min|avg|mulsum|none))?(?:\s+(-1|\d{1,6}(?=\s+\d+\.?\d*\s+\d+\.\d\d\s+\d+\.\d\d\s)))?"
)
_RESULTS = re.compile(rf"\s+{_TIMES}\s+{_TIMES}(?![\w.])")
_RANK = re.compile(
    r"Rank\s+(\d{1,7})\s+(?:Group\s+(\d{1,7})\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device\s+(\d{1,3})(.*)"
)
# A launcher tags each write, so its [0] or [1,0]<stdout>: can land inside a row.
_RANK_TAG = re.compile(r"\[\d{1,7}(?:,\d{1,7})?\](?:<std(?:out|err)>)?:?(?=\s+(?:\d|N/A))")
_PROGRAM = re.compile(r"(starting: )?\b([a-z_]{1,30})_perf")


@dataclass(frozen=True)
class Row:
    """One message size. Figures are out of place unless named otherwise, and bandwidths are in bytes/s."""

    size_bytes: int
    time_s: float
    algorithm_bandwidth: float
    bus_bandwidth: float
    in_place_time_s: float
    in_place_bus_bandwidth: float


@dataclass(frozen=True)
class Rank:
    group: int
    host: str
    device: int
    device_name: str


@dataclass
class Table:
    """One sweep over sizes, with the marks that tell which collective it was."""

    program: str | None = None  # as the program names itself, without _perf
    mentioned: str | None = None  # the last one that a command line or the like named
    ranks: dict[int, Rank] = field(default_factory=dict)
    has_operation_column: bool = True
    rows: list[Row] = field(default_factory=list)
    damaged: int = 0
    has_wrong_values: bool = False  # the test's own check of the results failed
    # These are the last row's.
    parts: int = 1  # size ÷ the bytes of `count` elements: the number of ranks, in gathers and scatters
    operation: str | None = None
    has_root: bool = False
    checked: tuple[bool, bool] = (False, False)  # whether results were verified, out of place and in place


def read_tables(source: Source) -> Iterator[Table]:
    """A row is torn if other output lands inside it. Its start is then joined to the next results."""
    table, torn, count = Table(), None, 0
    for line in marked_lines(source, _MARKERS):
        line = _RANK_TAG.sub(" ", line) if "[" in line else line
        start, is_header = _START.search(line), any(mark in line for mark in _HEADERS)
        count += bool(start or is_header)
        if count > MAX_LINES:
            raise InputError(
                f"{source_name(source)} is over the limit of {MAX_LINES:,} lines of results. Split it."
            )
        results = _RESULTS.match(line, start.end()) if start else torn and _RESULTS.search(" " + line)
        if start and not results:  # damaged, unless its results follow
            table.damaged += int(start[1]) > 0
            torn = start
        elif results and (head := start or torn):
            table.damaged -= start is None and int(head[1]) > 0
            if table.rows and int(head[1]) < table.rows[-1].size_bytes:
                yield table
                table = replace(table, rows=[], damaged=0)
            _add_row(table, head, results)
            torn = None
        elif is_header:
            if table.rows and _ends_table(line):
                yield table
                table, torn = Table(), None
            table = _with_header(table, line)
    if table.rows:
        yield table


def _ends_table(line: str) -> bool:
    marks = ("Collective test", "nThread", "Avg bus bandwidth", "algbw")
    return any(mark in line for mark in marks) or bool(_RANK.search(line))


def _with_header(table: Table, line: str) -> Table:
    if rank := _RANK.search(line):
        name = rank[5].rpartition("]")[2].strip()[:100]
        table.ranks[int(rank[1])] = Rank(int(rank[2] or 0), rank[3], int(rank[4]), name)
    elif "nThread" in line:
        table.ranks = {}  # of a test that failed before its first row
    elif "algbw" in line:
        table.has_operation_column = "redop" in line
    elif (program := _PROGRAM.search(line)) and not table.rows and "concluded" not in line:
        return Table(program=program[2]) if program[1] else replace(table, mentioned=program[2])
    return table


def _add_row(table: Table, start: re.Match[str], results: re.Match[str]) -> None:
    size, count = int(start[1]), int(start[2])
    if size == 0:
        return
    time, algorithm, bus, in_place_time, in_place_bus = (float(results[index]) for index in (1, 2, 3, 5, 7))
    # Early versions left a rank's own share out of the algorithm bandwidth, which is at most a half.
    rate = size / 1e3 / time if 1e-3 < time < 1e10 else None
    if not count or rate is None or not 0.49 * rate - 0.01 <= algorithm <= 1.05 * rate + 0.01:
        table.damaged += 1
        return
    table.rows.append(
        Row(size, time / 1e6, algorithm * 1e9, bus * 1e9, in_place_time / 1e6, in_place_bus * 1e9)
    )
    table.parts = max(round(size / (count * TYPE_BYTES[start[3]])), 1)
    table.operation, table.has_root = start[4], start[5] not in (None, "-1")
    table.has_wrong_values |= any(each and each.isdigit() and int(each) > 0 for each in results.group(4, 8))
    table.checked = (results[4] not in (None, "N/A"), results[8] not in (None, "N/A"))
