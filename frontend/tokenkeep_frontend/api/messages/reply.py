"""A Messages reply, whole or as events. Only text or a call opens a content block; a token with no text does not."""

from typing import Any

from msgspec import Raw
from msgspec.json import encode

from tokenkeep import CallPart, Delta, Text
from tokenkeep.plain import PlainRun

from ...core.messages import parse_object
from ...errors import ApiError
from ...generation.plan import Plan
from ...generation.turn import Turn
from ...pacing.pieces import Encoded, encode_document, joined, named_event, pieces_of
from ..conventions import ANTHROPIC
from ..dialect import Progress, Reply
from ..extras import token_fields
from ..fields import View

INVALID_JSON = "INVALID_JSON"
"""A call's `input` must be an object. Arguments that are not a JSON object are sent as text under this key."""

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens", "abort": "pause_turn"}
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{%b:%b}}\n\n'
_DELTA_KEYS = {
    "content": b'"type":"text_delta","text"',
    "reasoning": b'"type":"thinking_delta","thinking"',
    "call": b'"type":"input_json_delta","partial_json"',
    "signature": b'"type":"signature_delta","signature"',
}


class MessagesReply(Reply):
    def __init__(self, progress: Progress, view: View) -> None:
        self._progress = progress
        self._plan = progress.plan
        self._view = view
        self._open_kind: str | None = None
        self._index = -1

    def whole(self, turns: list[Turn]) -> Encoded:
        (turn,) = turns
        blocks: list[dict[str, Any]] = []
        for event in _with_neighbours_joined(turn.events):
            block = self._empty_block(event)
            if isinstance(event, CallPart):
                block["input"] = _input(event.arguments)
            elif event.kind == "reasoning":
                block |= {"thinking": event.text, "signature": self._plan.id}
            else:
                block["text"] = event.text
            blocks.append(block)
        return encode_document(self._message(blocks) | _stop_fields(self._plan, turn) | self._tokens(turn))

    def opening(self) -> Encoded:
        message = self._message([])
        message["usage"]["output_tokens"] = 0
        return named_event("message_start", message=message)

    def chunks(self, choice: int, delta: Delta) -> Encoded:
        events = b""
        for event in delta.events:
            if isinstance(event, Text):
                kind, text, opens = str(event.kind), event.text, event.kind != self._open_kind
            else:
                kind, text, opens = "call", event.arguments, event.name is not None
            if opens:
                events += self._open_block(kind, event)
            if text:
                events += self._delta(kind, text)
        return events

    def plain_chunk(self, choice: int, run: PlainRun, token: int, logprob: float | None) -> Encoded:
        if run.kind == self._open_kind:
            return self._delta(run.kind, run.texts[-1])
        return self.chunks(choice, run.last_delta())

    def ping(self, choice: int) -> Encoded:
        return named_event("ping")

    def closing(self, turns: list[Turn]) -> Encoded:
        (turn,) = turns
        stop = _stop_fields(self._plan, turn)
        last = named_event("message_delta", delta=stop, usage=self._usage(), **self._tokens(turn))
        return joined([*self._close_block(), last, named_event("message_stop")])

    def failure(self, error: ApiError) -> Encoded:
        return b"event: error\ndata: %b\n\n" % ANTHROPIC.error_body(error)

    def _empty_block(self, event: Text | CallPart) -> dict[str, Any]:
        if isinstance(event, CallPart):
            call_id = self._plan.call_id(0, event.index, event.name or "")
            return {"type": "tool_use", "id": call_id, "name": event.name, "input": {}}
        if event.kind == "reasoning":
            return {"type": "thinking", "thinking": "", "signature": ""}
        return {"type": "text", "text": ""}

    def _open_block(self, kind: str, event: Text | CallPart) -> bytes:
        closing = self._close_block()
        self._open_kind, self._index = kind, self._index + 1
        start = named_event("content_block_start", index=self._index, content_block=self._empty_block(event))
        return b"".join([*closing, *pieces_of(start)])

    def _close_block(self) -> list[bytes]:
        events = []
        if self._open_kind == "reasoning":  # The signature proves nothing, but clients drop thinking that has none.
            events.append(self._delta("signature", self._plan.id))
        if self._open_kind:
            events += pieces_of(named_event("content_block_stop", index=self._index))
        return events

    def _delta(self, kind: str, text: str) -> bytes:
        return _DELTA % (self._index, _DELTA_KEYS[kind], encode(text))

    def _message(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        head = {"id": f"msg_{self._plan.id}", "type": "message", "role": "assistant", "model": self._plan.model}
        return {**head, "content": content, "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _usage(self) -> dict[str, Any]:
        """In this API, `input_tokens` leaves out the cached tokens."""
        usage = self._progress.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }

    def _tokens(self, turn: Turn) -> dict[str, Any]:
        return token_fields(self._plan, turn, self._view, with_logprobs=self._plan.ask.fetch.logprobs)


def _with_neighbours_joined(events: list[Text | CallPart]) -> list[Text | CallPart]:
    """Merge neighbouring texts of one kind. A hidden token splits a text in two, but it should stay one block."""
    merged: list[Text | CallPart] = []
    for event in events:
        last = merged[-1] if merged else None
        if isinstance(event, Text) and isinstance(last, Text) and last.kind == event.kind:
            merged[-1] = Text(last.kind, last.text + event.text, last.start, event.end)
        else:
            merged.append(event)
    return merged


def _input(arguments: str) -> Raw | dict[str, str]:
    """A call's `input`: the arguments exactly as the model wrote them, if they are a JSON object."""
    return {INVALID_JSON: arguments} if parse_object(arguments) is None else Raw(arguments)


def _stop_fields(plan: Plan, turn: Turn) -> dict[str, Any]:
    finish = turn.output.finish
    # The SDKs parse unfinished arguments as far as they go. Only `max_tokens` tells a client not to run the call.
    if any(warning.code == "truncated_call" for warning in finish.warnings) and finish.reason != "abort":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if finish.reason == "length" and plan.is_cut_to_context:
        return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
    if finish.reason == "stop" and isinstance(finish.matched, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.matched}
    return {"stop_reason": _STOP_REASONS[finish.reason], "stop_sequence": None}
