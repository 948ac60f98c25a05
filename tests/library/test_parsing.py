"""The contract's rules for reasoning and calls, one example at a time."""

import json

import pytest

from support.models import TOOLS
from tokenkeep import Options
from tokenkeep.testing import Stream

NOW = '<tool_call>{"name": "now"}</tool_call>'


def read(output, tool_call_parser="hermes", **options):
    options = {"reasoning_parser": "qwen3", "tools": TOOLS, **options}
    result = Stream.script(output, tool_call_parser=tool_call_parser, **options).assert_laws()
    calls = [(call.name, call.arguments) for call in result.calls]
    return result.reasoning, result.content, calls, [warning.code for warning in result.finish.warnings]


def test_the_documented_example():
    pieces = ["<think>", "\n", "hm", "\n", "</think>", "\n\n", "Paris", " END"]
    finish = Stream.script(pieces, reasoning_parser="qwen3", stop=["is E"]).assert_laws().finish
    assert [(span.kind, span.tokens, span.bytes) for span in finish.spans] == [
        ("markup", (0, 2), (0, 8)),
        ("reasoning", (2, 3), (8, 10)),
        ("markup", (3, 6), (10, 21)),
        ("content", (6, 7), (21, 24)),
        ("stop", (7, 8), (24, 30)),
    ]
    assert (finish.stop.kind, finish.stop.token, finish.stop.byte, finish.reasoning_tokens) == ("string", 6, 3, 1)


@pytest.mark.parametrize(
    ("output", "options", "wanted"),
    [
        ("a</think>b", {"prompt": "<think>\n"}, ("a", "b", [], [])),
        ("a</think>b", {"prompt": "<think>so far"}, ("a", "b", [], [])),
        ("\nb", {"prompt": "<think></think>"}, ("", "b", [], [])),
        ("\nb", {"prompt": "<think></think>\n\n"}, ("", "\nb", [], [])),
        ("<think>a", {"prompt": "So", "continue_final_message": True}, ("", "<think>a", [], [])),
        ("x<think>a</think>", {}, ("", "x<think>a</think>", [], [])),
        ("<think>a</think>\n\nb", {"separate_reasoning": False}, ("", "<think>a</think>\n\nb", [], [])),
        (["<th", "ink>", "a"], {}, ("", "<think>a", [], [])),
        (["<th", "ink>", "a</", "think>b"], {"markers": "text"}, ("a", "b", [], [])),
        (f"Yes\n{NOW}", {"stop": ["\n"]}, ("", "Yes", [("now", "{}")], [])),
        (
            f"<think>\na{NOW}b\n</think>\nc",
            {"separate_reasoning": False},
            ("", f"<think>\na{NOW}b\n</think>\nc", [], []),
        ),
        (f"<think>a</think>\n{NOW}", {"separate_reasoning": False}, ("", "<think>a</think>", [("now", "{}")], [])),
        (
            '<think><tool_call>{"name": "now", ...} or not</think>',
            {},
            ('<tool_call>{"name": "now", ...} or not', "", [], []),
        ),
        (
            '<tool_call>{"name": "run", "args": {"x": 1}}</tool_call>',
            {},
            ("", "", [("run", "{}")], ["invalid_arguments"]),
        ),
        (
            '<tool_call>{"name": "run", "arguments": {} "So" then',
            {},
            ("", ' "So" then', [("run", "{}")], ["malformed_call"]),
        ),
        ("b", {"prompt": "assistant\nThe tag <think> is", "continue_final_message": True}, ("", "b", [], [])),
        ('<tool_call>{"name": "now", "arguments": {}, "\\x"', {}, ("", "", [("now", "{}")], [])),
        (f"a{NOW}b", {"stop": ["ab"]}, ("", "ab", [("now", "{}")], [])),
        (f"a;{NOW.replace('now', 'fly')}", {"stop": [";"]}, ("", "a", [], [])),
        ("<tool_call>a;b</tool_call>c;d", {"stop": [";"]}, ("", "<tool_call>a;b</tool_call>c", [], ["malformed_call"])),
        (f"{NOW} \n{NOW}\n\n  then", {}, ("", "  then", [("now", "{}")] * 2, [])),
        (f"<think>a{NOW}\n</think>\n", {}, ("a", "", [("now", "{}")], ["call_inside_reasoning"])),
        (f"<think>a\n{NOW}\n</think>b", {}, (f"a\n{NOW}", "b", [], [])),
        (f"<think>a{NOW}", {"finish": "length"}, (f"a{NOW}", "", [], [])),
        ("<think>a <tool_call> tag</think>b", {}, ("a <tool_call> tag", "b", [], [])),
        (
            '<tool_call>{"name": "run", "arguments": {"cmd": "a</tool_call>',
            {},
            ("", "", [("run", '{"cmd": "a')], ["invalid_arguments"]),
        ),
        (
            '<tool_call>{"name": "run", "arguments": {"cmd": "</tool_call>"}}</tool_call>',
            {"markers": "text"},
            ("", "", [("run", '{"cmd": "</tool_call>"}')], []),
        ),
        ('<tool_call>{"name": "run", "arguments": {"x": 1}\n</tool_call>', {}, ("", "", [("run", '{"x": 1}')], [])),
        ('<tool_call>{"name": "run", "arguments": null}</tool_call>', {}, ("", "", [("run", "{}")], [])),
        (
            '<tool_call>{"name": "run", "arguments": [1]}</tool_call>',
            {},
            ("", "", [("run", "[1]")], ["invalid_arguments"]),
        ),
        (
            '<tool_call>{"name": "run", "arguments": {"x": NaN}}</tool_call>',
            {},
            ("", "", [("run", '{"x": NaN}')], ["invalid_arguments"]),
        ),
        (
            '<tool_call>{"name": "now"} junk</tool_call>',
            {},
            ("", " junk</tool_call>", [("now", "{}")], ["malformed_call"]),
        ),
        ('<tool_call>{"name": "\\ud83d"}</tool_call>', {}, ("", "", [("\\ud83d", "{}")], ["unknown_tool"])),
        (
            f'<tool_call>{{"name": "run", "arguments": {{x}}}}</tool_call>{NOW}',
            {"parser_path": "jail"},
            ("", '<tool_call>{"name": "run", "arguments": {x}}</tool_call>', [("now", "{}")], ["invalid_arguments"]),
        ),
    ],
)
def test_hermes(output, options, wanted):
    assert read(output, **options) == wanted


@pytest.mark.parametrize(
    ("parser", "output", "stop"),
    [
        ("glm47", "<tool_call>run<arg_key>cmd</arg_key><arg_value>ls</arg_value></tool_call>", "</tool_call>"),
        ("qwen3_coder", "<tool_call><function=run><parameter=cmd>ls</parameter>\n</function>", "\n</function>"),
        (
            "minimax-m2",
            '<minimax:tool_call><invoke name="run"><parameter name="cmd">ls</parameter></invoke>',
            "</invoke>",
        ),
    ],
)
def test_a_raw_stop_on_the_closer_leaves_a_tagged_call_whole(parser, output, stop):
    assert read(output, parser, stop=[stop], stop_scope="all") == ("", "", [("run", '{"cmd": "ls"}')], [])


def test_a_raw_stop_between_arguments_does_not():
    output = "<tool_call>run<arg_key>cmd</arg_key><arg_value>ls</arg_value><arg_key>dry</arg_key>"
    wanted = ("", "", [("run", '{"cmd": "ls"')], ["truncated_call"])
    assert read(output, "glm47", stop=["<arg_key>dry"], stop_scope="all") == wanted


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "1.5", "1.5"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "Infinity", "Infinity"),
        ({"type": "boolean"}, "False", False),
        ({"type": "object"}, "[1]", "[1]"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "array"}, {"type": "string"}]}, "[1]", [1]),
        ({"anyOf": [{"type": "array"}, {"type": "string"}]}, "[link](x)", "[link](x)"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"$ref": "#/$defs/Code"}, "404", "404"),
        ({"allOf": [{"$ref": "#/$defs/Loop"}]}, "404", 404),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_a_tagged_value_takes_its_type_from_the_schema(schema, written, value):
    definitions = {"Code": {"type": "string"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "integer"}]}}
    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": schema}, "$defs": definitions}}}]
    output = f"<tool_call>f<arg_key>x</arg_key><arg_value>{written}</arg_value></tool_call>"
    (_, arguments), *_ = read(output, "glm47", tools=tools)[2]
    assert repr(json.loads(arguments)) == repr({"x": value})


def test_an_array_without_its_comma_is_warned_of():
    wanted = ("", ' {"name": "run"}]', [("now", "{}")], ["malformed_call"])
    assert read('[TOOL_CALLS][{"name": "now"} {"name": "run"}]', "mistral") == wanted


@pytest.mark.parametrize(("markers", "content"), [("token", "<"), ("text", "")])
def test_a_last_bracket_begins_a_closer_only_where_closers_are_spelled(markers, content):
    assert read('<tool_call>{"name": "now"}<', markers=markers)[1:3] == (content, [("now", "{}")])


def test_a_json_answer_is_not_held_as_a_bare_call():
    deltas = Stream.script('{"age": 36, "name": "now"}', tool_call_parser="llama3", tools=TOOLS).deltas()
    assert deltas[-1].events == [] and deltas[-1].finish.reason == "stop"


@pytest.mark.parametrize(
    ("output", "options", "wanted"),
    [
        ("b", {"prompt": "<|start|>assistant<|channel|>final<|message|>a"}, ("", "b", [], [])),
        ("b<|end|>", {"prompt": "<|start|>assistant<|channel|>analysis<|message|>a"}, ("b", "", [], [])),
        ("<|channel|>commentary to=now<|message|>{}} x<|call|>", {}, ("", "} x", [("now", "{}")], ["malformed_call"])),
        ("no header", {}, ("", "no header", [], [])),
        ("<|channel|>ana", {"finish": "length"}, ("", "", [], [])),
        (
            "<|channel|>commentary to=functions.now",
            {},
            ("", "<|channel|>commentary to=functions.now", [], ["malformed_call"]),
        ),
        ("<|channel|>commentary to=functions.now<|message|>{}", {"tools": ()}, ("", "{}", [], [])),
    ],
)
def test_harmony(output, options, wanted):
    assert read(output, "gpt-oss", reasoning_parser="gpt-oss", **options) == wanted


@pytest.mark.parametrize(
    ("parser", "prompt"),
    [("hermes", '<tool_call>{"na'), ("llama3", '{"name": "ru'), ("gpt-oss", "<|start|>a to=functions.run<|message|>{")],
)
def test_a_prefill_that_ends_inside_a_call_is_refused(parser, prompt):
    with pytest.raises(ValueError, match="inside a tool call"):
        read("x", parser, reasoning_parser=None, prompt=prompt, continue_final_message=True)


def test_wrong_options_are_named():
    with pytest.raises(ValueError, match="unknown tool-call parser 'herms'"):
        read("x", "herms")
    with pytest.raises(ValueError, match="no tool_call_parser"):
        read("x", None)
    with pytest.raises(ValueError, match="cannot be combined"):
        read("x", "gpt-oss")
    with pytest.raises(ValueError, match="stop_scope"):
        Options(stop_scope="raw")
    with pytest.raises(TypeError, match="list of strings"):
        Options(stop="END")
