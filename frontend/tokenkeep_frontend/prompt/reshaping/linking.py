"""Calls get IDs that the template takes, and results get their calls' IDs and order."""

import hashlib
from collections.abc import Sequence
from itertools import groupby, pairwise

from msgspec.structs import replace

from tokenkeep.formats import Format

from ...core.messages import Assistant, Message, ToolCall, ToolResult
from ...core.pairing import pair_results
from .needs import Needs

_SHORT_ID = 9  # letters and digits


def link(messages: Sequence[Message], needs: Needs, format: Format) -> list[Message]:
    def may_guess(result: ToolResult) -> bool:
        """Do not guess if the prompt shows the result's well-formed ID, which tells the model it is another call's."""
        return not (needs.shows_ids and has_own_form(result.call_id, None, needs, format))

    pairs = pair_results(messages, may_guess)
    linked: list[Message] = []
    calls: list[ToolCall] = []
    used_ids: set[str] = set()
    for index in in_order_of_calls(messages, pairs):
        message = messages[index]
        if isinstance(message, ToolResult):
            message = _result(message, calls[pairs[index]] if index in pairs else None, needs)
        elif isinstance(message, Assistant) and message.calls:
            for position, call in enumerate(message.calls):
                # A template that does not show IDs may still match results by them.
                is_repeated = call.id in used_ids and not needs.shows_ids
                if has_own_form(call.id, call.name, needs, format) and not is_repeated:
                    calls.append(call)
                else:
                    calls.append(replace(call, id=_new_id(call, len(calls), position, needs, format)))
                used_ids.add(calls[-1].id)
            message = replace(message, calls=tuple(calls[-len(message.calls) :]))
        linked.append(message)
    return linked


def in_order_of_calls(messages: Sequence[Message], pairs: dict[int, int] | None = None) -> Sequence[int]:
    """The messages' indexes, with neighbouring results in the order of their calls. Results without a call go last."""
    kinds = list(map(type, messages))
    if (ToolResult, ToolResult) not in pairwise(kinds):
        return range(len(messages))  # as nearly always
    numbers = pair_results(messages) if pairs is None else pairs
    order: list[int] = []
    for _, run in groupby(range(len(messages)), kinds.__getitem__):
        order += sorted(run, key=lambda index: numbers.get(index, float("inf")))
    return order


def has_own_form(call_id: str, name: str | None, needs: Needs, format: Format) -> bool:
    """Whether the ID has the form that the model's family uses, and fits the call's name if one is given."""
    if format.calls and format.calls.numbered:
        head, _, number = call_id.rpartition(":")
        is_named = head == format.calls.numbered + name if name else head.startswith(format.calls.numbered)
        return is_named and number.isdecimal()
    return len(call_id) == _SHORT_ID if needs.wants_short_ids else bool(call_id)


def _new_id(call: ToolCall, number: int, position: int, needs: Needs, format: Format) -> str:
    """`number` counts the calls of the conversation, and `position` those of the message."""
    if format.calls and format.calls.numbered:
        return format.call_id(call.name, position if needs.writes_own_ids else number, seed="")
    return _short_id(f"{number} {call.id}")


def _result(result: ToolResult, call: ToolCall | None, needs: Needs) -> ToolResult:
    call_id, name = result.call_id, result.name
    if call:
        call_id = call.id
    elif needs.wants_short_ids and len(call_id) != _SHORT_ID:
        call_id = _short_id(call_id)
    if needs.wants_result_names and name is None:
        name = call.name if call else "unknown"
    return replace(result, call_id=call_id, name=name)


def _short_id(seed: str) -> str:
    """An ID that is the same in every request, so that the engine's prefix cache still hits."""
    return hashlib.sha256(seed.encode()).hexdigest()[:_SHORT_ID]
