"""The trainer's routes."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.engine import Script, alternatives
from support.episodes import HELLO, ROUTES, answering, calling
from support.processes import eventually, run
from support.stores import sql


def error_of(response):
    return response.status_code, response.json()["error"]["message"]


def test_a_turns_ranges_count_in_its_sample(rollout):
    history = rollout.turn(HELLO, calling("a"))
    own = rollout.sample(history, calling("b").replace("run", "fly"), return_token_ids=True).json()["choices"][0]
    ((_, turn),) = (sample["turns"] for sample in rollout.samples())
    start = len(rollout.generations[1][0])

    def moved(ranges):
        return [each | {"tokens": [start + n for n in each["tokens"]]} for each in ranges]

    assert turn == {
        "tokens": [start, start + len(own["token_ids"])],
        "finish_reason": "tool_calls",
        "sampling": turn["sampling"],
        "warnings": own["tokenkeep"]["warnings"],
        "spans": moved(own["tokenkeep"]["spans"]),
        "weight_versions": moved(own["tokenkeep"]["weight_versions"]),
    }
    assert turn["warnings"][0]["code"] == "unknown_tool"


def test_alternatives_are_aligned_with_the_tokens(rollout):
    rollout.put(columns={"top_logprobs": 2})
    rollout.turn(rollout.turn(HELLO, calling("a")), answering("Done."), logprobs=True, top_logprobs=4)
    (sample,) = rollout.samples()
    wanted = [[] for _ in sample["input_ids"]]
    for prompt, ids in rollout.generations:
        wanted[len(prompt) : len(prompt + ids)] = [alternatives(*each, 2) for each in enumerate(ids)]
    assert sample["top_logprobs"] == [[each[0] for each in row] for row in wanted]
    assert sample["top_token_ids"] == [[each[1] for each in row] for row in wanted]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sampling": {"temperature": -1}}, "sampling.temperature: "),
        ({"sampling": {"temprature": 1}}, "sampling.temprature: "),
        ({"sampling": {"logit_bias": {"a": 1}}}, "sampling.logit_bias: "),
        ({"sampling": {"stop_token_ids": [10**8]}}, "sampling.stop_token_ids: "),
        ({"sampling": {"chat_template_kwargs": {"messages": 1}}}, "sampling.chat_template_kwargs.messages: "),
        ({"sampling": []}, "sampling: "),
        ({"columns": {"top_logprobs": 1000}}, "columns.top_logprobs: "),
        ({"columns": {"hidden_states": True}}, "hidden_states"),
        ({"columns": {"routed_experts": True}}, "columns.routed_experts: "),
        ({"columns": {"sampling_mask": True}, "sampling": {"temperature": 1}}, "needs a top_k"),
        ({"keep_reasoning": "maybe"}, "keep_reasoning: "),
        ({"temperature": 1}, "temperature"),
    ],
)
def test_a_bad_setting_is_named_and_opens_nothing(rollout, settings, words):
    status, message = error_of(rollout.put(**settings))
    assert status == 400 and words in message and rollout.http.get(rollout.url).status_code == 404


def test_settings_can_change_until_there_is_a_turn(rollout):
    assert [rollout.put(sampling={"top_k": k}).status_code for k in (1, 2)] == [200, 200]
    rollout.sample(HELLO, answering("Hi."))
    assert [rollout.put(sampling={"top_k": k}).status_code for k in (1, 2)] == [409, 200]
    assert rollout.shape() == [(1,)]


def test_the_id_of_a_finished_episode_is_not_opened_again(rollout):
    rollout.put()
    rollout.finish()
    assert rollout.put().status_code == 409


def test_finishing_can_be_repeated_and_keeps_what_it_does_not_give(rollout):
    rollout.put(metadata={"task": 7})
    rollout.put()
    rollout.sample(HELLO, answering("Hi."))
    wanted = {"id": rollout.id, "status": "finished", "reward": 0, "metadata": {"task": 7, "passed": False}}
    wanted |= {"settings": rollout.http.get(rollout.url).json()["settings"], "errors": []}
    wanted |= {"group": None, "rewards": {}, "limit": None}
    assert rollout.finish(reward=0, metadata={"passed": False}).json() == wanted | {"samples": rollout.samples()}
    assert rollout.http.post(f"{rollout.url}/finish").json() == wanted | {"samples": rollout.samples()}
    assert rollout.finish(reward=2).json()["reward"] == 2


@pytest.mark.parametrize("fields", [{"reward": "high"}, {"reward": "nan"}, {"reward": [1]}, {"score": 1}])
def test_a_bad_finish_is_named_and_finishes_nothing(rollout, fields):
    rollout.put()
    status, message = error_of(rollout.finish(**fields))
    assert status == 400 and next(iter(fields)) in message and rollout.http.get(rollout.url).json()["status"] == "open"


@pytest.mark.parametrize("dialect", ROUTES)
def test_a_late_call_is_gone(rollout, dialect):
    rollout.put()
    rollout.finish()
    assert error_of(rollout.send(HELLO, dialect)) == (410, "this episode is finished, or was removed")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("method", ["POST", "DELETE"])
def test_calls_in_flight_end_with_their_episode(rollout, engine, tokens, stream, method):
    engine.play(Script(tokens("one two"), "abort", gate=threading.Event()))
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(rollout.send, HELLO, stream=stream) for _ in range(2)]
        eventually(lambda: len(engine.requests) == 2)
        ended = rollout.http.request(method, rollout.url + "/finish" * (method == "POST")).json()
        assert all("episode_finished" in each.result().text for each in calls)
    eventually(lambda: engine.running == 0)
    assert ended.get("samples", []) == []


def test_requests_of_one_episode_run_side_by_side_and_samples_are_in_the_order_that_they_began(rollout, engine, tokens):
    slow, quick = Script(tokens("one two<|im_end|>"), gate=threading.Event()), Script(tokens("three<|im_end|>"))
    engine.play(slow, quick)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(rollout.send, HELLO, stream=True)
        eventually(lambda: engine.requests)
        rollout.send(HELLO).raise_for_status()
        slow.gate.set()
        first.result()
    rollout.generations = [(engine.requests[0]["input_ids"], script.ids) for script in (slow, quick)]
    assert rollout.shape() == [(1,), (1, "resampled", 1)]
    assert rollout.samples()[0]["input_ids"][-len(slow.ids) :] == slow.ids


@pytest.mark.parametrize("is_finished", [False, True])
def test_only_the_trainer_opens_a_removed_episodes_id_again(rollout, is_finished):
    history = rollout.turn(HELLO, calling("a"))
    if is_finished:
        rollout.finish()
    assert [rollout.http.delete(rollout.url).status_code for _ in range(2)] == [200, 404]
    counted = rollout.http.post(f"{rollout.url}/v1/responses/input_tokens", json={"input": "Hello"})
    assert [each.status_code for each in (rollout.send(history), counted, rollout.finish())] == [410, 410, 404]
    rollout.put()
    rollout.generations = []
    rollout.turn(history, answering("Done."))
    assert rollout.shape() == [(1,)]


def test_a_removed_episodes_id_is_free_after_a_day(rollout, store):
    rollout.put()
    rollout.http.delete(rollout.url)
    sql(store, "UPDATE removed SET at = at - 24 * 3600 WHERE id = :id", id=rollout.id)
    rollout.turn(HELLO, answering("Hi."))
    assert rollout.shape() == [(1,)]


def test_a_call_that_was_still_arriving_does_not_land_in_the_next_episode_of_its_id(rollout, keeping, engine, tokens):
    engine.play(Script(tokens(answering("Hi."))))
    rollout.put()
    body = json.dumps({"messages": HELLO}).encode()
    head = f"POST {rollout.url}/v1/chat/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", keeping.http.base_url.port)) as late:
        late.sendall(f"{head}expect: 100-continue\r\n\r\n".encode())
        assert b" 100 " in late.recv(1000)
        rollout.http.delete(rollout.url)
        rollout.put()
        late.sendall(body)
        assert b" 410 " in late.recv(1000)
    assert rollout.samples() == [] and engine.requests == []


def test_an_episode_tells_its_settings_as_they_can_be_put(rollout):
    rollout.put(sampling={"top_k": 3}, columns={"top_logprobs": 2})
    rollout.turn(HELLO, answering("Hi."))
    settings = rollout.http.get(rollout.url).json()["settings"]
    columns = {"top_logprobs": 2, "routed_experts": False, "sampling_mask": False}
    assert settings == {
        "sampling": {"top_k": 3},
        "columns": columns,
        "keep_reasoning": True,
        "group": None,
        "limits": {},
    }
    assert rollout.put(**settings).status_code == 200


def test_a_reader_who_removes_each_page_misses_none(keeping):
    names = [f"zz{n}" for n in range(5)]
    for name in names:
        keeping.http.put(f"/episodes/{name}")
    page, seen = {"last_id": "zz", "has_more": True}, []
    while page["has_more"]:
        page = keeping.http.get("/episodes", params={"after": page["last_id"], "limit": 2}).json()
        seen += [keeping.http.delete(f"/episodes/{each['id']}").json()["id"] for each in page["data"]]
    assert seen == names


@pytest.mark.parametrize(
    "query", ["limit=0", "limit=many", "status=done", "sort=id", "cursor=-1", "wait=1", "cursor=0&after=a", "group=%00"]
)
def test_a_bad_query_is_named(keeping, query):
    status, message = error_of(keeping.http.get(f"/episodes?{query}"))
    assert status == 400 and query.partition("=")[0] in message


@pytest.mark.parametrize("name", ["a b", "é", "a" * 129, "a%0A"])
def test_a_bad_id_is_refused(keeping, name):
    responses = [
        keeping.http.put(f"/episodes/{name}"),
        keeping.post(f"/episodes/{name}/v1/chat/completions", messages=HELLO),
    ]
    assert all(status == 400 and "ID" in message for status, message in map(error_of, responses))


def test_a_server_without_a_store_names_the_flag(server):
    assert "--episodes" in server.post("/episodes/a/v1/chat/completions", messages=HELLO).text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--trainer-key", "t"], "need --episodes"),
        (["--episode-ttl", "5"], "need --episodes"),
        (["--episodes", "store", "--trainer-key", "k", "--api-key", "k"], "must differ"),
        (["--episodes", "store", "--replay", "."], "--episodes"),
        (["--episodes", "missing/store"], "cannot open missing/store"),
    ],
)
def test_flags_that_cannot_work_are_refused(tmp_path, flags, words):
    result = run("serve", *flags, cwd=tmp_path)
    assert result.returncode == 2 and words in result.stderr
