"""Brings the rows of a format-1 dataset to format 2.

All rows are replaced in one rename, and the state says format 2 only afterwards. So a kill leaves either the old rows,
or the new ones under the old state, and then there is nothing left to migrate.
"""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.json import decode, encode

from ..core.sample import NO_LABEL
from ..errors import ApiError
from ..model.model import Model
from .dialogue import Dialogue
from .files import FORMAT, DatasetState
from .layouts.columns import RowColumns, as_text
from .layouts.prompts import find_conversation
from .layouts.sample import Example, add_system, read_example
from .layouts.tools import tools_of
from .matching import Displaced, Moves, find_again, stored_rows
from .reading.source import DatasetSource
from .rows import conversation_columns
from .schema import MESSAGE_KEYS
from .task import Task

INPUT_DIGEST = "input"
"""The setting in which format 1 stores a digest of the whole input. Format 2 stores a sample's digest in each row."""


class Migration:
    def __init__(self, source: DatasetSource, task: Task, model: Model) -> None:
        self._source = source
        self._task = task
        self._model = model

    def moves(self, folder: Path, state: DatasetState) -> Moves:
        """Find the sample of each format-1 row. If the input was edited, only a row's prompt can identify it."""
        only_grew = self._input_digest(state.read or state.samples) == state.settings.get(INPUT_DIGEST)
        moves: Moves = {}
        displaced = []
        for line, row, origin in stored_rows(folder):
            if origin.digest:
                continue
            then = _digest(decode(row.input_ids)[: row.prompt_tokens])
            now = self._prompt_digest(origin.sample)
            if now == then or (now and only_grew):
                moves[line] = origin.sample
            else:
                displaced.append(Displaced(line, then, 0))
        if displaced:
            digests, taken = map(self._prompt_digest, range(len(self._source))), set(moves.values())
            moves |= find_again(displaced, digests, lambda sample, _: sample not in taken)
        return moves

    def upgraded(self, row: dict[str, Any], sample: int) -> dict[str, Any]:
        """The row in format 2. Its values arrive as `Raw`, and its tokens and texts are kept as they are."""
        row = dict(row)
        ours = decode(decode(row.pop("tokenkeep")))
        names = "input_ids", "prompt_tokens", "finish_reason", "content", "reasoning", "tool_calls"
        ids, start, finish, content, reasoning, calls = (decode(row[name]) for name in names)
        answer = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        if calls != "[]":
            answer["tool_calls"] = calls
        row["labels"] = [NO_LABEL] * start + ids[start:]
        row |= conversation_columns(self._dialogue(sample))
        row["conversations"].append(dict.fromkeys(MESSAGE_KEYS, "") | answer)
        turn = {"tokens": [start, len(ids)], "finish_reason": finish}
        turn |= {key: value for key, value in ours.items() if key not in ("format", "sample")}
        ours |= {"format": FORMAT, "sample": sample, "digest": self._source.digest(sample), "turns": [turn]}
        return row | {
            "sample_id": self._source.sample_id(sample),
            "choice": 0,
            "end_reason": "length" if finish == "length" else "complete",
            "tokenkeep": as_text(ours),
        }

    def _input_digest(self, samples: int) -> str:
        source, digest = self._source, hashlib.sha256()
        for sample in range(min(samples, len(source))):
            digest.update(b"%s %s\n" % (source.default_id(sample).encode(), source.data(sample).replace(b"\r", b"")))
        return digest.hexdigest()

    def _prompt_digest(self, sample: int) -> str:
        """The digest of a sample's prompt IDs, or "" if the sample is missing or bad."""
        if 0 <= sample < len(self._source):
            with suppress(ApiError):
                return _digest(self._dialogue(sample).plan.prompts[0].ids)
        return ""

    def _dialogue(self, sample: int) -> Dialogue:
        """The dialogue from only the columns that format 1 read, so that it matches the row's tokens."""
        row = self._source.row(sample)
        name = next((name for name in ("messages", "conversations", "prompt") if row.get(name)), None)
        if name is None:
            return Dialogue(self._model, self._task, read_example(row, self._task.layout), "", 0)
        columns = RowColumns({key: row.get(key) for key in (name, "system")})
        if name == "prompt" and isinstance(row[name], str):
            messages = [{"role": "user", "content": row[name]}]
        else:
            messages = find_conversation(columns)
        add_system(messages, columns)
        example = Example(messages, {"tools": tools_of(row.get("tools"))}, [], [])
        return Dialogue(self._model, self._task, example, "", 0)


def _digest(ids: list[int]) -> str:
    return hashlib.blake2b(encode(ids), digest_size=8).hexdigest()
