"""One choice, from its first step to its `Turn`. It does no I/O."""

from array import array
from itertools import chain
from typing import Any

from msgspec.structs import replace

from tokenkeep import CallPart, Delta, Finish, Step, TokenError
from tokenkeep.columns import as_fields, columns_of, cut, extend
from tokenkeep.completion import Tally
from tokenkeep.events import Notice
from tokenkeep.keeper import plain_run
from tokenkeep.plain import PlainRun

from ..engines.base import ExtendedPrompt, Fetch, Job, Sampling, new_id
from ..engines.columns.routed_experts import Experts
from ..errors import ABORTED, FAULT, ApiError, engine_aborted, engine_fault
from .plan import Plan, forgotten
from .turn import Report, Turn


class Choice:
    def __init__(self, plan: Plan, index: int) -> None:
        self.index = index
        self.resumes = 0
        """How many times the choice was sent again after a break in generation."""
        self.plan = plan
        self._job = plan.job(index)
        self.start_again()

    def start_again(self) -> None:
        """Forget every step."""
        self.report = Report()
        self.turn: Turn | None = None
        """Set by the step that finishes the choice."""
        self.plain: PlainRun | None = None
        """A short cut that may take the next tokens for the keeper. The keeper and the tally get them when it ends."""
        self._keeper = self.plan.keeper(self.index)
        self._has_failed = False
        self._received = array("I")
        self._tally = Tally()
        self.held: Delta | None = None
        """The last delta, if a stop string has ended the output and its experts or weight versions are yet to come."""
        self.awaits_experts = False

    @property
    def kept_tokens(self) -> int:
        """How many tokens the deltas have carried so far."""
        return len(self._tally.ids) + (self.plain.released if self.plain else 0)

    @property
    def received_tokens(self) -> int:
        """How many tokens the engine has sent, including those that no delta has carried yet."""
        return len(self._received) + (len(self.plain.ids) if self.plain else 0)

    @property
    def has_output(self) -> bool:
        """Whether a delta has had any token or text."""
        return not self._tally.is_empty

    @property
    def is_at_limit(self) -> bool:
        """Whether the tokens so far leave an engine no room for another."""
        count = len(self.plan.ask.resume_ids) + self.received_tokens
        if not count:
            return False
        job, longest = self._job, self.plan.longest_prompt
        limits = (job.sampling.max_tokens, job.room, longest and longest + 1 - job.prompt.length)
        return any(limit is not None and count >= limit for limit in limits)

    def obstacle(self) -> str | None:
        """Why the choice cannot be resumed from its tokens so far, or None if it can."""
        if self._has_failed:
            return "a token may be missing"
        if not self.received_tokens:
            return None
        last = (self.plain.ids if self.plain and self.plain.ids else self._received)[-1]
        if self.plan.stops_on(last) and not self.held:
            return "the engine sent a token that ends the output, but not the end"
        if job := self.job_for_experts():
            is_too_long = job.prompt.length > (self.plan.longest_prompt or job.prompt.length)
            has_pad = self._job.prompt.has_pad_in(self._output_read())
            return "the engine cannot read it again for its routed experts" if is_too_long or has_pad else None
        if self._job.sampling.grammar and not self.is_at_limit:
            return "a grammar cannot start in mid-output"
        if self._job.prompt.has_pad_in(chain(self._received, self.plain.ids if self.plain else ())):
            return "the model sampled an image's pad token, which the engine would take for one more image"
        return None

    def through_its_end(self, aborted: Step) -> Step:
        """Cut an aborted step at its first stop token, or at `max_tokens`.

        SGLang checks for neither in the tokens that it samples during an abort.
        """
        count, limit = len(aborted.ids), self._job.sampling.max_tokens
        if limit is not None:
            count = min(count, limit - len(self.plan.ask.resume_ids) - self.received_tokens)
        end = next((at + 1 for at in range(count) if self.plan.stops_on(aborted.ids[at])), None)
        kept = cut(columns_of(aborted), 0, end or count)
        return replace(aborted, finish="stop" if end else "abort", **as_fields(kept))

    def feed(self, step: Step) -> Delta:
        if self.plain and (delta := self.plain.take(step)):
            return delta
        if step.meta:
            self._note(step.meta)
        if self.held:
            assert self.held.finish
            if step.weight_versions:
                self.held.finish.weight_versions[:] = self._keeper.revise_versions(step.weight_versions)
            return self._finish_or_hold(self.held, step)
        try:
            self._end_plain_run()
            delta = self._pause(step) if step.finish == "abort" else self._keep(step)
        except TokenError as error:
            self._has_failed = True
            raise engine_fault(f"sent tokens that cannot be kept whole: {error}") from None
        if delta.finish:
            return self._finish_or_hold(delta, step)
        self.plain = plain_run(self._keeper)
        return delta

    def remaining(self) -> Job:
        """The job that generates the rest: the tokens so far are part of its prompt, and count against its limits.

        It keeps its seed, since an engine draws each token from the seed and the token's place in the sequence.
        """
        self._end_plain_run()
        so_far = [*self.plan.ask.resume_ids, *self._received]
        job, count = replace(self._job, id=new_id()), len(so_far)  # the engine may still know the last job's ID
        if not count:
            return job
        max_tokens = job.sampling.max_tokens
        sampling = replace(
            job.sampling,
            max_tokens=None if max_tokens is None else max_tokens - count,
            min_tokens=max(0, job.sampling.min_tokens - count),
        )
        fetch = replace(job.fetch, prompt_scores=False)  # The prompt's scores came with the first token.
        if experts := self.report.routed_experts:
            fetch = replace(fetch, experts_start=experts.before(job.prompt.length + count - 1).end)
        prompt, room = ExtendedPrompt(job.prompt, so_far), job.room and job.room - count
        return replace(job, prompt=prompt, sampling=sampling, fetch=fetch, room=room)

    def job_for_experts(self) -> Job | None:
        """A job that reads a finished output again for the routed experts that a break lost, if any were lost."""
        job, experts = self._job, self.report.routed_experts
        if job.fetch.experts_start is None or not (self.held or self.is_at_limit):
            return None
        read = ExtendedPrompt(job.prompt, self._output_read())
        start = experts.end if experts else job.fetch.experts_start
        if start >= read.length:
            return None
        sampling, fetch = Sampling(max_tokens=1), Fetch(experts_start=start)
        return replace(job, id=new_id(), prompt=read, sampling=sampling, fetch=fetch, stream=False)

    def _output_read(self) -> list[int]:
        """The tokens of an output that has ended, but for the last, which the model never reads."""
        self._end_plain_run()
        return [*self.plan.ask.resume_ids, *(self._tally.ids if self.held else self._received)][:-1]

    def _note(self, meta: dict[str, Any]) -> None:
        known = {key: meta[key] for key in meta.keys() & Report.__struct_fields__}
        # The engine counts the resumed tokens as part of the prompt.
        if self.plan.ask.resume_ids and "cached_tokens" in known:
            known["cached_tokens"] = min(known["cached_tokens"], self._job.prompt.length)
        self.report = replace(self.report, **known)

    def _pause(self, step: Step) -> Delta:
        """End the choice at an abort, so that this reply and a later one to `resume_token_ids` add up to one output."""
        first = self._keep(replace(step, finish=None))
        if first.finish:
            return first
        last = self._keeper.pause()
        self._tally.add(last)
        columns = columns_of(first)
        extend(columns, columns_of(last))
        return Delta(first.events + last.events, finish=last.finish, **as_fields(columns))

    def _keep(self, step: Step) -> Delta:
        delta = self._keeper.feed(step)
        self._received.extend(step.ids)
        self._tally.add(delta)
        return delta

    def _end_plain_run(self) -> None:
        run, self.plain = self.plain, None
        if run and run.ids:
            run.confirm(self._keep(run.as_step()))

    def _finish_or_hold(self, last: Delta, step: Step) -> Delta:
        """Returns the last delta if nothing that belongs in it is still to come, and else holds it."""
        assert last.finish
        self._check_abort(last.finish)
        self.held, self.plain = last, None
        self.awaits_experts = self._job.fetch.experts_start is not None and not self._keep_experts(last.finish)
        # The job was aborted in the engine's queue or during a break, or the engine never answered the abort.
        if self.awaits_experts and step.finish == "abort":
            raise ApiError(503, ABORTED, "the request was aborted, and its tokens' routed experts are lost")
        if self.awaits_experts and step.finish:
            raise ApiError(502, FAULT, "the engine omitted routed experts: has it --enable-return-routed-experts?")
        if self.awaits_experts or (self.report.versions_pending and not step.finish):
            return Delta([], [], [], [])
        self.held = None
        self._finish(last.finish)
        return last

    def _keep_experts(self, finish: Finish) -> bool:
        """Cut the routed experts to the tokens that are kept. Returns whether every such token's row is there."""
        start, experts = self._job.fetch.experts_start or 0, self.report.routed_experts
        end = self._job.prompt.length + finish.tokens - 1
        if experts is None and (end <= start or not self._tally.ids) and self.plan.experts_shape:
            experts, end = Experts.empty(start, self.plan.experts_shape), start  # the model may never have run
        if experts is None or experts.end < end:
            return False
        self.report = replace(self.report, routed_experts=experts.before(end))
        return True

    def _check_abort(self, finish: Finish) -> None:
        if finish.reason == "abort" and not (self.plan.ask.allow_partial or self.report.aborted_by_client):
            raise engine_aborted()

    def _finish(self, finish: Finish) -> None:
        ask = self.plan.ask
        scored = self._job.prompt.length - ask.fetch.scores_start - 1
        if ask.fetch.prompt_scores and len(self.report.prompt_logprobs) < scored:
            raise ApiError(503, ABORTED, "the request was aborted before its prompt was scored")
        finish.warnings[:0] = self.plan.warnings
        if self.report.forgotten_penalties and not ask.resume_ids:  # With `resume_ids`, the plan has this warning.
            finish.warnings.append(forgotten(self.report.forgotten_penalties))
        if self.report.recomputed_experts:
            message = "a break lost the experts of the tokens before it, so they are those of a later forward pass"
            finish.warnings.append(Notice("experts_recomputed", message))
        if ask.reasoning_budget is not None and finish.reasoning_tokens > ask.reasoning_budget:
            message = f"the model reasoned for {finish.reasoning_tokens} tokens, on a budget of {ask.reasoning_budget}"
            finish.warnings.append(Notice("thinking_over_budget", message))
        if ask.tool_choice.mode == "none" and (name := self.plan.unparsed_call(self._tally.ids, finish)):
            message = f"tool_choice is none, and the model called {name!r} all the same: that is left as text"
            finish.warnings.append(Notice("call_not_allowed", message))
        events = self._tally.events()
        calls = [event for event in events if isinstance(event, CallPart)]
        resumed = self.plan.resumed
        self.turn = Turn(
            choice=self.index,
            prompt=self._job.prompt,
            output=self._tally.total(),
            events=events,
            call_ids=[self.plan.call_id(self.index, call.index, call.name or "") for call in calls],
            reasoning_tokens=finish.reasoning_tokens - (resumed.finish.reasoning_tokens if resumed else 0),
            report=self.report,
        )
