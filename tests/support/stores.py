"""Either kind of store, for tests that hold for both. `pytest --postgres` runs them on PostgreSQL."""

from contextlib import closing

from tokenkeep_frontend.episodes.opening import open_database


def sql(location, statement, **values):
    """The rows of a statement that another program runs."""
    with closing(open_database(str(location), writable=True)) as database:
        return [tuple(row) for row in database.write((statement, values))[0]]
