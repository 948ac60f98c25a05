"""The rows of episodes themselves: finding, opening, finishing and removing one."""

import time
from typing import Any

from msgspec import json

from ...errors import ApiError
from ..records import Episode, Selection, Settings, Verdict
from ..store import LEASE_SECONDS, ended, not_found
from . import images
from .database import Execute, Rows, Statement, as_json
from .schema import FORMAT

SELECT = """
    SELECT key, id, created, updated, status, finished, reward, limit_reached, turns, sampled_tokens, vocabulary,
        format, rewards, settings, metadata
    FROM episodes
"""
BY_ID = f"{SELECT} WHERE id = :id"

_REMEMBERED_SECONDS = 24 * 3600
_WAS_REMOVED = f"SELECT 1 FROM removed WHERE id = :id AND at > :now - {_REMEMBERED_SECONDS}"
_OPENING = f"""
    INSERT INTO episodes (
        id, created, updated, status, group_name, turns, sampled_tokens, format, rewards, settings, metadata
    )
    SELECT :id, :now, :now, 'open', :group, 0, 0, {FORMAT}, '{{}}', :settings, :metadata
    WHERE NOT EXISTS (SELECT 1 FROM episodes WHERE id = :id)
"""
_UNLESS_OPENED_MEANWHILE = "ON CONFLICT DO NOTHING"
# Once a call's row is deleted, the call can store no turn, and its worker aborts it.
_ENDING_CALLS = (
    """UPDATE run SET endings = endings + 1
        WHERE EXISTS (SELECT 1 FROM calls WHERE episode = :episode AND worker IS NOT NULL)""",
    "DELETE FROM calls WHERE episode = :episode",
)
_IS_EXPIRED = f"""
    updated < :now - :ttl AND NOT EXISTS (
        SELECT 1 FROM calls CROSS JOIN workers
        WHERE episode = key AND worker = workers.id AND seen + {LEASE_SECONDS} > :now - :ttl
    )
"""


def decoded(row: Any) -> Episode:
    *plain, rewards, settings, metadata = row
    fields: list[Any] = [*plain, json.decode(rewards), json.decode(settings, type=Settings), json.decode(metadata)]
    return Episode(*fields)


def listing(selection: Selection, limit: int | None) -> Statement:
    order, last = ("id", selection.after) if selection.cursor is None else ("finished", selection.cursor)
    # A range has no wildcards, as LIKE has. It comes first because SQLite seeks the index to the first bound it finds.
    has_prefix = "id >= :prefix AND id < :past_prefix AND" if selection.id_prefix else ""
    query = f"{SELECT} WHERE {has_prefix} {order} > :last"
    if selection.group is not None:
        query += " AND group_name = :group"
    if selection.status and selection.cursor is None:
        query += " AND status = :status"
    query += f" ORDER BY {order}" + ("" if limit is None else " LIMIT :limit")
    prefix = selection.id_prefix.encode("ascii", "replace").decode()  # IDs are printable ASCII, and have no "?"
    values = {"last": last, "group": selection.group, "status": selection.status, "limit": limit}
    return query, values | {"prefix": prefix, "past_prefix": f"{prefix}\x7f"}


def opening_for_call(episode_id: str) -> Statement:
    query = f"{_OPENING} AND NOT EXISTS ({_WAS_REMOVED}) {_UNLESS_OPENED_MEANWHILE}"
    return query, _values(episode_id, Settings(), None)


def finding_for_call(episode_id: str, arrived: float, *, locks: bool) -> list[Statement]:
    """The harness of a removed episode must neither open it again, nor join the one that its trainer opened since."""
    is_shut_out = f"""
        {_WAS_REMOVED} AND NOT EXISTS (SELECT 1 FROM episodes WHERE id = :id AND created <= :now - :waited)
    """
    values = {"id": episode_id, "waited": time.time() - arrived}
    return [(f"{BY_ID} FOR UPDATE" if locks else BY_ID, values), (is_shut_out, values)]


def joinable(found: Rows, is_shut_out: Rows) -> Episode | None:
    """From the rows of `finding_for_call`."""
    episode = decoded(found[0]) if found else None
    if is_shut_out or (episode and episode.status != "open"):
        raise ended()
    return episode


def locked(execute: Execute, episode_id: str) -> Episode:
    (rows,) = execute((f"{BY_ID} FOR UPDATE", {"id": episode_id}))
    if not rows:
        raise not_found(episode_id)
    return decoded(rows[0])


def put(execute: Execute, episode_id: str, settings: Settings, metadata: Any, *, opens: bool) -> Episode:
    if opens:
        execute((f"{_OPENING} {_UNLESS_OPENED_MEANWHILE}", _values(episode_id, settings, metadata)))
    episode = locked(execute, episode_id)
    if episode.status == "finished":
        raise ApiError(409, "episode_exists", "an episode with this ID is finished: choose another ID")
    if episode.settings != settings and episode.turns:
        raise ApiError(409, "episode_exists", "this episode has turns already, under other settings")
    changes = "updated = :now, group_name = :group, settings = :settings, metadata = :metadata"
    statements = [f"UPDATE episodes SET {changes} WHERE id = :id"]
    if episode.settings != settings:  # a call in flight was planned under the old ones
        statements += "UPDATE episodes SET limit_reached = NULL WHERE id = :id", *_ENDING_CALLS
    if metadata is None:
        metadata = episode.metadata
    values = _values(episode_id, settings, metadata) | {"episode": episode.key}
    *_, (row,) = execute(*((statement, values) for statement in (*statements, BY_ID)))
    return decoded(row)


def finish(execute: Execute, episode: Episode, verdict: Verdict) -> None:
    metadata = verdict.metadata
    if metadata is None:
        metadata = episode.metadata
    elif isinstance(metadata, dict) and isinstance(episode.metadata, dict):
        metadata = episode.metadata | metadata
    values = {
        "episode": episode.key,
        "reward": episode.reward if verdict.reward is None else verdict.reward,
        "rewards": as_json(episode.rewards | verdict.rewards),
        "metadata": as_json(metadata),
    }
    finishing = """
        UPDATE episodes SET status = 'finished', finished = coalesce(finished, (SELECT finished FROM run)),
            updated = :now, reward = :reward, rewards = :rewards, metadata = :metadata
        WHERE key = :episode
    """
    # The count is locked until the commit, so places appear in their order, and a cursor passes over none.
    counting = [] if episode.finished else ["UPDATE run SET finished = finished + 1"]
    statements = *counting, finishing, *_ENDING_CALLS
    execute(*((statement, values) for statement in statements))


def remove(execute: Execute, episode: Episode) -> None:
    digests, values = images.lock(execute, episode.key), {"episode": episode.key, "id": episode.id}
    execute(
        *((statement, values) for statement in _ENDING_CALLS),
        ("DELETE FROM episodes WHERE key = :episode", values),
        images.removing_unused(digests),
        (f"DELETE FROM removed WHERE at < :now - {_REMEMBERED_SECONDS}", values),
        ("INSERT INTO removed VALUES (:id, :now) ON CONFLICT (id) DO UPDATE SET at = excluded.at", values),
    )


def expire_oldest(execute: Execute, ttl: float) -> bool:
    (found,) = execute((f"{SELECT} WHERE {_IS_EXPIRED} ORDER BY updated LIMIT 1 FOR UPDATE", {"ttl": ttl}))
    if not found:
        return False
    episode = decoded(found[0])
    # A call may have begun while this waited for the lock.
    is_still_expired = f"SELECT 1 FROM episodes WHERE key = :episode AND {_IS_EXPIRED}"
    if any(execute((is_still_expired, {"episode": episode.key, "ttl": ttl}))):
        remove(execute, episode)
    return True


def _values(episode_id: str, settings: Settings, metadata: Any) -> dict[str, Any]:
    return {"id": episode_id, "group": settings.group, "settings": as_json(settings), "metadata": as_json(metadata)}
