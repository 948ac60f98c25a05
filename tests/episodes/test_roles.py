"""What each sample was for, and the errors that an episode's calls got."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import pytest
from safetensors import safe_open

from support.engine import Engine, Script
from support.episodes import HELLO, ROUTES, Rollout, answering, calling
from support.frontend import in_this_process
from support.histories import say
from support.processes import eventually, free_port, run, serving
from support.stores import sql
from tokenkeep_frontend.engines.service import Service

NEXT = say("user", "And now?")


def roles(rollout):
    return [each["role"] for each in rollout.samples()]


def trained_turns(sample):
    return [sample["loss_mask"][turn["tokens"][0]] for turn in sample["turns"]]


@pytest.mark.parametrize(
    "header", ["x-claude-code-agent-id", "x-parent-session-id", "x-codex-parent-thread-id", "x-tokenkeep-agent"]
)
def test_a_header_names_a_subagent(rollout, header):
    rollout.sample(HELLO, calling("a"), headers={header: ""})
    history = rollout.turn([NEXT], answering("Ok."), "messages", tools=[], headers={header: "thé".encode()})
    rollout.sample([*history, NEXT], answering("No."), tools=[])
    assert [(each["role"], each["agent"]) for each in rollout.samples()] == [("main", None), ("subagent", "thé")]


def test_a_reply_is_discarded_once_the_harness_goes_on_from_another(rollout):
    history = rollout.turn(HELLO, calling("a"))
    attempts = [rollout.turn(history, calling(cmd)) for cmd in "bcd"]
    assert roles(rollout) == ["main"] * 3
    assert list(map(trained_turns, rollout.samples())) == [[1, 1], [0, 1], [0, 1]]
    rollout.sample(attempts[1], answering("Done."))
    samples = rollout.samples()
    assert roles(rollout) == ["discarded", "main", "discarded"]
    assert list(map(trained_turns, samples)) == [[0, 1], [1, 1, 1], [0, 1]]
    assert [each["branch"] and each["branch"]["sample"] for each in samples] == [None, 0, 0]


@pytest.mark.parametrize(("text", "role"), [("", "discarded"), ("Hm.", "main")])
def test_an_empty_reply_is_discarded_if_the_harness_asks_again_with_a_nudge(rollout, text, role):
    history = rollout.turn(HELLO, calling("a"))
    rollout.sample(history, answering(text))
    assert roles(rollout) == ["main"]
    rollout.sample([*history, say("user", "Say something.")], answering("Done."))
    assert roles(rollout) == [role, "main"]


def test_an_unrelated_request_discards_no_empty_reply(rollout):
    rollout.sample(HELLO, answering(""))
    rollout.sample([NEXT], answering("No."))
    assert roles(rollout) == ["main", "main"]
    rollout.sample([*HELLO, say("user", "Say something.")], answering("Hi."))
    assert roles(rollout) == ["discarded", "main", "main"]


def test_a_reply_stays_discarded_when_a_side_call_repeats_its_twin(rollout):
    _, kept = (rollout.turn(HELLO, calling("a")) for _ in range(2))
    history = rollout.turn(kept, answering("Done."))
    rollout.sample([*history, say("user", "A title?")], answering("Tea"), tools=[])
    assert roles(rollout) == ["discarded", "main", "side"]


def test_of_twins_each_agent_continues_its_own(rollout):
    agents = [{}, {"x-tokenkeep-agent": "a"}, {"x-tokenkeep-agent": "b"}]
    histories = [rollout.turn(HELLO, answering("Ok."), headers=headers) for headers in agents]
    for history, headers in zip(histories, agents, strict=True):
        rollout.sample([*history, NEXT], answering("Done."), headers=headers)
    assert [(each["agent"], len(each["turns"])) for each in rollout.samples()] == [(None, 2), ("a", 2), ("b", 2)]


def test_to_go_on_in_a_branch_is_to_go_on(rollout):
    rollout.put(keep_reasoning=False)
    _, kept = (rollout.turn(HELLO, answering(text)) for text in ("No.", "Yes."))
    rollout.sample([*kept, NEXT], answering("Done."))
    assert roles(rollout) == ["discarded", "main", "main"]


def test_a_branch_names_the_sample_that_it_left(rollout):
    rollout.sample([NEXT], answering("Hi."))
    history = rollout.turn(HELLO, calling("a"))
    for text in "ab":
        rollout.sample([*history, say("user", text)], answering("Done."))
    assert [each["branch"] and each["branch"]["sample"] for each in rollout.samples()] == [None, None, 1]
    assert roles(rollout) == ["main"] * 3


def test_one_turn_without_tools_is_a_side_call_only_beside_a_turn_with_them(rollout):
    rollout.sample([say("user", "A title?")], answering("Tea"), tools=[])
    rollout.sample([*rollout.turn([NEXT], answering("Hi."), tools=[]), NEXT], answering("No."), tools=[])
    assert roles(rollout) == ["main", "main"]
    rollout.sample(HELLO, answering("Hi."))
    assert roles(rollout) == ["side", "main", "main"]


def errors(rollout):
    return [(each["status"], each["code"]) for each in rollout.http.get(rollout.url).json()["errors"]]


@pytest.mark.parametrize("dialect", ROUTES)
def test_a_refused_first_call_opens_the_episode_with_its_error(rollout, dialect):
    message = rollout.send(HELLO, dialect, temperature=-1).json()["error"]["message"]
    (error,) = rollout.finish().json()["errors"]
    (listed,) = [each for each in rollout.http.get("/episodes?limit=1000").json()["data"] if each["id"] == rollout.id]
    assert error == {"status": 400, "code": "invalid_request", "message": message, "time": error["time"]}
    assert error["time"] == pytest.approx(listed["created"], abs=60)


@pytest.mark.parametrize("dialect", ROUTES)
def test_a_stream_that_fails_midway_has_its_error_stored_before_the_harness_has_it(rollout, engine, store, dialect):
    engine.play(script := Script(rollout.tokens("one two three"), "abort", gate=threading.Event()))
    with rollout.stream(HELLO, dialect) as response:
        script.gate.set()
        lines = response.iter_lines()
        next(line for line in lines if "aborted" in line)
        query = "SELECT errors.status FROM errors JOIN episodes ON key = episode WHERE id = :id"
        assert response.status_code == 200 and sql(store, query, id=rollout.id) == [(503,)]
    assert errors(rollout) == [(503, "engine_aborted")]


def test_only_the_latest_are_kept(rollout):
    sent = [rollout.send(HELLO, stop_token_ids=[10**7 + number]).json()["error"]["message"] for number in range(25)]
    assert [each["message"] for each in rollout.http.get(rollout.url).json()["errors"]] == sent[-20:]


def test_an_episode_that_has_ended_takes_no_more(rollout):
    rollout.put()
    finished = rollout.finish().json()
    assert [rollout.send(HELLO, temperature=value).status_code for value in (1, -1)] == [410, 400]
    assert rollout.http.get(rollout.url).json() == finished
    rollout.http.delete(rollout.url)
    rollout.send(HELLO, temperature=-1)
    assert rollout.http.get(rollout.url).status_code == 404


def test_a_401_a_404_and_a_429_open_nothing_and_a_401_is_never_kept(folder, tokens, own_store):
    flags = ["--episodes", own_store, "--max-requests", "1", "--api-key", "harness"]
    with Engine(folder) as engine, ThreadPoolExecutor() as pool:
        engine.adapters = ["poet"]
        with serving("--backend", engine.url, *flags) as server:
            unopened, opened, busy = (Rollout(server.http, engine, tokens) for _ in range(3))
            key = {"authorization": "Bearer harness"}
            opened.put()
            for each in unopened, opened:
                assert each.send(HELLO, headers={"authorization": "Bearer other"}).status_code == 401
                assert each.send(HELLO, headers=key, model="potter").status_code == 404
            engine.play(slow := Script(tokens("one two<|im_end|>"), gate=threading.Event()))
            waiting = pool.submit(busy.send, HELLO, headers=key, stream=True)
            eventually(lambda: engine.requests)
            statuses = [each.send(HELLO, headers=key).status_code for each in (unopened, opened)]
            slow.gate.set()
            waiting.result()
            assert statuses == [429, 429] and server.http.get(unopened.url).status_code == 404
            assert errors(opened) == [(404, "model_not_found"), (429, "too_many_requests")]


def test_a_404_opens_nothing_though_its_call_came_before_the_engine(folder, tokens, own_store):
    late = Engine(folder, free_port())
    late.adapters = ["poet"]
    with ExitStack() as stack, in_this_process(late, own_store, model=str(folder)) as (http, _):
        rollout, waits, wait = Rollout(http, late, tokens), threading.Event(), Service.wait_until_ready
        stack.enter_context(patch.object(Service, "wait_until_ready", lambda service: waits.set() or wait(service)))
        sent = stack.enter_context(ThreadPoolExecutor()).submit(rollout.send, HELLO, model="potter")
        assert waits.wait(60)
        stack.enter_context(late)
        assert sent.result().status_code == http.get(rollout.url).status_code == 404


def test_roles_and_errors_go_wherever_a_sample_does_and_stay_text(engine, tokens, own_store, tmp_path):
    store, agent = own_store, "<img src=x>[red]\x9b2J"
    with in_this_process(engine, store) as (http, _):
        rollout = Rollout(http, engine, tokens, "one")
        rollout.sample(HELLO, calling("a"))
        rollout.sample([NEXT], answering("Ok."), headers={"x-tokenkeep-agent": agent.encode()})
        rollout.send([say("user", [{"type": "<script>"}])])
        (tmp_path / "tensors").write_bytes(http.get(rollout.url, params={"format": "safetensors"}).content)
        (error,) = http.get(rollout.url).json()["errors"]
    with safe_open(tmp_path / "tensors", "np") as file:
        described = json.loads(file.metadata()["episode"])
    assert [(each["role"], each["agent"]) for each in described["samples"]] == [("main", None), ("subagent", agent)]
    assert described["errors"] == [error] and "<script>" in error["message"]

    run("episodes", store, "--export", tmp_path / "rows")
    rows = list(map(json.loads, (tmp_path / "rows").read_text().split("\n")[:-1]))
    assert [(row["role"], row["agent"]) for row in rows] == [("main", ""), ("subagent", agent)]
    assert json.loads(rows[0]["tokenkeep"])["errors"] == [error]
    assert "one/1, subagent <img src=x>[red]\\x9b2J" in run("inspect", tmp_path / "rows", "--sample", "one/1").stdout

    listed = json.loads(run("episodes", store, "--json").stdout)
    assert (listed["roles"], listed["agents"], listed["errors"]) == ({"main": 1, "subagent": 1}, [agent], [error])
    assert "1 invalid_request" in run("episodes", store).stdout

    shown = run("inspect", store, "--html", tmp_path / "page").stdout
    page = (tmp_path / "page").read_text()
    assert "subagent <img src=x>[red]\\x9b2J" in shown and error["message"] in shown
    assert "subagent &lt;img" in page and "&lt;script" in page and "\x9b" not in page
