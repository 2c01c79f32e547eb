"""Latency and bandwidth of each collective, from the output of nccl-tests or rccl-tests."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from statistics import median
from typing import get_args

from meshplan.errors import InputError, Key, shown, suggestion
from meshplan.readers.nccl_tables import Rank, Row, Table, read_tables
from meshplan.readers.stream import Source, source_name
from meshplan.readers.text import MIB, naming
from meshplan.spec.profile import Collective, Link

_COLLECTIVES: dict[str, Collective] = {name.replace("_", ""): name for name in get_args(Collective)}
_SMALL_BYTES = 64 * 1024  # up to here, a message's time is all latency
_LARGE_BYTES = 16 * MIB  # below this, a message's time says little of bandwidth


@dataclass(frozen=True)
class NcclTest:
    collective: Collective
    chips: int
    nodes: int
    device: str | None  # as the driver names it
    rows: tuple[Row, ...]  # by size


@dataclass(frozen=True)
class NcclReading:
    tests: tuple[NcclTest, ...]
    notes: tuple[str, ...]  # what was inferred or left out, to tell the user


def bus_factor(collective: Collective, chips: int) -> float:
    """Bytes on the bus for each byte of nccl-tests' `size`."""
    return 1.0 if collective == "send_recv" else (1 + (collective == "all_reduce")) * (chips - 1) / chips


def read_nccl(
    source: Source, *, collective: str | None = None, chips: int | None = None, nodes: int | None = None
) -> NcclReading:
    """The tests in a file. The options supply what the file leaves out, and may not contradict it."""
    name, given = source_name(source), _collective_named(collective or "")
    if collective is not None and given is None:
        raise InputError(
            Key("collective"),
            f" cannot be {shown(collective)}. {suggestion(collective, _COLLECTIVES.values())}",
        )
    tests, notes = [], []
    for table in read_tables(source):
        if reason := _unusable(table):
            notes.append(f"Left out {reason}.")
            continue
        with naming(name):
            size = _chips(table, chips)
            kind = _collective(table, size, given, PurePath(name).name)
            span = _nodes(table, size, nodes, notes)
        device = next((rank.device_name for rank in table.ranks.values() if rank.device_name), None)
        tests.append(NcclTest(kind, size, span, device, tuple(table.rows)))
        if table.damaged:
            notes.append(f"Left out {table.damaged} damaged rows of {kind}.")
        if table.has_wrong_values:
            notes.append(f"{kind} returned wrong values (#wrong is not 0), which points to faulty hardware.")
        if table.rows[0].size_bytes > _SMALL_BYTES:
            notes.append("With no small messages, latency is extrapolated. Run with -b 8 to measure it.")
    notes = list(dict.fromkeys(notes))
    if not tests:
        raise InputError(
            f"{name} has no usable nccl-tests results. Looked for rows of size, count, type, time, algbw and "
            f"busbw for {', '.join(_COLLECTIVES.values())}. "
            + (" ".join(notes[:3]) or "Save the whole output of all_reduce_perf -b 8 -e 8G -f 2.")
        )
    return NcclReading(tuple(tests), tuple(f"{name}: {note}" for note in notes))


def _incomplete(problem: str, key: Key) -> InputError:
    return InputError(f"{problem}. Save the test's whole output, or give `meshplan calibrate` ", key, ".")


def _collective_named(name: str) -> Collective | None:
    return _COLLECTIVES.get(_squeezed(name).removesuffix("perf"))


def _squeezed(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _unusable(table: Table) -> str | None:
    largest = table.rows[-1]
    if table.has_root or (table.program and not _collective_named(table.program)):
        return f"{table.program or 'a test with a root rank'}, which meshplan does not use"
    if largest.size_bytes < _LARGE_BYTES:
        return "a test with no message of 16 MiB or more, too small to show bandwidth: run it with -e 8G"
    if not largest.bus_bandwidth or not largest.algorithm_bandwidth:
        return "a test on one chip, which uses no link"
    return None


def _group(table: Table) -> list[Rank]:
    """The listed ranks that communicate with the first. NCCL_TESTS_SPLIT makes several such groups."""
    ranks = list(table.ranks.values())
    return [rank for rank in ranks if rank.group == ranks[0].group]


def _is_listed_in_full(table: Table) -> bool:
    return bool(table.ranks) and len(table.ranks) == max(table.ranks) + 1


def _explains(table: Table, collective: Collective, chips: int) -> bool:
    """Whether size, time and bus bandwidth agree with a collective, to the digits that are printed."""
    row = table.rows[-1]
    expected = row.size_bytes * bus_factor(collective, chips) / row.time_s
    parts = 1 if collective in ("all_reduce", "send_recv") else chips
    return table.parts == parts and abs(row.bus_bandwidth - expected) <= 0.002 * expected + 1e7


def _chips(table: Table, given: int | None) -> int:
    if given is not None and given < 2:
        raise InputError(Key("chips"), f" is {given}, but a collective needs at least 2.")
    listed = len(_group(table)) if _is_listed_in_full(table) else None
    if listed and listed > 1 and any(_explains(table, each, listed) for each in _COLLECTIVES.values()):
        found: int | None = listed
    else:
        found = table.parts if table.parts > 1 else None
    if found and given not in (None, found):
        raise InputError(Key("chips"), f" is {given}, but the test ran on {found}. Leave it out.")
    if known := found or given:
        return known
    last = max(table.ranks, default=0) + 1
    if last > 1 and _explains(table, "all_reduce", last):
        return last
    fitting = [each for each in range(3, 65) if _explains(table, "all_reduce", each)]
    if len(fitting) != 1:
        raise _incomplete("the list of ranks is missing or cut short", Key("chips", "N"))
    return fitting[0]


def _collective(table: Table, chips: int, given: Collective | None, file_name: str) -> Collective:
    fitting = [each for each in _COLLECTIVES.values() if _explains(table, each, chips)]
    if table.program:
        fitting = [each for each in fitting if each == _collective_named(table.program)]
    elif table.parts > 1:
        reduces = table.operation not in (None, "none")
        fitting = [each for each in fitting if (each == "reduce_scatter") == reduces]
    if not fitting:
        raise InputError(
            f"size, time and busbw fit no collective on {chips} chips. "
            "Check the number of chips, and that the table is unedited."
        )
    if given:
        if given not in fitting:
            raise InputError(
                Key("collective"), f" is {given}, but a table is of {' or '.join(fitting)}. Leave it out."
            )
        return given
    point_to_point = ("all_to_all", "send_recv")  # these cannot run in place, so only one half is verified
    # The first of these that leaves one candidate decides.
    clues: list[list[Collective]] = [
        fitting,
        [each for each in fitting if table.checked[0] and (each in point_to_point) != table.checked[1]],
        [each for each in fitting if each == "all_gather" and not table.has_operation_column],
        [each for each in fitting if each == _collective_named(table.mentioned or "")],
        [each for each in fitting if _squeezed(each) in _squeezed(file_name)],
    ]
    for candidates in clues:
        if len(candidates) == 1:
            return candidates[0]
    raise _incomplete(f"a table could be of {' or '.join(fitting)}", Key("collective", "NAME"))


def _nodes(table: Table, chips: int, given: int | None, notes: list[str]) -> int:
    if _is_listed_in_full(table) and len(_group(table)) == chips:
        found = len({rank.host for rank in _group(table)})
        if given not in (None, found):
            raise InputError(Key("nodes"), f" is {given}, but the test ran on {found}. Leave it out.")
        return found
    if given is not None:
        if not 1 <= given <= chips:
            raise InputError(Key("nodes"), f" is {given} for {chips} chips. Use 1 to {chips}.")
        return given
    # The last rank has its node's last device, unless each rank was shown only its own.
    per_node = table.ranks[chips - 1].device + 1 if chips - 1 in table.ranks else 1
    if per_node == 1 or chips % per_node:
        raise _incomplete("the list of ranks is missing or cut short", Key("nodes", "N"))
    notes.append(f"The list of ranks is cut short, so {per_node} chips a node are assumed.")
    return chips // per_node


def links(tests: Iterable[NcclTest]) -> tuple[Link, ...]:
    """A latency and a bandwidth for each collective on each number of chips and nodes."""
    pooled: dict[tuple[Collective, int, int], list[Row]] = defaultdict(list)
    for test in tests:
        pooled[test.collective, test.chips, test.nodes] += test.rows
    return tuple(_fit(*key, rows) for key, rows in pooled.items())


def _fit(collective: Collective, chips: int, nodes: int, rows: list[Row]) -> Link:
    # Medians at the two ends: least squares would follow the outliers and protocol switches in between.
    smallest, largest = min(row.size_bytes for row in rows), max(row.size_bytes for row in rows)
    small = [row for row in rows if row.size_bytes <= max(smallest, _SMALL_BYTES)]
    large = [row for row in rows if row.size_bytes >= 0.49 * largest]
    low_size, low_time = median(row.size_bytes for row in small), median(row.time_s for row in small)
    per_byte = median(row.time_s / row.size_bytes for row in large)
    latency = 0.0
    if largest >= 4 * smallest:
        slope = median((row.time_s - low_time) / (row.size_bytes - low_size) for row in large)
        # Latency may account for at most half of the largest messages' time.
        per_byte = min(max(slope, per_byte / 2), per_byte)
        latency = max(low_time - low_size * per_byte, 0.0)
    figures = {"latency_s": latency, "bus_bandwidth": bus_factor(collective, chips) / per_byte}
    return Link.parse({"collective": collective, "chips": chips, "nodes": nodes} | figures, at=collective)
