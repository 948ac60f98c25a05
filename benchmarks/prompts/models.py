"""The models' folders. Each is a real vocabulary with a family's template, and that family's markers as tokens."""

import base64
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from ..bench import Bench
from ..environments import ROOT
from ..processes import Parsers
from ..workloads import CONTEXT, KEY, Workload, around_argument
from .rows import DEEPSEEK, GEMMA, QWEN3, SLOW, TIKTOKEN, VISION


@dataclass(frozen=True)
class Family:
    tool_parser: str
    dynamo: Parsers
    smg: Parsers
    ends: tuple[str, ...]
    """The first is EOS, and the last ends a turn with a call."""
    bos: str | None = None
    special: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    """Tokens that are not special."""
    reasoning: tuple[str, str] | None = None
    """What the model writes around it. None if the template's default is not to think."""


_QWEN3 = Family(
    "qwen25",
    dynamo=Parsers("qwen3", "hermes"),
    smg=Parsers("qwen3", "qwen"),
    ends=("<|im_end|>",),
    special=("<|im_start|>",),
    markers=("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    reasoning=("<think>\n", "\n</think>\n\n"),
)
_FAMILIES = {
    QWEN3: _QWEN3,
    SLOW: _QWEN3,
    TIKTOKEN: _QWEN3,
    VISION: replace(_QWEN3, tool_parser="qwen3_coder", reasoning=("", "\n</think>\n\n")),
    GEMMA: Family(
        "gemma4",
        dynamo=Parsers("gemma4", "gemma4"),
        smg=Parsers("gemma4", "gemma4"),
        ends=("<turn|>", "<|tool_response>"),
        bos="<bos>",
        special=(
            *("<|turn>", "<|think|>", "<|channel>", "<channel|>", '<|"|>'),
            *("<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<tool_response|>"),
        ),
    ),
    DEEPSEEK: Family(
        "deepseekv32",
        # The parsers of its own name would take the whole reply for reasoning.
        dynamo=Parsers("basic", "deepseek_v3_2"),
        smg=Parsers("passthrough", "deepseek32"),
        ends=("<｜end▁of▁sentence｜>",),
        bos="<｜begin▁of▁sentence｜>",
        markers=("<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"),
    ),
}


class Model:
    def __init__(self, name: str, bench: Bench, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.family = family = _FAMILIES[name]
        source = bench.folder
        if name == SLOW and bench.options.slow_tokenizer:
            source = bench.options.slow_tokenizer
        self.tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
        self._add_markers()
        self.image_pad: int | None = self.tokenizer.token_to_id("<|image_pad|>") if name == VISION else None

        template = bench.writer.tokenizer.chat_template
        if name in bench.options.templates:
            template = bench.options.templates[name].read_text(encoding="utf-8")
        added = self.tokenizer.get_added_tokens_decoder()
        settings = json.loads((source / "tokenizer_config.json").read_bytes()) | {
            "added_tokens_decoder": {number: token.__getstate__() for number, token in added.items()},
            "bos_token": family.bos,
            "eos_token": family.ends[0],
            "chat_template": template,
            "model_max_length": CONTEXT,
        }
        ends = {"eos_token_id": list(map(self.tokenizer.token_to_id, family.ends))}
        config = json.loads((bench.folder / "config.json").read_bytes()) | ends
        config |= {"max_position_embeddings": CONTEXT, "vocab_size": self.tokenizer.get_vocab_size()}
        if self.image_pad:
            config["image_token_id"] = self.image_pad

        folder.mkdir()
        if name == TIKTOKEN:
            settings |= self._save_as_class()
        else:
            self.tokenizer.save(str(folder / "tokenizer.json"))
        for file, content in ("tokenizer_config", settings), ("config", config), ("generation_config", ends):
            (folder / f"{file}.json").write_text(json.dumps(content))
        if name == SLOW and self.tokenizer.token_to_id("▁") is not None:
            # From here on it writes replies, which have no space after a marker. SentencePiece would add one.
            self.tokenizer.normalizer = normalizers.Replace(" ", "▁")

    def answer(self, reasoning: str, text: str) -> Workload:
        written, reasoning = self._thought(reasoning)
        return Workload("reasoning", self._encode(written + text + self.family.ends[0]), text, reasoning)

    def call(self, reasoning: str, argument: str) -> Workload:
        written, reasoning = self._thought(reasoning)
        before, after, in_json = around_argument(self.family.tool_parser)
        value = json.dumps(argument, ensure_ascii=False)[1:-1] if in_json else argument
        ids = self._encode(written + before + value + after + self.family.ends[-1])
        return Workload("tool", ids, "", reasoning, {KEY: argument})

    def _thought(self, reasoning: str) -> tuple[str, str]:
        """As the model writes it, and as a client gets it."""
        if not self.family.reasoning:
            return "", ""
        return reasoning.join(self.family.reasoning), reasoning

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def _add_markers(self) -> None:
        family = self.family
        # Phi-3's special tokens swallow the white space after them, which is part of what makes it awkward.
        swallows = any(token.rstrip for token in self.tokenizer.get_added_tokens_decoder().values())
        special = filter(None, (family.bos, *family.ends, *family.special))
        self.tokenizer.add_special_tokens([AddedToken(text, normalized=False, rstrip=swallows) for text in special])
        self.tokenizer.add_tokens([AddedToken(text, normalized=False) for text in family.markers])

    def _save_as_class(self) -> dict[str, Any]:
        """As Kimi ships its own: a Python class over tiktoken. Returns the settings that name it."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        ranks = self.tokenizer.get_vocab(with_added_tokens=False)
        with (self.folder / "tiktoken.model").open("wb") as file:
            for piece in sorted(ranks, key=ranks.__getitem__):
                file.write(b"%s %d\n" % (base64.b64encode(bytes(map(byte_of.__getitem__, piece))), ranks[piece]))
        shutil.copy(ROOT / "tests/support/tokenization_tiktoken.py", self.folder)
        split = json.loads(self.tokenizer.pre_tokenizer.__getstate__())["pretokenizers"][0]
        return {
            "auto_map": {"AutoTokenizer": ["tokenization_tiktoken.TiktokenTokenizer", None]},
            "tokenizer_class": "TiktokenTokenizer",
            "pattern": split["pattern"]["Regex"],
        }
