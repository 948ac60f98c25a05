"""A stored turn's calls, as they come back.

Some families write their calls' IDs, and a harness may rename a call. A result must cite what the model wrote.
"""

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from tokenkeep import Finish
from tokenkeep.declarations import Calls
from tokenkeep.formats import Format

from ..core.messages import Assistant, Message, ToolResult, calls_of, start_of_reply
from ..core.pairing import pair_results

_RANDOM_ID = re.compile("call_[0-9a-f]{24}")
_SHORT_RANDOM_ID = re.compile("[0-9a-f]{9}")


def written_ids(format: Format, raw: bytes, finish: Finish) -> list[str]:
    """The ID that the model wrote for each call, or an empty string. The list is empty if it wrote none."""
    calls = format.series.calls if format.series else format.calls
    if calls is None:
        return []
    patterns = []
    if calls.numbered:
        patterns.append(rf"({re.escape(calls.numbered)}[^\s<>:]+:\d+)")
    if calls.id_marker:
        patterns.append(rf"{re.escape(calls.id_marker)}\s*(\w+)")
    if calls.name_marker:
        head, marker = re.escape("".join(calls.head).strip()), re.escape(calls.name_marker.strip())
        patterns.append(rf"{head}\s*([\w.:-]+)\s*{marker}")
    if calls.array:  # only after the arguments, so that an argument named "id" is not taken for it
        patterns.append(r'\}\s*,\s*"id"\s*:\s*"(\w+)"\s*\}[\s,\]]*$')
    texts: dict[int | None, bytes] = {}
    for span in finish.spans or ():
        if span.kind == "tool_call":
            texts[span.index] = texts.get(span.index, b"") + raw[slice(*span.bytes)]
    ids = [_first_match(patterns, text.decode(errors="replace")) for text in texts.values()]
    return ids if any(ids) else []


def random_ids(calls: Calls | None, messages: Iterable[Message]) -> set[str]:
    """The IDs of these messages' tool calls that look like the random IDs that we issue."""
    form = _SHORT_RANDOM_ID if calls and calls.short_ids else _RANDOM_ID
    return {call.id for message in messages for call in calls_of(message) if form.fullmatch(call.id)}


def as_sampled(
    messages: tuple[Message, ...], index: int, ids: Sequence[str], names: Sequence[str] = ()
) -> tuple[Message, ...]:
    """Gives the calls of the reply that ends at `index`, and their results, the `ids` and `names` that were sampled.

    If the harness split that reply into several messages, all of its calls move to the last one.
    """
    start, end = start_of_reply(messages, index), index + 1
    while end < len(messages) and not isinstance(messages[end], Assistant):
        end += 1
    *parts, last = messages[start : index + 1]
    given = [call for message in (*parts, last) for call in calls_of(message)]
    calls = given
    if len(ids) == len(given):
        calls = [replace(call, id=written or call.id) for call, written in zip(calls, ids, strict=True)]
    if len(names) == len(given):
        calls = [replace(call, name=name) for call, name in zip(calls, names, strict=True)]
    if not calls or (not parts and calls == given):
        return messages
    following = list(messages[index + 1 : end])
    for position, number in pair_results(messages[start:end], lambda result: False).items():
        result = messages[start + position]
        assert isinstance(result, ToolResult)
        name = calls[number].name if result.name == given[number].name else result.name
        following[start + position - index - 1] = replace(result, call_id=calls[number].id, name=name)
    assert isinstance(last, Assistant)
    reply = *(Assistant(text=part.text, where=part.where) for part in parts), replace(last, calls=tuple(calls))
    return *messages[:start], *reply, *following, *messages[end:]


def _first_match(patterns: list[str], text: str) -> str:
    return next((found[1] for pattern in patterns if (found := re.search(pattern, text))), "")
