"""Runs a plan's choices on an engine. Every route and command generates this way."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from tokenkeep import Delta, Step
from tokenkeep.plain import PlainRun

from ..engines.base import Engine
from ..engines.pacing import yield_to_others
from .aborting import generate_until_asked
from .choice import Choice
from .plan import Plan
from .turn import Report, Turn, Usage

Watch = Callable[[int, Step], None]
"""Sees each choice's steps as they come from the engine."""

_STARTED_AT_ONCE = 16


class Listener(Protocol):
    """Takes the deltas of a reply that is streamed."""

    def deliver(self, choice: int, delta: Delta) -> bool:
        """Returns whether the next delta may follow at once. If not, `drain` is awaited first."""

    def deliver_plain(self, choice: int, run: PlainRun, token: int, logprob: float | None) -> bool:
        """The same for the token that the run has just taken. It is never a choice's first, nor its last."""

    async def drain(self) -> None: ...


class Generation:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.choices = [Choice(plan, index) for index in plan.choices]
        self.aborts = {routing.rid: asyncio.Event() for routing in plan.ask.routing if routing.rid}
        """By the client's own IDs. Setting one ends its choices with the tokens so far."""

    @property
    def turns(self) -> list[Turn]:
        """Of the choices that have finished."""
        return [choice.turn for choice in self.choices if choice.turn]

    def report(self, choice: int) -> Report:
        return self.choices[choice].report

    def usage(self) -> Usage:
        """So far. A prompt counts once, however many choices continue it."""
        reports = [choice.report for choice in self.choices[:: self.plan.ask.n]]
        prompts = zip(self.plan.prompts, reports, strict=True)
        return Usage(
            prompt_tokens=sum(len(prompt.ids) or report.prompt_tokens or 0 for prompt, report in prompts),
            cached_tokens=sum(report.cached_tokens for report in reports),
            completion_tokens=sum(choice.kept_tokens for choice in self.choices),
            reasoning_tokens=sum(turn.output.finish.reasoning_tokens for turn in self.turns),
        )

    async def run(self, engine: Engine, listener: Listener | None = None, watch: Watch | None = None) -> list[Turn]:
        """The first failure stops every choice, and is raised."""
        if len(self.choices) == 1:
            await self._run_choice(self.choices[0], engine, listener, watch)
            return self.turns
        try:
            async with asyncio.TaskGroup() as tasks:
                for count, choice in enumerate(self.choices, 1):
                    tasks.create_task(self._run_choice(choice, engine, listener, watch))
                    if count % _STARTED_AT_ONCE == 0:
                        await yield_to_others()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return self.turns

    async def _run_choice(self, choice: Choice, engine: Engine, listener: Listener | None, watch: Watch | None) -> None:
        job = choice.remaining()
        abort = self.aborts.get(job.routing.rid or "")
        sink = _ChoiceSink(choice, listener, watch, abort)
        await (generate_until_asked(engine, job, sink, abort) if abort else engine.generate(job, sink))
        # The engine is stopped by now, however slowly the client reads.
        await sink.drain()


class _ChoiceSink:
    def __init__(
        self, choice: Choice, listener: Listener | None, watch: Watch | None, abort: asyncio.Event | None
    ) -> None:
        self.finished = False
        self._abort = abort
        self._choice = choice
        self._listener = listener
        self._watch = watch

    def push(self, step: Step) -> bool:
        choice = self._choice
        if step.finish == "abort" and self._abort and self._abort.is_set():
            step.meta = (step.meta or {}) | {"aborted_by_client": True}  # in the step, so that a recording has it
        if self._watch:
            self._watch(choice.index, step)
        delta = choice.feed(step)
        ready = self._listener is None or self._listener.deliver(choice.index, delta)
        if delta.finish:
            self.finished = True
            return False
        return ready

    def push_token(self, token: int, logprob: float | None) -> bool:
        run = self._choice.plain
        if run is None or self._watch or not run.take(token, logprob):
            return self.push(Step([token], () if logprob is None else [logprob]))
        return self._listener is None or self._listener.deliver_plain(self._choice.index, run, token, logprob)

    async def drain(self) -> None:
        if self._listener:
            await self._listener.drain()
