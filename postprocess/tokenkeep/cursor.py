"""The last stage: marks become text, calls and spans."""

from codecs import utf_8_decode

from .events import CallPart, Delta, Notice, Span, SpanKind, Text, TextKind
from .ledger import Ledger
from .marks import CallEnd, CallStart, Mark, Run


class Cursor:
    """Tracks how many bytes are settled (their meaning can no longer change), and releases the tokens up to there."""

    def __init__(self, ledger: Ledger) -> None:
        self.calls = 0
        self.open_call: str | None = None
        """The name of the call that has started and not yet ended."""
        self.warnings: list[Notice] = []
        self._ledger = ledger
        self._marked = 0
        self._settled = 0  # behind `_marked` by the bytes of an unfinished character
        self._kind: SpanKind | None = None
        self._starts: list[tuple[SpanKind, int, int | None]] = []
        self._next_name: str | None = None

    def advance(self, marks: list[Mark], *, last: bool = False) -> Delta:
        events: list[Text | CallPart] = []
        for mark in marks:
            if type(mark) is Run:
                self._run(mark, events)
            elif isinstance(mark, CallStart):
                self._close_span(events)
                events.append(CallPart(self.calls, mark.name, ""))
                self.calls += 1
                self.open_call, self._next_name = mark.name, None
            elif isinstance(mark, Text):
                events.append(mark)
            elif isinstance(mark, Notice):
                self.warnings.append(mark)
            elif isinstance(mark, CallEnd):
                self.open_call = None
                if mark.fault:
                    self.warnings.append(mark.fault)
        if last:
            self._close_span(events)
        return self._ledger.release(self._settled, events)

    def pass_text(self, kind: TextKind) -> Delta:
        """Deliver all the bytes that are not marked yet as text of this kind."""
        events: list[Text | CallPart] = []
        if kind == self._kind:
            self._add_text(kind, len(self._ledger.raw), events)
        else:
            self._run(Run(kind, len(self._ledger.raw)), events)
        return self._ledger.release(self._settled, events)

    def reopen_call(self) -> None:
        """After a resume, give the open call's next part an empty name, so that a `Tally` can start the call there."""
        self._next_name = ""

    def unmark_unsettled(self) -> int:
        """Take back the mark on an unfinished character. Returns how many bytes are not settled."""
        if self._starts and self._starts[-1][1] == self._settled:
            self._starts.pop()
        self._marked = self._settled
        return len(self._ledger.raw) - self._settled

    def spans(self) -> list[Span]:
        ledger = self._ledger
        offsets = [start for _, start, _ in self._starts] + [self._marked]
        tokens = [*map(ledger.tokens_before, offsets[:-1]), len(ledger)]
        return [
            Span(kind, (tokens[i], tokens[i + 1]), (offsets[i], offsets[i + 1]), call)
            for i, (kind, _, call) in enumerate(self._starts)
        ]

    def _run(self, run: Run, events: list[Text | CallPart]) -> None:
        if run.arguments:
            if events and isinstance(events[-1], CallPart):
                events[-1].arguments += run.arguments
            else:
                events.append(CallPart(self.calls - 1, self._next_name, run.arguments))
                self._next_name = None
        if run.end == self._marked:
            return
        kind = run.kind
        if kind == "failed_call":
            kind = "content"
        elif kind == "framing":
            kind = "markup"
        if kind != self._kind:
            self._close_span(events)
            self._kind = kind
            self._starts.append((kind, self._marked, self.calls - 1 if kind == "tool_call" else None))
        if kind == "content" or kind == "reasoning":
            self._add_text(kind, run.end, events)
        else:
            self._marked = self._settled = run.end

    def _add_text(self, kind: TextKind, end: int, events: list[Text | CallPart]) -> None:
        """Deliver the text up to `end`. The bytes of an unfinished character wait for the rest of it."""
        start, self._marked = self._settled, end
        text, used = utf_8_decode(self._ledger.raw[start:end], "replace", False)
        if used:
            self._settled = start + used
            events.append(Text(kind, text, start, start + used))

    def _close_span(self, events: list[Text | CallPart]) -> None:
        if self._settled < self._marked:
            rest = self._ledger.raw[self._settled : self._marked].decode(errors="replace")
            events.append(
                Text("reasoning" if self._kind == "reasoning" else "content", rest, self._settled, self._marked)
            )
            self._settled = self._marked
        self._kind = None
