"""A real model calls a tool and answers from its result, in each dialect."""

import json

import anthropic
import pytest
import torch
from transformers import AutoModelForCausalLM

from support import harnesses
from support.processes import serving

QUESTION = {"role": "user", "content": "What is the weather in Boston right now?"}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
RESULT = '{"temperature": 17, "sky": "foggy"}'


@pytest.fixture(scope="module")
def granite(granite_engine, tmp_path_factory):
    with serving("--backend", granite_engine, "--episodes", tmp_path_factory.mktemp("store") / "episodes.db") as server:
        yield server


def test_chat(granite):
    tools = [{"type": "function", "function": WEATHER | {"parameters": SCHEMA}}]
    fields = {"model": "any", "tools": tools, "temperature": 0, "max_tokens": 80}
    message = granite.openai.chat.completions.create(messages=[QUESTION], **fields).choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Boston"})
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    answer = granite.openai.chat.completions.create(messages=[QUESTION, message, result], **fields)
    assert "17" in answer.choices[0].message.content


def test_responses(granite):
    tools = [{"type": "function", **WEATHER, "parameters": SCHEMA}]
    fields = {"model": "any", "tools": tools, "temperature": 0, "max_output_tokens": 80}
    (call,) = granite.openai.responses.create(input=[QUESTION], **fields).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Boston"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "17" in granite.openai.responses.create(input=[QUESTION, call, result], **fields).output_text


def test_messages(granite):
    tools = [WEATHER | {"input_schema": SCHEMA}]
    fields = {"model": "any", "tools": tools, "extra_body": {"temperature": 0}, "max_tokens": 80}
    with anthropic.Anthropic(base_url=granite.url, api_key="none") as client:
        with client.messages.stream(messages=[QUESTION], **fields) as stream:
            (call,) = stream.get_final_message().content
        assert (call.name, call.input) == ("get_weather", {"city": "Boston"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        history = [QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        assert "17" in client.messages.create(messages=history, **fields).content[0].text


def test_a_forward_pass_over_an_agents_episode_gives_its_logprobs(granite, tmp_path):
    """At temperature 0, SGLang's logprobs are the model's own. The grammar of strict tools would change them."""
    granite.http.put("/episodes/weather", json={"sampling": {"temperature": 0, "max_tokens": 60}}).raise_for_status()
    questions = [QUESTION["content"], "Should I take a coat?"]
    answers = harnesses.python_harness("agents_sdk", "loose", f"{granite.url}/episodes/weather", questions, tmp_path)
    (sample,) = granite.post("/episodes/weather/finish", reward=1).json()["samples"]
    assert "17" in answers[0] and len(sample["turns"]) >= 3 and sample["turns"][0]["finish_reason"] == "tool_calls"

    network = AutoModelForCausalLM.from_pretrained(
        granite.http.get("/v1/models").json()["data"][0]["id"], dtype="float32"
    )
    ids, trained = torch.tensor(sample["input_ids"]), torch.tensor(sample["loss_mask"]).nonzero()[:, 0]
    with torch.no_grad():
        rows = network(ids[None]).logits[0, trained - 1].log_softmax(-1)
    recomputed = rows[range(len(trained)), ids[trained]].tolist()
    assert [sample["logprobs"][at] for at in trained] == pytest.approx(recomputed, abs=1e-3)
