"""Reading a format's literals where the model has misspelled them. Every look ahead here has a bounded length."""

import re
from collections.abc import Callable, Iterable
from difflib import SequenceMatcher
from functools import lru_cache
from os.path import commonprefix

from .scanner import Reading, Scanner

FRAGMENT = re.compile(rb"<?[^<>{\n]{0,48}>?")
"""A tag, or what is left of one."""
WORD = re.compile(rb"[\w.-]{0,128}")

_LIKENESS = 0.7  # `</param>` passes for `</parameter>`, and `</pre>` does not
_SHORTEST = 3
_MOST_WORDS = 12


def is_word(text: str) -> bool:
    return WORD.fullmatch(text.encode()) is not None


def has_word(literal: bytes) -> bool:
    """Whether this is more than the punctuation that ends a tag."""
    return re.search(rb"\w", literal) is not None


@lru_cache(maxsize=1024)
def resembles(written: bytes, literal: bytes) -> bool:
    one, other = written.decode(errors="replace").lower(), literal.decode().lower()
    return SequenceMatcher(None, one, other).ratio() >= _LIKENESS


def take_garbled(scanner: Scanner, literal: bytes) -> Reading[bool]:
    """Move past a misspelling of this literal."""
    if literal.count(b"<") > 1:
        return False  # its tags are also those of the format's other literals
    written = yield from scanner.ahead(FRAGMENT)
    if (last := written.find(literal[-1:], len(literal) // 2)) >= 0:
        written = written[: last + 1]
    if written == literal:
        return False  # ordinary tokens that spell a marker are text
    stump = commonprefix([written, literal])  # noqa: RUF071
    if written.lower().endswith(literal[-1:]) and resembles(written, literal):
        scanner.position += len(written)
    elif len(stump) >= _SHORTEST and (stump == written or stump == literal[:-1]):
        scanner.position += len(stump)
    else:
        return False
    return True


class NameFinder:
    """Finds a known name behind what is left of the literals that should stand before it."""

    def __init__(self, literals: Iterable[bytes]) -> None:
        spelled = b" ".join(literals)
        self._words = [*re.findall(rb"[\w.-]+", spelled), b"name"]
        punctuation = re.sub(rb"[\w.-]", b"", spelled) + b"<>/=:\"'"
        self._punctuation = re.compile(rb"[\s%s]{0,32}" % re.escape(punctuation))

    def find(self, scanner: Scanner, known: Callable[[str], str | None]) -> Reading[str | None]:
        """Move past the first word that `known` maps to a name. Give up at a word that is not part of the format."""
        for _ in range(_MOST_WORDS):
            punctuation = yield from scanner.ahead(self._punctuation)
            scanner.position += len(punctuation)
            word = yield from scanner.ahead(WORD)
            scanner.position += len(word)
            is_attribute = yield from scanner.peek(b"=")
            for prefix in b"", *self._words:  # the punctuation before the name may be what is missing
                if not is_attribute and word.startswith(prefix) and (name := known(word[len(prefix) :].decode())):
                    return name
            names_a_tag = word and punctuation.endswith(b"<")
            if not names_a_tag and not any(resembles(word, own) for own in self._words):
                break
        return None


name_finder = lru_cache(maxsize=64)(NameFinder)
