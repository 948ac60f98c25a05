"""Which store a user means: a SQLite file by its path, or a PostgreSQL database by its URL."""

import re
from pathlib import Path

from ..errors import CommandError
from .sql.database import Database
from .sql.sqlite.database import Sqlite
from .sql.store import SqlStore
from .store import Store


def is_url(location: str) -> bool:
    """A mistyped URL counts too. If it were taken for a path, a new file would have the password in its name."""
    return bool(re.search(r"://|^postgres(ql)?:|\b(host|dbname|password)=", location))


def open_store(location: str, *, writable: bool, may_be_away: bool = False) -> Store:
    """A `writable` store is created if it does not exist. Raises `CommandError`."""
    return SqlStore(open_database(location, writable=writable, may_be_away=may_be_away))


def open_database(location: str, *, writable: bool, may_be_away: bool = False) -> Database:
    if not is_url(location):
        return Sqlite(Path(location), writable=writable)
    _check_driver()
    from .sql.postgres.database import Postgres

    return Postgres(location, writable=writable, may_be_away=may_be_away)


def name_of(location: str) -> str:
    """The store's path, or its URL without the password."""
    if not is_url(location):
        return location
    _check_driver()
    from .sql.postgres.url import without_password

    return without_password(location)


def _check_driver() -> None:
    try:
        import psycopg  # noqa: F401
    except ImportError:
        raise CommandError("a store in PostgreSQL needs psycopg: install the `postgres` extra") from None
