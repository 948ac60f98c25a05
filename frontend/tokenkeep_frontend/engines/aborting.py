"""Ending a job early: at a stop string, for a pause, or because its client asks.

Hanging up would stop the engine too, but only its last step has the true weight versions, the routed experts and, if
the reply is not streamed, the tokens. So the engine is asked to abort, and we hang up only if that step does not come.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from .base import Engine, Job

_SECONDS_BETWEEN_ABORTS = 2  # An abort is repeated, since it may be lost or reach the engine before its job.
_SECONDS_AFTER_STOP = 10  # a busy engine may read long prompts before its next step
_SECONDS_AFTER_REFUSAL = 0.5  # the output may be about to end by itself
_SECONDS_FOR_CLIENT = 2
_SECONDS_FOR_TRAINER = 10  # A trainer aborts thousands of jobs at once.
_SECONDS_FOR_CLIENTS_EXPERTS = 30  # Routed experts may take hundreds of megabytes.


Result = TypeVar("Result")


async def abort_at_stop(engine: Engine, job: Job, stopped: asyncio.Event) -> None:
    await stopped.wait()
    await abort_for_last_step(engine, job)


async def abort_for_last_step(engine: Engine, job: Job) -> None:
    """Ask the engine to abort, and return when it is time to hang up.

    If hanging up would lose routed experts or an unstreamed reply's tokens, this keeps asking until it is cancelled.
    """
    if job.fetch.experts_start is not None or not job.stream:
        await _abort_until_cancelled(engine, job)
    await abort_and_hang_up(engine, job)


async def abort_and_hang_up(engine: Engine, job: Job) -> None:
    """Ask the engine to abort, and return when it is time to hang up, even if that loses the last step."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS_AFTER_STOP):
            await _abort_until_refused(engine, job)
            await asyncio.sleep(_SECONDS_AFTER_REFUSAL)


async def abort_when_asked(engine: Engine, job: Job, asked: asyncio.Event) -> None:
    """Once `asked` is set, ask the engine to abort, and return when it is time to hang up."""
    await asked.wait()
    seconds = _SECONDS_FOR_CLIENT if job.routing.rid else _SECONDS_FOR_TRAINER
    if job.fetch.experts_start is not None:
        seconds = _SECONDS_FOR_CLIENTS_EXPERTS
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await _abort_until_refused(engine, job)


async def unless_asked(work: Awaitable[None], asked: asyncio.Event | None) -> bool:
    """Await `work`, or cancel it once `asked` is set. Returns whether the choice is to go on."""
    if asked is None:
        await work
        return True
    async with racing(work, asked.wait()) as working:
        if working.done():
            working.result()
    return not asked.is_set()


async def _abort_until_refused(engine: Engine, job: Job) -> None:
    while await engine.abort(job):  # noqa: ASYNC110
        await asyncio.sleep(_SECONDS_BETWEEN_ABORTS)


async def _abort_until_cancelled(engine: Engine, job: Job) -> None:
    while True:
        await engine.abort(job)
        await asyncio.sleep(_SECONDS_BETWEEN_ABORTS)


@asynccontextmanager
async def racing(work: Awaitable[Result], *interruptions: Awaitable[object]) -> AsyncIterator[asyncio.Future[Result]]:
    """Yields the future of `work` as soon as the work or any interruption is done.

    On exit, whatever still runs is cancelled, and the work's cancellation is awaited.
    """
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
