"""Who sets the sampling, and how a sample tells of it."""

import json

import pytest

from support.episodes import HELLO, ROUTES, answering, calling
from support.histories import TOOLS

NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0}
NEUTRAL |= {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
BENT = {"temperature": 0.1, "top_p": 0.5, "top_k": 1, "min_p": 0.3, "logit_bias": {"5": 100}}
BENT |= {"frequency_penalty": 1, "presence_penalty": 1, "repetition_penalty": 1.5}
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}, *TOOLS[1:]]
FIRST = {"type": "function", "function": {"name": TOOLS[0]["function"]["name"]}}
OTHER = {"type": "function", "function": {"name": "other", "description": "", "parameters": {}}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [FIRST]}}
FREE_CALLS = [{"tools": STRICT}, {"parallel_tool_calls": False}, {"tools": [*TOOLS, OTHER], "tool_choice": ALLOWED}]


def only_turn(rollout):
    (sample,) = rollout.samples()
    (turn,) = sample["turns"]
    return turn


@pytest.mark.parametrize("dialect", ROUTES)
@pytest.mark.parametrize("name", BENT)
def test_a_trainer_that_sets_one_value_sets_all(rollout, engine, dialect, name):
    rollout.put(sampling={name: BENT[name], "max_tokens": 50}).raise_for_status()
    rollout.sample(HELLO, answering("Hi."), dialect, **BENT, seed=1, min_tokens=2, ignore_eos=True)
    assert engine.requests[0]["sampling_params"] == NEUTRAL | {name: BENT[name], "max_new_tokens": 50}
    assert only_turn(rollout)["sampling"] == NEUTRAL | {name: BENT[name], "max_tokens": 50, "grammar": False}


@pytest.mark.parametrize(("asked", "sent"), [(20, 20), (32000, 50)])
def test_a_trainer_that_sets_none_leaves_them_to_the_harness_under_its_ceiling(rollout, engine, asked, sent):
    rollout.put(sampling={"seed": 7, "max_tokens": 50}).raise_for_status()
    rollout.sample(HELLO, answering("Hi."), **BENT, seed=1, max_tokens=asked)
    assert engine.requests[0]["sampling_params"] == BENT | {"sampling_seed": 7, "max_new_tokens": sent}
    assert only_turn(rollout)["sampling"] == BENT | {"seed": 7, "max_tokens": sent, "grammar": False}


def test_each_choice_tells_its_own_seed(rollout, engine):
    rollout.sample(HELLO, answering("Hi."), n=3)
    sent = {request["sampling_params"]["sampling_seed"] for request in engine.requests}
    assert {sample["turns"][0]["sampling"]["seed"] for sample in rollout.samples()} == sent and len(sent) == 3


@pytest.mark.parametrize("fields", FREE_CALLS)
def test_under_the_trainers_sampling_a_call_that_is_not_forced_has_no_grammar(rollout, engine, fields):
    rollout.put(sampling={"temperature": 1})
    two_calls = calling("a").replace("<|im_end|>", "\n" + calling("b").partition("</think>\n\n")[2])
    reply = rollout.sample(HELLO, two_calls, **fields).json()["choices"][0]["message"]
    assert [json.loads(call["function"]["arguments"])["cmd"] for call in reply["tool_calls"]] == ["a", "b"]
    assert "structural_tag" not in engine.requests[0]["sampling_params"] and only_turn(rollout)["warnings"] == []


@pytest.mark.parametrize(
    ("sampling", "fields"),
    [
        *(({}, fields) for fields in FREE_CALLS),
        ({"temperature": 1}, {"tool_choice": "required"}),
        ({"temperature": 1}, {"tool_choice": FIRST}),
        ({"temperature": 1}, {"response_format": {"type": "json_object"}}),
    ],
)
def test_a_turn_under_a_grammar_says_so(rollout, engine, sampling, fields):
    rollout.put(sampling=sampling)
    rollout.sample(HELLO, calling("a"), **fields)
    turn = only_turn(rollout)
    assert "structural_tag" in engine.requests[0]["sampling_params"] and turn["sampling"]["grammar"] is True
    assert [warning["code"] for warning in turn["warnings"]] == ["constrained"]


@pytest.mark.parametrize(
    "fields", [{"regex": "a"}, {"ebnf": "a"}, {"structural_tag": "{}"}, {"response_format": {"type": "structural_tag"}}]
)
def test_under_the_trainers_sampling_the_harnesss_own_grammar_is_refused(rollout, fields):
    rollout.put(sampling={"top_p": 1})
    response = rollout.send(HELLO, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


@pytest.mark.parametrize("sampling", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"thinking": False}}])
def test_the_trainer_switches_thinking_whatever_the_harness_says(rollout, tokens, sampling):
    rollout.put(sampling=sampling).raise_for_status()
    rollout.sample(HELLO, "Hi.<|im_end|>", enable_thinking=True, reasoning_effort="high")
    assert tokens("</think>")[0] in rollout.generations[0][0]
