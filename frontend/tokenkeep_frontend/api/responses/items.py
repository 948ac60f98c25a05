"""A response's output items, and their events. Only text or a call opens an item; a token with no text does not."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from io import StringIO
from itertools import accumulate
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from tokenkeep import CallPart, Completion, Delta, Finish, Text

from ...generation.plan import Plan
from ...pacing.pieces import named_event, pieces_of
from ..entries import Entries
from ..toolset import Toolset, custom_input

Emit = Callable[..., None]
"""Takes an event's type, and its fields as keywords."""

CUT_SHORT = {"length": "max_output_tokens", "abort": "abort"}

_ID_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc", "custom": "ctc"}
_EVENT_NAMES = {
    "content": "output_text",
    "reasoning": "reasoning_text",
    "call": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


def _no_scores() -> Delta:
    return Delta([], [], [], [])


@dataclass
class _Item:
    kind: str
    id: str
    call: dict[str, str]
    """A call's `call_id`, `name` and `namespace`. Empty for text."""
    delta_event: bytes = b""
    """A template for the item's delta event without logprobs. The sequence number and the text are filled in."""
    status: str = "in_progress"
    text: StringIO = field(default_factory=StringIO)
    scores: Delta = field(default_factory=_no_scores)


class Items:
    def __init__(self, plan: Plan, entries: Entries, toolset: Toolset, emit: Emit) -> None:
        self._toolset = toolset
        self._plan = plan
        self._entries = entries
        self._emit = emit
        self._has_logprobs = plan.ask.fetch.logprobs
        self._items: list[_Item] = []
        self._answer: deque[Text] = deque()  # text of the open message whose tokens may be still to come
        # The tokens that were added last, their offsets in the raw output, and the first that no text has claimed.
        self._tokens: Delta | Completion = _no_scores()
        self._offsets = [len(plan.vocabulary.join(plan.ask.resume_ids))]
        self._unclaimed = 0

    def add(self, events: list[Text | CallPart], tokens: Delta | Completion) -> None:
        if self._has_logprobs:
            lengths = map(len, map(self._plan.vocabulary.pieces.__getitem__, tokens.ids))
            self._tokens, self._unclaimed = tokens, 0
            self._offsets = list(accumulate(lengths, initial=self._offsets[-1]))
        for event in events:
            if isinstance(event, CallPart):
                self._add_call_part(event)
            else:
                self._add_text(event)
        self._catch_up()
        if tokens.finish:
            self._close("incomplete" if self._is_last_cut(tokens.finish) else "completed")

    def go_on(self, delta: Delta, sequence: int) -> bytes | None:
        """A cheaper `add` for a delta that only extends the open item. Returns its event, or None for other deltas."""
        if self._has_logprobs or delta.finish or len(delta.events) != 1 or not self._items:
            return None
        event, item = delta.events[0], self._items[-1]
        if isinstance(event, Text) and event.kind == item.kind:
            text = event.text
        elif isinstance(event, CallPart) and event.name is None and event.arguments and item.kind == "call":
            text = event.arguments
        else:
            return None
        item.text.write(text)
        return item.delta_event % (sequence, encode(text))

    def fields(self) -> list[dict[str, Any]]:
        return [self._fields(item) for item in self._items]

    def so_far(self) -> list[dict[str, Any]]:
        """The output items as a client would have built them from the events so far."""
        items = self.fields()
        if not items:
            return items
        last = self._items[-1]
        if last.kind == "custom":
            items[-1]["input"] = ""
        elif not last.call:
            items[-1]["content"] = [self._part(last)]
        return items

    def _add_call_part(self, part: CallPart) -> None:
        if part.name is not None:
            tool = self._toolset.called(part.name)
            call = {"call_id": self._plan.call_id(0, part.index, part.name), "name": tool.name}
            if tool.namespace:
                call["namespace"] = tool.namespace
            self._open("custom" if tool.is_custom else "call", call)
        if self._items[-1].kind == "custom":  # A custom tool's input can be decoded only from whole arguments.
            self._items[-1].text.write(part.arguments)
        elif part.arguments:
            self._write(part.arguments, [])

    def _add_text(self, text: Text) -> None:
        if not self._items or self._items[-1].kind != text.kind:
            self._open(text.kind, {})
        if text.kind == "content" and self._has_logprobs:
            self._answer.append(text)
        self._write(text.text, self._claim())

    def _claim(self) -> list[int]:
        """The positions of the unclaimed tokens that hold any of the open message's text."""
        offsets, claimed = self._offsets, []
        while self._answer:
            text = self._answer[0]
            first = max(self._unclaimed, bisect_right(offsets, text.start) - 1)
            end = min(bisect_left(offsets, text.end), len(offsets) - 1)
            claimed += [position for position in range(first, end) if offsets[position] < offsets[position + 1]]
            self._unclaimed = max(self._unclaimed, end)
            if offsets[-1] < text.end:
                break
            self._answer.popleft()
        return claimed

    def _catch_up(self) -> None:
        """Send the logprobs of tokens whose text has already been sent. A token is late if its last bytes were held."""
        if late := self._claim():
            self._write("", late)

    def _open(self, kind: str, call: dict[str, str]) -> None:
        self._close("completed")
        item = _Item(kind, f"{_ID_PREFIXES[kind]}_{self._plan.id}{len(self._items):02}", call)
        self._items.append(item)
        item.delta_event = self._delta_event(item)
        self._emit("response.output_item.added", output_index=len(self._items) - 1, item=self._fields(item))
        if not call:
            self._emit_for_item("content_part.added", part=self._part(item))

    def _write(self, text: str, positions: list[int]) -> None:
        item, new, tokens = self._items[-1], _no_scores(), self._tokens
        item.text.write(text)
        if positions:
            for scores in item.scores, new:
                scores.ids += map(tokens.ids.__getitem__, positions)
                scores.logprobs += map(tokens.logprobs.__getitem__, positions)
                if tokens.alternatives:
                    scores.alternatives += map(tokens.alternatives.__getitem__, positions)
        self._emit_for_item(f"{_EVENT_NAMES[item.kind]}.delta", delta=text, **self._logprobs_field(item, new))

    def _close(self, status: str) -> None:
        if not self._items:
            return
        self._catch_up()
        self._answer.clear()
        item = self._items[-1]
        item.status, done = status, f"{_EVENT_NAMES[item.kind]}.done"
        if item.kind == "call":
            self._emit_for_item(done, name=item.call["name"], arguments=item.text.getvalue())
        elif item.kind == "custom":
            text = custom_input(item.text.getvalue())
            self._emit_for_item("custom_tool_call_input.delta", delta=text)
            self._emit_for_item(done, input=text)
        else:
            self._emit_for_item(done, text=item.text.getvalue(), **self._logprobs_field(item, item.scores))
            self._emit_for_item("content_part.done", part=self._part(item))
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=self._fields(item))

    def _is_last_cut(self, finish: Finish) -> bool:
        if self._items and self._items[-1].call:
            return any(warning.code == "truncated_call" for warning in finish.warnings)
        return finish.reason in CUT_SHORT

    def _fields(self, item: _Item) -> dict[str, Any]:
        common = {"id": item.id, "status": item.status}
        if item.kind == "call":
            return {"type": "function_call", **common, **item.call, "arguments": item.text.getvalue()}
        if item.kind == "custom":
            return {"type": "custom_tool_call", **common, **item.call, "input": custom_input(item.text.getvalue())}
        content = [] if item.status == "in_progress" else [self._part(item)]
        if item.kind == "reasoning":
            return {"type": "reasoning", **common, "summary": [], "content": content}
        return {"type": "message", **common, "role": "assistant", "content": content}

    def _part(self, item: _Item) -> dict[str, Any]:
        text = item.text.getvalue()
        if item.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], **self._logprobs_field(item, item.scores)}

    def _logprobs_field(self, item: _Item, scores: Delta) -> dict[str, Any]:
        return {"logprobs": self._entries.array(scores)} if item.kind == "content" else {}

    def _emit_for_item(self, name: str, /, **fields: Any) -> None:
        self._emit(f"response.{name}", **self._place(), **fields)

    def _delta_event(self, item: _Item) -> bytes:
        name, no_logprobs = f"response.{_EVENT_NAMES[item.kind]}.delta", self._logprobs_field(item, _no_scores())
        event = named_event(name, sequence_number=Raw(b"%d"), **self._place(), delta=Raw(b"%b"), **no_logprobs)
        return b"".join(pieces_of(event))

    def _place(self) -> dict[str, Any]:
        item = self._items[-1]
        place = {"item_id": item.id, "output_index": len(self._items) - 1}
        return place if item.call else place | {"content_index": 0}
