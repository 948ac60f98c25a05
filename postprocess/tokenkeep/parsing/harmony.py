"""The Harmony format: a series of messages, each a header and a body."""

import re
from collections.abc import Sequence

from ..events import Notice, TextKind
from ..formats import HARMONY, literals
from ..ledger import Ledger
from ..marks import Run, RunKind
from ..options import Options
from ..vocabulary import Vocabulary
from .base import FRAMING, ReadingParser
from .bodies.json import read_arguments
from .call import Call, schemas_of
from .scanner import Reading
from .start import PREFILL_IN_CALL

START, CHANNEL, MESSAGE = literals((HARMONY.start, HARMONY.channel, HARMONY.message))
_CLOSERS = HARMONY.closers
_BODY_ENDS = (*_CLOSERS, START, CHANNEL)
_RECIPIENT = re.compile(rb"\bto=(?:functions\.)?([^\s<]+)")
_ANALYSIS = re.compile(re.escape(CHANNEL) + rb"\s*analysis")
_BARE_HEADER = re.compile(rb"(\s*<\|\w+\|>\w*)*\s*")


def open_message(vocabulary: Vocabulary, prompt_ids: Sequence[int]) -> bytes:
    """What the prompt holds of the message that the output continues."""
    start = len(prompt_ids)
    while start and vocabulary.pieces[prompt_ids[start - 1]] not in (START, *_CLOSERS):
        start -= 1
    return vocabulary.join(prompt_ids[start:]) if start else b""


class HarmonyParser(ReadingParser):
    def __init__(self, options: Options, begun: bytes, ledger: Ledger) -> None:
        super().__init__(ledger, options, visible=())
        self._schemas = schemas_of(options.tools)
        self._separate = options.separate_reasoning and options.reasoning_parser is not None
        self._header, in_body, _ = begun.partition(MESSAGE)
        self._in_body = bool(in_body)
        if in_body and self._recipient(self._header):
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
            if CHANNEL in header or (yield from scanner.peek(START, CHANNEL, MESSAGE, b"to=")):
                yield from self._message(header)
            else:
                yield from self._text(b"", framing=0)
            header = b""

    def _message(self, header: bytes) -> Reading[None]:
        scanner, pen = self.scanner, self.pen
        start = pen.marked
        scanner.position = start
        call = Call(scanner, pen, self._schemas, _BODY_ENDS, tuple(filter(scanner.token_of, _CLOSERS)))
        marker = yield from scanner.until(MESSAGE, *_CLOSERS)
        written = bytes(scanner.data[start : scanner.position])
        header += written
        name = self._recipient(header)
        scanner.position += len(marker)
        if marker != MESSAGE:
            if name:
                self._fail("a tool call has no body, and is left in the content")
            else:
                pen.say("markup" if _BARE_HEADER.fullmatch(written) else "content", scanner.position)
        elif name:
            pen.marks.append(Run("tool_call", start))  # empty, but no stop string can bridge it
            call.open(name)
            yield from self._arguments(call)
        else:
            yield from self._text(header, framing=FRAMING, opened=True)

    def _arguments(self, call: Call) -> Reading[None]:
        scanner = self.scanner
        whole = yield from read_arguments(call, _CLOSERS)
        call.valid &= whole
        yield from scanner.skip()
        if (yield from scanner.take(*_CLOSERS)):
            call.add("")
            call.close(cut_short=False)
        else:
            call.close(cut_short=not whole and scanner.exhausted)
            if not scanner.exhausted and not (yield from scanner.peek(*_BODY_ENDS)):
                yield from scanner.until(*_BODY_ENDS)
                self._fail("a tool call is followed by junk, which is left in the content")

    def _text(self, header: bytes, *, framing: int, opened: bool = False) -> Reading[None]:
        scanner, pen = self.scanner, self.pen
        analysis = _ANALYSIS.search(header) is not None
        reasoning = analysis and self._separate
        frame: RunKind = "content" if analysis and not reasoning else "markup"
        if opened:
            pen.mark(frame, scanner.position)
        if reasoning:
            yield from self.pass_marker(b"", framing)
        kind: TextKind = "reasoning" if reasoning else "content"
        marker = yield from self.prose(kind, scanner.markers(*_BODY_ENDS), framed=reasoning)
        if marker in _CLOSERS:
            scanner.position += len(marker)
        pen.mark(frame, scanner.position)

    def _fail(self, message: str) -> None:
        self.pen.mark("failed_call", self.scanner.position)
        self.pen.marks.append(Notice("malformed_call", message))

    def _recipient(self, header: bytes) -> str | None:
        """The tool that a header addresses. With none on offer, its message is text like any other."""
        found = _RECIPIENT.search(header) if self._schemas else None
        return found[1].decode(errors="replace") if found else None
