"""Real prose and code that nothing was tuned to: the running Python's reference manual and standard library."""

import random
import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_MOST_CHARACTERS_A_TOKEN = 8


class Reader:
    """Reads on from a place in a text, and from its start after its end."""

    def __init__(self, text: str, start: int, tokenizer: Tokenizer) -> None:
        self._text = text
        self._place = start % len(text)
        self._tokenizer = tokenizer

    def read(self, tokens: int) -> str:
        """About so many, with no white space at the ends."""
        pieces = []
        while tokens > 0:
            window = self._text[self._place : self._place + min(tokens, 1000) * _MOST_CHARACTERS_A_TOKEN]
            spans = self._tokenizer.encode(window, add_special_tokens=False).offsets[:tokens]
            length = spans[-1][1]
            pieces.append(window[:length])
            self._place = (self._place + length) % len(self._text)
            tokens -= len(spans)
        return "".join(pieces).strip() or self.read(10)


@cache
def prose() -> str:
    return "\n".join(topics.values())


@cache
def code() -> str:
    files = []
    for entry in sorted(Path(sysconfig.get_path("stdlib")).iterdir()):
        if entry.suffix == ".py" and not entry.name.startswith("_sysconfigdata"):
            files.append(entry)
        elif entry.is_dir() and entry.name not in _LEFT_OUT:
            files += sorted(file for file in entry.rglob("*.py") if _LEFT_OUT.isdisjoint(file.relative_to(entry).parts))
    random.Random(0).shuffle(files)
    return "\n".join(file.read_text(encoding="utf-8", errors="replace") for file in files)
