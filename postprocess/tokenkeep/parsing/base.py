"""What the native parsers share: running a reader, and marking prose."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from ..events import Notice, TextKind
from ..ledger import Ledger
from ..marks import Ending, Mark, Rest
from ..options import Options
from .pen import Pen
from .scanner import Markers, Reading, Scanner

FRAMING = 2
"""Up to this many newlines on each side of an outer marker, such as `</think>`, count as markup."""

_NEWLINE = ord("\n")


class ReadingParser(ABC):
    def __init__(self, ledger: Ledger, options: Options, *, visible: Iterable[bytes]) -> None:
        self.scanner = Scanner(ledger, options.markers)
        self.pen = Pen(ledger, options, visible)
        self.at_rest: Rest | None = None
        self._reading = self.read()

    @abstractmethod
    def read(self) -> Reading[None]:
        """Mark the whole output."""

    def feed(self, limit: int, ending: Ending | None) -> list[Mark]:
        scanner, pen = self.scanner, self.pen
        scanner.limit, scanner.ending, pen.rest = limit, ending, None
        if ending == "token":
            pen.show_last_token()
        next(self._reading, None)
        self.at_rest = pen.rest if pen.marked == limit else None
        marks, pen.marks = pen.marks, []
        return marks

    def prose(self, kind: TextKind, markers: Markers, *, framed: bool) -> Reading[bytes]:
        """Mark text up to the next marker and return that. If `framed`, the newlines before it are left unmarked."""
        scanner, say = self.scanner, self.pen.say
        rest = Rest(kind, markers.waking, FRAMING if framed else 0)
        while (marker := scanner.find(markers)) is None:
            say(kind, self.before_framing() if framed else scanner.position)
            self.pen.rest = rest
            yield
        say(kind, self.before_framing() if framed and marker else scanner.position)
        return marker

    def warn_if_unclosed(self) -> None:
        """Warn if the model ended its turn itself. Call this when reasoning has run to the end of the output."""
        if self.scanner.at_eos:
            self.pen.marks.append(Notice("unclosed_reasoning", "the model ended its turn inside its reasoning"))

    def before_framing(self) -> int:
        data, position = self.scanner.data, self.scanner.position
        end = position
        while end and data[end - 1] == _NEWLINE and position - end < FRAMING:
            end -= 1
        return end

    def pass_marker(self, marker: bytes, newlines: int = FRAMING) -> Reading[None]:
        """Mark as markup all that is unmarked, the marker that starts here, and the newlines after it."""
        scanner = self.scanner
        scanner.position += len(marker)
        self.pen.mark("markup", scanner.position)
        for _ in range(newlines):
            if not (yield from scanner.take(b"\n")):
                break
            self.pen.mark("markup", scanner.position)

    def skip_blank(self) -> Reading[None]:
        """Move past white space and hidden special tokens, and leave them unmarked."""
        scanner = self.scanner
        while True:
            yield from scanner.skip()
            end = self.pen.hidden_until(scanner.position)
            while scanner.limit < end and not scanner.ending:
                yield
            if end == scanner.position or end > scanner.limit:
                return
            scanner.position = end
