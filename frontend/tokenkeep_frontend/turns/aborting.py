"""Ending a choice early because its client asks, with the tokens so far."""

import asyncio
from collections.abc import Awaitable

from tokenkeep import Step

from ..engines.base import Engine, Job, Sink
from .racing import racing

_GRACE_SECONDS = 2
_GRACE_SECONDS_FOR_EXPERTS = 30  # they may have hundreds of megabytes, and the reply fails without them


async def generate_until_asked(engine: Engine, job: Job, sink: Sink, asked: asyncio.Event) -> None:
    """As `engine.generate`, but once `asked` is set the sink gets an abort, whatever the engine does."""
    async with racing(engine.generate(job, sink), asked.wait()) as generating:
        if not generating.done() and engine.abort(job):
            grace = _GRACE_SECONDS if job.fetch.experts_start is None else _GRACE_SECONDS_FOR_EXPERTS
            await asyncio.wait([generating], timeout=grace)
        if generating.done():
            generating.result()
    if not sink.finished:
        sink.push(Step([], finish="abort"))


async def unless_asked(work: Awaitable[None], asked: asyncio.Event | None) -> bool:
    """Await `work`, or cancel it once `asked` is set. Returns whether the choice is to go on."""
    if asked is None:
        await work
        return True
    async with racing(work, asked.wait()) as working:
        if working.done():
            working.result()
    return not asked.is_set()
