"""Arguments as one JSON object, passed on as the model's own bytes."""

import json
import re
from typing import Any, NoReturn

from ...formats import Json
from ..call import Call
from ..scanner import Reading

INVALID = object()

_DEPTH = {b"{": 1, b"[": 1, b"}": -1, b"]": -1}
_UNFINISHED_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{0,3})?$")


def load(text: str) -> Any:
    """The value of strict JSON, or `INVALID`."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return INVALID


def read(call: Call, body: Json, tail: tuple[bytes, ...]) -> Reading[bool]:
    return read_arguments(call, tail)


def read_arguments(call: Call, tail: tuple[bytes, ...]) -> Reading[bool]:
    """A body that is only the arguments."""
    scanner = call.scanner
    yield from scanner.skip()
    if (yield from scanner.peek(*call.closers)) or any(map(scanner.stopped_on, tail)):
        call.add("{}")
        return True
    return (yield from read_object(call, ()))


def read_object(call: Call, delimiters: tuple[bytes, ...]) -> Reading[bool]:
    scanner = call.scanner
    start = scanner.position
    stream = bool((yield from scanner.peek(b"{")))
    whole = yield from read_value(call, delimiters, stream=stream)
    if stream:
        call.valid = whole and load(scanner.text_since(start)) is not INVALID
    elif whole:
        send_whole(call, scanner.text_since(start))
    else:
        text = scanner.text_since(start)
        unquoted = load(text + '"')
        if not isinstance(unquoted, str):
            unquoted = load(_UNFINISHED_ESCAPE.sub("", text) + '"')
        call.add(encodable(unquoted) if isinstance(unquoted, str) else text)
    return whole


def send_whole(call: Call, text: str) -> None:
    value = load(text)
    if value is None or value == "":
        text, value = "{}", {}
    elif isinstance(value, str):
        text, value = encodable(value), load(value)
    call.valid = isinstance(value, dict)
    call.add(text)


def read_value(call: Call, delimiters: tuple[bytes, ...], *, stream: bool) -> Reading[bool]:
    """Move past one value, by its brackets and quotes alone. A bare word runs up to one of `delimiters`."""
    scanner = call.scanner
    if (yield from scanner.peek(b"{", b"[", b'"', *call.closers)) not in (b"{", b"[", b'"'):
        return bool((yield from scanner.until(*delimiters, *call.closers)))
    outside = scanner.markers(b'"', *_DEPTH, *call.closers)
    inside = scanner.markers(b'"', b'\\"', b"\\\\", *call.fences)
    sent, depth, quoted = scanner.position, 0, False
    while True:
        while (marker := scanner.find(inside if quoted else outside)) is None:
            if stream:
                text, sent = call.decode(sent, scanner.position, last=False)
                call.add(text, sent)
            yield
        broken = not marker or marker in call.closers
        if not broken:
            scanner.position += len(marker)
            quoted ^= marker == b'"'
            depth += _DEPTH.get(marker, 0)
        if broken or not (quoted or depth):
            if stream:
                call.add(scanner.text_since(sent))
            return not broken


def encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
