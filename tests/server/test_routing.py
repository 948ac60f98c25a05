"""What is passed on to the engine, and aborting by a client's own ID."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.engine import Script
from support.processes import HELLO, KEEP_ALL, add_up, eventually, run, serving


def test_the_fields_and_headers_that_sglangs_chat_route_passes_on(server, engine, tokens):
    engine.play(Script(tokens("a<|im_end|>")))
    fields = {"cache_salt": "v2", "extra_key": "k", "priority": 0, "session_id": "s", "disagg_prefill_dp_rank": 1}
    fields |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": 9, "bootstrap_room": 2**40}
    passed = {"x-smg-routing-key": "key", "traceparent": "00-1-2-01", "tracestate": "a=b"}
    kept_back = {"authorization": "Bearer mine", "cookie": "a=b", "x-override-rid": "mine"}
    body = {"messages": HELLO, "rid": "mine", "routed_dp_rank": 5, **fields}
    server.http.post("/v1/chat/completions", json=body, headers={**passed, **kept_back, "x-data-parallel-rank": "3"})
    (sent,), (headers,) = engine.requests, engine.headers
    assert sent.items() >= {**fields, "routing_key": "key", "routed_dp_rank": 3}.items()
    assert {name: headers.get(name) for name in passed | kept_back} == passed | dict.fromkeys(kept_back)
    assert "mine" not in json.dumps(sent)


def abort(server, rid):
    return server.post("/abort_request", rid=rid).json()["aborted"]


@pytest.mark.parametrize("workers", [1, 2])
def test_an_abort_ends_the_request_of_exactly_that_id_from_any_worker(engine, tokens, tmp_path, workers):
    ids = tokens(" one two<|im_end|>")
    engine.play(Script(ids, gate=(gate := threading.Event())))
    flags = "--backend", engine.url, "--workers", workers, "--record", tmp_path
    with serving(*flags) as server, ThreadPoolExecutor(9) as pool:
        server.http.headers["connection"] = "close"  # so that every worker gets its turn
        other = pool.submit(server.chat, stream=True, rid="x-10", **KEEP_ALL)
        own = [pool.submit(server.chat, stream=True, n=2, rid=f"x-{number}", **KEEP_ALL) for number in range(8)]
        eventually(lambda: engine.events_sent == 17 and "_count 9" in server.http.get("/metrics").text)
        assert server.chat(rid="x-10").json()["error"]["param"] == "rid"
        assert not abort(server, "x") and not abort(server, engine.requests[0]["rid"])
        assert all(abort(server, f"x-{number}") for number in range(8))
        for response in (future.result() for future in own):
            assert [add_up(response.text, index)["last"]["finish_reason"] for index in (0, 1)] == ["abort"] * 2
        eventually(lambda: engine.running == 1)
        gate.set()
        assert add_up(other.result().text)["ids"] == ids and not abort(server, "x-10")
    (recording,) = tmp_path.glob(f"*{response.headers['x-request-id']}*")
    assert json.loads(run("replay", recording).stdout)["choices"][0]["finish_reason"] == "abort"


@pytest.mark.parametrize("obeys", [True, False])
def test_an_abort_of_a_reply_that_is_not_streamed_has_what_the_engine_hands_over(server, engine, tokens, obeys):
    ids = tokens(" one two")
    engine.play(Script(ids, "abort" if obeys else "hang", gate=threading.Event()))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.choice, rid="whole", **KEEP_ALL)
        eventually(lambda: engine.running)
        assert abort(server, "whole")
        assert (reply.result()["finish_reason"], reply.result()["token_ids"]) == ("abort", ids if obeys else [])
    eventually(lambda: not engine.running)


@pytest.mark.parametrize(("body", "param"), [({"rid": ""}, "rid"), ({}, "rid")])
def test_an_abort_needs_a_rid(server, body, param):
    assert server.post("/abort_request", **body).json()["error"]["param"] == param
