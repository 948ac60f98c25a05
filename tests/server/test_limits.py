"""Each limit, just below and just above; and requests that are damaged at random."""

import json
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import limits
from support.engine import Script
from support.models import CONTEXT, TOOLS
from support.processes import HELLO, eventually, serving

BODY = 2000


@pytest.fixture(scope="module")
def small(engine):
    with serving(
        "--backend", engine.url, "--max-body-bytes", BODY, "--max-requests", 2, "--client-timeout", 0.5
    ) as server:
        yield server


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("limit", "fields"),
    [
        (limits.CHOICES, lambda size: {"n": size}),
        (limits.CHOICES // 2, lambda size: {"prompt": [[1]] * size, "n": 2}),
        (limits.STOPS, lambda size: {"stop": [f"s{number}" for number in range(size)]}),
        (limits.STOP_BYTES, lambda size: {"stop": "é" * (size // 2) + "a" * (size % 2)}),
        (limits.ALTERNATIVES, lambda size: {"logprobs": size}),
        (limits.JSON_DEPTH, lambda size: {"unknown": nested(size - 1)}),
        (CONTEXT, lambda size: {"prompt": [1] * (size - 5), "max_tokens": 5}),
    ],
)
def test_a_fixed_limit(server, engine, limit, fields):
    engine.play(Script([1], "length"))
    below, above = (server.post("/v1/completions", **{"prompt": [1], **fields(size)}) for size in (limit, limit + 1))
    assert (below.status_code, above.status_code) == (200, 400)
    assert ("context length" in above.json()["error"]["message"]) == (limit == CONTEXT)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens", "/tokenize"])
def test_millions_of_arrays_are_skipped_if_nothing_reads_them_and_else_refused(server, engine, route):
    def answer(start, end):
        bulk = b"[]," * limits.JSON_CONTAINERS + b"[]"
        return server.http.post(route, content=b'{"max_tokens":1,%b[%b]%b}' % (start, bulk, end))

    engine.play(Script([1], "length"))
    hello = b'"messages":[{"role":"user","content":"Hello"'
    assert answer(hello + b'}],"unknown":', b"").status_code == 200
    assert "documents" in answer(hello + b'}],"documents":', b"").json()["error"]["message"]
    assert "arrays and objects" in answer(hello + b',"more":', b"}]").json()["error"]["message"]


def test_brackets_in_text_are_no_arrays(server, engine):
    engine.play(Script([1], "length"))
    assert server.chat(messages=[HELLO[0] | {"note": ["\\", '"[{' * limits.JSON_CONTAINERS]}]).status_code == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_the_size_of_a_body(small, chunked):
    bodies = [b'{"prompt": "a"}'.ljust(size) for size in (BODY, BODY + 1)]
    below, above = (small.http.post("/tokenize", content=iter([body]) if chunked else body) for body in bodies)
    assert (below.status_code, above.status_code, above.json()["error"]["code"]) == (200, 413, "body_too_large")


def test_requests_in_flight(small, engine, tokens):
    engine.play(Script(tokens("a b<|im_end|>"), gate=(gate := threading.Event())))
    with ThreadPoolExecutor() as pool:
        admitted = [pool.submit(small.chat, stream=True) for _ in range(2)]
        eventually(lambda: len(engine.requests) == 2)
        assert (small.chat().status_code, small.http.get("/health").status_code) == (429, 200)
        gate.set()
    assert [future.result().status_code for future in admitted] == [200, 200]
    assert small.chat().status_code == 200


def raw_request(server, body, missing=0):
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: test\r\ncontent-length: {len(body) + missing}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def test_a_client_that_stops_reading_loses_its_generation(small, engine):
    engine.play(Script([1] * 100_000, "hang", step=10))
    with raw_request(
        small, json.dumps({"messages": HELLO, "stream": True, "logprobs": True, "top_logprobs": 128}).encode()
    ):
        eventually(lambda: engine.requests and not engine.running)
    assert engine.events_sent < 5_000


def test_a_client_that_reads_slowly_gets_all_of_a_large_reply(engine):
    engine.play(Script([1] * 2000, "length"))
    with (
        serving("--backend", engine.url, "--client-timeout", 2) as server,
        server.http.stream(
            "POST", "/v1/chat/completions", json={"messages": HELLO, "logprobs": True, "top_logprobs": 128}
        ) as response,
    ):
        parts = [time.sleep(0.015) or part for part in response.iter_bytes(1 << 16)]
    assert len(json.loads(b"".join(parts))["choices"][0]["logprobs"]["content"]) == 2000


def test_a_client_that_reads_a_little_at_a_time_is_not_cut_off(engine):
    """It takes far less in each time-out than the kernel's buffer holds."""
    engine.play(Script([1] * 700, "length"))
    body = json.dumps({"messages": HELLO, "logprobs": True, "top_logprobs": 128}).encode()
    with serving("--backend", engine.url, "--client-timeout", 2) as server, raw_request(server, body) as connection:
        for _ in range(100):
            time.sleep(0.05)
            connection.recv(1 << 14)
        tail = b""
        while not tail.endswith(b"\r\n0\r\n\r\n"):
            data = connection.recv(1 << 20)
            assert data, "the reply was cut off"
            tail = tail[-8:] + data


def test_a_whole_reply_that_the_client_never_took_is_not_logged_as_ok(small, engine):
    engine.play(Script([1] * 2000, "length"))
    logged = len(small.log())
    with raw_request(small, json.dumps({"messages": HELLO, "logprobs": True, "top_logprobs": 128}).encode()):
        line = eventually(lambda: re.search("outcome=.*completion_tokens=2000", small.log()[logged:]))
    assert line[0].startswith("outcome=abandoned")


def test_the_size_of_the_headers(server):
    sizes = limits.HEADER_BYTES - 1000, limits.HEADER_BYTES
    assert [server.http.get("/v1/models", headers={"x": "a" * size}).status_code for size in sizes] == [200, 431]


@pytest.mark.parametrize(
    "start",
    [b"GET /", b"GET / HTTP/1.1\r\nx: ", b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: "],
    ids=["URL", "header", "trailer"],
)
def test_a_header_without_end_is_not_read_to_its_end(server, start):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(start)
        with pytest.raises(ConnectionError):
            connection.sendall(b"a" * (100 << 20))


def test_a_client_that_stalls_in_its_headers_is_hung_up_on(small):
    with socket.create_connection(("127.0.0.1", small.http.base_url.port), timeout=60) as connection:
        connection.sendall(b"GET /health HT")
        assert connection.recv(100) == b""


def test_a_client_that_stops_sending_loses_its_place(small):
    with raw_request(small, b"{", missing=1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', "messages[0].content: this is not valid UTF-8"),
        (b'{"messages": ', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"[" * 100_000, "nested"),
    ],
    ids=["not UTF-8", "cut", "a list", "deep"],
)
def test_a_body_that_cannot_be_read(server, body, words):
    response = server.http.post("/v1/chat/completions", content=body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


CALL = {"id": "1", "type": "function", "function": {"name": "run", "arguments": "{}"}}
HISTORY = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {
        "role": "assistant",
        "reasoning": "hm",
        "tool_calls": [CALL],
        "prompt_token_ids": [1],
        "generation_token_ids": [2],
    },
    {"role": "tool", "tool_call_id": "1", "content": "b"},
]
COMMON = {
    "n": 1,
    "seed": 1,
    "stop": ["x"],
    "stream": True,
    "stream_options": {"include_usage": True},
    "logit_bias": {"1": 1},
}
CONVERSATION = {"messages": HISTORY, "tools": TOOLS, "chat_template_kwargs": {"a": 1}, "continue_final_message": False}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}
VALID = {
    "/v1/chat/completions": COMMON
    | CONVERSATION
    | {"logprobs": True, "top_logprobs": 1, "response_format": SCHEMA, "nvext": {"extra_fields": ["stop_reason"]}}
    | {"tool_choice": {"type": "function", "function": {"name": "run"}}, "thinking": {"type": "enabled"}},
    "/v1/completions": COMMON
    | {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 1, "max_tokens": 2, "stop_token_ids": [3]},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
            {"type": "function_call", "call_id": "1", "name": "run", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "b"},
        ],
        "instructions": "c",
        "tools": [{"type": "function", **TOOLS[1]["function"]}],
        "tool_choice": {"type": "function", "name": "run"},
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "reasoning": {"effort": "low"},
        "include": ["message.output_text.logprobs"],
    },
    "/tokenize": CONVERSATION | {"required_prefix_token_ids": [1]},
    "/detokenize": {"tokens": [1, 2]},
}
ODD = [
    None,
    True,
    0,
    -1,
    2**63,
    10**30,
    1e308,
    0.5,
    "",
    "a",
    "\ud83d",
    "\0",
    "٣",
    "assistant",
    [],
    [[]],
    [None],
    {},
    {"type": []},
]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("route", VALID)
@settings(max_examples=max(150, settings().max_examples))
@given(data=st.data())
def test_no_damaged_request_is_a_500(server, engine, tokens, route, data):
    engine.play(Script(tokens('a<tool_call>{"name": "run"}<|im_end|>'), step=50))
    body = deepcopy(VALID[route])
    for _ in range(data.draw(st.integers(0, 2))):
        if spots := list(places(body)):
            holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
            holder[key] = deepcopy(data.draw(st.sampled_from(ODD)))
            if data.draw(st.integers(0, 5)) == 5:
                del holder[key]
    response = server.http.post(route, content=json.dumps(body))
    assert response.status_code in (200, 400), server.log()[-2000:]
    assert "internal_error" not in response.text


@pytest.mark.parametrize("route", VALID)
def test_the_undamaged_requests_are_good(server, engine, tokens, route):
    engine.play(Script(tokens("a<|im_end|>")))
    assert server.post(route, **VALID[route]).status_code == 200
