"""How a request is refused: one message, and the field that it is about."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from meshplan.errors import InputError


@dataclass(frozen=True)
class Problem:
    error: str
    field: str | None = None  # the key of the request that is at fault, where one is


def field_of(error: Exception) -> str | None:
    return error.field if isinstance(error, InputError) else None


@contextmanager
def blame(field: str) -> Iterator[None]:
    """Bad input that is found inside the block, and names no field, is marked at this one."""
    try:
        yield
    except InputError as error:
        error.field = error.field or field
        raise
