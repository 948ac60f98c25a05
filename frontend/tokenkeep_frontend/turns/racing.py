"""Work that something else may cut short: a hang-up, an abort, or the end of its episode."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import TypeVar

Result = TypeVar("Result")


@asynccontextmanager
async def racing(work: Awaitable[Result], interruption: Awaitable[object]) -> AsyncIterator[asyncio.Future[Result]]:
    """Gives the work's future once either is done. On leaving, both are cancelled, and the work has wound up."""
    working, interrupting = asyncio.ensure_future(work), asyncio.ensure_future(interruption)
    try:
        await asyncio.wait([working, interrupting], return_when=asyncio.FIRST_COMPLETED)
        yield working
    finally:
        interrupting.cancel()
        if working.cancel():
            await asyncio.wait([working])
