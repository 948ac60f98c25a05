"""What the harness gets: only what it asked for."""

import re
from collections import Counter

import pytest

from support.engine import Script
from support.episodes import HELLO, ROUTES, Rollout, answering, body_of, calling
from support.histories import TOOLS
from support.processes import add_up, events_of, run, serving

RETRY = {"x-stainless-retry-count": "1"}
OUTPUT = calling("ls").replace("<tool_call>", "one two 🍵 <tool_call>")
ASKED = [{}, {"logprobs": True}, {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}, {"top_logprobs": 5, "logprobs": True}]  # fmt: skip


def without_ids(text):
    return re.sub(r'[0-9a-f]{24,}|"created(_at)?":\d+', "", text)


@pytest.mark.parametrize("dialect", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", ASKED)
def test_a_reply_is_the_same_as_outside_an_episode(rollout, dialect, stream, fields):
    rollout.put(columns={"top_logprobs": 3})
    rollout.engine.play(Script(rollout.tokens(OUTPUT), step=1000))  # one event, so that chunks do not depend on timing
    inside = rollout.send(HELLO, dialect, stream=stream, **fields).raise_for_status()
    body = body_of(dialect, HELLO, TOOLS) | fields | {"stream": stream, "max_tokens": 100}
    assert without_ids(inside.text) == without_ids(rollout.http.post(ROUTES[dialect], json=body).text)


def test_tokens_that_come_one_by_one_bring_no_logprobs_either(rollout):
    rollout.engine.play(Script(rollout.tokens("one two three four word<|im_end|>"), pause=0.02))
    total = add_up(rollout.send(HELLO, stream=True).text)
    assert (total["content"], total["ids"], total["entries"]) == ("one two three four word", [], [])


@pytest.mark.parametrize(("dialect", "output", "end"), [("chat", OUTPUT, "stop"), ("messages", "one two", "length")])
def test_a_recording_replays_as_the_harness_saw_it(engine, tokens, own_store, tmp_path, dialect, output, end):
    with serving("--backend", engine.url, "--episodes", own_store, "--record", tmp_path / "records") as server:
        seen = Rollout(server.http, engine, tokens).sample(HELLO, output, dialect, end, stream=True)
    replayed = run("replay", *(tmp_path / "records").iterdir(), "--stream")
    assert events_of(replayed.stdout) == events_of(seen.text) != []


def test_the_models_are_listed_without_opening_the_episode(rollout):
    assert rollout.http.get(f"{rollout.url}/v1/models").json() == rollout.http.get("/v1/models").json()
    assert rollout.http.get(rollout.url).status_code == 404


def test_the_router_is_asked_to_keep_an_episode_on_one_engine(rollout, engine):
    rollout.sample(HELLO, answering("Hi."))
    assert engine.headers[0]["x-smg-routing-key"] == rollout.id


def test_a_limit_that_does_not_fit_is_lowered(rollout, engine):
    rollout.sample(HELLO, answering("Hi."), max_tokens=32000)
    (request,) = engine.requests
    assert (
        engine.context - 8 < len(request["input_ids"]) + request["sampling_params"]["max_new_tokens"] <= engine.context
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("max_tokens", "reason"), [(2, "max_tokens"), (32000, "model_context_window_exceeded")])
def test_messages_tell_which_limit_ended_the_reply(rollout, stream, max_tokens, reason):
    response = rollout.sample(HELLO, "one two", "messages", "length", max_tokens=max_tokens, stream=stream)
    assert f'"stop_reason":"{reason}"' in response.text


def test_a_prompt_that_does_not_fit_is_still_an_error(rollout):
    assert "context length" in rollout.send([{"role": "user", "content": "é" * 9000}], max_tokens=9).text


def test_metrics_count_turns_by_how_they_follow_on(rollout):
    def counts():
        found = re.findall(r'tokenkeep_episode_turns_total\{outcome="(\w+)"\} (\S+)', rollout.http.get("/metrics").text)
        return Counter({outcome: float(count) for outcome, count in found})

    before, history = counts(), rollout.turn(HELLO, calling("a"))
    for headers in None, RETRY, None:
        rollout.sample(history, answering("Done."), headers=headers)
    rollout.sample(history[1:], answering("Done."))
    assert counts() - before == dict.fromkeys(["started", "continued", "resampled", "repeated", "history_changed"], 1)


@pytest.mark.parametrize("depth", [200, 790, 850])
@pytest.mark.parametrize("dialect", ROUTES)
def test_deep_arguments_can_be_sent_back(rollout, dialect, depth):
    arguments = '{"cmd": ' + "[" * depth + '"<|im_end|>"'.replace("|", "\\u007c") + "]" * depth + "}"
    history = rollout.turn(
        HELLO, f'<tool_call>\n{{"name": "run", "arguments": {arguments}}}\n</tool_call><|im_end|>', dialect
    )
    assert "tool_calls" in history[1]
    rollout.turn(history, answering("Done."), dialect)
    assert rollout.shape() == [(2,)]
    assert Rollout(rollout.http, rollout.engine, rollout.tokens).sample(history, answering("Anew."), dialect).is_success
