"""The reply of `/v1/completions`."""

from codecs import getincrementaldecoder
from collections.abc import Sequence
from itertools import accumulate, pairwise, repeat
from typing import Any

from msgspec.json import encode

from tokenkeep import Completion, Delta, Finish, Text
from tokenkeep.events import Alternatives

from .plan import Plan
from .reply import ChoicesReply
from .requests import CompletionRequest


class _Offsets:
    """Follows a text token by token, to say in which character each token starts."""

    def __init__(self) -> None:
        self.text_length = 0
        self._decoder = getincrementaldecoder("utf-8")("replace")
        self._characters = 0

    def next(self, shown: bytes | None) -> int:
        """`shown` is None for a hidden token, on whose two sides the text is decoded separately."""
        self._characters += len(self._decoder.decode((shown or b"")[:1], final=shown is None))
        inside_last = bool(shown) and not self._decoder.getstate()[0]
        offset = self._characters - inside_last
        self._characters += len(self._decoder.decode((shown or b"")[1:]))
        return min(offset, self.text_length)  # tokens beyond a cut have no text


class CompletionsReply(ChoicesReply):
    id_prefix, object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert isinstance(plan.request, CompletionRequest)
        self._request = plan.request
        self._given = plan.request.prompts
        self._offsets: dict[int, _Offsets] = {}

    def opening(self) -> bytes:
        return b""

    def chunks(self, choice: int, delta: Delta) -> bytes:
        if choice in self._offsets and self.is_silent(delta):
            return b""
        text = "".join(event.text for event in delta.events if isinstance(event, Text))
        return self.chunk(choice, encode(self._fields(choice, text, delta))[1:-1], delta)

    def whole_choice(self, index: int, read: Completion) -> dict[str, Any]:
        return self._fields(index, read.content, read)

    def _fields(self, choice: int, text: str, tokens: Delta | Completion) -> dict[str, Any]:
        """A choice's first chunk, or its whole, also has what there is to say of the prompt."""
        request, prompt, first = self._request, self.plan.prompt(choice), choice not in self._offsets
        offsets = self._offsets.setdefault(choice, _Offsets())
        fields: dict[str, Any] = {"text": text, "logprobs": None}
        if first and request.return_token_ids:
            fields["prompt_token_ids"] = prompt
        echoed = self._echoed(choice) if first and request.echo else []
        fields["text"] = _decode(echoed) + text
        offsets.text_length += len(fields["text"])
        if not self._scored:
            return fields
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if echoed:
            report = self.reports[choice]
            self._extend(columns, prompt[:1], [None], ())
            self._extend(columns, prompt[1:], report["prompt_logprobs"], report["prompt_alternatives"])
            columns["text_offset"] += map(offsets.next, echoed)
            offsets.next(None)
        self._extend(columns, tokens.ids, tokens.logprobs, tokens.alternatives)
        columns["text_offset"] += map(offsets.next, self._shown(tokens.ids, tokens.finish))
        return fields | {"logprobs": columns}

    def _extend(
        self,
        columns: dict[str, list[Any]],
        ids: list[int],
        logprobs: Sequence[float | None],
        alternatives: Sequence[Alternatives],
    ) -> None:
        columns["tokens"] += map(self.entries.name, ids)
        columns["token_logprobs"] += logprobs
        for token, logprob, row in zip(ids, logprobs, alternatives or repeat(()), strict=False):
            best: dict[str, float] = {}
            # As at OpenAI, the token itself is always listed. Of two with one name, the likelier stays.
            for score, other in (
                sorted([*row, (logprob, token)], key=lambda pair: -pair[0]) if logprob is not None else ()
            ):
                best.setdefault(self.entries.name(other), score)
            columns["top_logprobs"].append(best or None)

    def _shown(self, ids: list[int], finish: Finish | None = None) -> list[bytes | None]:
        vocabulary = self.plan.vocabulary
        hidden = vocabulary.special if self._request.skip_special_tokens else ()
        shown = [None if token in hidden else vocabulary.pieces[token] for token in ids]
        if ids and finish and finish.stop and finish.stop.kind != "string":
            left_in = finish.stop.kind == "token" and self._request.include_stop_str_in_output
            shown[-1] = vocabulary.pieces[ids[-1]] if left_in else None
        return shown

    def _echoed(self, choice: int) -> list[bytes | None]:
        """What each token of the prompt adds to the echo. A prompt given as text comes back as it was given."""
        prompt, given = self.plan.prompt(choice), self._given[choice // self._request.n]
        pieces = [self.plan.vocabulary.pieces[token] for token in prompt]
        raw = b"".join(pieces)
        if not isinstance(given, str) or (start := raw.rfind(given.encode())) < 0:
            return self._shown(prompt)
        end = start + len(given.encode())  # leaves out the BOS and the space that a tokenizer adds
        return [raw[max(a, start) : min(b, end)] for a, b in pairwise(accumulate(map(len, pieces), initial=0))]


def _decode(shown: list[bytes | None]) -> str:
    decoder = getincrementaldecoder("utf-8")("replace")
    return "".join(decoder.decode(piece or b"", final=piece is None) for piece in [*shown, None]) if shown else ""
