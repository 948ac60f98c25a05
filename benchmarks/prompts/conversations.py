"""An agent's conversation, in no dialect yet."""

import base64
import random
from dataclasses import dataclass, replace
from typing import Any

from .. import texts
from ..workloads import KEY, TOOL, Workload
from .models import Model
from .rows import DOCUMENT, HISTORY, ROWS, Row

_IMAGE_BYTES = 300_000
_CHARACTERS_A_ROW = 650_000
_CALL_TOKENS = 65
"""With the markers around it and its result."""


@dataclass(frozen=True)
class Round:
    id: str
    call: Workload
    result: str
    image: str | None = None
    """A data URL, which is part of the result."""


@dataclass(frozen=True)
class Conversation:
    question: str
    tools: list[dict[str, Any]]
    rounds: list[Round]

    def until(self, number: int) -> "Conversation":
        return replace(self, rounds=self.rounds[:number])

    def without_images(self) -> "Conversation":
        return replace(self, rounds=[replace(each, image=None) for each in self.rounds])


class Author:
    """Writes a row's conversations. Each row has code of its own, and the same whichever others are run."""

    def __init__(self, row: Row, model: Model) -> None:
        self._row = row
        self._model = model
        number = list(ROWS.values()).index(row)
        if row == HISTORY:
            number += 4  # past all that the row before it reads
        start = number * _CHARACTERS_A_ROW
        self.prose = texts.Reader(texts.prose(), start, model.tokenizer)
        self.code = texts.Reader(texts.code(), start, model.tokenizer)

    def conversation(self, tokens: int, calls: int, more: int = 0) -> Conversation:
        """It has about so many tokens after so many calls, and then goes on."""
        if self._row == DOCUMENT:
            return Conversation(f"{self.prose.read(tokens // 10)}\n\n{self.code.read(tokens * 9 // 10)}", [], [])
        rounds = [self._round(number, max(tokens // calls - _CALL_TOKENS, 10)) for number in range(calls + more)]
        for number in range(self._row.images):
            place = number * calls // (2 * self._row.images)
            rounds[place] = replace(rounds[place], image=_image(number))
        return Conversation(self.prose.read(50), self._tools(), rounds)

    def answer(self) -> Workload:
        """Of about 20 tokens."""
        return self._model.answer(self.prose.read(5), self.prose.read(10))

    def _round(self, number: int, result_tokens: int) -> Round:
        call = self._model.call(self.prose.read(8), self.code.read(18))
        reader = self.prose if number % 5 == 4 else self.code
        return Round(f"call_{number}", call, reader.read(result_tokens))

    def _tools(self) -> list[dict[str, Any]]:
        tools = [self._tool(TOOL, {KEY: "string"})]
        for number in range(1, self._row.strict_tools):
            tools.append(
                self._tool(f"tool_{number}", {"path": "string", f"limit_{number}": "integer", "all": "boolean"})
            )
        return tools

    def _tool(self, name: str, types: dict[str, str]) -> dict[str, Any]:
        properties = {key: {"type": kind, "description": self.prose.read(10)} for key, kind in types.items()}
        schema = {"type": "object", "properties": properties, "required": list(types), "additionalProperties": False}
        strict = self._row.strict_tools > 0
        return {"name": name, "description": self.prose.read(30), "parameters": schema, "strict": strict}


def _image(seed: int) -> str:
    """Only the engine would decode it, so noise stands for the compressed pixels."""
    data = b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(_IMAGE_BYTES)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"
