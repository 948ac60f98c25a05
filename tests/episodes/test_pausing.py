"""A trainer pauses all generation, names the new weights, or aborts."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from support import models
from support.engine import Engine, Script, expert_rows
from support.episodes import HELLO, ROUTES, Rollout, answering, kept_of
from support.extras import extras_of
from support.frontend import in_this_process
from support.pausing import Held, code_of, versions_of
from support.processes import KEEP_ALL, add_up, eventually, free_port, run, serving
from support.stores import sql
from tokenkeep import Step
from tokenkeep_frontend.engines import aborting, gate
from tokenkeep_frontend.engines.base import Job, Prompt
from tokenkeep_frontend.engines.passage import Passage
from tokenkeep_frontend.engines.versions import Versions
from tokenkeep_frontend.server import follower, generating

TEXT = "one two tea 🍵 three"


@pytest.fixture(autouse=True)
def as_new(engine):
    engine.aborted.clear()
    engine.paths.clear()
    yield
    engine.version = engine.admin_key = None
    engine.abort_seconds = 0


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def start(engine, own_store):
    """Starts one more server on the store. It does not resume after the engine's own aborts."""
    with ExitStack() as stack:
        started = []

        def start():
            server = in_this_process(engine, own_store, resume_timeout=0, fast_encoder=False)
            started.append(stack.enter_context(server)[0])
            return started[-1]

        yield start
        if started:
            started[0].post("/abort_request", json={"abort_all": True})


@pytest.fixture
def held(engine, tokens):
    held = Held(tokens(answering(TEXT)), engine)
    yield held
    held.release()


def tell(http, route, **body):
    return http.post(route, json=body).raise_for_status().json()


def version_now(http, engine, tokens, **fields):
    engine.play(Script(tokens("one<|im_end|>"), version=engine.version or "default"))
    (choice,) = tell(http, "/v1/chat/completions", messages=HELLO, **KEEP_ALL, **fields)["choices"]
    ((version, _),) = versions_of(choice["tokenkeep"])
    return version, engine.requests[0].get("cache_salt")


@pytest.mark.parametrize("stream", [False, True])
def test_a_pause_on_one_server_empties_the_engine_and_every_reply_goes_on(start, engine, held, pool, tokens, stream):
    one, other = start(), start()
    rollouts = [Rollout(http, engine, tokens) for http in (one, other, other)]
    replies = [pool.submit(each.send, HELLO, api, stream=stream) for each, api in zip(rollouts, ROUTES, strict=True)]
    for version in "a", "b":
        held.wait_for(3)
        tell(one, "/pause_generation", mode="abort")
        assert held.sampling == 0
        assert other.get("/health").json() == {"status": "ok", "paused": True}
        assert not any(reply.done() for reply in replies)
        if version == "b":
            held.release()
        tell(other, "/continue_generation", weight_version=version)
    for rollout, reply, dialect in zip(rollouts, replies, ROUTES, strict=True):
        rollout.generations = [held.generation]
        assert kept_of(reply.result(), dialect)[0]["content"] == TEXT
        assert versions_of(rollout.samples()[0]["turns"][0]) == [("default", 1), ("a", 1), ("b", len(held.ids) - 2)]
    assert [request.get("cache_salt") for request in engine.requests] == [None] * 3 + ["a"] * 3 + ["b"] * 3


def test_a_pause_outlasts_its_server_and_new_requests_wait(engine, own_store, start, pool, tokens, caplog):
    with in_this_process(engine, own_store) as (first, _):
        tell(first, "/pause_generation")
    caplog.clear()
    http = start()
    reply = pool.submit(version_now, http, engine, tokens)
    eventually(lambda: http.get("/health").json()["paused"])
    tell(http, "/pause_generation")
    assert engine.requests == [] and not reply.done()
    assert caplog.text.count("Requests wait until POST /continue_generation") == 1
    tell(http, "/continue_generation")
    assert reply.result() == ("default", None)


def test_allow_partial_is_not_ended_by_a_pause(start, held, pool):
    http = start()
    reply = pool.submit(tell, http, "/v1/chat/completions", messages=HELLO, allow_partial=True, **KEEP_ALL)
    held.wait_for(1)
    tell(http, "/pause_generation")
    held.release()
    tell(http, "/continue_generation")
    assert reply.result()["choices"][0]["token_ids"] == held.ids


def test_the_engines_own_abort_is_still_an_error(start, engine, tokens):
    engine.play(Script(tokens("one"), "abort"))
    assert code_of(start().post("/v1/chat/completions", json={"messages": HELLO})) == (503, "engine_aborted")


def test_a_stream_under_a_grammar_is_let_finish_and_a_whole_reply_starts_again(start, engine, held, pool):
    http, body = start(), {"messages": HELLO, "regex": ".*", **KEEP_ALL}
    whole = pool.submit(tell, http, "/v1/chat/completions", **body)
    with http.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as stream:
        held.wait_for(2)
        pausing = pool.submit(tell, http, "/pause_generation")
        eventually(lambda: engine.aborted and held.running == 1)
        assert not pausing.done()
        held.release()
        assert add_up(stream.read().decode())["ids"] == held.ids
    pausing.result()
    tell(http, "/continue_generation")
    assert whole.result()["choices"][0]["token_ids"] == held.ids
    assert [request["input_ids"] for request in engine.requests] == [held.generation[0]] * 3


def test_a_stream_under_a_grammar_delivers_nothing_that_it_samples_during_the_abort(model, tokens):
    delivered, jobs = [], []

    async def generate(job, sink):
        jobs.append(job)
        if len(jobs) == 1:
            assert sink.interrupt()
            sink.push(Step(tokens("one one")))
            sink.push(Step([], finish="abort"))
        else:
            sink.push(Step(tokens("two<|im_end|>"), finish="stop"))

    async def drain():
        pass

    listener = SimpleNamespace(deliver=lambda choice, delta: delivered.extend(delta.ids), drain=drain)
    generation = model.generation(messages=HELLO, regex=".*", stream=True, resumes=True)
    asyncio.run(generation.run(SimpleNamespace(generate=generate), listener))
    assert delivered == tokens("two<|im_end|>") and jobs[0].prompt.ids == jobs[1].prompt.ids


def test_a_stream_whose_abort_is_refused_is_hung_up_on_and_goes_on(start, engine, held, pool, tokens, monkeypatch):
    monkeypatch.setattr(aborting, "_SECONDS_AFTER_REFUSAL", 0)
    http, engine.admin_key = start(), "secret"
    rollout = Rollout(http, engine, tokens)
    tell(http, "/continue_generation", weight_version="a")
    reply = pool.submit(rollout.send, HELLO, stream=True, **KEEP_ALL)
    eventually(lambda: engine.events_sent)
    tell(http, "/pause_generation")
    held.wait_for(0)
    held.release()
    tell(http, "/continue_generation", weight_version="b")
    assert add_up(reply.result().text)["ids"] == held.ids
    rollout.generations = [held.generation]
    assert versions_of(rollout.samples()[0]["turns"][0]) == [("a", 1), ("b", len(held.ids) - 1)]


def test_a_pause_that_is_overtaken_does_not_say_that_the_engine_is_idle(start, held, pool):
    http = start()
    with http.stream("POST", "/v1/chat/completions", json={"messages": HELLO, "regex": ".*", "stream": True}):
        pausing = pool.submit(http.post, "/pause_generation")
        eventually(lambda: http.get("/health").json()["paused"])
        tell(http, "/continue_generation")
        assert code_of(pausing.result()) == (409, "not_paused")


def test_a_silent_worker_holds_up_a_pause_for_half_a_minute(start, own_store, pool):
    http = start()
    sql(own_store, "INSERT INTO workers VALUES ('dead', :now, '{}')")
    pausing = pool.submit(tell, http, "/pause_generation")
    eventually(lambda: http.get("/health").json()["paused"])
    assert not pausing.done()
    sql(own_store, "UPDATE workers SET seen = seen - 30 WHERE id = 'dead'")
    assert pausing.result()["success"]


def test_a_worker_that_was_silent_looks_for_a_pause_before_its_next_job(engine, own_store, tokens, monkeypatch):
    monkeypatch.setattr(follower.Follower, "_keep_reading", lambda self: asyncio.sleep(0))
    with in_this_process(engine, own_store) as (http, _):
        version_now(http, engine, tokens)
        sql(own_store, """UPDATE run SET control = '{"revision": 1, "paused": true}'""")
        for module in gate, follower:
            monkeypatch.setattr(module, "monotonic", lambda: time.monotonic() + 30)
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/chat/completions", json={"messages": HELLO}, timeout=0.3)
        eventually(lambda: http.get("/health").json()["paused"])
    assert len(engine.requests) == 1


def test_a_version_holds_across_restarts_until_the_engine_has_a_new_one(engine, own_store, start, tokens):
    engine.version = "v0"
    with in_this_process(engine, own_store) as (first, _):
        tell(first, "/continue_generation", weight_version=7)
    http = start()
    assert version_now(http, engine, tokens) == ("7", "7")
    assert version_now(http, engine, tokens, cache_salt="mine") == ("7", '["7","mine"]')
    engine.version = "v8"
    assert version_now(http, engine, tokens)[0] == "v8"
    eventually(lambda: version_now(http, engine, tokens) == ("v8", "v8"))
    engine.version = "v0"  # it was started again, with its first weights
    assert version_now(http, engine, tokens)[0] == "v0"


def test_a_version_without_a_pause_counts_from_then_on(start, held, pool):
    http = start()
    reply = pool.submit(tell, http, "/v1/chat/completions", messages=HELLO, **KEEP_ALL)
    held.wait_for(1)
    tell(http, "/continue_generation", weight_version="1")
    held.wait_for(1)
    tell(http, "/pause_generation")
    held.release()
    tell(http, "/continue_generation")
    assert versions_of(reply.result()["choices"][0]["tokenkeep"]) == [("default", 1), ("1", len(held.ids) - 1)]


@pytest.mark.parametrize("is_paused", [False, True])
def test_aborting_all_ends_every_call_with_its_tokens_so_far(engine, own_store, start, held, pool, tokens, is_paused):
    with in_this_process(engine, own_store) as (resuming, _):
        http, rollout = start(), Rollout(resuming, engine, tokens)
        replies = [
            pool.submit(rollout.send, HELLO, tools=[], **KEEP_ALL),
            pool.submit(http.post, "/v1/chat/completions", json={"messages": HELLO, "rid": "a", **KEEP_ALL}),
        ]
        held.wait_for(2)
        if is_paused:
            tell(http, "/pause_generation")
        tell(http, "/abort_request", abort_all=True)
        choices = [reply.result().json()["choices"][0] for reply in replies]
        assert [(each["finish_reason"], each["token_ids"]) for each in choices] == [("abort", held.ids[:1])] * 2
        assert len(engine.requests) == 2
        rollout.generations = [(held.generation[0], held.ids[:1])]
        assert rollout.samples()[0]["turns"][0]["finish_reason"] == "abort"
        tell(http, "/continue_generation")
        assert version_now(resuming, engine, tokens)[0] == "default"


def test_workers_all_pause_and_count_their_tokens_by_version(engine, own_store, held, pool):
    with serving("--backend", engine.url, "--episodes", own_store, "--workers", 2) as server:
        server.http.headers["connection"] = "close"  # so that any worker may take the next request
        eventually(lambda: len(sql(own_store, "SELECT id FROM workers")) == 2)
        replies = [pool.submit(server.choice, **KEEP_ALL) for _ in range(8)]
        held.wait_for(8)
        tell(server.http, "/pause_generation")
        assert held.sampling == 0
        held.release()
        tell(server.http, "/continue_generation", weight_version="1")
        assert [reply.result()["token_ids"] for reply in replies] == [held.ids] * 8
        metrics = server.http.get("/metrics").text
    assert 'tokenkeep_sampled_tokens_total{weight_version="default"} 8.0' in metrics
    assert f'tokenkeep_sampled_tokens_total{{weight_version="1"}} {8.0 * (len(held.ids) - 1)}' in metrics


def test_metrics_have_only_recent_versions_and_count_open_episodes(start, engine, tokens):
    http = start()
    for number in range(12):
        engine.version = f"v{number}"
        version_now(http, engine, tokens)
    for name in "a", "b", "c":
        http.put(f"/episodes/{name}", json={})
    http.post("/episodes/a/finish")
    lines = http.get("/metrics").text.splitlines()
    versions = [line.split('"')[1] for line in lines if line.startswith("tokenkeep_sampled_tokens_total")]
    assert versions == [f"v{number}" for number in range(4, 12)] and "tokenkeep_episodes_open 2.0" in lines


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/continue_generation", {"weight_verison": "1"}, "weight_verison"),
        ("/continue_generation", {"weight_version": ""}, "weight_version"),
        ("/abort_request", {"abort_all": "false"}, "abort_all"),
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "a", "keep_pause": True}, "keep_pause"),
    ],
)
def test_a_bad_field_is_named_and_pauses_nothing(keeping, route, body, field):
    response = keeping.post(route, **body)
    assert response.status_code == 400 and field in response.text and not keeping.http.get("/health").json()["paused"]


@pytest.mark.parametrize("stream", [False, True])
def test_choices_with_stops_and_experts_go_on_and_are_recorded_whole(tokens, own_store, pool, tmp_path, stream):
    ids, records = tokens("one two three four<|im_end|>"), tmp_path / "records"
    with (
        Engine(models.with_experts(models.byte_level(tmp_path))) as engine,
        serving("--backend", engine.url, "--episodes", own_store, "--record", records) as server,
    ):
        held = Held(ids, engine)
        reply = pool.submit(server.chat, n=2, stop=["three"], stream=stream, return_routed_experts=True, **KEEP_ALL)
        for _ in range(2):
            held.wait_for(2)
            tell(server.http, "/continue_generation", weight_version="1")
        held.release()
        for found in (extras_of(reply.result(), index) for index in range(2)):
            assert found["ids"] == tokens("one two three") and found["warnings"] == []
            assert found["experts"] == expert_rows(held.generation[0] + found["ids"][:-1])
    replayed = json.loads(run("replay", *records.iterdir()).stdout)["choices"]
    assert [choice["token_ids"] for choice in replayed] == [tokens("one two three")] * 2


@pytest.mark.parametrize("ending", ["finish", "abort_all"])
@pytest.mark.parametrize("stream", [False, True])
def test_no_answer_comes_before_an_engine_that_is_slow_to_abort(start, engine, held, pool, tokens, ending, stream):
    http = start()
    rollout, engine.abort_seconds = Rollout(http, engine, tokens), 0.3
    reply = pool.submit(rollout.send, HELLO, stream=stream)
    held.wait_for(1)
    if ending == "finish":
        rollout.finish()
        reply.result()
        tell(http, "/pause_generation")
    else:
        aborting = pool.submit(tell, http, "/abort_request", abort_all=True)
        eventually(lambda: "/abort_request" in engine.paths)
        pool.submit(tell, http, "/continue_generation")
        aborting.result()
    assert held.sampling == 0


def test_a_reply_that_is_not_streamed_is_let_finish_if_its_engine_refuses_the_abort(start, engine, pool, monkeypatch):
    monkeypatch.setattr(aborting, "_SECONDS_AFTER_REFUSAL", 0)
    engine.play(Script([1, 2], "length", pause=0.3))
    http, engine.admin_key = start(), "secret"
    reply = pool.submit(tell, http, "/v1/chat/completions", messages=HELLO, **KEEP_ALL)
    eventually(lambda: engine.running)
    tell(http, "/pause_generation")
    assert reply.result(10)["choices"][0]["token_ids"] == [1, 2]


@pytest.mark.parametrize("ending", ["pause", "abort_all", "finish"])
def test_a_trainer_does_not_wait_for_a_client_that_is_not_reading(start, engine, tokens, monkeypatch, ending):
    for name in "_SECONDS_AFTER_STOP", "_SECONDS_FOR_TRAINER":
        monkeypatch.setattr(aborting, name, 3600)
    http, counts = start(), []
    rollout = Rollout(http, engine, tokens)
    engine.play(Script([1] * 100_000, "length", step=20, pause=0.001))
    with rollout.stream(HELLO, "chat", logprobs=True, top_logprobs=128):
        eventually(lambda: time.sleep(0.1) or counts.append(engine.events_sent) or counts[-3:] == [counts[-1]] * 3)
        route, body = {
            "pause": ("/pause_generation", {}),
            "abort_all": ("/abort_request", {"abort_all": True}),
            "finish": (f"{rollout.url}/finish", {}),
        }[ending]
        http.post(route, json=body, timeout=60).raise_for_status()
        eventually(lambda: not engine.running)
        assert engine.requests[0]["rid"] in engine.aborted and engine.events_sent < 5000


def test_a_hurried_job_is_read_on_though_its_sink_is_full():
    async def pause():
        async def generate(job, sink):
            assert not sink.push_token(1, None)
            assert sink.interrupt()
            assert sink.push_token(2, None) and sink.push(Step([3]))
            await sink.drain()

        async def abort(job):
            return True

        def full(*_):
            return False

        sink = SimpleNamespace(finished=False, push=full, push_token=full, drain=asyncio.Future, interrupt=lambda: True)
        passage = Passage(SimpleNamespace(generate=generate, abort=abort), Job(prompt=Prompt([0])), sink, Versions())
        await asyncio.wait_for(passage.task, 5)

    asyncio.run(pause())


def test_a_reply_under_a_grammar_starts_again_only_once(start, engine, held, pool):
    http = start()
    reply = pool.submit(tell, http, "/v1/chat/completions", messages=HELLO, regex=".*")
    held.wait_for(1)
    engine.play(Script(held.ids, pause=0.03))
    tell(http, "/continue_generation", weight_version="1")
    held.wait_for(1)
    tell(http, "/pause_generation")
    assert reply.result(10) and len(engine.aborted) == 1


def test_a_call_that_is_aborted_before_it_samples_is_no_turn(start, engine, own_store, pool, tokens):
    rollout = Rollout(start(), engine, tokens)
    engine.play(Script([1], "length"))
    tell(rollout.http, "/pause_generation")
    reply = pool.submit(rollout.send, HELLO)
    eventually(lambda: sql(own_store, "SELECT 1 FROM calls"))
    tell(rollout.http, "/abort_request", abort_all=True)
    assert reply.result().json()["choices"][0]["finish_reason"] == "abort"
    assert rollout.samples() == engine.requests == []


def test_in_a_pause_the_engine_may_be_away(folder, own_store, pool, tokens, monkeypatch):
    monkeypatch.setattr(generating, "_PLANNING_SECONDS", 0.05)
    late, flags = Engine(folder, free_port()), {"model": str(folder), "resume_timeout": 0}
    with in_this_process(late, own_store, **flags) as (http, _):
        tell(http, "/pause_generation")
        assert http.get("/health").json()["paused"]
        rollout = Rollout(http, late, tokens)
        aborted = pool.submit(rollout.send, HELLO)
        eventually(lambda: sql(own_store, "SELECT 1 FROM calls"))
        tell(http, "/abort_request", abort_all=True)
        assert code_of(aborted.result()) == (409, "aborted")
        waiting = pool.submit(version_now, http, late, tokens)
        with late:
            tell(http, "/continue_generation")
            assert waiting.result()[0] == "default"


def test_a_server_that_is_stopped_in_a_pause_ends_its_replies_and_exits(engine, own_store, held, pool):
    with serving("--backend", engine.url, "--episodes", own_store) as server:
        reply = pool.submit(server.chat)
        held.wait_for(1)
        tell(server.http, "/pause_generation")
        server.process.terminate()
        assert code_of(reply.result(30)) == (503, "shutting_down") and server.process.wait(30) == 0
