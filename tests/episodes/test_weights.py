"""`/update_weights_from_disk`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support.engine import Engine
from support.episodes import HELLO, answering
from support.frontend import in_this_process
from support.pausing import Held, code_of, versions_of
from support.processes import KEEP_ALL, eventually, free_port, serving
from support.routers import SglangRouter
from support.stores import sql

MISSING = 400, "Failed to get weights iterator"


@pytest.fixture
def run(folder, own_store, tokens):
    """Two engines behind a router, with a reply under way."""
    with ExitStack() as stack:
        engines = [stack.enter_context(Engine(folder)) for _ in range(2)]
        router = stack.enter_context(SglangRouter(*(engine.url for engine in engines)))
        pool = stack.enter_context(ThreadPoolExecutor())
        http, _ = stack.enter_context(in_this_process(router, own_store, fast_encoder=False))
        held = Held(tokens(answering("one two")), *engines)
        reply = pool.submit(http.post, "/v1/chat/completions", json={"messages": HELLO, **KEEP_ALL})
        stack.callback(http.post, "/abort_request", json={"abort_all": True})
        held.wait_for(1)

        def versions():
            http.post("/pause_generation")
            held.release()
            http.post("/continue_generation").raise_for_status()
            (choice,) = reply.result().json()["choices"]
            assert choice["token_ids"] == held.ids
            return [version for version, _ in versions_of(choice["tokenkeep"])]

        yield SimpleNamespace(http=http, engines=engines, router=router, pool=pool, versions=versions)


def update(http, version="1", path="/new", **more):
    return http.post("/update_weights_from_disk", json={"model_path": path, "weight_version": version, **more})


def is_paused(http):
    return http.get("/health").json()["paused"]


def test_every_engine_loads_while_it_is_idle(run):
    assert update(run.http, load_format="auto").json()["weight_version"] == "1"
    asked = {"model_path": "/new", "weight_version": "1", "load_format": "auto", "running": 0}
    assert [engine.updates for engine in run.engines] == [[asked], [asked]]
    assert not is_paused(run.http) and run.versions() == ["default", "1"]


def test_weights_without_a_version_each_get_their_own(run):
    first, second = (update(run.http, None).json()["weight_version"] for _ in range(2))
    assert first != second == run.versions()[-1]


def test_a_path_that_no_engine_loads_leaves_the_old_weights_serving(run):
    for engine in run.engines:
        engine.refusal = MISSING
    response = update(run.http)
    assert code_of(response) == (400, "weights_not_loaded") and "old weights" in response.text
    assert MISSING[1] in response.text and not is_paused(run.http) and run.versions() == ["default"]


def test_an_update_that_fails_does_not_end_the_trainers_own_pause(run):
    run.http.post("/pause_generation")
    for engine in run.engines:
        engine.refusal = MISSING
    response = update(run.http)
    assert code_of(response) == (400, "weights_not_loaded") and "stays paused" in response.text
    assert is_paused(run.http) and run.versions() == ["default"]


@pytest.mark.parametrize("failure", ["refuses", "is gone", "both crash", "both roll back"])
def test_engines_that_may_differ_stay_paused_until_an_update_succeeds(run, failure):
    good, bad = run.engines
    run.http.post("/pause_generation")
    bad.refusal = {"both crash": (500, ""), "both roll back": (400, "Rolling back")}.get(failure, MISSING)
    good.refusal = bad.refusal if "both" in failure else None
    if failure == "is gone":
        bad.stop()
    response = update(run.http)
    assert code_of(response) == (502, "weights_mixed") and f"{bad.url}:" in response.text
    assert (f"{good.url}:" in response.text) == ("both" in failure)
    if failure == "is gone":
        bad.start()
    good.refusal = bad.refusal = MISSING
    assert "stays paused" in update(run.http).text and is_paused(run.http)
    refused = run.http.post("/continue_generation")
    assert code_of(refused) == (409, "weights_mixed") and bad.url in refused.text
    good.refusal = bad.refusal = None
    update(run.http, "2").raise_for_status()
    assert run.versions() == ["default", "2"]


def test_an_engine_that_has_just_joined_loads_too(run, folder):
    with Engine(folder) as late:
        run.router.urls.append(late.url)
        run.http.post("/abort_request", json={"abort_all": True})
        update(run.http).raise_for_status()
        assert late.version == "1"


def test_an_unhealthy_engine_loads_too_unless_it_is_gone(run, folder):
    run.http.post("/abort_request", json={"abort_all": True})
    with Engine(folder) as busy:
        run.router.unhealthy = [busy.url, f"http://127.0.0.1:{free_port()}"]
        assert update(run.http).is_success and busy.version == "1"


def test_engines_that_cannot_be_reached_take_a_version_but_no_weights(run):
    run.http.post("/abort_request", json={"abort_all": True})
    run.router.urls = [f"http://127.0.0.1:{free_port()}"]
    assert code_of(update(run.http)) == (502, "weights_not_loaded")
    assert run.http.post("/continue_generation", json={"weight_version": "1"}).is_success


def test_a_missing_admin_key_is_named(run):
    run.http.post("/pause_generation")
    for engine in run.engines:
        engine.admin_key = "secret"
    assert "--backend-admin-key" in update(run.http).text
    for engine in run.engines:
        engine.admin_key = None


def test_one_update_at_a_time_and_one_that_is_cut_off_stays_paused(folder, own_store, caplog):
    with Engine(folder) as engine, ThreadPoolExecutor() as pool, in_this_process(engine, own_store) as (http, _):
        engine.hanging.add("/update_weights_from_disk")
        with serving("--backend", engine.url, "--episodes", own_store) as doomed:
            pool.submit(update, doomed.http)
            eventually(lambda: engine.hung)
            for each in http, doomed.http:
                others = update(each), each.post("/pause_generation"), each.post("/continue_generation")
                assert set(map(code_of, others)) == {(409, "update_under_way")}
            doomed.process.kill()
        sql(own_store, """UPDATE workers SET seen = seen - 30 WHERE state != replace(state, 'true', '')""")
        assert "did not end" in http.post("/continue_generation").text and is_paused(http)
        with in_this_process(engine, own_store):
            eventually(lambda: "until an update succeeds, since the update to /new did not end" in caplog.text)
        engine.hanging.clear()
        assert update(http).is_success and not is_paused(http)
