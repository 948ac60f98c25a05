"""An engine that a trainer pauses, updates and guards with an admin key."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import httpx
import pytest

from live.conftest import INCREMENTAL, IS_1_0, LIMIT, sglang, tell, without_admin_key
from support.processes import HELLO, KEEP_ALL, add_up, eventually, serving

ENDLESS = {"ignore_eos": True, "max_tokens": 3000, **KEEP_ALL}
only_from_1_0 = pytest.mark.skipif(not IS_1_0, reason="this needs SGLANG_VERSION=1.0.1 or later")


@pytest.fixture(scope="module")
def stopping(tokens):
    """The fields of a request that soon meets its stop string, and would go on for long."""
    return {"logit_bias": {tokens(";")[0]: 100}, "stop": ";;;", **ENDLESS}


def running(engine):
    return httpx.get(f"{engine}/v1/loads", trust_env=False).json()["loads"][0]["num_running_reqs"]


def versions_in(choice):
    return [each["version"] for each in choice["tokenkeep"]["weight_versions"]]


@pytest.mark.parametrize("is_routed", [False, True])
def test_health_answers_for_a_paused_engine_and_gives_it_no_work(own_engine, routing, is_routed):
    engine, process = own_engine
    with ExitStack() as stack:
        url = stack.enter_context(routing("--disable-health-check", "--worker-urls", engine)) if is_routed else engine
        tell(f"{engine}/pause_generation", mode="in_place")
        stack.callback(tell, f"{engine}/continue_generation")
        start = len(process.log())
        with serving("--backend", url) as server:
            assert [server.http.get("/health").status_code for _ in range(3)] == [200] * 3
    asked = process.log()[start:]
    assert " /model_info " in asked and " /health" not in asked and " /generate " not in asked


@only_from_1_0
def test_the_limit_is_the_kv_pools_and_a_request_that_fills_it_is_served(plain_engine):
    with serving("--backend", plain_engine) as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == LIMIT
        prompt = [40] * (LIMIT - 20)
        statuses = [server.chat(input_ids=prompt, max_tokens=count).status_code for count in (None, 20, 21)]
    assert statuses == [200, 200, 400]


def test_a_stop_string_after_a_weight_update_has_the_new_version(tiny_folder, routing, stopping):
    """An update reaches only one of the two HTTP processes, so the other's events name the old weights."""
    with sglang(tiny_folder, INCREMENTAL, "--weight-version", "old", "--tokenizer-worker-num", 2) as engine:
        tell(f"{engine}/update_weights_from_disk", model_path=str(tiny_folder), weight_version="new")
        with routing("--worker-urls", engine) as router:
            for url in engine, router:
                with serving("--backend", url) as server:
                    # The router would drop a bias, and the request would go round it.
                    fields = stopping | {"logit_bias": None, "regex": ";{2000}"}
                    choices = server.chat(n=12, **fields).json()["choices"]
                assert [versions_in(each) for each in choices] == [["new"]] * 12
                assert all(each["finish_reason"] == "stop" and len(each["token_ids"]) <= 3 for each in choices)


@only_from_1_0
def test_without_the_admin_key_an_abort_is_a_hang_up_and_the_user_is_told(plain_engine, stopping):
    with serving("--backend", plain_engine, env=without_admin_key()) as server, ThreadPoolExecutor() as pool:
        assert "give --backend-admin-key" in server.log()
        assert versions_in(server.choice(**stopping)) == ["unknown"]
        assert "refuses /abort_request with status 401" in server.log()
        eventually(lambda: not running(plain_engine))

        reply = pool.submit(server.choice, rid="mine", **ENDLESS)
        eventually(lambda: running(plain_engine))
        server.post("/abort_request", rid="mine")
        assert reply.result()["finish_reason"] == "abort" and reply.result()["token_ids"]
        eventually(lambda: not running(plain_engine))


@only_from_1_0
def test_the_rust_server_aborts_at_a_pause_and_names_no_stale_version(tiny_folder, stopping):
    with ExitStack() as stack:
        with patch.dict(os.environ, SGLANG_RUST_SERVER="1"):
            engine = stack.enter_context(sglang(tiny_folder, INCREMENTAL, "--weight-version", "old"))
        server = stack.enter_context(serving("--backend", engine))
        tell(f"{engine}/update_weights_from_disk", model_path=str(tiny_folder), weight_version="new")
        assert versions_in(server.choice(**stopping)) == ["new"]

        body = {"messages": HELLO, "stream": True, "allow_partial": True, **ENDLESS}
        parts = stack.enter_context(server.http.stream("POST", "/v1/chat/completions", json=body)).iter_text()
        first = next(parts)
        tell(f"{engine}/pause_generation", mode="abort")
        reply = add_up(first + "".join(parts))
    assert reply["last"]["finish_reason"] == "abort" and reply["ids"]
    assert versions_in(reply["last"]) in (["new"], ["unknown"])
