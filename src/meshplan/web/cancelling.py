"""Stopping a search that nobody waits for any more."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import CO_GENERATOR
from types import FrameType

# Their functions are called often and keep no state, so any call of one is a safe place to stop.
_STOPS_IN = ("meshplan.search.", "meshplan.laws.")


class Cancelled(BaseException):
    """Like KeyboardInterrupt, it passes through handlers of ordinary errors."""


@contextmanager
def cancellable(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """A trace function does the checking, since a server's thread and a browser's worker get no signals."""

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        name = frame.f_globals.get("__name__", "")
        # A generator is also entered when it is collected, where an exception could only be printed.
        is_generator = frame.f_code.co_flags & CO_GENERATOR
        if name.startswith(_STOPS_IN) and not is_generator and is_cancelled():
            raise Cancelled

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
