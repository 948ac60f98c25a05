"""Dialects, from a body to its reply's bytes, with no socket."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.engine import alternatives, logprob
from support.models import TOOLS, VOCAB_SIZE
from support.plans import answer
from support.processes import HELLO, KEEP_ALL, add_up, events_of
from tokenkeep import Keeper, Step
from tokenkeep.steps import regroup
from tokenkeep_frontend.api.chat import CHAT, ChatReply
from tokenkeep_frontend.api.completions import COMPLETIONS
from tokenkeep_frontend.api.responses import RESPONSES
from tokenkeep_frontend.errors import ApiError
from tokenkeep_frontend.server.routing import Route, Router

TURN = '<think>\nhm\n</think>\n\ntea 🍵<|box|> "a"\n<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}\n</tool_call><|im_end|>'
PROMPT = [5, 6, 7]
BODIES = {
    CHAT: {"messages": HELLO, "tools": TOOLS, "top_logprobs": 2, "n": 2, **KEEP_ALL},
    COMPLETIONS: {"prompt": PROMPT, "echo": True, "logprobs": 2, "n": 2, "return_token_ids": True},
    RESPONSES: {"input": "Hello", "tools": [{"type": "function", "name": "run"}], "top_logprobs": 2, **KEEP_ALL},
}


def steps_for(ids, size=1, count=2):
    def rows(tokens):
        return [[(score, other) for score, other, _ in alternatives(*pair, count)] for pair in enumerate(tokens)]

    meta = {"prompt_logprobs": [-1.0, -2.0], "prompt_alternatives": rows(PROMPT[1:])}
    whole = Step(ids, [logprob(*pair) for pair in enumerate(ids)], rows(ids), "stop", meta=meta)
    return regroup([whole], range(0, len(ids), size))


def test_three_dialects_make_the_same_ask():
    shared = {"temperature": 0.5, "stop": "END", "seed": 3}
    chat = CHAT.parse({"messages": HELLO, "max_completion_tokens": 9, **shared}).ask()
    assert RESPONSES.parse({"input": "Hello", "max_output_tokens": 9, **shared}).ask() == chat
    completion = COMPLETIONS.parse({"prompt": "Hello", "max_tokens": 9, **shared}).ask()
    assert (completion.sampling, completion.reading) == (chat.sampling, chat.reading)


def test_what_to_show_is_no_part_of_the_ask():
    shown = {"return_token_ids": True, "return_tokens_as_token_ids": True, "stream_options": {"include_usage": True}}
    assert CHAT.parse({"messages": HELLO, **shown}).ask() == CHAT.parse({"messages": HELLO}).ask()


def test_no_choice_loses_its_last_chunk_to_an_engine_that_is_slow_to_stop(model, tokens):
    ids = tokens(TURN)
    text = b"".join(answer(model, CHAT, BODIES[CHAT] | {"n": 3, "stream": True}, steps_for(ids))).decode()
    for index in range(3):
        choice = add_up(text, index)
        assert (choice["ids"], choice["last"]["finish_reason"]) == (ids, "tool_calls")


@pytest.mark.parametrize("fields", [KEEP_ALL, {"return_token_ids": True}, {}])
@pytest.mark.parametrize("size", [1, 3])
def test_chunks_from_fragments_are_those_of_the_general_encoder(model, tokens, fields, size):
    body, steps = {"messages": HELLO, "tools": TOOLS, "stream": True, **fields}, steps_for(tokens(TURN), size)
    steps = steps if "logprobs" in fields else [Step(step.ids, finish=step.finish) for step in steps]
    with patch.object(ChatReply, "chunks", ChatReply._any_chunk):
        general = answer(model, CHAT, body, steps)
    assert answer(model, CHAT, body, steps) == general


PIECES = [
    " one",
    " two",
    "a",
    '"',
    ',"logprob":',
    "%b",
    "\n",
    "\n\n",
    "<",
    "é",
    "🍵",
    " END",
    "<|box|>",
    VOCAB_SIZE - 1,
]
MARKERS = ["<think>", "</think>", '<tool_call>{"name": "run"}', "</tool_call>"]
SHOWN = {"return_token_ids": True, "return_tokens_as_token_ids": True, "skip_special_tokens": False}


@pytest.mark.parametrize("dialect", BODIES, ids=lambda dialect: dialect.route)
@given(
    pieces=st.lists(st.sampled_from(PIECES + PIECES[:3] * 3 + MARKERS), max_size=25),
    thinks=st.booleans(),
    scored=st.booleans(),
    fields=st.fixed_dictionaries(
        {"stream": st.sampled_from([True, True, False])},
        optional={
            **{name: st.just(value) for name, value in SHOWN.items()},
            "stop": st.sampled_from(["e t", "aa", "D", "\n\n"]),
            "stop_scope": st.just("all"),
            "stream_options": st.just({"continuous_usage_stats": True}),
        },
    ),
)
def test_the_short_cut_for_plain_tokens_changes_no_byte(model, tokens, dialect, pieces, thinks, scored, fields):
    ids = tokens(*["<think>"] * thinks, *pieces, "<|im_end|>")
    whole = Step(ids, [logprob(*pair) for pair in enumerate(ids) if scored], finish="stop")
    body = {key: value for key, value in BODIES[dialect].items() if key in ("messages", "prompt", "input", "tools")}
    body |= fields | ({"logprobs": 0 if dialect is COMPLETIONS else True} if scored else {})
    steps = regroup([whole], range(len(ids)))
    assert answer(model, dialect, body, steps, short_cut=True) == answer(model, dialect, body, steps)


def test_plain_tokens_reach_the_keeper_in_few_steps(model, tokens):
    ids = tokens(" word" * 1000, "<|im_end|>")
    steps = regroup([Step(ids, finish="stop")], range(len(ids)))
    with patch.object(Keeper, "feed", autospec=True, side_effect=Keeper.feed) as feed:
        text = b"".join(answer(model, CHAT, {"messages": HELLO, "stream": True}, steps, short_cut=True)).decode()
    assert add_up(text)["content"] == " word" * 1000 and feed.call_count < 10


def test_a_short_cut_that_went_wrong_is_an_error(model, tokens):
    ids = tokens(" one two END<|im_end|>")
    steps = regroup([Step(ids, finish="stop")], range(len(ids)))
    with patch("tokenkeep.plain._PlainLengths.__missing__", lambda *_: 4), pytest.raises(ApiError, match="plain text"):
        answer(model, CHAT, {"messages": HELLO, "stream": True, "stop": "two E"}, steps, short_cut=True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", BODIES, ids=lambda dialect: dialect.route)
def test_a_reply_is_the_same_if_its_arrays_are_encoded_late_and_in_slices(model, tokens, dialect, stream):
    body, steps = BODIES[dialect] | {"stream": stream}, steps_for(tokens(TURN), 4)
    at_once = answer(model, dialect, body, steps)
    with patch("tokenkeep_frontend.pacing.slices.SLICE", 6), patch("tokenkeep_frontend.pacing.pieces._SHORT", 0):
        in_slices = answer(model, dialect, body, steps)
    assert b"".join(in_slices) == b"".join(at_once) and len(in_slices) > 3 * len(at_once)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", BODIES, ids=lambda dialect: dialect.route)
def test_no_piece_of_a_large_reply_is_large(model, tokens, dialect, stream):
    ids = tokens(" word" * 600, "<|im_end|>")
    asked = {"logprobs": 100, "max_tokens": 1000} if dialect is COMPLETIONS else {"top_logprobs": 100}
    pieces = answer(model, dialect, BODIES[dialect] | asked | {"stream": stream}, steps_for(ids, 1000, 100))
    assert max(map(len, pieces)) < 600_000 < sum(map(len, pieces))


def test_a_whole_response_is_the_last_event_of_its_stream(model, tokens):
    steps = steps_for(tokens(TURN))
    whole = json.loads(b"".join(answer(model, RESPONSES, BODIES[RESPONSES], steps)))
    events = events_of(b"".join(answer(model, RESPONSES, BODIES[RESPONSES] | {"stream": True}, steps)).decode())
    assert events[-1]["response"] == whole
    assert [item["type"] for item in whole["output"]] == ["reasoning", "message", "function_call"]


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        ("/episodes/a.1/v1/models/org/name", [{"episode": "a.1", "model": "org/name"}]),
        ("/episodes/a/b/v1/models/name", []),
        ("/episodes/a/v1/models/", []),
        ("/a.b", [{}, {}]),
        ("/aXb", []),
    ],
)
def test_routes_with_parameters(path, parameters):
    routes = [("GET", "/episodes/{episode}/v1/models/{model:path}"), ("GET", "/a.b"), ("PUT", "/a.b")]
    router = Router(Route(method, template, None) for method, template in routes)
    assert [found for _, found in router.match(path)] == parameters
