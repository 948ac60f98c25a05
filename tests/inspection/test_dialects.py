import pytest

from support.engine import Script
from support.models import TOOLS
from support.processes import HELLO, KEEP_ALL, events_of
from support.replies import codes, entry, report

TURN = '<think>hm</think>tea<|box|> 🍵 END\n<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}\n</tool_call>'
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
SCORED = {"include": ["message.output_text.logprobs"]}
REQUESTS = {
    "chat": ("/v1/chat/completions", {"messages": HELLO, "tools": TOOLS, "logprobs": True}),
    "chat, a custom tool": (
        "/v1/chat/completions",
        {"messages": HELLO, "tools": [{"type": "custom", "custom": {"name": "run"}}], "logprobs": True},
    ),
    "completions": ("/v1/completions", {"prompt": "tea", "logprobs": 2, "max_tokens": 99}),
    "completions, echo": (
        "/v1/completions",
        {"prompt": "a 🍵<|im_end|>", "logprobs": 0, "echo": True, "max_tokens": 99},
    ),
    "completions, two": ("/v1/completions", {"prompt": ["a", "b c"], "logprobs": 0, "echo": True, "max_tokens": 99}),
    "responses": ("/v1/responses", {"input": "tea", "tools": FUNCTIONS, **SCORED}),
    "responses, no logprobs": ("/v1/responses", {"input": "tea", "tools": FUNCTIONS}),
}


def documents_of(server, route, body):
    response = server.post(route, **body).raise_for_status()
    return events_of(response.text) if body.get("stream") else [response.json()]


@pytest.fixture
def ids(engine, tokens):
    engine.play(Script(ids := tokens(f"{TURN}<|im_end|>")))
    return ids


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("more", [{}, {"return_token_ids": True}])
@pytest.mark.parametrize("stop", [None, "EN"])
@pytest.mark.parametrize("name", REQUESTS)
def test_our_own_replies_have_no_findings(server, ids, name, stop, more, stream):
    route, body = REQUESTS[name]
    assert report(*documents_of(server, route, body | more | {"stop": stop, "stream": stream})).findings == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_reads_as_the_chat_reply_does(server, ids, stream):
    chat, response = (
        report(*documents_of(server, route, body | {"return_token_ids": True, "stream": stream}))
        for route, body in (REQUESTS["chat"], REQUESTS["responses"])
    )
    assert response.choices == chat.choices and [token.id for token in response.choices[0].tokens] == ids


def test_an_echo_is_the_prompt(server, ids, tokens):
    route, body = REQUESTS["completions, echo"]
    shown = report(*documents_of(server, route, body))
    assert (len(shown.prompts[0].echo), len(shown.choices[0].tokens)) == (len(tokens(body["prompt"])), len(ids))


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"content": "tea"}, "text_dropped"),
        ({"reasoning_content": "", "reasoning": ""}, "text_dropped"),
        ({"tool_calls": []}, "call_dropped"),
    ],
)
def test_spans_tell_what_a_proxy_dropped(server, ids, change, code):
    reply = server.chat(tools=TOOLS, **KEEP_ALL).json()
    reply["choices"][0]["message"] |= change
    assert codes(reply) == [code]


def test_markers_are_no_finding_where_reasoning_was_not_to_be_separated(server, ids):
    assert codes(server.chat(tools=TOOLS, separate_reasoning=False, **KEEP_ALL).json()) == []


def test_the_names_of_alternatives_are_not_listed_as_fields(server, ids):
    fields = report(*documents_of(server, *REQUESTS["completions"])).fields
    assert [name for name in fields if "top_logprobs" in name] == ["choices.logprobs.top_logprobs"]


def completion(text, names, logprobs):
    choice = {"text": text, "logprobs": {"tokens": names, "token_logprobs": logprobs}, "finish_reason": "stop"}
    return {"choices": [choice], "usage": {"completion_tokens": len(names)}}


@pytest.mark.parametrize(
    ("reply", "found"),
    [
        (completion("a 🍵", ["a", "\ufffd", "", "</s>"], [-1] * 4), []),
        (completion("a</think>", ["a", "</think>", "</s>"], [-1] * 3), []),
        (completion("a", ["a", " b", "</s>"], [-1] * 3), ["text_dropped"]),
        (completion("a</s>", ["a", "</s>"], [-1] * 2), ["eos_in_content"]),
        (completion("a", ["a", "</s>"], [None] * 2), ["null_logprobs"]),
    ],
)
def test_another_servers_completion(reply, found):
    assert codes(reply) == found


def response(text, pieces):
    thought = {"type": "reasoning", "summary": [{"text": "In short"}]}
    message = {"type": "message", "content": [{"text": text, "logprobs": list(map(entry, pieces))}]}
    return {"object": "response", "status": "completed", "output": [thought, message], "usage": {"output_tokens": 90}}


@pytest.mark.parametrize(
    ("reply", "found"),
    [
        (response("a b", ["a", " b"]), []),
        (response("", ["a", " b"]), ["text_dropped"]),
        (response("a b", ["a"]), ["bytes_miss_text"]),
        (response("a", ["a"]) | {"status": "failed", "error": {"message": "gone"}}, ["error", "no_finish"]),
    ],
)
def test_another_servers_response_has_the_answers_logprobs_alone(reply, found):
    assert codes(reply) == found


def test_a_stream_of_responses_that_breaks_off(server, ids):
    route, body = REQUESTS["responses"]
    assert codes(*documents_of(server, route, body | {"stream": True})[:-1]) == ["no_finish"]
