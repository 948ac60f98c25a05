"""What the readers of calls share: the literals that end a call, and what becomes of a broken one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..declarations import Calls, NestedTags, literals
from ..events import Notice
from .bodies import READERS
from .call import Call, Edges, damaged
from .heads import Heads
from .mended import MendedCall
from .pen import Pen
from .scanner import Reading, Scanner


class Surroundings(NamedTuple):
    """The markers of the reasoning block or message that encloses the calls. No reader goes past them."""

    reasoning_closer: tuple[bytes, ...] = ()
    """Set only inside reasoning, where a reader gives up at a broken call."""
    message_closers: tuple[bytes, ...] = ()
    message_openers: tuple[bytes, ...] = ()


class FrameReader(ABC):
    """Reads calls. The markup before a call stays unmarked until a name is found, since without a name it is text."""

    def __init__(
        self, scanner: Scanner, pen: Pen, calls: Calls, schemas: Mapping[str, Any], within: Surroundings, repairs: bool
    ) -> None:
        self._scanner = scanner
        self._pen = pen
        self._format = calls
        self._schemas = schemas
        self._repairs = repairs
        self._heads = Heads(scanner, calls, schemas)
        self._head, self._tail = literals(calls.head), literals(calls.tail)
        self._section_close = literals(calls.section_close)
        self._other_openers = literals(calls.other_openers) if repairs else ()
        self._in_reasoning = bool(within.reasoning_closer)
        self._outer = (*within.reasoning_closer, *within.message_closers, *within.message_openers)
        closers, openers = self._own_edges()
        self.edges = Edges(
            closers=(*closers, *within.message_closers),
            openers=(*openers, *within.message_openers),
            fences=within.reasoning_closer,
        )
        self.slip = ""
        """A slip found before the calls, such as a missing `</think>`, which each call must report."""
        self._start = 0
        self._wrapped = True
        self._last_call: Call | None = None
        self._failed_until = -1

    @property
    def ended_in_text(self) -> bool:
        return self._failed_until == self._scanner.position

    @abstractmethod
    def read(self) -> Reading[bool]:
        """From where an opener is or should be, read a call or a group of them. Returns whether all had names."""

    @abstractmethod
    def _own_edges(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        """The closers and the openers that may end a call."""

    @abstractmethod
    def _after_broken_call(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        """The literals that end a broken call: first those that belong to it, then those that follow it."""

    def _begin(self) -> Reading[None]:
        self._start, self._last_call = self._scanner.position, None
        self._wrapped = bool((yield from self._scanner.peek(self._format.opener)))

    def _new_call(self) -> Call:
        call = MendedCall(self._scanner, self._pen, self._schemas, self.edges, repairs=self._repairs)
        call.has_typed_values = not isinstance(self._format.body, NestedTags)
        if not self._wrapped and not self._format.bare:
            call.note(damaged(self._format.opener))
        if self.slip:
            call.note(self.slip)
        return call

    def _read_body(self, call: Call) -> Reading[bool]:
        body = self._format.body
        return READERS[type(body)](call, body, self._tail)

    def _accept(self, call: Call, *, whole: bool) -> Reading[bool]:
        """Returns whether a named call is kept. If the call is broken, this also reads the rest of it and closes it."""
        self._last_call = call
        if self._in_reasoning:
            if not whole and not (yield from self._scanner.at_end()):
                return False
            self._pen.marks.append(Notice("call_inside_reasoning", f"{call.name!r} was called inside reasoning"))
        if not whole:
            call.valid = False
            call.close(cut_short=not (yield from self._rest(call)))
        return True

    def _fail(self) -> Reading[bool]:
        """Deliver what should have been a call as content."""
        if not self._in_reasoning:
            self._pen.say("content", self._start)
            yield from self._rest(None)
            self._pen.marks.append(
                Notice("malformed_call", "a tool call could not be read, and is left in the content")
            )
        return False

    def _rest(self, call: Call | None) -> Reading[bool]:
        """Mark a broken call through its closer. Returns whether anything but the output's end closed it."""
        scanner = self._scanner
        own, following = self._after_broken_call()
        markers = scanner.markers(*own, *following)
        while True:
            marker = scanner.find(markers)
            if marker and marker in own:
                scanner.position += len(marker)
            if call:
                call.add("")
            else:
                self._mark_failed()
            if marker is not None:
                return bool(marker)
            yield

    def _mark_failed(self) -> None:
        self._failed_until = self._scanner.position
        self._pen.mark("failed_call", self._failed_until)
