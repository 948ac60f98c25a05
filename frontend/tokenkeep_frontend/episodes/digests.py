"""Histories as digests, which are equal if a harness has only passed the messages through its own types.

The hash is a fast one. A collision would choose the wrong parent, and the
sample would still be on policy. Stores hold these digests, so a change here needs a new format.
"""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import msgspec
import xxhash
from msgspec.structs import replace

from ..core.cache import NO_CACHE, Cache
from ..core.conversation import Conversation, Tools
from ..core.messages import Assistant, Image, Message, ToolCall, ToolResult, calls_of, start_of_reply

if TYPE_CHECKING:  # they are slow to import, and reading a store needs neither
    from ..model.model import Model
    from ..prompt.template import Template

LAST_REASONING = 2
"""Its index among the tiebreakers."""

_BYTES = 15
_HELD_BYTES = 100  # for each message, beside the message itself
_TIEBREAKER_BYTES = 6  # they only choose among turns with equal digests, any of which would do
_encode = msgspec.json.Encoder(order="sorted").encode


def digest_of(value: Any) -> bytes:
    return digest_of_bytes(_encode(value))


def digest_of_bytes(data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(data)[:_BYTES]


def digest_of_tools(tools: Tools, cache: Cache = NO_CACHE) -> bytes:
    """In whatever order they come."""

    def digest() -> bytes:
        return digest_of(sorted(tools.definitions, key=lambda tool: tool["function"]["name"]))

    return cache.get_or_make((digest_of_tools, tools.json), digest, lambda _: len(tools.json))


def with_reasoning_apart(reply: Assistant, template: "Template") -> Assistant:
    """A reply may have its reasoning in its text, and a harness may put it there or take it out."""
    parts = template.split(reply.text)
    return replace(reply, text=parts.answer, reasoning=parts.reasoning) if parts else reply


class WholeReply(NamedTuple):
    """Neighbouring messages of the assistant's as one, for the digests of its other spellings."""

    before: bytes
    """The digest of the messages before it."""
    text: str
    calls: tuple[ToolCall, ...]

    def digest(self) -> bytes:
        return _Reply(self.before).add(Assistant(text=self.text, calls=self.calls))

    def digest_by_ids(self) -> bytes:
        """With its calls' IDs in place of their names and arguments. Empty if it has no calls."""
        if not self.calls:
            return b""
        return digest_of([self.before, self.text.strip(), [call.id for call in self.calls]])


class History:
    """A conversation as matching sees it."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        """A reply's reasoning is moved out of its text, and each image is replaced by its digest."""
        self.digests: list[bytes] = []
        """For each message, the digest of the history through it."""
        self._reply: _Reply | None = None
        self._calls = 0
        self._call_numbers: dict[str, int] = {}
        """The position of each of the last reply's calls, by its ID."""
        self._results = 0

    @classmethod
    def of(cls, model: "Model", conversation: Conversation) -> "History":
        """It extends the cached history of the previous turn, and is cached too, so the caller must not add to it."""
        earlier = model.cache.take_earlier("digests", conversation.messages)
        history: History = earlier.value.copy() if earlier else cls()
        for message in conversation.messages[len(history.messages) :]:
            if isinstance(message, Assistant):
                history.add(with_reasoning_apart(message, model.template))
            else:
                history.add(message.with_parts(map(_as_text, message.parts())) if message.images else message)
        model.cache.put_latest("digests", conversation.messages, earlier, history, _HELD_BYTES * len(history.messages))
        return history

    def copy(self) -> Self:
        other = copy.copy(self)
        other.messages, other.digests = list(self.messages), list(self.digests)
        other._call_numbers = dict(self._call_numbers)
        other._reply = self._reply and self._reply.copy()
        return other

    def add(self, message: Message) -> bytes:
        """Returns the digest of all the messages so far."""
        before = self.digests[-1] if self.digests else b""
        if isinstance(message, Assistant):
            digest = self._add_reply(message, before)
        else:
            self._reply = None
            digest = digest_of([before, message.role, message.name, self._call_answered(message), message.text])
        self.messages.append(message)
        self.digests.append(digest)
        return digest

    def reply_through(self, index: int) -> WholeReply:
        start = start_of_reply(self.messages, index)
        parts = self.messages[start : index + 1]
        return WholeReply(
            before=self.digests[start - 1] if start else b"",
            text="".join(part.text for part in parts),
            calls=tuple(call for part in parts for call in calls_of(part)),
        )

    def _add_reply(self, message: Assistant, before: bytes) -> bytes:
        if self._reply is None:
            self._reply, self._calls, self._call_numbers, self._results = _Reply(before), 0, {}, 0
        for call in message.calls:
            if call.id:
                self._call_numbers.setdefault(call.id, self._calls)
            self._calls += 1
        return self._reply.add(message)

    def _call_answered(self, message: Message) -> int | None:
        """The position in its reply of the call that a result answers. Its ID would not do: proxies rewrite IDs."""
        if not isinstance(message, ToolResult):
            return None
        self._results += 1
        return self._call_numbers.get(message.call_id, self._results - 1)


def _as_text(part: str | Image) -> str:
    return f"\0{part.digest}\0" if isinstance(part, Image) else part


class _Reply:
    """Neighbouring messages of the assistant's count as one: harnesses split calls from text, and join prefills."""

    def __init__(self, before: bytes) -> None:
        self._text = xxhash.xxh3_128()
        self._calls = before
        self._space: str | None = None
        """The white space at the end of the text so far. It is hashed only if more text follows."""

    def copy(self) -> Self:
        other = copy.copy(self)
        other._text = self._text.copy()
        return other

    def add(self, message: Assistant) -> bytes:
        text = message.text.lstrip() if self._space is None else self._space + message.text
        if text:
            words = text.rstrip()
            self._text.update(words.encode())
            self._space = text[len(words) :]
        for call in message.calls:
            self._calls = digest_of([self._calls, call.name, _respelled(call.arguments)])
        return digest_of([self._calls, self._text.digest()])


def tiebreakers_of(messages: Sequence[Message]) -> list[bytes]:
    """What tells apart turns that have the same digest.

    The surest comes first: the last reply's call IDs, all call IDs, the last reply's reasoning, and all reasoning.
    """
    replies = [message for message in messages if isinstance(message, Assistant)]
    ids = [[call.id or None for call in reply.calls] for reply in replies]
    thoughts = [reply.reasoning.strip() for reply in replies]
    facts: list[list[Any]] = [ids[-1:], ids, thoughts[-1:], thoughts]
    return [digest_of(each)[:_TIEBREAKER_BYTES] if any(each) else b"" for each in facts]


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
