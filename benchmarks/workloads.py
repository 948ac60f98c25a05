"""Outputs of an exact length in a real vocabulary, and what a client should make of each."""

import json
import math
import random
import re
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenkeep.declarations import Body, Braces, Calls, Envelope, Json, NestedTags, Python, Series, Tags
from tokenkeep.families import TOOL_FORMATS

EXPERTS_SHAPE = (60, 8)
CONTEXT = 1 << 20
DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
REASONING_PARSER, TOOL_PARSER = "qwen3", "qwen25"
KINDS = ("plain", "reasoning", "tool")
STOPS = ("\n\nUser:", "Observation:", "</answer>", "###")
"""None occurs in a workload, but their beginnings do."""

TOOL, KEY = "write_file", "text"
SCHEMA = {"type": "object", "properties": {KEY: {"type": "string"}}, "required": [KEY]}
_EXTRAS = (
    ",",
    ",",
    ",",
    ".",
    ".",
    ".\n\n",
    ":\n",
    ' "so"',
    " 42",
    " # 1",
    " x < y",
    " Observe",
    " naïve",
    " 茶",
    " 🫖",
)


class Workload(Struct, frozen=True):
    kind: str
    ids: list[int]
    """The last is EOS."""
    content: str = ""
    reasoning: str = ""
    arguments: dict[str, str] | None = None
    tool_parser: str = TOOL_PARSER

    def request(self, alternatives: int | None, **fields: Any) -> dict[str, Any]:
        """A chat request that this answers. With `alternatives` None it asks for no logprobs."""
        body: dict[str, Any] = {"model": "scripted", "messages": [{"role": "user", "content": "Go on."}]}
        if self.arguments:
            body["tools"] = [{"type": "function", "function": {"name": TOOL, "parameters": SCHEMA}}]
        if alternatives is not None:
            body |= {"logprobs": True, "top_logprobs": alternatives}
        return body | {"stream": True} | fields


def expert_row() -> NDArray[np.int32]:
    """Every token's."""
    return (np.arange(math.prod(EXPERTS_SHAPE), dtype=np.int32) % 256).reshape(EXPERTS_SHAPE)


def logprob(position: int) -> float:
    """Tells positions apart, has a real logprob's many digits, and survives a peer's 32-bit floats."""
    return -(position * 7919 % 65521 + 1) / 32768


def ranking(ids: list[int], position: int, count: int) -> list[tuple[float, int]]:
    """The alternatives at a position: the sampled token, then those before it."""
    return [(logprob(position) - rank, ids[(position - rank) % len(ids)]) for rank in range(count)]


def model_folder(model: str) -> Path:
    """Every contender reads the same files, and none needs the weights."""
    if Path(model).is_dir():
        return Path(model).resolve()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja"]))
    except Exception as error:  # the hub's client raises all kinds
        raise SystemExit(f"--model {model} is not a folder, and cannot be downloaded: {error}") from None


class Writer:
    """Writes seeded prose for a model with Qwen3's markers. Words are drawn by Zipf's law, as in real text."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        pieces = self.tokenizer.get_vocab().items()
        self._words = sorted((token, " " + piece[1:]) for piece, token in pieces if re.fullmatch("Ġ[a-z]+", piece))
        if not self._words or len(self._encode("</think>")) != 1:
            raise SystemExit(f"the workloads need a tokenizer like Qwen3's, and {folder} has another")
        self._weights = list(accumulate(1 / rank for rank in range(10, len(self._words) + 10)))

    def workload(self, kind: str, length: int, tool_parser: str = TOOL_PARSER) -> Workload:
        chance, eos = random.Random(0), [self.tokenizer.eos_token_id]
        if kind == "plain":
            content, ids = self.prose(chance, length - 1)
            return Workload(kind, ids + eos, content)
        opening, closing = _around_reasoning(tool_parser)
        reasoning, ids = self.prose(chance, length // (2 if kind == "reasoning" else 10))
        ids = self._encode(opening) + ids + self._encode(closing)
        if kind == "reasoning":
            content, answer = self.prose(chance, length - len(ids) - 1)
            return Workload(kind, ids + answer + eos, content, reasoning)
        before, after, in_json = around_argument(tool_parser)
        head, tail = ids + self._encode(before), self._encode(after) + eos
        text, argument = self.prose(chance, length - len(head) - len(tail), in_json=in_json)
        return Workload(kind, head + argument + tail, "", reasoning, {KEY: text}, tool_parser)

    def prose(self, chance: random.Random, length: int, *, in_json: bool = False) -> tuple[str, list[int]]:
        extras = [(self._encode(json.dumps(x, ensure_ascii=False)[1:-1] if in_json else x), x) for x in _EXTRAS]
        texts, ids = ["Well"], self._encode("Well")
        while len(ids) < length:
            tokens, text = chance.choice(extras)
            if chance.random() < 0.15 and len(ids) + len(tokens) < length:
                texts.append(text)
                ids += tokens
            token, word = chance.choices(self._words, cum_weights=self._weights)[0]
            texts.append(word)
            ids.append(token)
        return "".join(texts), ids

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))


def _around_reasoning(tool_parser: str) -> tuple[str, str]:
    series = TOOL_FORMATS[tool_parser]
    return ("".join(series.reasoning), series.end) if isinstance(series, Series) else ("<think>\n", "\n</think>\n\n")


def around_argument(tool_parser: str) -> tuple[str, str, bool]:
    """What a format writes before and after the one argument's text, and whether that is a JSON string."""
    declared = TOOL_FORMATS[tool_parser]
    if not isinstance(declared, Series):
        return _in_calls(declared)
    before, after, in_json = _in_calls(declared.calls) if declared.calls else _in_body(Json())
    header = "".join((declared.start, declared.role, *declared.before_name, TOOL, *declared.after_name))
    return header + before, after + (*declared.turn_ends, declared.end)[0], in_json


def _in_calls(calls: Calls) -> tuple[str, str, bool]:
    before, after, in_json = _in_body(calls.body)
    name = f"{calls.numbered}{TOOL}:0" if calls.numbered else TOOL
    head = "".join((*calls.section_open, *calls.head, "" if calls.body.holds_name else name, *calls.separator))
    return head + before, after + "".join(calls.tail + calls.section_close), in_json


def _in_body(body: Body) -> tuple[str, str, bool]:
    match body:
        case Json():
            return f'{{"{KEY}": "', '"}', True
        case Envelope():
            return f'{{"{body.name_key}": "{TOOL}", "{body.key}": {{"{KEY}": "', '"}}', True
        case Python():
            return f'({KEY}="', '")', True
        case Braces():
            return f"{{{KEY}:{body.quote}", f"{body.quote}}}", False
        case NestedTags():
            return f"{body.prefix}<{KEY}>", f"{body.prefix}</{KEY}>", False
        case Tags():
            key = f"{KEY}{body.string_flag}true" if body.string_flag else KEY
            before = "".join((*body.before_key, key, *body.before_value, body.pad))
            return before, body.pad + "".join(body.after_value), False
