"""The example for TRL really trains. slime is not on PyPI, so its example has no test here."""

import os
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.docs import as_typed, live_blocks
from support.processes import HELLO, serving
from tokenkeep.client import Client
from tokenkeep_frontend.settings import DEFAULT_MODEL


def forward_pass(model_path, sample):
    """The logprobs of the sample's trained tokens."""
    model, ids = (
        AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32),
        torch.from_numpy(sample.input_ids),
    )
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return logprobs.numpy()[sample.loss_mask[1:]]


def test_trl_trains_and_the_server_follows(tmp_path):
    variables = {"PYTHONPATH": f"{os.environ['TOKENKEEP_LIVE_HOME']}/trainers"}
    (lines,) = live_blocks("reference/frameworks.md", "TRL")
    with (
        serving("--episodes", tmp_path / "episodes.db") as server,
        Client(server.url, server.key_file.read_text()) as client,
    ):
        command = as_typed(lines, server.url)
        result = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, check=False, timeout=900
        )
        assert result.returncode == 0, result.stderr[-4000:]
        played = [sample for episode in client.feed(wait=0) for sample in client.samples(episode.id)]
        with client.episode(sampling={"temperature": 1, "max_tokens": 8}) as rollout:
            headers = {"authorization": f"Bearer {rollout.api_key}"}
            server.http.post(f"{rollout.base_url}/chat/completions", json={"messages": HELLO}, headers=headers)
            (last,) = rollout.finish()

    versions = [set(sample.weight_version[sample.loss_mask]) for sample in [*played, last]]
    assert versions == [{"0"}] * 16 + [{"1"}] * 16 + [{"2"}] * 16 + [{"3"}]
    assert {len(sample.turns) for sample in played} == {2}
    sampled = pytest.approx(last.logprobs[last.loss_mask], abs=1e-3)
    assert forward_pass(tmp_path / "trl-grpo/served", last) == sampled
    assert forward_pass(DEFAULT_MODEL, last) != sampled
