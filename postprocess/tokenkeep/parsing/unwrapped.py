"""Telling a call that lacks its opener from text."""

from collections.abc import Mapping
from typing import Any

from ..declarations import Calls, Json, literals
from .bodies.envelope import argument_keys, envelope_of, read_envelope
from .bodies.json import load, read_value
from .call import Call, Edges
from .garbled import take_garbled
from .heads import Heads
from .pen import Pen
from .scanner import Reading, Scanner

_CODE_FENCE = b"```"
_LOOK_BACK = 64


class Unwrapped:
    """Detects a call without its opener.

    It begins with the next literal or, if there is none, with its name or JSON.
    """

    def __init__(self, scanner: Scanner, pen: Pen, calls: Calls, schemas: Mapping[str, Any], edges: Edges) -> None:
        self._scanner = scanner
        self._pen = pen
        self._format = calls
        self._schemas = schemas
        self._edges = edges
        self._heads = Heads(scanner, calls, schemas)
        self._stump = calls.opener.decode()[:2].encode()  # how a garbled opener begins
        self._json = (b"{",) if calls.body.holds_name else (b"[",) if calls.array else ()
        self._is_keyed = isinstance(calls.body, Json) and calls.head[:1] == ("{",)
        """Whether the tool's name is a JSON key, as in `{"search": {...}}`."""
        names = () if calls.inner_opener or calls.body.holds_name else (name.encode() for name in schemas if name)
        self.line_starts = () if calls.is_list else (self._stump, *self._json, *names)
        """These beginnings of a call are common in prose, so they count only at the start of a line."""
        self._text_start = self._counted = self._fences = 0
        self._tried = 0

    def text_starts(self) -> None:
        """Note that text starts here, at the start of the answer or after a call."""
        self._text_start = self._counted = self._scanner.position
        self._fences = 0

    def begins(self) -> Reading[bool]:
        """Whether a call begins here."""
        scanner = self._scanner
        start = scanner.position
        marker = yield from scanner.peek(*self._format.inner_opener, *self.line_starts)
        if not marker or start < self._tried or not self._is_in_place(marker):
            return False
        found = yield from self._read_evidence(marker)
        # JSON can be long, and trying again from each of its lines would be quadratic.
        if not found and (marker in self._json or self._format.body.holds_name or self._is_keyed):
            self._tried = scanner.position
        scanner.position = start
        return found

    def _is_in_place(self, marker: bytes) -> bool:
        scanner = self._scanner
        start = scanner.position
        stands_apart = start == self._text_start or scanner.starts_line() or scanner.has_added_token(len(marker))
        if not stands_apart and not self._format.bare:
            return False
        self._fences += scanner.data.count(_CODE_FENCE, self._counted, start)
        self._counted = start
        if self._fences % 2:
            return False  # inside a code fence, a call is only an example
        # An opener that ordinary tokens spell is text, and so is what it opens.
        before = scanner.data[max(self._text_start, start - _LOOK_BACK) : start]
        return not before.rstrip().endswith(self._format.opener)

    def _read_evidence(self, marker: bytes) -> Reading[bool]:
        scanner, calls = self._scanner, self._format
        if calls.is_list:
            return (yield from self._offered_item())
        if marker in self._json:
            yield from scanner.take(b"[")
            return (yield from self._whole_envelope())
        if marker == self._stump and calls.body.holds_name:
            return (yield from take_garbled(scanner, calls.opener)) and (yield from self._whole_envelope())
        if marker not in calls.inner_opener:
            sign = take_garbled(scanner, calls.opener) if marker == self._stump else self._marker_follows(marker)
            if not (yield from scanner.look(sign)):
                return False
        return (yield from self._heads.read_garbled()) is not None

    def _offered_item(self) -> Reading[bool]:
        scanner, calls = self._scanner, self._format
        start = scanner.position
        if not (yield from scanner.expect(*literals((*calls.section_open, *calls.head))[1:])):
            return False
        if calls.body.holds_name:
            return (yield from self._whole_envelope())
        yield from scanner.skip()
        after_name = (*literals(calls.separator), *calls.body.markers, b"{")[0]
        if not (yield from scanner.take(*(name.encode() + after_name for name in self._schemas))):
            return False
        if not self._is_keyed:
            return True
        # A JSON answer may have a tool's name as its key too. It is a call only if the key's value is an object and no
        # text follows the JSON.
        if not (yield from scanner.expect(b":", b"{")):
            return False
        scanner.position = start
        if not (yield from read_value(self._draft(), (), stream=False)):
            return False
        yield from scanner.skip()
        return bool((yield from scanner.peek(b"{", *self._edges.closers))) or scanner.at_eos

    def _draft(self) -> Call:
        return Call(self._scanner, self._pen.draft(), self._schemas, self._edges, repairs=False)

    def _marker_follows(self, name: bytes) -> Reading[bool]:
        """Whether one of the format's markers follows the name. A name alone is an ordinary word."""
        scanner, calls = self._scanner, self._format
        scanner.position += len(name)
        yield from scanner.skip()
        markers = (*literals((*calls.separator, calls.id_marker, *calls.tail)), *calls.body.markers[:1])
        return bool((yield from scanner.peek(*markers)))

    def _whole_envelope(self) -> Reading[bool]:
        """JSON may be an answer or an example. It is a call only if it is whole, and no text follows it."""
        scanner, declared = self._scanner, envelope_of(self._format)
        yield from scanner.skip()
        call = self._draft()
        if not (yield from read_envelope(call, declared, offered_only=True)) or call.name is None or not call.valid:
            return False
        envelope = load(scanner.text_since(call.start))
        yield from scanner.skip()
        if (yield from scanner.peek(*self._edges.closers)):
            return True
        if not isinstance(envelope, dict) or envelope.keys().isdisjoint(argument_keys(declared)):
            return False
        following = (b",", b"]") if self._format.array or self._format.is_list else (b"{", *self._edges.openers)
        return bool((yield from scanner.peek(*following))) or scanner.at_eos
