"""From text to IDs, with a way to keep chosen text from becoming marker tokens."""

import re
import secrets
from functools import cached_property
from itertools import pairwise
from typing import Any

from tokenkeep import Vocabulary

from ..errors import too_long
from .cancelling import stop_if_abandoned

# Stands inside an escaped marker while the template renders. Letters and digits come through `tojson` unchanged.
_SEAM = f"seam{secrets.token_hex(12)}"
# Tokenizers split after a word anyway, so a seam there changes no other token.
_FIRST_WORD = re.compile(r"[^A-Za-z]*[A-Za-z]+(?=[^A-Za-z])|.", re.DOTALL)

_USUAL_BYTES = 6  # few prompts have more for each token, so few that fit are encoded twice
_PIECE = 1 << 15
_CUT_ERROR = 64  # more tokens than cutting a word or a marker in two can add


class Encoder:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._tokenizer = tokenizer
        # Some tokenizers that add nothing take a slow path when they are given any keyword.
        self._bare = {"add_special_tokens": False} if tokenizer.encode("") else {}

    def encode(self, text: str, *, add_special_tokens: bool = False, most: int | None = None) -> list[int]:
        """Text that is plainly more than `most` tokens is refused, at a cost that depends on `most` alone."""
        if most is not None and len(text.encode(errors="replace")) > most * _USUAL_BYTES:
            self._refuse_if_longer(text, most)
        stop_if_abandoned()
        first, *rest = text.split(_SEAM)
        ids: list[int] = self._tokenizer.encode(first, **({} if add_special_tokens else self._bare))
        for part in rest:
            # After a marker, SentencePiece does not add the space that it puts before a new text.
            ids += self._tokenizer.encode(self._markers[0] + part, **self._bare)[1:]
        return ids

    def escape(self, text: str) -> str:
        """Text in which `encode` finds no added token."""
        seams, position = set(), 0
        while marker := self._marker.search(text, position):
            word = _FIRST_WORD.match(marker[0])
            seams.add(marker.start() + (word.end() if word else 1))
            position = marker.start() + 1
        cuts = [0, *sorted(seams), len(text)]
        return _SEAM.join(text[start:end] for start, end in pairwise(cuts))

    def _refuse_if_longer(self, text: str, most: int) -> None:
        """Encoding takes 300 bytes of memory for each byte, so the text is counted piece by piece."""
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self.encode(text[start : start + _PIECE])) - _CUT_ERROR
            if count > most:
                raise too_long(f"the prompt alone is more than {most} tokens")

    @cached_property
    def _markers(self) -> list[str]:
        texts = (self.vocabulary.pieces[token].decode() for token in sorted(self.vocabulary.added))
        return sorted((text for text in texts if len(text.strip()) > 1), key=len)  # the shortest is the one to break

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._markers)) or "(?!)")
