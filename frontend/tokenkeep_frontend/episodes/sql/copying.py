"""Copying a store, from either kind of database to either. Rows keep their keys, so open episodes go on."""

from ...errors import CommandError
from .database import Database, Execute, inserts

_TURN_KEYS = "SELECT key FROM turns WHERE episode = :episode"
_DIGESTS = f"SELECT digest FROM turn_images WHERE turn IN ({_TURN_KEYS})"

_OF_EPISODE = {
    "episodes": "key = :episode",
    **dict.fromkeys(["prompts", "turns", "aliases", "tool_calls", "calls", "errors"], "episode = :episode"),
    **dict.fromkeys(["arrays", "turn_images"], f"turn IN ({_TURN_KEYS})"),
    "images": f"digest IN ({_DIGESTS})",
}
"""Each table comes after those that it refers to."""


def copy(source: Database, target: Database) -> int:
    """The target gets all or nothing, and each episode as it was at one moment. Returns how many there were."""
    with target.transaction(durably=True) as execute:
        used = "episodes", "removed", "run WHERE finished > 0"
        if any(execute(*((f"SELECT 1 FROM {rows} LIMIT 1", {}) for rows in used))):
            raise CommandError("the store to copy to has episodes already, or has had some: copy to a new one")
        (keys,) = source.read(("SELECT key FROM episodes ORDER BY key", {}))
        count = sum(_copy_episode(source, execute, key) for (key,) in keys)
        execute(("DELETE FROM run", {}))
        for table in "pieces", "removed", "run":
            (rows,) = source.read((f"SELECT * FROM {table}", {}))
            execute(*inserts(table, rows, "ON CONFLICT DO NOTHING"))
        target.note_copied_keys(execute)
    return count


def _copy_episode(source: Database, execute: Execute, key: int) -> bool:
    """Returns False if it was removed meanwhile."""
    queries = [(f"SELECT * FROM {table} WHERE {where}", {"episode": key}) for table, where in _OF_EPISODE.items()]
    tables = dict(zip(_OF_EPISODE, source.read(*queries), strict=True))
    for table, rows in tables.items():
        for statement in inserts(table, rows, "ON CONFLICT DO NOTHING" if table == "images" else ""):
            execute(statement)
    return bool(tables["episodes"])
