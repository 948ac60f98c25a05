"""From an engine's steps, through a choice, to whoever listens."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from tokenkeep import Delta, Step
from tokenkeep.plain import PlainRun

from ..engines.aborting import abort_at_stop, abort_when_asked, racing
from ..engines.base import UNKNOWN_VERSION, Engine, Job
from ..errors import ApiError
from .choice import Choice

Watch = Callable[[int, Step], None]
"""Is called with a choice's index and each of its steps, as a recorder is. A resumed choice looks like one job."""


class Listener(Protocol):
    """Takes the deltas of a reply that is streamed."""

    def deliver(self, choice: int, delta: Delta) -> bool:
        """Returns whether the next delta may follow at once. If not, `drain` is awaited first."""

    def deliver_plain(self, choice: int, run: PlainRun, token: int, logprob: float | None) -> bool:
        """Like `deliver`, for the token that `run` has just taken, which is never a choice's first or last."""

    async def drain(self) -> None: ...


class ChoiceSink:
    def __init__(
        self, choice: Choice, listener: Listener | None, watch: Watch | None, abort: asyncio.Event | None
    ) -> None:
        self.finished = False
        self._plan = choice.plan
        self._abort = abort
        self._choice = choice
        self._listener = listener
        self._watch = watch
        self._stopped = asyncio.Event()
        """A stop string has ended the output, and the engine is still generating."""

    async def fill(self, engine: Engine) -> None:
        """Generate the rest of the choice."""
        if self._choice.is_at_limit:
            self.push(Step([], finish="length"))
            return
        job = self._choice.remaining()
        try:
            await self._generate(engine, job)
        except ApiError:
            if not self._choice.held or self._choice.awaits_experts:
                raise  # Otherwise the output is whole and lacks only its weight versions, so the error is ignored.
        if not self.finished:
            self._do_without_last_step()

    def push(self, step: Step) -> bool:
        choice = self._choice
        if step.finish == "abort" and self._ends_at_abort():
            step = choice.through_its_end(step)
            if step.finish == "abort" and self._is_asked():
                step.meta = (step.meta or {}) | {"aborted_by_client": True}  # in the step, so that a recording has it
        if self._watch:
            self._watch(choice.index, step)
        delta = choice.feed(step)
        if choice.held:
            self._stopped.set()
            return True
        ready = self._listener is None or self._listener.deliver(choice.index, delta)
        if delta.finish:
            self.finished = True
            return False
        return ready

    def push_token(self, token: int, logprob: float | None) -> bool:
        run = self._choice.plain
        if run is None or self._watch or not run.take_token(token, logprob):
            return self.push(Step([token], () if logprob is None else [logprob]))
        return self._listener is None or self._listener.deliver_plain(self._choice.index, run, token, logprob)

    async def drain(self) -> None:
        if self._listener:
            await self._listener.drain()

    def interrupt(self) -> bool:
        return False

    async def _generate(self, engine: Engine, job: Job) -> None:
        """Returns when the choice has finished, or when we have hung up."""
        if self._is_asked():
            return
        self._stopped.clear()
        hang_ups = []
        if self._plan.options.stop:
            hang_ups.append(abort_at_stop(engine, job, self._stopped))
        if self._abort:
            hang_ups.append(abort_when_asked(engine, job, self._abort))
        if not hang_ups:
            await engine.generate(job, self)
            return
        async with racing(engine.generate(job, self), *hang_ups) as generating:
            if generating.done():
                generating.result()

    def _do_without_last_step(self) -> None:
        versions = [(0, UNKNOWN_VERSION)] if self._choice.report.versions_pending else []
        self.push(Step([], finish="abort", weight_versions=versions))

    def _ends_at_abort(self) -> bool:
        return self._is_asked() or self._choice.held is not None or self._plan.ask.allow_partial

    def _is_asked(self) -> bool:
        return bool(self._abort and self._abort.is_set())
