"""A retry gets its own reply again, and never another call's."""

import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.engine import Script
from support.episodes import HELLO, ROUTES, Rollout, answering, calling
from support.histories import say
from support.processes import add_up, events_of, eventually, serving
from support.stores import sql

RETRY, KEY = {"x-stainless-retry-count": "1"}, {"Idempotency-Key": "a"}
OUTPUT = calling("ls").replace("<tool_call>", "one two 🍵 <tool_call>")


@pytest.mark.parametrize("dialect", ROUTES)
@pytest.mark.parametrize("fields", [{}, {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}])
def test_a_marked_retry_gets_the_first_reply_and_generates_nothing(rollout, engine, dialect, fields):
    history = rollout.turn(HELLO, calling("pwd"))
    first = rollout.sample(history, OUTPUT, dialect, **fields)
    engine.play(Script([1], "length"))
    assert rollout.send(history, dialect, RETRY, **fields).text == first.text
    assert engine.requests == [] and rollout.shape() == [(2,)]


@pytest.mark.parametrize(("output", "fields"), [("one two END", {"stop": "o EN"}), ("one two", {"n": 2})])
def test_a_retry_ends_as_the_first_reply_did(rollout, output, fields):
    first = rollout.sample(HELLO, output, end="length", **fields)
    assert rollout.send(HELLO, headers=RETRY, **fields).text == first.text


def test_a_stream_is_retried_as_a_stream(rollout):
    first = rollout.sample(HELLO, OUTPUT, "responses", stream=True)
    assert (
        events_of(rollout.send(HELLO, "responses", RETRY, stream=True).text)[-1]["response"]
        == events_of(first.text)[-1]["response"]
    )


@pytest.mark.parametrize(
    ("first", "second", "samples"),
    [
        ({"Idempotency-Key": "a"}, {"Idempotency-Key": "a"}, 1),
        ({"Idempotency-Key": "a"}, {"Idempotency-Key": "b"}, 2),
        ({"Idempotency-Key": "a"}, {"Idempotency-Key": "b", **RETRY}, 2),
        ({}, {"Idempotency-Key": "a"}, 2),
        ({}, {"x-stainless-retry-count": "0"}, 2),
        ({}, {}, 2),
    ],
)
def test_only_a_marked_request_is_a_retry(rollout, first, second, samples):
    for headers in first, second:
        rollout.sample(HELLO, answering("Hi."), headers=headers)
    assert len(rollout.samples()) == samples


def test_a_retry_with_another_body_is_new(rollout):
    rollout.sample(HELLO, answering("Hi."))
    rollout.sample(HELLO, answering("Ho."), headers=RETRY, temperature=0)
    assert len(rollout.samples()) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_that_failed_is_in_no_sample_and_its_retry_generates(rollout, engine, tokens, stream):
    engine.play(Script(tokens("one two"), "cut"))
    assert '"error"' in rollout.send(HELLO, stream=stream).text
    rollout.sample(HELLO, answering("Hi."), headers=RETRY, stream=stream)
    assert rollout.shape() == [(1,)]


def test_a_partial_reply_is_a_turn_but_no_answer_to_a_retry(rollout):
    rollout.sample(HELLO, "one two", end="abort", allow_partial=True)
    rollout.sample(HELLO, answering("Hi."), headers=RETRY, allow_partial=True)
    assert [sample["turns"][0]["finish_reason"] for sample in rollout.samples()] == ["abort", "stop"]


def content_of(response):
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("ends", [["stop", "stop"], ["stop", "abort"], ["cut", "stop"], ["stop", "503"]])
def test_a_count_cannot_tell_which_of_two_attempts_it_retries(rollout, engine, tokens, ends):
    for end in ends:
        engine.play(Script(tokens("one<|im_end|>" if end == "stop" else "one"), end))
        assert rollout.send(HELLO).is_success == (end == "stop")
    assert content_of(rollout.sample(HELLO, answering("Mine."), headers=RETRY)) == "Mine."


def test_attempts_on_another_server_count_and_so_do_those_that_it_turned_away(rollout, store, engine, tokens):
    with serving("--backend", engine.url, "--episodes", store, "--max-requests", 1) as server:
        elsewhere = Rollout(server.http, engine, tokens, rollout.id)
        first = elsewhere.sample(HELLO, answering("First."))
        assert rollout.send(HELLO, headers=RETRY).text == first.text
        question = [say("user", "Another")]
        rollout.sample(question, answering("First."))
        engine.play(Script(tokens("one two"), "hang"))
        with Rollout(server.http, engine, tokens).stream(HELLO, "chat"):
            assert elsewhere.send(question).status_code == 429
        eventually(lambda: elsewhere.http.get(rollout.url).json()["errors"])  # an SDK would wait for a second
        assert content_of(rollout.sample(question, answering("Mine."), headers=RETRY)) == "Mine."


@pytest.mark.sqlite
def test_a_call_that_a_locked_store_turned_away_counts_at_once(rollout, store, engine, tokens):
    rollout.sample(HELLO, answering("First."))
    with serving("--backend", engine.url, "--episodes", store) as server, closing(sqlite3.connect(store)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert Rollout(server.http, engine, tokens, rollout.id).send(HELLO).status_code == 503
        server.process.kill()
    assert content_of(rollout.sample(HELLO, answering("Mine."), headers=RETRY)) == "Mine."


def test_a_key_gives_one_turn_however_its_body_is_spelled(rollout):
    first = rollout.sample(HELLO, answering("Hi."), headers=KEY)
    respelled = json.dumps(json.loads(first.request.content), indent=2, sort_keys=True)
    again = rollout.http.post(first.request.url, content=respelled, headers=KEY)
    assert again.text == first.text and rollout.shape() == [(1,)]


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_key_that_is_sent_twice_at_once_gives_one_turn(rollout, store, engine, tokens, is_elsewhere):
    script = Script(tokens(answering("Hi.")), gate=threading.Event())
    with serving("--backend", engine.url, "--episodes", store) as server, ThreadPoolExecutor() as pool:
        engine.play(script, Script(tokens(answering("Ho."))))
        senders = [rollout, Rollout(server.http, engine, tokens, rollout.id) if is_elsewhere else rollout] * 3
        replies = [pool.submit(each.send, HELLO, headers=KEY, stream=True) for each in senders]
        eventually(lambda: engine.requests)
        Rollout(server.http, engine, tokens).put()  # time for the others to arrive
        script.gate.set()
        assert {add_up(each.result().text)["content"] for each in replies} == {"Hi."}
    (request,) = engine.requests
    rollout.generations = [(request["input_ids"], script.ids)]
    assert rollout.shape() == [(1,)]


def test_a_key_whose_call_failed_generates(rollout, engine, tokens):
    engine.play(Script(tokens("one"), "cut"))
    assert rollout.send(HELLO, headers=KEY).status_code == 502
    first = rollout.sample(HELLO, answering("Hi."), headers=KEY)
    assert rollout.send(HELLO, headers=KEY).text == first.text and rollout.shape() == [(1,)]


def test_a_key_gets_even_a_partial_reply_again(rollout):
    first = rollout.sample(HELLO, "one two", end="abort", headers=KEY, allow_partial=True)
    assert rollout.send(HELLO, headers=KEY, allow_partial=True).text == first.text and rollout.shape() == [(1,)]


def test_a_key_whose_reply_cannot_be_repeated_gets_no_second_turn(rollout):
    rollout.sample(HELLO, answering("Hi."), headers=KEY, prompt_logprobs=0)
    again = rollout.send(HELLO, headers=KEY, prompt_logprobs=0)
    assert (again.status_code, again.headers["x-should-retry"]) == (409, "false") and rollout.shape() == [(1,)]


def test_a_call_that_was_taken_for_dead_stores_no_second_turn_for_its_key(rollout, store, engine, tokens):
    rollout.put(limits={"turns": 1})
    slow = Script(tokens(answering("Hi.")), gate=threading.Event())
    engine.play(slow)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(rollout.send, HELLO, headers=KEY, stream=True)
        eventually(lambda: engine.requests)
        sql(store, "UPDATE calls SET worker = 'one that is silent'")
        rollout.sample(HELLO, answering("Ho."), headers=KEY, stream=True)
        slow.gate.set()
        assert events_of(first.result().text)[-1]["error"]["code"] == "already_answered"
    assert rollout.shape() == [(1,)]
