"""Only the engine's last event has the true weight versions, so a job that ends early is aborted and read on."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from support.engine import Engine, Script, breaking
from support.frontend import ApiError
from support.processes import HELLO, KEEP_ALL, add_up, eventually, run, serving
from tokenkeep_frontend.engines import aborting
from tokenkeep_frontend.engines.sglang.engine import SglangEngine
from tokenkeep_frontend.settings import EngineSettings

TRUE = [("old", 0, 1), ("new", 1, 3)]
UNKNOWN = [("unknown", 0, 3)]


@pytest.fixture(scope="module")
def script(tokens):
    """Its third token is a stop string, and its events name a version that sampled nothing."""
    spans = (0, "old"), (1, "new"), (3, "newer")
    return Script(tokens(" one", " two", ";", " three"), "hang", version="stale", spans=spans)


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture(scope="module")
def front(engine, shelf):
    with serving("--backend", engine.url, "--record", shelf, "--resume-timeout", 600) as server:
        yield server


def versions_in(choice):
    return [(each["version"], *each["tokens"]) for each in choice["tokenkeep"]["weight_versions"]]


@pytest.mark.parametrize("cumulative", [False, True])
@pytest.mark.parametrize("step", [1, 4])
def test_a_stop_string_gets_the_schedulers_versions(server, engine, script, step, cumulative):
    engine.play(replace(script, step=step, cumulative=cumulative))
    whole = server.choice(stop=";", return_meta_info=True, **KEEP_ALL)
    streamed = add_up(server.chat(stop=";", stream=True, **KEEP_ALL).text)
    assert whole["token_ids"] == streamed["ids"] == script.ids[:3]
    assert versions_in(whole) == versions_in(streamed["last"]) == TRUE
    assert (whole["finish_reason"], whole["meta_info"]["weight_version"]) == ("stop", "new")


@pytest.mark.parametrize(("end", "wanted"), [("hang", TRUE), ("length", TRUE), ("cut", UNKNOWN)])
def test_a_recording_replays_them_and_a_break_after_the_stop_costs_only_them(front, engine, shelf, script, end, wanted):
    engine.play(replace(script, end=end))
    response = front.chat(stop=";", **KEEP_ALL)
    assert (versions_in(response.json()["choices"][0]), len(engine.requests)) == (wanted, 1)
    (path,) = shelf.glob(f"*-{response.headers['x-request-id']}.jsonl")
    assert json.loads(run("replay", path).stdout) == response.json()
    assert versions_in(json.loads(run("replay", path, "--step", 1).stdout)["choices"][0]) == wanted


def test_they_count_from_the_seam(front, engine, script):
    rest = breaking(replace(script, spans=()), {1: "abort"})
    engine.play(rest, lambda request: replace(rest(request), spans=((0, "new"),)))
    assert versions_in(front.choice(stop=";", **KEEP_ALL)) == [("v1", 0, 1), ("new", 1, 3)]


def test_a_stop_string_in_an_aborts_own_event_waits_for_nothing(front, engine, script):
    engine.play(replace(script, end="abort", step=2))
    assert (versions_in(front.choice(stop=";", **KEEP_ALL)), len(engine.requests)) == (TRUE, 1)


def test_a_clients_abort_of_a_stream_gets_them_too(server, engine, script):
    engine.play(replace(script, ids=script.ids[:3]))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.chat, stream=True, rid="mine", **KEEP_ALL)
        eventually(lambda: engine.events_sent == 3)
        server.post("/abort_request", rid="mine")
    last = add_up(reply.result().text)["last"]
    assert (last["finish_reason"], versions_in(last)) == ("abort", TRUE)


def generate(engine, model, fields, **settings):
    """The output of one choice, once the engine has stopped too."""

    async def main():
        client = SglangEngine(EngineSettings(backend=engine.url, **settings))
        await client.facts()
        (turn,) = await model.generation(messages=HELLO, **fields).run(client)
        await client.close()
        return turn.output

    output = asyncio.run(main())
    eventually(lambda: not engine.running)
    return output


def versions_at_stop(engine, model, **settings):
    finish = generate(engine, model, {"stop": ";"}, **settings).finish
    assert finish.reason == "stop"
    return [(each.version, *each.tokens) for each in finish.weight_versions]


@pytest.fixture
def own(folder, script):
    with Engine(folder) as engine:
        engine.play(script)
        yield engine


@pytest.mark.parametrize(("key", "wanted"), [("admin-secret", TRUE), ("wrong-secret", UNKNOWN), (None, UNKNOWN)])
def test_an_abort_carries_the_admin_key_and_a_refusal_is_explained(own, model, caplog, key, wanted):
    own.key, own.admin_key = "usual-secret", "admin-secret"
    assert versions_at_stop(own, model, backend_api_key=own.key, backend_admin_key=key) == wanted
    assert ("--backend-admin-key" in caplog.text) == (wanted == UNKNOWN) and "secret" not in caplog.text


@pytest.mark.parametrize("fault", ["never answered", "never obeyed"])
def test_the_wait_for_an_abort_is_bounded(own, model, script, monkeypatch, fault):
    monkeypatch.setattr(aborting, "_SECONDS_AFTER_STOP", 0.1)
    monkeypatch.setattr("tokenkeep_frontend.engines.sglang.server._ABORT_TIMEOUT", 0.2)
    own.hanging = {"/abort_request"} if fault == "never answered" else set()
    own.play(replace(script, ignores_aborts=True))
    assert versions_at_stop(own, model) == UNKNOWN


def test_an_engine_too_old_to_tell_is_just_hung_up_on(own, model):
    own.settings["version"] = "0.5.15"
    assert (versions_at_stop(own, model), own.aborted) == ([("stale", 0, 3)], [])


def test_a_client_that_aborts_keeps_its_tokens_though_the_engine_refuses(own, script):
    own.admin_key = own.settings["admin_api_key"] = "admin-secret"
    with serving("--backend", own.url) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.choice, rid="mine", **KEEP_ALL)
        eventually(lambda: own.events_sent == len(script.ids))
        server.post("/abort_request", rid="mine")
        assert (reply.result()["token_ids"], versions_in(reply.result())) == (script.ids, [("unknown", 0, 4)])
        eventually(lambda: not own.running)
        assert "--backend-admin-key" in server.log() and "secret" not in server.log()


@pytest.mark.parametrize("stream", [False, True])
def test_the_rust_servers_499_is_an_abort(own, model, script, stream):
    own.settings["frontend"] = "rust"
    own.play(replace(script, end="paused"))
    output = generate(own, model, {"stream": stream, "allow_partial": True})
    assert (output.finish.reason, output.ids) == ("abort", script.ids if stream else [])
    assert {each.version for each in output.finish.weight_versions} <= {"unknown"}
    with pytest.raises(ApiError) as caught:
        generate(own, model, {"stream": stream})
    assert caught.value.code == "engine_aborted"
