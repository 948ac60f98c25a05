"""Errors that agents act on."""

import re

import pytest

from support.engine import Script
from support.models import CONTEXT
from support.processes import HELLO
from tokenkeep_frontend.engines.sglang.refusals import refusal

LITELLM_KNOWS = "this model's maximum context length is"


def saying(count):
    return [{"role": "user", "content": " one" * count}]


def message_of(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize(("words", "max_tokens"), [(10, CONTEXT), (CONTEXT, 1)])
def test_a_full_context_has_litellms_words_and_both_counts(server, words, max_tokens):
    count = server.post("/tokenize", messages=saying(words)).json()["count"]
    message = message_of(server.chat(messages=saying(words), max_tokens=max_tokens))
    assert message.startswith(f"{LITELLM_KNOWS} {CONTEXT} tokens, but the prompt has {count}")


def test_messages_have_the_counts_from_which_claude_code_lowers_its_limit(server):
    count = server.post("/tokenize", messages=HELLO).json()["count"]
    message = message_of(server.post("/v1/messages", messages=HELLO, max_tokens=CONTEXT))
    assert message == f"input length and `max_tokens` exceed context limit: {count} + {CONTEXT} > {CONTEXT}"


@pytest.mark.parametrize("excess", [0, 1, 100 * CONTEXT])
def test_on_messages_a_prompt_that_leaves_no_room_is_too_long(server, excess):
    words = CONTEXT + excess - server.post("/tokenize", messages=saying(0)).json()["count"]
    message = message_of(server.post("/v1/messages", messages=saying(words), max_tokens=1))
    count, most = map(int, re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", message).groups())
    assert CONTEXT - 1 <= most < count <= CONTEXT + excess


@pytest.mark.parametrize(
    ("words", "rest"),
    [
        (
            "The input (90 tokens) is longer than the model's context length (80 tokens).",
            "80 tokens, but the prompt has 90",
        ),
        (
            "Input length (90 tokens) exceeds the maximum allowed length (80 tokens).",
            "80 tokens, but the prompt has 90",
        ),
        (
            "Requested token count exceeds the model's maximum context length of 80 tokens. You requested a total of 90 "
            "tokens: 70 tokens from the input messages and 20 tokens for the completion. Please reduce the number",
            "80 tokens, but the prompt has 70 and the output needs 20",
        ),
        ("Over the context length", "exceeded: Over the context length"),
    ],
)
def test_the_engines_own_refusal_gets_the_same_words(words, rest):
    assert refusal(400, words).message == f"{LITELLM_KNOWS} {rest}"


@pytest.mark.parametrize(
    ("end", "is_final"), [("400", True), ("401", True), ("500", False), ("503", False), ("abort", False)]
)
def test_an_error_that_no_retry_mends_says_so(server, engine, end, is_final):
    engine.play(Script([1], end))
    response = server.chat()
    assert response.is_error and response.headers.get("x-should-retry") == ("false" if is_final else None)


@pytest.mark.parametrize("fields", [{"max_tokens": 5}, {"max_tokens": 5, "stream": True}, {}])
def test_messages_send_the_requests_id_under_anthropics_name_too(server, engine, fields):
    engine.play(Script([1], "length"))
    headers = server.post("/v1/messages", messages=HELLO, **fields).headers
    assert headers["request-id"] == headers["x-request-id"]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize(
    "name", ["thinking_budget_tokens", "reasoning_budget_tokens", "reasoning_budget", "thinking_budget"]
)
def test_a_budget_for_thinking_is_never_ignored(server, route, name):
    assert name in message_of(server.post(route, messages=HELLO, max_tokens=5, **{name: 0}))
