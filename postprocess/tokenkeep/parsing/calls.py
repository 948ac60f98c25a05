"""The frame around calls: sections, heads, names and tails. The bodies have files of their own."""

import re
from collections.abc import Sequence
from typing import Any

from ..events import Notice
from ..formats import Calls, literals
from ..marks import Run
from .bodies import READERS
from .bodies.envelope import read_envelope
from .call import Call, schemas_of
from .pen import Pen
from .scanner import Reading, Scanner

_NAME = re.compile(rb'[^\n<>"`\[\]{}]*')
_SEPARATORS = re.compile(rb"[\s;,]*")


class CallReader:
    """Reads calls in one format. Given a `reasoning_closer`, it reads none past that, and gives up at a broken one."""

    def __init__(
        self, scanner: Scanner, pen: Pen, calls: Calls, tools: Sequence[dict[str, Any]], reasoning_closer: bytes = b""
    ) -> None:
        self._scanner = scanner
        self._pen = pen
        self._format = calls
        self._schemas = schemas_of(tools)
        self._head, self._tail = literals(calls.head), literals(calls.tail)
        self._section_close = literals(calls.section_close)
        self._reasoning_closer = (reasoning_closer,) if reasoning_closer else ()
        # What ends a call without being part of it.
        self._neighbours = (self._head[0], *self._section_close, *self._reasoning_closer)
        tokens = [closer for closer in (*self._tail, *self._section_close) if scanner.token_of(closer) is not None]
        self._fences = (*tokens, *self._reasoning_closer)

    def read(self) -> Reading[bool]:
        """From an opener, read one call, or one section or array of them. Returns whether each had a name."""
        self._pen.mark("markup", self._scanner.position)
        self._pen.marks.append(Run("tool_call", self._scanner.position))  # empty, but no stop string can bridge it
        if self._format.section_open:
            return (yield from self._section())
        return (yield from self._headed_call())

    def read_bare(self, *, after_call: bool) -> Reading[bool]:
        """Read an envelope that has no head. If it names no offered tool, read nothing."""
        scanner = self._scanner
        start = scanner.position
        if after_call:
            yield from scanner.skip(_SEPARATORS)
        call = self._new_call()
        whole = yield from read_envelope(call, offered_only=True)
        if call.name is None:
            scanner.position = start
            return False
        return (yield from self._conclude(call, whole=whole))

    def _section(self) -> Reading[bool]:
        scanner = self._scanner
        yield from scanner.expect(*literals(self._format.section_open))
        yield from scanner.skip()
        named = bool((yield from scanner.peek(self._head[0]))) or (yield from self._fail())
        while named or not self._reasoning_closer:
            yield from scanner.skip()
            marker = yield from scanner.peek(*self._neighbours)
            self._pen.mark("markup", scanner.position)
            if marker == self._head[0]:
                named &= yield from self._headed_call()
            elif marker in self._reasoning_closer or (yield from self._closes(self._section_close[0])):
                self._pen.mark("markup", scanner.position)
                break
            else:
                named = yield from self._fail()
        return named

    def _headed_call(self) -> Reading[bool]:
        scanner, body, call = self._scanner, self._format.body, self._new_call()
        if not (yield from scanner.expect(*self._head)):
            return (yield from self._fail())
        yield from scanner.skip()
        if self._format.array and (yield from scanner.peek(b"[", *self._format.markers)) == b"[":
            scanner.position += 1
            return (yield from self._array(call))
        if not body.holds_name and not (yield from self._name(call)):
            return (yield from self._fail())
        whole = yield from READERS[type(body)](call, body, self._tail)
        return (yield from self._conclude(call, whole=whole))

    def _array(self, call: Call) -> Reading[bool]:
        scanner = self._scanner
        while (yield from self._conclude(call, whole=(yield from read_envelope(call)))):
            yield from scanner.skip()
            marker = yield from scanner.take(b",", b"]")
            if marker == b",":
                yield from scanner.skip()
            if marker:
                self._pen.mark("markup", scanner.position)
            if marker == b"]" or scanner.exhausted:
                return True
            if not marker:
                return bool((yield from scanner.peek(*self._neighbours))) or (yield from self._fail())
            call = self._new_call()
        return False

    def _name(self, call: Call) -> Reading[bool]:
        scanner, calls = self._scanner, self._format
        start = scanner.position
        yield from scanner.skip(_NAME)
        name = scanner.text_since(start).strip()
        if calls.numbered:
            name = re.sub(r":\d+$", "", name.removeprefix(calls.numbered))
        if name not in self._schemas and len(name.split()) != 1:
            return False
        if calls.id_marker and (yield from scanner.take(calls.id_marker.encode())):
            yield from scanner.skip(_NAME)
        yield from scanner.skip()
        if (separator := literals(calls.separator)) and (yield from scanner.peek(separator[0])):
            known = yield from scanner.expect(*separator)
        else:  # without a separator, only what follows shows that the name is over
            follows = yield from scanner.peek(*self._tail[-1:], *calls.body.markers[:1])
            known = bool(follows) or any(map(scanner.stopped_on, self._tail[-1:]))
        if known:
            call.open(name)
        return known

    def _conclude(self, call: Call, *, whole: bool) -> Reading[bool]:
        """Read from wherever the body's reader stopped through the end of the call."""
        scanner = self._scanner
        if call.name is None:
            return (yield from self._fail())
        if self._reasoning_closer:
            if not whole and not (yield from scanner.at_end()):
                return False
            self._pen.marks.append(Notice("call_inside_reasoning", f"{call.name!r} was called inside reasoning"))
        if not whole:
            call.valid = False
            call.close(cut_short=not (yield from self._rest(call)))
            return True
        call.add("")
        closed = not self._tail
        for literal in self._tail:
            yield from scanner.skip()
            if closed := (yield from self._closes(literal)):
                call.add("")
        call.close(cut_short=False)
        return closed or bool((yield from scanner.peek(*self._neighbours))) or (yield from self._fail())

    def _closes(self, literal: bytes) -> Reading[bool]:
        """Move past a closing literal, or as much of it as the output has room for."""
        scanner = self._scanner
        if (yield from scanner.take(literal)):
            return True
        if cut := scanner.ends_inside(literal):
            scanner.position = scanner.limit
        return cut

    def _fail(self) -> Reading[bool]:
        """Deliver what should have been a call as content."""
        if not self._reasoning_closer:
            yield from self._rest(None)
            self._pen.marks.append(
                Notice("malformed_call", "a tool call could not be read, and is left in the content")
            )
        return False

    def _rest(self, call: Call | None) -> Reading[bool]:
        """Mark a broken call through its closer. Returns whether anything but the output's end closed it."""
        scanner = self._scanner
        markers = scanner.markers(*self._tail[-1:], *self._neighbours)
        while True:
            marker = scanner.find(markers)
            if marker and marker in self._tail:
                scanner.position += len(marker)
            if call:
                call.add("")
            else:
                self._pen.mark("failed_call", scanner.position)
            if marker is not None:
                return bool(marker)
            yield

    def _new_call(self) -> Call:
        return Call(self._scanner, self._pen, self._schemas, (*self._tail, *self._neighbours), self._fences)
