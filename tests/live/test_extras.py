"""Experts, masks and scores are those of the real SGLang's `/generate`, with a tiny Qwen3-MoE of random weights."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from uuid import uuid4

import httpx
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from live.conftest import INCREMENTAL, sglang, sglang_process, tell
from support import models
from support.docs import blocks
from support.extras import ALL_EXTRAS, decode_experts, extras_of
from support.processes import HELLO, serving
from tokenkeep.client import Client

LENGTH = 12
GREEDY = {"temperature": 0, "max_tokens": LENGTH, "ignore_eos": True, "return_token_ids": True}
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def moe_folder(tmp_path_factory):
    folder = models.with_experts(models.byte_level(tmp_path_factory.mktemp("moe")))
    config = json.loads((folder / "config.json").read_text())
    models.add_weights(folder)
    (folder / "config.json").write_text(json.dumps(config))  # SGLang reads the names that the model's makers use
    return folder


@pytest.fixture(scope="module")
def moe_engine(moe_folder):
    with sglang(moe_folder, INCREMENTAL, "--enable-return-routed-experts") as url:
        yield url


@pytest.fixture(scope="module", params=["engine", "router"])
def front(request, moe_engine, routing, tmp_path_factory):
    flags = ["--episodes", tmp_path_factory.mktemp("store") / "episodes.db", "--resume-timeout", 60, "--backend"]
    if request.param == "engine":
        with serving(*flags, moe_engine) as server:
            yield server
    else:
        with routing("--worker-urls", moe_engine) as router, serving(*flags, router) as server:
            yield server


@pytest.fixture(scope="module")
def prompt(front):
    return front.post("/tokenize", messages=HELLO).json()["tokens"]


@pytest.fixture(scope="module")
def network(moe_folder):
    return AutoModelForCausalLM.from_pretrained(moe_folder)


def generated(engine, prompt, count=LENGTH, **fields):
    sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    reply = tell(f"{engine}/generate", input_ids=prompt, sampling_params=sampling, return_logprob=True, **fields)
    return reply["meta_info"] | {"ids": reply["output_ids"]}


def close(values):
    return pytest.approx(np.array(values, float), abs=1e-3, nan_ok=True)


def experts_by_forward_pass(network, ids):
    logits = network(torch.tensor([ids]), output_router_logits=True).router_logits
    return np.sort(torch.stack([layer.topk(2).indices for layer in logits], 1).numpy()).tolist()


def check_against(found, direct, prompt, start=0):
    count = len(found["ids"])
    assert found["ids"] == direct["ids"][:count]
    assert found["experts"] == decode_experts(direct["routed_experts"], (-1, 2, 2))[: len(prompt) + count - 1 - start]
    assert found["output_token_sampling_mask"] == direct["output_token_sampling_mask"][:count]
    for key in "output_token_sampling_logprobs", "output_token_ids_logprobs":
        assert np.array(found[key], float) == close(direct[key][:count])


@both_ways
@pytest.mark.parametrize("start", [0, 3])
def test_all_are_what_generate_gives(front, moe_engine, prompt, stream, start):
    fields = ALL_EXTRAS | {"routed_experts_start_len": start}
    found = extras_of(front.chat(**GREEDY, **fields, stream=stream))
    assert len(found["ids"]) == LENGTH
    check_against(found, generated(moe_engine, prompt, **fields), prompt, start)


@both_ways
def test_under_a_stop_string(front, moe_engine, prompt, stream):
    """The limit is far off, so the experts come with an abort."""
    entries = front.choice(**GREEDY, logprobs=True)["logprobs"]["content"]
    stop = next(entry["token"] for entry in entries[2:] if entry["token"].strip().isalnum())
    fields = GREEDY | {"max_tokens": 3000, "stop": stop, "stop_scope": "all", "stream": stream}
    found = extras_of(front.chat(**fields, **ALL_EXTRAS))
    assert 0 < len(found["ids"]) <= LENGTH
    check_against(found, generated(moe_engine, prompt, **ALL_EXTRAS), prompt)


@both_ways
def test_a_mask_is_what_top_k_leaves_of_an_independent_forward_pass(front, network, prompt, stream):
    fields = {"temperature": 1, "top_k": 4, "return_sampling_mask": True, "sampling_logprobs_mode": "support"}
    found = extras_of(front.chat(**GREEDY | fields, stream=stream))
    top = network(torch.tensor([prompt + found["ids"]])).logits[0, len(prompt) - 1 : -1].detach().topk(4)
    assert found["output_token_sampling_mask"] == top.indices.tolist()
    assert np.array(found["output_token_sampling_logprobs"]) == close(top.values.log_softmax(-1).tolist())


def test_a_mask_without_top_k_is_the_clients_fault_and_opens_no_circuit(front):
    for _ in range(12):
        response = front.chat(return_sampling_mask=True, top_k=-1)
        assert (response.status_code, "top_k" in response.json()["error"]["message"]) == (400, True)
    assert front.choice(max_tokens=1)


@both_ways
@pytest.mark.parametrize("start", [0, 3, -1])
def test_a_prompts_scores_are_what_generate_gives(front, moe_engine, prompt, stream, start):
    fields = {"logprob_start_len": start % len(prompt), "token_ids_logprob": [9, 7]}
    direct = generated(moe_engine, prompt, 0, top_logprobs_num=2, **fields)
    found = extras_of(front.post("/v1/completions", prompt=prompt, max_tokens=0, logprobs=2, stream=stream, **fields))
    assert np.array(found["input_token_logprobs"], float) == close(direct["input_token_logprobs"])
    for key in "input_top_logprobs", "input_token_ids_logprobs":
        assert found[key][0] is None and np.array(found[key][1:], float) == close(direct[key][1:])


def test_scores_that_start_at_the_prompts_end_are_none(front, prompt):
    found = extras_of(front.chat(**GREEDY, prompt_logprobs=1, logprob_start_len=len(prompt)))
    assert (found["prompt_logprobs"], len(found["ids"])) == ([None] * len(prompt), LENGTH)


def test_prompt_logprobs_ignore_temperature_and_use_the_cache(front, network, prompt):
    front.choice(max_tokens=1)
    reply = front.chat(max_tokens=1, temperature=0.5, prompt_logprobs=0, logprob_start_len=4).json()
    rows = network(torch.tensor([prompt])).logits[0].detach().log_softmax(-1)
    scores = [
        entry[str(token)]["logprob"] for entry, token in zip(reply["prompt_logprobs"][5:], prompt[5:], strict=True)
    ]
    assert np.array(scores) == close([rows[at - 1, prompt[at]] for at in range(5, len(prompt))])
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 4


def test_requests_that_ask_for_different_things_share_a_batch(front):
    asked = [{}, {"logprobs": True}, {"prompt_logprobs": 2}, *({key: value} for key, value in ALL_EXTRAS.items())]
    with ThreadPoolExecutor(len(asked)) as pool:
        found = list(pool.map(lambda fields: extras_of(front.chat(**GREEDY | fields | {"max_tokens": 40})), asked))
    assert [each["ids"][:LENGTH] for each in found] == [found[0]["ids"][:LENGTH]] * len(asked)


def interrupted(server, fields, interrupt):
    body = {"messages": HELLO, "stream": True, **fields, "max_tokens": 300}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        parts = response.iter_text()
        first = next(parts)
        interrupt()
        return extras_of(httpx.Response(200, headers=response.headers, text=first + "".join(parts)))


def test_they_are_joined_over_a_pause(front, moe_engine, network, prompt):
    def pause():
        tell(f"{moe_engine}/pause_generation", mode="abort")
        tell(f"{moe_engine}/continue_generation")

    found = interrupted(front, GREEDY | ALL_EXTRAS, pause)
    assert "tokenkeep_resumes_total 1.0" in front.http.get("/metrics").text
    assert (found["warnings"], found["output_token_sampling_mask"]) == ([], [[token] for token in found["ids"]])
    assert np.sort(found["experts"]).tolist() == experts_by_forward_pass(network, prompt + found["ids"][:-1])


def test_experts_that_a_dying_engine_takes_are_computed_again(moe_folder, moe_engine, routing, network):
    """Requests for experts go round the router, and the one with a given key always to the same engine."""
    with ExitStack() as stack:
        flags = INCREMENTAL, "--enable-return-routed-experts", "--weight-version", "doomed"
        doomed, process = stack.enter_context(sglang_process(moe_folder, *flags))
        router = stack.enter_context(routing("--worker-urls", doomed, moe_engine, engines=2))
        server = stack.enter_context(serving("--backend", router, "--resume-timeout", 120))
        for key in map(str, range(64)):
            fields = GREEDY | {"return_routed_experts": True, "routing_key": key}
            if server.choice(**fields)["tokenkeep"]["weight_versions"][0]["version"] == "doomed":
                break
        found = interrupted(server, fields, lambda: os.killpg(process.pid, signal.SIGKILL))
    assert found["warnings"] == ["experts_recomputed"]
    wanted = experts_by_forward_pass(network, found["prompt_token_ids"] + found["ids"][:-1])
    assert np.sort(found["experts"]).tolist() == wanted


def test_an_episodes_experts_are_those_of_an_independent_forward_pass(front, network):
    url, messages = f"/episodes/{uuid4().hex}", []
    front.http.put(url, json={"columns": {"routed_experts": True, "sampling_mask": True}}).raise_for_status()
    for question in "one", "two", "three":
        messages.append({"role": "user", "content": question})
        reply = front.post(f"{url}/v1/chat/completions", messages=messages, max_tokens=10).raise_for_status()
        messages.append(reply.json()["choices"][0]["message"])
    (sample,) = front.http.get(url).json()["samples"]
    assert np.sort(sample["routed_experts"][:-1]).tolist() == experts_by_forward_pass(network, sample["input_ids"][:-1])
    columns = zip(sample["input_ids"], sample["sampling_mask"], strict=True)
    assert [int(token in mask) for token, mask in columns] == sample["loss_mask"]


def test_the_documented_examples_run(front):
    def run_agent(base_url, api_key):
        body, headers = {"messages": HELLO, "max_tokens": 20}, {"authorization": f"Bearer {api_key}"}
        front.http.post(f"{base_url}/chat/completions", json=body, headers=headers).raise_for_status()

    with Client(front.url, front.key_file.read_text()) as client:
        names = {"client": client, "run_agent": run_agent}
        for block in blocks("reference/client.md", "Routing replay", "A teacher's scores"):
            exec(block.text.replace("http://127.0.0.1:8000", front.url), names)
    assert names["experts"].shape == (len(names["ids"]), 2, 2)
    assert len(names["scores"]) == names["sample"].loss_mask.sum() > 0


def test_an_engine_without_the_flag_is_named(moe_folder):
    with sglang(moe_folder) as engine, serving("--backend", engine) as server:
        response = server.chat(return_routed_experts=True)
        assert "--enable-return-routed-experts" in response.text
        assert response.status_code == 400
        found = extras_of(server.chat(**GREEDY, stream=True, return_sampling_mask=True))  # its events are cumulative
        assert found["output_token_sampling_mask"] == [[token] for token in found["ids"]]
