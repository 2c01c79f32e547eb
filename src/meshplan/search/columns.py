"""Many partly chosen layouts, as a column for each key that has been chosen."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from meshplan.spec.columns import Array

Columns = dict[str, Array]


def size_of(columns: Columns) -> int:
    return len(next(iter(columns.values()))) if columns else 1


def cross(columns: Columns, **more: Iterable[Any]) -> Columns:
    """Each row of `columns` with each value of each further key."""
    for key, values in more.items():
        options = np.array(list(values))
        rows = size_of(columns)
        columns = {name: np.repeat(column, len(options)) for name, column in columns.items()}
        columns[key] = np.tile(options, rows) if len(options) else np.zeros(0, dtype=int)
    return columns


def keep(columns: Columns, which: Array | slice) -> Columns:
    """The rows that a mask, an array of indices or a slice selects."""
    if isinstance(which, np.ndarray) and which.dtype == bool:
        which = np.flatnonzero(which)
    return {name: column[which] for name, column in columns.items()}


def columns_of(rows: Sequence[Mapping[str, Any]], keys: Iterable[str]) -> Columns:
    return {key: np.array([row[key] for row in rows], dtype=None if rows else int) for key in keys}


def concatenated(parts: Sequence[Columns]) -> Columns:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


@dataclass(frozen=True)
class Options:
    """The options for a row's next keys, where they depend on the row's group.

    For example, the schedules to try depend on pp, so there a row's group is its pp.
    """

    rows: Columns
    groups: Array  # the group of each of `rows`, sorted

    @classmethod
    def of(cls, rows: Columns, groups: Array) -> Self:
        order = np.argsort(groups, kind="stable")
        return cls(keep(rows, order), groups[order])

    def spans(self, groups: Array) -> tuple[Array, Array]:
        """Where each group's options start, and how many it has."""
        starts = np.searchsorted(self.groups, groups)
        return starts, np.searchsorted(self.groups, groups, side="right") - starts

    def after(self, groups: Array) -> tuple[Array, Columns]:
        """For rows in these `groups`: the index of the row that each option is for, and the options."""
        starts, counts = self.spans(groups)
        owners = np.repeat(np.arange(len(groups)), counts)
        return owners, keep(self.rows, np.arange(len(owners)) + (starts + counts - np.cumsum(counts))[owners])
