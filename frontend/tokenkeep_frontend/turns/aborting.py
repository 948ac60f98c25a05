"""Ending a choice early because its client asks, with the tokens so far."""

import asyncio

from tokenkeep import Step

from ..engines.base import Engine, Job, Sink

_GRACE_SECONDS = 2


async def generate_until_asked(engine: Engine, job: Job, sink: Sink, asked: asyncio.Event) -> None:
    """As `engine.generate`, but once `asked` is set the sink gets an abort, whatever the engine does."""
    generating, waiting = asyncio.create_task(engine.generate(job, sink)), asyncio.create_task(asked.wait())
    try:
        await asyncio.wait([generating, waiting], return_when=asyncio.FIRST_COMPLETED)
        if not generating.done() and engine.abort(job):
            await asyncio.wait([generating], timeout=_GRACE_SECONDS)
        if generating.done():
            generating.result()
    finally:
        waiting.cancel()
        if generating.cancel():
            await asyncio.wait([generating])
    if not sink.finished:
        sink.push(Step([], finish="abort"))
