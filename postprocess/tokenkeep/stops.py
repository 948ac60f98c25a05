"""Finds stop strings, either in the raw output before it is parsed or in the answer's text afterwards."""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from .marks import Mark, Run


class Match(Struct, frozen=True):
    """A stop string and the ledger's offsets for it. `cut` is where the text ends."""

    text: str
    start: int
    end: int
    cut: int


class StopSearch:
    """Looks for stop strings in ranges of the ledger's bytes, read as if they were joined."""

    def __init__(self, raw: bytearray, stops: Sequence[str], *, include: bool) -> None:
        self.match: Match | None = None
        self._raw = raw
        self._include = include
        self._stops = sorted({stop.encode() for stop in stops})
        self._longest = max(map(len, self._stops), default=0)
        # Most tokens hold not even the first two bytes of a stop, and cost one search.
        beginnings = {re.escape(stop[:2]) for stop in self._stops} | {re.escape(s[:1]) + rb"\Z" for s in self._stops}
        self.beginning = b"|".join(sorted(beginnings)) or b"(?!)"
        self._beginning = re.compile(self.beginning).search
        self.prefix = b""
        """The last bytes searched, if they begin a stop."""
        self._prefix_offsets: list[int] = []

    def feed(self, start: int, end: int) -> int:
        """Search one more range. Returns the offset up to which the text is certain: the cut, if there is a match."""
        if not self.prefix and not self._beginning(self._raw, start, end):
            return end
        window = self.prefix + self._raw[start:end]
        known = self._prefix_offsets

        def offset(index: int) -> int:
            return known[index] if index < len(known) else start + index - len(known)

        if found := [(at + len(stop), at, stop) for stop in self._stops if (at := window.find(stop)) >= 0]:
            after, at, stop = min(found)  # the first to end, then the longest
            first, last = offset(at), offset(after - 1) + 1
            self.match = Match(stop.decode(), first, last, cut=last if self._include else first)
            return self.match.cut
        at = self._unfinished(window)
        self.prefix = window[at:]
        self._prefix_offsets = [*known[at:], *range(offset(max(at, len(known))), end)]
        return self._prefix_offsets[0] if self.prefix and not self._include else end

    def forget(self) -> None:
        """Drop any partial match, so that no stop string matches across this point."""
        self.prefix, self._prefix_offsets = b"", []

    def _unfinished(self, window: bytes) -> int:
        """Where the longest tail of `window` that may still grow into a stop begins."""
        at = max(0, len(window) - self._longest + 1)
        while beginning := self._beginning(window, at):
            at = beginning.start()
            tail = window[at:]
            nearest = bisect_left(self._stops, tail)
            if nearest < len(self._stops) and self._stops[nearest].startswith(tail):
                return at
            at += 1
        return len(window)


class ContentStops:
    """Holds back marks from the first byte that may begin a stop, and passes on none beyond the cut."""

    def __init__(self, search: StopSearch) -> None:
        self._search = search
        self._held: deque[Run] = deque()
        self._marked = 0

    def feed(self, marks: list[Mark], *, last: bool) -> list[Mark]:
        passed: list[Mark] = []
        held, search = self._held, self._search
        for mark in marks:
            if type(mark) is not Run:
                self._break(passed)
                passed.append(mark)
                continue
            if mark.kind == "content":
                certain = search.feed(self._marked, mark.end)
                if certain == mark.end and not held:
                    passed.append(mark)
                else:
                    held.append(mark)
                    self._pass_through(certain, passed)
                if search.match:
                    return passed
            elif mark.kind in ("markup", "framing"):  # the client sees the text around it as joined
                (held or passed).append(mark)
            else:
                if search.prefix:
                    self._break(passed)
                passed.append(mark)
            self._marked = mark.end
        if last:
            passed += held
        return passed

    def _break(self, passed: list[Mark]) -> None:
        self._search.forget()
        self._pass_through(self._marked, passed)

    def _pass_through(self, offset: int, passed: list[Mark]) -> None:
        held = self._held
        while held and held[0].end <= offset:
            passed.append(held.popleft())
        if held:
            passed.append(Run(held[0].kind, offset))
