"""How an empty file, or one of an earlier format, becomes a store of this one."""

import base64
import sqlite3
import zlib
from typing import Any

from msgspec import json

from ...stored_messages import compressed
from ..database import as_json
from ..schema import FORMAT, creating

APPLICATION = int.from_bytes(b"tkep")

_WORDS = {
    "key": "INTEGER PRIMARY KEY",
    "unique_key": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "bytes": "BLOB",
    "bytewise": "",
    "small_rows": "WITHOUT ROWID",
}

_EPISODES_OF_FORMAT_1 = """
    INSERT INTO episodes SELECT
        key, id, created, updated, status,
        CASE status WHEN 'finished' THEN row_number() OVER (PARTITION BY status ORDER BY updated, key) END,
        NULL, reward, NULL,
        (SELECT count(*) FROM turns WHERE episode = old_episodes.key),
        (SELECT coalesce(sum(length(ids)), 0) / 4 FROM turns WHERE episode = old_episodes.key),
        vocabulary, 1, '{}', settings, metadata
    FROM old_episodes
"""


def upgrade(connection: sqlite3.Connection) -> None:
    """It needs a transaction without foreign keys."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version == FORMAT:  # another server was quicker
        return
    if version == 1:
        _from_format_1(connection)
    else:
        _run(connection, *creating(_WORDS))
    _run(connection, f"PRAGMA application_id = {APPLICATION}", f"PRAGMA user_version = {FORMAT}")


def _from_format_1(connection: sqlite3.Connection) -> None:
    """Episodes and turns keep their keys, which other tables refer to."""
    _run(
        connection,
        "PRAGMA legacy_alter_table = ON",  # so that those tables go on naming `turns`
        "ALTER TABLE turns RENAME TO old_turns",
        "ALTER TABLE episodes RENAME TO old_episodes",
        *(f"DROP INDEX {name}" for name in ("episodes_by_age", "turns_by_digest", "turn_images_by_digest")),
        "DROP TRIGGER remove_unused_image",
        *creating(_WORDS, existing=("pieces", "arrays", "images", "turn_images")),
        "INSERT INTO removed SELECT id, at FROM expired",
    )
    _move_turns(connection)
    _run(
        connection,
        _EPISODES_OF_FORMAT_1,
        "UPDATE run SET finished = (SELECT count(finished) FROM episodes)",
        *(f"DROP TABLE {name}" for name in ("old_turns", "old_episodes", "expired")),
    )


def _move_turns(connection: sqlite3.Connection) -> None:
    """In format 1, each choice has a copy of its prompt."""
    prompt = None
    for row in connection.execute("SELECT * FROM old_turns ORDER BY key"):
        key, episode, parent, digest, _, origin, place, outcome, added, ids, logprobs, alternatives, messages = row
        origin, place = json.decode(origin), json.decode(place)
        *messages, reply = json.decode(zlib.decompress(messages))
        choice = origin.get("choice", 0)
        if choice:  # it follows the first choice of its request
            connection.execute("DELETE FROM turn_images WHERE turn = ?", [key])
        else:
            prompt = key
            tools, asked = base64.b64decode(place["tools"]), base64.b64decode("".join(place["history"][-1:]))
            values = [prompt, episode, origin["id"], place["began"], parent or 0, tools, asked, None]
            values += [_pick(origin | place, "id", "created", "began", "variables", "has_instructions"), "null"]
            values += [_pick(place | {"parent": parent}, "parent", "tools", "first", "history", "cause")]
            _insert(connection, "prompts", *values, added, compressed(messages))
        answer = place | {"digest": digest, "tiebreakers": place["signs"]}
        answer = _pick(answer, "digest", "tiebreakers", "reasoned", "cut_texts", "written_ids")
        values = [key, episode, prompt, choice, digest, answer, outcome, ids, logprobs, alternatives]
        _insert(connection, "turns", *values, compressed(reply))
        issued = [(episode, call["id"]) for call in reply.get("tool_calls", ())]
        connection.executemany("INSERT OR IGNORE INTO tool_calls VALUES (?, ?)", issued)


def _pick(fields: dict[str, Any], *names: str) -> str:
    return as_json({name: fields[name] for name in names if name in fields})


def _insert(connection: sqlite3.Connection, table: str, *values: Any) -> None:
    connection.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", values)


def _run(connection: sqlite3.Connection, *statements: str) -> None:
    for statement in statements:
        connection.execute(statement)
