"""One episode's turns, within a transaction. Every query goes by an index, so none grows with the store."""

import sqlite3
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from msgspec import DecodeError, json, msgpack
from numpy.typing import NDArray

from ...core.messages import Message
from ...core.packed import pack
from ..records import (
    Answer,
    Episode,
    Lineage,
    NewTurns,
    Node,
    Origin,
    Outcome,
    Position,
    StoredPrompt,
    StoredReply,
    StoredTurn,
    Tokens,
)
from ..stored_messages import restore, restore_reply
from ..tree import Nearest, Outline
from . import errors
from .arrays import add_arrays, read_columns
from .calls import listed
from .images import Images

_ID, _LOGPROB = np.dtype("<u4"), np.dtype("<f8")

_WITH_PROMPTS = "turns CROSS JOIN prompts ON prompts.key = prompt"
_WITH_TURNS = "prompts CROSS JOIN turns ON prompt = prompts.key"
_LINEAGE = f"""
    WITH RECURSIVE lineage (turn) AS (
        SELECT ? UNION ALL SELECT parent FROM lineage CROSS JOIN {_WITH_PROMPTS} WHERE turns.key = turn
    )
    SELECT {{}} FROM lineage CROSS JOIN {_WITH_PROMPTS} WHERE turns.key = turn
"""


class Turns:
    def __init__(self, connection: sqlite3.Connection, episode: Episode) -> None:
        self._episode = episode
        self._images = Images(connection, episode.key)
        self._connection = connection
        self._origins: dict[int, tuple[Origin, str | None]] = {}
        """Of the prompts that were read, each with its agent."""

    def is_empty(self) -> bool:
        return not self._select("SELECT 1 FROM prompts WHERE episode = ? LIMIT 1")

    def answering(self, digests: Sequence[bytes], tools: bytes) -> dict[bytes, list[Node]]:
        wanted = ", ".join(f"?{number}" for number in range(3, 3 + len(digests)))
        query = f"""
            SELECT digest, turns.key, prompt, answer FROM {_WITH_PROMPTS}
            WHERE turns.episode = ?1 AND tools = ?2 AND digest IN ({wanted})
            UNION ALL
            SELECT alias, turns.key, prompt, answer FROM aliases CROSS JOIN {_WITH_PROMPTS}
            WHERE aliases.episode = ?1 AND tools = ?2 AND alias IN ({wanted}) AND turns.key = turn
        """
        found: dict[bytes, list[Node]] = {}
        for digest, *row in self._select(query, tools, *digests):
            found.setdefault(digest, []).append(self._node(*row))
        return found

    def is_continued(self, key: int) -> bool:
        return bool(self._select("SELECT 1 FROM prompts WHERE episode = ? AND parent = ? LIMIT 1", key))

    def issued(self, call_ids: Collection[str]) -> set[str]:
        query = "SELECT id FROM tool_calls WHERE episode = ? AND id IN (SELECT value FROM json_each(?))"
        return {call_id for (call_id,) in self._select(query, listed(call_ids))}

    def replies_to(self, request_id: str) -> list[Node]:
        query = f"SELECT turns.key, prompt, answer FROM {_WITH_TURNS} WHERE prompts.episode = ? AND request = ?"
        return [self._node(*row) for row in sorted(self._select(query, request_id))]

    def first_replies(self, request_ids: Collection[str]) -> dict[str, StoredReply]:
        query = """
            SELECT request, message, outcome FROM prompts
            CROSS JOIN turns ON turns.key = (SELECT min(key) FROM turns WHERE prompt = prompts.key)
            WHERE prompts.episode = ? AND request IN (SELECT value FROM json_each(?))
        """
        return {
            request: StoredReply(restore_reply(message), json.decode(outcome, type=Outcome).parts)
            for request, message, outcome in self._select(query, listed(request_ids))
        }

    def ancestry(self, key: int) -> list[Node]:
        return [self._node(*row) for row in self._lineage("turn, prompt, answer", key)]

    def lineage(self, key: int) -> Lineage:
        experts = "(SELECT json_extract(shape, '$[0]') FROM arrays WHERE arrays.turn = turns.key AND name = 'experts')"
        rows = self._lineage(f"added, ids, {experts}", key)
        ids = _numbers(b"".join([added + sampled for added, sampled, _ in rows]), _ID)
        return Lineage(pack(ids.astype(np.uint32, copy=False).tobytes()), sum(count or 0 for *_, count in rows))

    def messages_through(self, key: int) -> list[Message]:
        has_spelling = "json_extract(position, '$.spelling') IS NOT NULL"
        return restore(self._lineage(f"messages, message, {has_spelling}", key), self._images.read)

    def nearest_sibling(self, position: Position) -> Nearest:
        sibling = "SELECT 1 FROM prompts WHERE episode = ?1 AND parent IS ?2"
        query = f"""
            SELECT EXISTS ({sibling}) + EXISTS ({sibling} AND tools = ?3)
                + EXISTS ({sibling} AND tools = ?3 AND asked = ?4)
        """
        return Nearest(self._select(query, position.parent, position.tools, position.asked)[0][0])

    def outline(self) -> Outline:
        answers: dict[int, list[tuple[int, bytes]]] = {}
        rows = sorted(self._select("SELECT key, prompt, digest, length(ids) FROM turns WHERE episode = ?"))
        for key, prompt, digest, _ in rows:
            answers.setdefault(prompt, []).append((key, digest))
        positions = []
        for _, prompt, text in sorted(self._select("SELECT began, key, position FROM prompts WHERE episode = ?")):
            position = json.decode(text, type=Position)
            positions += [(key, position, digest) for key, digest in answers[prompt]]
        sampled_tokens = sum(size for *_, size in rows) // _ID.itemsize
        failed = errors.read(self._connection, self._episode.key)
        return Outline(self._episode, positions, sampled_tokens, self._images.exist(), failed)

    def read(self, request_id: str | None = None) -> dict[int, StoredTurn]:
        """By their keys: all, or those of one request, which come without their arrays and images."""
        if request_id is None:
            condition, values, images = "prompts.episode = ?", [], self._images.by_prompt()
        else:
            condition, values, images = "prompts.episode = ? AND request = ?", [request_id], {}
        prompts = {}
        query = f"SELECT key, parent, sampling, added FROM prompts WHERE {condition}"
        for key, parent, sampling, added in self._select(query, *values):
            prompts[key] = StoredPrompt(
                parent=parent, added=_numbers(added, _ID), sampling=json.decode(sampling), images=images.get(key, [])
            )
        turns, columns = {}, self._episode.settings.columns
        query = f"SELECT turns.key, prompt, outcome, ids, logprobs, alternatives FROM {_WITH_TURNS} WHERE {condition}"
        for key, prompt, text, *sampled in self._select(query, *values):
            tokens = _tokens(*sampled)
            kept = {} if request_id else read_columns(self._connection, key, len(tokens.ids), columns)
            outcome = json.decode(text, type=Outcome)
            turns[key] = StoredTurn(prompt=prompts[prompt], outcome=outcome, tokens=tokens, columns=kept)
        return turns

    def add(self, new: NewTurns) -> list[int]:
        origin, position, keys = new.origin, new.position, []
        prompt = self._insert(
            "prompts",
            *(origin.id, origin.began, position.parent, position.tools, position.asked),
            *(_text(origin), _text(new.prompt.sampling), _text(position)),
            *(new.prompt.added.astype(_ID).tobytes(), new.messages),
        )
        if new.parent_alias:
            self._add_missing("aliases", new.parent_alias, position.parent)
        for turn in new.turns:
            key = self._insert(
                "turns",
                *(prompt, turn.answer.digest, _text(turn.answer), _text(turn.outcome)),
                *(turn.tokens.ids.astype(_ID).tobytes(), turn.tokens.logprobs.astype(_LOGPROB).tobytes()),
                *(msgpack.encode(turn.tokens.alternatives), turn.message),
            )
            add_arrays(self._connection, key, turn.arrays)
            for alias in turn.aliases:
                self._add_missing("aliases", alias, key)
            for call_id, _ in turn.answer.calls:
                self._add_missing("tool_calls", call_id)
            keys.append(key)
        self._images.add(keys[0], new.images)
        return keys

    def _node(self, key: int, prompt: int, answer: str) -> Node:
        if prompt not in self._origins:  # its variables may be large, and its choices many
            query = "SELECT origin, json_extract(position, '$.agent') FROM prompts WHERE episode = ? AND key = ?"
            ((origin, agent),) = self._select(query, prompt)
            self._origins[prompt] = json.decode(origin, type=Origin), agent
        return Node(key, *self._origins[prompt], json.decode(answer, type=Answer))

    def _lineage(self, columns: str, key: int) -> list[Any]:
        """A row for each turn from its root through this one. SQLite would copy long columns to sort them."""
        rows = self._connection.execute(_LINEAGE.format(f"turn, {columns}"), [key]).fetchall()
        return [row[1:] for row in sorted(rows)]

    def _select(self, query: str, *values: Any) -> list[Any]:
        """The query's first parameter is the episode."""
        return self._connection.execute(query, [self._episode.key, *values]).fetchall()

    def _insert(self, table: str, *values: Any) -> int:
        query = f"INSERT INTO {table} VALUES (NULL, ?{', ?' * len(values)})"
        key = self._connection.execute(query, [self._episode.key, *values]).lastrowid
        assert key
        return key

    def _add_missing(self, table: str, *values: Any) -> None:
        query = f"INSERT OR IGNORE INTO {table} VALUES (?{', ?' * len(values)})"
        self._connection.execute(query, [self._episode.key, *values])


def _text(value: Any) -> str:
    return json.encode(value).decode()


def _tokens(ids: bytes, logprobs: bytes, alternatives: bytes) -> Tokens:
    if len(logprobs) != 2 * len(ids):
        raise DecodeError("a turn has not one logprob for each token")
    rows = msgpack.decode(alternatives, type=list[list[tuple[float, int]]])
    return Tokens(ids=_numbers(ids, _ID), logprobs=_numbers(logprobs, _LOGPROB), alternatives=rows)


def _numbers(data: bytes, kind: np.dtype[Any]) -> NDArray[Any]:
    if len(data) % kind.itemsize:
        raise DecodeError("a turn's tokens are cut short")
    return np.frombuffer(data, kind)
