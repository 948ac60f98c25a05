"""The store's statements, on a SQLite file."""

import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path

from ..database import Database, Execute, Rows, Statement, as_json
from .file import File
from .turned_away import TurnedAwayFile

_LIST = re.compile(r"IN :(\w+)")


class Sqlite(Database):
    writers = 1

    def __init__(self, path: Path, *, writable: bool) -> None:
        self._file = File(path, writable=writable)
        self._turned_away = TurnedAwayFile(path.resolve()) if writable else None
        if self._turned_away:
            self.turned_away = self._turned_away

    def read(self, *statements: Statement) -> list[Rows]:
        with self._file.reading() as connection:
            return _execute(connection, *statements)

    def write(self, *statements: Statement) -> list[Rows]:
        with self._file.writing() as connection:
            return _execute(connection, *statements)

    @contextmanager
    def transaction(self, *, durably: bool = False) -> Iterator[Execute]:
        with self._file.writing(durably=durably) as connection:
            yield partial(_execute, connection)

    def note_copied_keys(self, execute: Execute) -> None:
        """SQLite sees to that itself."""

    def close(self) -> None:
        self._file.close()
        if self._turned_away:
            self._turned_away.close()


def _execute(connection: sqlite3.Connection, *statements: Statement) -> list[Rows]:
    results, now = [], time.time()
    for statement, given in statements:
        text, lists = _translated(statement)
        values = {**given, "now": now}
        for name in lists:
            items = list(given[name])
            if items and isinstance(items[0], bytes):  # JSON cannot hold these
                numbered = {f"{name}{number}": item for number, item in enumerate(items)}
                text = text.replace(_listed(name), f"IN (:{', :'.join(numbered)})")
                values |= numbered
            else:
                values[name] = as_json(items)
        results.append(connection.execute(text, values).fetchall())
    return results


@lru_cache
def _translated(statement: str) -> tuple[str, set[str]]:
    """The statement for SQLite, and the names of its lists. A writer has the whole file, so it locks no row."""
    text = _LIST.sub(lambda found: _listed(found[1]), statement).replace("FOR UPDATE", "")
    return text, set(_LIST.findall(statement))


def _listed(name: str) -> str:
    return f"IN (SELECT value FROM json_each(:{name}))"
