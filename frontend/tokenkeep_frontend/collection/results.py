"""A dataset's tool results, for a new turn that makes the calls that they answered."""

from typing import Any

from ..core.messages import Message
from .layouts.columns import maybe_json


def with_call_ids(messages: list[Message]) -> list[Message]:
    """A result that cites no call answers the first that is still waiting."""
    linked: list[Message] = []
    waiting: list[str] = []
    for index, message in enumerate(messages):
        added: dict[str, Any] = {}
        if message["role"] == "assistant":
            if not linked or linked[-1]["role"] != "assistant":
                waiting = []
            if given := message.get("tool_calls"):
                added["tool_calls"] = [{"id": f"c{index:04}{n:04}"} | call for n, call in enumerate(given)]
                waiting += [call["id"] for call in added["tool_calls"]]
        elif message["role"] == "tool" and waiting:
            cited = message.get("tool_call_id")
            added["tool_call_id"] = waiting.pop(waiting.index(cited) if cited in waiting else 0)
        linked.append(message | added)
    return linked


def redirected(following: list[Message], old_turn: list[Message], new_turn: Message) -> list[Message] | None:
    """What followed the old turn, citing the new turn's calls. None unless the two made the same, in any order."""
    unmatched = list(new_turn.get("tool_calls", ()))
    new_ids: dict[str, list[str]] = {}
    for old in (call for message in old_turn for call in message.get("tool_calls", ())):
        new = next((call for call in unmatched if _meaning(call) == _meaning(old)), None)
        if new is None:
            return None
        unmatched.remove(new)
        new_ids.setdefault(old["id"], []).append(new["id"])
    if unmatched:
        return None
    messages = []
    for message in following:
        if message["role"] != "tool":
            messages.append(message)
        elif ids := new_ids.get(message.get("tool_call_id", "")):
            messages.append(message | {"tool_call_id": ids.pop(0) if len(ids) > 1 else ids[0]})
        else:  # it answers a call that is only in the old turn's text
            return None
    return messages


def _meaning(call: dict[str, Any]) -> tuple[str, Any]:
    return call["function"]["name"], maybe_json(call["function"]["arguments"] or "{}")
