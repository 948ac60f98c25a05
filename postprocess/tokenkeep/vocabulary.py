"""The table from token IDs to bytes."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# GPT-2 spells the other bytes with the characters from U+0100 on.
_GPT2_ALPHABET = {256 + rank: byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_PROBE = "Tea, 2 cups?\n\n\tif  x<1: naïve 茶 한글 🍵 ꙮ\r\nend"
_CHECKED_TOKENS = 2000


class Pieces(dict[int, bytes]):
    def __missing__(self, token: int) -> bytes:
        """Models pad their vocabulary, and can sample an ID that the tokenizer lacks."""
        return b""


class Vocabulary:
    """Each token's bytes, and which tokens are more than text.

    `added` tokens can be markers, `special` ones are hidden unless a parser claims them, and `eos` ones end a turn.
    """

    def __init__(
        self,
        pieces: Mapping[int, bytes],
        *,
        added: Iterable[int] = (),
        special: Iterable[int] = (),
        eos: Iterable[int] = (),
    ) -> None:
        self.pieces = Pieces(pieces)
        self.special = frozenset(special)
        self.added = self.special.union(added)
        self.eos = frozenset(eos)
        self.tokenizer: Any = None
        """The tokenizer that the table was read from, if any. Some of SGLang's detectors consult it."""
        self._added_by_piece = {self.pieces[token]: token for token in sorted(self.added)}

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, *, eos: Iterable[int] = ()) -> Self:
        """Read a `transformers` tokenizer. `eos` adds to its own EOS. Raises `ValueError` if no table fits it."""
        added = {token: entry.content for token, entry in tokenizer.added_tokens_decoder.items()}
        special = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
        ordinary = {token: piece for piece, token in tokenizer.get_vocab().items() if token not in added}
        spellings: tuple[Callable[[str], bytes], ...] = (_byte_level, _sentencepiece)
        for spell in spellings:
            pieces = {token: spell(piece) for token, piece in ordinary.items()}
            pieces.update((token, text.encode()) for token, text in added.items())
            if _agrees(tokenizer, pieces, sorted(ordinary)):
                ends = {*eos, tokenizer.eos_token_id} - {None}
                vocabulary = cls(pieces, added=added, special=special.union(tokenizer.all_special_ids), eos=ends)
                vocabulary.tokenizer = tokenizer
                return vocabulary
        raise ValueError(
            f"cannot represent the tokenizer of {tokenizer.name_or_path} ({type(tokenizer).__name__}): its tokens "
            "are neither byte-level BPE nor SentencePiece with byte fallback, so their exact bytes are unknown"
        )

    def join(self, ids: Iterable[int]) -> bytes:
        """The raw bytes of these tokens."""
        return b"".join(map(self.pieces.__getitem__, ids))

    def marker_id(self, marker: bytes) -> int | None:
        """The added token that is exactly these bytes, if there is one."""
        return self._added_by_piece.get(marker)


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_GPT2_ALPHABET).encode("latin-1")
    except UnicodeEncodeError:  # `tokenizers` takes a piece outside the alphabet literally
        return piece.encode()


def _sentencepiece(piece: str) -> bytes:
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


def _agrees(tokenizer: Any, pieces: dict[int, bytes], ordinary: list[int]) -> bool:
    """Whether the table reads back what the tokenizer encodes, and spells a spread of tokens as it decodes them."""
    if _PROBE.encode() not in b"".join(pieces[token] for token in tokenizer.encode(_PROBE)):
        return False
    # Bytes that are not whole characters decode differently from one tokenizer to the next.
    spread = ordinary[:: len(ordinary) // _CHECKED_TOKENS + 1]
    whole = [token for token in spread if "\ufffd" not in pieces[token].decode(errors="replace")]
    decoded: str = tokenizer.decode(whole, clean_up_tokenization_spaces=False)
    return decoded.lstrip(" ") == b"".join(pieces[token] for token in whole).decode().lstrip(" ")
