"""The harness's calls that reached an open episode, on any worker.

They tell whose reply a retry may have, what may yet count against a limit, and which episodes are in use.
"""

from collections.abc import Collection
from typing import Any

from ..records import Attempt, Call
from ..store import LEASE_SECONDS
from .database import Rows, Statement

IS_ANSWERED = "EXISTS (SELECT 1 FROM prompts WHERE prompts.episode = calls.episode AND request = calls.id)"
WITH_SAME_KEY = "body = :body AND idempotency_key = :idempotency_key AND calls.id != :call"

_IS_AHEAD = f"""(
    worker IS NOT NULL AND place < (SELECT place FROM calls own WHERE own.id = :call)
    AND EXISTS (SELECT 1 FROM workers WHERE workers.id = worker AND seen > :now - {LEASE_SECONDS})
)"""
_OF_EPISODE = "FROM calls WHERE episode = (SELECT key FROM episodes WHERE id = :id)"
_MOST_TOKENS = 1 << 53


def values_of(call: Call) -> dict[str, Any]:
    return {"id": call.episode_id, "call": call.id, "body": call.body, "idempotency_key": call.idempotency_key}


def adding(call: Call, worker: str) -> Statement:
    """A call that has to wait runs this again, and keeps its first place in the queue."""
    place = "(SELECT coalesce(max(place), 0) + 1 FROM calls WHERE episode = key AND worker IS NOT NULL)"
    query = f"""
        INSERT INTO calls SELECT :call, key, :body, :idempotency_key, :choices, :max_tokens, {place}, :worker
        FROM episodes WHERE id = :id AND status = 'open' ON CONFLICT DO NOTHING
    """
    choices, max_tokens = call.demand
    demand = {"choices": choices, "max_tokens": max_tokens and min(max_tokens, _MOST_TOKENS)}
    return query, values_of(call) | demand | {"worker": worker}


def finding_ahead(call: Call) -> Statement:
    """The `Demand`s of its episode's calls that came before it, and are in flight."""
    return f"SELECT choices, max_tokens {_OF_EPISODE} AND {_IS_AHEAD}", values_of(call)


def finding_attempts(call: Call) -> Statement:
    """Finds the earlier calls that this one may repeat.

    With an idempotency key, that is one call with the same key that is answered, or else in flight ahead of it. Without
    a key, it is up to two calls with the same body.
    """
    query = f"SELECT id, {IS_ANSWERED} AS is_answered {_OF_EPISODE} AND "
    if call.idempotency_key:
        query += f"{WITH_SAME_KEY} AND ({IS_ANSWERED} OR {_IS_AHEAD}) ORDER BY is_answered DESC LIMIT 1"
    else:
        query += "body = :body AND id != :call LIMIT 2"
    return query, values_of(call)


def repeated(call: Call, attempts: Rows) -> Attempt | None:
    """If two earlier calls have the same body, an SDK's retry header cannot tell which of them is being retried."""
    if len(attempts) != 1:
        return None
    attempt = Attempt(*attempts[0])
    return attempt if attempt.is_answered or call.idempotency_key else None


def ending(ids: Collection[str]) -> list[Statement]:
    """Ends these calls. Their episodes' idle time, after which they expire, starts again."""
    theirs, values = "key IN (SELECT episode FROM calls WHERE id IN :ids)", {"ids": list(ids)}
    return [
        (f"SELECT key FROM episodes WHERE {theirs} ORDER BY id FOR UPDATE", values),
        (f"UPDATE episodes SET updated = :now WHERE {theirs}", values),
        ("UPDATE calls SET worker = NULL WHERE id IN :ids", values),
    ]
