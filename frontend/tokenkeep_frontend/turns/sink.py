"""From an engine's steps, through a choice, to whoever listens."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Protocol

from tokenkeep import Delta, Step
from tokenkeep.plain import PlainRun

from ..engines.base import Engine
from .aborting import generate_until_asked
from .choice import Choice
from .plan import Plan

Watch = Callable[[int, Step], None]
"""Sees each choice's steps: as they come from the engine, or as they would have without a break."""

_SECONDS_BETWEEN_ABORTS = 2


class Listener(Protocol):
    """Takes the deltas of a reply that is streamed."""

    def deliver(self, choice: int, delta: Delta) -> bool:
        """Returns whether the next delta may follow at once. If not, `drain` is awaited first."""

    def deliver_plain(self, choice: int, run: PlainRun, token: int, logprob: float | None) -> bool:
        """The same for the token that the run has just taken. It is never a choice's first, nor its last."""

    async def drain(self) -> None: ...


class ChoiceSink:
    def __init__(
        self, plan: Plan, choice: Choice, listener: Listener | None, watch: Watch | None, abort: asyncio.Event | None
    ) -> None:
        self.finished = False
        self._plan = plan
        self._abort = abort
        self._choice = choice
        self._listener = listener
        self._watch = watch
        self._end_job: Callable[[], object] | None = None
        self._next_abort = 0.0

    async def fill(self, engine: Engine) -> None:
        """Generate the rest of the choice."""
        if self._choice.is_at_limit:
            self.push(Step([], finish="length"))
            return
        job = self._choice.remaining()
        if job.fetch.experts_start is not None:
            self._end_job = partial(engine.abort, job)
        if self._abort:
            await generate_until_asked(engine, job, self, self._abort)
        else:
            await engine.generate(job, self)

    def push(self, step: Step) -> bool:
        choice = self._choice
        if step.finish == "abort" and self._ends_at_abort():
            step = choice.through_its_end(step)
            if step.finish == "abort" and self._is_asked():
                step.meta = (step.meta or {}) | {"aborted_by_client": True}  # in the step, so that a recording has it
        if self._watch:
            self._watch(choice.index, step)
        delta = choice.feed(step)
        ready = self._listener is None or self._listener.deliver(choice.index, delta)
        if delta.finish:
            self.finished = True
            return False
        # Hanging up would lose the experts. An abort may be lost too, and the engine then runs to the token limit.
        if self._end_job and choice.awaits_experts and monotonic() >= self._next_abort:
            self._end_job()
            self._next_abort = monotonic() + _SECONDS_BETWEEN_ABORTS
        return ready

    def push_token(self, token: int, logprob: float | None) -> bool:
        run = self._choice.plain
        if run is None or self._watch or not run.take(token, logprob):
            return self.push(Step([token], () if logprob is None else [logprob]))
        return self._listener is None or self._listener.deliver_plain(self._choice.index, run, token, logprob)

    async def drain(self) -> None:
        if self._listener:
            await self._listener.drain()

    def _ends_at_abort(self) -> bool:
        return self._is_asked() or self._choice.awaits_experts or self._plan.ask.allow_partial

    def _is_asked(self) -> bool:
        return bool(self._abort and self._abort.is_set())
