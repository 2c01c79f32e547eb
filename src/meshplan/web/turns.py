"""Searches take turns, so that a long one leaves the server free to answer everything else."""

from collections.abc import AsyncIterator

from fastapi import Depends, HTTPException, Request

SEARCHES_AT_ONCE = 2


async def _turn(request: Request) -> AsyncIterator[None]:
    async with request.app.state.search_turns:
        if await request.is_disconnected():  # the page has asked something newer
            raise HTTPException(499, "The client has gone")
        yield


SEARCH_SLOT = Depends(_turn)
