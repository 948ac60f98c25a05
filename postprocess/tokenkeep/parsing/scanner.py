"""Reading bytes that have not all arrived.

Every question here is answered only once no later byte could change the answer. That is why the parsers, which ask
nothing else, cannot depend on how tokens were grouped into steps.
"""

import re
from collections.abc import Generator
from functools import lru_cache
from typing import TypeVar

from ..ledger import Ledger
from ..marks import Ending
from ..options import MarkerMode

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
"""A reader yields when it needs more bytes."""

SPACE = re.compile(rb"\s*")
_INDENTATION = 16


class Markers:
    """Literals to look for together: some as tokens, the rest as bytes. `line_starts` need a newline first."""

    def __init__(
        self, texts: tuple[bytes, ...], tokens: tuple[tuple[int, bytes], ...], line_starts: tuple[bytes, ...]
    ) -> None:
        self.tokens = dict(tokens)
        beginning = _any_first_byte((*texts, *self.tokens.values()))
        if line_starts:
            beginning += rb"|%s(?<=\n.)" % _any_first_byte(line_starts)
        self.waking = beginning
        """A pattern for the bytes at which one of the markers may begin."""
        self.candidate = re.compile(beginning).search
        texts += line_starts
        self.texts = sorted(texts, key=len, reverse=True)
        self.longest = max(map(len, texts), default=0)
        self.prefixes = {text[:length] for text in texts for length in range(1, len(text))}


def _any_first_byte(markers: tuple[bytes, ...]) -> bytes:
    return b"[%s]" % re.escape(bytes({marker[0] for marker in markers})) if markers else b"(?!)"


_compile = lru_cache(maxsize=1024)(Markers)


class Scanner:
    def __init__(self, ledger: Ledger, mode: MarkerMode) -> None:
        self.ledger = ledger
        self.data = ledger.raw
        self.position = 0
        self.limit = 0
        self.ending: Ending | None = None
        self._mode = mode

    def token_of(self, marker: bytes) -> int | None:
        """The ID by which a marker is recognised, or None if it is recognised in the bytes."""
        return self.ledger.vocabulary.marker_id(marker) if self._mode == "token" and len(marker) > 3 else None

    def markers(self, *markers: bytes, line_starts: tuple[bytes, ...] = ()) -> Markers:
        ids = [(self.token_of(marker), marker) for marker in markers]
        texts = tuple(marker for token, marker in ids if token is None)
        return _compile(texts, tuple((token, marker) for token, marker in ids if token is not None), line_starts)

    def at(self, markers: Markers) -> bytes | None:
        """The marker that starts here; empty if none does; None if it is too early to say."""
        data, position, limit = self.data, self.position, self.limit
        if marker := markers.tokens.get(self.ledger.added.get(position, -1)):
            if position + len(marker) <= limit:
                return marker
            return b"" if self.ending else None
        left = limit - position
        if not self.ending and (
            not left or (left < markers.longest and bytes(data[position:limit]) in markers.prefixes)
        ):
            return None
        for text in markers.texts:
            if data.startswith(text, position, limit):
                return text
        return b""

    def find(self, markers: Markers) -> bytes | None:
        """Move to the next marker and return it, or `b""` at the output's end.

        None means that more bytes are needed. The position has then moved as far as is safe.
        """
        while candidate := markers.candidate(self.data, self.position, self.limit):
            self.position = candidate.start()
            if (marker := self.at(markers)) != b"":
                return marker
            self.position += 1
        self.position = self.limit
        return b"" if self.ending else None

    def peek(self, *literals: bytes) -> Reading[bytes]:
        markers = self.markers(*literals)
        while (marker := self.at(markers)) is None:
            yield
        return marker

    def take(self, *literals: bytes) -> Reading[bytes]:
        marker = yield from self.peek(*literals)
        self.position += len(marker)
        return marker

    def until(self, *literals: bytes) -> Reading[bytes]:
        markers = self.markers(*literals)
        while (marker := self.find(markers)) is None:
            yield
        return marker

    def skip(self, run: re.Pattern[bytes] = SPACE) -> Reading[None]:
        """Move past a run of one class of bytes."""
        while True:
            if match := run.match(self.data, self.position, self.limit):
                self.position = match.end()
            if self.position < self.limit or self.ending:
                return
            yield

    def expect(self, *literals: bytes) -> Reading[bool]:
        """Move past each literal in turn, and any white space before it."""
        for literal in literals:
            yield from self.skip()
            if not (yield from self.take(literal)):
                return False
        return True

    def ahead(self, pattern: re.Pattern[bytes]) -> Reading[bytes]:
        """What the pattern matches here, without moving.

        Matches must be short, and every prefix of a match must match.
        """
        while True:
            match = pattern.match(self.data, self.position, self.limit)
            end = match.end() if match else self.position
            if end < self.limit or self.ending:
                return bytes(self.data[self.position : end])
            yield

    def look(self, reading: Reading[Result]) -> Reading[Result]:
        """Run a reader that marks nothing, and then restore the position."""
        start = self.position
        result = yield from reading
        self.position = start
        return result

    def starts_line(self) -> bool:
        """Whether only indentation stands before this place in its line."""
        return self.data[max(0, self.position - _INDENTATION) : self.position].rstrip(b" \t").endswith(b"\n")

    def has_added_token(self, length: int) -> bool:
        """Whether an added token starts in the next `length` bytes. Those bytes must already have arrived."""
        return any(offset in self.ledger.added for offset in range(self.position, self.position + length))

    def text_since(self, start: int) -> str:
        return self.data[start : self.position].decode(errors="replace")

    def at_end(self) -> Reading[bool]:
        while self.position == self.limit and not self.ending:
            yield
        return self.exhausted

    @property
    def exhausted(self) -> bool:
        """Like `at_end`, but it does not wait. Use it only after a read that has waited for the next byte."""
        return self.ending is not None and self.position == self.limit

    @property
    def at_eos(self) -> bool:
        """Like `exhausted`, but true only if the model itself ended the output."""
        return self.ending == "eos" and self.position == self.limit

    def ends_inside(self, literal: bytes) -> bool:
        """Whether all that is left of the output is the beginning of this literal, or nothing."""
        left, token = self.limit - self.position, self.token_of(literal)
        if left and token not in (None, self.ledger.added.get(self.position)):
            return False  # other tokens that spell a marker's beginning are text
        return self.ending is not None and left < len(literal) and self.data.startswith(literal[:left], self.position)

    def stopped_on(self, literal: bytes) -> bool:
        """Whether the output ends here because a stop string or stop token took this literal away."""
        if self.ending not in ("string", "token") or not self.ends_inside(literal):
            return False
        taken = self.data[self.position :].lstrip()[: len(literal)]
        return len(taken) > 1 and literal.startswith(taken)
