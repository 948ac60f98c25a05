"""The reply of `/v1/responses`. Text and calls open items; tokens alone never do."""

from collections import deque
from dataclasses import dataclass, field
from io import StringIO
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from tokenkeep import CallPart, Delta, Finish, Text

from ..errors import ApiError
from .plan import Plan
from .reply import Reply
from .responses_input import ResponsesRequest

_ID_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc"}
_EVENT_NAMES = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_CUT_SHORT = {"length": "max_output_tokens", "abort": "abort"}


@dataclass
class _Item:
    kind: str
    id: str
    call: dict[str, str]
    """A call's `call_id` and `name`."""
    status: str = "in_progress"
    text: StringIO = field(default_factory=StringIO)
    logprobs: list[Raw] = field(default_factory=list)

    def part(self) -> dict[str, Any]:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": self.text.getvalue()}
        return {"type": "output_text", "text": self.text.getvalue(), "annotations": [], "logprobs": self.logprobs}

    def fields(self) -> dict[str, Any]:
        common = {"id": self.id, "status": self.status}
        if self.kind == "call":
            return {"type": "function_call", **common, **self.call, "arguments": self.text.getvalue()}
        content = [] if self.status == "in_progress" else [self.part()]
        if self.kind == "reasoning":
            return {"type": "reasoning", **common, "summary": [], "content": content}
        return {"type": "message", **common, "role": "assistant", "content": content}


class ResponsesReply(Reply):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert isinstance(plan.request, ResponsesRequest)
        self._request = plan.request
        self._items: list[_Item] = []
        self._events: list[bytes] = []
        self._sequence = 0
        self._offset = 0
        self._unclaimed: deque[tuple[int, int, Raw]] = deque()  # this delta's tokens, with their byte ranges
        self._answer: deque[Text] = deque()  # text of the open message whose tokens may be still to come

    def opening(self) -> bytes:
        for name in "created", "in_progress":
            self._emit(f"response.{name}", response=self._response("in_progress"))
        return self._flush()

    def chunks(self, choice: int, delta: Delta) -> bytes:
        self.add(choice, delta)
        return self._flush()

    def closing(self) -> bytes:
        response = self.whole()
        self._emit(f"response.{response['status']}", response=response)
        return self._flush()

    def failure(self, error: ApiError) -> bytes:
        self._emit("error", code=error.code, message=error.message, param=error.param, error=error.fields())
        return self._flush()

    def add(self, choice: int, delta: Delta) -> None:
        if self._request.return_token_ids:
            super().add(choice, delta)
        for position, token in enumerate(delta.ids if delta.logprobs else ()):
            one = slice(position, position + 1)
            entry = Raw(self.entries.joined([token], delta.logprobs[one], delta.alternatives[one]))
            start, self._offset = self._offset, self._offset + len(self.plan.vocabulary.pieces[token])
            self._unclaimed.append((start, self._offset, entry))
        for event in delta.events:
            self._add_event(event)
        self._catch_up()
        self._unclaimed.clear()
        if delta.finish:
            self._close("incomplete" if self._is_last_cut(delta.finish) else "completed")

    def whole(self) -> dict[str, Any]:
        finish, usage = self.finishes[0], self.usage()
        cut = _CUT_SHORT.get(finish.reason)
        response = self._response("incomplete" if cut else "completed") | self.tokenkeep_field(finish)
        response["incomplete_details"] = cut and {"reason": cut}
        response["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"],
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }
        if self._request.return_token_ids:
            read = self.completion(0)
            response |= {"prompt_token_ids": self.plan.prompts[0], "token_ids": read.ids}
            if self._request.logprobs:
                response["logprobs"] = self.entries.of(read.ids, read.logprobs, read.alternatives)
        return response

    def _response(self, status: str) -> dict[str, Any]:
        plan = self.plan
        head = {"id": f"resp_{plan.id}", "object": "response", "created_at": plan.created, "model": plan.model}
        state = {"status": status, "error": None, "incomplete_details": None, "usage": None, "store": False}
        return {**head, **self._request.echoed, **state, "output": [item.fields() for item in self._items]}

    def _add_event(self, event: Text | CallPart) -> None:
        if isinstance(event, CallPart):
            if event.name is not None:
                self._open("call", {"call_id": self.call_id(0, event.index, event.name), "name": event.name})
            if event.arguments:
                self._write(event.arguments)
            return
        if not self._items or self._items[-1].kind != event.kind:
            self._open(event.kind, {})
        if event.kind == "content" and self._request.logprobs:
            self._answer.append(event)
        self._write(event.text, self._claim())

    def _claim(self) -> list[Raw]:
        """The waiting tokens that hold any of the open message's text."""
        claimed, answer, waiting = [], self._answer, self._unclaimed
        while answer and waiting:
            start, end, entry = waiting[0]
            if answer[0].end <= start:
                answer.popleft()
                continue
            waiting.popleft()
            if start < end and answer[0].start < end:
                claimed.append(entry)
        return claimed

    def _catch_up(self) -> None:
        """A token that ends in held bytes comes after its text."""
        if late := self._claim():
            self._write("", late)

    def _open(self, kind: str, call: dict[str, str]) -> None:
        self._close("completed")
        self._items.append(item := _Item(kind, f"{_ID_PREFIXES[kind]}_{self.plan.id}{len(self._items):02}", call))
        self._emit("response.output_item.added", output_index=len(self._items) - 1, item=item.fields())
        if kind != "call":
            self._emit_for_item("content_part.added", part=item.part())

    def _write(self, text: str, logprobs: list[Raw] | None = None) -> None:
        item = self._items[-1]
        item.text.write(text)
        item.logprobs += logprobs or ()
        scores = {"logprobs": logprobs} if item.kind == "content" else {}
        self._emit_for_item(f"{_EVENT_NAMES[item.kind]}.delta", delta=text, **scores)

    def _close(self, status: str) -> None:
        if not self._items:
            return
        self._catch_up()
        self._answer.clear()
        item = self._items[-1]
        item.status, done = status, f"{_EVENT_NAMES[item.kind]}.done"
        if item.kind == "call":
            self._emit_for_item(done, name=item.call["name"], arguments=item.text.getvalue())
        else:
            scores = {"logprobs": item.logprobs} if item.kind == "content" else {}
            self._emit_for_item(done, text=item.text.getvalue(), **scores)
            self._emit_for_item("content_part.done", part=item.part())
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item.fields())

    def _is_last_cut(self, finish: Finish) -> bool:
        if self._items and self._items[-1].kind == "call":
            return any(warning.code == "truncated_call" for warning in finish.warnings)
        return finish.reason in _CUT_SHORT

    def _emit_for_item(self, name: str, /, **fields: Any) -> None:
        item = self._items[-1]
        place = {} if item.kind == "call" else {"content_index": 0}
        self._emit(f"response.{name}", item_id=item.id, output_index=len(self._items) - 1, **place, **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._request.stream:
            data = encode({"type": kind, "sequence_number": self._sequence, **fields})
            self._events.append(b"event: %s\ndata: %s\n\n" % (kind.encode(), data))
            self._sequence += 1

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)
