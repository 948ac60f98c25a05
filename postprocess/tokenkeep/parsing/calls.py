"""The frame around calls: sections, arrays and tails. Heads and bodies have files of their own."""

import re
from collections.abc import Mapping
from typing import Any

from ..declarations import Calls, literals
from .bodies.envelope import envelope_of, read_envelope
from .call import Call, damaged
from .frame import FrameReader, Surroundings
from .garbled import is_word, take_garbled
from .lists import ListReader
from .pen import Pen
from .scanner import Reading, Scanner

_SEPARATORS = re.compile(rb"[\s;,]*")


def reader_for(
    scanner: Scanner, pen: Pen, calls: Calls, schemas: Mapping[str, Any], within: Surroundings, *, repairs: bool
) -> FrameReader:
    return (ListReader if calls.is_list else CallReader)(scanner, pen, calls, schemas, within, repairs)


class CallReader(FrameReader):
    """Reads calls that each have a head."""

    @property
    def _neighbours(self) -> tuple[bytes, ...]:
        """The literals that end a call without being part of it."""
        return self._head[0], *self._section_close, *self._outer

    def read(self) -> Reading[bool]:
        yield from self._begin()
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
        whole = yield from read_envelope(call, envelope_of(self._format), offered_only=True)
        if call.name is None:
            scanner.position = start
            return False
        return (yield from self._conclude(call, whole=whole))

    def _section(self) -> Reading[bool]:
        scanner = self._scanner
        if not (yield from scanner.take(*self._other_openers)):
            yield from scanner.expect(*literals(self._format.section_open))
        yield from scanner.skip()
        named = yield from self._headed_call()
        while True:
            if self._in_reasoning and not named:
                return False
            after_call = scanner.position
            yield from scanner.skip()
            marker = yield from scanner.peek(*self._neighbours)
            if not self._section_close and marker != self._head[0]:
                scanner.position = after_call
                return named
            if marker in self._outer and self._last_call and not self._in_reasoning:
                self._last_call.note(damaged(self._section_close[0]))
            if marker in self._outer or (marker != self._head[0] and (yield from self._close_section())):
                break
            if not marker and not self._wrapped:
                scanner.position = after_call  # a section that never opened need not close
                return named
            if self._last_call:
                self._pen.mark("markup", scanner.position)
            named &= yield from self._headed_call()
        if self._last_call:
            self._pen.mark("markup", scanner.position)
            self._last_call.warn_of_slips()  # the section's closer may have been garbled
        else:
            self._mark_failed()
        return named

    def _close_section(self) -> Reading[bool]:
        scanner, closer = self._scanner, self._section_close[0]
        if (yield from scanner.take(closer)):
            return True
        if self._repairs and (yield from scanner.look(self._heads.read_garbled())):
            return False  # a garbled head, which can look much like a garbled closer
        return (yield from self._take_closer(self._last_call, closer))

    def _headed_call(self) -> Reading[bool]:
        scanner, calls, call = self._scanner, self._format, self._new_call()
        name = None
        if (yield from self._heads.pass_head()):
            yield from scanner.skip()
            if calls.array and (yield from scanner.peek(b"[", *calls.markers)) == b"[":
                return (yield from self._array(call))
            if calls.body.holds_name:
                return (yield from self._body(call))
            name = yield from self._heads.read_name()
        # Trust a plain name between intact literals, even if it was not offered. Numbered formats are an exception,
        # because their name is part of an ID, which a proxy may have sanitised.
        is_meant = name is not None and (name in self._schemas or (is_word(name) and not calls.numbered))
        if self._repairs and not is_meant:
            reached = scanner.position
            if (named := (yield from self._repaired_call(call))) is not None:
                return named
            scanner.position = reached
        if name is None:
            return (yield from self._fail())
        if (separator := literals(calls.separator)) and not scanner.data.endswith(separator[-1], 0, scanner.position):
            call.note(damaged(separator[-1]))
        call.open(name)
        return (yield from self._body(call))

    def _repaired_call(self, call: Call) -> Reading[bool | None]:
        """Read a call with a malformed head. Returns None, with nothing marked, if no call can be recognised."""
        scanner, calls = self._scanner, self._format
        scanner.position = call.start
        if not calls.body.holds_name and (name := (yield from self._heads.read_garbled())):
            if self._wrapped:
                call.note("the markup around its name is missing or garbled")
            call.open(name)
            return (yield from self._body(call))
        scanner.position = call.start
        if calls.array and (yield from scanner.peek(b"[", *calls.markers)) == b"[":
            return (yield from self._array(call))
        if not (yield from scanner.take(self._head[0])) and not (yield from scanner.peek(b"{")):
            yield from take_garbled(scanner, calls.opener)
        whole = yield from read_envelope(call, envelope_of(calls), offered_only=True)
        if call.name is None:
            return None
        if not calls.body.holds_name:
            call.note("it is written as one JSON object")
        return (yield from self._conclude(call, whole=whole))

    def _body(self, call: Call) -> Reading[bool]:
        whole = yield from self._read_body(call)
        return (yield from self._conclude(call, whole=whole))

    def _array(self, call: Call) -> Reading[bool]:
        scanner = self._scanner
        scanner.position += len(b"[")
        while (yield from self._conclude(call, whole=(yield from read_envelope(call, envelope_of(self._format))))):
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

    def _conclude(self, call: Call, *, whole: bool) -> Reading[bool]:
        """Read from wherever the body's reader stopped through the end of the call."""
        scanner = self._scanner
        if call.name is None:
            return (yield from self._fail())
        if not (yield from self._accept(call, whole=whole)):
            return False
        if not whole:
            return True
        call.add("")
        closed = True
        for literal in self._tail:
            yield from scanner.skip()
            if closed := (yield from self._take_closer(call, literal)):
                call.add("")
            elif (yield from scanner.peek(*call.ends)):
                call.note(damaged(literal))
        call.close(cut_short=False)
        if closed or (yield from scanner.peek(*(call.ends if self._repairs else self._neighbours))):
            return True
        if not self._wrapped:
            scanner.position = self._pen.marked  # text may follow a call that had no opener to close
            return True
        return (yield from self._fail())

    def _take_closer(self, call: Call | None, literal: bytes) -> Reading[bool]:
        """Move past a closing literal, as much of it as the output has room for, or a misspelling of it."""
        scanner = self._scanner
        if (yield from scanner.take(literal)):
            return True
        if scanner.ends_inside(literal):
            scanner.position = scanner.limit
            # JSON shows its own end, but tags need their closers. An engine may have a closer as its EOS.
            if call and self._format.body.markers and scanner.at_eos and not scanner.data.endswith(literal):
                call.note(damaged(literal))
            return True
        if not call or not self._repairs or (yield from scanner.look(self._is_other_marker(call))):
            return False
        if garbled := (yield from take_garbled(scanner, literal)):
            call.note(damaged(literal))
        return garbled

    def _is_other_marker(self, call: Call) -> Reading[bool]:
        """Whether another marker starts here.

        A dangling opener does not count: it may be a closer without its slash.
        """
        scanner = self._scanner
        marker = yield from scanner.take(*call.ends)
        if marker != self._format.opener:
            return bool(marker)
        yield from scanner.skip()
        return not scanner.at_eos and not (yield from scanner.peek(marker))

    def _own_edges(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        return (*self._tail, *self._section_close), (self._format.opener, *self._format.inner_opener)

    def _after_broken_call(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        return self._tail[-1:], self._neighbours
