"""Real clients."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from live.conftest import without_admin_key
from support.docs import live_blocks
from support.engine import Script, logprob
from support.harnesses import python_lines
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
    (line,) = live_blocks("reference/harnesses.md", "lm-eval")
    line = line.replace("\\\n", "").replace("http://127.0.0.1:8000", url).replace("=remote", f"={tokenizer}")
    program, *arguments = shlex.split(line.replace("TASK", "capitals").replace("NAME", DEFAULT_MODEL))
    command = [client_program("lm-eval", program), *arguments, "--batch_size", "2"]
    command += ["--include_path", ".", "--log_samples", "--output_path", tmp_path]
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
    (routes,) = live_blocks("reference/harnesses.md", "LiteLLM")
    key, port, config = "sk-" + os.urandom(16).hex(), free_port(), tmp_path / "litellm.yaml"
    config.write_text(routes.replace("http://127.0.0.1:8000", server.url) + f"general_settings:\n  master_key: {key}\n")
    url = f"http://127.0.0.1:{port}"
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


def test_the_agents_sdk_as_the_manual_sets_it_up(server, engine, tokens, tmp_path):
    engine.play(Script(tokens("tea<|im_end|>")))
    (program,) = live_blocks("reference/harnesses.md", "OpenAI Agents SDK")
    program += "print(agents.Runner.run_sync(agent, 'Hello').final_output)"
    assert python_lines(program, server.url, tmp_path) == ["tea"]


def test_langchain_as_the_manual_sets_it_up(server, engine, tokens, tmp_path):
    engine.play(Script(tokens("tea<|im_end|>")))
    (program,) = live_blocks("reference/harnesses.md", "LangChain")
    assert python_lines(program + "print(model.invoke('Hello').text)", server.url, tmp_path) == ["tea"]
