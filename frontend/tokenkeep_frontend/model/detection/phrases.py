"""Cutting a template's markup where one literal ends and the next begins."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from tokenkeep.declarations import Layout

_ATOM = r"\[/?[A-Z][A-Z_ ]+\]|\s+|\w+|."
_LIST_SIGNS = frozenset("[],;")


class Phrases:
    def __init__(self, tokens: Iterable[str]) -> None:
        """`tokens` are the tokenizer's added tokens, which are never split."""
        self._tokens = {token for token in tokens if token.strip()}
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._atom = re.compile("|".join((*map(re.escape, longest_first), _ATOM)), re.DOTALL)

    def of(self, text: str) -> Layout:
        """Split markup into literals: `</a><b name="` gives `</a>` and `<b name="`.

        A word between two tokens joins them, so `<|open|>tools<|sep|>` is one literal.
        """
        atoms = self._atom.findall(text)
        phrases = atoms[:1]
        for before, atom in pairwise(atoms):
            if self._is_boundary(before, atom):
                phrases.append(atom)
            else:
                phrases[-1] += atom
        # The white space at either end of a phrase stands apart.
        return tuple(part for phrase in phrases for part in phrase.partition(phrase.strip() or phrase) if part)

    def atoms(self, text: str) -> Layout:
        """Tokens, words, runs of white space, and single signs."""
        return tuple(self._atom.findall(text))

    def is_token(self, atom: str) -> bool:
        return atom in self._tokens

    def is_marker(self, phrase: str) -> bool:
        """Whether the phrase begins with an added token or a bracket, and so is unlikely in prose."""
        first = self._atom.match(phrase)
        return first is not None and (first[0] in self._tokens or (first[0][0] in "<[" and len(phrase) > 2))

    def _is_boundary(self, before: str, after: str) -> bool:
        if any("\n" in atom or atom in _LIST_SIGNS for atom in (before, after)):
            return True
        return before.endswith((">", "]")) and (after.startswith(("<", "[")) or after in self._tokens)


def shared_start(one: Sequence[str], other: Sequence[str]) -> Layout:
    """The longest common prefix that does not end in white space."""
    length = 0
    for index, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        if mine != theirs:
            break
        if mine.strip():
            length = index + 1
    return tuple(one[:length])


def shared_end(one: Sequence[str], other: Sequence[str]) -> Layout:
    """The longest common suffix that does not begin with white space."""
    return shared_start(one[::-1], other[::-1])[::-1]


def without_end(layout: Layout, end: Layout) -> Layout:
    return layout[: len(layout) - len(end)]


def between(text: str, first: str, second: str) -> str:
    """What stands after `first` and before the next `second`."""
    return text.partition(first)[2].partition(second)[0]
