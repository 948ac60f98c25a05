"""The dialect of `/v1/completions`."""

from codecs import getincrementaldecoder
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, groupby, pairwise, repeat, starmap
from typing import Any

from msgspec.structs import replace

from tokenkeep import Completion, Delta, Text
from tokenkeep.events import Alternatives

from ..engines.base import Fetch
from ..errors import bad_request
from ..generation.ask import RawPrompts
from ..generation.turn import Turn
from ..pacing.pieces import Encoded, long_array
from .choices import ChoicesReply
from .conventions import OPENAI
from .dialect import Dialect, Progress, Request
from .extras import prompt_logprobs_field
from .fields import AlternativeCount, Count, GenerationFields, View
from .history import Body

Shown = bytes | None
"""The bytes that a token adds to the text, or None if it is hidden, as a skipped special token is.

The bytes before a hidden token and those after it are decoded separately.
"""


class CompletionFields(GenerationFields, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: Count | None = 16
    logprobs: AlternativeCount | None = None
    echo: bool = False
    add_special_tokens: bool = True
    best_of: int | None = None

    @property
    def prompts(self) -> list[str | list[Any]]:
        prompt = self.prompt
        is_batch = isinstance(prompt, list) and prompt and all(isinstance(each, str | list) for each in prompt)
        return [each for each in prompt if not isinstance(each, int)] if is_batch else [prompt]

    def check(self) -> None:
        super().check()
        if self.best_of not in (None, self.n):
            raise bad_request("best_of", "only the value of n is supported")
        if self.nvext_fields and len(self.prompts) > 1:
            raise bad_request("nvext.extra_fields", "there must be only one prompt")


def parse_completion(body: Body) -> Request:
    fields = CompletionFields.of(body)
    prompts, scored = fields.prompts, fields.logprobs is not None
    fetch = Fetch(logprobs=scored, alternatives=fields.logprobs or 0)
    if scored and fields.echo:
        fetch = replace(fetch, prompt_scores=True, prompt_alternatives=fetch.alternatives)
    ask = fields.ask_for(RawPrompts(prompts, fields.add_special_tokens), fetch, body.headers)
    view = View.of(fields, echoes_scores=scored and fields.echo)
    return Request(ask, partial(CompletionsReply, view=view, echo=prompts if fields.echo else []), fields.check)


class TextOffsets:
    """Works out each token's `text_offset`: the character at which it starts, counting from `start`."""

    def __init__(self, start: int = 0) -> None:
        self.text_length = start
        """The length of the text sent so far. It caps the offsets, since a stop string may cut off a token's text."""
        self._decoder = getincrementaldecoder("utf-8")("replace")
        self._characters = start

    def of(self, tokens: Iterable[Shown]) -> Iterator[int]:
        decoder = self._decoder
        for shown in tokens:
            piece = shown or b""
            # The token starts in the character that its first byte belongs to, whether or not that byte completes it.
            self._characters += len(decoder.decode(piece[:1], final=shown is None))
            completed = bool(piece) and not decoder.getstate()[0]
            offset = self._characters - 1 if completed else self._characters
            self._characters += len(decoder.decode(piece[1:]))
            yield min(offset, self.text_length)


def text_of(tokens: Iterable[Shown]) -> str:
    runs = groupby(tokens, key=type)
    return "".join(b"".join(filter(None, run)).decode(errors="replace") for _, run in runs)


class CompletionsReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, progress: Progress, view: View, echo: list[str | list[Any]]) -> None:
        """`echo` has the prompts as they were given, if they are to come back."""
        super().__init__(progress, view)
        self._echo = echo
        self._offsets: dict[int, TextOffsets] = {}
        """Each choice gets an entry with its first chunk."""

    def opening(self) -> Encoded:
        return b""

    def chunks(self, choice: int, delta: Delta) -> Encoded:
        if choice in self._offsets and self._is_silent(delta):
            return b""
        text = "".join(event.text for event in delta.events if isinstance(event, Text))
        return self._chunk(choice, self._fields(choice, text, delta), delta)

    def ping(self, choice: int) -> Encoded:
        return self._event([{"index": choice, "text": "", "logprobs": None, "finish_reason": None}])

    def _whole_choice(self, turn: Turn) -> dict[str, Any]:
        return self._fields(turn.choice, turn.output.content, turn.output)

    def _fields(self, choice: int, text: str, tokens: Delta | Completion) -> dict[str, Any]:
        """A choice's text and logprobs. Its first chunk, or an unstreamed reply, also has the prompt's fields."""
        is_first = choice not in self._offsets
        has_echo = is_first and bool(self._echo) and not self._plan.resumed
        echo = self._echo_text(choice) if has_echo else ""
        if is_first:
            self._offsets[choice] = self._offsets_at_start(choice)
        self._offsets[choice].text_length += len(text)
        fields: dict[str, Any] = {"text": echo + text, "logprobs": None}
        if is_first and self._view.prompt_ids:
            fields["prompt_token_ids"] = long_array(self._plan.prompt(choice).ids)
        if is_first:
            report = self._progress.report(choice)
            fields |= prompt_logprobs_field(self._plan, choice, report, self._view.prompt_logprobs)
        if self._fetch.logprobs:
            fields["logprobs"] = self._logprobs(choice, tokens, echo if has_echo else None)
        return fields

    def _offsets_at_start(self, choice: int) -> TextOffsets:
        """Offsets start after the echoed prompt, and after any resumed text that the client already has."""
        offsets = TextOffsets(start=len(self._echo_text(choice)) if self._echo else 0)
        if resumed := self._plan.resumed:
            offsets.text_length += len(resumed.content)
            list(offsets.of(self._shown(resumed.ids)))
        return offsets

    def _logprobs(self, choice: int, tokens: Delta | Completion, echo: str | None) -> dict[str, Any]:
        ids: list[int] = tokens.ids
        logprobs: list[float | None] = list(tokens.logprobs)
        rows: Iterable[Alternatives] = tokens.alternatives or repeat((), len(ids))
        offsets: Iterable[int] = self._offsets[choice].of(self._shown_output(tokens))
        if isinstance(tokens, Delta):  # the next delta goes on from here, and may come before this one is written
            offsets = list(offsets)
        if echo is not None:
            prompt, report = self._plan.prompt(choice).ids, self._progress.report(choice)
            ids = prompt + ids
            logprobs = [*repeat(None, len(prompt) - len(report.prompt_logprobs)), *report.prompt_logprobs, *logprobs]
            ranked = (row[: self._fetch.alternatives] for row in report.prompt_alternatives)
            rows = chain(repeat((), len(prompt) - len(report.prompt_alternatives)), ranked, rows)
            in_echo = TextOffsets()
            in_echo.text_length = len(echo)
            offsets = chain(in_echo.of(self._shown_prompt(choice)), offsets)
        best = starmap(self._best, zip(ids, logprobs, rows, strict=True))
        return {
            "tokens": long_array(map(self._entries.name, ids)),
            "token_logprobs": long_array(logprobs),
            "top_logprobs": long_array(best, self._fetch.alternatives),
            "text_offset": long_array(offsets),
        }

    def _best(self, token: int, logprob: float | None, row: Alternatives) -> dict[str, float] | None:
        """One position's `top_logprobs`. As at OpenAI, the sampled token is always listed.

        If two tokens have the same name, the likelier one is kept.
        """
        if logprob is None:
            return None
        best: dict[str, float] = {}
        for score, other in sorted([*row, (logprob, token)], key=lambda pair: -pair[0]):
            best.setdefault(self._entries.name(other), score)
        return best

    def _shown(self, ids: Iterable[int]) -> Iterator[Shown]:
        vocabulary = self._plan.vocabulary
        hidden = vocabulary.special if self._plan.options.skip_special_tokens else ()
        return (None if token in hidden else vocabulary.pieces[token] for token in ids)

    def _shown_output(self, tokens: Delta | Completion) -> Iterator[Shown]:
        stop = tokens.finish.stop if tokens.finish else None
        if not tokens.ids or not stop or stop.kind == "string":
            return self._shown(tokens.ids)
        left_in = stop.kind == "token" and self._plan.options.include_stop_str_in_output
        last = self._plan.vocabulary.pieces[tokens.ids[-1]] if left_in else None
        return chain(self._shown(tokens.ids[:-1]), [last])

    def _echo_text(self, choice: int) -> str:
        if self._given_range(choice):
            return str(self._echo[choice // self._plan.ask.n])
        return text_of(self._shown(self._plan.prompt(choice).ids))

    def _shown_prompt(self, choice: int) -> Iterator[Shown]:
        ids, pieces = self._plan.prompt(choice).ids, self._plan.vocabulary.pieces
        given = self._given_range(choice)
        if not given:
            return self._shown(ids)
        start, end = given
        bounds = pairwise(accumulate((len(pieces[token]) for token in ids), initial=0))
        return (pieces[token][max(0, start - a) : max(0, end - a)] for token, (a, _) in zip(ids, bounds, strict=True))

    def _given_range(self, choice: int) -> tuple[int, int] | None:
        """The range of the prompt's bytes that holds the client's text, so that the echo has no BOS or added space."""
        given = self._echo[choice // self._plan.ask.n]
        if not isinstance(given, str):
            return None
        start = self._plan.vocabulary.join(self._plan.prompt(choice).ids).rfind(given.encode())
        return (start, start + len(given.encode())) if start >= 0 else None


COMPLETIONS = Dialect(
    route="/v1/completions",
    parse=parse_completion,
    fields=frozenset(CompletionFields.__struct_fields__),
    conventions=OPENAI,
)
