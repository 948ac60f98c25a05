"""Runs a plan's choices through an engine and their keepers. Every route and command generates this way."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from tokenkeep import Step, TokenError

from .api.reply import Reply
from .engines.base import Engine
from .errors import ApiError, engine_fault

Write = Callable[[bytes], Awaitable[None]]


class Generation:
    """Streams to `write` if there is one, and otherwise adds up in the reply. `watch` sees each step first."""

    def __init__(
        self, engine: Engine, reply: Reply, write: Write | None = None, watch: Callable[[int, Step], None] | None = None
    ) -> None:
        self._engine = engine
        self._reply = reply
        self._write = write
        self._watch = watch
        self._opened = False
        self._unsent = b""

    async def run(self) -> bytes:
        """Returns the end of the stream, unwritten, so that a caller can finish its own work first.

        The first failure stops every choice, and is raised.
        """
        choices = self._reply.plan.choices
        if len(choices) == 1:
            await self._choice(0)
        else:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for index in choices:
                        tasks.create_task(self._choice(index))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return self._unsent + self._reply.closing() if self._write else b""

    async def _choice(self, index: int) -> None:
        reply, write, watch = self._reply, self._write, self._watch
        plan, keeper = reply.plan, reply.plan.keeper(index)
        async with aclosing(self._engine.generate(plan.job(index))) as steps:
            async for step in steps:
                if watch:
                    watch(index, step)
                if step.meta:
                    reply.reports[index] |= step.meta
                try:
                    delta = keeper.feed(step)
                except TokenError as error:
                    raise engine_fault(f"sent tokens that cannot be kept whole: {error}") from None
                reply.tokens += len(delta.ids)
                if finish := delta.finish:
                    if finish.reason == "abort" and not plan.request.allow_partial:
                        raise ApiError(
                            503, "engine_aborted", "the engine aborted the request; allow_partial keeps its tokens"
                        )
                    reply.finishes[index] = finish
                    break
                if not write:
                    reply.add(index, delta)
                elif data := reply.chunks(index, delta) if self._opened else self._open() + reply.chunks(index, delta):
                    await write(data)
            else:
                raise engine_fault("broke off before the end of the output")
        # The engine is stopped by now, however slowly the client reads.
        if not write:
            reply.add(index, delta)
        elif len(reply.finishes) < len(plan.choices):
            await write(self._open() + reply.chunks(index, delta))
        else:
            self._unsent = self._open() + reply.chunks(index, delta)

    def _open(self) -> bytes:
        opening = b"" if self._opened else self._reply.opening()
        self._opened = True
        return opening
