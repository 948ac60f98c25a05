"""A response, whole or as events."""

from typing import Any

from tokenkeep import Delta

from ...errors import ApiError
from ...turns.turn import Turn
from ..choices import View
from ..dialect import Progress, Reply
from ..entries import entries_for
from ..openai import error_fields
from ..pieces import Encoded, encode_document, joined, long_array
from ..tokenkeep_object import tokenkeep_field
from .items import CUT_SHORT, Items


class ResponsesReply(Reply):
    def __init__(self, progress: Progress, view: View, echoed: dict[str, Any]) -> None:
        """`echoed` has the request's fields that a response repeats."""
        self._progress = progress
        self._plan = progress.plan
        self._view = view
        self._echoed = echoed
        self._entries = entries_for(self._plan.vocabulary, by_id=view.names_by_id)
        self._items = Items(self._plan, self._entries, self._emit)
        self._events: list[Encoded] = []
        self._sequence = 0

    def whole(self, turns: list[Turn]) -> Encoded:
        (turn,) = turns
        items = Items(self._plan, self._entries, emit=lambda *_, **__: None)
        items.add(turn.events, turn.output)
        return encode_document(self._final(turn, items))

    def opening(self) -> Encoded:
        for name in "created", "in_progress":
            self._emit(f"response.{name}", response=self._response("in_progress", []))
        return self._flush()

    def chunks(self, choice: int, delta: Delta) -> Encoded:
        self._items.add(delta.events, delta)
        return self._flush()

    def closing(self, turns: list[Turn]) -> Encoded:
        response = self._final(turns[0], self._items)
        self._emit(f"response.{response['status']}", response=response)
        return self._flush()

    def failure(self, error: ApiError) -> Encoded:
        self._emit("error", code=error.code, message=error.message, param=error.param, error=error_fields(error))
        return self._flush()

    def _final(self, turn: Turn, items: Items) -> dict[str, Any]:
        output, usage = turn.output, self._progress.usage()
        cut = CUT_SHORT.get(output.finish.reason)
        response = self._response("incomplete" if cut else "completed", items.fields())
        response |= tokenkeep_field(output.finish, asked=self._view.token_ids)
        response["incomplete_details"] = {"reason": cut} if cut else None
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }
        if self._view.prompt_ids:
            response["prompt_token_ids"] = long_array(turn.prompt_ids)
        if self._view.token_ids:
            response["token_ids"] = long_array(output.ids)
            if self._plan.ask.fetch.logprobs:
                response["logprobs"] = self._entries.array(output)
        return response

    def _response(self, status: str, output: list[dict[str, Any]]) -> dict[str, Any]:
        plan = self._plan
        head = {"id": f"resp_{plan.id}", "object": "response", "created_at": plan.created, "model": plan.model}
        state = {"status": status, "error": None, "incomplete_details": None, "usage": None, "store": False}
        return {**head, **self._echoed, **state, "output": output}

    def _emit(self, kind: str, **fields: Any) -> None:
        event = {"type": kind, "sequence_number": self._sequence, **fields}
        self._events.append(encode_document(event, b"event: %s\ndata: " % kind.encode(), b"\n\n"))
        self._sequence += 1

    def _flush(self) -> Encoded:
        events, self._events = self._events, []
        return joined(events)
