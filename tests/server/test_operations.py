"""Keys, faults, workers and shutdown."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest

from support import models
from support.engine import Engine, Script
from support.models import TOOLS
from support.processes import HELLO, add_up, events_of, eventually, free_port, run, serving, status_of
from tokenkeep_frontend.server.banner import banner
from tokenkeep_frontend.server.sources import Replayed
from tokenkeep_frontend.settings import ServerSettings


def metric(server, name):
    found = re.search(f"^tokenkeep_{re.escape(name)} (.*)", server.http.get("/metrics").text, re.MULTILINE)
    return float(found[1]) if found else None


def test_keys_guard_all_but_health_and_stay_out_of_the_log_with_the_prompts(folder, tokens):
    environment = os.environ | {"TOKENKEEP_API_KEY": "front-secret", "TOKENKEEP_BACKEND_API_KEY": "back-secret"}
    with Engine(folder, key="back-secret") as engine, serving("--backend", engine.url, env=environment) as server:
        engine.play(Script(tokens("a<|im_end|>")))
        paths = ["/health", "/metrics", "/v1/models", "/tokenizer_info", "/private-words"]
        assert [server.http.get(path).status_code for path in paths] == [200, 401, 401, 401, 401]
        server.http.headers["authorization"] = "Bearer front-secre"
        assert server.chat().status_code == 401
        server.http.headers["authorization"] = "Bearer front-secret"
        assert server.chat(temperature="private-words").status_code == 400
        response = server.chat(messages=[{"role": "user", "content": "private-words"}])
        line = f"id={response.headers['x-request-id']} route=/v1/chat/completions status=200 outcome=ok"
        eventually(lambda: server.log().count(line) == 1)
        assert "secret" not in server.log() and "private-words" not in server.log()
        assert "--backend-api-key" in run("serve", "--backend", engine.url, "--port", 0).stderr


def test_listening_beyond_loopback_without_a_key_is_warned_of():
    def warns(**settings):
        return "without --api-key" in banner(
            Replayed(Path(__file__).parent.parent / "data/recordings"), ServerSettings(**settings), 1, None
        )

    assert [warns(host="0.0.0.0"), warns(host="0.0.0.0", api_key="k"), warns(host="::1"), warns()] == [
        True,
        False,
        False,
        False,
    ]


def test_head_and_version(server):
    response = server.http.head("/health")
    assert (response.status_code, response.content, server.http.get("/health").json()) == (
        200,
        b"",
        {"status": "ok", "paused": False},
    )
    assert run("--version").stdout == f"tokenkeep {version('tokenkeep')}\n"


def test_the_banner(server, folder):
    assert re.search(rf"Model +scripted \({folder}\)\nEngine +SGLang.*\nEncoder +fastokens", server.log())
    assert re.search("Reasoning +<think>…</think>\nTool calls +hermes", server.log())
    assert f"curl {server.url}/v1/chat/completions" in server.log()


def test_the_server_starts_before_its_engine_and_outlives_it(folder, tokens):
    engine = Engine(folder, port=free_port())
    engine.play(Script(tokens("a<|im_end|>")))
    with serving("--backend", engine.url) as server:
        for _ in range(2):
            assert (server.http.get("/health").status_code, server.chat().status_code) == (503, 502)
            with engine:
                eventually(lambda: server.http.get("/health").status_code == 200)  # it waits only briefly
                assert server.chat().status_code == 200


def test_an_engine_that_is_swapped_unseen_is_caught(folder, tmp_path):
    with Engine(folder) as engine, serving("--backend", engine.url) as server:
        engine.model = str(models.sentencepiece(tmp_path))
        for response in server.http.get("/health"), server.chat():
            assert (response.status_code, response.json()["error"]["code"]) == (503, "engine_mismatch")


@pytest.mark.parametrize("where", ["here", "far away"])
def test_an_engine_with_another_tokenizer_is_caught_at_start(folder, tmp_path, where):
    other = models.sentencepiece(tmp_path) if where == "here" else "/no/such/model"
    with Engine(other, tokenize=lambda text: list(text.encode())) as engine:
        result = run("serve", "--backend", engine.url, "--model", folder, "--port", 0)
    assert result.returncode == 2 and "differs from the engine's" in result.stderr


@pytest.mark.parametrize("fields", [{"stream": True}, {"stream": True, "n": 3}, {}])
def test_a_hang_up_stops_the_engine(server, engine, tokens, fields):
    engine.play(Script(tokens("a b"), "hang"))
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/chat/completions", json={"messages": HELLO, **fields}, timeout=0.5)
    eventually(lambda: engine.requests and not engine.running)


def test_a_stop_string_or_another_choices_failure_stops_the_engine(server, engine, tokens):
    engine.play(Script(tokens("a;b"), "hang"))
    assert server.choice(stop=";")["message"]["content"] == "a"
    engine.play(Script(tokens("a"), "hang"), Script([], "500"))
    assert server.chat(n=2).status_code == 502
    eventually(lambda: not engine.running)


def test_a_dead_pooled_connection_is_retried_only_if_nothing_was_generated(server, engine, tokens):
    good = Script(tokens("a<|im_end|>"))
    engine.play(good, Script([], "cut"), good)
    server.chat()
    assert add_up(server.chat(stream=True).text)["content"] == "a"
    assert len(engine.requests) == 3

    engine.play(good)
    server.chat(n=8)
    engine.play(Script([], "cut"))
    assert (server.chat(stream=True).status_code, len(engine.requests)) == (502, 2)

    for stream in True, False:
        engine.play(good, Script(tokens("a b"), "cut", pause=0.3), good)
        server.chat()
        assert "broke off" in server.chat(stream=stream).text
        assert len(engine.requests) == 2


def test_an_engine_that_falls_silent_is_a_504(engine, tokens):
    engine.play(Script(tokens("a"), "hang"))
    with serving("--backend", engine.url, "--idle-timeout", 0.3, "--stream-interval", 4) as server:
        assert server.chat().status_code == 504
        assert events_of(server.chat(stream=True).text)[-1]["error"]["code"] == "engine_timeout"
    assert engine.requests[-1]["sampling_params"]["stream_interval"] == 4


def test_a_few_slow_streams_gather_nothing(engine, tokens):
    engine.play(Script(tokens(" one two three"), "hang", pause=0.3))
    with serving("--backend", engine.url, "--gather-ms", 3_600_000) as server, ThreadPoolExecutor(20) as pool:

        def read_all_that_was_sent(_):
            with server.http.stream("POST", "/v1/chat/completions", json={"messages": HELLO, "stream": True}) as reply:
                return next(line for line in reply.iter_lines() if "three" in line)

        assert len(list(pool.map(read_all_that_was_sent, range(20)))) == 20


@pytest.mark.parametrize("workers", [1, 3])
def test_streams_on_any_worker_count_towards_larger_events(engine, tokens, workers):
    def interval_of_a_new_stream(stack):
        request = {"json": {"messages": HELLO, "stream": True}, "headers": {"connection": "close"}}
        stack.enter_context(server.http.stream("POST", "/v1/chat/completions", **request))
        return engine.requests[-1]["sampling_params"].get("stream_interval")

    def interval_of_a_lone_stream():
        with ExitStack() as stack:
            return interval_of_a_new_stream(stack)

    engine.play(Script(tokens(" one"), "hang"))
    with serving("--backend", engine.url, "--workers", workers) as server:
        with ExitStack() as stack:
            intervals = [interval_of_a_new_stream(stack) for _ in range(80)]
        assert intervals[:15] == [None] * 15 and intervals[64:] == [6] * 16
        eventually(lambda: interval_of_a_lone_stream() is None)


@pytest.mark.parametrize("workers", [1, 2])
def test_metrics_add_up_and_sigterm_drains(engine, tokens, workers):
    ids = tokens('<tool_call>{"name": "fly"}</tool_call>', ";", "a", "b")
    engine.play(Script(ids, "length", step=100))
    with serving("--backend", engine.url, "--workers", workers) as server, ThreadPoolExecutor(8) as pool:
        assert status_of(f"{server.url}/health") == 200  # as soon as the banner says so
        server.http.headers["connection"] = "close"  # so that every worker gets its turn
        list(pool.map(lambda _: server.chat(tools=TOOLS, stop=";"), range(40)))
        server.chat(n=0)
        eventually(
            lambda: metric(server, 'requests_total{outcome="invalid_request",route="/v1/chat/completions"}') == 1
        )
        assert metric(server, 'requests_total{outcome="ok",route="/v1/chat/completions"}') == 40
        assert metric(server, "completion_tokens_total") == 40 * (len(ids) - 2)
        assert metric(server, "discarded_tokens_total") == 80
        assert metric(server, 'warnings_total{code="unknown_tool"}') == 40

        engine.play(Script(tokens(" one two<|im_end|>"), gate=(gate := threading.Event())))
        streams = [pool.submit(server.chat, stream=True) for _ in range(4)]
        eventually(lambda: metric(server, "streams_open") == 4)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: status_of(f"{server.url}/health") is None)
        gate.set()
        assert [add_up(stream.result().text)["content"] for stream in streams] == [" one two"] * 4
        assert server.process.wait(60) == 0


def test_a_stream_that_outlasts_the_drain_ends_in_an_error(engine, tokens):
    engine.play(Script(tokens("a"), "hang"))
    with serving("--backend", engine.url, "--drain-timeout", 0) as server, ThreadPoolExecutor() as pool:
        stream = pool.submit(server.chat, stream=True)
        eventually(lambda: metric(server, "time_to_first_token_seconds_count") == 1)
        server.process.send_signal(signal.SIGTERM)
        assert events_of(stream.result().text)[-1]["error"]["code"] == "shutting_down"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--backend", "localhost:30000"], "--backend takes a URL"),
        (["--idle-timeout", "5"], "need --backend"),
        (["--api-key", ""], "--api-key is empty"),
        (["--replay", "/no/such/folder"], "holds no recordings"),
    ],
)
def test_a_wrong_flag_is_one_line(flags, words):
    result = run("serve", "--port", 0, *flags)
    assert result.returncode == 2 and words in result.stderr and "Traceback" not in result.stderr
