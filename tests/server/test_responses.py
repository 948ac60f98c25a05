import json

import openai
import pytest
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter

from support.engine import Script, logprob
from support.models import TOOLS
from support.processes import HELLO, events_of, scores

ROUTE = "/v1/responses"
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
SCORED = {"include": ["message.output_text.logprobs"]}
TURN = (
    "<think>",
    "hm",
    "</think>",
    "\n\n",
    " one",
    " two",
    "\n",
    '<tool_call>{"name": "run", "arguments": {"cmd": "ls"}}</tool_call>',
    "<|im_end|>",
)


@pytest.mark.parametrize("step", [1, 100])
@pytest.mark.parametrize("how", ["whole", "stream", "helper"])
def test_the_openai_client(server, engine, tokens, how, step):
    engine.play(Script(ids := tokens(*TURN), step=step, pause=0.001))
    fields = {"model": "any", "input": "Hello", "tools": FLAT_TOOLS, "extra_body": {"return_token_ids": True}, **SCORED}
    if how == "whole":
        response = server.openai.responses.create(**fields)
    elif how == "helper":
        with server.openai.responses.stream(**fields) as stream:
            response = stream.get_final_response()
    else:
        events = list(server.openai.responses.create(stream=True, **fields))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event for event in events if event.type == "response.output_text.delta"]
        assert [entry.token for event in deltas for entry in event.logprobs] == [" one", " two"]
        response = events[-1].response
    reasoning, message, call = response.output
    assert (response.status, reasoning.content[0].text, response.output_text) == ("completed", "hm", " one two")
    assert [entry.token for entry in message.content[0].logprobs] == [" one", " two"]
    assert (call.name, call.arguments, call.status) == ("run", '{"cmd": "ls"}', "completed")
    assert (response.prompt_token_ids, response.token_ids) == (engine.requests[0]["input_ids"], ids)
    assert scores(response.logprobs) == [(token, logprob(position, token)) for position, token in enumerate(ids)]
    assert (response.tokenkeep["stop"]["kind"], response.usage.output_tokens) == ("eos", len(ids))


def test_items_are_valid_by_openais_own_types(server, engine, tokens):
    engine.play(Script(tokens(*TURN)))
    output = server.post(ROUTE, input="Hello", tools=FLAT_TOOLS, **SCORED).json()["output"]
    assert [TypeAdapter(ResponseOutputItem).validate_python(item).type for item in output] == [
        "reasoning",
        "message",
        "function_call",
    ]


def test_every_event_and_the_usage_pass_the_sdks_strict_validation(server, engine, tokens):
    engine.play(Script(tokens(*TURN)))
    strict = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", _strict_response_validation=True)
    tools = [tool | {"strict": False} for tool in FLAT_TOOLS]
    *_, last = strict.responses.create(model="any", input="Hello", tools=tools, stream=True, **SCORED)
    whole = strict.responses.create(model="any", input="Hello", tools=tools, **SCORED)
    assert whole.usage == last.response.usage and whole.usage.output_tokens == len(tokens(*TURN))


def test_tokens_with_no_text_open_no_item_and_emit_no_event(server, engine, tokens):
    engine.play(Script(tokens("<|box|>", " one", "<|box|>", "<|im_end|>"), pause=0.005))
    events = events_of(server.post(ROUTE, input="Hello", stream=True, return_token_ids=True, **SCORED).text)
    assert " ".join(event["type"].removeprefix("response.") for event in events) == (
        "created in_progress output_item.added content_part.added output_text.delta "
        "output_text.done content_part.done output_item.done completed"
    )
    response = events[-1]["response"]
    assert [(item["type"], item["status"]) for item in response["output"]] == [("message", "completed")]
    assert [entry["token"] for entry in response["logprobs"]] == ["<|box|>", " one", "<|box|>", "<|im_end|>"]


def test_the_limit_makes_a_response_incomplete(server, engine, tokens):
    engine.play(Script(tokens(" one"), "length"))
    *_, last = server.openai.responses.create(model="any", input="Hello", max_output_tokens=1, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (last.response.output[0].status, engine.requests[0]["sampling_params"]["max_new_tokens"]) == (
        "incomplete",
        1,
    )


def test_output_items_go_back_in_as_the_chat_history_that_they_mean(server, engine, tokens):
    engine.play(Script(tokens(*TURN)))
    items = server.post(ROUTE, input="Hello", tools=FLAT_TOOLS).json()["output"]
    result = {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": "noon"}
    question = {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}
    server.post(ROUTE, instructions="Be brief.", input=[question, *items, result], tools=FLAT_TOOLS)
    turn = server.choice(tools=TOOLS)["message"]
    server.choice(
        messages=[{"role": "system", "content": "Be brief."}, *HELLO, turn, {"role": "tool", "content": "noon"}],
        tools=TOOLS,
    )
    assert engine.requests[1]["input_ids"] == engine.requests[3]["input_ids"]


def test_text_format_becomes_a_grammar(server, engine, tokens):
    engine.play(Script(tokens("{}<|im_end|>")))
    schema = {"type": "object", "required": ["tea"]}
    server.post(ROUTE, input="Hello", text={"format": {"type": "json_schema", "name": "x", "schema": schema}})
    assert json.dumps(schema) in engine.requests[0]["sampling_params"]["structural_tag"]


def test_a_failure_in_mid_stream_raises_in_the_client(server, engine, tokens):
    engine.play(Script(tokens(" one two"), "cut", pause=0.02))
    with pytest.raises(openai.APIError, match="broke off"):
        list(server.openai.responses.create(model="any", input="Hello", stream=True))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
    ],
)
def test_bad_requests(server, fields, param):
    response = server.post(ROUTE, **{"input": "Hello", **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_message_from_another_agent_is_a_users(model):
    parts = [{"type": "input_text", "text": "Task: "}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}
    assert model.prompt(ROUTE, input=[item]) == model.prompt(ROUTE, input="Task: Count.")
