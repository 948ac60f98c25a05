"""An episode's limits on turns, tokens and context."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import httpx
import pytest

from support.engine import Script
from support.episodes import HELLO, ROUTES, Rollout, answering, calling
from support.frontend import in_this_process
from support.histories import say
from support.pausing import code_of
from support.processes import events_of, eventually
from support.stores import sql
from tokenkeep_frontend.episodes.sql.store import SqlStore

REFUSED = 410, "episode_limit"


def asked_for(engine):
    return engine.requests[0]["sampling_params"]["max_new_tokens"]


def limit_of(rollout):
    return rollout.http.get(rollout.url).json()["limit"]


@pytest.mark.parametrize("dialect", ROUTES)
def test_the_turn_after_the_last_is_refused_and_the_episode_says_why(rollout, dialect):
    rollout.put(limits={"turns": 2})
    history = rollout.turn(rollout.turn(HELLO, calling("a"), dialect), calling("b"), dialect)
    assert limit_of(rollout) is None
    response = rollout.send(history, dialect)
    assert (response.status_code, response.headers["x-should-retry"]) == (410, "false") and "turns" in response.text
    episode = rollout.finish(reward=0).json()
    assert (episode["limit"], episode["errors"][0]["code"], rollout.shape()) == ("turns", "episode_limit", [(2,)])


def test_the_last_turn_gets_the_tokens_that_are_left(rollout, engine, tokens):
    first = len(tokens(calling("a")))
    rollout.put(limits={"tokens": first + 2})
    history = rollout.turn(HELLO, calling("a"))
    assert asked_for(engine) == first + 2
    rollout.sample(history, tokens("one two three")[0], end="length", n=2, min_tokens=5, max_tokens=9)
    assert (asked_for(engine), engine.requests[0]["sampling_params"]["min_new_tokens"]) == (1, 1)
    assert limit_of(rollout) == "tokens" and code_of(rollout.send(history)) == REFUSED


@pytest.mark.parametrize("words", [200, 20_000])
def test_the_context_bounds_a_prompt_and_its_output(rollout, engine, words):
    rollout.put(limits={"context": 60})
    rollout.sample(HELLO, answering("Hi."), tools=[], max_tokens=1000)
    assert len(engine.requests[0]["input_ids"]) + asked_for(engine) == 60
    assert code_of(rollout.send([say("user", "word " * words)])) == REFUSED and limit_of(rollout) == "context"


def test_each_choice_is_a_turn_and_a_failed_call_is_none(rollout, engine, tokens):
    rollout.put(limits={"turns": 2})
    assert code_of(rollout.send(HELLO, n=3)) == REFUSED
    engine.play(Script(tokens("one"), "cut"))
    assert rollout.send(HELLO, n=2).status_code == 502
    rollout.sample(HELLO, answering("Hi."), n=2)


def test_a_retry_of_the_last_turn_gets_its_reply(rollout):
    rollout.put(limits={"turns": 1})
    first = rollout.sample(HELLO, answering("Hi."))
    assert rollout.send(HELLO, headers={"x-stainless-retry-count": "1"}).text == first.text


@pytest.mark.parametrize("limits", [{"turns": 3}, {"tokens": 6}])
def test_calls_at_once_on_two_servers_run_side_by_side_and_never_pass_a_limit(rollout, store, engine, tokens, limits):
    rollout.put(limits=limits, sampling={"max_tokens": 2})
    engine.play(script := Script(tokens("one two three")[:2], "length", gate=threading.Event()))
    with in_this_process(engine, store) as (other, _), ThreadPoolExecutor(8) as pool:
        senders = [rollout, Rollout(other, engine, tokens, rollout.id)] * 4
        replies = [pool.submit(each.send, HELLO, stream=True) for each in senders]
        eventually(lambda: engine.running == 3)
        script.gate.set()
        assert sorted(reply.result().status_code for reply in replies) == [200] * 3 + [410] * 5


@pytest.mark.parametrize("limits", [{"turns": 0}, {"tokens": 1.5}, {"context": 10**30}, {"seconds": 1}, 3])
def test_a_bad_limit_is_named(rollout, limits):
    response = rollout.put(limits=limits)
    assert response.status_code == 400 and "limits" in response.text


def test_calls_without_max_tokens_run_side_by_side_under_a_limit_far_above_the_context(rollout, engine, tokens):
    rollout.put(limits={"tokens": 10**6})
    engine.play(script := Script(tokens(answering("Hi.")), gate=threading.Event()))
    with rollout.stream(HELLO, "chat"), rollout.stream(HELLO, "chat"):
        assert engine.running == 2
        script.gate.set()


def test_calls_wait_in_their_order_and_so_does_a_retry_that_will_generate(rollout, store, engine, tokens):
    rollout.put(limits={"tokens": 10})
    ids, retry = tokens("one two three")[:2], {"x-stainless-retry-count": "1"}
    rollout.sample(HELLO, ids[0], end="length", prompt_logprobs=0)
    engine.play(script := Script(ids, "length", gate=threading.Event()), Script(ids, "length"))
    query = "SELECT 1 FROM calls JOIN episodes ON key = episode WHERE episodes.id = :id"
    with ThreadPoolExecutor() as pool:
        calls = {"max_tokens": 2, "stream": True}, {"prompt_logprobs": 0, "headers": retry}, {"max_tokens": 2}
        for count, fields in enumerate(calls, 2):
            pool.submit(rollout.send, HELLO, **fields)
            eventually(lambda count=count: len(sql(store, query, id=rollout.id)) == count)
        script.gate.set()
    assert [request["sampling_params"]["max_new_tokens"] for request in engine.requests] == [2, 7, 2]


@pytest.mark.parametrize("limits", [{"turns": 1}, {"tokens": 2}])
def test_a_call_that_was_taken_for_dead_does_not_pass_a_limit(rollout, store, engine, tokens, limits):
    rollout.put(limits=limits)
    ids = tokens("one two three")[:2]
    engine.play(slow := Script(ids, "length", gate=threading.Event()))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(rollout.send, HELLO, stream=True)
        eventually(lambda: engine.requests)
        sql(store, "UPDATE calls SET worker = 'one that is silent'")
        rollout.sample(HELLO, ids[0], end="length")
        slow.gate.set()
        assert events_of(first.result().text)[-1]["error"]["code"] == "episode_limit"
    assert rollout.shape() == [(1,)] and limit_of(rollout) in limits


def test_a_call_that_is_hung_up_on_while_it_begins_holds_up_no_other(rollout, store, engine, tokens, monkeypatch):
    begin, released, begun = SqlStore.begin, threading.Event(), threading.Event()

    def slow_begin(*arguments, **options):
        released.wait(10)
        try:
            return Context().run(begin, *arguments, **options)  # as if its statements had been sent already
        finally:
            begun.set()

    rollout.put(limits={"turns": 1})
    monkeypatch.setattr(SqlStore, "begin", slow_begin)
    with in_this_process(engine, store) as (other, _):
        with pytest.raises(httpx.ReadTimeout):
            other.post(rollout.url + ROUTES["chat"], json={"messages": HELLO}, timeout=0.2)
        time.sleep(0.3)  # the store is told of its end first
        released.set()
        begun.wait(10)
        engine.play(Script(tokens(answering("Hi."))))
        assert other.post(rollout.url + ROUTES["chat"], json={"messages": HELLO}, timeout=10).is_success
