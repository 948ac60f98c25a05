"""Replies of real prose and code, each with text of its own."""

import json
import re
from dataclasses import dataclass
from itertools import accumulate

from .. import texts
from ..bench import Bench
from ..workloads import KEY, TOOL, Workload

TEXT, CALL = "reasoning", "tool"
"""The kinds: reasoning and an answer; and a little reasoning, then code in one long argument."""

_LETTER = re.compile(rb"[a-zA-Z]")


@dataclass(frozen=True)
class Output:
    workload: Workload
    letters: list[int]
    """After each token, how many letters a client can have of the reasoning, the answer and the arguments."""


def count_letters(text: bytes) -> int:
    """Frontends differ over white space and JSON's punctuation, so only letters show how far a reply has come."""
    return len(_LETTER.findall(text))


class Author:
    def __init__(self, bench: Bench) -> None:
        self._tokenizer = bench.writer.tokenizer.backend_tokenizer
        self._eos = bench.writer.tokenizer.eos_token_id
        self._pieces = bench.vocabulary.pieces
        self._prose = texts.Reader(texts.prose(), 0, self._tokenizer)
        self._code = texts.Reader(texts.code(), 0, self._tokenizer)

    def outputs(self, kind: str, count: int, length: int) -> list[Output]:
        """Each has about `length` tokens. Every other answer is code."""
        if kind == CALL:
            return [self._call(length) for _ in range(count)]
        return [self._answer(length, self._code if number % 2 else self._prose) for number in range(count)]

    def _answer(self, length: int, source: texts.Reader) -> Output:
        reasoning, content = self._prose.read(length // 2), source.read(length // 2)
        ids, letters = self._encode("<think>\n", reasoning, "\n</think>\n\n", content)
        return Output(Workload(TEXT, ids, content, reasoning), letters)

    def _call(self, length: int) -> Output:
        reasoning, arguments = self._prose.read(length // 10), {KEY: self._code.read(length * 8 // 10)}
        opening = f'\n</think>\n\n<tool_call>\n{{"name": "{TOOL}", "arguments": '
        written = json.dumps(arguments, ensure_ascii=False)
        ids, letters = self._encode("<think>\n", reasoning, opening, written, "}\n</tool_call>")
        return Output(Workload(CALL, ids, "", reasoning, arguments), letters)

    def _encode(self, *parts: str) -> tuple[list[int], list[int]]:
        """The parts are markup and text in turn."""
        ids, letters = [], []
        for number, part in enumerate(parts):
            for token in self._tokenizer.encode(part, add_special_tokens=False).ids:
                ids.append(token)
                letters.append(count_letters(self._pieces[token]) if number % 2 else 0)
        return [*ids, self._eos], list(accumulate([*letters, 0]))
