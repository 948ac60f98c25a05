"""Dialects, from a body to its reply's bytes, with no socket."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.engine import StepsEngine, alternatives, logprob
from support.frontend import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ApiError, in_small_slices, without_chat_fragments
from support.models import TOOLS, VOCAB_SIZE
from support.processes import HELLO, KEEP_ALL, add_up, events_of
from tokenkeep import Keeper, Step
from tokenkeep.steps import regroup
from tokenkeep_frontend.api.responses.items import Items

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


def test_three_dialects_ask_the_engine_alike_and_stop_alike(model, tokens):
    shared, steps = {"temperature": 0.5, "stop": "END", "seed": 3}, [Step(tokens("one END two"), finish="length")]
    bodies = {
        CHAT: {"messages": HELLO, "max_completion_tokens": 9, **shared},
        RESPONSES: {"input": "Hello", "max_output_tokens": 9, **shared},
        COMPLETIONS: {"prompt": model.prompt(messages=HELLO), "max_tokens": 9, **shared},
    }
    for route, body in bodies.items():
        assert model.sent(route, **body) == model.sent(**bodies[CHAT])
        assert b'"one "' in b"".join(model.answer(route, body, steps))


def test_what_to_show_changes_nothing_for_the_engine(model):
    shown = {"return_token_ids": True, "return_tokens_as_token_ids": True, "stream_options": {"include_usage": True}}
    assert model.sent(messages=HELLO, **shown) == model.sent(messages=HELLO)


def test_no_choice_loses_its_last_chunk_to_an_engine_that_is_slow_to_stop(model, tokens):
    ids = tokens(TURN)
    text = b"".join(model.answer(CHAT, BODIES[CHAT] | {"n": 3, "stream": True}, steps_for(ids))).decode()
    for index in range(3):
        choice = add_up(text, index)
        assert (choice["ids"], choice["last"]["finish_reason"]) == (ids, "tool_calls")


@pytest.mark.parametrize("fields", [KEEP_ALL, {"return_token_ids": True}, {}])
@pytest.mark.parametrize("size", [1, 3])
def test_chunks_from_fragments_are_those_of_the_general_encoder(model, tokens, fields, size):
    body, steps = {"messages": HELLO, "tools": TOOLS, "stream": True, **fields}, steps_for(tokens(TURN), size)
    steps = steps if "logprobs" in fields else [Step(step.ids, finish=step.finish) for step in steps]
    with without_chat_fragments():
        general = model.answer(CHAT, body, steps)
    assert model.answer(CHAT, body, steps) == general


@pytest.mark.parametrize("size", [1, 3])
def test_events_from_templates_are_those_of_the_general_encoder_on_responses(model, tokens, size):
    ids = tokens(TURN.replace("ls", "ls -l %b %d").replace("hm", "hm, 5%"))
    body = {key: BODIES[RESPONSES][key] for key in ("input", "tools")} | {"stream": True}
    steps = regroup([Step(ids, finish="stop")], range(0, len(ids), size))
    with patch.object(Items, "go_on", return_value=None):
        general = model.answer(RESPONSES, body, steps)
    assert model.answer(RESPONSES, body, steps) == general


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
MARKERS += ['</think><tool_call>{"name": "run", "arguments": {"cmd": "'] * 2
SHOWN = {"return_token_ids": True, "return_tokens_as_token_ids": True, "skip_special_tokens": False}


@pytest.mark.parametrize("dialect", [*BODIES, MESSAGES])
@given(
    pieces=st.lists(st.sampled_from(PIECES + PIECES[:3] * 3 + MARKERS), max_size=25),
    thinks=st.booleans(),
    size=st.sampled_from([1, 1, 3]),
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
def test_the_short_cut_for_plain_tokens_changes_no_byte(model, tokens, dialect, pieces, thinks, size, scored, fields):
    ids = tokens(*["<think>"] * thinks, *pieces, "<|im_end|>")
    whole = Step(ids, [logprob(*pair) for pair in enumerate(ids) if scored], finish="stop")
    if dialect == MESSAGES:
        body = {"messages": HELLO, "max_tokens": 999, "tools": [{"name": "run", "input_schema": {}}], "stream": True}
    else:
        body = {key: value for key, value in BODIES[dialect].items() if key in ("messages", "prompt", "input", "tools")}
        body |= fields | ({"logprobs": 0 if dialect == COMPLETIONS else True} if scored else {})
    steps = regroup([whole], range(0, len(ids), size))
    with patch("tokenkeep_frontend.generation.choice.plain_run", return_value=None):
        general = model.answer(dialect, body, steps)
    assert model.answer(dialect, body, steps) == general
    assert model.answer(dialect, body, StepsEngine(steps, short_cut=True)) == general


def test_plain_tokens_reach_the_keeper_in_few_steps(model, tokens):
    ids = tokens(" word" * 1000, "<|im_end|>")
    steps = regroup([Step(ids, finish="stop")], range(len(ids)))
    with patch.object(Keeper, "feed", autospec=True, side_effect=Keeper.feed) as feed:
        text = b"".join(
            model.answer(CHAT, {"messages": HELLO, "stream": True}, StepsEngine(steps, short_cut=True))
        ).decode()
    assert add_up(text)["content"] == " word" * 1000 and feed.call_count < 10


def test_a_short_cut_that_went_wrong_is_an_error(model, tokens):
    ids = tokens(" one two END<|im_end|>")
    steps = regroup([Step(ids, finish="stop")], range(len(ids)))
    wrong = patch("tokenkeep.plain._Readings.__getitem__", lambda *_: (" any", 4, 0))
    with wrong, pytest.raises(ApiError, match="plain text"):
        model.answer(CHAT, {"messages": HELLO, "stream": True, "stop": "two E"}, StepsEngine(steps, short_cut=True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", BODIES)
def test_a_reply_is_the_same_if_its_arrays_are_encoded_late_and_in_slices(model, tokens, dialect, stream):
    body, steps = BODIES[dialect] | {"stream": stream}, steps_for(tokens(TURN), 4)
    at_once = model.answer(dialect, body, steps)
    with in_small_slices():
        in_slices = model.answer(dialect, body, steps)
    assert b"".join(in_slices) == b"".join(at_once) and len(in_slices) > 3 * len(at_once)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", BODIES)
def test_no_piece_of_a_large_reply_is_large(model, tokens, dialect, stream):
    ids = tokens(" word" * 600, "<|im_end|>")
    asked = {"logprobs": 100, "max_tokens": 1000} if dialect == COMPLETIONS else {"top_logprobs": 100}
    pieces = model.answer(dialect, BODIES[dialect] | asked | {"stream": stream}, steps_for(ids, 1000, 100))
    assert max(map(len, pieces)) < 600_000 < sum(map(len, pieces))


def test_a_whole_response_is_the_last_event_of_its_stream(model, tokens):
    steps = steps_for(tokens(TURN))
    whole = json.loads(b"".join(model.answer(RESPONSES, BODIES[RESPONSES], steps)))
    events = events_of(b"".join(model.answer(RESPONSES, BODIES[RESPONSES] | {"stream": True}, steps)).decode())
    assert events[-1]["response"] == whole
    assert [item["type"] for item in whole["output"]] == ["reasoning", "message", "function_call"]
