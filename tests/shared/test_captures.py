"""Real replies of SGLang 0.5.23."""

import json

import pytest

from support.frontend import load
from support.processes import run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTCOMES = {
    "aborted.sse": "engine_aborted",
    "bad-grammar.sse": "engine_refused",
    "eos.sse": "The capital of France is Paris.",
    "four-tokens-a-step.sse": "The story of a lighthouse is a tale of perseverance, love, and",
    "length.sse": "The story of a lighthouse is",
    "no-logprobs.sse": "The capital of France is Paris.",
    "not-streamed.json": "The capital of France is Paris.",
    "prompt-logprobs.sse": " helpful assistant,",
    "split-characters.sse": "ok 🍵 한글",
    "stop-token.sse": "The capital of France",
    "too-long-not-streamed.json": "context_length_exceeded",
    "too-long.sse": "context_length_exceeded",
    "zero-new-tokens.sse": "",
}


@pytest.fixture(scope="module")
def smol(shared):
    return load(MODEL)


def test_no_capture_is_left_out(shared):
    assert {
        path.name for path in (shared / "recordings/cumulative").iterdir() if "request" not in path.name
    } == OUTCOMES.keys()


@pytest.mark.parametrize("name", OUTCOMES)
def test_both_modes_replay_alike(shared, smol, name):
    def outcome(mode):
        reply = smol.replay(shared / "recordings" / mode / name)
        if "error" in reply:
            return reply["error"]["code"], None
        return reply["choices"][0]["message"]["content"], reply["choices"][0]["token_ids"]

    cumulative = outcome("cumulative")
    assert cumulative == outcome("incremental") and cumulative[0] == OUTCOMES[name]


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
