"""A chat completion, whole or in chunks."""

from functools import lru_cache
from typing import Any

from msgspec.json import encode

from tokenkeep import CallPart, Delta, Text, Vocabulary
from tokenkeep.plain import PlainRun

from ...generation.turn import Turn
from ...pacing.pieces import Encoded, joined, long_array, pieces_of
from ...pacing.slices import tokens_per_slice
from .. import spellings
from ..choices import ChoicesReply
from ..dialect import Progress
from ..extras import prompt_logprobs_field
from ..fields import View
from ..toolset import Toolset, custom_input

_CONTENT = b'{"content":%b}'
_REASONING = b'{"reasoning":%b,"reasoning_content":%b}'
_ARGUMENTS = b'{"tool_calls":[{"index":%d,"function":{"arguments":%b}}]}'
_BARE_CHUNK = b'%b"delta":%b,"logprobs":null,"finish_reason":null}]}\n\n'
_CHUNK_WITH_IDS = b'%b"delta":%b,"logprobs":null,"token_ids":%b,"finish_reason":null}]}\n\n'
_SCORED_CHUNK = b'%b"delta":%b,"logprobs":{"content":[%b]},"token_ids":%b,"finish_reason":null}]}\n\n'

_ONLY_FUNCTIONS = Toolset()

_Halves = dict[int, tuple[bytes, bytes]]
_MOST_CACHED = 1 << 15  # about 12 MB


@lru_cache(maxsize=4)
def _halves_for(vocabulary: Vocabulary, names_by_id: bool, with_logprobs: bool, with_ids: bool) -> dict[str, _Halves]:
    """A cache of chunk halves for each kind of text.

    The arguments are unused here. They are all that a chunk depends on, so they serve as the key for `lru_cache`.
    """
    return {"content": {}, "reasoning": {}}


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, progress: Progress, view: View, toolset: Toolset = _ONLY_FUNCTIONS) -> None:
        super().__init__(progress, view)
        toolset.check_resumed(self._plan.resumed)
        self._toolset = toolset
        self._is_open = False
        self._custom_arguments: dict[int, dict[int, list[str]]] = {}
        """The arguments so far of each custom tool call, by choice and call index. They are decoded once whole."""
        self._chunk_starts = [self._chunk_start(choice) for choice in self._plan.choices]
        self._slice = tokens_per_slice(self._fetch.alternatives)
        self._halves = _halves_for(self._plan.vocabulary, view.names_by_id, self._fetch.logprobs, self._ids_in_chunks)

    def opening(self) -> Encoded:
        """The first chunk of every choice.

        OpenAI's SDK needs the choices to begin in order, and keeps unknown fields only from a choice's first chunk.
        """
        if self._is_open:
            return b""
        self._is_open = True
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        first = self._event([{"index": 0, **role}], **self._prompt_field(), **self._scores_field())
        return joined([first, *(self._event([{"index": index, **role}]) for index in self._plan.choices[1:])])

    def ping(self, choice: int) -> Encoded:
        """An empty chunk. The opening chunks go before it, unless they have to wait for the prompt or its logprobs."""
        can_open = bool(self._plan.prompts) and not self._fetch.prompt_scores
        empty = {"index": choice, "delta": {}, "logprobs": None, "finish_reason": None}
        return joined([self.opening() if can_open else b"", self._event([empty])])

    def chunks(self, choice: int, delta: Delta) -> Encoded:
        """Common chunks are filled in from a template, which gives the bytes of `_any_chunk` at a third of the cost."""
        ids, events = delta.ids, delta.events
        if delta.finish or self._has_extras or len(ids) > self._slice:
            return self._any_chunk(choice, delta)
        event = events[0] if len(events) == 1 else None
        if type(event) is Text:
            text = encode(event.text)
            message = _CONTENT % text if event.kind == "content" else _REASONING % (text, text)
        elif type(event) is CallPart and event.name is None and not self._custom_arguments:
            message = _ARGUMENTS % (event.index, encode(event.arguments))
        elif self._is_silent(delta):
            return b""
        else:
            message = encode(self._message_delta(choice, delta))
        if delta.logprobs:
            entries = self._entries.joined(ids, delta.logprobs, delta.alternatives)
            return _SCORED_CHUNK % (self._chunk_starts[choice], message, entries, encode(ids))
        if ids and self._ids_in_chunks:
            return _CHUNK_WITH_IDS % (self._chunk_starts[choice], message, encode(ids))
        return _BARE_CHUNK % (self._chunk_starts[choice], message)

    def plain_chunk(self, choice: int, run: PlainRun, token: int, logprob: float | None) -> Encoded:
        """A plain token's chunk is the same in every reply, apart from its start and its logprob.

        So the two halves of the chunk, before and after the logprob, are cached by token.
        """
        cache = self._halves.get(run.kind)
        if cache is None or self._has_extras:
            return self.chunks(choice, run.last_delta())
        halves = cache.get(token)
        if halves is None:
            halves = self._cache_halves(choice, run, cache)
        return b"".join((self._chunk_starts[choice], halves[0], encode(logprob), halves[1]))

    def _cache_halves(self, choice: int, run: PlainRun, cache: _Halves) -> tuple[bytes, bytes]:
        delta = run.last_delta()
        chunk = b"".join(pieces_of(self.chunks(choice, delta))).removeprefix(self._chunk_starts[choice])
        # A chunk with no logprob is split at the null of `"logprobs":null` instead.
        key = b',"logprob":' if delta.logprobs else b',"logprobs":'
        before, _, after = chunk.rpartition(key + encode(delta.logprobs[0] if delta.logprobs else None))
        if len(cache) == _MOST_CACHED:
            cache.clear()
        cache[delta.ids[0]] = before + key, after
        return before + key, after

    def _any_chunk(self, choice: int, delta: Delta) -> Encoded:
        if self._is_silent(delta):
            return b""
        logprobs = {"content": self._entries.array(delta)} if delta.logprobs else None
        return self._chunk(choice, {"delta": self._message_delta(choice, delta), "logprobs": logprobs}, delta)

    def _whole(self, turns: list[Turn]) -> dict[str, Any]:
        return super()._whole(turns) | self._prompt_field() | self._scores_field()

    def _whole_choice(self, turn: Turn) -> dict[str, Any]:
        output = turn.output
        message: dict[str, Any] = {"role": "assistant", "content": output.content}
        message["reasoning_content"] = message["reasoning"] = output.reasoning or None
        if output.calls:
            message["tool_calls"] = tool_calls(turn, self._toolset)
        logprobs = {"content": self._entries.array(output)} if self._fetch.logprobs else None
        fields = {"message": message, "logprobs": logprobs, **self._prompt_field()}
        # SGLang's own chat route has these two fields in the same place.
        if self._view.token_ids:
            fields["response_token_ids"] = long_array(output.ids)
        if self._fetch.meta_info:
            fields["meta_info"] = spellings.meta_info(turn)
        return fields

    def _prompt_field(self) -> dict[str, Any]:
        prompt = self._plan.prompts[0]
        return {"prompt_token_ids": long_array(prompt.ids)} if self._view.prompt_ids and prompt.length else {}

    def _scores_field(self) -> dict[str, Any]:
        """The prompt's logprobs, from any choice that has them: a stream begins as soon as one choice does."""
        reports = map(self._progress.report, self._plan.choices)
        report = max(reports, key=lambda each: len(each.prompt_logprobs))
        return prompt_logprobs_field(self._plan, 0, report, self._view.prompt_logprobs)

    def _message_delta(self, choice: int, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {}
        for event in delta.events:
            if isinstance(event, Text):
                message[event.kind] = message.get(event.kind, "") + event.text
            elif part := self._call_part(choice, event):
                message.setdefault("tool_calls", []).append(part)
        if delta.finish:
            for index, arguments in self._custom_arguments.pop(choice, {}).items():
                custom = {"input": custom_input("".join(arguments))}
                message.setdefault("tool_calls", []).append({"index": index, "custom": custom})
        if "reasoning" in message:
            message["reasoning_content"] = message["reasoning"]
        return message if message or delta.finish else spellings.EMPTY_DELTA

    def _call_part(self, choice: int, part: CallPart) -> dict[str, Any] | None:
        call_id = "" if part.name is None else self._plan.call_id(choice, part.index, part.name)
        if part.name is None or not call_id:
            held = self._custom_arguments.get(choice, {}).get(part.index)
            if held is None:
                return {"index": part.index, "function": {"arguments": part.arguments}}
            held.append(part.arguments)
            return None
        arguments = part.arguments
        if self._toolset.called(part.name).is_custom:
            self._custom_arguments.setdefault(choice, {})[part.index] = [arguments]
            arguments = ""
        return {"index": part.index, **_call(call_id, part.name, arguments, self._toolset)}


def tool_calls(turn: Turn, toolset: Toolset = _ONLY_FUNCTIONS) -> list[dict[str, Any]]:
    calls = zip(turn.call_ids, turn.output.calls, strict=True)
    return [_call(call_id, call.name, call.arguments, toolset) for call_id, call in calls]


def _call(call_id: str, name: str, arguments: str, toolset: Toolset) -> dict[str, Any]:
    if toolset.called(name).is_custom:
        return {"id": call_id, "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
