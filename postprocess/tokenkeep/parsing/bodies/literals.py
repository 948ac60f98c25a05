"""What the readers of Python's and Gemma's literals share. Both are passed on as JSON, as they are read."""

import re
from collections.abc import Callable
from json.encoder import encode_basestring

from ...marks import Rest
from ..call import Call
from ..scanner import Reading
from .json import INVALID, encodable, load
from .schema import PYTHON_WORDS

Send = Callable[[str, int], None]

MOST_DEPTH = 64
"""The deepest nesting allowed. It is bounded because every token passes through one generator per level."""

QUOTES = (b'"""', b"'''", b'"', b"'")

_WORD = re.compile(rb"[-+.\w]*")
_ESCAPE = re.compile(rb"\\(?:x[0-9a-fA-F]{0,2}|u[0-9a-fA-F]{0,4}|U[0-9a-fA-F]{0,8}|[0-7]{1,3}|[\n\\'\"abfnrtv])?")
_LETTERS = {"\n": "", "a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_DIGITS = {"x": 2, "u": 4, "U": 8}


class Literals:
    """Each method returns whether it reached its value's proper end. If not, the JSON is left open."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._scanner = call.scanner
        self._depth = 0

    def items(self, brackets: str, closer: bytes, read_item: Callable[[], Reading[bool]]) -> Reading[bool]:
        """Read the items after an opening bracket, and emit them as JSON between `brackets`, with no trailing comma."""
        scanner, call = self._scanner, self._call
        self._depth += 1
        call.add(brackets[0])
        comma = ""
        while True:
            yield from scanner.skip()
            if (yield from scanner.take(closer)):
                self._depth -= 1
                call.add(brackets[1])
                return True
            if self._depth > MOST_DEPTH or scanner.exhausted:
                return False
            call.add(comma)
            if not (yield from read_item()):
                return False
            yield from scanner.skip()
            if (yield from scanner.take(b",")):
                call.add("")
            elif not (yield from scanner.peek(closer)):
                return False
            comma = ", "

    def word(self) -> Reading[bool]:
        if spelled := (yield from self.take_word()):
            self._call.add(spelled)
        return bool(spelled)

    def take_word(self) -> Reading[str]:
        """Read a number, boolean or null as JSON.

        Returns "" for anything else, or if the output may have cut it short.
        """
        scanner = self._scanner
        start = scanner.position
        yield from scanner.skip(_WORD)
        text = scanner.text_since(start)
        spelled = PYTHON_WORDS.get(text, text)
        if scanner.exhausted or load(spelled) is INVALID:
            scanner.position = start
            return ""
        return spelled

    def escaped_string(self, quote: bytes, *foreign: bytes) -> Reading[bool]:
        """Read a string with Python's escapes, after its opening quote. Any literal in `foreign` makes it invalid."""
        self._call.add('"')
        while (marker := (yield from self.text_until(quote, b"\\", *foreign, send=self.send_unescaped))) == b"\\":
            yield from self.escape(self.send_unescaped)
        if marker == quote:
            self._scanner.position += len(quote)
            self._call.add('"')
        return marker == quote

    def escape(self, send: Send) -> Reading[None]:
        written = (yield from self._scanner.ahead(_ESCAPE)).decode()
        self._scanner.position += len(written)
        send(_unescaped(written), self._scanner.position)

    def text_until(self, *markers: bytes, send: Send) -> Reading[bytes]:
        """Send a string's text up to one of `markers`, and return that marker. It is empty if the call ends first."""
        scanner, call = self._scanner, self._call
        edges, sent = call.edges, scanner.position
        sought = scanner.markers(*markers, *edges.closers, *edges.fences)
        while True:
            marker = scanner.find(sought)
            text, sent = call.decode(sent, scanner.position, last=marker is not None)
            send(text, sent)
            if marker is None:
                if send in (self.send_text, self.send_unescaped):
                    call.rest(Rest("string", sought.waking))
                yield
            elif marker in markers:
                return marker
            elif marker not in edges.closers or (yield from scanner.look(call.is_over())):
                return b""
            else:  # the closer is part of the string, as when the model writes a file that contains one
                scanner.position += len(marker)

    def send_text(self, text: str, end: int) -> None:
        self._call.add(encode_basestring(text)[1:-1], end)

    def send_unescaped(self, text: str, end: int) -> None:
        self._call.add(encodable(encode_basestring(text)[1:-1]), end)


def _unescaped(written: str) -> str:
    """As in Python, an escape that means nothing stands for itself."""
    kind = written[1:2]
    if kind.isdigit():
        return chr(int(written[1:], 8))
    if kind in _DIGITS:
        is_whole = len(written) == 2 + _DIGITS[kind] and int(written[2:], 16) <= 0x10FFFF
        return chr(int(written[2:], 16)) if is_whole else written
    return _LETTERS.get(kind, kind or written)
