"""From text to IDs, with ways to keep chosen text from becoming marker tokens, or to dictate its IDs."""

import math
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenkeep import Vocabulary

from ..core.cancellation import stop_if_abandoned
from ..core.packed import Packed, pack
from ..errors import TooLong
from .fast import FastEncoder, Unfit
from .markers import SEAM, Markers

# A pin is text that carries the IDs it must encode to: `PIN<text PIN=1,2,3>`. Code that handles a prompt can still
# search a pin's text, and can cut the prompt anywhere outside a pin.
_PIN = f"pin{secrets.token_hex(12)}"
_PINNED = re.compile(rf"{_PIN}<.*?{_PIN}=([\d,]+)>", re.DOTALL)

_USUAL_BYTES = 6  # Few texts have more bytes per token, so few that fit are encoded twice by `refuse_if_longer`.
_LEADS = 20  # How many markers `_lead` tries.
# These are in characters. No text up to the first length is cut, and `_first_cut` probes up to the second.
_NEVER_CUT, _LONGEST_TRIED = 20_000, 2_000_000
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
        """Raises `TooLong` for a text that is plainly over `most` tokens, without encoding all of it."""
        parts = _PINNED.split(text) if _PIN in text else [text]
        free, pinned = parts[::2], parts[1::2]
        if most is not None:
            self.refuse_if_longer("".join(free), most)
        stop_if_abandoned()
        ids = self._encode(free[0], add_special_tokens=add_special_tokens)
        for numbers, after in zip(pinned, free[1:], strict=True):
            ids.extend(map(int, numbers.split(",")))
            ids += self._encode(SEAM + after)
        return ids

    def encode_more(self, text: str, *, most: int | None = None) -> list[int]:
        """Encode text that follows other tokens, without the space that some tokenizers put before a new text."""
        return self.encode(SEAM + text, most=most)

    def escape(self, text: str) -> str:
        """The text with a seam inside each marker, so that `encode` treats the marker as ordinary text."""
        return self.markers.escape(text)

    @cached_property
    def markers(self) -> Markers:
        """The vocabulary's added tokens, except those that are only white space or are words added by a fine-tune."""
        vocabulary = self.vocabulary
        words = {token for token in vocabulary.added if self._decode([token]).strip().isalnum()}
        return self.markers_of(vocabulary.added - (words - vocabulary.special))

    def markers_of(self, tokens: Collection[int]) -> Markers:
        """The markers for these tokens, in every spelling that the tokenizer's normalizer would turn into them."""
        texts = {text for token in tokens if len(text := self._decode([token]).strip()) > 1}
        normalizer = getattr(getattr(self._tokenizer, "backend_tokenizer", None), "normalizer", None)
        entries = self._tokenizer.added_tokens_decoder
        if normalizer is None or not any(entries[token].normalized for token in tokens if token in entries):
            return Markers(texts)
        normal = normalizer.normalize_str(" \u212a\uff1c")  # the Kelvin sign, and a wide <
        if "▁" in normal:
            texts |= {text.replace("▁", " ") for text in texts}
        if "<" in normal:
            return Markers(texts, "NFKD")
        return Markers(texts, "NFD" if "K" in normal else None)

    def last_marker(self, text: bytes, end: int) -> int:
        """Where the last marker before `end` starts, or -1 if there is none."""
        reach = 256
        while True:
            ending = text[max(0, end - reach) : end].decode(errors="ignore")
            found = max(self.markers.find_all(ending), key=lambda marker: marker.start(), default=None)
            if found:
                return text.rfind(found[0].encode(), 0, end)
            if reach >= end:
                return -1
            reach *= 16

    def cuts_text_of(self, length: int) -> bool:
        """Whether the tokenizer may split a text this long at a fixed offset, even in a marker, as Kimi K2's does."""
        return length > _NEVER_CUT and length > self._first_cut

    def pin(self, ids: list[int]) -> str:
        """Text that encodes to these ordinary tokens. A search for a marker finds none in it."""
        return f"{_PIN}<{self.escape(self._decode(ids))}{_PIN}={','.join(map(str, ids))}>"

    def text_of(self, ids: list[int]) -> str:
        """Text that encodes to exactly these IDs. A stretch is pinned only if its plain text would get other IDs."""
        text = self._decode(ids)
        if self._encode(text).tolist() == ids:
            return text
        parts: list[str] = []
        for is_added, group in groupby(ids, self.vocabulary.added.__contains__):
            run = list(group)
            text = self._decode(run)
            is_usual = is_added or self._encode(SEAM + text if parts else text).tolist() == run
            parts.append(text if is_usual else self.pin(run))
        return "".join(parts)

    def refuse_if_longer(self, text: str, most: int) -> None:
        """Raise `TooLong` if a long text has more than `most` tokens.

        `tokenizers` needs 300 bytes of memory for each byte of text, so the text is counted piece by piece.
        """
        if len(text if self._fast else text.encode(errors="replace")) <= most * _USUAL_BYTES:
            return
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self.encode_packed(text[start : start + _PIECE])) - _CUT_ERROR
            if count > most:
                raise TooLong(count, most)

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> Packed:
        first, *rest = text.split(SEAM)
        ids = self._encode_part(first, add_special_tokens=add_special_tokens)
        for part in rest:
            stop_if_abandoned()
            lead, count = self._lead
            ids += self._encode_part(lead + part, add_special_tokens=False)[count:]
        return ids

    def _encode_part(self, text: str, *, add_special_tokens: bool) -> Packed:
        if self._fast and self._fast.is_quicker_for(text):
            with suppress(ValueError):
                return self._fast.encode(text, add_special_tokens=add_special_tokens)
        return pack(self._tokenizer.encode(text, **({} if add_special_tokens else self._bare)))

    def _decode(self, ids: list[int]) -> str:
        return self.vocabulary.join(ids).decode(errors="replace")

    @cached_property
    def _first_cut(self) -> float:
        if hasattr(self._tokenizer, "backend_tokenizer") or not self.markers.texts:
            return math.inf
        unit = max(self.markers.texts, key=len) + " "
        ids, count = self._encode(unit), _LONGEST_TRIED // len(unit)
        for lead in "", "\n\n":  # A cut shows only if it falls inside a marker, so two alignments are tried.
            whole = self._encode(lead + unit * count)[len(self._encode(lead)) :]
            changed = (n for n in range(count) if whole[n * len(ids) : (n + 1) * len(ids)] != ids)
            count = next(changed, count)
        return count * len(unit)

    @cached_property
    def _lead(self) -> tuple[str, int]:
        """A text to put before a part so that the part is encoded unchanged, and that text's count of tokens.

        SentencePiece adds a space before a new text, and some tokenizers of its kind add one after a marker too. A
        marker may also swallow the space that follows it. So several markers are tried.
        """
        for lead in *sorted(self.markers.texts, key=len)[:_LEADS], "\n":
            count = len(self._encode_part(lead, add_special_tokens=False))
            parts = "a", " a", "\na"
            after = [self._encode_part(lead + part, add_special_tokens=False)[count:] for part in parts]
            if count == 1 and tuple(self._decode(ids.tolist()) for ids in after) == parts:
                break
        return lead, count
