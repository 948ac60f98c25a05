"""The pipeline for one choice: ledger, raw stops, parser, content stops, jail, cursor."""

import re
from collections.abc import Callable, Sequence
from copy import copy
from functools import lru_cache
from typing import Self

from .cursor import Cursor
from .events import Delta, Finish, FinishReason, Notice, Step, Stop, TokenError, WeightVersion
from .jail import Jail
from .ledger import Ledger
from .marks import Ending, Mark, Rest, Run
from .options import Options
from .parsing import parser_factory
from .plain import PlainRun
from .stops import ContentStops, StopSearch
from .vocabulary import Vocabulary

Search = Callable[..., object]


class Keeper:
    """Reads one choice. Feed it the engine's steps until a delta has a `finish`, then stop the engine.

    The end of `prompt_ids` says where the output starts: inside a reasoning block, for example.
    """

    def __init__(self, vocabulary: Vocabulary, options: Options | None = None, prompt_ids: Sequence[int] = ()) -> None:
        self._vocabulary = vocabulary
        self._options = options or Options()
        self._new_parser = parser_factory(vocabulary, self._options, prompt_ids)
        self._begin()

    def sibling(self) -> Self:
        """A new keeper for another choice of the same prompt, which is not read again."""
        sibling = copy(self)
        sibling._begin()
        return sibling

    def _begin(self) -> None:
        options = self._options
        self._ledger = ledger = Ledger(self._vocabulary)
        self._parser = self._new_parser(ledger)
        stops = [stop for stop in options.stop if stop]
        self._search = search = StopSearch(ledger.raw, stops, include=options.include_stop_str_in_output)
        self._raw_stops = bool(stops) and options.stop_scope == "all"
        self._content_stops = ContentStops(search) if stops and not self._raw_stops else None
        self._jail = Jail() if options.parser_path == "jail" else None
        self._cursor = Cursor(ledger)
        self._at_rest: tuple[Rest, Search] | None = None
        self._finished = False
        self._failure: BaseException | None = None

    def feed(self, step: Step) -> Delta:
        """Read one step. After an error every later step raises too, because a token may have been lost."""
        if self._failure is not None or self._finished:
            raise self._too_late("a step")
        ledger = self._ledger
        start = len(ledger.raw)
        try:
            ledger.append(step)
            # Fast path: most tokens only continue plain text, so they skip the parser. This is safe because a parser at
            # rest has named the only bytes that could change its state, and it gives the same marks however late it
            # reads. A `Run` holds only its end offset, so the parser's later marks do not repeat this text.
            if self._at_rest and not step.finish and ledger.last_added_end <= start:
                rest, find_waking = self._at_rest
                may_be_framing = rest.framing and ledger.raw.endswith(b"\n")
                if rest.kind in ("content", "reasoning") and not may_be_framing and not find_waking(ledger.raw, start):
                    return self._cursor.pass_text(rest.kind)
            return self._run_stages(step, start)
        except BaseException as failure:
            self._failure = failure
            raise

    def pause(self) -> Delta:
        """Finish as an abort that can be resumed: all tokens are delivered, but no text whose meaning is still open.

        An abort's step would deliver half a character as U+FFFD and half a marker as text, which nothing can take back.
        """
        if self._failure is not None or self._finished:
            raise self._too_late("a pause")
        cursor = self._cursor
        notices: list[Mark] = []
        # SGLang's detectors do not say where a call ends.
        if cursor.open_call is not None and self._options.parser_path != "sglang":
            notices.append(Notice("truncated_call", f"the output ended inside the call to {cursor.open_call!r}"))
        if held := cursor.unmark_unsettled():
            message = f"the text lacks the last bytes ({held}), whose meaning is open until the output is resumed"
            notices.append(Notice("text_withheld", message))
        return self._finish(notices, Step([]), "abort", 0)

    def resume(self, ids: Sequence[int]) -> None:
        """Before the first step, replay the tokens that a paused keeper delivered.

        Later deltas hold only what is new.
        """
        if len(self._ledger):
            raise ValueError("a keeper can resume only before its first token")
        if self.feed(Step(ids)).finish:
            raise ValueError("these tokens hold a stop string, so the output has ended")
        self._ledger.count_as_resumed()
        self._cursor.reopen_call()

    def revise_versions(self, versions: Sequence[tuple[int, str]]) -> list[WeightVersion]:
        """Update the finish's `weight_versions` from a step that arrived after a stop string ended the output."""
        self._ledger.note_versions(versions)
        return self._ledger.weight_versions()

    def _too_late(self, what: str) -> TokenError:
        error = TokenError(f"{what} came after " + (f"a failure: {self._failure!r}" if self._failure else "the finish"))
        error.__cause__ = self._failure
        return error

    def _run_stages(self, step: Step, start: int) -> Delta:
        ledger, search = self._ledger, self._search
        limit, ending = self._ending(step)
        discarded = 0
        if self._raw_stops:
            certain = search.feed(start, limit)
            if search.match:
                limit, ending, discarded = certain, "string", ledger.keep_through(search.match.end)
            elif not ending:
                limit = certain
        marks = self._parser.feed(limit, ending)
        if self._content_stops:
            marks = self._content_stops.feed(marks, last=ending is not None)
            if search.match:
                ending, discarded = "string", ledger.keep_through(search.match.end)
        if self._jail:
            marks = self._jail.feed(marks)
        if ending:
            return self._finish(marks, step, ending, discarded)
        self._at_rest = None
        if self._parser.at_rest and not search.prefix:
            self._at_rest = self._parser.at_rest, _either(self._parser.at_rest.waking, search.beginning)
        return self._cursor.advance(marks)

    def _ending(self, step: Step) -> tuple[int, Ending | None]:
        """Where the text ends so far and, if this step is the last, why."""
        ledger, options = self._ledger, self._options
        if step.finish != "stop":
            return len(ledger.raw), step.finish
        if not len(step.ids):
            raise TokenError('a step with finish "stop" must hold the token that it stopped on')
        token = int(step.ids[-1])
        if token in ledger.vocabulary.eos or token not in options.stop_token_ids:
            return ledger.offsets[-2], "eos"
        return ledger.offsets[-1 if options.include_stop_str_in_output else -2], "token"

    def _finish(self, marks: list[Mark], step: Step, ending: Ending, discarded: int) -> Delta:
        self._finished = True
        ledger, cursor = self._ledger, self._cursor
        delta = cursor.advance([*marks, Run("stop", len(ledger.raw))], last=True)
        reason: FinishReason = "tool_calls" if cursor.calls else "stop"
        matched: str | int | None = None
        stop = None
        if ending == "length" or ending == "abort":
            reason = ending
        elif match := self._search.match:
            token = ledger.token_at(match.start)
            matched, stop = match.text, Stop(ending, token, match.start - ledger.offsets[token], discarded)
        else:
            matched, stop = int(step.ids[-1]), Stop(ending, len(ledger) - 1, 0, 0)
        spans = cursor.spans()
        delta.finish = Finish(
            reason=reason,
            matched=matched,
            stop=stop,
            spans=None if self._options.parser_path == "sglang" else spans,
            weight_versions=ledger.weight_versions(),
            warnings=cursor.warnings,
            tokens=len(ledger),
            reasoning_tokens=sum(span.tokens[1] - span.tokens[0] for span in spans if span.kind == "reasoning"),
            resumed_tokens=ledger.resumed,
        )
        return delta


def plain_run(keeper: Keeper) -> PlainRun | None:
    """A `PlainRun` to take plain tokens in the keeper's place, if the keeper is at rest and holds nothing back."""
    ledger = keeper._ledger
    if not keeper._at_rest or keeper._finished or not ledger.all_released:
        return None
    # A `PlainRun` sees only its own tokens. It would miss a line that has just begun, or a character or a call that
    # began in resumed tokens.
    if ledger.raw.endswith(b"\n") or len(ledger.raw) == ledger.offsets[ledger.resumed]:
        return None
    if not ledger.names <= {"ids", "logprobs", "alternatives"}:
        return None
    return PlainRun(ledger, *keeper._at_rest, keeper._cursor.calls - 1)


@lru_cache(maxsize=256)
def _either(one: bytes, other: bytes) -> Search:
    return re.compile(one + b"|" + other).search
