"""Work that something else may cut short: a hang-up, an abort, or the end of its episode."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import TypeVar

Result = TypeVar("Result")


@asynccontextmanager
async def racing(work: Awaitable[Result], *interruptions: Awaitable[object]) -> AsyncIterator[asyncio.Future[Result]]:
    """Gives the work's future once any is done. On leaving, all are cancelled, and the work has wound up."""
    working = asyncio.ensure_future(work)
    interrupting = [asyncio.ensure_future(each) for each in interruptions]
    try:
        await asyncio.wait([working, *interrupting], return_when=asyncio.FIRST_COMPLETED)
        yield working
    finally:
        for each in interrupting:
            each.cancel()
        if working.cancel():
            await asyncio.wait([working])
