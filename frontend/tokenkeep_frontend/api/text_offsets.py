"""Where each token starts in a completion's text."""

from codecs import getincrementaldecoder
from collections.abc import Iterable, Iterator
from itertools import groupby

Shown = bytes | None
"""What a token adds to a text. None is for a hidden one, on whose two sides the text is decoded separately."""


class TextOffsets:
    """Follows a text, from the character `start` on, token by token."""

    def __init__(self, start: int = 0) -> None:
        self.text_length = start
        """Of the text that was sent. Tokens beyond a cut have none of it."""
        self._decoder = getincrementaldecoder("utf-8")("replace")
        self._characters = start

    def of(self, tokens: Iterable[Shown]) -> Iterator[int]:
        decoder = self._decoder
        for shown in tokens:
            piece = shown or b""
            # The first byte decides which character the token starts in: the one it has completed, or an open one.
            self._characters += len(decoder.decode(piece[:1], final=shown is None))
            completed = bool(piece) and not decoder.getstate()[0]
            offset = self._characters - 1 if completed else self._characters
            self._characters += len(decoder.decode(piece[1:]))
            yield min(offset, self.text_length)


def text_of(tokens: Iterable[Shown]) -> str:
    runs = groupby(tokens, key=type)
    return "".join(b"".join(filter(None, run)).decode(errors="replace") for _, run in runs)
