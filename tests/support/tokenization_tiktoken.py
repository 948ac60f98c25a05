"""A tokenizer that is remote code, with the habits of Kimi's."""

from pathlib import Path
from typing import ClassVar

import tiktoken
from transformers import PreTrainedTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode


class TiktokenTokenizer(PreTrainedTokenizer):
    vocab_files_names: ClassVar = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, added_tokens_decoder, pattern=r" ?\w+|\s+|[^\w\s]+", **kwargs):
        from base64 import b64decode

        lines = Path(vocab_file).read_text().splitlines()
        ranks = {b64decode(line.split()[0]): rank for rank, line in enumerate(lines)}
        added = {token.content: number for number, token in added_tokens_decoder.items()}
        self.model = tiktoken.Encoding("tiny", pat_str=pattern, mergeable_ranks=ranks, special_tokens=added)
        alphabet = bytes_to_unicode()
        pieces = map(self.model.decode_single_token_bytes, range(self.model.n_vocab))
        self.pieces = ["".join(alphabet[byte] for byte in piece) for piece in pieces]
        super().__init__(added_tokens_decoder=added_tokens_decoder, **kwargs)

    @property
    def vocab_size(self):
        return len(self.pieces)

    def get_vocab(self):
        return {piece: number for number, piece in enumerate(self.pieces)}

    def _convert_token_to_id(self, token):
        return self.pieces.index(token)

    def _convert_id_to_token(self, index):
        return self.pieces[index]

    def encode(self, text, **kwargs):
        assert not kwargs, "keywords take the slow path"
        return self.model.encode(text, allowed_special="all")

    def decode(self, token_ids, **kwargs):
        return self.model.decode(token_ids)

    def apply_chat_template(self, conversation, tools=None, **kwargs):
        prepared = [{**tool, "prepared": True} for tool in tools] if tools else None
        return super().apply_chat_template(conversation, tools=prepared, **kwargs)
