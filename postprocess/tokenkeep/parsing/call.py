"""One tool call, while it is being read."""

from codecs import utf_8_decode
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..events import Notice
from ..marks import CallEnd, CallStart, Rest, Run
from .pen import Pen
from .scanner import Reading, Scanner


class Edges(NamedTuple):
    """The literals around a call's body."""

    closers: tuple[bytes, ...]
    """The literals that close the call, followed by those that close its section."""
    openers: tuple[bytes, ...]
    """The literals that open the next call or message."""
    fences: tuple[bytes, ...] = ()
    """These end a call even inside a value, whatever follows them."""


class Call:
    """What a body's reader needs: where the call must end, and somewhere to put its name and arguments.

    Nothing is marked before the name is known.
    """

    def __init__(self, scanner: Scanner, pen: Pen, schemas: Mapping[str, Any], edges: Edges, *, repairs: bool) -> None:
        self.scanner = scanner
        self.schemas = schemas
        self.edges = edges
        self.ends = (*edges.closers, *edges.openers, *edges.fences)
        """Outside values, any of these ends the call."""
        self.repairs = repairs
        self.name: str | None = None
        self.valid = True
        self.start = scanner.position
        self._pen = pen
        self._filter: Callable[[str, int], str | None] | None = None
        """An optional filter for added arguments. It returns the text to pass on now, or None to mark nothing yet."""
        self._slips: list[str] = []
        self._refused: str | None = None
        self._warned = False

    @property
    def schema(self) -> Any:
        return self.schemas.get(self.name or "")

    def open(self, name: str) -> None:
        self.name = name
        self._pen.frame(self.start)
        self._pen.marks.append(CallStart(name))
        if name not in self.schemas:
            self._pen.marks.append(Notice("unknown_tool", f"the model called {name!r}, which was not offered"))
        self.add("")

    def add(self, arguments: str, end: int | None = None) -> None:
        """Mark the bytes up to `end` (by default, all that were read) as the call's, and append to its arguments."""
        if end is None:
            end = self.scanner.position
        passed = self._filter(arguments, end) if self._filter else arguments
        if passed is not None:
            self._pen.marked = end
            self._pen.marks.append(Run("tool_call", end, passed))

    def rest(self, rest: Rest) -> None:
        """Before waiting for more of a string, say how its next bytes are passed on, so they can skip the parser."""
        if not self._filter:
            self._pen.rest = rest

    def decode(self, start: int, end: int, *, last: bool) -> tuple[str, int]:
        """The whole characters between two offsets, and where they end."""
        text, used = utf_8_decode(self.scanner.data[start:end], "replace", last)
        return text, start + used

    def is_over(self) -> Reading[bool]:
        """Move past the closers here. Returns whether the turn ends after them, or another call begins."""
        scanner, edges = self.scanner, self.edges
        for _ in edges.closers:
            if not (yield from scanner.take(*edges.closers)):
                break
            yield from scanner.skip()
        if (yield from scanner.peek(*edges.openers, *edges.fences)):
            return True
        return scanner.at_eos or any(map(scanner.stopped_on, edges.closers))

    def note(self, slip: str) -> None:
        """Record a slip (a format mistake) that leaves the arguments certain. The call stands even without repairs."""
        if self.repairs and slip not in self._slips:
            self._slips.append(slip)

    def repair(self, slip: str) -> bool:
        """Record a slip that affects the arguments.

        Returns whether to read on: with repairs off, the call is invalid.
        """
        if self.repairs:
            self.note(slip)
        else:
            self.refuse(f"{slip}, and repairs are off")
        return self.repairs

    def refuse(self, reason: str) -> None:
        self._refused = self._refused or reason

    def close(self, *, cut_short: bool) -> None:
        fault = None
        if cut_short:
            fault = Notice("truncated_call", f"the output ended inside the call to {self.name!r}")
        elif self._refused:
            fault = Notice("invalid_arguments", f"in the call to {self.name!r}, {self._refused}")
        elif not self.valid:
            fault = Notice("invalid_arguments", f"the arguments of the call to {self.name!r} are not a JSON object")
        self._pen.marks.append(CallEnd(fault))
        self._warned = fault is not None
        self.warn_of_slips()

    def warn_of_slips(self) -> None:
        """Report the call's slips in a single warning, unless the call already has a warning or a fault."""
        if self._slips and not self._warned:
            self._warned = True
            message = f"the call to {self.name!r} was repaired: {'; '.join(self._slips)}"
            self._pen.marks.append(Notice("repaired_call", message))


def schemas_of(tools: Any) -> dict[str, Any]:
    return {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}


def damaged(literal: bytes) -> str:
    return f"{literal.decode()} is missing or garbled"
