"""One episode's turns, within a transaction. Every query goes by an index, so none grows with the store."""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from msgspec import DecodeError, json, msgpack
from numpy.typing import NDArray

from tokenkeep.vocabulary import Pieces

from ..core.messages import Message
from ..core.packed import Packed, pack
from ..model.images import ImageSpan
from .arrays import add_arrays, read_arrays
from .branches import Nearest, branches_of
from .images import Images
from .records import Answer, Arrays, Branch, Episode, Node, Origin, Outcome, Place, StoredPrompt, StoredTurn, Tokens

_ID, _LOGPROB = np.dtype("<u4"), np.dtype("<f8")
_MOST_DIGESTS = 512  # in one query

_WITH_PROMPTS = "turns CROSS JOIN prompts ON prompts.key = prompt"
_WITH_TURNS = "prompts CROSS JOIN turns ON prompt = prompts.key"
_LINEAGE = f"""
    WITH RECURSIVE lineage (turn) AS (
        SELECT ? UNION ALL SELECT parent FROM lineage CROSS JOIN {_WITH_PROMPTS} WHERE turns.key = turn
    )
    SELECT {{}} FROM lineage CROSS JOIN {_WITH_PROMPTS} WHERE turns.key = turn
"""


class NewTurn(NamedTuple):
    answer: Answer
    outcome: Outcome
    tokens: Tokens
    arrays: Arrays
    message: bytes
    """From `compressed`."""


class NewTurns(NamedTuple):
    """The choices of one request, ready to be stored."""

    origin: Origin
    place: Place
    prompt: StoredPrompt
    messages: bytes
    """From `compressed`: those that the request adds to its parent's."""
    images: Sequence[ImageSpan]
    turns: list[NewTurn]


def compressed(value: Message | list[Message]) -> bytes:
    return zlib.compress(json.encode(value), 1)


class Tree:
    def __init__(self, connection: sqlite3.Connection, episode: Episode) -> None:
        self.episode = episode
        self.images = Images(connection, episode.key)
        self._connection = connection
        self._origins: dict[int, Origin] = {}

    def is_empty(self) -> bool:
        return not self._select("SELECT 1 FROM prompts WHERE episode = ? LIMIT 1")

    def answering(self, digests: Sequence[bytes], tools: bytes) -> Iterator[list[Node]]:
        """For each digest, the turns with these tools whose messages and reply come to it.

        The first digest is usually all that is wanted, so the later ones are looked up in ever larger batches.
        """
        start, size = 0, 1
        while batch := digests[start : start + size]:
            query = f"""
                SELECT turns.key, prompt, answer FROM {_WITH_PROMPTS}
                WHERE turns.episode = ? AND tools = ? AND digest IN ({", ".join("?" * len(batch))})
            """
            found: dict[bytes, list[Node]] = {}
            for row in self._select(query, tools, *batch):
                node = self._node(*row)
                found.setdefault(node.answer.digest, []).append(node)
            yield from (found.get(digest, []) for digest in batch)
            start, size = start + size, min(8 * size, _MOST_DIGESTS)

    def replies_to(self, request_id: str) -> list[Node]:
        """The choices of that request, in order."""
        query = f"SELECT turns.key, prompt, answer FROM {_WITH_TURNS} WHERE prompts.episode = ? AND request = ?"
        return [self._node(*row) for row in sorted(self._select(query, request_id))]

    def lineage(self, key: int) -> list[Node]:
        """From its root through this turn."""
        return [self._node(*row) for row in self._lineage("turn, prompt, answer", key)]

    def tokens_through(self, key: int | None) -> Packed:
        stored = _numbers(b"".join(chain.from_iterable(self._lineage("added, ids", key))), _ID)
        return pack(stored.astype(np.uint32, copy=False).tobytes())

    def expert_rows_through(self, key: int | None) -> int:
        rows = "(SELECT json_extract(shape, '$[0]') FROM arrays WHERE arrays.turn = turns.key AND name = 'experts')"
        return sum(count or 0 for (count,) in self._lineage(rows, key))

    def messages_through(self, key: int) -> list[Message]:
        messages: list[Message] = []
        for asked, reply in self._lineage("messages, message", key):
            messages += map(self.images.restored, json.decode(zlib.decompress(asked)))
            messages.append(json.decode(zlib.decompress(reply)))
        return messages

    def nearest_sibling(self, place: Place) -> Nearest:
        sibling = "SELECT 1 FROM prompts WHERE episode = ?1 AND parent IS ?2"
        query = f"""
            SELECT EXISTS ({sibling}) + EXISTS ({sibling} AND tools = ?3)
                + EXISTS ({sibling} AND tools = ?3 AND asked = ?4)
        """
        return Nearest(self._select(query, place.parent, place.tools, place.asked)[0][0])

    def branches(self) -> dict[int, Branch | None]:
        """For each turn by its key, in the order that they began."""
        answers: dict[int, list[tuple[int, bytes]]] = {}
        for key, prompt, digest in sorted(self._select("SELECT key, prompt, digest FROM turns WHERE episode = ?")):
            answers.setdefault(prompt, []).append((key, digest))

        def turns() -> Iterator[tuple[int, Place, bytes]]:
            for _, prompt, text in sorted(self._select("SELECT began, key, place FROM prompts WHERE episode = ?")):
                place = json.decode(text, type=Place)
                yield from ((key, place, digest) for key, digest in answers[prompt])

        return dict(branches_of(turns()))

    def turns(self, request_id: str | None = None) -> dict[int, StoredTurn]:
        """By their keys: all, or those of one request, which come without their arrays and images."""
        if request_id is None:
            condition, values, images = "prompts.episode = ?", [], self.images.by_prompt()
        else:
            condition, values, images = "prompts.episode = ? AND request = ?", [request_id], {}
        prompts = {}
        query = f"SELECT key, parent, sampling, added FROM prompts WHERE {condition}"
        for key, parent, sampling, added in self._select(query, *values):
            prompts[key] = StoredPrompt(
                parent=parent, added=_numbers(added, _ID), sampling=json.decode(sampling), images=images.get(key, [])
            )
        turns, columns = {}, self.episode.settings.columns
        query = f"SELECT turns.key, prompt, outcome, ids, logprobs, alternatives FROM {_WITH_TURNS} WHERE {condition}"
        for key, prompt, text, *sampled in self._select(query, *values):
            tokens = _tokens(*sampled)
            arrays = Arrays() if request_id else read_arrays(self._connection, key, len(tokens.ids), columns)
            outcome = json.decode(text, type=Outcome)
            turns[key] = StoredTurn(prompt=prompts[prompt], outcome=outcome, tokens=tokens, arrays=arrays)
        return turns

    def sampled_tokens(self) -> int:
        return sum(size for (size,) in self._select("SELECT length(ids) FROM turns WHERE episode = ?")) // _ID.itemsize

    def pieces(self) -> dict[int, bytes]:
        query = "SELECT token, bytes FROM pieces WHERE vocabulary = ?"
        return Pieces(self._connection.execute(query, [self.episode.vocabulary]))

    def add(self, new: NewTurns) -> None:
        origin, place = new.origin, new.place
        prompt = self._insert(
            "prompts",
            *(origin.id, origin.began, place.parent, place.tools, place.asked),
            *(_text(origin), _text(new.prompt.sampling), _text(place)),
            *(new.prompt.added.astype(_ID).tobytes(), new.messages),
        )
        for choice, turn in enumerate(new.turns):
            key = self._insert(
                "turns",
                *(prompt, turn.answer.digest, _text(turn.answer), _text(turn.outcome)),
                *(turn.tokens.ids.astype(_ID).tobytes(), turn.tokens.logprobs.astype(_LOGPROB).tobytes()),
                *(msgpack.encode(turn.tokens.alternatives), turn.message),
            )
            add_arrays(self._connection, key, turn.arrays)
            if choice == 0:
                self.images.add(key, new.images)

    def _node(self, key: int, prompt: int, answer: str) -> Node:
        if prompt not in self._origins:  # its variables may be large, and its choices many
            ((origin,),) = self._select("SELECT origin FROM prompts WHERE episode = ? AND key = ?", prompt)
            self._origins[prompt] = json.decode(origin, type=Origin)
        return Node(key, self._origins[prompt], json.decode(answer, type=Answer))

    def _lineage(self, columns: str, key: int | None) -> list[Any]:
        """A row for each turn from its root through this one. SQLite would copy long columns to sort them."""
        rows = self._connection.execute(_LINEAGE.format(f"turn, {columns}"), [key]).fetchall()
        return [row[1:] for row in sorted(rows)]

    def _select(self, query: str, *values: Any) -> list[Any]:
        """The query's first parameter is the episode."""
        return self._connection.execute(query, [self.episode.key, *values]).fetchall()

    def _insert(self, table: str, *values: Any) -> int:
        query = f"INSERT INTO {table} VALUES (NULL, ?{', ?' * len(values)})"
        key = self._connection.execute(query, [self.episode.key, *values]).lastrowid
        assert key
        return key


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
