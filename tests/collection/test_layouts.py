import json

import pytest

from support.frontend import ApiError
from tokenkeep_frontend.collection.layouts.prompts import PromptTemplate
from tokenkeep_frontend.collection.layouts.sample import Layout, read_example

CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {"x": {"type": "number"}}}}


def read(row, **layout):
    return read_example(row, Layout(**layout))


def said(row, **layout):
    return [f"{message['role']}: {message['content']}" for message in read(row, **layout).messages]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q", "input": "", "output": "A"},
        {"Question": "Q", "Answer": "A"},
        {"problem": "Q", "solution": "A"},
        {"problem_statement": "Q", "patch": "A"},
        {"query": "Q", "original_question": "other"},
        {"input": "Q", "output": "A"},
        {"inputs": "Q", "targets": "A"},
        {"question": "Q", "problem": "Q"},
        {"prompt": "Q", "chosen": CHAT},
        {"prompt": CHAT[:1]},
        {"prompt": json.dumps(CHAT[:1])},
        {"input": CHAT[:1], "reasoning": "on"},
        {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": CHAT[:1]}},
    ],
    ids=str,
)
def test_a_question(row):
    assert said(row) == ["user: Q"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "prompt": "Q"},
        {"messages": json.dumps(CHAT)},
        {"messages": list(map(json.dumps, CHAT))},
        {"conversation": CHAT},
        {"conversations": [{"from": "Human", "value": "Q"}, {"from": "bard", "value": "A", "weight": None}]},
        {"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}},
        {"conversations": ["Q", "A"]},
        {"conversation": [{"input": "Q", "output": "A"}]},
        {"trajectory": [{"role": "user", "text": "Q"}, {"role": "ai", "text": "A"}]},
        {"chosen": CHAT, "rejected": CHAT},
        {"context": CHAT},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A"},
        {"text": "### Human: Q### Assistant: A"},
        {"chat": "USER: Q\n\n\nASSISTANT: A <|endoftext|>\n\n"},
    ],
    ids=str,
)
def test_a_conversation(row):
    assert said(row) == ["user: Q", "assistant: A"]


@pytest.mark.parametrize("question", ["instruction", "prompt", "question"])
@pytest.mark.parametrize("material", ["input", "context", "passage"])
def test_what_a_question_is_about_follows_it(question, material):
    assert said({question: "Is 5 odd, or 6?", material: "5"}) == ["user: Is 5 odd, or 6?\n\n5"]


def test_a_prompt_that_was_made_of_the_other_columns_does_not_get_them_again():
    assert said({"instruction": "Sum up.", "input": "Tea.", "prompt": "Sum up. Tea."}) == ["user: Sum up. Tea."]


def test_a_question_that_quotes_a_chat_stays_a_question():
    assert said({"question": "USER: hi\nASSISTANT: no"}) == ["user: USER: hi\nASSISTANT: no"]


def test_alpacas_history_comes_first():
    assert said({"instruction": "more", "history": [["Q", "A"]]}) == ["user: Q", "assistant: A", "user: more"]


@pytest.mark.parametrize("column", ["system", "system_prompt", "system_message"])
def test_a_system_prompt(column):
    assert said({column: "S", "question": "Q"}) == ["system: S", "user: Q"]


def test_a_system_prompt_that_loses_to_the_conversations_own_is_reported():
    assert read({"system": "other", "messages": [{"role": "system", "content": "S"}, *CHAT]}).unused == ["system"]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "one", "problem": "two"},
        {"question": "Which?", "choices": ["a", "b"]},
        {"question": "Who?", "context": {"title": ["a"]}},
        {"text": "one", "label": 1},
        {"conversation": CHAT, "dialog": CHAT},
    ],
    ids=str,
)
def test_an_unclear_row_lists_its_columns_and_names_the_flags(row):
    with pytest.raises(ApiError, match=f"the columns are: {', '.join(row)}. Choose with --prompt-field or --prompt-t"):
        read(row)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": str(CHAT)}, "not JSON"),
        ({"messages": CHAT[1:]}, "nothing for the assistant to answer"),
        ({"messages": "[]"}, "nothing for the assistant to answer"),
        ({"messages": [{"words": "Q"}]}, "expected a role"),
        ({"conversations": {"from": ["human"], "value": []}}, "lists of one length"),
        ({"question": "What is this?", "image": {"path": "a.png"}}, "text alone"),
        ({"url": "/v1/embeddings", "body": {"input": "Q"}}, "not to /v1/embeddings"),
        ({"messages": CHAT, "continue_final_message": True}, "not supported"),
        ({"prompt": "Q", "max_tokens": "2.000"}, "may mark thousands"),
    ],
    ids=str,
)
def test_a_bad_row(row, words):
    with pytest.raises(ApiError, match=words):
        read(row)


def test_a_prompt_field_may_be_inside_a_column():
    assert said({"request": {"input": CHAT}, "prompt": "other"}, field="request.input") == ["user: Q", "assistant: A"]


def test_a_template_fills_in_columns_once():
    template = PromptTemplate("{question} {{}} {choices[1]} {choices}")
    assert said({"question": "{choices}", "choices": ["a", "b"]}, template=template) == [
        'user: {choices} {} b ["a","b"]'
    ]


def test_a_template_names_the_column_that_is_missing():
    with pytest.raises(ApiError, match="there is no qestion; the columns are: question"):
        read({"question": "Q"}, template=PromptTemplate("{qestion}"))


def test_columns_that_a_template_asks_about_are_no_request_fields():
    row, template = {"n": 3, "temperature": 30}, PromptTemplate("{n} days at {temperature}")
    assert (read(row, template=template).fields, Layout(template=template).own_n(row)) == ({"tools": []}, None)


def test_columns_that_only_have_a_fields_name_are_reported_and_not_used():
    sample = read({"prompt": "Q", "seed": "def f():", "regex": "a+", "model": "old", "stop": '["x"]'})
    assert (sample.fields, sample.unused) == ({"stop": ["x"], "tools": []}, ["seed", "regex", "model"])


def test_all_of_a_batch_request_counts_but_its_model():
    sample = read({"custom_id": "a", "body": {"model": "old", "messages": CHAT, "regex": "a+"}})
    assert (sample.fields["regex"], sample.unused) == ("a+", ["model"])


@pytest.mark.parametrize("listing", [json.dumps(ADD, indent=4), json.dumps([ADD]), f"<tools>\n{[ADD]}\n</tools>"])
def test_tools_are_not_listed_twice(listing):
    system = 'Answer like {"a": 1}. Tools are in <tools></tools> tags.'
    sample = read({"system": f"{system}\n{listing}", "question": "Q", "tools": [ADD]})
    assert sample.messages[0]["content"] == system and "taken out of the system prompt" in sample.notes[0]


@pytest.mark.parametrize(
    "row",
    [
        {
            "system": f"SYSTEM: Use these -\n{json.dumps(ADD)}",
            "chat": """USER: Q\n\nASSISTANT: <functioncall> {"name": "add", "arguments": '{"x": 1}'} <|endoftext|>\n\nFUNCTION RESPONSE: 2""",
        },
        {
            "tools": json.dumps([ADD]),
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "gpt", "value": '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'},
                {"from": "tool", "value": "<tool_response>\n2\n</tool_response>"},
            ],
        },
        {
            "functions": [ADD],
            "messages": [
                CHAT[0],
                {"role": "assistant", "function_call": {"name": "add", "arguments": {"x": 1}}},
                {"role": "function", "content": "2"},
            ],
        },
    ],
    ids=["glaive", "hermes", "functions"],
)
def test_calls_in_a_datasets_own_format(row):
    sample = read(row)
    call, result = sample.messages[-2:]
    assert sample.fields["tools"] == [{"type": "function", "function": ADD}]
    assert call["tool_calls"][0]["function"] == {"name": "add", "arguments": {"x": 1}}
    assert result == {"role": "tool", "content": "2"}
