"""The gate through which a server's jobs reach the engine. A trainer can shut it to pause, and label the weights."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import monotonic

from ..errors import ApiError
from .base import Engine, Job, Sink
from .passage import Passage
from .versions import Versions


class Gate(Engine):
    def __init__(self, engine: Engine) -> None:
        self.versions = Versions()
        self.trusted_until = -math.inf
        """After this time, this worker may have missed a trainer's pause, so each job awaits `catch_up` first."""
        self.catch_up: Callable[[], Awaitable[None]] | None = None
        """Reads the trainer's latest commands from the store. It is None on a server that has no trainer."""
        self._engine = engine
        self._is_open = True
        self._is_closing = False
        self._changed = asyncio.Event()
        self._running: set[Passage] = set()

    async def generate(self, job: Job, sink: Sink) -> None:
        """This may return before the sink is finished, if the sink has let a pause interrupt the job."""
        if not self.catch_up:
            await self._engine.generate(job, sink)
            return
        await self.wait_until_open()
        passage = Passage(self._engine, job, sink, self.versions)
        self._running.add(passage)
        passage.task.add_done_callback(lambda _: self._running.remove(passage))
        try:
            await asyncio.shield(passage.task)
        except asyncio.CancelledError:
            passage.abandon()
            raise

    async def abort(self, job: Job) -> bool:
        return await self._engine.abort(job)

    async def wait_until_open(self) -> None:
        while self.catch_up:
            if not self._is_open and self._is_closing:
                raise ApiError(503, "shutting_down", "the server shut down while generation was paused")
            if not self._is_open:
                await self._changed.wait()
            elif monotonic() > self.trusted_until:
                await self.catch_up()
            else:
                return

    def shut(self) -> None:
        """Make new jobs wait, and abort the running jobs that can be resumed later."""
        self._is_open = False
        for passage in self._running:
            passage.interrupt()

    def hurry(self) -> None:
        """The jobs that are running now no longer wait for slow clients."""
        for passage in self._running:
            passage.hurry()

    def open(self) -> None:
        self._is_open = True
        self._wake()

    def keep_none_waiting(self) -> None:
        """Fail the jobs that wait at a shut gate. The server is shutting down, so the pause may never be ended."""
        self._is_closing = True
        self._wake()

    def running(self) -> list[asyncio.Task[None]]:
        """A task for each job that is on the engine now. A task is done when its job has left the engine."""
        return [passage.task for passage in self._running]

    async def close(self) -> None:
        if tasks := self.running():
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
