"""The tables of a store. Each database fills in the words in braces."""

from collections.abc import Iterable

from ...errors import CommandError

FORMAT = 2

# SQLite reads a row from its start, so the long columns come last.
TABLES = {
    "episodes": """(
        key {unique_key},
        id TEXT {bytewise} NOT NULL UNIQUE,
        created DOUBLE PRECISION NOT NULL,
        updated DOUBLE PRECISION NOT NULL,
        status TEXT NOT NULL,
        finished BIGINT,  -- its place in the order that episodes finished in
        group_name TEXT,
        reward DOUBLE PRECISION,
        limit_reached TEXT,
        turns BIGINT NOT NULL,
        sampled_tokens BIGINT NOT NULL,
        vocabulary BIGINT,
        format INTEGER NOT NULL,  -- the store's format when it was opened
        rewards TEXT NOT NULL,  -- JSON, as are the next two
        settings TEXT NOT NULL,
        metadata TEXT NOT NULL
    )""",
    "prompts": """(
        key {key},
        episode BIGINT NOT NULL REFERENCES episodes ON DELETE CASCADE,
        request TEXT NOT NULL,  -- this and the next five repeat parts of `origin` and `position`, for queries
        began BIGINT NOT NULL,
        parent BIGINT NOT NULL,  -- 0 for none
        tools {bytes} NOT NULL,
        asked {bytes} NOT NULL,
        agent TEXT,
        origin TEXT NOT NULL,  -- JSON, as are the next two
        sampling TEXT NOT NULL,
        position TEXT NOT NULL,
        added {bytes} NOT NULL,  -- little-endian uint32
        messages {bytes} NOT NULL  -- JSON in zlib: the request's new messages
    )""",
    "turns": """(
        key {key},
        episode BIGINT NOT NULL,
        prompt BIGINT NOT NULL REFERENCES prompts ON DELETE CASCADE,
        choice INTEGER NOT NULL,
        digest {bytes} NOT NULL,  -- that of `answer`
        answer TEXT NOT NULL,  -- JSON
        outcome TEXT NOT NULL,  -- JSON
        ids {bytes} NOT NULL,  -- little-endian uint32
        logprobs {bytes} NOT NULL,  -- little-endian float64
        alternatives {bytes} NOT NULL,  -- MessagePack
        message {bytes} NOT NULL  -- JSON in zlib: the reply
    )""",
    "aliases": """(
        episode BIGINT REFERENCES episodes ON DELETE CASCADE,
        alias {bytes},  -- another digest for the turn
        turn BIGINT,
        PRIMARY KEY (episode, alias, turn)
    ) {small_rows}""",
    "tool_calls": """(
        episode BIGINT REFERENCES episodes ON DELETE CASCADE, id TEXT, PRIMARY KEY (episode, id)
    ) {small_rows}""",
    "arrays": """(
        turn BIGINT NOT NULL REFERENCES turns ON DELETE CASCADE,
        name TEXT NOT NULL,  -- a key of `Arrays`
        dtype TEXT NOT NULL,  -- as NumPy spells it
        shape TEXT NOT NULL,  -- JSON
        bytes {bytes} NOT NULL,
        UNIQUE (turn, name)
    )""",
    "images": "(digest TEXT PRIMARY KEY, media_type TEXT NOT NULL, bytes {bytes} NOT NULL)",
    "turn_images": """(
        turn BIGINT REFERENCES turns ON DELETE CASCADE,  -- the first choice of the prompt that added it
        start BIGINT,  -- in the turn's whole prompt, and so in any sample that has the turn
        tokens BIGINT NOT NULL,
        digest TEXT NOT NULL,
        PRIMARY KEY (turn, start)
    ) {small_rows}""",
    # So that an episode can be read without its model.
    "pieces": """(
        vocabulary BIGINT, token BIGINT, bytes {bytes} NOT NULL, PRIMARY KEY (vocabulary, token)
    ) {small_rows}""",
    "calls": """(
        id TEXT PRIMARY KEY,
        episode BIGINT NOT NULL REFERENCES episodes ON DELETE CASCADE,
        body {bytes} NOT NULL,
        idempotency_key {bytes} NOT NULL,
        choices INTEGER NOT NULL,
        max_tokens BIGINT,
        place INTEGER NOT NULL,  -- in the queue of its episode's calls in flight
        worker TEXT  -- null once it has ended
    ) {small_rows}""",
    "errors": """(
        episode BIGINT REFERENCES episodes ON DELETE CASCADE,
        time DOUBLE PRECISION,
        call TEXT,
        status INTEGER NOT NULL,
        code TEXT NOT NULL,
        message TEXT NOT NULL,
        PRIMARY KEY (episode, time, call)
    ) {small_rows}""",
    "removed": "(id TEXT PRIMARY KEY, at DOUBLE PRECISION NOT NULL) {small_rows}",
    # It has one row.
    "run": """(
        finished BIGINT NOT NULL,  -- how many episodes have finished
        endings BIGINT NOT NULL,  -- how many have ended with a call in flight
        control TEXT NOT NULL  -- JSON
    )""",
    "workers": "(id TEXT PRIMARY KEY, seen DOUBLE PRECISION NOT NULL, state TEXT NOT NULL) {small_rows}",
}

_INDEXES = (
    "episodes_by_age ON episodes (updated)",
    "episodes_by_status ON episodes (status, id)",
    "episodes_by_group ON episodes (group_name, id) WHERE group_name IS NOT NULL",
    "episodes_by_finish ON episodes (finished) WHERE finished IS NOT NULL",
    "episodes_by_group_and_finish ON episodes (group_name, finished) WHERE finished IS NOT NULL",
    "prompts_by_position ON prompts (episode, parent, tools, asked)",
    "prompts_by_request ON prompts (request, episode)",
    "turns_by_digest ON turns (episode, digest)",
    "turns_by_prompt ON turns (prompt, choice)",
    "turn_images_by_digest ON turn_images (digest)",
    "calls_by_body ON calls (episode, body, idempotency_key)",
    "calls_in_flight ON calls (episode) WHERE worker IS NOT NULL",
    "removed_by_age ON removed (at)",
)


def creating(words: dict[str, str], existing: Iterable[str] = ()) -> list[str]:
    """The statements that make a store. They leave out the `existing` tables."""
    tables = [f"CREATE TABLE {name} {body.format(**words)}" for name, body in TABLES.items() if name not in existing]
    return [*tables, *(f"CREATE INDEX {index}" for index in _INDEXES), "INSERT INTO run VALUES (0, 0, '{}')"]


def check_format(store: object, version: int) -> None:
    if version > FORMAT:
        raise CommandError(f"{store} is in format {version}, and this release reads {FORMAT}: upgrade tokenkeep")
