"""Calls get IDs that the template takes, and results get their calls' IDs and order."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from tokenkeep.formats import Format

from ...core.messages import Message
from .needs import Needs

_SHORT_ID = 9  # letters and digits


@dataclass
class _Call:
    number: int
    id: str
    name: str
    answered: bool = False


def link(messages: list[Message], needs: Needs, format: Format) -> list[Message]:
    linker = _Linker(needs, format)
    history: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        if role == "assistant":
            history += linker.turns(list(run))
        elif role == "tool":
            history += linker.results(list(run))
        else:
            history += run
    return history


def in_order_of_calls(messages: list[Message]) -> Sequence[int]:
    """Their indexes, about as `link` orders them, so that a search for each in a prompt need not go far."""
    roles = [message["role"] for message in messages]
    if ("tool", "tool") not in pairwise(roles):
        return range(len(messages))  # as nearly always
    numbers: dict[str | None, int] = {}
    order: list[int] = []
    next_number = 0
    for role, run in groupby(range(len(messages)), roles.__getitem__):
        if role == "tool":
            order += sorted(run, key=lambda index: numbers.get(messages[index].get("tool_call_id", ""), next_number))
            continue
        for index in run:
            order.append(index)
            for call in messages[index].get("tool_calls", ()):
                numbers[call.get("id")] = next_number
                next_number += 1
    return order


class _Linker:
    def __init__(self, needs: Needs, format: Format) -> None:
        self._needs = needs
        self._format = format
        self._prefix = format.calls.numbered if format.calls else ""
        self._count = 0
        self._used_ids: set[str] = set()
        self._by_given_id: dict[str, deque[_Call]] = {}
        """Some clients use an ID again, so it stands for the latest calls that had it."""
        self._latest: deque[_Call] = deque()

    def turns(self, messages: list[Message]) -> list[Message]:
        """Neighbours, since some clients send each of a turn's calls as a message."""
        by_given_id: dict[str, deque[_Call]] = {}
        made: deque[_Call] = deque()
        linked = []
        for message in messages:
            calls = []
            for position, given in enumerate(message.get("tool_calls", ())):
                call = self._new_call(given.get("id", ""), given["function"]["name"], position)
                made.append(call)
                if given.get("id"):
                    by_given_id.setdefault(given["id"], deque()).append(call)
                calls.append(given | {"id": call.id})
            linked.append(message | {"tool_calls": calls} if calls else message)
        self._by_given_id |= by_given_id
        self._latest = made
        return linked

    def results(self, messages: list[Message]) -> list[Message]:
        if len(messages) == 1 and (call := self._named_call(messages[0].get("tool_call_id", ""))):
            return [self._result(messages[0], call)]  # as nearly always
        # Those that name their call choose first.
        named = [self._named_call(message.get("tool_call_id", "")) for message in messages]
        calls = [call or self._unanswered_call(message) for call, message in zip(named, messages, strict=True)]
        pairs = sorted(zip(calls, messages, strict=True), key=lambda pair: pair[0].number if pair[0] else self._count)
        return [self._result(message, call) for call, message in pairs]

    def _new_call(self, given_id: str, name: str, position: int) -> _Call:
        number, call_id = self._count, given_id
        self._count += 1
        # A template that does not show IDs may still match results by them.
        repeated = given_id in self._used_ids and not self._needs.shows_ids
        if repeated or not self._is_own_form(given_id, name):
            if self._prefix:
                call_id = self._format.call_id(name, position if self._needs.writes_own_ids else number, seed="")
            else:
                call_id = _short_id(f"{number} {given_id}")
        self._used_ids.add(call_id)
        return _Call(number, call_id, name)

    def _is_own_form(self, call_id: str, name: str | None = None) -> bool:
        if self._prefix:
            head, _, number = call_id.rpartition(":")
            return number.isdecimal() and (head == self._prefix + name if name else head.startswith(self._prefix))
        return len(call_id) == _SHORT_ID if self._needs.wants_short_ids else bool(call_id)

    def _named_call(self, given_id: str) -> _Call | None:
        calls = self._by_given_id.get(given_id)
        if not calls:
            return None
        call = calls.popleft() if len(calls) > 1 else calls[0]
        call.answered = True
        return call

    def _unanswered_call(self, result: Message) -> _Call | None:
        if self._needs.shows_ids and self._is_own_form(result.get("tool_call_id", "")):
            return None  # the model can see for itself that this is another call's
        while self._latest:
            call = self._latest.popleft()
            if not call.answered:
                return call
        return None

    def _result(self, message: Message, call: _Call | None) -> Message:
        if call is None:
            given_id = message.get("tool_call_id", "")
            refused = self._needs.wants_short_ids and len(given_id) != _SHORT_ID
            message = message | {"tool_call_id": _short_id(given_id) if refused else given_id}
        else:
            message = message | {"tool_call_id": call.id}
        if self._needs.wants_result_names:
            message.setdefault("name", call.name if call else "unknown")
        return message


def _short_id(seed: str) -> str:
    """The same in every request, so that the engine's cache of the prompt holds."""
    return hashlib.sha256(seed.encode()).hexdigest()[:_SHORT_ID]
