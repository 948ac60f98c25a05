"""Several engines or ranks behind one `--backend`. tests/live has SGLang's real router."""

from contextlib import ExitStack

import httpx
import pytest

from support.engine import Engine, Script
from support.processes import HELLO, KEEP_ALL, eventually, free_port, serving
from support.routers import MilesRouter, SglangRouter

both_routers = pytest.mark.parametrize("kind", [SglangRouter, MilesRouter])


@pytest.fixture
def engines(folder, tokens):
    with Engine(folder) as one, Engine(folder) as other:
        for engine in one, other:
            engine.play(Script(tokens("a<|im_end|>")))
        yield one, other


@pytest.fixture
def behind(engines):
    with ExitStack() as stack:

        def start(kind, *flags):
            router = stack.enter_context(kind(*(engine.url for engine in engines)))
            return router, stack.enter_context(serving("--backend", router.url, *flags))

        yield start


def health(server):
    return server.http.get("/health").status_code


def generating(*servers):
    return [path for server in servers for path in server.paths if "health" in path or path == "/generate"]


def test_health_makes_no_engine_generate(engines):
    with serving("--backend", engines[0].url) as server:
        assert (health(server), generating(*engines)) == (200, [])


@both_routers
def test_health_generates_nothing_behind_a_router_and_fails_with_its_last_engine(behind, engines, kind):
    router, server = behind(kind)
    engines[0].stop()
    assert [health(server) for _ in range(3)] == [200] * 3
    engines[1].stop()
    eventually(lambda: health(server) == 503)
    engines[0].start()
    eventually(lambda: health(server) == 200)
    router.urls = []
    eventually(lambda: health(server) == 503)
    assert generating(router, *engines) == []


def test_health_tells_of_open_circuits_once_a_request_has_met_them(behind):
    router, server = behind(SglangRouter)
    router.has_open_circuits = True
    assert server.chat().status_code == 503
    assert "circuits" in server.http.get("/health").text


@both_routers
def test_the_limit_is_the_least_of_the_engines(behind, engines, kind):
    engines[0].settings |= {"max_req_len": 200, "speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 12}
    engines[1].settings |= {"max_req_len": 100}
    _, server = behind(kind)
    assert server.chat(input_ids=[1] * 10, max_tokens=79).status_code == 400
    server.choice(input_ids=[1] * 10)
    assert [each["sampling_params"]["max_new_tokens"] for engine in engines for each in engine.requests] == [78]


def test_a_reply_without_a_limit_stops_short_of_the_drafts(engines):
    engine = engines[0]
    engine.context = 100
    engine.settings |= {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 12}
    with serving("--backend", engine.url) as server:
        server.choice(input_ids=[1] * 10)
    assert engine.requests[0]["sampling_params"]["max_new_tokens"] == 78


def test_no_request_asks_for_the_last_pages_of_the_kv_pool(engines):
    engine = engines[0]
    engine.settings |= {"max_req_len": 100, "max_total_num_tokens": 100, "page_size": 1}
    with serving("--backend", engine.url) as server:
        for fields in {}, {"max_tokens": 90, "min_tokens": 90}, {"max_tokens": 5}:
            server.choice(input_ids=[1] * 10, **fields)
    sent = [each["sampling_params"] for each in engine.requests]
    assert [(each["max_new_tokens"], each.get("min_new_tokens")) for each in sent] == [(87, None), (87, 87), (5, None)]


def test_an_engine_that_comes_back_with_a_smaller_pool_is_followed_at_once(engines):
    engine = engines[0]
    with serving("--backend", engine.url) as server:
        engine.stop()
        assert server.chat().status_code == 502
        engine.settings["max_req_len"] = 100
        engine.start()
        assert [server.chat(max_tokens=count).status_code for count in (1, 100)] == [200, 400]


@both_routers
def test_a_stop_string_is_aborted_on_its_engine(behind, engines, tokens, kind):
    router, server = behind(kind)
    for engine in engines:
        engine.play(Script(tokens("a;b"), "hang", version="stale", spans=((0, "new"),)))
    for choice in server.chat(stop=";", n=4, **KEEP_ALL).json()["choices"]:
        assert [each["version"] for each in choice["tokenkeep"]["weight_versions"]] == ["new"]
    assert "/abort_request" not in router.paths and ("/generate" in router.paths) == (kind is SglangRouter)


def test_among_many_engines_only_the_one_that_has_a_job_is_asked_to_abort(folder, tokens):
    with ExitStack() as stack:
        engines = [stack.enter_context(Engine(folder)) for _ in range(9)]
        for engine in engines:
            engine.play(Script(tokens("a;b"), "hang"))
        router = stack.enter_context(SglangRouter(*(engine.url for engine in engines)))
        stack.enter_context(serving("--backend", router.url)).choice(stop=";")
    assert [engine.aborted for engine in engines] == [[each["rid"] for each in engine.requests] for engine in engines]


def test_miles_router_gets_only_what_it_cannot_harm(behind, engines, tokens):
    router, server = behind(MilesRouter)
    assert "miles' router" in server.log()
    for engine in engines:
        engine.play(Script(tokens("a b"), "hang"))
    with server.http.stream("POST", "/v1/chat/completions", json={"messages": HELLO, "stream": True}) as response:
        assert next(response.iter_text()) and "/generate" not in router.paths
    eventually(lambda: not any(engine.running for engine in engines))

    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/chat/completions", json={"messages": HELLO}, timeout=0.5)
    (engine,) = eventually(lambda: [engine for engine in engines if engine.running])
    eventually(lambda: engine.requests[-1]["rid"] in engine.aborted)
    assert "/generate" in router.paths


def test_miles_router_stands_in_for_engines_that_cannot_be_reached(engines):
    engines[0].settings["max_req_len"] = 100
    with MilesRouter(engines[0].url) as router:
        router.listed = [f"http://127.0.0.1:{free_port()}"]
        with serving("--backend", router.url) as server:
            assert "streams come only at their end" in server.log()
            assert [server.chat(stream=True, max_tokens=count).status_code for count in (1, 100)] == [200, 400]


@pytest.mark.parametrize("kind", [None, SglangRouter, MilesRouter])
def test_an_episode_stays_on_one_rank_from_any_process(engines, tmp_path, kind):
    engines[0].settings["dp_size"], engines[1].settings["attn_dp_size"] = 4, 4
    with ExitStack() as stack:
        backend = stack.enter_context(kind(*(engine.url for engine in engines))) if kind else engines[0]
        for store in "ab":
            server = stack.enter_context(serving("--backend", backend.url, "--episodes", tmp_path / store))
            for episode in range(16):
                server.post(f"/episodes/e{episode}/v1/chat/completions", messages=HELLO, n=2).raise_for_status()
    places = {(each["routing_key"], engine, each["routed_dp_rank"]) for engine in engines for each in engine.requests}
    assert len(places) == 16 and {rank for _, _, rank in places} == {0, 1, 2, 3}


def test_a_clients_own_rank_wins_and_a_lone_request_gets_none(engines):
    engine = engines[0]
    engine.settings["dp_size"] = 2
    with serving("--backend", engine.url) as server:
        for fields in {"routing_key": "k", "routed_dp_rank": 0}, {"routing_key": "k", "routed_dp_rank": 1}, {}:
            server.choice(**fields)
    assert [each.get("routed_dp_rank") for each in engine.requests] == [0, 1, None]
