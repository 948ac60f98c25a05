"""Arguments as in a Python call: `(key=1, other='text')`. JSON's literals are read too."""

import re
from json.encoder import encode_basestring

from ...declarations import Python
from ..call import Call
from ..scanner import Reading
from .json import encodable
from .literals import QUOTES, Literals, Send
from .printed import python_to_json
from .schema import ANY, Types, properties_of, to_json, types_of

_KEY = re.compile(rb"""[^\s=(),'"\[\]{}<>]{0,128}""")


def read(call: Call, body: Python, tail: tuple[bytes, ...]) -> Reading[bool]:
    reader = _Python(call, body)
    return (yield from call.scanner.expect(b"(")) and (yield from reader.items("{}", b")", reader.argument))


class _Python(Literals):
    def __init__(self, call: Call, body: Python) -> None:
        super().__init__(call)
        self._all_quoted = body.all_quoted
        self._awaited = set(properties_of(call.schema))

    def argument(self) -> Reading[bool]:
        scanner = self._scanner
        start = scanner.position
        key = yield from self._key()
        if not key:
            scanner.position = start
            return False
        self._awaited.discard(key)
        self._call.add(f"{encode_basestring(key)}: ")
        yield from scanner.skip()
        if self._all_quoted and (yield from scanner.peek(*QUOTES)) == b'"':
            return (yield from self._printed(types_of(self._call.schema, key)))
        return (yield from self.value())

    def value(self) -> Reading[bool]:
        opener = yield from self._scanner.take(b"{", b"[", b"(", *QUOTES)
        if opener == b"{":
            return (yield from self.items("{}", b"}", self._member))
        if opener in (b"[", b"("):
            return (yield from self.items("[]", b"]" if opener == b"[" else b")", self.value))
        return (yield from self.escaped_string(opener) if opener else self.word())

    def _key(self) -> Reading[str]:
        """Read a key and its equals sign."""
        key = yield from self._scanner.ahead(_KEY)
        self._scanner.position += len(key)
        return key.decode(errors="replace") if (yield from self._scanner.expect(b"=")) else ""

    def _member(self) -> Reading[bool]:
        scanner = self._scanner
        quote = yield from scanner.take(*QUOTES)
        if not quote or not (yield from self.escaped_string(quote)) or not (yield from scanner.expect(b":")):
            return False
        self._call.add(": ")
        yield from scanner.skip()
        return (yield from self.value())

    def _printed(self, types: Types) -> Reading[bool]:
        """Read a quoted value. A string streams, and any other type is held until it can be converted."""
        scanner, call = self._scanner, self._call
        scanner.position += 1
        if "string" in types or types == ANY:
            call.add('"')
            whole = yield from self._between_quotes(self.send_unescaped)
            call.add('"' if whole else "")
            return whole
        start = scanner.position
        parts: list[str] = []
        if not (yield from self._between_quotes(lambda text, _: parts.append(text))):
            return False
        spelled = to_json("".join(parts), types)
        if spelled.startswith('"'):  # the escapes may belong to the strings within it
            raw = scanner.text_since(start)[:-1]
            spelled = python_to_json("".join(parts)) or python_to_json(raw) or encodable(spelled)
        call.add(spelled)
        return True

    def _between_quotes(self, send: Send) -> Reading[bool]:
        """Read a string with Python's escapes, until a raw newline or quote inside it shows that nothing is escaped."""
        scanner = self._scanner
        is_raw = has_escapes = False
        while marker := (yield from self.text_until(b'"', *() if is_raw else (b"\\", b"\n"), send=send)):
            if marker == b"\\":
                has_escapes = True
                yield from self.escape(send)
                continue
            if marker == b'"' and (yield from scanner.look(self._closes(is_raw=is_raw))):
                scanner.position += 1
                return True
            if has_escapes:
                self._call.refuse("a string has both escapes and what should have been escaped")
            is_raw = True
            scanner.position += 1
            send(marker.decode(), scanner.position)
        return False

    def _closes(self, *, is_raw: bool) -> Reading[bool]:
        """Whether what follows this quote is the next argument, or the call's end."""
        scanner = self._scanner
        scanner.position += 1
        yield from scanner.skip()
        has_comma = yield from scanner.take(b",")
        yield from scanner.skip()
        if not (yield from scanner.take(b")")):
            key = (yield from self._key()) if has_comma else ""
            return key in self._awaited or (not is_raw and (bool(key) or scanner.exhausted))
        yield from scanner.skip()
        if not (yield from scanner.take(b",")):
            return bool((yield from scanner.peek(b"]", *self._call.ends))) or scanner.exhausted
        yield from scanner.skip()
        name = yield from scanner.ahead(_KEY)
        return not is_raw or name.decode(errors="replace") in self._call.schemas
