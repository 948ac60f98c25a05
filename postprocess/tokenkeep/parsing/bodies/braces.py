"""Arguments as Gemma writes them: `{key:1,other:<|"|>raw text<|"|>}`."""

import re
from functools import partial
from json.encoder import encode_basestring
from typing import Any

from ...declarations import Braces
from ..call import Call
from ..scanner import Reading
from .literals import QUOTES, Literals
from .lone_quote import LoneQuote
from .schema import ANY, STRING, Types, items_of, member_of, properties_of, types_in

_ROUND = "round brackets stand for its own"
_QUOTED_KEY = re.compile(rb""""[^"<\\\n]{0,128}"?|'[^'<\\\n]{0,128}'?""")


def read(call: Call, body: Braces, tail: tuple[bytes, ...]) -> Reading[bool]:
    scanner, reader = call.scanner, _Braces(call, body)
    yield from scanner.skip()
    if (yield from scanner.peek(*call.ends)):
        call.add("{}")
        return True
    opener = yield from scanner.take(b"{", b"(")
    if opener == b"{":
        return (yield from reader.members(call.schema, b"}"))
    if not opener or not call.repair(_ROUND):
        return False
    if (yield from scanner.expect(b"{")):
        return (yield from reader.members(call.schema, b"}")) and (yield from scanner.expect(b")"))
    return (yield from reader.members(call.schema, b")"))


class _Braces(Literals):
    def __init__(self, call: Call, body: Braces) -> None:
        super().__init__(call)
        self._quote = body.quote.encode()
        self._lone_quote = LoneQuote(call, self._quote)

    def members(self, schema: Any, closer: bytes) -> Reading[bool]:
        return self.items("{}", closer, partial(self._member, schema))

    def _list(self, schema: Any, closer: bytes) -> Reading[bool]:
        return self.items("[]", closer, partial(self._value, items_of(schema, self._call.schema)))

    def _value(self, schema: Any) -> Reading[bool]:
        scanner, call = self._scanner, self._call
        if (yield from scanner.take(self._quote)):
            return (yield from self._string())
        types = types_in(schema, call.schema)
        if (yield from scanner.look(self._lacks_first_quote(types))):
            return call.repair(f"a string lacks its first {self._quote.decode()}") and (yield from self._string())
        opener = yield from scanner.take(b"{", b"[", b"(", *QUOTES)
        if opener == b"{":
            return (yield from self.members(schema, b"}"))
        if opener == b"[":
            return (yield from self._list(schema, b"]"))
        if opener == b"(":  # only the schema can say whether round brackets are a list or an object
            if ("array" in types) == ("object" in types) or not call.repair(_ROUND):
                return False
            return (yield from self._list(schema, b")") if "array" in types else self.members(schema, b")"))
        if opener:
            return call.repair("a string is in plain quotes") and (yield from self.escaped_string(opener, self._quote))
        return (yield from self.word())

    def _lacks_first_quote(self, types: Types) -> Reading[bool]:
        if "string" not in types and types != ANY:
            return False
        if types != STRING and (yield from self._scanner.look(self._is_other_value())):
            return False
        return (yield from self._lone_quote.closes_string(nested=self._depth > 1))

    def _is_other_value(self) -> Reading[bool]:
        scanner = self._scanner
        if (yield from scanner.peek(b"{", b"[")):
            return True
        if not (yield from self.take_word()):
            return False
        yield from scanner.skip()
        return bool((yield from scanner.peek(b",", b"}", b"]", b")")))

    def _string(self) -> Reading[bool]:
        self._call.add('"')
        if not (yield from self.text_until(self._quote, send=self.send_text)):
            return False
        self._scanner.position += len(self._quote)
        self._call.add('"')
        return True

    def _member(self, schema: Any) -> Reading[bool]:
        scanner, call = self._scanner, self._call
        if (key := (yield from self._key(schema))) is None:
            return False
        yield from scanner.skip()
        sign = yield from scanner.take(b":", b"=")
        if not sign or (sign == b"=" and not call.repair("= stands for :")):
            return False
        call.add(f"{encode_basestring(key)}: ")
        yield from scanner.skip()
        return (yield from self._value(member_of(schema, key, call.schema)))

    def _key(self, schema: Any) -> Reading[str | None]:
        scanner = self._scanner
        if (yield from scanner.take(self._quote)):
            parts: list[str] = []
            yield from self.text_until(self._quote, send=lambda text, _: parts.append(text))
            return "".join(parts) if (yield from scanner.take(self._quote)) else None
        quoted = yield from scanner.ahead(_QUOTED_KEY)
        if len(quoted) > 1 and quoted[0] == quoted[-1]:
            scanner.position += len(quoted)
            return quoted[1:-1].decode(errors="replace") if self._call.repair("a key is in plain quotes") else None
        return (yield from self._bare_key(schema))

    def _bare_key(self, schema: Any) -> Reading[str | None]:
        scanner = self._scanner
        start = scanner.position
        yield from scanner.until(b":", b",", b"{", b"}", b"\n", self._quote, *self._call.ends)
        key = scanner.text_since(start).strip()
        if key.find("=") > 0 and not (yield from scanner.look(self._is_whole_key(key, schema))):
            scanner.position = scanner.data.index(b"=", start)
            key = scanner.text_since(start).strip()
        return None if '"' in key else key

    def _is_whole_key(self, key: str, schema: Any) -> Reading[bool]:
        """Whether an equals sign is part of the key, rather than a mistaken colon as in `url=http://a`."""
        scanner, declared = self._scanner, properties_of(schema, self._call.schema)
        if not (yield from scanner.take(b":")):
            return False
        if key in declared:
            return True
        if key.partition("=")[0].strip() in declared or '"' in key or key.count("'") % 2:
            return False
        yield from scanner.skip()
        return bool((yield from scanner.peek(self._quote))) or (yield from self._is_other_value())
