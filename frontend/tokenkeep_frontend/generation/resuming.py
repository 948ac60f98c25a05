"""Going on after a pause or an engine's failure. The choice, and a recording, get the steps of one unbroken job."""

import asyncio
from collections.abc import Callable
from typing import Any

from tokenkeep import Step

from ..engines.aborting import unless_asked
from ..engines.base import Engine, Job, meta_of
from ..engines.retries import Retries
from ..errors import ApiError, engine_aborted
from .choice import Choice
from .plan import penalties_in
from .sink import ChoiceSink, Listener, Watch


class ResumingSink(ChoiceSink):
    """A sink that sends a new job for the rest of a choice when its job breaks off.

    The seam is the point in the output where the new job starts. `push_token` needs no override, since a plain token is
    the same on either side of the seam.
    """

    def __init__(
        self,
        choice: Choice,
        listener: Listener | None,
        watch: Watch | None,
        abort: asyncio.Event | None,
        new_retries: Callable[[], Retries] | None,
    ) -> None:
        """Without `new_retries`, it goes on only after a pause."""
        super().__init__(choice, listener, self._hold if watch else None, abort)
        self._late_watch = watch
        self._held: list[Step] = []
        """Steps withheld from the watch. It cannot forget a step, so it sees none while the choice may start again."""
        self._new_retries = new_retries
        self._seam = 0
        """How many tokens earlier jobs generated."""
        self._is_interrupted = False
        """Whether a pause is aborting the present job."""
        self._has_started_again = False

    async def fill(self, engine: Engine) -> None:
        retries = None
        try:
            while error := await self._try(engine):
                self._prepare_to_resume(error)
                if self._choice.is_at_limit and not self._choice.job_for_experts():
                    continue
                if self._is_interrupted:  # the next job waits at the gate
                    retries, self._seam = None, self._choice.received_tokens
                    await self.drain()
                    continue
                assert self._new_retries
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

    def interrupt(self) -> bool:
        choice = self._choice
        if choice.held or choice.is_at_limit:  # its output has ended, and only experts or versions are to come
            return False
        if self._has_delivered() and choice.obstacle():
            return False
        if self._has_started_again and self._plan.sampling.grammar:  # or frequent pauses would never let it end
            return False
        self._is_interrupted = True
        if self._will_start_again():
            choice.plain = None
        return True

    def push(self, step: Step) -> bool:
        if self._will_start_again():
            if step.finish:
                raise engine_aborted()
            return True
        if self._seam:
            self._join(step)
        if not self._may_resume():
            return self._pass_on(step)
        if step.finish == "abort" and self._choice.awaits_experts and not (_has_experts(step) or self._is_asked()):
            raise engine_aborted()  # The job was back in the engine's queue, where its routed experts are not kept.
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
        """Run one job. Returns its error if another try may help, and None if the choice has finished."""
        self._is_interrupted = False
        try:
            if job := self._choice.job_for_experts():
                await self._fetch_experts(engine, job)
            else:
                await super().fill(engine)
        except ApiError as error:
            if not error.retryable or not self._may_resume():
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
        """Keep an aborted step's tokens. Unless they finish the choice, raise so that it is resumed."""
        step = self._choice.through_its_end(step)
        if step.finish == "abort":
            step.finish = None
        # A choice under a grammar can only start again, and delivering these first tokens would rule that out.
        in_the_way = self._plan.sampling.grammar and self._listener and not self._has_delivered()
        has_versions = step.weight_versions and self._choice.received_tokens > self._seam
        if step.finish or ((len(step.ids) or _has_experts(step) or has_versions) and not in_the_way):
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
        self._has_started_again = True
        self._seam = 0
        self._held.clear()

    def _join(self, step: Step) -> None:
        """Rewrite a later job's step as the first job's. A later job counts from the seam, and has a longer prompt."""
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

    def _may_resume(self) -> bool:
        return self._is_interrupted or self._new_retries is not None

    def _will_start_again(self) -> bool:
        """Whether a pause has hit a stream under a grammar, which cannot resume in mid-output.

        Such a stream starts again from the prompt, so it must deliver nothing that is sampled meanwhile.
        """
        is_bound = self._plan.sampling.grammar is not None and self._listener is not None
        return self._is_interrupted and is_bound

    def _ends_at_abort(self) -> bool:
        """Whether an abort ends the choice. `allow_partial` covers the engine's own aborts, but not a pause's."""
        if self._is_interrupted:
            return self._is_asked() or self._choice.held is not None
        return super()._ends_at_abort()

    def _has_delivered(self) -> bool:
        return self._listener is not None and self._choice.has_output


def _has_experts(step: Step) -> bool:
    return "routed_experts" in (step.meta or ())


def _of_the_output(meta: dict[str, Any]) -> dict[str, Any]:
    """A later job's `meta` without the keys about its prompt, since only the first job has the choice's own prompt."""
    return {key: value for key, value in meta.items() if not key.startswith(("prompt_", "cached_tokens", "input_"))}
