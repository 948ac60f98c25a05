"""Arguments as Gemma writes them: `{key:1,other:<|"|>raw text<|"|>}`."""

from json.encoder import encode_basestring

from ...declarations import Braces
from ..call import Call
from ..scanner import Reading
from .literals import Literals


def read(call: Call, body: Braces, tail: tuple[bytes, ...]) -> Reading[bool]:
    yield from call.scanner.skip()
    if (yield from call.scanner.peek(*call.ends)):
        call.add("{}")
        return True
    return bool((yield from call.scanner.peek(b"{"))) and (yield from _Braces(call, body).value())


class _Braces(Literals):
    def __init__(self, call: Call, body: Braces) -> None:
        super().__init__(call)
        self._quote = body.quote.encode()

    def value(self) -> Reading[bool]:
        opener = yield from self._scanner.take(b"{", b"[", self._quote)
        if opener == b"{":
            return (yield from self.items("{}", b"}", self._member))
        if opener == b"[":
            return (yield from self.items("[]", b"]", self.value))
        return (yield from self._string() if opener else self.word())

    def _string(self) -> Reading[bool]:
        self._call.add('"')
        if not (yield from self.text_until(self._quote, send=self.send_text)):
            return False
        self._scanner.position += len(self._quote)
        self._call.add('"')
        return True

    def _member(self) -> Reading[bool]:
        scanner, call = self._scanner, self._call
        if (yield from scanner.take(self._quote)):
            if not (yield from self._string()) or not (yield from scanner.expect(b":")):
                return False
            call.add(": ")
        else:
            start = scanner.position
            found = yield from scanner.until(b":", b",", b"{", b"}", b"\n", self._quote, *call.ends)
            key = scanner.text_since(start).strip()
            if found != b":" or '"' in key:
                return False
            scanner.position += 1
            call.add(f"{encode_basestring(key)}: ")
        yield from scanner.skip()
        return (yield from self.value())
