"""A dataset's tool results, for a new turn that makes the calls that they answered."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ..core.messages import Assistant, Message, ToolCall, ToolResult, calls_of
from ..core.pairing import pair_results
from .layouts.columns import maybe_json


def with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Each call has an ID, and each result cites that of its call."""
    linked, ids = list(messages), []
    for index, message in enumerate(messages):
        if isinstance(message, Assistant) and message.calls:
            calls = tuple(replace(call, id=call.id or f"c{index:04}{n:04}") for n, call in enumerate(message.calls))
            linked[index] = replace(message, calls=calls)
            ids += [call.id for call in calls]
    for index, number in pair_results(messages).items():
        result = messages[index]
        assert isinstance(result, ToolResult)
        linked[index] = replace(result, call_id=ids[number])
    return linked


def redirected(following: list[Message], old_turn: list[Message], new_turn: Assistant) -> list[Message] | None:
    """What followed the old turn, citing the new turn's calls. None unless the two made the same, in any order."""
    unmatched = list(new_turn.calls)
    new_ids: dict[str, list[str]] = {}
    for old in (call for message in old_turn for call in calls_of(message)):
        new = next((call for call in unmatched if _meaning(call) == _meaning(old)), None)
        if new is None:
            return None
        unmatched.remove(new)
        new_ids.setdefault(old.id, []).append(new.id)
    if unmatched:
        return None
    messages = []
    for message in following:
        if not isinstance(message, ToolResult):
            messages.append(message)
        elif ids := new_ids.get(message.call_id):
            messages.append(replace(message, call_id=ids.pop(0) if len(ids) > 1 else ids[0]))
        else:  # it answers a call that is only in the old turn's text
            return None
    return messages


def _meaning(call: ToolCall) -> tuple[str, Any]:
    return call.name, maybe_json(call.arguments)
