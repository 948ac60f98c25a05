"""Going on after an engine's abort or failure. The choice, and a recording, get the steps of one unbroken job."""

import asyncio
from collections.abc import Callable
from typing import Any

from tokenkeep import Step

from ..engines.base import Engine, Job, meta_of
from ..engines.retries import Retries
from ..errors import ApiError, engine_aborted
from .aborting import unless_asked
from .choice import Choice
from .plan import penalties_in
from .sink import ChoiceSink, Listener, Watch


class ResumingSink(ChoiceSink):
    """A plain token takes the same way as without this, since it is the same on either side of a seam."""

    def __init__(
        self,
        choice: Choice,
        listener: Listener | None,
        watch: Watch | None,
        abort: asyncio.Event | None,
        new_retries: Callable[[], Retries],
    ) -> None:
        super().__init__(choice, listener, self._hold if watch else None, abort)
        self._late_watch = watch
        self._held: list[Step] = []
        """A watch cannot be told to forget, so it sees no step while the choice may yet start again."""
        self._new_retries = new_retries
        self._seam = 0
        """How many tokens earlier jobs generated."""

    async def fill(self, engine: Engine) -> None:
        retries = None
        try:
            while error := await self._try(engine):
                self._prepare_to_resume(error)
                if self._choice.is_at_limit and not self._choice.job_for_experts():
                    continue
                if retries is None or self._choice.received_tokens > self._seam:
                    retries = self._new_retries()
                    self._choice.resumes += 1
                self._seam = self._choice.received_tokens
                await self.drain()
                if not await unless_asked(retries(error), self._abort):
                    self.push(Step([], finish="abort"))
                    return
        finally:
            self._release()

    def push(self, step: Step) -> bool:
        if self._seam:
            self._join(step)
        if step.finish == "abort" and self._choice.awaits_experts and not (_has_experts(step) or self._is_asked()):
            raise engine_aborted()  # it was back in the engine's queue, which keeps none
        if step.finish == "abort" and not self._ends_at_abort():
            self._take_aborted(step)
            return False
        return self._pass_on(step)

    def _pass_on(self, step: Step) -> bool:
        ready = super().push(step)
        if self._held and self._has_delivered():
            self._release()
        return ready

    def _hold(self, choice: int, step: Step) -> None:
        self._held.append(step)

    def _release(self) -> None:
        steps, self._held = self._held, []
        if self._late_watch:
            for step in steps:
                self._late_watch(self._choice.index, step)

    async def _try(self, engine: Engine) -> ApiError | None:
        """Returns the failure, if trying again may help."""
        try:
            if job := self._choice.job_for_experts():
                await self._fetch_experts(engine, job)
            else:
                await super().fill(engine)
        except ApiError as error:
            if not error.retryable:
                raise
            return error
        return None

    async def _fetch_experts(self, engine: Engine, job: Job) -> None:
        async def fetch() -> None:
            meta = await meta_of(engine, job)
            self.push(Step([], finish="length", meta={key: meta[key] for key in meta.keys() & {"routed_experts"}}))

        await unless_asked(fetch(), self._abort)
        if not self.finished:
            self.push(Step([], finish="abort"))

    def _take_aborted(self, step: Step) -> None:
        """Raises, unless its tokens finish the choice."""
        step = self._choice.through_its_end(step)
        if step.finish == "abort":
            step.finish = None
        # Under a grammar, tokens that a stream delivered now would be all that kept the choice from starting again.
        in_the_way = self._plan.sampling.grammar and self._listener and not self._has_delivered()
        if step.finish or ((len(step.ids) or _has_experts(step)) and not in_the_way):
            self._pass_on(step)
        if not self.finished:
            raise engine_aborted()

    def _prepare_to_resume(self, error: ApiError) -> None:
        obstacle = self._choice.obstacle()
        if not obstacle:
            return
        if self._has_delivered():
            raise error.adding(f"The reply cannot be resumed: part of it was delivered, and {obstacle}")
        self._choice.start_again()
        self._seam = 0
        self._held.clear()

    def _join(self, step: Step) -> None:
        """A later job counts its tokens from the seam, and has those before it in its prompt."""
        step.weight_versions = [(self._seam + start, version) for start, version in step.weight_versions]
        report = self._choice.report
        meta = _of_the_output(step.meta or {})
        if "meta_info" in meta:
            meta["meta_info"] = report.meta_info | _of_the_output(meta["meta_info"])
        if len(step.ids) and not report.forgotten_penalties and (penalties := penalties_in(self._plan.sampling)):
            meta["forgotten_penalties"] = penalties
        if "routed_experts" in meta:
            later, earlier = meta["routed_experts"], report.routed_experts
            meta["routed_experts"] = earlier.joined(later) if earlier else later
            if later.start < self._plan.prompt(self._choice.index).length + self._resumed_tokens - 1:
                meta["recomputed_experts"] = True
        step.meta = meta or None

    @property
    def _resumed_tokens(self) -> int:
        return len(self._plan.ask.resume_ids) + self._seam

    def _has_delivered(self) -> bool:
        return self._listener is not None and self._choice.has_output


def _has_experts(step: Step) -> bool:
    return "routed_experts" in (step.meta or ())


def _of_the_output(meta: dict[str, Any]) -> dict[str, Any]:
    """Only the first job's prompt is the choice's, so what later ones say of theirs is left out."""
    return {key: value for key, value in meta.items() if not key.startswith(("prompt_", "cached_tokens", "input_"))}
