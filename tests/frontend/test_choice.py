"""A choice and a generation, with no socket."""

import asyncio
import json
import tracemalloc

import pytest

from support.models import TOOLS
from support.plans import StepsEngine, chat_plan
from support.processes import HELLO
from tokenkeep import CallPart, Step
from tokenkeep_frontend.engines.sglang.info import ServerInfo
from tokenkeep_frontend.engines.sglang.request import request_for
from tokenkeep_frontend.errors import ApiError
from tokenkeep_frontend.turns.choice import Choice
from tokenkeep_frontend.turns.generation import Generation

TURN = '<think>hm</think>one two<tool_call>{"name": "run", "arguments": {"cmd": "ls"}}</tool_call> more<|im_end|>'


def test_the_turn_is_the_sum_of_the_steps(model, tokens):
    choice, ids = Choice(chat_plan(model, messages=HELLO, tools=TOOLS), 0), tokens(TURN)
    for token in ids[:-1]:
        choice.feed(Step([token], [-0.5]))
    assert choice.turn is None
    choice.feed(Step(ids[-1:], [-0.25], finish="stop", meta={"cached_tokens": 3, "unknown": 1}))
    turn = choice.turn
    assert (turn.output.ids, turn.output.logprobs) == (ids, [-0.5] * (len(ids) - 1) + [-0.25])
    assert [event.arguments if isinstance(event, CallPart) else event.text for event in turn.events] == [
        "hm",
        "one two",
        '{"cmd": "ls"}',
        " more",
    ]
    assert (len(turn.call_ids), turn.report.cached_tokens) == (1, 3)


def test_what_remains_counts_tokens_that_still_wait(model, tokens):
    plan = chat_plan(model, messages=HELLO, max_tokens=10, min_tokens=3)
    choice, received = Choice(plan, 0), tokens("a🍵")[:-1]
    assert choice.remaining().prompt is plan.prompts[0]
    assert choice.feed(Step(received)).ids == received[:1]
    job = choice.remaining()
    assert job.prompt.ids == plan.prompts[0].ids + received
    assert (job.sampling.max_tokens, job.sampling.min_tokens) == (10 - len(received), 0)


def test_choices_that_resume_share_their_prompt(model):
    plan = chat_plan(model, input_ids=[300] * 1000, n=100)
    choices = [Choice(plan, index) for index in plan.choices]
    for choice in choices:
        choice.feed(Step([5, 6]))
    tracemalloc.start()
    requests = [request_for(choice.remaining(), ServerInfo(), None) for choice in choices]
    bodies = [request.body() for request in requests]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert json.loads(b"".join(bodies[-1]))["input_ids"] == [300] * 1000 + [5, 6]
    assert held < len(choices) * len(b"300,") * 1000


def test_a_lost_logprob_is_the_engines_fault_and_the_choice_stays_failed(model, tokens):
    choice = Choice(chat_plan(model, messages=HELLO), 0)
    choice.feed(Step(tokens("a"), [-1.0]))
    for step in Step(tokens("b")), Step(tokens("<|im_end|>"), [-1.0], finish="stop"):
        with pytest.raises(ApiError, match="cannot be kept whole") as caught:
            choice.feed(step)
        assert caught.value.status == 502 and caught.value.retryable


def test_an_abort_gives_no_turn_unless_it_is_allowed(model, tokens):
    strict, lenient = (Choice(chat_plan(model, messages=HELLO, allow_partial=flag), 0) for flag in (False, True))
    with pytest.raises(ApiError, match="allow_partial"):
        strict.feed(Step(tokens("a"), finish="abort"))
    lenient.feed(Step(tokens("a"), finish="abort"))
    assert strict.turn is None and lenient.turn.output.finish.reason == "abort"


def test_the_largest_seed_wraps_round(model):
    plan = chat_plan(model, messages=HELLO, n=2, seed=2**63 - 1)
    assert [plan.job(choice).sampling.seed for choice in plan.choices] == [2**63 - 1, -(2**63)]


def test_usage_counts_a_prompt_once(model, tokens):
    plan, ids = chat_plan(model, messages=HELLO, n=40), tokens("<think>hm</think>a<|im_end|>")
    generation = Generation(plan)
    turns = asyncio.run(generation.run(StepsEngine([Step(ids, finish="stop", meta={"cached_tokens": 2})])))
    usage = generation.usage()
    assert [turn.choice for turn in turns] == list(range(40))
    assert (usage.prompt_tokens, usage.cached_tokens) == (len(plan.prompts[0].ids), 2)
    assert (usage.completion_tokens, usage.reasoning_tokens) == (40 * len(ids), 40 * len(tokens("hm")))
