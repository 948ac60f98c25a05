"""Record, replay, and serve from recordings."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from support.engine import Script, event
from support.models import TOOLS
from support.processes import HELLO, KEEP_ALL, add_up, events_of, eventually, run, serving
from tokenkeep.testing import Stream

RECORDINGS = Path(__file__).parent.parent / "data/recordings"
TURN = '<think>\nhm\n</think>\n\ntea 🍵<|box|>\n<tool_call>\n{"name": "run", "arguments": {"cmd": ls}}\n</tool_call><|im_end|>'


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture(scope="module")
def recording(engine, shelf):
    with serving("--backend", engine.url, "--record", shelf, "--api-key", "secret") as server:
        server.http.headers["authorization"] = "Bearer secret"
        yield server


def file_of(shelf, response):
    (path,) = shelf.glob(f"*-{response.headers['x-request-id']}.jsonl")
    return path


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (
            "/v1/chat/completions",
            {"messages": HELLO, "tools": TOOLS, "n": 2, "top_logprobs": 3, "return_meta_info": True, **KEEP_ALL},
        ),
        ("/v1/completions", {"prompt": ["a", "b c"], "echo": True, "logprobs": 2, "stop": "🍵"}),
        ("/v1/responses", {"input": "Hello", "include": ["message.output_text.logprobs"], "return_token_ids": True}),
    ],
)
def test_a_replay_prints_the_reply_that_was_sent(recording, engine, tokens, shelf, route, body):
    engine.play(Script(tokens(TURN), step=3))
    response = recording.post(route, **body, api_key="secret")
    path = file_of(shelf, response)
    assert json.loads(run("replay", path).stdout) == response.json()
    assert "secret" not in path.read_text()
    assert run("inspect", path, "--json").returncode in (0, 1)


def test_other_groupings_and_other_readings(recording, engine, tokens, shelf):
    engine.play(Script(ids := tokens(TURN), step=4))
    response = recording.chat(tools=TOOLS, stream=True, **KEEP_ALL)
    path, sent = file_of(shelf, response), add_up(response.text)
    one_by_one = run("replay", path, "--stream", "--step", 1).stdout
    assert add_up(one_by_one) | {"last": None} == sent | {"last": None}
    assert len(events_of(run("replay", path, "--stream", "--step", 1000).stdout)) == 2 < len(events_of(one_by_one))

    def message(*flags):
        (choice,) = json.loads(run("replay", path, *flags).stdout)["choices"]
        assert choice["token_ids"] == ids
        return choice["message"]

    assert "tool_calls" in message() and "tool_calls" not in message("--parser-path", "jail")
    assert (
        message("--reasoning-parser", "none", "--tool-call-parser", "none")["content"]
        == TURN.replace("<|box|>", "")[:-10]
    )
    assert "unknown tool-call parser" in run("replay", path, "--tool-call-parser", "herms").stderr


@pytest.mark.parametrize(
    ("served", "replayed", "reason"),
    [
        ([], [], "tool_calls"),
        (["--no-repairs"], [], "stop"),
        (["--no-repairs"], ["--repairs"], "tool_calls"),
    ],
)
def test_a_replay_repairs_as_the_server_did_unless_told(engine, tokens, tmp_path, served, replayed, reason):
    engine.play(Script(tokens('{"name": "now"}\n</tool_call><|im_end|>')))
    with serving("--backend", engine.url, "--record", tmp_path, *served) as server:
        path = file_of(tmp_path, server.chat(tools=TOOLS))
    assert json.loads(run("replay", path, *replayed).stdout)["choices"][0]["finish_reason"] == reason


def test_a_recording_from_before_repairs_is_read_without_them():
    assert not Stream.load(RECORDINGS / "unified.jsonl").options.repairs


@pytest.mark.parametrize("command", [["serve", "--parser-path", "sglang"], ["replay", RECORDINGS / "sglang.jsonl"]])
def test_the_sglang_path_refuses_the_flag_for_repairs(command):
    result = run(*command, "--no-repairs")
    assert result.returncode == 2 and "do not apply to the sglang path" in result.stderr


def test_failed_and_abandoned_requests_are_recorded(recording, engine, tokens, shelf):
    engine.play(Script(tokens("a b"), "cut", pause=0.02))
    for response in (
        recording.chat(stop="x"),
        recording.chat(n=0),
        recording.http.post("/v1/completions", content=b"\xff"),
    ):
        result = run("replay", file_of(shelf, response))
        assert (result.returncode, json.loads(result.stdout)) == (1, response.json())

    engine.play(Script(tokens("a b"), "hang"))
    with recording.http.stream("POST", "/v1/chat/completions", json={"messages": HELLO, "stream": True}) as response:
        next(response.iter_bytes())
    eventually(lambda: "abandoned" in file_of(shelf, response).read_text())
    first, *_, last = events_of(run("replay", file_of(shelf, response), "--stream").stdout)
    assert first["choices"] and "hung up" in last["error"]["message"]


def test_a_body_that_is_not_json_is_not_recorded(recording, shelf):
    response = recording.http.post("/v1/completions", content=b'{"api_key": "secret", "prompt": ')
    assert "secret" not in file_of(shelf, response).read_text()


def test_a_recording_with_fields_that_were_once_ignored_still_replays(tmp_path):
    first, rest = (RECORDINGS / "unified.jsonl").read_text().split("\n", 1)
    request = json.loads(first)
    request["body"] |= {"token_ids_logprob": [1], "verbosity": "low", "priority": "high", "model": "a:b", "rid": 5}
    (path := tmp_path / "old.jsonl").write_text(f"{json.dumps(request)}\n{rest}")
    assert run("replay", path).stdout == run("replay", RECORDINGS / "unified.jsonl").stdout


def test_a_full_disk_is_logged_and_does_not_fail_the_request(engine, tokens, tmp_path):
    engine.play(Script(tokens(" word" * 2000, "<|im_end|>"), step=100))
    with serving("--backend", engine.url, "--record", tmp_path) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (5000, 5000))
        assert add_up(server.chat(stream=True, logprobs=True).text)["content"] == " word" * 2000
        assert "is not recorded: [Errno 27]" in server.log() and os.listdir(tmp_path) == []


def test_serving_from_recordings():
    body = json.loads((RECORDINGS / "unified.jsonl").read_text().split("\n")[0])["body"]
    with serving("--replay", RECORDINGS) as server:
        streamed = add_up(server.post("/v1/chat/completions", **body | {"stream": True}).text)
        whole = server.post("/v1/chat/completions", **body | {"stream": False}).json()
        assert (
            streamed["ids"]
            == whole["choices"][0]["token_ids"]
            == Stream.load(RECORDINGS / "unified.jsonl").assert_laws().ids
        )
        unknown = server.chat()
        assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "not_recorded")
        assert httpx.get(f"{server.url}/health", trust_env=False).status_code == 200


@pytest.mark.parametrize("path", ["unified", "jail"])
def test_version_1_recordings_of_the_live_engine_still_give_their_replies(path):
    """Never make these files again: they stand for what users have stored."""
    result = run("replay", RECORDINGS / f"{path}.jsonl")
    assert json.loads(result.stdout) == json.loads((RECORDINGS.parent / f"replies/{path}.json").read_text())
    stream = Stream.load(RECORDINGS / f"{path}.jsonl")
    read = stream.assert_laws()
    assert (stream.options.parser_path, read.reasoning, read.content) == (path, "I need the time.", "tea 🍵")
    assert read.logprobs == [logprob for step in stream.steps for logprob in step.logprobs]
    assert stream.vocabulary.join(read.ids[-1:]) == b"<|im_end|>"


def test_a_replay_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "tokenkeep_frontend", "replay", RECORDINGS / "unified.jsonl"]
    imported = {
        line.rpartition("|")[2].strip()
        for line in subprocess.run(command, capture_output=True, text=True, check=True).stderr.split("\n")
    }
    assert "msgspec" in imported and not imported & {"transformers", "tokenizers", "torch", "uvicorn"}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda lines: [*lines[:3], lines[3][:20]], "line 4: the recording is torn"),
        (lambda lines: lines[:4], "line 4: the recording is torn"),
        (
            lambda lines: [lines[0].replace('recording":1', 'recording":3'), *lines[1:]],
            "line 1: this tokenkeep reads up to version 2, not 3",
        ),
        (lambda lines: ['{"tokenkeep_recording":3,"type":"new"}'], "line 1: this tokenkeep reads up to version 2"),
        (
            lambda lines: [*lines[:2], lines[2].replace('"choice":0', '"choice":"0"'), *lines[3:]],
            "line 3: the recording is torn or damaged: Expected `int`, got `str` - at `$.choice`",
        ),
        (lambda lines: [lines[0], *lines[2:]], "line 2: this line is out of place"),
        (lambda lines: [*lines[:3], *lines[4:]], "line 4: a step before this one is missing"),
        (lambda lines: [], "line 1: the file is empty"),
    ],
)
def test_a_damaged_recording_names_the_line(tmp_path, damage, words):
    (path := tmp_path / "damaged.jsonl").write_text(
        "\n".join(damage((RECORDINGS / "unified.jsonl").read_text().split("\n")))
    )
    result = run("replay", path)
    assert (result.returncode, result.stdout) == (2, "") and words in result.stderr


def test_a_recording_reads_the_same_however_it_was_saved(tmp_path):
    clean = RECORDINGS / "unified.jsonl"
    (path := tmp_path / "windows.jsonl").write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert run("replay", path).stdout == run("replay", clean).stdout


def test_a_bare_capture_of_generate(folder, tokens, tmp_path):
    ids = tokens('<think>hm</think><tool_call>{"name": "fly"}</tool_call><|im_end|>')
    request = {
        "input_ids": [5, 6],
        "sampling_params": {},
        "return_logprob": True,
        "top_logprobs_num": 1,
        "logprob_start_len": -1,
    }
    events = [event(request, Script(ids), 0, end, end == len(ids)) for end in range(1, len(ids) + 1)]
    text = "\ufeff: keep-alive\r\n\r\n" + "".join(
        f"data: {json.dumps(each, ensure_ascii=False)}\r\n\r\n" for each in events
    )
    (capture := tmp_path / "capture.sse").write_bytes(text.encode())
    (body := tmp_path / "request.json").write_text(json.dumps(request))

    assert "pass --model" in run("replay", capture).stderr
    reply = json.loads(run("replay", capture, "--model", folder).stdout)
    (choice,) = reply["choices"]
    assert (choice["token_ids"], choice["message"]["reasoning"], choice["tokenkeep"]["warnings"]) == (ids, "hm", [])
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "fly"
    assert "prompt_token_ids" not in reply and reply["usage"]["prompt_tokens"] == 2
    assert json.loads(run("replay", capture, "--model", folder, "--request", body).stdout)["prompt_token_ids"] == [5, 6]
