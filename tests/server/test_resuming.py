"""`--resume-timeout` and `resume_token_ids`, through the real command."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from tokenizers import Tokenizer

from support import models
from support.engine import Engine, Script, breaking
from support.models import CONTEXT, TOOLS, VOCAB_SIZE
from support.processes import HELLO, KEEP_ALL, add_up, events_of, eventually, run, serving

TURN = '<think>\nhm\n</think>\n\ntea 🍵\n<tool_call>\n{"name": "run", "arguments": {"city": "Paris"}}\n</tool_call><|im_end|>'
WORDS = " one two three four<|im_end|>"
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": HELLO, "tools": TOOLS, "top_logprobs": 2, **KEEP_ALL},
    COMPLETIONS: {"prompt": "Hello", "echo": True, "logprobs": 2, "max_tokens": 99, "return_token_ids": True},
    RESPONSES: {"input": "Hello", "tools": [{"type": "function", "name": "run"}], **KEEP_ALL},
    MESSAGES: {"messages": HELLO, "tools": [{"name": "run", "input_schema": {}}], "max_tokens": 99, **KEEP_ALL},
}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture(scope="module")
def resuming(engine, recordings):
    with serving("--backend", engine.url, "--resume-timeout", 600, "--record", recordings) as server:
        yield server


def replayed(recordings, response, *flags):
    (path,) = recordings.glob(f"*{response.headers['x-request-id']}*")
    return run("replay", path, *flags).stdout


def comparable(response):
    """A whole reply, without what differs between any two, and without its weight versions."""
    assert response.status_code == 200, response.text
    varying = r'"(id|call_id|signature)":"[^"]*"|"created(_at)?":\d+|"weight_version":"v\d"|"weight_versions":\[.*?}]'
    return re.sub(varying, "", response.text)


def versions(choice):
    return [(each["version"], *each["tokens"]) for each in choice["tokenkeep"]["weight_versions"]]


def codes(choice):
    return [warning["code"] for warning in choice["tokenkeep"]["warnings"]]


def resumes(server):
    return float(re.search(r"^tokenkeep_resumes_total (.*)", server.http.get("/metrics").text, re.MULTILINE)[1])


@pytest.mark.parametrize("route", BODIES)
def test_a_whole_reply_is_the_same_with_an_abort_after_every_fifth_token(resuming, engine, tokens, route):
    script, body = Script(tokens(TURN)), BODIES[route] | ({"return_meta_info": True} if route == CHAT else {})
    engine.play(script)
    unbroken = comparable(resuming.post(route, **body))
    engine.play(breaking(script, dict.fromkeys(range(0, len(script.ids), 5), "abort")))
    assert comparable(resuming.post(route, **body)) == unbroken and len(engine.requests) > 5


@pytest.mark.parametrize("cumulative", [False, True])
def test_a_stream_goes_on_and_shows_its_versions(resuming, engine, tokens, cumulative):
    script = Script(tokens(TURN), cumulative=cumulative)
    engine.play(script)
    unbroken, before = add_up(resuming.post(CHAT, stream=True, **BODIES[CHAT]).text), resumes(resuming)
    engine.play(breaking(script, {4: "abort", 11: "cut", 30: "abort"}))
    got = add_up(resuming.post(CHAT, stream=True, **BODIES[CHAT]).text)
    assert got | {"last": None} == unbroken | {"last": None}
    assert versions(got["last"]) == [("v1", 0, 4), ("v2", 4, 11), ("v3", 11, 30), ("v4", 30, len(script.ids))]
    assert resumes(resuming) == before + 3


def test_the_same_weights_on_both_sides_are_one_version(resuming, engine, tokens):
    ids = tokens(WORDS)
    engine.play(Script(ids[:2], "abort"), Script([], "503"), Script([], "abort", version="v0"), Script(ids[2:]))
    assert versions(resuming.choice(**KEEP_ALL)) == [("v1", 0, len(ids))]


def test_usage_and_the_prompts_scores_are_of_the_prompt_alone(resuming, engine, tokens):
    ids = tokens(WORDS)
    engine.play(Script(ids[:3], "abort", cached_tokens=1), Script(ids[3:], cached_tokens=4))
    usage = resuming.post(COMPLETIONS, prompt=[1, 2], echo=True, logprobs=0).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (2, len(ids))
    assert usage["prompt_tokens_details"]["cached_tokens"] == 1
    assert [request["logprob_start_len"] for request in engine.requests] == [0, -1]


def test_the_limits_count_over_the_seam(resuming, engine, tokens):
    engine.play(breaking(Script(tokens(WORDS)), {2: "abort"}))
    resuming.choice(max_tokens=9, min_tokens=3)
    sent = engine.requests[1]["sampling_params"]
    assert (sent["max_new_tokens"], sent["min_new_tokens"]) == (7, 1)


@pytest.mark.parametrize("end", ["abort", "cut"])
def test_a_break_at_the_limit_is_the_end(resuming, engine, tokens, end):
    engine.play(Script(ids := tokens(" one two"), end))
    got = add_up(resuming.chat(max_tokens=2, stream=True, **KEEP_ALL).text)
    assert (got["ids"], got["last"]["finish_reason"], len(engine.requests)) == (ids, "length", 1)


@pytest.mark.parametrize("allow_partial", [False, True])
def test_an_abort_that_holds_the_eos_is_the_end(resuming, engine, tokens, allow_partial):
    engine.play(Script(ids := tokens(WORDS), "abort"))
    choice = resuming.choice(allow_partial=allow_partial, **KEEP_ALL)
    assert (choice["token_ids"], choice["finish_reason"], len(engine.requests)) == (ids, "stop", 1)


def test_nothing_is_generated_after_an_eos_whose_end_was_lost(resuming, engine, tokens):
    engine.play(Script(tokens(WORDS), "cut"))
    assert "cannot be resumed" in events_of(resuming.chat(stream=True).text)[-1]["error"]["message"]
    assert len(engine.requests) == 1


def test_a_stop_string_matches_over_the_seam(resuming, engine, tokens):
    engine.play(breaking(Script(ids := tokens(WORDS)), {2: "cut"}))
    choice = resuming.choice(stop="two th", **KEEP_ALL)
    assert (choice["message"]["content"], choice["token_ids"]) == (" one ", ids[:3])


def test_each_choice_is_resumed_by_itself(resuming, engine, tokens):
    ids = tokens(WORDS)
    engine.play(
        Script(ids[:1], "abort"), Script(ids[:3], "abort"), lambda job: Script(ids[len(job["input_ids"]) - 1 :])
    )
    choices = resuming.chat(input_ids=[1], n=2, **KEEP_ALL).json()["choices"]
    assert [choice["token_ids"] for choice in choices] == [ids, ids] and len(engine.requests) == 4


def test_allow_partial_ends_at_an_abort_but_not_at_a_failure(resuming, engine, tokens):
    engine.play(breaking(Script(ids := tokens(WORDS)), {1: "cut", 3: "abort"}))
    got = add_up(resuming.chat(allow_partial=True, stream=True, **KEEP_ALL).text)
    assert (got["ids"], got["last"]["finish_reason"], len(engine.requests)) == (ids[:3], "abort", 2)


def test_a_refusal_is_not_tried_again(resuming, engine):
    engine.play(Script([], "400"))
    assert (resuming.chat().status_code, len(engine.requests)) == (400, 1)


@pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_a_penalty_is_warned_of_only_if_it_forgot_tokens(resuming, engine, tokens, name):
    def warnings(breaks):
        engine.play(breaking(Script(tokens(WORDS)), breaks))
        return resuming.choice(**{name: 1.5}, **KEEP_ALL)["tokenkeep"]["warnings"]

    (warning,) = warnings({1: "abort", 2: "abort"})
    assert warning["code"] == "penalties_forgotten" and name in warning["message"]
    assert warnings({0: "abort"}) == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_starts_again_if_nothing_was_delivered(resuming, engine, recordings, tokens, stream):
    engine.play(Script(tokens(" four four"), "abort", step=2), Script(ids := tokens(WORDS), version="v2"))
    response = resuming.chat(regex=".*", stream=stream, **KEEP_ALL)
    choice = add_up(response.text)["last"] if stream else response.json()["choices"][0]
    assert versions(choice) == [("v2", 0, len(ids))]
    assert engine.requests[0]["input_ids"] == engine.requests[1]["input_ids"]
    assert json.loads(replayed(recordings, response))["choices"][0]["token_ids"] == ids


def test_a_grammar_is_an_error_once_something_was_delivered(resuming, engine, recordings, tokens):
    engine.play(Script(tokens(" one two"), "cut"))
    response = resuming.chat(regex=".*", stream=True)
    error = events_of(response.text)[-1]["error"]
    assert "a grammar cannot start in mid-output" in error["message"] and len(engine.requests) == 1
    assert events_of(replayed(recordings, response, "--stream")) == events_of(response.text)


@pytest.mark.parametrize("route", BODIES)
def test_a_recording_replays_to_the_resumed_reply(resuming, engine, recordings, tokens, route):
    engine.play(breaking(Script(tokens(TURN)), {3: "abort", 12: "abort"}))
    response = resuming.post(route, frequency_penalty=1, **BODIES[route])
    assert json.loads(replayed(recordings, response, "--step", 2)) == response.json()
    assert "penalties_forgotten" in response.text


def test_a_clients_abort_is_not_resumed(resuming, engine, tokens):
    engine.play(Script(ids := tokens(" one two"), "hang"))
    with resuming.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True, "rid": "a", **KEEP_ALL}) as reply:
        parts, text = reply.iter_text(), ""
        while " two" not in text:
            text += next(parts)
        resuming.post("/abort_request", rid="a")
        got = add_up(text + "".join(parts))
    assert (got["ids"], got["last"]["finish_reason"], len(engine.requests)) == (ids, "abort", 1)


def test_a_clients_abort_ends_the_wait_with_the_tokens_so_far(resuming, engine, tokens):
    engine.play(Script(ids := tokens(" one two"), "abort"), Script([], "503"))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(resuming.choice, rid="b", **KEEP_ALL)
        eventually(lambda: len(engine.requests) > 4)
        assert resuming.post("/abort_request", rid="b").json() == {"aborted": True}
        assert (reply.result()["token_ids"], reply.result()["finish_reason"]) == (ids, "abort")


def test_a_hang_up_ends_the_wait(resuming, engine, recordings, tokens):
    engine.play(Script(tokens(" one"), "abort"), Script([], "503"))
    with resuming.http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as response:
        eventually(lambda: len(engine.requests) > 2)
    eventually(lambda: re.search(f"id={response.headers['x-request-id']} .* outcome=abandoned", resuming.log()))
    assert " one" in replayed(recordings, response, "--stream")


def test_a_shutdown_ends_the_wait(engine, tokens):
    engine.play(Script(tokens(" one"), "abort"), Script([], "503"))
    flags = "--backend", engine.url, "--resume-timeout", 600, "--drain-timeout", 1
    with serving(*flags) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.chat, stream=True)
        eventually(lambda: len(engine.requests) > 2)
        server.process.send_signal(signal.SIGTERM)
        assert events_of(reply.result().text)[-1]["error"]["code"] == "shutting_down"
        assert server.process.wait(60) == 0


def test_the_timeout_ends_in_the_engines_error(engine, tokens):
    with serving("--backend", engine.url, "--resume-timeout", 0.3) as server:
        for end, status in ("abort", 503), ("500", 502):
            engine.play(Script(tokens(" one"), "abort"), Script([], end))
            response = server.chat()
            assert response.status_code == status and "--resume-timeout" in response.text
            assert 2 <= len(engine.requests) < 8


def test_old_and_new_requests_wait_for_an_engine_that_restarts(folder, tokens):
    ids, engine = tokens(WORDS), Engine(folder).start()
    engine.play(Script(ids[:2], "hang"), lambda job: Script(ids[len(job["input_ids"]) - 1 :]))
    with serving("--backend", engine.url, "--resume-timeout", 600) as server, ThreadPoolExecutor() as pool:
        old = pool.submit(server.chat, input_ids=[1], stream=True, **KEEP_ALL)
        eventually(lambda: engine.events_sent == 2)
        engine.stop()
        eventually(lambda: server.http.get("/health").status_code == 503)
        new = pool.submit(server.choice, input_ids=[1], **KEEP_ALL)
        with pytest.raises(httpx.ReadTimeout):
            server.http.post(CHAT, json={"input_ids": [1]}, timeout=0.3)
        with engine:
            assert add_up(old.result().text)["ids"] == new.result()["token_ids"] == ids


def test_tokens_do_not_go_to_an_engine_that_came_back_with_another_vocabulary(folder, tokens, tmp_path):
    engine = Engine(folder).start()
    engine.play(Script(tokens(" one two"), "hang"))
    with serving("--backend", engine.url, "--resume-timeout", 600) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.chat, stream=True)
        eventually(lambda: engine.events_sent == 2)
        engine.stop()
        eventually(lambda: server.http.get("/health").status_code == 503)
        engine.model = str(models.sentencepiece(tmp_path))
        with engine:
            assert events_of(reply.result().text)[-1]["error"]["code"] == "engine_mismatch"
    assert len(engine.requests) == 1


def in_two_replies(server, engine, ids, at, route=CHAT, **body):
    """The reply that an abort ends after `at` tokens, and the one that resumes it."""
    engine.play(breaking(Script(ids), {at: "abort"}))
    first = server.post(route, allow_partial=True, **body)
    rest = server.post(route, allow_partial=True, resume_token_ids=ids[:at], **body)
    assert first.status_code == rest.status_code == 200, rest.text
    return first, rest


def test_a_client_resumes_a_stream_anywhere(server, engine, tokens):
    ids, body = tokens(TURN), BODIES[CHAT] | {"stream": True}
    engine.play(Script(ids))
    unbroken = add_up(server.post(CHAT, **body).text)
    for at in range(1, len(ids)):
        first, rest = in_two_replies(server, engine, ids, at, **body)
        chunks = [line for line in first.text.split("\n") if '"prompt_token_ids"' not in line]
        both = add_up("\n".join(chunks).replace('"finish_reason":"abort"', '"finish_reason":null') + rest.text)
        assert both | {"last": None} == unbroken | {"last": None}
        assert both["last"]["tokenkeep"]["spans"] == unbroken["last"]["tokenkeep"]["spans"]
        assert (first.text + rest.text).count('"id":"call_') == 1


def test_a_cut_call_goes_on_as_a_call(server, engine, tokens):
    start = tokens('<tool_call>{"name": "run", "arguments": {"city": "Pa')
    ids = start + tokens('ris"}}</tool_call><tool_call>{"name": "now"}</tool_call><|im_end|>')
    first, rest = (r.json()["choices"][0] for r in in_two_replies(server, engine, ids, len(start), **BODIES[CHAT]))
    calls = first["message"]["tool_calls"] + rest["message"]["tool_calls"]
    assert [(bool(call["id"]), *call["function"].values()) for call in calls] == [
        (True, "run", '{"city": "Pa'),
        (False, "", 'ris"}'),
        (True, "now", "{}"),
    ]
    assert (rest["message"]["content"], rest["finish_reason"], codes(rest)) == ("", "tool_calls", [])


def test_a_split_character_comes_whole(server, engine, tokens):
    ids = tokens("a🍵b<|im_end|>")
    first, rest = (r.json()["choices"][0] for r in in_two_replies(server, engine, ids, 3, **BODIES[CHAT]))
    assert (first["message"]["content"], rest["message"]["content"]) == ("a", "🍵b")
    assert (first["token_ids"], rest["token_ids"], codes(first)) == (ids[:3], ids[3:], ["text_withheld"])


def test_reasoning_that_holds_a_tools_marker_stays_reasoning(tmp_path):
    folder = models.byte_level(tmp_path, markers=[*models.MARKERS, "<tool_response>"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start, end = (tokenizer.encode(text).ids for text in ("<think>a <tool_response> b", " c</think>d<|im_end|>"))
    with Engine(folder) as engine, serving("--backend", engine.url) as server:
        _, rest = in_two_replies(server, engine, start + end, len(start), messages=HELLO)
    message = rest.json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (" c", "d")


def test_the_usage_of_two_replies_adds_up(server, engine, tokens):
    ids = tokens("<think> one two three</think> four<|im_end|>")
    engine.play(Script(ids[2:], cached_tokens=4, version="v2"))
    reply = server.chat(input_ids=[1, 2, 3], resume_token_ids=ids[:2], max_tokens=9, min_tokens=3, **KEEP_ALL).json()
    assert reply["usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": len(ids) - 2,
        "total_tokens": len(ids) + 1,
        "prompt_tokens_details": {"cached_tokens": 3},
        "completion_tokens_details": {"reasoning_tokens": 2},
    }
    assert (reply["prompt_token_ids"], versions(reply["choices"][0])) == ([1, 2, 3], [("v2", 2, len(ids))])
    (sent,) = engine.requests
    assert sent["input_ids"] == [1, 2, 3, *ids[:2]]
    assert (sent["sampling_params"]["max_new_tokens"], sent["sampling_params"]["min_new_tokens"]) == (7, 1)


def test_a_client_resumes_a_completion(server, engine, tokens):
    ids = tokens(" one🍵 two<|im_end|>")
    engine.play(Script(ids))
    (unbroken,) = server.post(COMPLETIONS, **BODIES[COMPLETIONS]).json()["choices"]
    for at in range(1, len(ids)):
        replies = in_two_replies(server, engine, ids, at, COMPLETIONS, **BODIES[COMPLETIONS])
        first, rest = (reply.json()["choices"][0] for reply in replies)
        assert first["text"] + rest["text"] == unbroken["text"]
        assert {key: first["logprobs"][key] + more for key, more in rest["logprobs"].items()} == unbroken["logprobs"]


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
def test_a_client_resumes_the_other_dialects_anywhere(server, engine, tokens, route):
    def said(response):
        """Each kind of delta, joined."""
        total = {}
        for event in events_of(response.text):
            delta, opened = event.get("delta"), event.get("content_block") or event.get("item") or {}
            if event["type"].endswith(("added", "start")):
                total["name"] = total.get("name", "") + opened.get("name", "")
            elif event["type"].endswith(".delta"):
                total[event["type"]] = total.get(event["type"], "") + delta
            elif event["type"] == "content_block_delta" and "signature" not in delta:
                (key,) = delta.keys() - {"type"}
                total[key] = total.get(key, "") + delta[key]
        return total

    ids, body = tokens(TURN), BODIES[route] | {"stream": True}
    engine.play(Script(ids))
    unbroken = said(server.post(route, **body))
    assert len(unbroken) == 4
    for at in range(1, len(ids)):
        first, rest = map(said, in_two_replies(server, engine, ids, at, route, **body))
        assert {key: first.get(key, "") + rest.get(key, "") for key in unbroken} == unbroken


def test_a_resumed_response_has_the_logprobs_of_its_own_answer(server, engine, tokens):
    ids = tokens("<think>hm</think> one two<|im_end|>")
    _, rest = in_two_replies(server, engine, ids, len(ids) - 2, RESPONSES, **BODIES[RESPONSES])
    (part,) = rest.json()["output"][0]["content"]
    assert (part["text"], [entry["token"] for entry in part["logprobs"]]) == (" two", [" two"])


def test_resuming_at_the_limit_generates_nothing(server, engine, tokens):
    engine.play(Script([], "500"))
    choice = server.choice(resume_token_ids=tokens(" one", " E"), max_tokens=len(tokens(" one", " E")), stop=" EN")
    assert (choice["message"]["content"], choice["finish_reason"], engine.requests) == (" E", "length", [])


def test_both_kinds_of_seam_in_one_reply_replay_and_are_inspected(resuming, engine, recordings, tokens):
    ids = tokens("<think> one two</think> three four<|im_end|>")
    engine.play(Script(ids[2:4], "abort"), Script(ids[4:], version="v2"))
    response = resuming.chat(resume_token_ids=ids[:2], presence_penalty=1, **KEEP_ALL)
    (choice,) = response.json()["choices"]
    assert (versions(choice), codes(choice)) == ([("v1", 2, 4), ("v2", 4, len(ids))], ["penalties_forgotten"])
    assert json.loads(replayed(recordings, response)) == response.json()
    (path,) = recordings.glob(f"*{response.headers['x-request-id']}*")
    report = json.loads(run("inspect", path, "--json").stdout)
    parts = [token["part"] for token in report["choices"][0]["tokens"]]
    assert (parts, report["findings"]) == (["reasoning", "markup", "content", "content", "stop"], [])


@pytest.mark.parametrize(
    ("text", "fields", "words"),
    [
        (" one", {"regex": ".*"}, "grammar"),
        (" one", {"tools": TOOLS, "tool_choice": "required"}, "grammar"),
        (" one", {"n": 2}, "one choice"),
        (" one two", {"max_tokens": 1}, "limit of 1"),
        (" one<|im_end|>", {}, "has ended"),
        (" one two", {"stop": "one"}, "has ended"),
        (VOCAB_SIZE, {}, "not a token ID"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_tokens_that_cannot_be_resumed_are_refused_by_name(server, engine, tokens, text, fields, words):
    engine.play(Script([], "500"))
    response = server.chat(resume_token_ids=tokens(text), **fields)
    assert (response.status_code, engine.requests) == (400, [])
    assert "resume_token_ids" in response.text and words in response.text


def test_tokens_to_resume_count_against_the_context(server, engine, tokens):
    engine.play(Script([], "500"))
    error = server.chat(resume_token_ids=tokens(" one" * CONTEXT)).json()["error"]
    assert (error["code"], engine.requests) == ("context_length_exceeded", [])


def test_input_ids_that_end_inside_a_call_are_refused(server, engine, tokens):
    engine.play(Script(tokens(WORDS)))
    start = '<|im_start|>assistant\n<tool_call>{"name": "run", "arguments": {"city": "Pa'
    error = server.chat(input_ids=tokens(start), tools=TOOLS).json()["error"]
    assert error["param"] == "input_ids" and "resume_token_ids" in error["message"]
    assert server.chat(input_ids=tokens(start + 'ris"}}</tool_call>'), tools=TOOLS).status_code == 200
