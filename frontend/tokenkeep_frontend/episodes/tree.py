"""One episode's turns, within a transaction. Every query goes by an index, so none grows with the store."""

import sqlite3
import struct
import zlib
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from msgspec import DecodeError, json, msgpack
from msgspec.structs import replace

from tokenkeep.vocabulary import Pieces

from ..model.images import ImageSpan
from ..model.messages import Message
from ..model.packed import Packed, pack
from .arrays import add_arrays, read_arrays
from .images import Images
from .records import Episode, Node, Origin, Outcome, Place, StoredTurn, Tokens

_NODE = "key, parent, place"
_TURN = f"{_NODE}, origin, outcome, added, ids, logprobs, alternatives"
_LINEAGE = """
    WITH RECURSIVE lineage (key) AS (SELECT ? UNION ALL SELECT parent FROM turns JOIN lineage USING (key))
    SELECT {} FROM lineage CROSS JOIN turns USING (key) ORDER BY key
"""


class Tree:
    def __init__(self, connection: sqlite3.Connection, episode: Episode) -> None:
        self.episode = episode
        self.images = Images(connection, episode.key)
        self._connection = connection

    def nodes(self) -> list[Node]:
        return [_node(*row) for row in self._select(_NODE, "1")]

    def answering(self, digest: bytes) -> list[Node]:
        """The turns whose messages and reply come to this digest."""
        return [_node(*row) for row in self._select(_NODE, "answered = ?", digest)]

    def children(self, parent: int | None) -> list[Node]:
        return [_node(*row) for row in self._select(_NODE, "parent IS ?", parent)]

    def lineage(self, key: int) -> list[Node]:
        """From its root through this turn."""
        return [_node(*row) for row in self._connection.execute(_LINEAGE.format(_NODE), [key])]

    def tokens_through(self, key: int | None) -> Packed:
        rows = self._connection.execute(_LINEAGE.format("added, ids"), [key])
        stored = np.frombuffer(b"".join(chain.from_iterable(rows)), "<u4")
        return pack(stored.astype(np.uint32, copy=False).tobytes())

    def expert_rows_through(self, key: int | None) -> int:
        rows = "(SELECT json_extract(shape, '$[0]') FROM arrays WHERE turn = key AND name = 'experts')"
        return sum(count or 0 for (count,) in self._connection.execute(_LINEAGE.format(rows), [key]))

    def messages_through(self, key: int) -> list[Message]:
        rows = self._connection.execute(_LINEAGE.format("messages"), [key])
        return [self.images.restored(message) for (data,) in rows for message in json.decode(zlib.decompress(data))]

    def origins(self, body: bytes | None = None) -> dict[int, Origin]:
        """By their turns' keys: all, or those whose request had the body with this digest."""
        rows = self._select("key, origin", "body = coalesce(?, body)", body)
        return {key: json.decode(origin, type=Origin) for key, origin in rows}

    def turn(self, key: int) -> StoredTurn:
        return _turn(*self._select(_TURN, "key = ?", key)[0])

    def turns(self) -> list[StoredTurn]:
        """With their arrays and images, unlike `turn`."""
        turns, images = [], self.images.by_turn()
        for row in self._select(_TURN, "1"):
            turn = _turn(*row)
            arrays = read_arrays(self._connection, turn.node.key, len(turn.tokens.ids), self.episode.settings.columns)
            turns.append(replace(turn, arrays=arrays, images=images.get(turn.node.key, [])))
        return turns

    def sampled_tokens(self) -> int:
        return sum(size for (size,) in self._select("length(ids)", "1")) // struct.calcsize("<I")

    def pieces(self) -> dict[int, bytes]:
        query = "SELECT token, bytes FROM pieces WHERE vocabulary = ?"
        return Pieces(self._connection.execute(query, [self.episode.vocabulary]))

    def add(self, turn: StoredTurn, body: bytes, messages: list[Message], images: Sequence[ImageSpan] = ()) -> None:
        """The turn's own key is not read: the store gives it one."""
        node, tokens = turn.node, turn.tokens
        row = (
            *(self.episode.key, node.parent, node.place.answered, body),
            *(json.encode(part).decode() for part in (turn.origin, node.place, turn.outcome)),
            *(_pack("I", tokens.added), _pack("I", tokens.ids), _pack("d", tokens.logprobs)),
            *(msgpack.encode(tokens.alternatives), zlib.compress(json.encode(messages), 1)),
        )
        key = self._connection.execute(f"INSERT INTO turns VALUES (NULL{', ?' * len(row)})", row).lastrowid
        assert key
        add_arrays(self._connection, key, turn.arrays)
        self.images.add(key, images)

    def _select(self, columns: str, condition: str, *values: Any) -> list[Any]:
        # `+` keeps SQLite from walking the whole table for the sake of its order.
        query = f"SELECT {columns} FROM turns WHERE episode = ? AND {condition} ORDER BY +key"
        return self._connection.execute(query, [self.episode.key, *values]).fetchall()


def _node(key: int, parent: int | None, place: str) -> Node:
    return Node(key, parent, json.decode(place, type=Place))


def _turn(key: int, parent: int | None, place: str, origin: str, outcome: str, *columns: bytes) -> StoredTurn:
    added, ids, logprobs, alternatives = columns
    if len(logprobs) != 2 * len(ids):
        raise DecodeError(f"turn {key} has not one logprob for each token")
    return StoredTurn(
        node=_node(key, parent, place),
        origin=json.decode(origin, type=Origin),
        outcome=json.decode(outcome, type=Outcome),
        tokens=Tokens(
            added=_unpack("I", added),
            ids=_unpack("I", ids),
            logprobs=_unpack("d", logprobs),
            alternatives=msgpack.decode(alternatives, type=list[list[tuple[float, int]]]),
        ),
    )


def _pack(kind: str, values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}{kind}", *values)


def _unpack(kind: str, data: bytes) -> list[Any]:
    return list(struct.unpack(f"<{len(data) // struct.calcsize(kind)}{kind}", data))
