"""The tables of a store, and how those of an earlier format become these."""

import base64
import sqlite3
import zlib
from typing import Any

from msgspec import json

from ..stored_messages import compressed
from . import arrays, calls, errors, images

FORMAT = 2
APPLICATION = int.from_bytes(b"tkep")

_SINCE_FORMAT_1 = (
    """CREATE TABLE episodes (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        created REAL NOT NULL,
        updated REAL NOT NULL,
        status TEXT NOT NULL,
        reward REAL,
        metadata TEXT NOT NULL,  -- JSON
        settings TEXT NOT NULL,  -- JSON
        vocabulary INTEGER
    )""",
    "CREATE INDEX episodes_by_age ON episodes (updated)",
    # So that an episode can be read without its model.
    """CREATE TABLE pieces (
        vocabulary INTEGER, token INTEGER, bytes BLOB NOT NULL, PRIMARY KEY (vocabulary, token)
    ) WITHOUT ROWID""",
    *arrays.SCHEMA,
    *images.SCHEMA,
)

# SQLite reads a row from its start, so the long columns come last.
_SINCE_FORMAT_2 = (
    "ALTER TABLE episodes ADD COLUMN format INTEGER NOT NULL DEFAULT 1",  # the one that it was opened in
    """CREATE TABLE prompts (
        key INTEGER PRIMARY KEY,
        episode INTEGER NOT NULL REFERENCES episodes ON DELETE CASCADE,
        request TEXT NOT NULL,  -- this and the next four repeat parts of `origin` and `position`, for queries
        began INTEGER NOT NULL,
        parent INTEGER,
        tools BLOB NOT NULL,
        asked BLOB NOT NULL,
        origin TEXT NOT NULL,  -- JSON
        sampling TEXT NOT NULL,  -- JSON
        position TEXT NOT NULL,  -- JSON
        added BLOB NOT NULL,  -- little-endian uint32
        messages BLOB NOT NULL  -- JSON in zlib: the request's new messages
    )""",
    "CREATE INDEX prompts_by_position ON prompts (episode, parent, tools, asked)",
    "CREATE INDEX prompts_by_request ON prompts (episode, request)",
    """CREATE TABLE turns (
        key INTEGER PRIMARY KEY,
        episode INTEGER NOT NULL,
        prompt INTEGER NOT NULL REFERENCES prompts ON DELETE CASCADE,
        digest BLOB NOT NULL,  -- that of `answer`
        answer TEXT NOT NULL,  -- JSON
        outcome TEXT NOT NULL,  -- JSON
        ids BLOB NOT NULL,  -- little-endian uint32
        logprobs BLOB NOT NULL,  -- little-endian float64
        alternatives BLOB NOT NULL,  -- MessagePack
        message BLOB NOT NULL  -- JSON in zlib: the reply
    )""",
    "CREATE INDEX turns_by_digest ON turns (episode, digest)",
    "CREATE INDEX turns_by_prompt ON turns (prompt)",
    """CREATE TABLE aliases (
        episode INTEGER REFERENCES episodes ON DELETE CASCADE,
        alias BLOB,  -- another digest for the turn
        turn INTEGER,
        PRIMARY KEY (episode, alias, turn)
    ) WITHOUT ROWID""",
    """CREATE TABLE tool_calls (
        episode INTEGER REFERENCES episodes ON DELETE CASCADE, id TEXT, PRIMARY KEY (episode, id)
    ) WITHOUT ROWID""",
    "CREATE TABLE removed (id TEXT PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID",
    "CREATE INDEX removed_by_age ON removed (at)",
    *calls.SCHEMA,
    *errors.SCHEMA,
)


def upgrade(connection: sqlite3.Connection) -> None:
    """Brings an empty file, or one of an earlier format, to this one. It needs a transaction without foreign keys."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version == FORMAT:  # another server was quicker
        return
    if version == 1:
        _from_format_1(connection)
    else:
        _run(connection, *_SINCE_FORMAT_1, *_SINCE_FORMAT_2)
    _run(connection, f"PRAGMA application_id = {APPLICATION}", f"PRAGMA user_version = {FORMAT}")


def _from_format_1(connection: sqlite3.Connection) -> None:
    """There, each choice has a copy of its prompt. Turns keep their keys, which other tables refer to."""
    _run(
        connection,
        "PRAGMA legacy_alter_table = ON",  # so that those tables go on naming `turns`
        "ALTER TABLE turns RENAME TO old_turns",
        "DROP INDEX turns_by_digest",
        *_SINCE_FORMAT_2,
        "INSERT INTO removed SELECT id, at FROM expired",
    )
    prompt = None
    for row in connection.execute("SELECT * FROM old_turns ORDER BY key"):
        key, episode, parent, digest, _, origin, place, outcome, added, ids, logprobs, alternatives, messages = row
        origin, place = json.decode(origin), json.decode(place)
        *messages, reply = json.decode(zlib.decompress(messages))
        if origin.get("choice"):  # it follows the first choice of its request
            connection.execute("DELETE FROM turn_images WHERE turn = ?", [key])
        else:
            prompt = key
            tools, asked = base64.b64decode(place["tools"]), base64.b64decode("".join(place["history"][-1:]))
            values = [prompt, episode, origin["id"], place["began"], parent, tools, asked]
            values += [_pick(origin | place, "id", "created", "began", "variables", "has_instructions"), "null"]
            values += [_pick(place | {"parent": parent}, "parent", "tools", "first", "history", "cause")]
            values += [added, compressed(messages)]
            connection.execute("INSERT INTO prompts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
        answer = place | {"digest": digest, "tiebreakers": place["signs"]}
        answer = _pick(answer, "digest", "tiebreakers", "reasoned", "cut_texts", "written_ids")
        values = [key, episode, prompt, digest, answer, outcome, ids, logprobs, alternatives, compressed(reply)]
        connection.execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
        issued = [(episode, call["id"]) for call in reply.get("tool_calls", ())]
        connection.executemany("INSERT OR IGNORE INTO tool_calls VALUES (?, ?)", issued)
    _run(connection, "DROP TABLE old_turns", "DROP TABLE expired")


def _pick(fields: dict[str, Any], *names: str) -> str:
    return json.encode({name: fields[name] for name in names if name in fields}).decode()


def _run(connection: sqlite3.Connection, *statements: str) -> None:
    for statement in statements:
        connection.execute(statement)
