"""Tools that are not functions, `allowed_tools`, and errors in the client's own names."""

import json

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from support.frontend import CHAT, RESPONSES, ApiError
from support.processes import HELLO, events_of
from tokenkeep import Step
from tokenkeep.steps import regroup

FIND = {"type": "function", "name": "find", "description": "Find one.", "parameters": {}, "strict": False}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
DESK = {"type": "namespace", "name": "desk", "description": "The help desk.", "tools": [FIND, PATCH]}
TOOLS = [DESK, FIND, PATCH, {"type": "web_search"}]
CHAT_TOOLS = [{"type": "custom", "custom": {"name": "patch"}}, {"type": "function", "function": {"name": "find"}}]
TEXT = '*** "a"\n\té'


def call(name, arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def reply(model, tokens):
    def reply(dialect, output, finish="stop", **body):
        ids = tokens(output + "<|im_end|>" * (finish == "stop"))
        text = b"".join(model.answer(dialect, body, regroup([Step(ids, finish=finish)], range(len(ids))))).decode()
        return events_of(text) if body.get("stream") else json.loads(text)

    return reply


def prompt_of(model, dialect=RESPONSES, **body):
    return model.decode(model.prompt(dialect, **body))


def test_the_prompt_has_every_tool_but_the_hosted_one(model):
    prompt = prompt_of(model, input="Hello", tools=TOOLS)
    offered = json.loads(prompt.partition("Tools: ")[2].partition("<|im_end|>")[0])
    assert [tool["function"]["name"] for tool in offered] == ["desk__find", "desk__patch", "find", "patch"]
    assert prompt.count("The help desk.") == 1 and "start: X" in prompt and "web_search" not in prompt


def test_a_hosted_tool_is_warned_of(reply):
    (warning,) = reply(RESPONSES, " one", input="Hello", tools=TOOLS)["tokenkeep"]["warnings"]
    assert warning["code"] == "tool_not_offered" and "web_search" in warning["message"]


def test_tools_among_the_items_are_offered(model):
    items = [{"type": "additional_tools", "role": "developer", "tools": [DESK]}, *HELLO]
    assert prompt_of(model, input=items) == prompt_of(model, input="Hello", tools=[DESK])


@pytest.mark.parametrize("stream", [False, True])
def test_calls_come_back_as_the_clients_tools(reply, stream):
    output = call("desk__find", {"id": 1}) + call("desk__patch", {"input": TEXT}) + call("patch", {"input": ""})
    response = reply(RESPONSES, output, input="Hello", tools=TOOLS, stream=stream)
    items = (response[-1]["response"] if stream else response)["output"]
    assert [(item["type"], item.get("namespace"), item["name"], item.get("input")) for item in items] == [
        ("function_call", "desk", "find", None),
        ("custom_tool_call", "desk", "patch", TEXT),
        ("custom_tool_call", None, "patch", ""),
    ]


def test_a_custom_calls_events_are_openais(reply):
    events = reply(RESPONSES, call("patch", {"input": TEXT}), input="Hello", tools=[PATCH], stream=True)
    added, delta, done, last = (TypeAdapter(ResponseStreamEvent).validate_python(event) for event in events[2:-1])
    assert (added.item.input, delta.delta, done.input, last.item.input) == ("", TEXT, TEXT, TEXT)


def test_a_custom_call_that_was_cut_does_not_look_whole(reply):
    cut = '<tool_call>{"name": "patch", "arguments": {"input": "rm -r /tm'
    (item,) = reply(RESPONSES, cut, "length", input="Hello", tools=[PATCH])["output"]
    assert (item["status"], item["input"]) == ("incomplete", '{"input": "rm -r /tm')


def test_calls_go_back_in_as_the_model_wrote_them(model, reply):
    output = call("desk__find", {"id": 1}) + call("patch", {"input": "a\nb"})
    first, second = reply(RESPONSES, output, input="Hello", tools=TOOLS)["output"]
    results = [
        {"type": "function_call_output", "call_id": first["call_id"], "output": "found"},
        {"type": "custom_tool_call_output", "call_id": second["call_id"], "output": "patched"},
    ]
    prompt = prompt_of(model, input=[*HELLO, first, second, *results], tools=TOOLS)
    assert output in prompt.replace(">\n{", ">{").replace("}\n<", "}<") and "found" in prompt and "patched" in prompt


def test_a_custom_call_on_chat_is_the_same_streamed_or_not(reply):
    output = call("patch", {"input": TEXT}) + call("find", {})
    whole = reply(CHAT, output, messages=HELLO, tools=CHAT_TOOLS)["choices"][0]["message"]["tool_calls"]
    assert [each[each["type"]] for each in whole] == [
        {"name": "patch", "input": TEXT},
        {"name": "find", "arguments": "{}"},
    ]
    chunks = reply(CHAT, output, messages=HELLO, tools=CHAT_TOOLS, stream=True)
    parts = [part for chunk in chunks for part in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert [part["custom"] for part in parts if part["index"] == 0] == [{"name": "patch", "input": ""}, {"input": TEXT}]


def test_a_custom_call_on_chat_is_taken_back(model):
    made = {
        "role": "assistant",
        "tool_calls": [{"id": "a", "type": "custom", "custom": {"name": "patch", "input": "x"}}],
    }
    body = {"messages": [*HELLO, made, {"role": "tool", "tool_call_id": "a", "content": "ok"}], "tools": CHAT_TOOLS}
    assert '{"name": "patch", "arguments": {"input": "x"}}' in prompt_of(model, CHAT, **body)
    assert model.tokenize(**body)["tokens"] == model.prompt(**body)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "custom", "name": "patch"}, ["patch"]),
        ({"type": "function", "name": "find", "namespace": "desk"}, ["desk__find"]),
        ({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "find"}]}, ["find"]),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "desk"}, TOOLS[-1]]},
            ["desk__find", "desk__patch"],
        ),
    ],
)
def test_a_choice_restricts_the_grammar_and_not_the_prompt(model, choice, names):
    sent = model.sent(RESPONSES, input="Hello", tools=TOOLS, tool_choice=choice)
    every = ["desk__find", "desk__patch", "find", "patch"]
    assert [name for name in every if f'\\"{name}\\"' in sent["sampling_params"]["structural_tag"]] == names
    assert sent["input_ids"] == model.prompt(RESPONSES, input="Hello", tools=TOOLS)


def test_chats_allowed_tools_mean_the_same(model):
    allowed = {"mode": "auto", "tools": [CHAT_TOOLS[1]]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    grammar = model.sent(messages=HELLO, tools=CHAT_TOOLS, tool_choice=choice)["sampling_params"]["structural_tag"]
    assert "find" in grammar and "patch" not in grammar


def test_a_refusal_is_the_assistants_text(model):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I will not."}]}
    assert "assistant\nI will not." in prompt_of(model, input=[*HELLO, refusal, *HELLO])


def test_input_tokens_counts_the_prompt(model):
    body = {"input": "Hello", "instructions": "Be brief.", "tools": [FIND], "truncation": "auto"}
    wanted = {"object": "response.input_tokens", "input_tokens": len(model.prompt(RESPONSES, **body))}
    assert model.count(RESPONSES, **body) == wanted


def test_a_long_prompt_is_an_error_even_under_auto_truncation(model):
    with pytest.raises(ApiError, match="context length"):
        prompt_of(model, input="é " * 5000, truncation="auto")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": "raise"}, "input"),
        ({"truncation": "middle"}, "truncation"),
        ({"reasoning": {"effort": 7}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_object"}}, "regex": "a"}, "regex"),
        (
            {"instructions": "a", "input": [*HELLO, {"role": "assistant", "content": "b", "prompt_token_ids": 1}]},
            "input[1].prompt_token_ids",
        ),
        ({"input": [{"type": "function_call", "call_id": "a", "name": "", "arguments": "{}"}]}, "input[0].name"),
        ({"tools": [TOOLS[-1], FIND | {"parameters": []}]}, "tools[1].parameters"),
        ({"tools": [DESK | {"tools": [{"type": "function"}]}]}, "tools[0].tools[0].name"),
        ({"tools": [DESK | {"tools": [TOOLS[-1]]}]}, "tools[0].tools[0].type"),
        ({"tools": [DESK, FIND | {"name": "desk__find"}]}, "tools[1].name"),
        ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, "tools[0].format"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": TOOLS[-1:]}},
            "tool_choice",
        ),
        (
            {
                "tools": TOOLS,
                "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FIND | {"name": "fly"}]},
            },
            "tool_choice",
        ),
    ],
)
def test_an_error_names_the_clients_own_field(model, fields, param):
    with pytest.raises(ApiError) as caught:
        prompt_of(model, **{"input": "Hello"} | fields)
    assert (caught.value.param, caught.value.message.partition(": ")[0]) == (param, param)
