"""Real clients."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from live.conftest import without_admin_key
from support.engine import Script, logprob
from support.models import TOOLS
from support.processes import (
    HELLO,
    background,
    events_of,
    free_port,
    serving,
    status_of,
    wait_until_up,
)
from tokenkeep_frontend.settings import DEFAULT_MODEL


@pytest.fixture(scope="module")
def local():
    with serving(env=without_admin_key()) as server:
        yield server


@pytest.mark.parametrize(("server_name", "tokenizer"), [("smol", "huggingface"), ("local", "remote")])
def test_lm_evals_log_likelihoods_match_a_forward_pass(request, client_program, tmp_path, server_name, tokenizer):
    url = request.getfixturevalue(server_name).url
    settings = f"model={DEFAULT_MODEL},base_url={url}/v1/completions,tokenizer_backend={tokenizer}"
    command = [
        client_program("lm-eval", "lm_eval"),
        "--model",
        "local-completions",
        "--model_args",
        settings,
        "--batch_size",
        "2",
    ]
    command += ["--tasks", "capitals", "--include_path", ".", "--log_samples", "--output_path", tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parent / "task", capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]

    encode, network = (
        AutoTokenizer.from_pretrained(DEFAULT_MODEL).encode,
        AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32),
    )
    got, wanted = [], []
    for sample in map(json.loads, next(tmp_path.rglob("samples_*.jsonl")).read_text().splitlines()):
        got += [float(score) for score, _ in sample["filtered_resps"]]
        for arguments in sample["arguments"].values():
            start, ids = len(encode(arguments["arg_0"])), encode(arguments["arg_0"] + arguments["arg_1"])
            rows = network(torch.tensor([ids])).logits[0].log_softmax(-1)
            wanted.append(sum(rows[position - 1, ids[position]].item() for position in range(start, len(ids))))
    assert len(got) == 6 and got == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("step", [1, 100])
def test_litellm_delivers_every_logprob_of_a_streamed_call(client_program, server, engine, tokens, tmp_path, step):
    ids = tokens(
        '<think>\nhm\n</think>\n\n<tool_call>\n{"name": "run", "arguments": {"cmd": "ls"}}\n</tool_call><|im_end|>'
    )
    engine.play(Script(ids, step=step, pause=0.01))
    route = {
        "model_name": "kept",
        "litellm_params": {"model": "openai/scripted", "api_base": f"{server.url}/v1", "api_key": "none"},
    }
    (config := tmp_path / "litellm.yaml").write_text(
        json.dumps({"model_list": [route], "general_settings": {"master_key": "sk-" + os.urandom(16).hex()}})
    )
    key, url = (
        json.loads(config.read_text())["general_settings"]["master_key"],
        f"http://127.0.0.1:{(port := free_port())}",
    )
    command = [client_program("litellm", "litellm"), "--config", config, "--host", "127.0.0.1", "--port", port]
    with background(command, env=os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}) as proxy:
        wait_until_up(proxy, lambda: status_of(f"{url}/health/liveliness") == 200)
        body = {"model": "kept", "messages": HELLO, "tools": TOOLS, "logprobs": True, "stream": True}
        text = httpx.post(
            f"{url}/v1/chat/completions",
            json=body,
            headers={"authorization": f"Bearer {key}"},
            timeout=120,
            trust_env=False,
        ).text
    choices = [choice for chunk in events_of(text) for choice in chunk["choices"]]
    entries = [entry for choice in choices for entry in (choice.get("logprobs") or {}).get("content") or []]
    assert [entry["logprob"] for entry in entries] == [
        logprob(position, token) for position, token in enumerate(ids)
    ], text
    parts = [
        call["function"].get("arguments", "") for choice in choices for call in choice["delta"].get("tool_calls") or []
    ]
    assert "".join(parts) == '{"cmd": "ls"}'
