"""Resuming, with no socket: over families and dialects, and how long it is tried."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engine import Engine as Scripted
from support.engine import alternatives, logprob
from support.frontend import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ApiError, answer_as_scripted, meet
from support.models import TOOLS
from support.processes import HELLO, KEEP_ALL
from support.writers import WRITERS, parsers_of, write_turn
from tokenkeep import Step
from tokenkeep.steps import merge
from tokenkeep.testing import Stream
from tokenkeep_frontend.engines import retries
from tokenkeep_frontend.errors import engine_aborted, engine_fault, engine_unreachable

BODIES = {
    CHAT: {"messages": HELLO, **KEEP_ALL},
    COMPLETIONS: {"prompt": [1], "logprobs": 0, "return_token_ids": True},
    RESPONSES: {"input": "Hello", "top_logprobs": 2, **KEEP_ALL},
    MESSAGES: {"messages": HELLO, "max_tokens": 1000, **KEEP_ALL},
}


class BreakingEngine:
    """Goes on from where its prompt ends, a token at a time. `breaks` says how it fails after so many tokens."""

    def __init__(self, ids, breaks):
        self.ids, self.breaks, self.jobs = ids, dict(breaks), []

    async def generate(self, job, sink):
        self.jobs.append(job)
        start = len(job.prompt.ids) - len(self.jobs[0].prompt.ids)
        for at, token in enumerate(self.ids[start:], start):
            how = self.breaks.pop(at, None)
            if how == "die":
                raise engine_fault("broke off")
            step = Step([token], [logprob(at, token)], finish="stop" if at == len(self.ids) - 1 else None)
            if job.fetch.alternatives:
                step.alternatives = [[(score, other) for score, other, _ in alternatives(at, token, 2)]]
            if at == start:
                step.weight_versions, step.meta = [(0, "v1")], {"cached_tokens": start}
            if how == "abort":
                sink.push(Step([], finish="abort"))
            elif how == "abort with a token":
                step.finish = "abort"
            if step.finish or step.meta or step.alternatives:
                sink.push(step)
            else:
                sink.push_token(token, step.logprobs[0])
            if sink.finished:
                return


@settings(max_examples=max(300, settings().max_examples))
@given(
    style=st.sampled_from(list(WRITERS)),
    dialect=st.sampled_from(list(BODIES)),
    streamed=st.booleans(),
    path=st.sampled_from(["unified", "jail"]),
    stop=st.sampled_from([[], ["k 🍵"], ["🍵!"]]),
    size=st.integers(1, 5),
    breaks=st.dictionaries(st.integers(0, 300), st.sampled_from(["die", "abort", "abort with a token"]), min_size=1),
)
def test_breaks_at_random_places_give_the_unbroken_reply_byte_for_byte(
    style, dialect, streamed, path, stop, size, breaks
):
    text = write_turn(style, "hm é", "Ok 🍵.", [("run", {"cmd": "ls 🍵"}), ("now", {})]).encode()
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    stream = Stream.script(pieces, tools=TOOLS, stop=stop, parser_path=path, markers="text", **parsers_of(style))
    breaks = {at % len(stream.steps): how for at, how in breaks.items()}
    body, ids = BODIES[dialect] | {"stream": streamed}, merge(stream.steps).ids
    broken, unbroken = (answer_as_scripted(stream, dialect, body, BreakingEngine(ids, each)) for each in (breaks, {}))
    assert broken == unbroken


def run(model, engine, **body):
    return asyncio.run(model.generation(resumes=True, **body).run(engine))[0]


def test_each_job_has_a_new_id_and_the_same_seed(model, tokens):
    engine = BreakingEngine(tokens("one two three<|im_end|>"), {0: "die", 2: "abort"})
    run(model, engine, messages=HELLO, seed=7)
    assert len({job.id for job in engine.jobs}) == 3 and {job.sampling.seed for job in engine.jobs} == {7}


@pytest.mark.parametrize(
    ("limit", "words", "kept", "finish"),
    [(9, " one<|im_end|> two", 2, "stop"), (2, " one two three", 2, "abort"), (1, " one<|im_end|>", 1, "abort")],
)
def test_an_aborted_step_is_cut_at_an_eos_and_at_the_limit(model, tokens, limit, words, kept, finish):
    choice, ids = model.generation(messages=HELLO, max_tokens=limit).choices[0], tokens(words)
    step = choice.through_its_end(Step(ids, [-1.0] * len(ids), finish="abort"))
    assert (step.ids, step.logprobs, step.finish) == (ids[:kept], [-1.0] * kept, finish)


def test_a_break_where_the_engine_takes_no_longer_prompt_ends_with_length(folder, tokens):
    with Scripted(folder) as scripted:
        scripted.settings["max_req_input_len"] = 6
        model = meet(scripted)
    engine = BreakingEngine(tokens(" one") * 9, {2: "abort", 3: "abort"})
    output = run(model, engine, input_ids=[1, 2, 3]).output
    assert (len(output.ids), output.finish.reason) == (3, "length")
    assert [len(job.prompt.ids) for job in engine.jobs] == [3, 5]


def test_a_choice_that_lost_a_logprob_starts_again(model, tokens):
    ids = tokens(" one two<|im_end|>")

    class Engine(BreakingEngine):
        async def generate(self, job, sink):
            if not self.jobs:
                self.jobs.append(job)
                sink.push(Step(ids[:1], [-1.0]))
                sink.push(Step(ids[1:2]))
            await super().generate(job, sink)

    output = run(model, Engine(ids, {}), messages=HELLO).output
    assert (output.ids, output.logprobs) == (ids, [logprob(*pair) for pair in enumerate(ids)])


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in the sleeps of `retries`, and where a test moves it."""
    clock = SimpleNamespace(now=0.0, sleeps=[], share_slept=1)

    async def sleep(seconds):
        clock.sleeps.append(seconds)
        clock.now += seconds * clock.share_slept

    monkeypatch.setattr(retries, "monotonic", lambda: clock.now)
    monkeypatch.setattr(retries, "asyncio", SimpleNamespace(sleep=sleep, timeout=asyncio.timeout))
    return clock


async def is_well(error):
    pass


def tries_until_given_up(clock, error, each_takes):
    async def count():
        timed, tries = retries.TimedRetries(30, is_well), 0
        while True:
            try:
                await timed(error)
            except ApiError as last:
                return tries, last
            tries += 1
            clock.now += each_takes

    return asyncio.run(count())


def test_retries_back_off_and_end_at_the_timeout(clock):
    tries, error = tries_until_given_up(clock, engine_unreachable("refused"), each_takes=0)
    assert clock.now == pytest.approx(30) and 15 < tries < 40
    assert clock.sleeps[0] <= 0.05 and max(clock.sleeps) <= 2
    assert error.code == "engine_unreachable" and "30 s (--resume-timeout)" in error.message


def test_a_timer_that_wakes_early_brings_no_burst_of_tries_at_the_end(clock):
    clock.share_slept = 0.9
    tries_until_given_up(clock, engine_aborted(), each_takes=0.01)
    assert sum(seconds < 0.025 for seconds in clock.sleeps) <= 1


def test_waiting_for_a_connection_counts_against_the_timeout(clock):
    assert tries_until_given_up(clock, engine_unreachable("no answer"), each_takes=10)[0] == 3


def test_the_time_that_a_job_lay_in_the_engines_queue_does_not(clock):
    tries, _ = tries_until_given_up(clock, engine_aborted(), each_takes=600)
    assert tries > 15 and sum(clock.sleeps) == pytest.approx(30)


def test_a_custom_tools_input_cannot_be_resumed(model, tokens):
    body = {"input": "Hello", "tools": [{"type": "custom", "name": "run"}]}
    call = '<tool_call>{"name": "run", "arguments": {"input": "ls'
    end = [Step(tokens("<|im_end|>"), finish="stop")]
    with pytest.raises(ApiError, match="resume_token_ids: these end inside the input of a custom tool"):
        model.answer(RESPONSES, body | {"resume_token_ids": tokens(call)}, end)
    reply = model.answer(RESPONSES, body | {"resume_token_ids": tokens(call + '"}}</tool_call>')}, end)
    assert json.loads(b"".join(reply))["output"] == []
