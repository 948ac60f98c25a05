"""What the store needs of a database.

Statements are in the SQL that SQLite and PostgreSQL share, with these additions, which each database translates:

- `:name` is a parameter, and `:now` is the database's time in seconds, since the clocks of hosts differ.
- `IN :name` takes a list.
- `FOR UPDATE` makes other writers of those rows wait. A later statement sees what they wrote before.

A writer locks episodes first, by their IDs, and then images, pieces and the run, each in order. So none deadlock.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from msgspec import DecodeError, json

from ...errors import ApiError

Statement = tuple[str, Mapping[str, Any]]
Rows = list[Any]
Execute = Callable[..., list[Rows]]
"""Takes statements, and gives the rows of each. They are sent together, and so cost one round trip."""

RETRY_SECONDS = 600
"""Far longer than any SDK waits before it tries again."""

_MOST_VALUES = 900  # in a statement, for an old SQLite


class TurnedAway(Protocol):
    """The episodes that had a call fail before it began, as one that gets a 429 does, in the last `RETRY_SECONDS`."""

    def add(self, episode_id: str) -> None:
        """Never blocks."""

    def share(self) -> None:
        """Lets the other workers know of the episodes that were added."""

    def has(self, episode_id: str) -> bool: ...


class Database(Protocol):
    """Any thread may use it. Once it is open, its failures are `ApiError`s."""

    writers: int
    """How many threads of a process can write at once."""
    turned_away: TurnedAway

    def read(self, *statements: Statement) -> list[Rows]:
        """They all see one state, and wait for no writer."""

    def write(self, *statements: Statement) -> list[Rows]:
        """All or nothing."""

    def transaction(self, *, durably: bool = False) -> AbstractContextManager[Execute]:
        """For writes that depend on reads. A commit outlives its process, and if `durably`, a loss of power too."""

    def note_copied_keys(self, execute: Execute) -> None:
        """Rows were inserted with their keys, and the keys of new rows must be higher."""

    def close(self) -> None: ...


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Reports a row that cannot be decoded as a damaged store."""
    try:
        yield
    except (DecodeError, zlib.error) as error:
        raise ApiError(500, "store_failed", f"the store of episodes is damaged: {error}") from None


def as_json(value: Any) -> str:
    return json.encode(value).decode()


def inserts(table: str, rows: Sequence[Sequence[Any]], on_conflict: str = "") -> Iterator[Statement]:
    """Each row has all of the table's columns."""
    if not rows:
        return
    width = len(rows[0])
    step = _MOST_VALUES // width
    for start in range(0, len(rows), step):
        values = [value for row in rows[start : start + step] for value in row]
        names = [f"v{number}" for number in range(len(values))]
        tuples = ", ".join(f"(:{', :'.join(names[at : at + width])})" for at in range(0, len(names), width))
        yield f"INSERT INTO {table} VALUES {tuples} {on_conflict}", dict(zip(names, values, strict=True))
