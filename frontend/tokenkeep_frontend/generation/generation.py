"""Runs a plan's choices on an engine. Every route and command generates this way."""

import asyncio
from collections.abc import Callable

from ..engines.base import Engine
from ..engines.retries import Retries
from ..pacing.slices import yield_to_others
from .choice import Choice
from .plan import Plan
from .resuming import ResumingSink
from .sink import ChoiceSink, Listener, Watch
from .turn import Report, Turn, Usage

_STARTED_AT_ONCE = 16


class Generation:
    def __init__(
        self, plan: Plan, new_retries: Callable[[], Retries] | None = None, *, has_trainer: bool = False
    ) -> None:
        """With `new_retries`, a choice is resumed after a break. With `has_trainer`, it can be paused and aborted."""
        self.plan = plan
        self.choices = [Choice(plan, index) for index in plan.choices]
        self.aborts = {routing.rid: asyncio.Event() for routing in plan.ask.routing if routing.rid}
        """An event for each `rid` that the client gave. Setting one ends its choices with their tokens so far."""
        self._new_retries = new_retries
        self._trainers_abort = asyncio.Event() if has_trainer else None

    @property
    def turns(self) -> list[Turn]:
        """The turns of the choices that have finished."""
        return [choice.turn for choice in self.choices if choice.turn]

    @property
    def resumes(self) -> int:
        return sum(choice.resumes for choice in self.choices)

    def abort(self) -> None:
        """End every choice with its tokens so far. This serves a trainer's `abort_all`."""
        for event in filter(None, (self._trainers_abort, *self.aborts.values())):
            event.set()

    def report(self, choice: int) -> Report:
        return self.choices[choice].report

    def usage(self) -> Usage:
        """The usage so far. A prompt counts once, however many choices continue it."""
        reports = [choice.report for choice in self.choices[:: self.plan.ask.n]]
        prompts = zip(self.plan.prompts, reports, strict=True)
        return Usage(
            prompt_tokens=sum(prompt.length or report.prompt_tokens or 0 for prompt, report in prompts),
            cached_tokens=sum(report.cached_tokens for report in reports),
            completion_tokens=sum(choice.kept_tokens for choice in self.choices),
            reasoning_tokens=sum(turn.reasoning_tokens for turn in self.turns),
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
        abort = self.aborts.get(self.plan.routing(choice.index).rid or "", self._trainers_abort)
        if self._new_retries or self._trainers_abort:
            sink: ChoiceSink = ResumingSink(choice, listener, watch, abort, self._new_retries)
        else:
            sink = ChoiceSink(choice, listener, watch, abort)
        await sink.fill(engine)
        # The engine is stopped by now, however slowly the client reads.
        await sink.drain()
