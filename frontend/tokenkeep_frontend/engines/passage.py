"""Follows a job from when it passes the gate until it is known to have left the engine."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from tokenkeep import Step

from .aborting import abort_and_hang_up, abort_for_last_step
from .base import Engine, Job, Sink
from .versions import Versions


class Passage:
    """Stands between the engine and a job's sink, and puts the trainer's label on the steps' weight versions."""

    def __init__(self, engine: Engine, job: Job, sink: Sink, versions: Versions) -> None:
        label = versions.label
        self._engine = engine
        self._job = label.salted(job) if label else job
        self._sink: Sink = sink
        self._versions = versions
        self._label = label
        self._first_version = label.version if label and label.replaces else None
        """The version to give the first step if the engine reports none."""
        self._is_hurried = False
        self._hang_up: asyncio.Timeout | None = None
        self._draining: asyncio.Timeout | None = None
        self._aborting: asyncio.Task[None] | None = None
        self.task = asyncio.create_task(self._run())

    @property
    def finished(self) -> bool:
        return self._sink.finished

    def push(self, step: Step) -> bool:
        if step.weight_versions:
            step.weight_versions = [(at, self._versions.name(name, self._label)) for at, name in step.weight_versions]
        elif self._first_version:
            step.weight_versions = [(0, self._first_version)]
        self._first_version = None
        return self._sink.push(step) or (self._is_hurried and not self.finished)

    def push_token(self, token: int, logprob: float | None) -> bool:
        return self._sink.push_token(token, logprob) or (self._is_hurried and not self.finished)

    async def drain(self) -> None:
        if self._is_hurried:
            return
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._draining:
                    await self._sink.drain()
        finally:
            self._draining = None

    def hurry(self) -> None:
        """Stop waiting for a slow client, which would hold up the trainer. The rest of the output is kept in memory."""
        if self._draining and not self._is_hurried:
            self._draining.reschedule(0)
        self._is_hurried = True

    def interrupt(self) -> bool:
        self.hurry()
        if not self._aborting and not self.task.done() and self._sink.interrupt():
            self._abort(abort_for_last_step(self._engine, self._job))
        return self._aborting is not None

    def abandon(self) -> None:
        """Discard the rest of the output, and abort the job.

        We do not just hang up: an engine is slow to notice that, and only its last step shows that the job has left it.
        """
        self._sink = _Nowhere(self._sink.finished)
        self.hurry()
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())  # nobody awaits it now
        if not self.task.done():
            self._abort(abort_and_hang_up(self._engine, self._job))

    async def _run(self) -> None:
        try:
            async with asyncio.timeout(None) as self._hang_up:
                await self._engine.generate(self._job, self)
        except TimeoutError:
            if not (self._hang_up and self._hang_up.expired()):
                raise
            # The label gives the tokens' version even without the engine's last step.
            if self._label and self._label.replaces and not self.finished:
                self._sink.push(Step([], finish="abort"))
        finally:
            if self._aborting:
                self._aborting.cancel()

    def _abort(self, aborting: Coroutine[Any, Any, None]) -> None:
        def hang_up(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and not self.task.done() and self._hang_up and not self._hang_up.expired():
                self._hang_up.reschedule(0)

        if self._aborting:
            self._aborting.cancel()
        self._aborting = asyncio.create_task(aborting)
        self._aborting.add_done_callback(hang_up)


class _Nowhere:
    def __init__(self, finished: bool) -> None:
        self.finished = finished

    def push(self, step: Step) -> bool:
        self.finished = step.finish is not None
        return not self.finished

    def push_token(self, token: int, logprob: float | None) -> bool:
        return True

    async def drain(self) -> None:
        """It is never full."""

    def interrupt(self) -> bool:
        return False
