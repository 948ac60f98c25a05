"""A choice and a generation, with no socket."""

import asyncio
import json
import tracemalloc

import pytest

from support.engine import StepsEngine
from support.frontend import ApiError
from support.models import TOOLS
from support.processes import HELLO
from tokenkeep import CallPart, Step
from tokenkeep_frontend.engines.sglang.info import ServerInfo
from tokenkeep_frontend.engines.sglang.request import request_for

TURN = '<think>hm</think>one two<tool_call>{"name": "run", "arguments": {"cmd": "ls"}}</tool_call> more<|im_end|>'


def choice_for(model, **body):
    return model.generation(**body).choices[0]


def test_the_turn_is_the_sum_of_the_steps(model, tokens):
    choice, ids = choice_for(model, messages=HELLO, tools=TOOLS), tokens(TURN)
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
    choice, received = choice_for(model, messages=HELLO, max_tokens=10, min_tokens=3), tokens("a🍵")[:-1]
    prompt = model.prompt(messages=HELLO)
    assert choice.remaining().prompt.ids == prompt
    assert choice.feed(Step(received)).ids == received[:1]
    job = choice.remaining()
    assert job.prompt.ids == prompt + received
    assert (job.sampling.max_tokens, job.sampling.min_tokens) == (10 - len(received), 0)


def test_choices_that_resume_share_their_prompt(model):
    choices = model.generation(input_ids=[300] * 1000, n=100).choices
    assert choices[0].remaining().prompt is choices[1].remaining().prompt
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
    choice = choice_for(model, messages=HELLO)
    choice.feed(Step(tokens("a"), [-1.0]))
    for step in Step(tokens("b")), Step(tokens("<|im_end|>"), [-1.0], finish="stop"):
        with pytest.raises(ApiError, match="cannot be kept whole") as caught:
            choice.feed(step)
        assert caught.value.status == 502 and caught.value.retryable


def test_an_abort_gives_no_turn_unless_it_is_allowed(model, tokens):
    strict, lenient = (choice_for(model, messages=HELLO, allow_partial=flag) for flag in (False, True))
    with pytest.raises(ApiError, match="allow_partial"):
        strict.feed(Step(tokens("a"), finish="abort"))
    lenient.feed(Step(tokens("a"), finish="abort"))
    assert strict.turn is None and lenient.turn.output.finish.reason == "abort"


def test_the_largest_seed_wraps_round(model):
    jobs = model.jobs(messages=HELLO, n=2, seed=2**63 - 1)
    assert [job.sampling.seed for job in jobs] == [2**63 - 1, -(2**63)]


def test_usage_counts_a_prompt_once(model, tokens):
    generation, ids = model.generation(messages=HELLO, n=40), tokens("<think>hm</think>a<|im_end|>")
    turns = asyncio.run(generation.run(StepsEngine([Step(ids, finish="stop", meta={"cached_tokens": 2})])))
    usage = generation.usage()
    assert [turn.choice for turn in turns] == list(range(40))
    assert (usage.prompt_tokens, usage.cached_tokens) == (len(model.prompt(messages=HELLO)), 2)
    assert (usage.completion_tokens, usage.reasoning_tokens) == (40 * len(ids), 40 * len(tokens("hm")))
