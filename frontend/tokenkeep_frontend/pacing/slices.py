"""Large pieces of work are done in slices, so that no request stalls the others.

Threads would not do: each of the event loop's callbacks would wait for the interpreter's lock.
"""

import asyncio
from functools import lru_cache

SLICE = 2048
"""How many tokens and alternatives to handle at once. That takes a few milliseconds."""


def tokens_per_slice(alternatives: int) -> int:
    return max(1, SLICE // (1 + alternatives))


async def yield_to_others() -> None:
    """Callers queue up, so that the sockets are served between any two slices, however many are waiting."""
    async with _queue(asyncio.get_running_loop()):
        await asyncio.sleep(0)


@lru_cache(maxsize=1)
def _queue(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
