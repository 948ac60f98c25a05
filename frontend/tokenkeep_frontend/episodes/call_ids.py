"""Some families write their calls' IDs themselves. A result must cite those, and not the ones that were issued."""

import re

from msgspec.structs import replace

from tokenkeep import Finish
from tokenkeep.declarations import Calls

from ..core.messages import Assistant, Message, ToolResult, calls_of
from ..core.pairing import pair_results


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


def as_sampled(messages: tuple[Message, ...], index: int, ids: list[str]) -> tuple[Message, ...]:
    """The reply that ends at `index` has all its calls there, and they and their results have the model's `ids`."""
    start, end = index, index + 1
    while start and isinstance(messages[start - 1], Assistant):
        start -= 1
    while end < len(messages) and not isinstance(messages[end], Assistant):
        end += 1
    *parts, last = messages[start : index + 1]
    calls = [call for message in (*parts, last) for call in calls_of(message)]
    if not calls or not (parts or ids):
        return messages
    following = list(messages[index + 1 : end])
    if len(ids) == len(calls):
        calls = [replace(call, id=written or call.id) for call, written in zip(calls, ids, strict=True)]
        for position, number in pair_results(messages[start:end], lambda result: False).items():
            result = messages[start + position]
            assert isinstance(result, ToolResult)
            following[start + position - index - 1] = replace(result, call_id=calls[number].id)
    assert isinstance(last, Assistant)
    reply = *(Assistant(text=part.text, where=part.where) for part in parts), replace(last, calls=tuple(calls))
    return *messages[:start], *reply, *following, *messages[end:]


def _first_match(patterns: list[str], text: str) -> str:
    return next((found[1] for pattern in patterns if (found := re.search(pattern, text))), "")
