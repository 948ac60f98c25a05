"""Anthropic's Messages API, through its own SDK."""

import json

import anthropic
import pytest

from support.engine import Script, logprob
from support.models import CONTEXT, TOOLS
from support.processes import HELLO, KEEP_ALL, events_of, run, scores, serving

ROUTE = "/v1/messages"
OWN_TOOLS = [{"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]} for tool in TOOLS]
ASKED = {"model": "any", "max_tokens": 200, "messages": HELLO}
CALL = '<tool_call>{"name": "run", "arguments": {"cmd": "ls"}}</tool_call>'
TURN = ("<think>", "hm", "</think>", "\n\n", " one", "<|box|>", " two", "\n", CALL, "<|im_end|>")


@pytest.fixture
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        client._strict_response_validation = True
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def streamed(**fields):
        with client.messages.stream(**ASKED | fields) as stream:
            return stream.get_final_message()

    return streamed if request.param == "streamed" else lambda **fields: client.messages.create(**ASKED | fields)


@pytest.fixture
def prompt_of(server, engine, tokens):
    def prompt(route=ROUTE, **fields):
        engine.play(Script(tokens(" one<|im_end|>")))
        response = server.post(route, **ASKED | fields)
        assert response.status_code == 200, response.text
        return server.post("/detokenize", tokens=engine.requests[0]["input_ids"]).json()["text"]

    return prompt


@pytest.mark.parametrize("step", [1, 100])
def test_thinking_text_and_a_call_are_a_block_each(ask, engine, tokens, step):
    engine.play(Script(ids := tokens(*TURN), step=step, pause=0.001))
    message = ask(tools=OWN_TOOLS)
    thinking, text, call = message.content
    assert (thinking.thinking, text.text, call.name, call.input) == ("hm", " one two", "run", {"cmd": "ls"})
    assert thinking.signature and message.stop_reason == "tool_use"
    assert (message.usage.input_tokens, message.usage.output_tokens) == (len(engine.requests[0]["input_ids"]), len(ids))


@pytest.mark.parametrize("stream", [False, True])
def test_the_final_message_has_every_token(server, engine, tokens, stream):
    engine.play(Script(ids := tokens(*TURN)))
    response = server.post(ROUTE, **ASKED, **KEEP_ALL, tools=OWN_TOOLS, stream=stream)
    final = events_of(response.text)[-2] if stream else response.json()
    assert (final["prompt_token_ids"], final["token_ids"]) == (engine.requests[0]["input_ids"], ids)
    assert scores(final["logprobs"]) == [(token, logprob(position, token)) for position, token in enumerate(ids)]
    assert final["tokenkeep"]["stop"]["kind"] == "eos"


def test_a_streams_events_are_named_and_in_order(server, engine, tokens):
    engine.play(Script(tokens("<|box|>", " one", "<|im_end|>"), pause=0.005))
    text = server.post(ROUTE, **ASKED, stream=True).text
    names = "message_start content_block_start content_block_delta content_block_stop message_delta message_stop"
    assert " ".join(event["type"] for event in events_of(text)) == names
    assert " ".join(line[7:] for line in text.split("\n") if line.startswith("event: ")) == names


def test_a_stop_sequence_is_named(ask, engine, tokens):
    engine.play(Script(tokens(" one END more<|im_end|>")))
    message = ask(stop_sequences=["END"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" one ", "stop_sequence", "END")


@pytest.mark.parametrize("end", ["length", "stop"])
def test_a_call_that_was_cut_says_so_and_is_taken_back(ask, engine, tokens, end):
    cut = tokens('<tool_call>{"name": "run", "arguments": {"cmd": "l', *["<|im_end|>"] * (end == "stop"))
    engine.play(Script(cut, end), Script(tokens(" one<|im_end|>")))
    message = ask(tools=OWN_TOOLS)
    assert message.stop_reason == "max_tokens" and "cmd" not in message.content[0].input
    result = {"type": "tool_result", "tool_use_id": message.content[0].id, "content": "no"}
    history = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert ask(tools=OWN_TOOLS, messages=history).stop_reason == "end_turn"


def test_arguments_that_are_no_object_are_kept_as_text(server, engine, tokens):
    engine.play(Script(tokens('<tool_call>{"name": "run", "arguments": [1]}</tool_call><|im_end|>')))
    message = server.post(ROUTE, **ASKED, tools=OWN_TOOLS).json()
    assert message["content"][0]["input"] == {"INVALID_JSON": "[1]"}
    assert [warning["code"] for warning in message["tokenkeep"]["warnings"]] == ["invalid_arguments"]


def test_blocks_give_the_prompt_of_the_chat_that_they_mean(prompt_of):
    blocks = [
        {"type": "thinking", "thinking": "hm", "signature": "s"},
        {"type": "text", "text": "So"},
        {"type": "tool_use", "id": "a", "name": "run", "input": {"cmd": "é", "dry": None}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "noon"}]}
    system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in ("One.", "Two.")]
    history = [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    call = {"id": "a", "function": {"name": "run", "arguments": '{"cmd": "é", "dry": null}'}}
    chat = [
        {"role": "system", "content": "One.\nTwo."},
        *HELLO,
        {"role": "assistant", "reasoning": "hm", "content": "So", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "noon"},
    ]
    wanted = prompt_of("/v1/chat/completions", messages=chat, tools=TOOLS)
    assert prompt_of(system=system, messages=history, tools=OWN_TOOLS) == wanted


def test_a_failed_result_says_so_and_comes_before_the_text_beside_it(prompt_of):
    call = {"type": "tool_use", "id": "a", "name": "now", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no clock", "is_error": True}
    reply = {"role": "user", "content": [{"type": "text", "text": "Hurry"}, result]}
    prompt = prompt_of(messages=[*HELLO, {"role": "assistant", "content": [call]}, reply])
    assert "tool\nError: no clock<|im_end|>\n<|im_start|>user\nHurry" in prompt


def test_a_last_message_of_the_assistants_is_continued(prompt_of):
    assert prompt_of(messages=[*HELLO, {"role": "assistant", "content": "It is"}]).endswith("assistant\nIt is")


def test_thinking_is_switched_off(prompt_of):
    assert prompt_of(thinking={"type": "disabled"}).endswith("</think>\n\n")


def test_claude_codes_bookkeeping_changes_no_prompt(prompt_of):
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1a2b;"}, {"type": "text", "text": "Be brief."}]
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    assert prompt_of(system=system, context_management=edits, metadata={"user_id": "a"}) == prompt_of(
        system="Be brief."
    )


@pytest.mark.parametrize(("budget", "codes"), [(100, []), (1, ["thinking_over_budget"])])
def test_a_thinking_budget_that_was_passed_is_warned_of(server, engine, tokens, budget, codes):
    engine.play(Script(tokens("<think> one two</think> three<|im_end|>")))
    thinking = {"type": "enabled", "budget_tokens": budget}
    message = server.post(ROUTE, **ASKED, thinking=thinking, return_token_ids=True).json()
    assert [warning["code"] for warning in message["tokenkeep"]["warnings"]] == codes


@pytest.mark.parametrize(
    ("own", "chats"),
    [
        ({"type": "any"}, {"tool_choice": "required"}),
        ({"type": "tool", "name": "now"}, {"tool_choice": {"type": "function", "function": {"name": "now"}}}),
        ({"type": "auto", "disable_parallel_tool_use": True}, {"parallel_tool_calls": False}),
    ],
)
def test_tool_choice_gives_chats_grammar(server, engine, tokens, own, chats):
    engine.play(Script(tokens(CALL, "<|im_end|>")))
    server.post(ROUTE, **ASKED, tools=OWN_TOOLS, tool_choice=own)
    server.chat(tools=TOOLS, **chats)
    first, second = (request["sampling_params"]["structural_tag"] for request in engine.requests)
    assert first == second


def test_a_server_tool_is_not_offered_and_is_warned_of(server, engine, tokens):
    engine.play(Script(tokens(" one<|im_end|>")))
    message = server.post(ROUTE, **ASKED, tools=[{"type": "web_search_20250305", "name": "web_search"}]).json()
    assert [warning["code"] for warning in message["tokenkeep"]["warnings"]] == ["tool_not_offered"]


def test_count_tokens_counts_the_prompt(client, engine, tokens):
    engine.play(Script(tokens(" one<|im_end|>")))
    fields = {"model": "any", "messages": HELLO, "system": "Be brief.", "tools": OWN_TOOLS}
    client.messages.create(max_tokens=5, **fields)
    assert client.messages.count_tokens(**fields).input_tokens == len(engine.requests[0]["input_ids"])


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"max_tokens": None}, "max_tokens: "),
        ({"max_tokens": CONTEXT}, "input length and `max_tokens` exceed context limit: "),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role: "),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "messages[0].content[0]: "),
        ({"system": [{"type": "text"}]}, "system[0].text: "),
        ({"stop_sequences": ["a" * 2000]}, "stop_sequences: "),
        ({"stop_sequences": [1]}, "stop_sequences[0]: "),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema: "),
        ({"tools": TOOLS}, "tools[0].type: "),
        ({"tools": OWN_TOOLS, "tool_choice": {"type": "tool", "name": "fly"}}, "tool_choice: "),
        ({"thinking": {"type": "enabled", "budget_tokens": "many"}}, "thinking.budget_tokens: "),
        ({"output_config": {"format": {"type": "xml"}}}, "output_config.format: "),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management.edits[0]: "),
        ({"mcp_servers": [{}]}, "mcp_servers: "),
    ],
)
def test_an_error_is_this_apis_and_names_the_clients_field(server, fields, start):
    response = server.post(ROUTE, **ASKED | fields)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert body["error"]["message"].startswith(start)


def test_a_failure_in_mid_stream_raises_in_the_client(client, engine, tokens):
    engine.play(Script(tokens(" one two"), "cut", pause=0.02))
    with pytest.raises(anthropic.APIStatusError, match="broke off"):
        list(client.messages.create(**ASKED, stream=True))


@pytest.fixture(scope="module")
def recording(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    with serving("--backend", engine.url, "--api-key", "secret", "--record", folder) as server:
        yield server, folder


@pytest.mark.parametrize("key", [{"api_key": "secret"}, {"auth_token": "secret"}])
def test_the_key_may_come_in_either_header(recording, key):
    with anthropic.Anthropic(base_url=recording[0].url, **key) as client:
        assert client.messages.count_tokens(model="any", messages=HELLO).input_tokens > 0
        assert [model.id for model in client.models.list()] == ["scripted"]


def test_a_wrong_key_is_this_apis_error(recording):
    body = recording[0].http.post(ROUTE, json=ASKED, headers={"x-api-key": "other"}).json()
    assert body["error"]["type"] == "authentication_error" and "x-api-key" in body["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_recording_replays_to_the_same_bytes_and_is_inspected_as_the_saved_reply_is(
    recording, engine, tokens, tmp_path, stream
):
    server, folder = recording
    engine.play(Script(ids := tokens(*TURN)))
    body = ASKED | KEEP_ALL | {"tools": OWN_TOOLS, "stream": stream}
    response = server.http.post(ROUTE, json=body, headers={"x-api-key": "secret"})
    (recorded,) = folder.glob(f"*{response.headers['x-request-id']}.jsonl")
    assert run("replay", recorded, *["--stream"] * stream).stdout.strip() == response.text.strip()

    (saved := tmp_path / "reply").write_text(response.text)
    reports = [json.loads(run("inspect", "--json", path).stdout) for path in (saved, recorded)]
    assert reports[0]["choices"] == reports[1]["choices"] and reports[0]["findings"] == []
    assert [token["id"] for token in reports[0]["choices"][0]["tokens"]] == ids


def test_inspect_asks_this_route(server, engine, tokens):
    engine.play(Script(ids := tokens(" one<|im_end|>")))
    report = json.loads(run("inspect", "--json", "--url", server.url + ROUTE).stdout)
    assert [token["id"] for token in report["choices"][0]["tokens"]] == ids and "delta.stop_reason" in report["fields"]


@pytest.mark.parametrize("depth", [120, 125, 200, 700])
def test_a_call_comes_back_however_deep_its_arguments_are(server, engine, tokens, depth):
    arguments = '{"cmd": ' + "[" * depth + "]" * depth + "}"
    engine.play(
        Script(tokens(f'<tool_call>{{"name": "run", "arguments": {arguments}}}</tool_call><|im_end|>'), step=999)
    )
    (call,) = server.post(ROUTE, **ASKED, tools=OWN_TOOLS).json()["content"]
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "done"}
    history = [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    response = server.post(ROUTE, messages=history, max_tokens=5, tools=OWN_TOOLS, return_token_ids=True)
    assert arguments in server.post("/detokenize", tokens=response.json()["prompt_token_ids"]).json()["text"]
