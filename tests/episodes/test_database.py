"""How SQLite is used: who waits for whom, and when the disk is written."""

import fcntl
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from support.engine import Script
from support.episodes import HELLO, Rollout, answering, as_in_format_1, calling, copy_of, episodes_in, locking, released
from support.frontend import ApiError, in_this_process
from tokenkeep_frontend.episodes.sql.sqlite import file as database


@pytest.fixture
def trainer(engine, tmp_path):
    with in_this_process(engine, tmp_path / "store") as (http, _):
        yield http


def test_a_full_disk_has_its_own_error(tmp_path):
    def overfill():
        with closing(database.File(tmp_path / "store", writable=True)) as file, file.writing() as connection:
            connection.execute("PRAGMA max_page_count = 1")
            connection.execute("INSERT INTO pieces VALUES (0, 0, zeroblob(100000))")

    with pytest.raises(ApiError, match="is full") as caught:
        overfill()
    assert caught.value.status == 507


@pytest.mark.parametrize("stream", [False, True])
def test_a_locked_store_fails_the_request_before_its_end_and_loses_nothing(
    trainer, engine, tokens, tmp_path, monkeypatch, stream
):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.1)
    rollout, store = Rollout(trainer, engine, tokens), tmp_path / "store"
    history = rollout.turn(HELLO, calling("a"))
    with closing(sqlite3.connect(store, isolation_level=None, check_same_thread=False)) as other:
        engine.play(locking(other, Script(tokens(answering("Lost.")))))
        text = rollout.send(history, stream=stream).text
        assert "store_locked" in text and '"finish_reason":"' not in text and rollout.shape() == [(1,)]
    rollout.turn(history, answering("Done."))
    assert rollout.shape() == [(2,)]


def test_a_write_waits_for_our_own_processes_however_long_they_take(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.05)
    with ThreadPoolExecutor() as pool:
        with closing(database.File(tmp_path / "store", writable=True)) as other, other.writing():
            putting = pool.submit(trainer.put, "/episodes/a", json={})
            time.sleep(10 * database.LOCK_SECONDS)
            assert not putting.done()
        putting.result().raise_for_status()
    assert [episode["id"] for episode in trainer.get("/episodes").json()["data"]] == ["a"]


def test_a_queue_behind_another_program_waits_once_and_not_once_for_each(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "LOCK_SECONDS", 0.5)
    with closing(sqlite3.connect(tmp_path / "store")) as other:
        other.execute("BEGIN IMMEDIATE")
        for _ in range(3):
            assert "another program" in trainer.put("/episodes/a", json={}).json()["error"]["message"]
            monkeypatch.setattr(database, "_POLL_SECONDS", None)  # a wait would now raise another error
        other.rollback()
        assert trainer.put("/episodes/a", json={}).is_success


def test_the_log_is_written_and_checkpointed_only_in_a_writers_turn(tmp_path, monkeypatch):
    """Otherwise a SQLite before 3.51.3 can lose a transaction."""
    monkeypatch.setattr(database, "LOG_BYTES", 1)
    statements = []

    def note(statement):
        with (tmp_path / "store.lock").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                statements.append(statement)

    with closing(database.File(tmp_path / "store", writable=True)) as file:
        with file.writing() as connection:
            connection.execute("INSERT INTO pieces VALUES (0, 0, '')")
            connection.set_trace_callback(note)
        with file.reading() as reader, pytest.raises(sqlite3.OperationalError, match="readonly"):
            reader.execute("DELETE FROM pieces")
    assert {"COMMIT", "PRAGMA wal_checkpoint(TRUNCATE)"} <= set(statements)


def test_the_log_stays_small_though_there_is_always_a_reader(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "LOG_BYTES", 1 << 20)
    sizes, done = [], threading.Event()

    def read_for_ever(file):
        while not done.is_set():
            with file.reading() as connection:
                connection.execute("SELECT count(*) FROM pieces").fetchall()
                time.sleep(0.01)

    with closing(database.File(tmp_path / "store", writable=True)) as file, ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read_for_ever, file) for _ in range(3)]
        for token in range(100):
            with file.writing() as connection:
                connection.execute("INSERT INTO pieces VALUES (0, ?, zeroblob(100000))", [token])
            sizes.append((tmp_path / "store-wal").stat().st_size)
        done.set()
        assert [each.result() for each in readers] == [None] * 3
    # A checkpoint may give up on its readers, and the next comes a limit later. Ten limits' worth was written.
    assert max(sizes) < 5 * database.LOG_BYTES


def test_a_finish_alone_waits_for_the_disk(engine, tmp_path, monkeypatch):
    levels = []

    class Watched(sqlite3.Connection):
        def execute(self, statement, *values):
            if statement == "BEGIN IMMEDIATE":
                levels.extend(super().execute("PRAGMA synchronous").fetchone())
            return super().execute(statement, *values)

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Watched))
    with in_this_process(engine, tmp_path / "store") as (trainer, _):
        levels.clear()
        trainer.put("/episodes/a", json={})
        assert set(levels) == {1}  # NORMAL
        trainer.post("/episodes/a/finish", json={"reward": 1})
        assert levels.count(2) == 1  # FULL
        trainer.delete("/episodes/a")
    assert levels.count(2) == 1


def test_a_migration_that_is_killed_loses_nothing(tmp_path):
    path = copy_of("format-1-choices", tmp_path)
    program = f"""
import os, pathlib
from tokenkeep_frontend.episodes.sql.sqlite import file as database
upgrade = database.upgrade
database.upgrade = lambda connection: (upgrade(connection), os.kill(os.getpid(), 9))
database.File(pathlib.Path({str(path)!r}), writable=True)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -9
    assert as_in_format_1(episodes_in(path)) == released("format-1-choices")
