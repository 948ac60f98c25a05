"""The README, the guide to training, and the trainer's pages of the reference."""

import os
import re
import subprocess
import sys

import pytest

from support import models
from support.docs import ROOT, Reader, live_blocks
from support.engine import Engine, Script, breaking

CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


def serve_with_key(reader):
    os.environ["TOKENKEEP_TRAINER_KEY"] = reader.serve("--episodes", "episodes.db").key_file.read_text().strip()


def test_the_readme(reader):
    reader.serve("--episodes", "episodes.db")
    reader.model_writes("word " * 30)
    reader.follow("../README.md")
    assert reader.names["sample"].loss_mask.sum() == 20
    assert reader.server.choice()["message"]["content"] == "word " * 30


def test_the_readmes_commands_are_those_that_ci_and_the_guides_live_test_run():
    serve, test = live_blocks("../README.md")
    assert [serve] == live_blocks("guides/train.md", "Start the server")
    pattern = re.search(r"grep -m 1 '(.*)' README.md", (ROOT / ".ci/run").read_text())[1]
    assert re.match(pattern, test)


def test_the_guide(reader):
    serve_with_key(reader)
    reader.model_writes("OK.", "tulip")
    reader.follow("guides/train.md", "Put in your own harness")
    reader.stand_ins["ep~5df3"] = reader.printed[:7]
    reader.follow("guides/train.md", "See whether the run is healthy")
    assert "mean 1," in reader.printed and "1 history_changed" in reader.printed
    reader.follow("guides/train.md", "See why an episode branched")
    assert "┃ tulip" in reader.printed

    harness = reader.folder / "harness.py"
    harness.write_text(harness.read_text().replace(" This is step {step}.", ""))
    assert subprocess.check_output([sys.executable, "play.py"], text=True).endswith(" has 1 samples\n")

    reader.follow("guides/train.md", "Go on to SGLang")
    assert reader.server.choice()["message"]["content"] == "tulip"


def test_episodes(reader):
    reader.follow("reference/episodes.md")


def test_stores(reader):
    reader.follow("reference/stores.md")
    assert reader.serve("--episodes", "backup.db").http.get("/episodes").json()["data"] == []


def test_frameworks(reader):
    reader.follow("reference/frameworks.md", "slime")
    assert reader.server.choice()["message"]["content"] == "Paris."


@pytest.fixture
def own_reader(tmp_path, tokens):
    """Its engine has experts, and is not shared, since its weights change."""
    folder = models.with_experts(models.byte_level(tmp_path / "model"))
    with Engine(folder) as engine, Reader(tmp_path, engine, tokens) as reader:
        yield reader


def test_the_client(own_reader):
    def run_agent(base_url, api_key):
        question = {"messages": [{"role": "user", "content": "Hello"}]}
        headers = {"authorization": f"Bearer {api_key}"}
        reader.server.http.post(f"{base_url}/chat/completions", json=question, headers=headers).raise_for_status()
        return 1

    reader, names = own_reader, own_reader.names
    serve_with_key(reader)
    names["run_agent"] = run_agent
    reader.follow("reference/client.md")
    assert names["batch"]["reward"].tolist() == [1]
    assert [len(samples) for samples in names["episodes"]] == [1] * 4
    assert names["experts"].shape == (len(names["ids"]), 2, 2)
    assert len(names["scores"]) == names["sample"].loss_mask.sum() > 0
    assert len(names["buffer"]) == 6


def test_weights(own_reader, tokens):
    reader, names, engine, health = own_reader, own_reader.names, own_reader.engine, []
    names["broadcast_weights"] = lambda: health.append(reader.server.http.get("/health").json())
    reader.follow("reference/weights.md", "Setting up", "New weights", "In a pause", "Versions")
    assert [update["model_path"] for update in engine.updates] == ["/checkpoints/step-8", "/checkpoints/step-10"]
    assert health == [{"status": "ok", "paused": True}]

    engine.refusal = 400, "no such folder"
    reader.follow("reference/weights.md", "When an update fails")

    ids = tokens("tea 🍵 two<|im_end|>")
    engine.play(breaking(Script(ids), dict.fromkeys(range(len(ids)), "abort")))
    reader.follow("reference/weights.md", "The client resumes")
    assert (names["ids"], names["text"]) == (ids, "tea 🍵 two")

    reader.follow("reference/weights.md", "tokenkeep resumes")
    engine.play(breaking(Script(ids), {2: "abort"}))
    assert reader.server.choice()["message"]["content"] == "tea 🍵 two"


def test_carrying_the_tokens(reader, tokens):
    reader.serve()
    reader.model_writes(CALL, "It is noon.")
    reader.follow("reference/weights.md", "Carrying the tokens yourself")
    trained = [token for token, loss in zip(reader.names["ids"], reader.names["loss_mask"], strict=True) if loss]
    assert trained == tokens(CALL, "<|im_end|>It is noon.<|im_end|>")
