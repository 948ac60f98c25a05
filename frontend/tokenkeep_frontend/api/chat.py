"""The reply of `/v1/chat/completions`."""

from typing import Any

from msgspec.json import encode

from tokenkeep import CallPart, Completion, Delta, Text

from . import spellings
from .plan import Plan
from .reply import ChoicesReply
from .requests import ChatRequest

_REASONING = b'{"reasoning":%s,"reasoning_content":%s}'


class ChatReply(ChoicesReply):
    id_prefix, object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert isinstance(plan.request, ChatRequest)
        self._request = request = plan.request
        asked = request.return_token_ids or request.return_prompt_token_ids
        self._prompt_field = {"prompt_token_ids": plan.prompts[0]} if asked and plan.prompts[0] else {}

    def opening(self) -> bytes:
        """OpenAI's SDK needs the choices in order, and keeps unknown fields from a choice's first chunk alone."""
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(
            self.event([{"index": index, **role}], **({} if index else self._prompt_field))
            for index in self.plan.choices
        )

    def chunks(self, choice: int, delta: Delta) -> bytes:
        events = delta.events
        if len(events) == 1 and type(event := events[0]) is Text:  # nearly every chunk
            text = encode(event.text)
            message = b'{"content":%s}' % text if event.kind == "content" else _REASONING % (text, text)
        elif self.is_silent(delta):
            return b""
        else:
            message = encode(self._delta(choice, delta))
        if not delta.logprobs:
            return self.chunk(choice, b'"delta":%s,"logprobs":null' % message, delta)
        entries = self.entries.joined(delta.ids, delta.logprobs, delta.alternatives)
        return self.chunk(choice, b'"delta":' + message + b',"logprobs":{"content":[' + entries + b"]}", delta)

    def whole(self) -> dict[str, Any]:
        return super().whole() | self._prompt_field

    def whole_choice(self, index: int, read: Completion) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": read.content}
        message["reasoning_content"] = message["reasoning"] = read.reasoning or None
        if read.calls:
            message["tool_calls"] = self.calls(index, read)
        logprobs = {"content": self.entries.of(read.ids, read.logprobs, read.alternatives)} if self._scored else None
        report = self.reports[index].get("meta_info", {})
        theirs = spellings.sglang_fields(self._request, self.plan.prompt(index), read, report)
        return {"message": message, "logprobs": logprobs, **theirs}

    def calls(self, choice: int, read: Completion) -> list[dict[str, Any]]:
        return [
            {"id": self.call_id(choice, index, call.name), "type": "function", "function": call}
            for index, call in enumerate(read.calls)
        ]

    def _delta(self, choice: int, delta: Delta) -> dict[str, Any]:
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
        call_id = self.call_id(choice, part.index, part.name)
        return {"index": part.index, "id": call_id, "type": "function", "function": function}
