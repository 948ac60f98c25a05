"""From text to IDs, with a way to keep chosen text from becoming marker tokens."""

import re
import secrets
from functools import cached_property
from itertools import pairwise
from typing import Any

from tokenkeep import Vocabulary

# Stands inside an escaped marker while the template renders. Letters and digits come through `tojson` unchanged.
_SEAM = f"seam{secrets.token_hex(12)}"
# Tokenizers split after a word anyway, so a seam there changes no other token.
_FIRST_WORD = re.compile(r"[^A-Za-z]*[A-Za-z]+(?=[^A-Za-z])|.", re.DOTALL)


class Encoder:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._tokenizer = tokenizer
        # Some tokenizers that add nothing take a slow path when they are given any keyword.
        self._bare = {"add_special_tokens": False} if tokenizer.encode("") else {}

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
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

    @cached_property
    def _markers(self) -> list[str]:
        texts = (self.vocabulary.pieces[token].decode() for token in sorted(self.vocabulary.added))
        return sorted((text for text in texts if len(text.strip()) > 1), key=len)  # the shortest is the one to break

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._markers)) or "(?!)")
