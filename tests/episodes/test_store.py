"""The file: what it survives, what it costs, and what it refuses."""

import json
import resource
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from support import models
from support.engine import Engine, Script
from support.episodes import HELLO, Rollout, answering, calling
from support.processes import events_of, eventually, run, serving, status_of
from tokenkeep_frontend.episodes import database
from tokenkeep_frontend.episodes.as_json import episode_as_json
from tokenkeep_frontend.episodes.store import Store
from tokenkeep_frontend.errors import ApiError
from tokenkeep_frontend.pacing.pieces import pieces_of

DATA = Path(__file__).parents[1] / "data"


def test_a_turn_whose_end_the_client_has_survives_a_kill(engine, tokens, tmp_path):
    flags = ["--backend", engine.url, "--episodes", tmp_path / "store"]
    with serving(*flags) as server:
        rollout = Rollout(server.http, engine, tokens)
        history = rollout.turn(HELLO, calling("a"), stream=True)
        server.process.kill()
    with serving(*flags) as server:
        rollout.http = server.http
        rollout.turn(history, answering("Done."))
        assert rollout.shape() == [(2,)]


def test_workers_share_their_episodes(engine, tokens, tmp_path):
    with serving("--backend", engine.url, "--episodes", tmp_path / "store", "--workers", 2) as server:
        eventually(lambda: status_of(f"{server.url}/health") == 200)
        server.http.headers["connection"] = "close"  # so that any worker may take the next request
        rollout, history = Rollout(server.http, engine, tokens), HELLO
        for number in range(12):
            history = rollout.turn(history, calling(number))
        assert rollout.shape() == [(12,)]


def test_a_finish_on_one_server_ends_a_call_on_another(rollout, store, engine, tokens):
    engine.play(Script(tokens("one two"), "hang"))
    route, body = f"{rollout.url}/v1/chat/completions", {"messages": HELLO, "stream": True}
    with (
        serving("--backend", engine.url, "--episodes", store) as other,
        other.http.stream("POST", route, json=body) as stream,
    ):
        assert rollout.finish().json()["samples"] == []
        assert events_of(stream.read().decode())[-1]["error"]["code"] == "episode_finished"


@pytest.mark.parametrize("stream", [False, True])
def test_a_locked_store_fails_the_request_before_its_end_and_loses_nothing(rollout, store, engine, tokens, stream):
    history = rollout.turn(HELLO, calling("a"))
    with closing(sqlite3.connect(store, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        text = rollout.send(history, stream=stream).text
        assert "store_locked" in text and '"finish_reason":"' not in text and rollout.shape() == [(1,)]
    rollout.turn(history, answering("Done."))
    assert rollout.shape() == [(2,)]


def test_a_file_that_cannot_grow_fails_the_request_and_loses_nothing(engine, tokens, tmp_path):
    with serving("--backend", engine.url, "--episodes", tmp_path / "store") as server:
        rollout = Rollout(server.http, engine, tokens)
        history = rollout.turn(HELLO, calling("a"))
        size = (tmp_path / "store-wal").stat().st_size
        before = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        failed = rollout.send(history)
        assert failed.status_code == 500 and "disk full" in failed.text and rollout.shape() == [(1,)]
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, before)
        rollout.turn(history, answering("Done."))
        assert rollout.shape() == [(2,)]


def test_a_full_disk_has_its_own_error(tmp_path):
    def overfill():
        with closing(database.Database(tmp_path / "store", writable=True)) as file, file.writing() as connection:
            connection.execute("PRAGMA max_page_count = 1")
            connection.execute("INSERT INTO pieces VALUES (0, 0, zeroblob(100000))")

    with pytest.raises(ApiError, match="is full") as caught:
        overfill()
    assert caught.value.status == 507


def test_two_hundred_turns_take_about_as_much_disk_as_their_sample(folder, tokens, tmp_path):
    with Engine(folder) as engine:
        engine.context = 10**6
        with serving("--backend", engine.url, "--episodes", tmp_path / "store") as server:
            rollout, history = Rollout(server.http, engine, tokens), HELLO
            for number in range(200):
                history = rollout.turn(history, calling(number))
                history[-1]["content"] = " ".join(map(str, range(number, number + 40)))
            sample = server.http.get(rollout.url)
            server.process.terminate()
            server.process.wait()
    assert len(sample.json()["samples"][0]["turns"]) == 200
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.5 * len(sample.content)


def test_no_query_of_a_turn_walks_a_table(rollout, store, monkeypatch):
    """So a turn's cost cannot grow with the store."""
    rollout.turn(rollout.turn(HELLO, calling("a")), answering("Done."))
    queries = []
    with closing(Store(store, writable=False)) as opened, opened.reading(rollout.id) as tree:
        tree._connection.set_trace_callback(queries.append)
        key = tree.nodes()[-1].key
        for read, argument in (tree.answering, b"x"), (tree.children, None), (tree.children, key), (tree.origins, b"x"):
            read(argument)
        for read in tree.lineage, tree.tokens_through, tree.messages_through, tree.turn:
            read(key)
        tree._connection.set_trace_callback(None)
        steps = [step[-1] for query in queries for step in tree._connection.execute(f"EXPLAIN QUERY PLAN {query}")]
    assert len(queries) == 9 and [step for step in steps if step.startswith("SCAN turns")] == []


def test_an_episode_without_a_change_for_its_ttl_is_removed(engine, tokens, tmp_path):
    with closing(Store(tmp_path / "store", writable=True)) as store:
        store.open("old")
        store.open("new")
    with closing(sqlite3.connect(tmp_path / "store")) as connection, connection:
        connection.execute("UPDATE episodes SET updated = updated - 7200 WHERE id = 'old'")
    with serving("--backend", engine.url, "--episodes", tmp_path / "store", "--episode-ttl", 3600) as server:
        eventually(lambda: server.http.get("/episodes/old").status_code == 404)
        assert server.http.get("/episodes/new").status_code == 200
        old = Rollout(server.http, engine, tokens, "old")
        assert old.send(HELLO).status_code == 410
        old.put()
        old.turn(HELLO, answering("Hi."))


def test_a_turn_whose_client_left_while_the_store_was_locked_is_not_stored(rollout, keeping, store, engine, tokens):
    rollout.put()
    engine.play(Script(tokens(answering("Hi."))))
    abandoned = keeping.log().count("outcome=abandoned")
    with closing(sqlite3.connect(store, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(httpx.ReadTimeout):
            keeping.http.post(f"{rollout.url}/v1/chat/completions", json={"messages": HELLO}, timeout=1)
        eventually(lambda: keeping.log().count("outcome=abandoned") > abandoned)
    rollout.turn(HELLO, answering("Ho."))
    assert rollout.shape() == [(1,)]


@pytest.mark.parametrize("damage", ["ids = substr(ids, 2)", "logprobs = substr(logprobs, 9)", "place = '{'"])
def test_a_damaged_turn_is_an_error(format_1, tmp_path, damage):
    with closing(sqlite3.connect(format_1)) as connection, connection:
        connection.execute(f"UPDATE turns SET {damage}")
    result = run("episodes", format_1, "--export", tmp_path / "rows.jsonl")
    assert result.returncode == 2 and "damaged" in result.stderr and not (tmp_path / "rows.jsonl").exists()


def test_a_model_with_another_tokenizer_continues_no_episode(rollout, store, tmp_path):
    history = rollout.turn(HELLO, calling("a"))
    with (
        Engine(models.sentencepiece(tmp_path)) as engine,
        serving("--backend", engine.url, "--episodes", store) as other,
    ):
        response = other.post(f"{rollout.url}/v1/chat/completions", messages=history)
    assert (response.status_code, response.json()["error"]["code"]) == (409, "other_tokenizer")


def write_text(path):
    path.write_text("Some notes that are long enough to be taken for a header of a hundred bytes. " * 3)


def write_other_database(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE mine (x)")


def write_later_format(path):
    Store(path, writable=True).close()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA user_version = {database.FORMAT + 1}")


@pytest.mark.parametrize("command", [["serve", "--episodes"], ["episodes"]])
@pytest.mark.parametrize(
    ("write", "words"),
    [(write_text, "not a store"), (write_other_database, "not a store"), (write_later_format, "upgrade")],
)
def test_another_kind_of_file_is_refused_and_left_alone(tmp_path, command, write, words):
    write(path := tmp_path / "file")
    before = path.read_bytes()
    result = run(*command, path)
    assert result.returncode == 2 and words in result.stderr and path.read_bytes() == before


@pytest.fixture
def format_1(tmp_path):
    return shutil.copy(DATA / "episodes/format-1.db", tmp_path)


def test_format_1_opens_whole(format_1):
    with closing(Store(Path(format_1), writable=False)) as store:
        read = [json.loads(b"".join(pieces_of(each))) for each in store.read_each(store.page(), episode_as_json)]
    assert read == json.loads((DATA / "episodes/format-1.json").read_text())


def test_format_1_opens_with_experts_masks_and_images(tmp_path):
    with closing(Store(Path(shutil.copy(DATA / "episodes/format-1-columns.db", tmp_path)), writable=False)) as store:
        (read,) = store.read_each(store.page(), episode_as_json)
    assert json.loads(read) == json.loads((DATA / "episodes/format-1-columns.json").read_text())


def test_an_open_episode_of_format_1_goes_on(format_1):
    with Engine(DATA / "model") as engine, serving("--backend", engine.url, "--episodes", format_1) as server:
        engine.play(Script([1], "length"))
        body = json.loads((DATA / "episodes/next-request.json").read_text())
        server.post("/episodes/open/v1/chat/completions", **body).raise_for_status()
        assert [len(sample["turns"]) for sample in server.http.get("/episodes/open").json()["samples"]] == [3]
