"""From text to IDs, with ways to keep chosen text from becoming marker tokens, or to dictate its IDs."""

import re
import secrets
from contextlib import suppress
from functools import cached_property
from itertools import groupby, pairwise
from threading import current_thread, main_thread
from typing import Any

from tokenkeep import Vocabulary

from ..errors import TooLong
from .cancelling import stop_if_abandoned
from .fast_encoding import FastEncoder, Unfit
from .packed import Packed, pack

# Stands inside an escaped marker while the template renders. Letters and digits come through `tojson` unchanged.
_SEAM = f"seam{secrets.token_hex(12)}"
# Tokenizers split after a word anyway, so a seam there changes no other token.
_FIRST_WORD = re.compile(r"[^A-Za-z]*[A-Za-z]+(?=[^A-Za-z])|.", re.DOTALL)

# Text with the IDs that it is to have. All that reads a prompt can still search the text, and cut it elsewhere.
_PIN = f"pin{secrets.token_hex(12)}"
_PINNED = re.compile(rf"{_PIN}<.*?{_PIN}=([\d,]+)>", re.DOTALL)

_FEW = 400  # characters, which are not worth handing to the fast encoder's thread
_FEW_ON_LOOP = 4096  # more than a tiny body's; the event loop must not queue there behind a long text
_USUAL_BYTES = 6  # few prompts have more for each token, so few that fit are encoded twice
_PIECE = 1 << 15
_CUT_ERROR = 64  # more tokens than cutting a word or a marker in two can add


class Encoder:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, *, fast: bool = True) -> None:
        self.vocabulary = vocabulary
        self._tokenizer = tokenizer
        # Some tokenizers that add nothing take a slow path when they are given any keyword.
        self._bare = {"add_special_tokens": False} if tokenizer.encode("") else {}
        self._fast: FastEncoder | None = None
        self.name = type(tokenizer).__name__
        if fast:
            try:
                self._fast = FastEncoder(tokenizer, vocabulary)
                self.name = "fastokens, checked against the model's tokenizer"
            except Unfit as reason:
                self.name += f", since {reason}"

    def encode(self, text: str, *, add_special_tokens: bool = False, most: int | None = None) -> list[int]:
        return self.encode_packed(text, add_special_tokens=add_special_tokens, most=most).tolist()

    def encode_packed(self, text: str, *, add_special_tokens: bool = False, most: int | None = None) -> Packed:
        """Text that is plainly more than `most` tokens is refused, at a cost that depends on `most` alone."""
        parts = _PINNED.split(text) if _PIN in text else [text]
        free, pinned = parts[::2], parts[1::2]
        if most is not None:
            self.refuse_if_longer("".join(free), most)
        stop_if_abandoned()
        ids = self._encode(free[0], add_special_tokens=add_special_tokens)
        for numbers, after in zip(pinned, free[1:], strict=True):
            ids.extend(map(int, numbers.split(",")))
            ids += self._encode(_SEAM + after)
        return ids

    def encode_more(self, text: str, *, most: int | None = None) -> list[int]:
        """For text that follows other tokens."""
        return self.encode(_SEAM + text, most=most)

    def escape(self, text: str) -> str:
        """Text in which `encode` finds no added token."""
        seams, position = set(), 0
        while marker := self._marker.search(text, position):
            word = _FIRST_WORD.match(marker[0])
            seams.add(marker.start() + (word.end() if word else 1))
            position = marker.start() + 1
        cuts = [0, *sorted(seams), len(text)]
        return _SEAM.join(text[start:end] for start, end in pairwise(cuts))

    def has_marker(self, text: str) -> bool:
        return self._marker.search(text) is not None

    def pin(self, ids: list[int]) -> str:
        """Text that encodes to these ordinary tokens. A search for a marker finds none in it."""
        return f"{_PIN}<{self.escape(self._decode(ids))}{_PIN}={','.join(map(str, ids))}>"

    def text_of(self, ids: list[int]) -> str:
        """Text that encodes to exactly these IDs. It is pinned only where it would get others."""
        text = self._decode(ids)
        if self._encode(text).tolist() == ids:
            return text
        parts: list[str] = []
        for is_added, group in groupby(ids, self.vocabulary.added.__contains__):
            run = list(group)
            text = self._decode(run)
            is_usual = is_added or self._encode(_SEAM + text if parts else text).tolist() == run
            parts.append(text if is_usual else self.pin(run))
        return "".join(parts)

    def refuse_if_longer(self, text: str, most: int) -> None:
        """`tokenizers` takes 300 bytes of memory for each byte, so the text is counted piece by piece."""
        if len(text if self._fast else text.encode(errors="replace")) <= most * _USUAL_BYTES:
            return
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self.encode_packed(text[start : start + _PIECE])) - _CUT_ERROR
            if count > most:
                raise TooLong(count, most)

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> Packed:
        first, *rest = text.split(_SEAM)
        ids = self._encode_part(first, add_special_tokens=add_special_tokens)
        for part in rest:
            # After a marker, SentencePiece does not add the space that it puts before a new text.
            ids += self._encode_part(self._markers[0] + part, add_special_tokens=False)[1:]
        return ids

    def _encode_part(self, text: str, *, add_special_tokens: bool) -> Packed:
        if self._fast and len(text) > (_FEW_ON_LOOP if current_thread() is main_thread() else _FEW):
            with suppress(ValueError):
                return self._fast.encode(text, add_special_tokens=add_special_tokens)
        return pack(self._tokenizer.encode(text, **({} if add_special_tokens else self._bare)))

    def _decode(self, ids: list[int]) -> str:
        return self.vocabulary.join(ids).decode(errors="replace")

    @cached_property
    def _markers(self) -> list[str]:
        texts = (self.vocabulary.pieces[token].decode() for token in sorted(self.vocabulary.added))
        return sorted((text for text in texts if len(text.strip()) > 1), key=len)  # the shortest is the one to break

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._markers)) or "(?!)")


def unescape(text: str) -> str:
    """Undoes `Encoder.escape`."""
    return text.replace(_SEAM, "")
