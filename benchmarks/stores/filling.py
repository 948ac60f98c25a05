"""Fills a store with copies of one episode, by SQL."""

from math import ceil

import psycopg

_TABLES = ("episodes", "prompts", "turns", "aliases", "tool_calls", "calls")
_KEYS = ("key", "episode", "prompt", "turn")
_NAMES = ("id", "request")


def fill(url: str, episode_id: str, turns: int) -> None:
    """With at least so many turns. Each copy has keys and IDs of its own, and the IDs are as random as real ones."""
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("SET search_path = tokenkeep; SET session_replication_role = replica")  # no foreign keys
        ((key, each),) = connection.execute("SELECT key, turns FROM episodes WHERE id = %s", [episode_id]).fetchall()
        highest = "SELECT max(key) FROM episodes UNION SELECT max(key) FROM prompts UNION SELECT max(key) FROM turns"
        step = max(value for (value,) in connection.execute(highest))
        for table in _TABLES:
            columns = [column.name for column in connection.execute(f"SELECT * FROM {table} LIMIT 0").description or ()]
            connection.execute(f"""
                INSERT INTO {table} SELECT {", ".join(_copied(column, step) for column in columns)}
                FROM generate_series(1, {ceil(turns / each)}::bigint) AS copy, {table}
                WHERE {"key" if table == "episodes" else "episode"} = {key}
            """)
            if "key" in columns:
                connection.execute(f"SELECT setval(pg_get_serial_sequence('{table}', 'key'), max(key)) FROM {table}")
        # Or else the database would do these beside what is measured next.
        connection.execute("VACUUM ANALYZE")
        connection.execute("CHECKPOINT")


def _copied(column: str, step: int) -> str:
    if column in _KEYS:
        return f"{column} + copy * {step}"
    if column == "parent":
        return f"parent + sign(parent)::bigint * copy * {step}"
    if column in _NAMES:
        return f"md5({column} || copy)"
    return column
