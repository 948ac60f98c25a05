"""Formats such as Harmony, in which a turn is a series of messages, each a header and a body."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ..declarations import Series, literals
from ..events import Notice, TextKind
from ..ledger import Ledger
from ..marks import RunKind
from ..options import Options
from ..vocabulary import Vocabulary
from .base import FRAMING, ReadingParser
from .bodies.json import read_arguments
from .call import Edges, damaged, schemas_of
from .calls import reader_for
from .frame import Surroundings
from .mended import MendedCall
from .scanner import Reading
from .start import PREFILL_IN_CALL, Start

_NAME = re.compile(rb"[\w.:/-]{0,128}")


class Headers:
    """Interprets message headers. A header includes the literal that opens its body, once that has arrived."""

    def __init__(self, series: Series) -> None:
        self._series = series
        self.openers = (*literals((series.start,)), *literals(series.header_markers))
        self.beginnings = (*self.openers, *series.body_openers, *literals((series.recipient,)))
        recipient, namespace = re.escape(series.recipient.encode()), re.escape(series.namespace.encode())
        self._recipient = re.compile(rb"\b%s(?:%s)?([^\s<]+)" % (recipient, namespace) if recipient else b"(?!)")
        words = literals(series.reasoning)
        self._reasoning = re.compile(rb"\s*".join(map(re.escape, words[:-1] or words)))
        self._bare = re.compile(rb"(\s*(<\|\w+\|>|%s)\w*)*\s*" % (recipient or b"(?!)"))
        self._body_opener = re.compile(b"|".join(map(re.escape, series.body_openers)))

    def split(self, message: bytes) -> tuple[bytes, bool]:
        """A message's header, and whether the header is complete."""
        opener = self._body_opener.search(message)
        return (message[: opener.end()], True) if opener else (message, False)

    def tool(self, header: bytes) -> str | None:
        found = self._recipient.search(header)
        name = found[1].decode(errors="replace") if found else None
        return None if name in self._series.not_tools else name

    def is_call(self, header: bytes) -> bool:
        calls = self._series.calls
        return self.tool(header) is not None or (calls is not None and header.endswith(calls.opener))

    def is_reasoning(self, header: bytes) -> bool:
        return self._reasoning.search(header) is not None

    def is_bare(self, header: bytes) -> bool:
        """Whether the header is all markup, so that hiding it loses no text."""
        return self._bare.fullmatch(header) is not None


headers_of = lru_cache(maxsize=16)(Headers)


def open_message(vocabulary: Vocabulary, series: Series, prompt_ids: Sequence[int]) -> bytes:
    """What the prompt holds of the message that the output continues."""
    start, bounds = len(prompt_ids), (series.start.encode(), *series.closers)
    while start and vocabulary.pieces[prompt_ids[start - 1]] not in bounds:
        start -= 1
    return vocabulary.join(prompt_ids[start:]) if start else b""


def find_start_in(vocabulary: Vocabulary, series: Series, prompt_ids: Sequence[int]) -> Start:
    """Where the output starts. The place is `fresh` unless the prompt has opened a message's body."""
    headers = headers_of(series)
    header, is_whole = headers.split(open_message(vocabulary, series, prompt_ids))
    if not is_whole:
        return Start("fresh", 0)
    return Start("reasoning" if headers.is_reasoning(header) else "answer", 0)


def is_addressed(series: Series, message: bytes) -> bool:
    """Whether a message's header, as far as it goes, is a call's."""
    headers = headers_of(series)
    return headers.is_call(headers.split(message)[0])


class SeriesParser(ReadingParser):
    def __init__(self, options: Options, series: Series, begun: bytes, ledger: Ledger) -> None:
        super().__init__(ledger, options, visible=series.calls.inner_opener if series.calls else ())
        self._series = series
        self._headers = headers_of(series)
        self._closers, self._body_openers = series.closers, series.body_openers
        self._body_ends = (*self._closers, *self._headers.openers)
        self._schemas = schemas_of(options.tools)
        self._repairs = options.repairs
        calls = series.calls
        may_repair = series.unnamed and self._repairs and self._schemas
        self._heads = calls.inner_opener if calls and may_repair and not calls.is_list else ()
        """The literals that begin a call whose section opener is missing."""
        self._called = False
        self._separate = options.separate_reasoning and options.reasoning_parser is not None
        self._header, self._in_body = self._headers.split(begun)
        if self._in_body and self._is_call(self._header):
            raise ValueError(PREFILL_IN_CALL)

    def read(self) -> Reading[None]:
        scanner = self.scanner
        if self._in_body:
            yield from self._text(self._header, framing=0)
        header = b"" if self._in_body else self._header
        while True:
            yield from scanner.skip()
            if scanner.exhausted:
                self.pen.mark("markup" if self.pen.marked else "content", scanner.position)
                return
            is_begun = any(literal in header for literal in self._headers.beginnings)
            if is_begun or (yield from scanner.look(self._header_begins())):
                yield from self._message(header)
            else:
                yield from self._text(b"", framing=0)
            header = b""

    def _header_begins(self) -> Reading[bool]:
        scanner = self.scanner
        if not self._series.recipient and not self._series.unnamed:  # a call's header then begins with the bare name
            name = yield from scanner.ahead(_NAME)
            scanner.position += len(name)
            if name:
                return bool((yield from scanner.peek(self._body_openers[-1])))
        return bool((yield from scanner.peek(*self._headers.beginnings, *self._heads)))

    def _message(self, header: bytes) -> Reading[None]:
        scanner, pen, series = self.scanner, self.pen, self._series
        start = pen.marked
        scanner.position = start
        edges = Edges(self._closers, self._headers.openers)
        call = MendedCall(scanner, pen, self._schemas, edges, repairs=self._repairs)
        body_start = series.calls.opener if series.calls else b"{"
        marker = yield from scanner.until(*self._body_openers, *self._closers, body_start, *self._heads)
        if marker in self._heads:
            yield from self._declared_calls()
            return
        if marker == body_start and marker not in self._body_openers:
            name = self._headers.tool(header + scanner.data[start : scanner.position])
            if self._repairs and name is not None and name in self._schemas:
                slip = damaged(self._body_openers[-1])
                call.note(slip)
                yield from self._declared_calls(slip) if series.calls else self._json_call(call, name)
                return
            marker = yield from scanner.until(*self._body_openers, *self._closers)
        written = bytes(scanner.data[start : scanner.position])
        header += written + marker
        scanner.position += len(marker)
        if marker not in self._body_openers:
            if self._is_call(header):
                self._fail("a tool call has no body, and is left in the content")
            else:
                pen.say("markup" if self._headers.is_bare(written) else "content", scanner.position)
        elif not self._is_call(header):
            yield from self._text(header, framing=FRAMING, opened=True)
        elif series.calls:
            scanner.position -= len(marker) if marker == series.calls.opener else 0
            yield from self._declared_calls()
        else:
            yield from self._json_call(call, self._headers.tool(header) or "")

    def _json_call(self, call: MendedCall, name: str) -> Reading[None]:
        scanner = self.scanner
        self._called = True
        call.open(name, may_have_prefix=False)  # a prefixed name is a built-in tool, such as `browser.search`
        whole = yield from read_arguments(call, self._closers)
        call.valid &= whole
        yield from scanner.skip()
        if (yield from scanner.take(*self._closers)):
            call.add("")
            call.close(cut_short=False)
        else:
            call.close(cut_short=not whole and scanner.exhausted)
            yield from self._junk()

    def _declared_calls(self, slip: str = "") -> Reading[None]:
        """Read a body in the format `series.calls`. If the header and the body both name a tool, the body wins."""
        scanner, calls = self.scanner, self._series.calls
        assert calls
        self._called = True
        others = tuple(each for each in self._headers.openers if each != calls.opener)
        within = Surroundings(message_closers=self._closers, message_openers=others)
        yield from scanner.skip()
        self.pen.mark("markup", scanner.position)
        reader = reader_for(scanner, self.pen, calls, self._schemas, within, repairs=self._repairs)
        reader.slip = slip
        yield from reader.read()
        yield from scanner.skip()
        if (yield from scanner.take(*self._closers)):
            self.pen.mark("markup", scanner.position)
        else:
            yield from self._junk()

    def _junk(self) -> Reading[None]:
        scanner = self.scanner
        if not scanner.exhausted and not (yield from scanner.peek(*self._body_ends)):
            yield from scanner.until(*self._body_ends)
            self._fail("a tool call is followed by junk, which is left in the content")

    def _text(self, header: bytes, *, framing: int, opened: bool = False) -> Reading[None]:
        scanner, pen = self.scanner, self.pen
        is_thought = self._headers.is_reasoning(header)
        reasoning = is_thought and self._separate
        frame: RunKind = "content" if is_thought and not reasoning else "markup"
        if opened:
            pen.mark(frame, scanner.position)
        if reasoning:
            yield from self.pass_marker(b"", framing)
        kind: TextKind = "reasoning" if reasoning else "content"
        marker = yield from self.prose(kind, scanner.markers(*self._body_ends), framed=reasoning)
        if marker in self._closers:
            scanner.position += len(marker)
        pen.mark(frame, scanner.position)
        if reasoning and not marker and not self._called:
            self.warn_if_unclosed()

    def _fail(self, message: str) -> None:
        self.pen.mark("failed_call", self.scanner.position)
        self.pen.marks.append(Notice("malformed_call", message))

    def _is_call(self, header: bytes) -> bool:
        """Whether the header begins a call. If no tools are offered, a message to a tool is ordinary text."""
        return bool(self._schemas) and self._headers.is_call(header)
