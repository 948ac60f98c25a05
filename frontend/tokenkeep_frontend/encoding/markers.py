"""Finds markers, such as `<|im_end|>`, in text, and escapes each by putting a seam inside it.

A seam is a secret word. The encoder splits the text there and drops the word, so no token reaches across a seam.
"""

import re
import secrets
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from typing import Literal

from ..core.cancellation import stop_if_abandoned

Form = Literal["NFD", "NFKD"]
"""The Unicode forms in which markers are searched for.

Texts that are equal under NFC or NFKC are equal under these too, and these can be applied character by character.
"""


def secret_word() -> str:
    """A random word of digits, since digits come through a template's `tojson` and `upper` unchanged.

    Its only 9 is its first digit, so digits next to it cannot make a search match at the wrong offset.
    """
    return "9" + "".join(secrets.choice("012345678") for _ in range(24))


SEAM = secret_word()
# Tokenizers split after a word anyway, so a seam there changes no other token.
_FIRST_WORD = re.compile(r"[^A-Za-z]*[A-Za-z]+(?=[^A-Za-z])|.", re.DOTALL)


class Markers:
    def __init__(self, texts: Iterable[str], form: Form | None = None) -> None:
        """`form` is for a tokenizer that looks for markers in normalized text."""
        self.form = form
        self.texts = sorted(set(texts))
        # There is a pattern for each first character, since a fixed start makes a search several times as fast.
        groups = groupby(sorted(map(self._normal, self.texts)), lambda text: text[0])
        self._patterns = [(first, re.compile(any_of(group))) for first, group in groups]

    def are_in(self, text: str) -> bool:
        if self.form:
            text = self._normal(text)
        for first, pattern in self._patterns:  # noqa: SIM110 - a generator would double the cost of a short text
            if first in text and pattern.search(text):
                return True
        return False

    def escape(self, text: str) -> str:
        """The text with a seam inside each marker, so that the tokenizer finds no marker in it."""
        if not self.are_in(text):
            return text
        seams = set()
        for marker in self.find_all(self._normal(text)):
            word = _FIRST_WORD.match(marker[0])
            assert word
            seams.add(marker.start() + word.end())
        if self.form:
            ends = list(accumulate(len(self._normal(character)) for character in text))
            seams = {bisect_left(ends, seam) + 1 for seam in seams}
        return with_seams(text, seams)

    def find_all(self, text: str) -> Iterator[re.Match[str]]:
        """Every marker in the text, overlapping ones included, in no particular order."""
        for _, pattern in self._patterns:
            position = 0
            while marker := pattern.search(text, position):
                stop_if_abandoned()
                yield marker
                position = marker.start() + 1

    def _normal(self, text: str) -> str:
        return unicodedata.normalize(self.form, text) if self.form else text


def with_seams(text: str, places: Iterable[int]) -> str:
    cuts = [0, *sorted(places), len(text)]
    return SEAM.join(text[start:end] for start, end in pairwise(cuts))


def any_of(texts: Iterable[str]) -> str:
    """A pattern that matches the shortest of these texts. It is a trie, so thousands cost no more than a few."""
    texts = sorted(texts)
    if not texts:
        return "(?!)"
    if len(texts) == 1 or not texts[0]:
        return re.escape(texts[0])
    groups = groupby(texts, lambda text: text[0])
    branches = [re.escape(first) + any_of(text[1:] for text in group) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
