"""When faults happen."""

import asyncio
from collections.abc import Callable, Coroutine

Fault = Callable[[], Coroutine[None, None, None]]


async def inject(faults: list[Fault], left: Callable[[], int]) -> None:
    """Spreads them by the work that is left, not by the clock, so that they meet requests on a machine of any speed."""
    total = left()
    for index, fault in enumerate(faults):
        while left() > total * (len(faults) - index) / (len(faults) + 1):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await fault()
