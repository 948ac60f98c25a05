"""The shape of a turn in most formats: perhaps a reasoning block, then text and calls."""

from functools import partial

from ..declarations import Calls, literals, markers_of
from ..events import TextKind
from ..formats import Format
from ..ledger import Ledger
from ..options import Options
from .base import FRAMING, ReadingParser
from .call import damaged, schemas_of
from .calls import CallReader, reader_for
from .frame import Surroundings
from .scanner import Markers, Reading
from .start import Start
from .unwrapped import Unwrapped


class TurnParser(ReadingParser):
    def __init__(self, options: Options, start: Start, format: Format, ledger: Ledger) -> None:
        block = format.block
        self._calls = format.calls if options.tools else None
        self._schemas = schemas_of(options.tools) if self._calls else {}
        self._repairs = options.repairs
        self._call_openers: tuple[bytes, ...] = ()
        if self._calls:
            self._call_openers = (self._calls.opener, *literals(self._calls.other_openers if self._repairs else ()))
        # Even when reasoning is delivered as content, the block is tracked if calls or an answer's markers may follow.
        self._separate = options.separate_reasoning
        self._block = block if self._separate or self._calls or (block and block.answer_open) else None
        self._thought: TextKind = "reasoning" if self._separate else "content"
        self._start = start
        self._answer_opener = literals((block.answer_open,)) if block else ()
        self._answer_closers = literals((block.answer_close, block.turn_close)) if block else ()
        self._after_reasoning = format.after_reasoning
        self._slip = ""
        inner_opener = self._calls.inner_opener if self._calls and self._repairs else ()
        super().__init__(ledger, options, visible=(*markers_of(block), *self._call_openers, *inner_opener))

    def read(self) -> Reading[None]:
        place = self._start.place
        yield from self._pass_block_marker(b"", self._start.newlines)
        if self._block:
            opener, closer = self._block.pair
            reasoning = place == "reasoning"
            if place == "fresh" or self._start.after_opener:
                reasoning |= yield from self._pass_openers(opener)
            if place == "fresh" and self._block.lone_close and not reasoning:
                reasoning = bool((yield from self.scanner.peek(closer)))
            # A second block before any answer continues the reasoning.
            while reasoning:
                yield from self._reasoning(closer)
                reasoning = yield from self._pass_openers(opener)
        if self._answer_opener and place != "answer":
            yield from self.skip_blank()
            if opener := (yield from self.scanner.peek(*self._answer_opener)):
                yield from self.pass_marker(opener)
        if self._calls:
            yield from self._text_and_calls(self._calls, answered=place == "answer")
        else:
            yield from self._answer(self.scanner.markers(*self._answer_closers), framed=bool(self._answer_closers))

    def _answer(self, markers: Markers, *, framed: bool = True) -> Reading[bytes]:
        """As `prose`, but it reads on past the markers that close an answer. Those are text if text follows them."""
        scanner = self.scanner
        while (marker := (yield from self.prose("content", markers, framed=framed))) in self._answer_closers:
            if (yield from scanner.look(self._closes_answer(marker))):
                yield from self.pass_marker(marker)
            else:
                scanner.position += len(marker)
        return marker

    def _closes_answer(self, marker: bytes) -> Reading[bool]:
        scanner, following = self.scanner, (*self._answer_closers, *self._call_openers)
        scanner.position += len(marker)
        yield from self.skip_blank()
        return bool((yield from scanner.peek(*following))) or any(map(scanner.ends_inside, following))

    def _pass_openers(self, opener: bytes) -> Reading[bool]:
        """Move past the reasoning opener, which some models repeat. Returns whether there was one."""
        opened = False
        while True:
            yield from self.skip_blank()
            if not (yield from self.scanner.peek(opener)):
                return opened
            yield from self._pass_block_marker(opener)
            opened = True

    def _pass_block_marker(self, marker: bytes, newlines: int = FRAMING) -> Reading[None]:
        if self._separate:
            yield from self.pass_marker(marker, newlines)
        else:
            self.scanner.position += len(marker)
            self.pen.say("content", self.scanner.position)

    def _reasoning(self, closer: bytes) -> Reading[None]:
        stump = closer[: max(0, closer.rfind(b"<"))]  # for a closer of several tags, all but its last tag
        unclosed = {before + opener: before for before in (b"", stump) for opener in self._after_reasoning}
        markers = self.scanner.markers(closer, *unclosed, *self._call_openers)
        while marker := (yield from self.prose(self._thought, markers, framed=True)):
            if marker == closer:
                yield from self._pass_block_marker(closer)
                return
            if marker in unclosed:
                self._slip = damaged(closer)
                yield from self._pass_block_marker(unclosed[marker])
                return
            if self._calls and (yield from self._calls_in_reasoning(self._calls, closer)):
                return
        if self._separate:
            self.warn_if_unclosed()

    def _calls_in_reasoning(self, calls: Calls, closer: bytes) -> Reading[bool]:
        """Read calls inside reasoning. Returns whether the turn ends with them: if not, they were only a draft."""
        scanner, draft = self.scanner, self.pen.draft()
        reader = reader_for(scanner, draft, calls, self._schemas, Surroundings((closer,)), repairs=self._repairs)
        draft.mark("markup", scanner.position)
        while named := (yield from reader.read()):
            yield from scanner.skip()
            if not (yield from scanner.peek(*self._call_openers)):
                break
        after_calls = scanner.position
        if named:
            yield from scanner.take(closer)
            yield from self.skip_blank()
            if (yield from scanner.take(*self._answer_closers[-1:])):
                yield from self.skip_blank()
        if named and scanner.at_eos:
            self.pen.adopt(draft)
            self.pen.mark("markup", scanner.position)
            return True
        scanner.position = after_calls
        self.pen.mark(self._thought, self.before_framing())
        return False

    def _text_and_calls(self, calls: Calls, *, answered: bool) -> Reading[None]:
        scanner = self.scanner
        reader = reader_for(scanner, self.pen, calls, self._schemas, Surroundings(), repairs=self._repairs)
        reader.slip = self._slip
        of_bare = reader if calls.bare and isinstance(reader, CallReader) else None
        unwrapped = None
        if not of_bare and (self._repairs or calls.bare):
            unwrapped = Unwrapped(scanner, self.pen, calls, self._schemas, reader.edges)
        # A section's markers are markup even if the jail turns its calls into text.
        frame = partial(self.pen.mark, "markup") if calls.section_open else self.pen.frame
        after_call = False
        while True:
            if not answered:
                yield from self.skip_blank()
            if after_call and scanner.exhausted:
                frame(scanner.position)
                return
            if answered or not (of_bare and (yield from of_bare.read_bare(after_call=after_call))):
                if not (yield from self._text_before_call(calls, unwrapped, answered=answered)):
                    return
                yield from reader.read()
            answered = reader.ended_in_text
            after_call = not answered
            for _ in range(FRAMING if after_call else 0):
                if (yield from scanner.take(b"\n")):
                    frame(scanner.position)

    def _text_before_call(self, calls: Calls, unwrapped: Unwrapped | None, *, answered: bool) -> Reading[bool]:
        """Returns whether a call follows."""
        scanner = self.scanner
        if not answered and (yield from scanner.peek(*self._call_openers)):
            return True
        if not unwrapped:
            return bool((yield from self._answer(scanner.markers(calls.opener, *self._answer_closers))))
        if not answered:
            unwrapped.text_starts()
            if (yield from unwrapped.begins()):
                return True
        anywhere = *self._call_openers, *calls.inner_opener, *self._answer_closers
        markers = scanner.markers(*anywhere, line_starts=unwrapped.line_starts)
        while marker := (yield from self._answer(markers)):
            if marker in self._call_openers or (yield from unwrapped.begins()):
                return True
            scanner.position += len(marker)
        return False
