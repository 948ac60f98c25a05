"""What an episode costs grows no faster than its requests do. The work is counted, and not timed."""

import json
import sqlite3
from contextlib import closing

import pytest
from safetensors import safe_open

from support.engine import Engine, Script
from support.episodes import HELLO, Rollout, answering, calling
from support.frontend import in_this_process
from support.histories import TOOLS, call, say
from support.processes import serving
from tokenkeep_frontend.episodes import digests


def test_two_hundred_turns_take_about_as_much_disk_as_their_sample(folder, tokens, tmp_path):
    with Engine(folder) as engine:
        engine.context = 10**6
        with serving("--backend", engine.url, "--episodes", tmp_path / "store") as server:
            rollout, history = Rollout(server.http, engine, tokens), HELLO
            for number in range(200):
                history = rollout.turn(history, calling(number))
                history[-1]["content"] = " ".join(map(str, range(number, number + 40)))
            sample = server.http.get(rollout.url)
            server.process.terminate()
            server.process.wait()
    assert len(sample.json()["samples"][0]["turns"]) == 200
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.5 * len(sample.content)


@pytest.mark.sqlite
def test_choices_share_their_prompt_on_the_disk(rollout, store):
    def size():
        with closing(sqlite3.connect(store)) as connection:
            (pages,), (free,) = (connection.execute(f"PRAGMA {name}_count").fetchone() for name in ("page", "freelist"))
            return (pages - free) * connection.execute("PRAGMA page_size").fetchone()[0]

    before, variables = size(), {"notes": "x" * 100_000}
    bias = dict.fromkeys(map(str, range(200)), 0.123456789)
    rollout.sample([say("user", "é" * 300)], answering("Hi."), n=100, chat_template_kwargs=variables, logit_bias=bias)
    assert len(rollout.samples()) == 100 and size() - before < 300_000


@pytest.fixture
def watched(engine, tokens, tmp_path, monkeypatch):
    """A rollout, the queries that its server has made, and the sizes of what they read."""
    queries, sizes, connect = [], [], sqlite3.connect

    def note(cursor, row):
        if cursor.description[0][0] != "control":  # that is read by the clock
            sizes.append(len(repr(row)))
        return row

    def watching(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(queries.append)
        connection.row_factory = note
        return connection

    monkeypatch.setattr(sqlite3, "connect", watching)
    with in_this_process(engine, tmp_path / "store") as (http, _):
        yield Rollout(http, engine, tokens), queries, sizes


@pytest.mark.parametrize("keep_reasoning", [False, True])
def test_no_query_of_a_turn_walks_a_table(watched, tmp_path, keep_reasoning):
    """So a turn's cost cannot grow with the store."""
    rollout, queries, _ = watched
    rollout.put(keep_reasoning=keep_reasoning)
    queries.clear()
    history = rollout.turn(HELLO, calling("a"), headers={"idempotency-key": "a"})
    history[1]["tool_calls"][0]["function"]["name"] = "wait"
    history += [say("assistant", "", tool_calls=[call(f"call_{'0' * 24}", "{}")]), say("user", "Go on")]
    for count in "0", "1":
        response = rollout.sample(history, calling("b"), "responses", headers={"x-stainless-retry-count": count})
    rollout.sample(HELLO, answering("Done."), "responses", previous_response_id=response.json()["id"])
    rollout.sample(
        [], answering("No."), "responses", input=[*HELLO, {"id": response.json()["output"][0]["id"]}, *HELLO]
    )
    rollout.send(HELLO, temperature=-1)
    rollout.finish()
    rollout.http.delete(rollout.url)
    with closing(sqlite3.connect(tmp_path / "store")) as connection:
        plans = [
            connection.execute(f"EXPLAIN QUERY PLAN {query}").fetchall() for query in set(queries) if "WHERE" in query
        ]
    walked = {step[-1].split()[1] for plan in plans for step in plan if step[-1].startswith("SCAN")}
    assert len(plans) > 30 and walked <= {"CONSTANT", "lineage", "json_each", "run"}


@pytest.mark.parametrize("clock", ["system", "tools"])
def test_an_episode_that_branches_on_every_turn_reads_none_of_its_earlier_turns(watched, clock):
    (rollout, queries, sizes), history, costs = watched, HELLO, []
    for number in range(10, 40):
        system = say("system", str(number) if clock == "system" else "Go.")
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": str(number)}}]
        queries.clear(), sizes.clear()
        history = rollout.turn([system, *history], answering("a"), tools=tools if clock == "tools" else [])[1:]
        costs.append((sum("FROM turns" in query for query in queries), sum(sizes)))
        history.append(say("user", "b"))
    assert len(rollout.samples()) == 30 and costs[-1][0] <= 6 and costs[-1][1] < 1.2 * costs[10][1]


def test_the_tools_are_digested_once(watched, monkeypatch):
    (rollout, *_), history, digested = watched, HELLO, []
    monkeypatch.setattr(
        digests, "digest_of", lambda value, real=digests.digest_of: digested.append(value) or real(value)
    )
    for number in range(3):
        history = rollout.turn(history, calling(number))
    assert digested.count(TOOLS) == 1


def test_tensors_describe_each_turn_once(rollout, engine, tokens, tmp_path):
    history = HELLO
    for number in range(6):
        engine.play(Script(tokens(answering("a"))), Script(tokens(answering("b"))))
        choices = rollout.send(history, n=2).json()["choices"]
        history = [*history, choices[number // 2 % 2]["message"], say("user", "More")]
    (tmp_path / "file").write_bytes(rollout.http.get(rollout.url, params={"format": "safetensors"}).content)
    with safe_open(tmp_path / "file", "np") as file:
        described = json.loads(file.metadata()["episode"])["samples"]

    def turns_of(sample):
        shared = sample["shared"]
        return (turns_of(described[shared["sample"]])[: shared["turns"]] if shared else []) + sample["turns"]

    assert list(map(turns_of, described)) == [
        sample["turns"] for sample in rollout.http.get(rollout.url).json()["samples"]
    ]
    assert sum(len(sample["turns"]) for sample in described) == 12
