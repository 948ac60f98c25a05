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
STEERING = ["/pause_generation", "/continue_generation", "/update_weights_from_disk", "/abort_request"]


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


def test_an_episodes_own_key_opens_it_and_nothing_else(engine, tokens, own_store):
    engine.play(Script(tokens(answering("Hi."))))
    with serving("--backend", engine.url, "--episodes", own_store, "--api-key", "h") as server:
        mine, other = (server.post("/episodes", metadata=1).json() for _ in range(2))
        url, trainers = f"/episodes/{mine['id']}", server.http.headers.pop("authorization").split()[1]

        def status(route, key, method="POST", header="authorization", **body):
            headers = {header: f"Bearer {key}" if header == "authorization" else key}
            body = {"messages": HELLO, "max_tokens": 99} | body
            return server.http.request(method, route, json=body, headers=headers).status_code

        keys = mine["api_key"], trainers, other["api_key"], "h", mine["id"], ""
        for method, route in ("POST", "messages"), ("POST", "messages/count_tokens"), ("GET", "models"):
            assert [status(f"{url}/v1/{route}", key, method, "x-api-key") for key in keys] == [200] * 2 + [401] * 4
        elsewhere = ["/v1/chat/completions", "/episodes/a/v1/chat/completions", f"{url}/finish", "/episodes", *STEERING]
        assert {status(route, mine["api_key"]) for route in elsewhere} == {401}
        assert {status(route, "h", abort_all=True) for route in STEERING} == {401}
        assert status("/abort_request", "h", rid="a") == 200
        server.http.headers["authorization"] = f"Bearer {trainers}"
        assert mine["api_key"] not in server.http.get(url).text + server.http.get("/episodes").text + server.log()
        assert server.http.get(url).json()["errors"] == []


def test_an_id_that_a_server_made_never_opens_by_itself(keeping):
    url = f"/episodes/ep~{'0' * 32}"
    routes = "chat/completions", "messages/count_tokens"
    responses = [keeping.post(f"{url}/v1/{route}", messages=HELLO) for route in routes] + [keeping.http.put(url)]
    assert [response.status_code for response in responses] == [404] * 3
    assert keeping.post(f"{url}/v1/chat/completions", temperature=-1).status_code == 400
    assert keeping.http.get(url).status_code == 404


@pytest.mark.parametrize("route", [*STEERING, "/episodes", "/episodes/a/finish"])
def test_a_server_without_a_trainers_key_takes_no_trainers_request(server, route):
    response = server.post(route, abort_all=True)
    assert response.status_code == 401 and "--episodes" in response.text
