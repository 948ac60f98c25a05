"""Streams that go on through what trainers and clusters do to the real SGLang."""

import os
import shutil
import signal
from contextlib import ExitStack

import pytest
import torch
from transformers import AutoModelForCausalLM

from live.conftest import tell
from support.processes import HELLO, KEEP_ALL, add_up, serving

TOKENS = 600
BODY = {"messages": HELLO, "stream": True, "max_tokens": TOKENS, "ignore_eos": True, "temperature": 1, **KEEP_ALL}


def begin(server, stack):
    """Returns once a stream has its first token, with a function that reads it to its end."""
    parts = stack.enter_context(server.http.stream("POST", "/v1/chat/completions", json=BODY)).iter_text()
    first = next(parts)
    return lambda: add_up(first + "".join(parts))


def versions_in(reply):
    return [each["version"] for each in reply["last"]["tokenkeep"]["weight_versions"]]


def assert_on_policy(reply, folders):
    """Each logprob is that of an independent pass over all tokens before it, with the weights that are named for it."""
    (prompt,), ids, wanted = reply["prompts"], reply["ids"], []
    assert (len(ids), reply["last"]["finish_reason"]) == (TOKENS, "length")
    for each in reply["last"]["tokenkeep"]["weight_versions"]:
        network = AutoModelForCausalLM.from_pretrained(folders[each["version"]])
        rows = network(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].detach().log_softmax(-1)
        wanted += rows[range(TOKENS), ids].tolist()[slice(*each["tokens"])]
    assert [entry["logprob"] for entry in reply["entries"]] == pytest.approx(wanted, abs=1e-3)


def test_a_stream_goes_on_through_a_weight_update(own_engine, tiny_folder, tmp_path):
    engine, _ = own_engine
    trained = shutil.copytree(tiny_folder, tmp_path / "trained")
    torch.manual_seed(1)
    AutoModelForCausalLM.from_config(AutoModelForCausalLM.from_pretrained(trained).config).save_pretrained(trained)
    with serving("--backend", engine, "--resume-timeout", 120) as server, ExitStack() as stack:
        read = begin(server, stack)
        tell(f"{engine}/pause_generation", mode="abort")
        tell(f"{engine}/update_weights_from_disk", model_path=str(trained), weight_version="new")
        stack.callback(tell, f"{engine}/update_weights_from_disk", model_path=str(tiny_folder), weight_version="old")
        tell(f"{engine}/continue_generation")
        reply = read()
    assert versions_in(reply) == ["old", "new"]
    assert_on_policy(reply, {"old": tiny_folder, "new": trained})


def test_a_stream_goes_on_when_one_of_two_engines_dies(own_engine, plain_engine, routing, tiny_folder):
    doomed, process = own_engine
    with ExitStack() as stack:
        url = stack.enter_context(routing("--policy", "round_robin", "--worker-urls", doomed, plain_engine, engines=2))
        server = stack.enter_context(serving("--backend", url, "--resume-timeout", 120))
        # The router takes them in turn, so after the other engine comes the doomed one.
        while server.choice(max_tokens=1, **KEEP_ALL)["tokenkeep"]["weight_versions"][0]["version"] != "default":
            pass
        read = begin(server, stack)
        os.killpg(process.pid, signal.SIGKILL)
        reply = read()
    assert versions_in(reply) == ["old", "default"]
    assert_on_policy(reply, dict.fromkeys(["old", "default"], tiny_folder))
