"""A response, whole or as events."""

from typing import Any

from tokenkeep import Delta

from ...errors import ApiError
from ...generation.turn import Turn
from ...pacing.pieces import Encoded, encode_document, joined, named_event
from ..conventions import error_fields
from ..dialect import Progress, Reply
from ..entries import entries_for
from ..extras import token_fields
from ..fields import View
from ..toolset import Toolset
from .items import CUT_SHORT, Items


class ResponsesReply(Reply):
    def __init__(self, progress: Progress, view: View, toolset: Toolset, echoed: dict[str, Any]) -> None:
        """`echoed` has the request's fields that a response repeats."""
        self._progress = progress
        self._plan = progress.plan
        self._view = view
        toolset.check_resumed(self._plan.resumed)
        self._toolset = toolset
        self._echoed = echoed
        self._entries = entries_for(self._plan.vocabulary, by_id=view.names_by_id)
        self._items = Items(self._plan, self._entries, toolset, self._emit)
        self._events: list[Encoded] = []
        self._sequence = 0

    def whole(self, turns: list[Turn]) -> Encoded:
        (turn,) = turns
        items = Items(self._plan, self._entries, self._toolset, emit=lambda *_, **__: None)
        items.add(turn.events, turn.output)
        return encode_document(self._final(turn, items))

    def opening(self) -> Encoded:
        return self.ping(0)

    def ping(self, choice: int) -> Encoded:
        """The event repeats the output so far, since a client may replace what it has gathered with this response."""
        if not self._sequence:
            self._emit("response.created", response=self._response("in_progress", []))
        self._emit("response.in_progress", response=self._response("in_progress", self._items.so_far()))
        return self._flush()

    def take_over(self, early: Reply) -> None:
        assert isinstance(early, ResponsesReply)
        self._sequence = early._sequence

    def chunks(self, choice: int, delta: Delta) -> Encoded:
        if event := self._items.go_on(delta, self._sequence):
            self._sequence += 1
            return event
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
        response["incomplete_details"] = {"reason": cut} if cut else None
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }
        # Otherwise only the message item has logprobs.
        with_logprobs = self._view.token_ids and self._plan.ask.fetch.logprobs
        return response | token_fields(self._plan, turn, self._view, with_logprobs=with_logprobs)

    def _response(self, status: str, output: list[dict[str, Any]]) -> dict[str, Any]:
        plan = self._plan
        head = {"id": f"resp_{plan.id}", "object": "response", "created_at": plan.created, "model": plan.model}
        state = {"status": status, "error": None, "incomplete_details": None, "usage": None, "store": False}
        return {**head, **self._echoed, **state, "output": output}

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append(named_event(kind, sequence_number=self._sequence, **fields))
        self._sequence += 1

    def _flush(self) -> Encoded:
        events, self._events = self._events, []
        return joined(events)
