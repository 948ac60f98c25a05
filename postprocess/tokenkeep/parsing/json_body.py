"""Call bodies that are JSON. The arguments are passed on as the model's own bytes.

Each reader returns whether the body reached its proper end.
"""

import json
import re
from typing import Any, NoReturn

from .call import Call
from .scanner import Reading

INVALID = object()

_DEPTH = {b"{": 1, b"[": 1, b"}": -1, b"]": -1}
_COMMAS = re.compile(rb"[\s,]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_UNFINISHED_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{0,3})?$")


def load(text: str) -> Any:
    """The value of strict JSON, or `INVALID`."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return INVALID


def read_arguments(call: Call, tail: tuple[bytes, ...]) -> Reading[bool]:
    """A body that is only the arguments."""
    scanner = call.scanner
    yield from scanner.skip()
    if (yield from scanner.peek(*call.closers)) or any(map(scanner.stopped_on, tail)):
        call.add("{}")
        return True
    return (yield from _arguments(call, ()))


def read_envelope(call: Call, *, offered_only: bool = False) -> Reading[bool]:
    """An object with the name and the arguments, in either order."""
    scanner = call.scanner
    if not (yield from scanner.expect(b"{")):
        return False
    early: str | None = None  # arguments that came before the name
    sent = skipped = False
    while True:
        after_member = scanner.position
        yield from scanner.skip(_COMMAS)
        if (yield from scanner.take(b"}")):
            if call.name is not None and not sent:
                call.valid = not skipped  # the arguments may be under a key that we do not know
                call.add("{}")
            return True
        key = yield from _string(call)
        if key is None or not (yield from scanner.expect(b":")):
            # A missing brace takes nothing away from arguments that are complete.
            if sent and not (yield from scanner.at_end()):
                scanner.position = after_member
            return sent
        skipped |= key not in ("name", "id", "type", *_ARGUMENT_KEYS)
        yield from scanner.skip()
        start = scanner.position
        if key == "name" and call.name is None:
            name = yield from _string(call)
            if not name or (offered_only and name not in call.schemas):
                return False
            call.open(name)
            if sent := early is not None:
                _send_whole(call, early or "")
        elif key in _ARGUMENT_KEYS and call.name is not None and not sent:
            if not (sent := (yield from _arguments(call, (b",", b"}")))):
                return False
        elif offered_only and call.name is None and key not in (*_ARGUMENT_KEYS, "type"):
            return False  # an ordinary JSON answer, which should not have to wait
        elif not (yield from _value(call, (b",", b"}"), stream=False)):
            return sent and scanner.exhausted
        elif key in _ARGUMENT_KEYS and early is None:
            early = scanner.text_since(start)


def _arguments(call: Call, delimiters: tuple[bytes, ...]) -> Reading[bool]:
    scanner = call.scanner
    start = scanner.position
    stream = bool((yield from scanner.peek(b"{")))
    whole = yield from _value(call, delimiters, stream=stream)
    if stream:
        call.valid = whole and load(scanner.text_since(start)) is not INVALID
    elif whole:
        _send_whole(call, scanner.text_since(start))
    else:
        text = scanner.text_since(start)
        unquoted = load(text + '"')
        if not isinstance(unquoted, str):
            unquoted = load(_UNFINISHED_ESCAPE.sub("", text) + '"')
        call.add(_encodable(unquoted) if isinstance(unquoted, str) else text)
    return whole


def _send_whole(call: Call, text: str) -> None:
    value = load(text)
    if value is None or value == "":
        text, value = "{}", {}
    elif isinstance(value, str):
        text, value = _encodable(value), load(value)
    call.valid = isinstance(value, dict)
    call.add(text)


def _string(call: Call) -> Reading[str | None]:
    start = call.scanner.position
    if not (yield from call.scanner.peek(b'"')) or not (yield from _value(call, (), stream=False)):
        return None
    value = load(call.scanner.text_since(start))
    return _encodable(value) if isinstance(value, str) else None


def _value(call: Call, delimiters: tuple[bytes, ...], *, stream: bool) -> Reading[bool]:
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


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
