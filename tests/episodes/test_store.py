"""The store: what it survives, who waits for it, and what it forgets."""

import resource
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import httpx
import pytest

from support import models
from support.engine import Engine, Script
from support.episodes import HELLO, Rollout, answering, calling, locking
from support.histories import say
from support.processes import add_up, events_of, eventually, serving
from support.stores import sql


def test_a_turn_whose_end_the_client_has_survives_a_kill(engine, tokens, own_store):
    flags = ["--backend", engine.url, "--episodes", own_store]
    with serving(*flags) as server:
        rollout = Rollout(server.http, engine, tokens)
        history = rollout.turn(HELLO, calling("a"), stream=True)
        server.process.kill()
    with serving(*flags, fresh=True) as server:  # which hashes strings otherwise
        rollout.http = server.http
        rollout.turn(history, answering("Done."))
        assert rollout.shape() == [(2,)]


def test_workers_share_their_episodes(engine, tokens, own_store):
    with serving("--backend", engine.url, "--episodes", own_store, "--workers", 2) as server:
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


@pytest.mark.sqlite
def test_a_turn_whose_client_left_while_the_store_was_locked_is_not_stored(rollout, keeping, store, engine, tokens):
    rollout.put()
    abandoned = keeping.log().count("outcome=abandoned")
    with closing(sqlite3.connect(store, isolation_level=None, check_same_thread=False)) as other:
        engine.play(locking(other, Script(tokens(answering("Hi.")))))
        with pytest.raises(httpx.ReadTimeout):
            keeping.http.post(f"{rollout.url}/v1/chat/completions", json={"messages": HELLO}, timeout=1)
        eventually(lambda: keeping.log().count("outcome=abandoned") > abandoned)
    rollout.turn(HELLO, answering("Ho."))
    assert rollout.shape() == [(1,)]


def test_a_model_with_another_tokenizer_continues_no_episode(rollout, store, tmp_path):
    history = rollout.turn(HELLO, calling("a"))
    with (
        Engine(models.sentencepiece(tmp_path)) as engine,
        serving("--backend", engine.url, "--episodes", store) as other,
    ):
        response = other.post(f"{rollout.url}/v1/chat/completions", messages=history)
    assert (response.status_code, response.json()["error"]["code"]) == (409, "other_tokenizer")


def test_an_episode_without_a_change_for_its_ttl_is_removed(engine, tokens, own_store):
    with serving("--backend", engine.url, "--episodes", own_store) as server:
        for name in "old", "finished", "new":
            Rollout(server.http, engine, tokens, name).put().raise_for_status()
        Rollout(server.http, engine, tokens, "finished").finish().raise_for_status()
    sql(own_store, "UPDATE episodes SET updated = updated - 7200 WHERE id != 'new'")
    with serving("--backend", engine.url, "--episodes", own_store, "--episode-ttl", 3600) as server:
        eventually(lambda: [each["id"] for each in server.http.get("/episodes").json()["data"]] == ["new"])
        for name in "old", "finished":
            old = Rollout(server.http, engine, tokens, name)
            assert old.send(HELLO).status_code == 410
            old.put()
            old.turn(HELLO, answering("Hi."))


def test_no_server_removes_an_episode_that_has_a_call_in_flight_on_another(engine, tokens, own_store):
    flags = "--backend", engine.url, "--episodes", own_store
    script = Script(tokens(answering("Hi.")), gate=threading.Event())
    with serving(*flags) as server, serving(*flags, "--episode-ttl", 1) as sweeping, ThreadPoolExecutor() as pool:
        engine.play(script)
        busy, idle = (Rollout(server.http, engine, tokens) for _ in range(2))
        reply = pool.submit(busy.send, HELLO, stream=True)
        eventually(lambda: engine.requests)
        idle.put()
        eventually(lambda: sweeping.http.get(idle.url).status_code == 404)
        heartbeat = partial(sql, own_store, "SELECT seen FROM workers JOIN calls ON worker = workers.id")
        (first,) = heartbeat()
        eventually(lambda: heartbeat()[0] > first)
        script.gate.set()
        assert add_up(reply.result().text)["content"] == "Hi."
        eventually(lambda: sweeping.http.get(busy.url).status_code == 404)


def test_text_with_a_nul_is_kept(rollout, tokens):
    rollout.put(metadata={"\0": "\0"})
    first = rollout.sample([say("user", "a\0b")], answering("c\0d"), "responses", chat_template_kwargs={"x": "\0"})
    rollout.sample(HELLO, answering("e"), "responses", previous_response_id=first.json()["id"])
    assert rollout.send(HELLO, "responses", previous_response_id="resp_\0").status_code == 400
    assert rollout.send([{"role": "\0"}]).status_code == 400
    episode = rollout.finish().json()
    assert episode["metadata"] == {"\0": "\0"} and len(episode["errors"]) == 2 and rollout.shape() == [(2,)]
    assert rollout.http.get("/episodes", params={"after": "\0"}).is_success
