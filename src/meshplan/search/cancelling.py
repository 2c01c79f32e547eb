"""Stopping a search that nobody waits for any more.

A server's thread and a browser's worker get no signals, so the search itself checks between its batches.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_cancelled: ContextVar[Callable[[], bool]] = ContextVar("is_cancelled", default=lambda: False)


class Cancelled(BaseException):
    """Like KeyboardInterrupt, it passes through handlers of ordinary errors."""


@contextmanager
def cancellable(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """A search inside this block raises `Cancelled` soon after `is_cancelled` turns true."""
    token = _is_cancelled.set(is_cancelled)
    try:
        stop_if_cancelled()
        yield
    finally:
        _is_cancelled.reset(token)


def stop_if_cancelled() -> None:
    if _is_cancelled.get()():
        raise Cancelled
