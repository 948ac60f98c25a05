"""Real clients and the real router."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.engine import Engine, Script, logprob
from support.models import CONTEXT, TOOLS
from support.processes import (
    HELLO,
    KEEP_ALL,
    add_up,
    background,
    events_of,
    eventually,
    free_port,
    serving,
    status_of,
    wait_until_up,
)
from tokenkeep_frontend.settings import DEFAULT_MODEL


@pytest.fixture(scope="module")
def local():
    with serving() as server:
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


def test_the_router_over_two_engines(client_program, folder, tokens):
    ids, url = tokens(" one two three<|im_end|>"), f"http://127.0.0.1:{(port := free_port())}"
    engines = [Engine(folder).start() for _ in range(2)]
    command = [client_program("router", "python"), "-m", "sglang_router.launch_router", "--policy", "round_robin"]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    ]
    command += ["--health-check-interval-secs", 1, "--worker-urls", *(engine.url for engine in engines)]

    def play(script):
        for engine in engines:
            engine.play(script)

    with background(command) as router:
        wait_until_up(router, lambda: status_of(f"{url}/readiness") == 200)
        with serving("--backend", url) as server, ThreadPoolExecutor() as pool:
            assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == CONTEXT
            play(Script(ids))
            eventually(
                lambda: (
                    add_up(server.chat(stream=True, **KEEP_ALL).text)["ids"] == ids and all(e.requests for e in engines)
                )
            )

            for stream in True, False:  # a hang-up, while tokens flow or while a whole reply is awaited
                play(Script(ids * 10**4, "hang", pause=0.01))
                with (
                    pytest.raises(httpx.ReadTimeout),
                    server.http.stream(
                        "POST", "/v1/chat/completions", json={"messages": HELLO, "stream": stream}, timeout=1
                    ) as response,
                ):
                    raise httpx.ReadTimeout(next(response.iter_text()))
                eventually(lambda: any(e.requests for e in engines) and not any(e.running for e in engines))

            play(Script(ids * 40, pause=0.01))
            streams = [pool.submit(server.chat, stream=True, **KEEP_ALL) for _ in range(2)]
            eventually(lambda: all(engine.events_sent for engine in engines))
            engines[0].stop()
            lost, whole = sorted((stream.result().text for stream in streams), key=lambda text: "[DONE]" in text)
            assert "error" in events_of(lost)[-1] and add_up(whole)["ids"] == ids * 40

            play(Script(ids))
            assert [server.choice(**KEEP_ALL)["token_ids"] for _ in range(4)] == [ids] * 4
            assert server.http.get("/health").status_code == 200
            engines[1].stop()
            eventually(lambda: server.http.get("/health").status_code == 503)
