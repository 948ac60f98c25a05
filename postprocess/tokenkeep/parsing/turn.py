"""The shape of a turn in most formats: perhaps a reasoning block, then text and calls."""

from ..events import TextKind
from ..formats import Calls, Format, markers_of
from ..ledger import Ledger
from ..options import Options
from .base import FRAMING, ReadingParser
from .calls import CallReader
from .scanner import Reading
from .start import Start


class TurnParser(ReadingParser):
    def __init__(self, options: Options, start: Start, format: Format, ledger: Ledger) -> None:
        block = format.block
        self._calls = format.calls if options.tools else None
        self._tools = options.tools
        self._call_opener = (self._calls.opener,) if self._calls else ()
        # A block that is delivered as content is followed all the same, since calls in it may be drafts.
        self._separate = options.separate_reasoning
        self._block = block if self._separate or self._calls else None
        self._thought: TextKind = "reasoning" if self._separate else "content"
        self._start = start
        super().__init__(ledger, options, visible=(*markers_of(block), *self._call_opener))

    def read(self) -> Reading[None]:
        place = self._start.place
        yield from self._pass_block_marker(b"", self._start.newlines)
        if self._block:
            opener, closer = markers_of(self._block)
            if place == "fresh":
                yield from self.skip_blank()
                if (yield from self.scanner.peek(opener)):
                    yield from self._pass_block_marker(opener)
                    place = "reasoning"
            if place == "reasoning":
                yield from self._reasoning(closer)
        if self._calls:
            yield from self._text_and_calls(self._calls, answered=place == "answer")
        else:
            yield from self.prose("content", self.scanner.markers(), framed=False)

    def _pass_block_marker(self, marker: bytes, newlines: int = FRAMING) -> Reading[None]:
        if self._separate:
            yield from self.pass_marker(marker, newlines)
        else:
            self.scanner.position += len(marker)
            self.pen.say("content", self.scanner.position)

    def _reasoning(self, closer: bytes) -> Reading[None]:
        markers = self.scanner.markers(closer, *self._call_opener)
        while marker := (yield from self.prose(self._thought, markers, framed=True)):
            if marker == closer:
                yield from self._pass_block_marker(closer)
                return
            if self._calls:
                yield from self._calls_in_reasoning(self._calls, closer)

    def _calls_in_reasoning(self, calls: Calls, closer: bytes) -> Reading[None]:
        """These are real only if the turn ends with them. Otherwise the model was drafting."""
        scanner, draft = self.scanner, self.pen.draft()
        reader = CallReader(scanner, draft, calls, self._tools, reasoning_closer=closer)
        while named := (yield from reader.read()):
            yield from scanner.skip()
            if not (yield from scanner.peek(calls.opener)):
                break
        after_calls = scanner.position
        if named:
            yield from scanner.take(closer)
            yield from self.skip_blank()
        if named and scanner.exhausted and scanner.ending == "eos":
            self.pen.adopt(draft)
            self.pen.mark("markup", scanner.position)
        else:
            scanner.position = after_calls
            self.pen.mark(self._thought, self.before_framing())

    def _text_and_calls(self, calls: Calls, *, answered: bool) -> Reading[None]:
        scanner = self.scanner
        reader = CallReader(scanner, self.pen, calls, self._tools)
        markers = scanner.markers(calls.opener)
        after_call = False
        while True:
            if not answered:
                yield from self.skip_blank()
            if after_call and scanner.exhausted:
                self.pen.mark("markup", scanner.position)
                return
            if answered or not (calls.bare and (yield from reader.read_bare(after_call=after_call))):
                opens = not answered and (yield from scanner.peek(calls.opener))
                if not opens and not (yield from self.prose("content", markers, framed=True)):
                    return
                yield from reader.read()
            yield from self.pass_marker(b"", FRAMING)
            answered, after_call = False, True
