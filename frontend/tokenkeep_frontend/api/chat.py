"""The dialect of `/v1/chat/completions`."""

from functools import partial
from typing import Any

from msgspec.json import encode

from tokenkeep import CallPart, Delta, Text

from ..engines.pacing import tokens_per_slice
from ..errors import bad_request
from ..turns.turn import Turn
from . import spellings
from .choices import ChoicesReply, View
from .decoding import parse
from .dialect import Dialect, Progress
from .fields import TurnFields
from .openai import OPENAI
from .pieces import Encoded, joined, long_array


class ChatRequest(TurnFields, kw_only=True):
    def check(self) -> None:
        super().check()
        if self.return_meta_info and self.stream:
            raise bad_request("return_meta_info", "this is not available in a stream")

    def reply(self, progress: Progress) -> "ChatReply":
        return ChatReply(progress, View.of(self, prompt_ids=self.return_prompt_token_ids))


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, progress: Progress, view: View) -> None:
        super().__init__(progress, view)
        self._chunk_starts = [self._chunk_start(choice) for choice in self._plan.choices]
        self._slice = tokens_per_slice(self._fetch.alternatives)

    def opening(self) -> Encoded:
        """OpenAI's SDK needs the choices in order, and keeps unknown fields from a choice's first chunk alone."""
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        first = self._event([{"index": 0, **role}], **self._prompt_field())
        return joined([first, *(self._event([{"index": index, **role}]) for index in self._plan.choices[1:])])

    def chunks(self, choice: int, delta: Delta) -> Encoded:
        if delta.finish or self._has_extras or len(delta.ids) > self._slice:
            return self._any_chunk(choice, delta)
        # The usual chunk is the same as `_any_chunk` gives, but put together from fragments at a third of the cost.
        events = delta.events
        if len(events) == 1 and type(events[0]) is Text:
            text = encode(events[0].text)
            if events[0].kind == "content":
                message = b'{"content":' + text + b"}"
            else:
                message = b'{"reasoning":' + text + b',"reasoning_content":' + text + b"}"
        elif self._is_silent(delta):
            return b""
        else:
            message = encode(self._message_delta(choice, delta))
        logprobs = ids = b""
        if delta.logprobs:
            logprobs = b'{"content":[' + self._entries.joined(delta.ids, delta.logprobs, delta.alternatives) + b"]}"
        if self._ids_in_chunks and delta.ids:
            ids = b',"token_ids":' + encode(delta.ids)
        start, end = self._chunk_starts[choice], b',"finish_reason":null}]}\n\n'
        return b"".join((start, b'"delta":', message, b',"logprobs":', logprobs or b"null", ids, end))

    def _any_chunk(self, choice: int, delta: Delta) -> Encoded:
        if self._is_silent(delta):
            return b""
        logprobs = {"content": self._entries.array(delta)} if delta.logprobs else None
        return self._chunk(choice, {"delta": self._message_delta(choice, delta), "logprobs": logprobs}, delta)

    def _whole(self, turns: list[Turn]) -> dict[str, Any]:
        return super()._whole(turns) | self._prompt_field()

    def _whole_choice(self, turn: Turn) -> dict[str, Any]:
        output = turn.output
        message: dict[str, Any] = {"role": "assistant", "content": output.content}
        message["reasoning_content"] = message["reasoning"] = output.reasoning or None
        if output.calls:
            message["tool_calls"] = tool_calls(turn)
        logprobs = {"content": self._entries.array(output)} if self._fetch.logprobs else None
        fields = {"message": message, "logprobs": logprobs, **self._prompt_field()}
        # These are where SGLang's own chat route has them.
        if self._view.token_ids:
            fields["response_token_ids"] = long_array(output.ids)
        if self._fetch.meta_info:
            fields["meta_info"] = spellings.meta_info(turn)
        return fields

    def _prompt_field(self) -> dict[str, Any]:
        ids = self._plan.prompts[0].ids
        return {"prompt_token_ids": long_array(ids)} if self._view.prompt_ids and ids else {}

    def _message_delta(self, choice: int, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {}
        for event in delta.events:
            if isinstance(event, Text):
                message[event.kind] = message.get(event.kind, "") + event.text
            else:
                message.setdefault("tool_calls", []).append(self._call_part(choice, event))
        if "reasoning" in message:
            message["reasoning_content"] = message["reasoning"]
        return message if message or delta.finish else spellings.EMPTY_DELTA

    def _call_part(self, choice: int, part: CallPart) -> dict[str, Any]:
        if part.name is None:
            return {"index": part.index, "function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        call_id = self._plan.call_id(choice, part.index, part.name)
        return {"index": part.index, "id": call_id, "type": "function", "function": function}


def tool_calls(turn: Turn) -> list[dict[str, Any]]:
    calls = zip(turn.call_ids, turn.output.calls, strict=True)
    return [{"id": call_id, "type": "function", "function": call} for call_id, call in calls]


CHAT = Dialect(route="/v1/chat/completions", parse=partial(parse, kind=ChatRequest), conventions=OPENAI)
