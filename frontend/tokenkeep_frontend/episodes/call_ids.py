"""Some families write their calls' IDs themselves. A result must cite those, and not the ones that were issued."""

import re
from collections import deque

from tokenkeep import Finish
from tokenkeep.declarations import Calls

from ..core.messages import Message


def written_ids(calls: Calls | None, raw: bytes, finish: Finish) -> list[str]:
    """For each call in this raw output, its ID or nothing. Empty if none has one."""
    if calls is None:
        return []
    patterns = []
    if calls.numbered:
        patterns.append(rf"({re.escape(calls.numbered)}[^\s<>:]+:\d+)")
    if calls.id_marker:
        patterns.append(rf"{re.escape(calls.id_marker)}\s*(\w+)")
    if calls.array:  # after the arguments, so that none of theirs is taken for it
        patterns.append(r'\}\s*,\s*"id"\s*:\s*"(\w+)"\s*\}[\s,\]]*$')
    texts: dict[int | None, bytes] = {}
    for span in finish.spans or ():
        if span.kind == "tool_call":
            texts[span.index] = texts.get(span.index, b"") + raw[slice(*span.bytes)]
    ids = [_first_match(patterns, text.decode(errors="replace")) for text in texts.values()]
    return ids if any(ids) else []


def as_sampled(messages: list[Message], index: int, ids: list[str]) -> list[Message]:
    """The reply that ends at `index` has all its calls there, and they and their results have the model's `ids`."""
    messages, start = list(messages), index
    while start and messages[start - 1]["role"] == "assistant":
        start -= 1
    calls = [call for message in messages[start : index + 1] for call in message.get("tool_calls", ())]
    if not calls:
        return messages
    renamed: dict[str | None, deque[str]] = {}
    for position, written in enumerate(ids if len(ids) == len(calls) else ()):
        if written:
            renamed.setdefault(calls[position].get("id"), deque()).append(written)
            calls[position] = calls[position] | {"id": written}
    messages[start:index] = [{"role": "assistant", "content": each["content"]} for each in messages[start:index]]
    messages[index] = messages[index] | {"tool_calls": calls}
    for position in range(index + 1, len(messages)):
        if messages[position]["role"] == "assistant":
            break
        if messages[position]["role"] == "tool" and (waiting := renamed.get(messages[position].get("tool_call_id"))):
            messages[position] = messages[position] | {"tool_call_id": waiting.popleft()}
    return messages


def _first_match(patterns: list[str], text: str) -> str:
    return next((found[1] for pattern in patterns if (found := re.search(pattern, text))), "")
