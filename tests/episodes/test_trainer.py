"""The trainer's routes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from support.engine import Script, alternatives
from support.episodes import HELLO, ROUTES, answering, calling
from support.processes import eventually, run, serving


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


@pytest.mark.parametrize("dialect", ROUTES)
@pytest.mark.parametrize(("asked", "sent"), [(20, 20), (32000, 50)])
def test_the_trainers_sampling_wins_and_its_max_tokens_is_a_ceiling(rollout, engine, dialect, asked, sent):
    rollout.put(sampling={"temperature": 0.9, "seed": 7, "max_tokens": 50}).raise_for_status()
    rollout.sample(HELLO, answering("Hi."), dialect, temperature=0, top_p=0.5, max_tokens=asked)
    given = engine.requests[0]["sampling_params"]
    assert [given[key] for key in ("temperature", "sampling_seed", "top_p", "max_new_tokens")] == [0.9, 7, 0.5, sent]


@pytest.mark.parametrize("sampling", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"thinking": False}}])
def test_the_trainer_switches_thinking_whatever_the_harness_says(rollout, tokens, sampling):
    rollout.put(sampling=sampling).raise_for_status()
    rollout.sample(HELLO, "Hi.<|im_end|>", enable_thinking=True, reasoning_effort="high")
    assert tokens("</think>")[0] in rollout.generations[0][0]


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
    engine.play(Script(tokens("one two"), "hang"))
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


def test_a_removed_episodes_id_starts_afresh(rollout):
    history = rollout.turn(HELLO, calling("a"))
    assert [rollout.http.delete(rollout.url).status_code for _ in range(2)] == [200, 404]
    rollout.generations = []
    rollout.turn(history, answering("Done."))
    assert rollout.shape() == [(1,)]


def test_a_reader_who_removes_each_page_misses_none(keeping):
    names = [f"zz{n}" for n in range(5)]
    for name in names:
        keeping.http.put(f"/episodes/{name}")
    page, seen = {"last_id": "zz", "has_more": True}, []
    while page["has_more"]:
        page = keeping.http.get("/episodes", params={"after": page["last_id"], "limit": 2}).json()
        seen += [keeping.http.delete(f"/episodes/{each['id']}").json()["id"] for each in page["data"]]
    assert seen == names


@pytest.mark.parametrize("query", ["limit=0", "limit=many", "status=open"])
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


def test_each_key_opens_its_own_routes_alone(engine, tokens, tmp_path):
    engine.play(Script(tokens(answering("Hi."))))
    with serving(
        "--backend", engine.url, "--episodes", tmp_path / "store", "--api-key", "h", "--trainer-key", "t"
    ) as server:

        def statuses(key):
            routes = [
                ("PUT", "/a"),
                ("POST", "/a/v1/chat/completions"),
                ("GET", "/a"),
                ("GET", ""),
                ("POST", "/a/finish"),
                ("DELETE", "/a"),
            ]
            send = partial(server.http.request, headers={"authorization": f"Bearer {key}"})
            return [
                send(method, f"/episodes{path}", json={"messages": HELLO} if "v1" in path else {}).status_code
                for method, path in routes
            ]

        assert statuses("h") == [401, 200, 401, 401, 401, 401]
        assert statuses("t") == [200, 401, 200, 200, 200, 200]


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
