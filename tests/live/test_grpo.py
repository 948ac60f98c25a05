"""The documented GRPO loop, run as its reader would."""

import os
import re
import runpy
import sys
from importlib import import_module

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM

from live.conftest import sglang
from support import models
from support.docs import ROOT, Reader, as_typed, blocks, live_blocks
from support.processes import background, free_port, serving, status_of, wait_until_up

EXAMPLES = ROOT / "docs/examples"
TRAIN, OUTPUT = live_blocks("guides/train.md", "Train")


def without_figures(text):
    return re.sub(r"\d[\d.e+-]*", "N", text)


def assert_learns(command, folder):
    (temporary := folder / "temporary").mkdir()
    with background(command, cwd=folder, env=os.environ | {"TMPDIR": str(temporary)}) as example:
        status, output = example.wait(1200), example.log()
        assert status == 0, output
        with pytest.raises(ProcessLookupError):  # no server is left behind
            os.killpg(example.pid, 0)
    print(output)
    assert without_figures(OUTPUT) in without_figures(output)
    before, after = map(float, re.findall(r"held out, \w+: (\S+)", output))
    gaps = [float(gap) for gap in re.findall(r"logprobs within (\S+)", output)]
    assert after > before
    assert max(gaps) < 1e-3  # all but the first are of weights that were updated
    assert not list(temporary.glob("*/weights"))


def test_it_learns_on_a_server_of_its_own(tmp_path):
    assert_learns([sys.executable, EXAMPLES / "grpo.py"], tmp_path)


def test_it_learns_as_the_guide_says(engine, tokens, tmp_path, monkeypatch):
    """This environment stands in for the guide's install."""
    (install_and_serve,) = live_blocks("guides/train.md", "Start the server")
    url = f"http://127.0.0.1:{(port := free_port())}"
    serve = f"{install_and_serve.split('&&')[-1].strip()} --port {port}"
    with background(as_typed(serve, url), cwd=tmp_path) as server:
        wait_until_up(server, lambda: status_of(f"{url}/health") == 200)
        assert_learns(as_typed(TRAIN, url), tmp_path)
        monkeypatch.setenv("TOKENKEEP_TRAINER_KEY", (tmp_path / "episodes.db.key").read_text().strip())
        with Reader(tmp_path, engine, tokens) as reader:
            reader.stand_ins["http://127.0.0.1:8000"] = url
            reader.follow("guides/train.md", "Put in your own harness")
            reader.stand_ins["ep~5df3"] = reader.printed.split()[0]
            reader.follow("guides/train.md", "See whether the run is healthy")
            (overview,) = live_blocks("guides/train.md", "See whether the run is healthy")
            assert without_figures(overview) in without_figures(reader.printed)
            reader.follow("guides/train.md", "See why an episode branched")


def test_it_learns_on_sglang(tmp_path):
    """The engine is its own, since the weights change."""
    (launch,) = live_blocks("guides/train.md", "Go on to SGLang")
    with (
        sglang(*launch.partition("--model-path")[2].split()) as engine,
        serving("--backend", engine, "--episodes", tmp_path / "episodes.db") as server,
    ):
        assert_learns(as_typed(TRAIN, server.url), tmp_path)
        assert httpx.get(f"{engine}/model_info", trust_env=False).json()["weight_version"] == "6"


def test_it_takes_the_guides_harness_which_branches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    weights, grpo = models.add_weights(models.byte_level(tmp_path / "weights")), import_module("grpo")
    for block in blocks("guides/train.md", "Put in your own harness")[:2]:
        (tmp_path / block.option("file")).write_text(block.text.partition("with Client")[0])
    monkeypatch.setattr(grpo, "agent", runpy.run_path("play.py")["agent"])
    with grpo.local_server(str(weights)) as client:
        _, episodes = grpo.roll_out(client, ["tea"], grpo.GROUP)
    assert [len(samples) for samples in episodes] == [2] * grpo.GROUP

    def logprob(sample):
        ids = torch.from_numpy(sample.input_ids)
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        return logprobs[sample.loss_mask[1:]].sum().item()

    model, winner = AutoModelForCausalLM.from_pretrained(weights), episodes[-1]
    rewards = torch.tensor([float(samples is winner) for samples in episodes])
    assert grpo.learn(model, torch.optim.SGD(model.parameters(), lr=0.01), rewards, episodes) < 1e-3
    assert all(logprob(sample) > sample.logprobs.sum() for sample in winner)
