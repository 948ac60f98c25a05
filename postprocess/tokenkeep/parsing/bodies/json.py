"""Arguments as one JSON object, passed on as the model's own bytes."""

import json
import re
from typing import Any, NoReturn

from ...declarations import Json
from ...marks import Rest
from ..call import Call
from ..scanner import Reading
from .printed import python_to_json

INVALID = object()

_DEPTH = {b"{": 1, b"[": 1, b"}": -1, b"]": -1}
_MAY_END_STRING = rb'(?<!\\)"|\\\\|\\\Z'  # a bare quote, or backslashes that leave the next quote in doubt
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
    if (yield from scanner.peek(*call.ends)) or any(map(scanner.stopped_on, tail)):
        call.add("{}")
        return True
    return (yield from read_object(call, ()))


def read_object(call: Call, delimiters: tuple[bytes, ...]) -> Reading[bool]:
    scanner = call.scanner
    start = scanner.position
    stream = bool((yield from scanner.peek(b"{")))
    if stream and call.repairs and (yield from scanner.look(scanner.expect(b"{", b"'"))):
        return (yield from _read_python(call))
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


def _read_python(call: Call) -> Reading[bool]:
    start = call.scanner.position
    whole = yield from read_value(call, (), stream=False, quotes=(b'"', b"'"))
    text = call.scanner.text_since(start)
    spelled = python_to_json(text) if whole else None
    call.valid = spelled is not None and call.repair("its arguments are a Python literal")
    call.add(spelled or text)
    return whole


def send_whole(call: Call, text: str) -> None:
    value = load(text)
    if value is None or value == "":
        text, value = "{}", {}
    elif isinstance(value, str):
        text, value = encodable(value), load(value)
    call.valid = isinstance(value, dict)
    call.add(text)


def read_value(
    call: Call, delimiters: tuple[bytes, ...], *, stream: bool, quotes: tuple[bytes, ...] = (b'"',)
) -> Reading[bool]:
    """Move past one value, by its brackets and quotes alone. A bare word runs up to one of `delimiters`."""
    scanner = call.scanner
    if (yield from scanner.peek(b"{", b"[", b'"', *call.ends)) not in (b"{", b"[", b'"'):
        return bool((yield from scanner.until(*delimiters, *call.ends)))
    edges = call.edges
    outside = scanner.markers(*quotes, *_DEPTH, *call.ends)
    inside = scanner.markers(*quotes, *(b"\\" + each for each in (*quotes, b"\\")), *edges.closers, *edges.fences)
    in_string = Rest("json", _MAY_END_STRING + b"|" + scanner.markers(*edges.closers, *edges.fences).waking)
    sent, depth, quote = scanner.position, 0, b""
    while True:
        while (marker := scanner.find(inside if quote else outside)) is None:
            if stream:
                text, sent = call.decode(sent, scanner.position, last=False)
                call.add(text, sent)
                if quote:
                    call.rest(in_string)
            yield
        broken = not marker or marker in call.ends
        if quote and marker in edges.closers:  # a string may contain a closer, as when the model writes a file
            broken = yield from scanner.look(call.is_over())
        if not broken:
            scanner.position += len(marker)
            depth += _DEPTH.get(marker, 0)
            if marker == quote:
                quote = b""
            elif marker in quotes and not quote:
                quote = marker
        if broken or not (quote or depth):
            if stream:
                call.add(scanner.text_since(sent))
            return not broken


def encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
