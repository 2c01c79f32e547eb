"""Searches take turns, so that a long one leaves the server free, and end when their client goes."""

import asyncio
from collections.abc import Callable
from threading import Event
from typing import TypeVar

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from meshplan.search.cancelling import Cancelled

SEARCHES_AT_ONCE = 2

_T = TypeVar("_T")


async def in_turn(request: Request, work: Callable[[Callable[[], bool]], _T]) -> _T:
    """Run `work` in a thread, giving it a way to tell that the client has gone. The body has been read."""
    gone = Event()

    async def listen() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        gone.set()

    listening = asyncio.create_task(listen())
    try:
        async with request.app.state.search_turns:
            return await run_in_threadpool(work, gone.is_set)
    except Cancelled:
        raise HTTPException(499, "The client has gone") from None
    finally:
        listening.cancel()
