"""One choice, from its first step to its `Turn`. It does no I/O."""

from array import array

from msgspec.structs import replace

from tokenkeep import Delta, Finish, Step, TokenError
from tokenkeep.completion import Tally
from tokenkeep.keeper import plain_run
from tokenkeep.plain import PlainRun

from ..engines.base import Job, Prompt, new_id
from ..errors import ApiError, engine_fault
from .plan import Plan
from .turn import Report, Turn


class Choice:
    def __init__(self, plan: Plan, index: int) -> None:
        self.index = index
        self.report = Report()
        self.turn: Turn | None = None
        """Set by the step that finishes the choice."""
        self.plain: PlainRun | None = None
        """May take the next tokens in place of `feed`. The keeper and the sums see them when that is next called."""
        self._plan = plan
        self._job = plan.job(index)
        self._keeper = plan.keeper(index)
        self._received = array("I")
        self._tally = Tally()

    @property
    def kept_tokens(self) -> int:
        """How many the deltas have had so far."""
        return len(self._tally.ids) + (len(self.plain.ids) if self.plain else 0)

    def feed(self, step: Step) -> Delta:
        try:
            self._end_plain_run()
            delta = self._keep(step)
        except TokenError as error:
            raise engine_fault(f"sent tokens that cannot be kept whole: {error}") from None
        if step.meta:
            known = step.meta.keys() & Report.__struct_fields__
            self.report = replace(self.report, **{key: step.meta[key] for key in known})
        if delta.finish:
            self._finish(delta.finish)
        else:
            self.plain = plain_run(self._keeper)
        return delta

    def remaining(self) -> Job:
        """The job that generates the rest: what was received is part of its prompt, and counts against its limits."""
        self._end_plain_run()
        job, count = self._job, len(self._received)
        if not count:
            return job
        max_tokens = job.sampling.max_tokens
        sampling = replace(
            job.sampling,
            max_tokens=None if max_tokens is None else max_tokens - count,
            min_tokens=max(0, job.sampling.min_tokens - count),
        )
        prompt = Prompt([*job.prompt.ids, *self._received])
        return replace(job, id=new_id(), prompt=prompt, sampling=sampling, room=job.room and job.room - count)

    def _keep(self, step: Step) -> Delta:
        delta = self._keeper.feed(step)
        self._received.extend(step.ids)
        self._tally.add(delta)
        return delta

    def _end_plain_run(self) -> None:
        run, self.plain = self.plain, None
        if run and run.ids:
            run.confirm(self._keep(run.as_step()))

    def _finish(self, finish: Finish) -> None:
        ask = self._plan.ask
        if finish.reason == "abort" and not (ask.allow_partial or self.report.aborted_by_client):
            message = "the engine aborted the request; allow_partial keeps its tokens"
            raise ApiError(503, "engine_aborted", message, retryable=True)
        if ask.fetch.prompt_scores and len(self.report.prompt_logprobs) < len(self._job.prompt.ids) - 1:
            raise ApiError(503, "engine_aborted", "the request was aborted before its prompt was scored")
        finish.warnings[:0] = self._plan.warnings
        output = self._tally.total()
        self.turn = Turn(
            choice=self.index,
            prompt_ids=self._job.prompt.ids,
            output=output,
            events=self._tally.events(),
            call_ids=[self._plan.call_id(self.index, index, call.name) for index, call in enumerate(output.calls)],
            report=self.report,
        )
