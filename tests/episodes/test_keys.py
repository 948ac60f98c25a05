"""A harness has none of the trainer's powers."""

import shutil
from functools import partial
from pathlib import Path

import httpx
import pytest

from support.engine import Script
from support.episodes import HELLO, answering
from support.processes import run, serving

TRAINERS = [("PUT", "/a"), ("GET", "/a"), ("HEAD", "/a"), ("GET", ""), ("POST", "/a/finish"), ("DELETE", "/a")]


def test_each_key_opens_its_own_routes_alone(engine, tokens, own_store):
    engine.play(Script(tokens(answering("Hi."))))
    with serving("--backend", engine.url, "--episodes", own_store, "--api-key", "h", "--trainer-key", "t") as server:

        def statuses(key):
            routes = [
                ("PUT", "/a"),
                ("POST", "/a/v1/chat/completions"),
                ("GET", "/a"),
                ("GET", ""),
                ("POST", "/a/finish"),
                ("DELETE", "/a"),
            ]
            send = partial(server.http.request, headers={"authorization": f"Bearer {key}"})
            return [
                send(method, f"/episodes{path}", json={"messages": HELLO} if "v1" in path else {}).status_code
                for method, path in routes
            ]

        assert statuses("h") == [401, 200, 401, 401, 401, 401]
        assert statuses("t") == [200, 401, 200, 200, 200, 200]


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer"}, {"authorization": "Bearer none"}])
def test_without_a_flag_the_trainers_routes_still_take_a_key(keeping, headers):
    with httpx.Client(base_url=f"{keeping.url}", headers=headers, trust_env=False) as harness:
        assert {harness.request(method, f"/episodes{path}").status_code for method, path in TRAINERS} == {401}


def test_the_key_that_is_made_serves_every_worker_and_every_later_start(engine, tmp_path):
    flags = "--backend", engine.url, "--episodes", tmp_path / "store"
    with serving(*flags, "--workers", 2) as server:
        key = (tmp_path / "store.key").read_text()
        assert {server.http.get("/episodes", headers={"connection": "close"}).status_code for _ in range(12)} == {200}
        assert len(key) > 30 and key not in server.log() and str(tmp_path / "store.key") in server.log()
    (tmp_path / "store.key").write_text(f"\ufeff{key}\r\n")  # as an editor saves it
    with serving(*flags) as server:
        assert server.http.get("/episodes", headers={"authorization": f"Bearer {key}"}).status_code == 200


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_only_their_owner_can_read_the_files(engine, tmp_path, is_from_an_earlier_release):
    if is_from_an_earlier_release:
        shutil.copyfile(Path(__file__).parents[1] / "data/episodes/format-1.db", tmp_path / "store")
        (tmp_path / "store.key").write_text("mine")
    with serving("--backend", engine.url, "--episodes", tmp_path / "store", umask=0) as server:
        server.http.put("/episodes/a").raise_for_status()
        modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["store", "store-wal", "store-shm", "store.key", "store.lock", "store.away"], 0o600)


@pytest.mark.parametrize(("text", "words"), [("h\n", "must differ"), ("\n", "store.key"), ("a\nb", "one line")])
def test_a_file_that_holds_no_key_of_its_own_is_refused(tmp_path, text, words):
    (tmp_path / "store.key").write_text(text)
    result = run("serve", "--episodes", tmp_path / "store", "--api-key", "h")
    assert result.returncode == 2 and words in result.stderr
