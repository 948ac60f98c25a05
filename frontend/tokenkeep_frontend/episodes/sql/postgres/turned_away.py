"""When each episode last had a call fail before it began. Workers share this before an SDK can retry."""

import threading
import time

from ..database import RETRY_SECONDS, Database

_CATCHING_UP_SECONDS = 2


class TurnedAwayTable:
    SCHEMA = "CREATE TABLE turned_away (id TEXT PRIMARY KEY, at DOUBLE PRECISION NOT NULL)"

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unshared: set[str] = set()
        self._lock = threading.Lock()
        self._unsure_until = 0.0

    def add(self, episode_id: str) -> None:
        with self._lock:
            self._unshared.add(episode_id)

    def note_outage(self) -> None:
        """Just after an outage, other workers have not yet shared the calls that they turned away during it."""
        self._unsure_until = time.monotonic() + _CATCHING_UP_SECONDS

    def share(self) -> None:
        with self._lock:
            ids = sorted(self._unshared)
        if not ids:
            return
        noting = """
            INSERT INTO turned_away SELECT unnest(CAST(:ids AS TEXT[])), :now
            ON CONFLICT (id) DO UPDATE SET at = excluded.at
        """
        forgetting = f"""
            DELETE FROM turned_away
            WHERE id IN (SELECT id FROM turned_away WHERE at < :now - {RETRY_SECONDS} FOR UPDATE SKIP LOCKED)
        """
        self._database.write((noting, {"ids": ids}), (forgetting, {}))
        with self._lock:
            self._unshared.difference_update(ids)

    def has(self, episode_id: str) -> bool:
        if episode_id in self._unshared or time.monotonic() < self._unsure_until:
            return True
        query = f"SELECT 1 FROM turned_away WHERE id = :id AND at > :now - {RETRY_SECONDS}"
        return any(self._database.read((query, {"id": episode_id})))
