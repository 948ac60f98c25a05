"""Arguments as tags within tags, each named for its key. Leaves are raw, so only the schema tells their types."""

import re
from json.encoder import encode_basestring
from typing import Any

from ...declarations import NestedTags
from ..call import Call, damaged
from ..scanner import Reading
from .literals import MOST_DEPTH
from .schema import ANY, Types, items_of, may_be_typed, member_of, to_json, types_in

_NAME = re.compile(rb"[^<>\n]{0,128}")
_ITEM = b"item"


def read(call: Call, body: NestedTags, tail: tuple[bytes, ...]) -> Reading[bool]:
    scanner = call.scanner
    call.add("{")
    if not (yield from _Nested(call, body).children(call.schema, is_array=False, depth=0)):
        return False
    # Without the tail, the arguments are complete only if the model ended the call, and not if the token limit did.
    if not (yield from scanner.peek(tail[0])) and not scanner.stopped_on(tail[0]):
        is_over = scanner.at_eos or (yield from scanner.peek(*call.ends))
        if not is_over or not call.repair(damaged(tail[0])):
            return False
    call.add("}")
    return True


class _Nested:
    """Each method returns whether it reached its proper end. If not, the JSON is left open."""

    def __init__(self, call: Call, body: NestedTags) -> None:
        self._call = call
        self._scanner = call.scanner
        self._opener, self._closer = f"{body.prefix}<".encode(), f"{body.prefix}</".encode()

    def children(self, schema: Any, *, is_array: bool, depth: int) -> Reading[bool]:
        """Read child elements until something other than an opening tag comes."""
        scanner, call = self._scanner, self._call
        comma = ""
        while True:
            yield from scanner.skip()
            start = scanner.position
            if (name := (yield from self._opening_tag())) is None:
                scanner.position = start
                return True
            if depth > MOST_DEPTH or (is_array and name != _ITEM):
                return False
            key = name.decode(errors="replace")
            call.add(comma if is_array else f"{comma}{encode_basestring(key)}: ")
            own = items_of(schema, call.schema) if is_array else member_of(schema, key, call.schema)
            if not (yield from self._value(name, own, depth + 1, is_item=is_array)):
                return False
            comma = ", "

    def _opening_tag(self) -> Reading[bytes | None]:
        scanner = self._scanner
        if (yield from scanner.take(self._opener, self._closer, *self._call.ends)) != self._opener:
            return None
        name = yield from scanner.ahead(_NAME)
        scanner.position += len(name)
        return name if name and (yield from scanner.take(b">")) else None

    def _value(self, name: bytes, schema: Any, depth: int, *, is_item: bool) -> Reading[bool]:
        scanner, call = self._scanner, self._call
        types, closer = types_in(schema, call.schema), self._closer + name + b">"
        first = yield from scanner.look(self._first_child(types))
        if first is None:
            return (yield from self._leaf(closer, types, is_item=is_item))
        is_array = first == _ITEM and ("array" in types or "object" not in types)
        call.add("[" if is_array else "{")
        if not (yield from self.children(schema, is_array=is_array, depth=depth)):
            return False
        if not (yield from scanner.take(closer)):
            return False
        call.add("]" if is_array else "}")
        return True

    def _first_child(self, types: Types) -> Reading[bytes | None]:
        if "string" not in types:  # else white space is the value's own
            yield from self._scanner.skip()
        return (yield from self._opening_tag())

    def _leaf(self, closer: bytes, types: Types, *, is_item: bool) -> Reading[bool]:
        """Read a value with no children. It is held while it may be something other than a string, and then streams."""
        scanner, call = self._scanner, self._call
        markers = scanner.markers(closer, *call.edges.closers, *call.edges.fences)
        start = sent = scanner.position
        quoted = False
        while True:
            marker = scanner.find(markers)
            if (
                not quoted
                and scanner.position > start
                and not may_be_typed(scanner.data, start, scanner.position, types)
            ):
                quoted = True
                call.add('"', sent)
            if quoted:
                text, sent = call.decode(sent, scanner.position, last=marker is not None)
                call.add(encode_basestring(text)[1:-1], sent)
            if marker is None:
                yield
                continue
            if not marker or marker in call.edges.fences:
                return False
            if marker == closer and (yield from scanner.look(self._may_end(closer))):
                break
            if marker != closer and (yield from scanner.look(call.is_over())):
                return False
            scanner.position += len(marker)  # the closer is part of the value, as in a file that contains one
        text = scanner.text_since(start)
        scanner.position += len(closer)
        call.add('"' if quoted else to_json(text, types) if text else _empty(types, is_item=is_item))
        return True

    def _may_end(self, closer: bytes) -> Reading[bool]:
        scanner = self._scanner
        scanner.position += len(closer)
        yield from scanner.skip()
        following = self._opener, *self._call.edges.fences
        return bool((yield from scanner.peek(*following))) or any(map(scanner.ends_inside, following))


def _empty(types: Types, *, is_item: bool) -> str:
    """The JSON for an empty element. Without a type, only an item is null, since templates omit null members."""
    if types == ANY:
        return "null" if is_item else '""'
    for kind, spelled in ("string", '""'), ("array", "[]"), ("object", "{}"):
        if kind in types:
            return spelled
    return "null"
