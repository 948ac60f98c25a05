"""`fastokens` in place of `tokenizers` for long text, if it gives a model's own IDs."""

import os
import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import fastokens

from tokenkeep import Vocabulary

from ..core.packed import Packed, pack

CACHE_BYTES = 32 << 20
"""The size of fastokens' cache of the texts between markers and their IDs.

A conversation repeats those texts even when an earlier part of it has changed.
"""

# fastokens keeps up to 100 MB of words for each thread that it runs in, so it gets one thread and starts no others.
_THREAD = ThreadPoolExecutor(1, "tokenkeep-encoder")
os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
_IN_USE = threading.Lock()
_FEW, _SHORT = 200, 4096  # Texts of up to this many characters skip that thread when it is idle, and when it is busy.

_AWKWARD = (
    *("word", " word", "  Two  spaces  ", "\n", "\n\n \n", "\r\n\t", " " * 70, "/a//b;\n/", "▁Ġ<0x41>"),
    *("I'M, he'll; ſ's", "1234567.890", "camelCaseURL", "e\u0301 é \u212b ﬁ ①", "茶とチャ 차", "👨\u200d🎨🫖"),
    "\x00\x7f\x85\xa0\u2028\u3000\ufeff",
)
_CHARACTERS = [chr(point) for point in range(1, 0x20000, 61) if not 0xD800 <= point < 0xE000]


class Unfit(Exception):
    """Says why the model's own tokenizer must do all the work."""


class FastEncoder:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        """Raises `Unfit`."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise Unfit("fastokens needs a tokenizer.json")
        try:
            self._tokenizer = fastokens.Tokenizer.from_json_str(backend.to_str())
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
            self._tokenizer.enable_segment_cache(CACHE_BYTES)
            for text, special in _samples(vocabulary):
                own = tokenizer.encode(text, add_special_tokens=special)
                if self.encode(text, add_special_tokens=special).tolist() != own:
                    raise Unfit("fastokens gives other IDs for this tokenizer")
        except ValueError:
            raise Unfit("fastokens lacks a part of this tokenizer") from None

    def is_quicker_for(self, text: str) -> bool:
        """Whether to use fastokens. A short text may be on the event loop, which must not wait behind a long one."""
        return len(text) > (_SHORT if _IN_USE.locked() else _FEW)

    def encode(self, text: str, *, add_special_tokens: bool) -> Packed:
        """Raises `ValueError` where a text is too much for its regular expressions."""
        with _IN_USE:
            ids, _ = _THREAD.submit(self._tokenizer.encode_batch_flat, [text], add_special_tokens).result()
        return pack(ids)


def _samples(vocabulary: Vocabulary) -> Iterator[tuple[str, bool]]:
    """Test texts, each with whether to add special tokens.

    Tokenizers treat the start of a text and the text beside a marker specially, so both are covered.
    """
    chance = random.Random(0)
    markers = [vocabulary.pieces[token].decode() for token in sorted(vocabulary.added)]
    yield from product((text + "".join(markers[:1]) + text for text in _AWKWARD), (False, True))
    yield "".join(f"{each}a{each} \n{each} {each.upper()}{chance.choice(_AWKWARD)}" for each in markers), True
    yield " ".join(character + chance.choice("a1. ") for character in _CHARACTERS), False
    yield vocabulary.join(chance.choices(sorted(vocabulary.pieces), k=4000)).decode(errors="replace"), False
