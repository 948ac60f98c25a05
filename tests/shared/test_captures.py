"""Real replies of SGLang 0.5.23."""

import json

import pytest

from support.processes import run
from tokenkeep_frontend.api.openai import OPENAI
from tokenkeep_frontend.engines.recorded import RecordedEngine
from tokenkeep_frontend.files import parse_saved, read_text
from tokenkeep_frontend.model.model import Model
from tokenkeep_frontend.recordings.captures import read_capture
from tokenkeep_frontend.recordings.replay import play
from tokenkeep_frontend.settings import DEFAULT_MODEL, ModelSettings

OUTCOMES = {
    "aborted.sse": 503,
    "bad-grammar.sse": 400,
    "eos.sse": "The capital of France is Paris.",
    "four-tokens-a-step.sse": "The story of a lighthouse is a tale of perseverance, love, and",
    "length.sse": "The story of a lighthouse is",
    "no-logprobs.sse": "The capital of France is Paris.",
    "not-streamed.json": "The capital of France is Paris.",
    "prompt-logprobs.sse": " helpful assistant,",
    "split-characters.sse": "ok 🍵 한글",
    "stop-token.sse": "The capital of France",
    "too-long-not-streamed.json": 400,
    "too-long.sse": 400,
    "zero-new-tokens.sse": "",
}


@pytest.fixture(scope="module")
def model(shared):
    return Model(DEFAULT_MODEL, ModelSettings())


def test_no_capture_is_left_out(shared):
    assert {
        path.name for path in (shared / "recordings/cumulative").iterdir() if "request" not in path.name
    } == OUTCOMES.keys()


@pytest.mark.parametrize("name", OUTCOMES)
def test_both_modes_replay_alike(shared, model, name):
    def outcome(mode):
        path = shared / "recordings" / mode / name
        request, plan, recording = read_capture(parse_saved(read_text(path), path), model, {}, stream=False)
        body, error = play(plan, RecordedEngine(recording), request.reply, OPENAI)
        choice = {} if error else json.loads(body)["choices"][0]
        return (error.status, error.code) if error else (choice["message"]["content"], choice["token_ids"])

    assert outcome("cumulative") == outcome("incremental")
    assert outcome("cumulative")[0] == OUTCOMES[name]


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("whole.json", []),
        ("eos-logprob-lost.sse", ["missing_logprobs"]),
        ("split-characters-lost.sse", ["missing_logprobs", "bytes_miss_text"]),
        ("reasoning-left-in-content.json", ["reasoning_in_content"]),
    ],
)
def test_inspect_finds_what_sglangs_own_chat_route_lost(shared, name, codes):
    result = run("inspect", shared / "recordings/openai-route" / name, "--json")
    findings = json.loads(result.stdout)["findings"]
    assert (result.returncode, [finding["code"] for finding in findings]) == (int(bool(codes)), codes)
    assert any("EOS" in finding["message"] for finding in findings) == name.startswith("eos")


@pytest.mark.parametrize("name", ["call-dropped", "text-dropped", "null-logprobs", "eos-in-content"])
def test_inspect_finds_the_fault_of_each_sample(shared, name):
    findings = json.loads(run("inspect", shared / f"samples/replies/{name}.json", "--json").stdout)["findings"]
    assert [finding["code"] for finding in findings] == [name.replace("-", "_")]
