"""A conversation's messages, whichever dialect they came in.

They are frozen and compare by value, so a history that comes again is made of the very objects that were read from it
before, and can be a cache's key. That is why JSON stays text here: as objects, 1 would equal 1.0.
They form no cycles, so the garbage collector need not stall every stream to walk a cache that is full of them.
"""

import base64
import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from .limits import ARGUMENTS_DEPTH, is_deeper

_OVERHEAD = 400  # bytes for an object, its short strings and its entry in a cache
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class Image(Struct, frozen=True):
    json: bytes
    """The image's URL as JSON, the same on every turn: a normalised `data:` URL, or a web URL."""
    digest: str | None
    """The SHA-256 of the image's bytes. A web URL has none, since what lies behind it may change."""
    where: str
    offset: int = 0
    """The image's position in its message's text."""
    kind: str = "image"
    """A tool result may also hold a document, a sound or a video, which no model is shown."""
    problem: str = ""
    """Why the image could not be read. In a tool result, that matters only if the model takes images."""

    @classmethod
    def of(cls, media_type: str, data: bytes, where: str) -> Self:
        url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
        return cls(msgspec.json.encode(url), hashlib.sha256(data).hexdigest(), where)

    @property
    def url(self) -> str:
        return msgspec.json.decode(self.json, type=str)

    @property
    def identity(self) -> str:
        return self.digest or self.url


class ImageSpan(NamedTuple):
    """An image's pad tokens in a prompt."""

    image: Image
    start: int
    end: int


class ToolCall(Struct, frozen=True, gc=False):
    id: str
    """Empty if the client gave none."""
    name: str
    arguments: str
    """JSON, unless the model or the client broke it."""
    given: str = ""
    """The client's keys as JSON, if they are not the usual ones in the usual order. Some templates print them."""

    def parsed_arguments(self) -> dict[str, Any] | None:
        return parse_object(self.arguments)

    def as_chat(self, arguments: Any = None) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments if arguments is None else arguments}
        if not self.given:
            return {"id": self.id, "type": "function", "function": function}
        given = _decode_object(self.given)
        return given | {"id": self.id, "type": "function", "function": given["function"] | function}


class Message(Struct, frozen=True, kw_only=True, cache_hash=True, gc=False):
    role: ClassVar[str]

    text: str = ""
    images: tuple[Image, ...] = ()
    """Only user messages and tool results have images."""
    name: str | None = None
    extra: str = ""
    """The message's other keys, as JSON. Only a template may know what they mean."""
    where: str = "messages"
    """The message's place in the client's body, for error messages."""

    def parts(self) -> Iterator[str | Image]:
        start = 0
        for image in self.images:
            yield self.text[start : image.offset]
            yield image
            start = image.offset
        yield self.text[start:]

    def with_parts(self, parts: Iterable[str | Image]) -> Self:
        texts, images, length = [], [], 0
        for part in parts:
            if isinstance(part, Image):
                images.append(replace(part, offset=length))
            else:
                texts.append(part)
                length += len(part)
        return replace(self, text="".join(texts), images=tuple(images))

    def as_chat(self) -> dict[str, Any]:
        """The message in the shape of OpenAI's chat API, without its images."""
        fields = {"role": self.role, "content": self.text}
        if self.name is not None:
            fields["name"] = self.name
        return fields | _decode_object(self.extra) if self.extra else fields

    def size(self) -> int:
        """About how many bytes of memory the message holds."""
        urls = sum(len(image.json) + _OVERHEAD for image in self.images)
        return _OVERHEAD + urls + sum(map(sys.getsizeof, (self.text, self.name, self.extra)))


class System(Message, frozen=True):
    role = "system"


class Developer(System, frozen=True):
    role = "developer"


class User(Message, frozen=True, kw_only=True):
    role = "user"

    was_result: bool = False
    """Whether this message replaces a tool result that the template cannot render."""


class Assistant(Message, frozen=True, kw_only=True):
    role = "assistant"

    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    ends_prefix: bool = False
    """Whether a `Prefix` ends with this message.

    The text rendered up to there is discarded, so no later content may be moved into that part.
    """

    def as_chat(self) -> dict[str, Any]:
        fields = super().as_chat()
        if self.reasoning:
            fields["reasoning_content"] = self.reasoning
        if self.calls:
            fields["tool_calls"] = [call.as_chat() for call in self.calls]
        return fields

    def size(self) -> int:
        calls = sum(sum(map(sys.getsizeof, (call, *astuple(call)))) for call in self.calls)
        return super().size() + sys.getsizeof(self.reasoning) + calls


class ToolResult(Message, frozen=True, kw_only=True):
    role = "tool"

    call_id: str = ""

    def as_chat(self) -> dict[str, Any]:
        return super().as_chat() | {"tool_call_id": self.call_id}

    def size(self) -> int:
        return super().size() + sys.getsizeof(self.call_id)


class Reference(Message, frozen=True, kw_only=True):
    """A placeholder for one part of an earlier reply, until an episode replaces it with that part."""

    role = "assistant"

    request_id: str = ""
    """Empty if the client's ID is none of ours."""
    part: tuple[str, int] = ("", 0)
    """The part's kind (`reasoning`, `content` or `call`) and its index among the reply's parts."""


BY_ROLE: dict[str, type[Message]] = {kind.role: kind for kind in (System, Developer, User, Assistant, ToolResult)}


def from_chat(fields: dict[str, Any], where: str) -> Message:
    """The inverse of `as_chat`, for fields that are known to be right. Their content may be texts and images."""
    rest = dict(fields)
    kind, content = BY_ROLE[rest.pop("role")], rest.pop("content")
    own: dict[str, Any] = {"name": rest.pop("name", None), "where": where}
    if kind is Assistant:
        own |= {"reasoning": rest.pop("reasoning_content", ""), "calls": tuple(map(_call, rest.pop("tool_calls", ())))}
    if kind is ToolResult:
        own["call_id"] = rest.pop("tool_call_id", "")
    if rest:
        own["extra"] = _as_text(rest)
    return kind(text=content, **own) if isinstance(content, str) else kind(**own).with_parts(content)


def _call(fields: dict[str, Any]) -> ToolCall:
    function = fields["function"]
    arguments = function["arguments"]
    call = ToolCall(
        fields.get("id", ""), function["name"], arguments if isinstance(arguments, str) else _as_text(arguments)
    )
    if list(fields) == ["id", "type", "function"] and list(function) == ["name", "arguments"]:
        return call
    return replace(call, given=_as_text(fields | {"function": function | {"arguments": None}}))


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def calls_of(message: Message) -> tuple[ToolCall, ...]:
    return message.calls if isinstance(message, Assistant) else ()


def start_of_reply(messages: Sequence[Message], index: int) -> int:
    """The index of the first in the run of assistant messages just before `index`. Such a run is one reply."""
    while index and isinstance(messages[index - 1], Assistant):
        index -= 1
    return index


def as_one_turn(parts: Sequence[Assistant]) -> Assistant:
    return Assistant(
        text="".join([part.text for part in parts if part.text]),
        reasoning="".join([part.reasoning for part in parts if part.reasoning]),
        calls=tuple([call for part in parts for call in part.calls]),
        where=parts[0].where,
    )


def parse_object(text: str) -> dict[str, Any] | None:
    """Returns None if the JSON is cut short, is not an object, or is too deep for a template to walk."""
    try:
        parsed = _decode_object(text)
    except (msgspec.DecodeError, RecursionError):
        return None
    return None if is_deeper(parsed, ARGUMENTS_DEPTH) else parsed


def join_texts(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    if None not in fields.values():
        return dict(fields)
    return {key: value for key, value in fields.items() if value is not None}
