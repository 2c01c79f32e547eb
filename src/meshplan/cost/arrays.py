"""Tables: nested dataclasses whose leaves are numbers or arrays that broadcast together."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import numpy as np

from meshplan.spec.columns import Array

Column: TypeAlias = Any  # a number, or an array of them
Table = TypeVar("Table")


def combine(leaf: Callable[..., Column], *tables: Table) -> Table:
    """Apply `leaf` to the matching leaves of tables that have one structure."""
    first: Any = tables[0]
    result: Any
    if isinstance(first, tuple):
        result = tuple(combine(leaf, *members) for members in zip(*tables, strict=True))
    elif hasattr(first, "__dataclass_fields__"):
        names = first.__dataclass_fields__
        result = type(first)(*(combine(leaf, *(getattr(table, name) for table in tables)) for name in names))
    else:
        result = leaf(*tables)
    return result  # type: ignore[no-any-return]


def stack(rows: Sequence[Table], index: Array) -> Table:
    """Merge the distinct `rows` into one table of all jobs. `index` says which row each job has."""
    if len(rows) == 1:
        return rows[0]
    return combine(lambda *values: np.array(values)[index], *rows)


def take(table: Table, index: Array) -> Table:
    """Some jobs of a table, whose last axis runs over jobs."""

    def chosen(column: Column) -> Column:
        varies = isinstance(column, np.ndarray) and column.ndim and column.shape[-1] > 1
        return column.take(index, axis=-1) if varies else column

    return combine(chosen, table)


def any_job(condition: Column) -> bool:
    """Whether the condition holds for any job of the table.

    Use it only to skip a term that would be zero: a job's price must not depend on the other jobs.
    """
    return bool(condition.any() if isinstance(condition, np.ndarray) else condition)


def maximum(*columns: Column) -> Column:
    return reduce(np.maximum, columns)


def plus(one: Column, other: Column) -> Column:
    """`one + other`, skipping a scalar zero. Adding those zeros would take half of a search's time."""
    return other if _is_zero(one) else one if _is_zero(other) else np.add(one, other, dtype=float)


def times(one: Column, other: Column) -> Column:
    """`one * other`, but a scalar zero stays a scalar, so that `plus` can skip it."""
    return 0.0 if _is_zero(one) or _is_zero(other) else one * other


def _is_zero(column: Column) -> bool:
    return not (isinstance(column, np.ndarray) and column.ndim) and not column
