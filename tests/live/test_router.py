"""The real router: in front of the real SGLang, and of scripted engines where those must fail or be several."""

import json
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx
import pytest

from live.conftest import LIMIT
from support.engine import Engine, Script
from support.models import CONTEXT, TOOLS
from support.processes import (
    HELLO,
    KEEP_ALL,
    add_up,
    events_of,
    eventually,
    serving,
    status_of,
)

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Lyon"]}}, "required": ["city"]}
STRICT = [{"type": "function", "function": TOOLS[1]["function"] | {"strict": True}}]


@pytest.fixture(scope="module")
def direct(plain_engine):
    with serving("--backend", plain_engine) as server:
        yield server


@pytest.fixture(scope="module")
def routed(routing, plain_engine):
    with routing("--worker-urls", plain_engine) as url, serving("--backend", url) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        {"tools": STRICT},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"regex": "yes|no"},
        {"logit_bias": {"40": 100}},
        {"seed": -1},
        {"frequency_penalty": 2, "repetition_penalty": 2, "min_tokens": 5, "top_logprobs": 2},
        {"priority": 1, "session_id": "s", "routed_dp_rank": 0, "cache_salt": "a", "extra_key": "b"},
    ],
    ids=lambda fields: " ".join(fields) or "plain",
)
def test_a_request_gets_the_same_behind_the_router(direct, routed, fields, stream):
    def tokens_from(server):
        body = {"temperature": 0, "max_tokens": 40, **KEEP_ALL, **fields}
        if stream:
            got = add_up(server.chat(stream=True, **body).text)
            return got["ids"], got["last"]["finish_reason"], [entry["logprob"] for entry in got["entries"]]
        got = server.choice(**body)
        return got["token_ids"], got["finish_reason"], [entry["logprob"] for entry in got["logprobs"]["content"]]

    ids, finish, logprobs = tokens_from(direct)
    assert tokens_from(routed) == (ids, finish, pytest.approx(logprobs, abs=1e-3))


def test_a_chat_without_a_limit_fills_the_context(direct, routed):
    body = {"input_ids": [40] * (LIMIT - 200), "ignore_eos": True}
    counts = [server.chat(**body).json()["usage"]["completion_tokens"] for server in (direct, routed)]
    assert counts[0] == counts[1] > 190


def test_a_stream_interval_reaches_the_engine(routing, plain_engine):
    with routing("--worker-urls", plain_engine) as url, serving("--backend", url, "--stream-interval", 8) as server:
        text = server.chat(stream=True, max_tokens=33, ignore_eos=True, **KEEP_ALL).text
    assert len(add_up(text)["ids"]) == 33 and len(events_of(text)) <= 7


@pytest.mark.parametrize("name", ["direct", "routed"])
def test_a_salt_keeps_the_cache_apart(request, name):
    def cached(salt):
        usage = request.getfixturevalue(name).chat(input_ids=list(range(50)), max_tokens=1, cache_salt=salt).json()
        return usage["usage"]["prompt_tokens_details"]["cached_tokens"]

    one, other = uuid4().hex, uuid4().hex
    assert [cached(one), cached(one), cached(other)] == [0, 49, 0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["direct", "routed"])
def test_a_client_aborts_its_own_request(request, plain_engine, name, stream):
    def running():
        return httpx.get(f"{plain_engine}/v1/loads", trust_env=False).json()["loads"][0]["num_running_reqs"]

    server = request.getfixturevalue(name)
    with ThreadPoolExecutor() as pool:
        eventually(lambda: not running())
        reply = pool.submit(server.chat, rid="mine", ignore_eos=True, stream=stream, **KEEP_ALL)
        eventually(running)
        assert server.post("/abort_request", rid="mine").json() == {"aborted": True}
    last = add_up(reply.result().text)["last"] if stream else reply.result().json()["choices"][0]
    assert last["finish_reason"] == "abort" and (stream or last["token_ids"])
    eventually(lambda: not running())


def test_an_engine_without_lora_refuses_an_adapter(direct):
    error = direct.chat(model="any:a").json()["error"]
    assert error["param"] == "model" and "'a'" in error["message"] and "--enable-lora" in error["message"]


def test_refused_requests_do_not_open_the_circuit(routed):
    for fields in {"max_tokens": LIMIT}, {"input_ids": [1] * (LIMIT - 2)}, {"regex": "("}, {"routed_dp_rank": 7}:
        assert [routed.chat(**fields).status_code for _ in range(12)] == [400] * 12
        assert routed.chat(max_tokens=1).status_code == 200


def test_the_context_length_is_the_engines_and_health_tells_of_an_open_circuit(routing, folder):
    with Engine(folder) as engine, routing("--worker-urls", engine.url) as url:
        engine.context = 300
        with serving("--backend", url) as server:
            assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 300
            engine.play(Script([1], "length"))
            assert server.http.get("/health").status_code == 200
            engine.play(Script([], "400"))
            for _ in range(10):  # by another client of the router's
                httpx.post(f"{url}/generate", json={"input_ids": [1]}, trust_env=False)
            assert status_of(f"{url}/readiness") == 200
            assert server.chat().status_code == 503
            assert "circuit" in server.http.get("/health").text


def test_with_prefill_and_decode_apart_what_the_router_drops_is_refused(routing, folder):
    with Engine(folder) as prefill, Engine(folder) as decode:
        flags = "--pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url
        with routing(*flags, engines=2) as url, serving("--backend", url) as server:
            for engine in prefill, decode:
                engine.play(Script([1], "length"))
            for fields, words in ({"logit_bias": {"1": 1}}, "logit_bias"), ({"tools": STRICT}, "strict tools"):
                response = server.chat(**fields)
                assert response.status_code == 400 and words in response.text and "prefill" in response.text
            assert server.chat(input_ids=[1], cache_salt="v2").status_code == 200
    (sent,) = decode.requests
    assert (sent["sampling_params"]["max_new_tokens"], json.loads(sent["extra_key"])[0]) == (CONTEXT - 1, "v2")


def test_requests_that_go_round_the_router_are_spread_keep_their_key_and_pass_a_dead_engine(routing, folder):
    engines, bias = [Engine(folder).start() for _ in range(2)], {"logit_bias": {"1": 1}}

    def counts(**fields):
        for engine in engines:
            engine.play(Script([1], "length", pause=0.2))
        assert server.chat(n=6, **bias, **fields).status_code == 200
        return sorted(len(engine.requests) for engine in engines)

    flags = "--dp-aware", "--worker-urls", *(engine.url for engine in engines)
    for engine in engines:
        engine.settings["dp_size"] = 2
    with routing(*flags, engines=4) as url, serving("--backend", url) as server:
        assert (counts(), counts(session_id="a")) == ([3, 3], [0, 6])
        engines[0].stop()
        assert counts() == [0, 6]
    engines[1].stop()


@pytest.mark.parametrize(("policy", "ranks"), [("manual", 1), ("round_robin", 4)])
def test_an_episode_stays_on_one_engine_and_rank(routing, folder, tokens, tmp_path, policy, ranks):
    with Engine(folder) as one, Engine(folder) as other:
        one.settings["dp_size"] = other.settings["dp_size"] = ranks
        flags = "--policy", policy, "--worker-urls", one.url, other.url
        with routing(*flags, engines=2) as url, serving("--backend", url, "--episodes", tmp_path / "store") as server:
            for name in "abcd":
                for engine in one, other:
                    engine.play(Script(tokens("one<|im_end|>")))
                for _ in range(6):
                    server.post(f"/episodes/{name}/v1/chat/completions", messages=HELLO).raise_for_status()
                assert sorted(len(engine.requests) for engine in (one, other)) == [0, 6]
                (rank,) = {request.get("routed_dp_rank") for request in one.requests + other.requests}
                assert rank in (range(ranks) if ranks > 1 else [None])


def test_the_router_over_two_engines(routing, folder, tokens):
    ids, engines = tokens(" one two three<|im_end|>"), [Engine(folder).start() for _ in range(2)]
    flags = "--policy", "round_robin", "--health-check-interval-secs", 1

    def play(script):
        for engine in engines:
            engine.play(script)

    with routing(*flags, "--worker-urls", *(engine.url for engine in engines), engines=2) as url:  # noqa: SIM117
        with serving("--backend", url) as server, ThreadPoolExecutor() as pool:
            assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == CONTEXT
            play(Script(ids))
            eventually(
                lambda: (
                    add_up(server.chat(stream=True, **KEEP_ALL).text)["ids"] == ids and all(e.requests for e in engines)
                )
            )

            for stream in True, False:  # a hang-up, while tokens flow or while a whole reply is awaited
                play(Script(ids * 10**4, "hang", pause=0.01))
                with (
                    pytest.raises(httpx.ReadTimeout),
                    server.http.stream(
                        "POST", "/v1/chat/completions", json={"messages": HELLO, "stream": stream}, timeout=1
                    ) as response,
                ):
                    raise httpx.ReadTimeout(next(response.iter_text()))
                eventually(lambda: any(e.requests for e in engines) and not any(e.running for e in engines))

            play(Script(ids * 40, pause=0.01))
            streams = [pool.submit(server.chat, stream=True, **KEEP_ALL) for _ in range(2)]
            eventually(lambda: all(engine.events_sent for engine in engines))
            engines[0].stop()
            lost, whole = sorted((stream.result().text for stream in streams), key=lambda text: "[DONE]" in text)
            assert "error" in events_of(lost)[-1] and add_up(whole)["ids"] == ids * 40

            play(Script(ids))
            assert [server.choice(**KEEP_ALL)["token_ids"] for _ in range(4)] == [ids] * 4
            assert server.http.get("/health").status_code == 200
            engines[1].stop()
            eventually(lambda: server.http.get("/health").status_code == 503)
