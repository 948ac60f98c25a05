"""Histories as digests, which are equal if a harness has only passed the messages through its own types.

Every turn hashes its whole conversation, so the hash is a fast one. A collision would choose the wrong parent, and the
sample would still be on policy. Stores hold these digests, so a change here needs a new format.
"""

import copy
from typing import Any, Self

import msgspec
import xxhash

from ..core.messages import Message
from ..model.model import Model
from ..prompt.reshaping.markup import split
from ..prompt.spelling import arguments_text

LAST_REASONING = 2
"""Its place among the signs."""

_BYTES = 15
_SIGN_BYTES = 6  # they only choose among twins, any of which would do
_encode = msgspec.json.Encoder(order="sorted").encode


def digest_of(value: Any) -> bytes:
    return digest_of_bytes(_encode(value))


def digest_of_bytes(data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(data)[:_BYTES]


def with_reasoning_apart(message: Message, model: Model) -> Message:
    """A reply may have its reasoning in its text, and a harness may put it there or take it out."""
    if message["role"] != "assistant" or not (parts := split(message["content"], model.template.needs, model.format)):
        return message
    return message | {"content": parts.answer, "reasoning_content": parts.reasoning}


class History:
    """Takes messages from `with_reasoning_apart`, one by one."""

    def __init__(self) -> None:
        self._digest = b""
        self._reply: _Reply | None = None
        self._calls = 0
        self._call_places: dict[str | None, int] = {}
        """Of the last reply's calls, by their IDs."""
        self._results = 0

    def copy(self) -> Self:
        other = copy.copy(self)
        other._call_places = dict(self._call_places)
        other._reply = self._reply and self._reply.copy()
        return other

    def add(self, message: Message) -> bytes:
        """The digest of all the messages so far."""
        if message["role"] == "assistant":
            self._digest = self._add_reply(message)
        else:
            self._reply = None
            facts = [message["role"], message.get("name"), self._call_answered(message), message["content"]]
            self._digest = digest_of([self._digest, *facts])
        return self._digest

    def _add_reply(self, message: Message) -> bytes:
        if self._reply is None:
            self._reply, self._calls, self._call_places, self._results = _Reply(self._digest), 0, {}, 0
        for call in message.get("tool_calls", ()):
            self._call_places.setdefault(call.get("id"), self._calls)
            self._calls += 1
        return self._reply.add(message)

    def _call_answered(self, message: Message) -> int | None:
        """By its place in its turn, since proxies rewrite IDs."""
        if message["role"] != "tool":
            return None
        self._results += 1
        return self._call_places.get(message.get("tool_call_id", ""), self._results - 1)


class _Reply:
    """Neighbouring messages of the assistant's count as one: harnesses split calls from text, and join prefills."""

    def __init__(self, before: bytes) -> None:
        self._text = xxhash.xxh3_128()
        self._calls = before
        self._space: str | None = None
        """At the end of the text so far. It counts only if more follows."""

    def copy(self) -> Self:
        other = copy.copy(self)
        other._text = self._text.copy()
        return other

    def add(self, message: Message) -> bytes:
        text = message["content"].lstrip() if self._space is None else self._space + message["content"]
        if text:
            words = text.rstrip()
            self._text.update(words.encode())
            self._space = text[len(words) :]
        for call in message.get("tool_calls", ()):
            function = call["function"]
            self._calls = digest_of([self._calls, function["name"], _respelled(arguments_text(function["arguments"]))])
        return digest_of([self._calls, self._text.digest()])


def signs_of(messages: list[Message]) -> list[bytes]:
    """What tells twins apart, the surest first: the last reply's call IDs, all call IDs, and the same for reasoning."""
    replies = [message for message in messages if message["role"] == "assistant"]
    ids = [[call.get("id") for call in reply.get("tool_calls", ())] for reply in replies]
    thoughts = [reply.get("reasoning_content", "").strip() for reply in replies]
    signs: list[list[Any]] = [ids[-1:], ids, thoughts[-1:], thoughts]
    return [digest_of(sign)[:_SIGN_BYTES] if any(sign) else b"" for sign in signs]


def _respelled(arguments: str) -> bytes:
    try:
        return _encode(_decode(arguments))
    except (msgspec.DecodeError, RecursionError):
        return arguments.strip().encode()


def _number(text: str) -> float:
    """JavaScript has one kind of number, and writes 1.0 as 1."""
    number = float(text)
    return int(number) if number.is_integer() else number


_decode = msgspec.json.Decoder(float_hook=_number).decode
