"""Reading an open episode's turns, for a call. Every query goes by an index, so none grows with the store."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import DecodeError, json, msgpack
from numpy.typing import NDArray

from ...core.messages import Message
from ...core.packed import pack
from ...core.sample import StoredImage
from ..records import (
    Answer,
    Episode,
    Lineage,
    Node,
    Origin,
    Outcome,
    Position,
    StoredPrompt,
    StoredReply,
    StoredTurn,
    Tokens,
)
from ..store import ended
from ..stored_messages import restore, restore_reply
from . import images
from .database import Database, Rows

ID, LOGPROB = np.dtype("<u4"), np.dtype("<f8")

PROMPTS = "SELECT key, parent, sampling, added FROM prompts WHERE episode = :episode"
TURNS = """
    SELECT turns.key, prompt, outcome, ids, logprobs, alternatives FROM prompts CROSS JOIN turns
    WHERE prompts.episode = :episode AND prompt = prompts.key
"""

# Each of these is a query for the keys of turns, as `turn`, with the digests that found them.
_ANSWERING = """
    SELECT digest AS found_by, key AS turn FROM turns WHERE episode = :episode AND digest IN :digests
    UNION ALL SELECT alias, turn FROM aliases WHERE episode = :episode AND alias IN :digests
"""
_OF_REQUEST = """
    SELECT digest AS found_by, turns.key AS turn FROM prompts CROSS JOIN turns
    WHERE request = :request AND prompts.episode = :episode AND prompt = prompts.key
"""
_ANCESTORS = """
    WITH RECURSIVE lineage (turn) AS (
        SELECT CAST(:turn AS BIGINT)
        UNION ALL
        SELECT parent FROM lineage CROSS JOIN turns CROSS JOIN prompts
        WHERE turns.key = turn AND prompts.key = prompt AND parent != :known
    )
    SELECT NULL AS found_by, turn FROM lineage
"""


class Turns:
    def __init__(self, database: Database, episode: Episode) -> None:
        self._database = database
        self._episode = episode

    def answering(self, digests: Sequence[bytes], tools: bytes) -> dict[bytes, list[Node]]:
        found: dict[bytes, list[Node]] = {}
        for digest, node in self._nodes(_ANSWERING, "AND tools = :tools", digests=list(digests), tools=tools):
            found.setdefault(digest, []).append(node)
        return found

    def replies_to(self, request_id: str) -> list[Node]:
        return [node for _, node in self._nodes(_OF_REQUEST, request=request_id)]

    def ancestry(self, key: int) -> list[Node]:
        return [node for _, node in self._nodes(_ANCESTORS, turn=key, known=0)]

    def issued(self, call_ids: Collection[str]) -> set[str]:
        (rows,) = self._read("SELECT id FROM tool_calls WHERE episode = :episode AND id IN :ids", ids=list(call_ids))
        return {call_id for (call_id,) in rows}

    def first_replies(self, request_ids: Collection[str]) -> dict[str, StoredReply]:
        query = """
            SELECT request, message, outcome FROM prompts CROSS JOIN turns
            WHERE request IN :requests AND prompts.episode = :episode AND prompt = prompts.key AND choice = 0
        """
        (rows,) = self._read(query, requests=list(request_ids))
        return {
            request: StoredReply(restore_reply(message), json.decode(outcome, type=Outcome).parts)
            for request, message, outcome in rows
        }

    def stored_replies(self, request_id: str) -> list[StoredTurn]:
        queries = (f"{query} AND request = :request" for query in (PROMPTS, TURNS))
        prompts, turns = self._read(*queries, request=request_id)
        return [turn for _, turn in sorted(decoded(prompts, turns).items())]

    def lineage(self, key: int, known: tuple[int, Lineage] | None) -> Lineage:
        known_key, start = known or (0, Lineage(pack([]), 0))
        shape = "(SELECT shape FROM arrays WHERE arrays.turn = turns.key AND name = 'experts')"
        (rows,) = self._read(_select(f"parent, added, ids, {shape}", _ANCESTORS), turn=key, known=known_key)
        rows.sort()  # SQLite would copy the long columns to sort them
        ids = _numbers(b"".join([added + sampled for _, _, added, sampled, _ in rows]), ID)
        later = pack(ids.astype(np.uint32, copy=False).tobytes())
        expert_rows = sum(json.decode(shape)[0] for *_, shape in rows if shape)
        _, first_parent, *_ = rows[0]
        if not first_parent:
            return Lineage(later, expert_rows)
        return Lineage(start.ids + later, start.expert_rows + expert_rows)

    def messages_through(self, key: int) -> list[Message]:
        query = _select("messages, message, position", _ANCESTORS)
        rows, files = self._read(query, images.FILES, turn=key, known=0)
        turns = [(asked, reply, bool(json.decode(at, type=Position).spelling)) for _, asked, reply, at in sorted(rows)]
        return restore(turns, images.reader(files))

    def _nodes(self, keys: str, condition: str = "", **values: Any) -> list[tuple[bytes, Node]]:
        """In the order of their keys. A prompt is read apart: its variables may be large, and its choices many."""
        is_continued = "EXISTS (SELECT 1 FROM prompts later WHERE later.episode = :episode AND later.parent = turn)"
        of_turns = f"{_select(f'found_by, prompt, answer, {is_continued}', keys)} {condition}"
        of_prompts = f"""
            SELECT key, origin, agent FROM prompts
            WHERE key IN (SELECT prompt FROM ({keys}) found CROSS JOIN turns WHERE turns.key = turn) {condition}
        """
        turns, prompts = self._read(of_turns, of_prompts, **values)
        origins = {key: (json.decode(origin, type=Origin), agent) for key, origin, agent in prompts}
        return [
            (found_by, Node(key, *origins[prompt], json.decode(answer, type=Answer), bool(is_continued)))
            for key, found_by, prompt, answer, is_continued in sorted(turns)
        ]

    def _read(self, *queries: str, **values: Any) -> list[Rows]:
        values["episode"] = self._episode.key
        queries = "SELECT status FROM episodes WHERE key = :episode", *queries
        status, *results = self._database.read(*((query, values) for query in queries))
        if status != [("open",)]:
            raise ended()
        return results


def decoded(
    prompt_rows: Rows,
    turn_rows: Rows,
    images_by_prompt: Mapping[int, list[StoredImage]] = {},
    columns_of: Callable[[int, int], dict[str, Any]] = lambda key, tokens: {},
) -> dict[int, StoredTurn]:
    """By their keys, from the rows of `PROMPTS` and `TURNS`."""
    prompts, turns = {}, {}
    for key, parent, sampling, added in prompt_rows:
        prompts[key] = StoredPrompt(
            parent=parent or None,
            added=_numbers(added, ID),
            sampling=json.decode(sampling),
            images=images_by_prompt.get(key, []),
        )
    for key, prompt, text, *sampled in turn_rows:
        tokens, outcome = _tokens(*sampled), json.decode(text, type=Outcome)
        columns = columns_of(key, len(tokens.ids))
        turns[key] = StoredTurn(prompt=prompts[prompt], outcome=outcome, tokens=tokens, columns=columns)
    return turns


def _select(columns: str, keys: str) -> str:
    """Each turn's key, and these columns of it and its prompt."""
    return f"""
        SELECT turn, {columns} FROM ({keys}) found CROSS JOIN turns CROSS JOIN prompts
        WHERE turns.key = turn AND prompts.key = prompt
    """


def _tokens(ids: bytes, logprobs: bytes, alternatives: bytes) -> Tokens:
    if len(logprobs) != 2 * len(ids):
        raise DecodeError("a turn has not one logprob for each token")
    rows = msgpack.decode(alternatives, type=list[list[tuple[float, int]]])
    return Tokens(ids=_numbers(ids, ID), logprobs=_numbers(logprobs, LOGPROB), alternatives=rows)


def _numbers(data: bytes, kind: np.dtype[Any]) -> NDArray[Any]:
    if len(data) % kind.itemsize:
        raise DecodeError("a turn's tokens are cut short")
    return np.frombuffer(data, kind)
