"""What is particular to PostgreSQL. All other tests of stores run on it too, with `pytest --postgres`."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from support.engine import Script
from support.episodes import HELLO, Rollout, answering, calling
from support.frontend import ApiError, in_this_process
from support.pausing import code_of
from support.processes import events_of, eventually, run, serving
from support.stores import sql
from support.vision import VisionEngine, asking, picture, vision_model
from tokenkeep_frontend.episodes.opening import open_database

pytestmark = pytest.mark.postgres

AWAY = 503, "store_unavailable"


@contextmanager
def away(postgres):
    postgres.stop()
    try:
        yield
    finally:
        postgres.start()


def test_calls_fail_while_the_database_is_away_and_work_when_it_is_back(running_postgres, own_store, engine, tokens):
    with serving("--backend", engine.url, "--episodes", own_store) as server:
        rollout = Rollout(server.http, engine, tokens)
        history = rollout.turn(HELLO, calling("a"))
        with away(running_postgres):
            assert code_of(rollout.send(history)) == code_of(rollout.finish()) == AWAY
            eventually(lambda: server.http.get("/health").status_code == 503)
            assert server.http.get("/metrics").is_success
        rollout.turn(history, answering("Done."))
        assert rollout.shape() == [(2,)]
        eventually(lambda: server.http.get("/health").is_success)


def test_no_reply_ends_well_unless_its_turn_was_stored(running_postgres, own_store, engine, tokens):
    with in_this_process(engine, own_store) as (http, _):
        rollout = Rollout(http, engine, tokens)
        engine.play(lambda _: running_postgres.stop() or Script(tokens(answering("Lost."))))
        text = rollout.send(HELLO, stream=True, headers={"idempotency-key": "a"}).text
        running_postgres.start()
        assert events_of(text)[-1]["error"]["code"] == AWAY[1] and '"finish_reason":"' not in text
        rollout.sample(HELLO, answering("Hi."), stream=True, headers={"idempotency-key": "a"})
        assert rollout.shape() == [(1,)]


def test_a_restart_fails_no_call_that_comes_after_it(running_postgres, own_store):
    with closing(open_database(own_store, writable=True)) as database:
        database.read(("SELECT 1", {}))
        with away(running_postgres):
            pass
        assert database.read(("SELECT 1", {})) == database.write(("SELECT 1", {})) == [[(1,)]]


def test_a_database_that_is_frozen_counts_as_away(own_store, monkeypatch):
    from tokenkeep_frontend.episodes.sql.postgres import pool

    monkeypatch.setattr(pool, "ANSWER_SECONDS", 0)
    with closing(open_database(own_store, writable=True)) as database:
        (((backend,),),) = database.write(("SELECT pg_backend_pid()", {}))
        os.kill(backend, signal.SIGSTOP)
        try:
            with pytest.raises(ApiError, match="is away"):
                database.write(("SELECT 1", {}))
        finally:
            os.kill(backend, signal.SIGCONT)


@pytest.mark.parametrize("last", [("SELECT 1 / 0", {}), ("SELECT :value", {"value": object()})])
def test_a_batch_that_fails_anywhere_stores_nothing(own_store, last):
    with closing(open_database(own_store, writable=True)) as database, pytest.raises(ApiError):
        database.write(("INSERT INTO removed VALUES ('a', 1)", {}), last)
    assert sql(own_store, "SELECT * FROM removed") == []


def test_hosts_that_start_together_make_the_schema_once_and_a_newer_one_is_refused(own_store):
    assert "has no store" in run("episodes", own_store).stderr
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: sql(own_store, "SELECT count(*) FROM run"), range(8))) == [[(1,)]] * 8
    sql(own_store, "UPDATE format SET version = version + 1")
    for command in ["episodes"], ["serve", "--trainer-key", "t", "--episodes"]:
        result = run(*command, own_store)
        assert result.returncode == 2 and "upgrade tokenkeep" in result.stderr


def test_a_server_needs_the_trainers_key(own_store):
    assert "needs --trainer-key" in run("serve", "--episodes", own_store).stderr


def test_the_password_is_in_no_banner_log_or_error(running_postgres, own_store, engine):
    with serving("--backend", engine.url, "--episodes", own_store) as server:
        with away(running_postgres):
            said = server.post("/episodes").text + run("inspect", own_store).stderr
        said += server.log()
    assert "is away" in said and own_store.rpartition("@")[2] in said and running_postgres.password not in said


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:secret@{address}/db",
        "postgres://me@{address}/db?password=secret",
        "postgresql://me:a@secret@{address}/db",
        "postgresql://me:secret/a@{address}/db",
        "postgresql://me:secret?a@{address}/db",
        "postgresql://me:secret%zz@{address}/db",
        "postgresql://me:secret",
        "postgresql:/me:secret@{address}/db",
        "host=127.0.0.1 password=secret",
        "postgresql://me:secret@{address}/db?pasword=secret",
        "postgresql+psycopg://me:secret@{address}/db",
    ],
)
def test_nor_is_it_in_the_error_for_a_url_that_does_not_work(running_postgres, url):
    result = run("episodes", url.format(address=f"127.0.0.1:{running_postgres.port}"))
    assert result.returncode == 2 and "postgresql://" in result.stderr and "secret" not in result.stderr


def test_a_turn_is_three_round_trips_and_a_host_reads_only_the_tokens_that_it_lacks(
    own_store, engine, tokens, monkeypatch
):
    from tokenkeep_frontend.episodes.sql.postgres import database

    trips = []

    def execute(pool, connection, *statements, real=database._execute):
        results = real(pool, connection, *statements)
        if not any(
            words in statements[0][0] for words in ("FROM run", "INTO workers", "SELECT id FROM calls")
        ):  # by the clock
            trips.append(results)
        return results

    monkeypatch.setattr(database, "_execute", execute)
    with in_this_process(engine, own_store) as (one, _), in_this_process(engine, own_store) as (other, _):
        rollout, seen = Rollout(one, engine, tokens), []
        rollout.put(limits={"turns": 100, "tokens": 1000})
        history = rollout.turn(HELLO, calling("a"))
        for rollout.http in one, one, other, one, other:
            trips.clear()
            history = rollout.turn(history, calling("a"), headers={"idempotency-key": "a"})
            seen.append((len(trips), *(len(results[-1]) for results in trips[2:-1])))
        assert seen == [(3,), (3,), (4, 3), (4, 1), (4, 1)] and rollout.shape() == [(6,)]


def test_nor_when_a_url_stands_where_a_file_belongs():
    assert "secret" not in run("stats", "postgresql://me:secret@host/db").stderr


def test_a_worker_that_starts_while_the_database_is_away_serves_once_it_is_back(running_postgres, own_store, engine):
    sql(own_store, "SELECT 1")
    with away(running_postgres), in_this_process(engine, own_store) as (http, _):
        assert code_of(http.post("/episodes")) == AWAY
        running_postgres.start()
        assert http.post("/episodes").is_success


def test_a_database_that_is_full_serves_on_the_connections_that_there_are(own_store):
    name = own_store.rpartition("/")[2]
    sql(own_store, f"CREATE ROLE {name} LOGIN PASSWORD 'p' CONNECTION LIMIT 1 IN ROLE pg_read_all_data")
    url = f"postgresql://{name}:p@{own_store.rpartition('@')[2]}"
    with closing(open_database(url, writable=True)) as database, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: database.write(("SELECT 1", {})), range(100))) == [[[(1,)]]] * 100


def test_a_host_that_freezes_in_a_batch_loses_its_locks(own_store):
    import psycopg

    adding = "INSERT INTO tokenkeep.removed VALUES ('a', 1)"
    with (
        closing(open_database(own_store, writable=True)) as database,
        closing(psycopg.connect(own_store, application_name="tokenkeep")) as frozen,
    ):
        frozen.pgconn.enter_pipeline_mode()
        frozen.pgconn.send_query_params(adding.encode(), None)
        frozen.pgconn.send_flush_request()
        frozen.pgconn.flush()
        frozen.pgconn.get_result()
        database.write((adding, {}))
    assert sql(own_store, "SELECT id FROM removed") == [("a",)]


def while_uncommitted(store, statements, work):
    """The result of work that has begun while another host's transaction was open."""
    with closing(open_database(store, writable=True)) as other, ThreadPoolExecutor() as pool:
        with other.transaction() as execute:
            execute(*((statement, {}) for statement in statements))
            working = pool.submit(work)
            eventually(lambda: working.done() or sql(store, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        return working.result()


def test_no_turn_lands_in_an_episode_that_another_host_is_finishing(own_store, engine, tokens):
    engine.play(script := Script(tokens(answering("Hi.")), gate=threading.Event()))
    with in_this_process(engine, own_store) as (http, _):
        rollout = Rollout(http, engine, tokens)
        with rollout.stream(HELLO, "chat") as stream:
            finishing = "UPDATE episodes SET status = 'finished'", "DELETE FROM calls"
            text = while_uncommitted(own_store, finishing, lambda: script.gate.set() or stream.read().decode())
        assert events_of(text)[-1]["error"]["code"] == "episode_finished" and rollout.samples() == []


def test_no_image_goes_while_another_host_is_adding_a_turn_with_it(own_store, tmp_path):
    with VisionEngine(vision_model(tmp_path)) as engine, in_this_process(engine, own_store) as (http, _):
        engine.play(Script([1], "length"))
        for name, messages in ("old", asking(picture(64))), ("new", HELLO):
            http.post(f"/episodes/{name}/v1/chat/completions", json={"messages": messages}).raise_for_status()
        adding = (
            "SELECT 1 FROM images FOR NO KEY UPDATE",
            "INSERT INTO turn_images SELECT (SELECT max(key) FROM turns), 0, 1, digest FROM images",
        )
        while_uncommitted(own_store, adding, lambda: http.delete("/episodes/old").raise_for_status())
        assert http.get("/episodes/new").json()["samples"][0]["images"] == [picture(64)]


def test_the_same_put_on_two_hosts_at_once_succeeds_on_both(own_store, engine):
    with (
        in_this_process(engine, own_store) as (one, _),
        in_this_process(engine, own_store) as (other, _),
        ThreadPoolExecutor() as pool,
    ):
        one.put("/episodes/a", json={})
        for group in "abcdefghijklmnopqrst":
            puts = [pool.submit(http.put, "/episodes/a", json={"group": group}) for http in (one, other)]
            assert [put.result().json().get("group") for put in puts] == [group] * 2
