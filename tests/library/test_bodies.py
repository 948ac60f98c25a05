"""What is particular to Python's literals, Gemma's, nested tags and Kimi K3's attributes."""

import json

import pytest

from support.cost import lines_a_token
from support.writers import parsers_of, write_turn
from tokenkeep import CallPart
from tokenkeep.parsing.bodies.json import INVALID, load
from tokenkeep.testing import Stream

STEP = {"type": "object", "properties": {"id": {"type": "string"}, "n": {"type": "integer"}}}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "dry": {"type": "boolean"},
    "map": {"type": "object"},
    "steps": {"type": "array", "items": {"$ref": "#/$defs/Step"}},
    "a&b": {"type": "string"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"Step": STEP}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]


def script(style, output, **options):
    return Stream.script(output, tools=TOOLS, **parsers_of(style), **options)


def read(style, output, **options):
    """The content, each call's arguments or None if no client could run it, and the warnings."""
    result = script(style, output, **options).assert_laws()
    calls = [None if (value := load(call.arguments)) is INVALID else value for call in result.calls]
    return result.content, calls, [warning.code for warning in result.finish.warnings]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r"'a\'b\n\x41\u00e9\U0001F375\101\d'", "a'b\nAé🍵A\\d"),
        (r'"\ud83c\udf75"', "🍵"),
        ('"""a "b"\n"""', 'a "b"\n'),
        ("''", ""),
        ("'f(x)[0]), g()]'", "f(x)[0]), g()]"),
        ("[1, (2.5e3, None,), {'k': true, \"j\": null},]", [1, [2500.0, None], {"k": True, "j": None}]),
        ("-1", -1),
    ],
)
def test_pythons_literals(written, value):
    assert read("lfm2", f"<|tool_call_start|>[f(x = {written})]<|tool_call_end|>") == ("", [{"x": value}], [])


@pytest.mark.parametrize("arguments", ["1", "x=y", "x=1 y=2", "x=1+1", "x=nan", "x={1: 2}", "x=" + "[" * 99 + "]" * 99])
def test_python_that_is_no_literal_cannot_be_run(arguments):
    output = f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>Done."
    assert read("lfm2", output) == ("Done.", [None], ["invalid_arguments"])


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('text="say "a", b="c"\n\\n", count="3", dry="True"', {"text": 'say "a", b="c"\n\\n', "count": 3, "dry": True}),
        ('text="print("a")"', {"text": 'print("a")'}),
        ("map=\"{'k': [False, 'a\\nb']}\", text=\"12\"", {"map": {"k": [False, "a\nb"]}, "text": "12"}),
        ('text="a\\n\\"b\\"", other="1", count=2', {"text": 'a\n"b"', "other": "1", "count": 2}),
    ],
)
def test_llama_4_may_quote_any_value_and_escape_nothing(written, arguments):
    assert read("pythonic", f"So.[f({written})]") == ("So.", [arguments], [])


def test_a_string_that_is_half_escaped_is_warned_of():
    assert read("pythonic", '[f(text="a\\n "b" c")]')[2] == ["invalid_arguments"]


@pytest.mark.parametrize("text", ["a[1] and [g(x=1)]", "[f] or [f (x)]", "```\n[f(count=1)]\n```", "[", "x [f"])
def test_brackets_before_no_offered_call_are_text(text):
    assert read("pythonic", text) == (text, [], [])


@pytest.mark.parametrize("style", ["lfm2", "cohere_command4"])
def test_a_list_that_lacks_its_closer_is_repaired_and_text_may_follow(style):
    output = write_turn(style, "", "", [("f", {"count": 1})]).rpartition("<")[0]
    assert read(style, output + "Done.") == ("Done.", [{"count": 1}], ["repaired_call"])


@pytest.mark.parametrize("style", ["lfm2", "olmo3", "cohere_command4"])
def test_a_list_without_a_call_is_text(style):
    output = write_turn(style, "", "", [("f", {})]).replace("f()", "3").replace('"tool_name"', '"x"')
    assert read(style, output) == (output, [], ["malformed_call"])


def test_gemmas_strings_are_raw_and_its_keys_are_bare_at_every_depth():
    output = '<|tool_call>call:f{map:{a b:[<|"|>"\\,}<|"|>, null],c:{}}, count: 1}<tool_call|>'
    assert read("gemma4", output) == ("", [{"map": {"a b": ['"\\,}', None], "c": {}}, "count": 1}], [])


def test_nested_leaves_take_their_types_from_the_schema_at_every_depth():
    arguments = {"steps": [{"id": "12", "n": 12}, {}], "map": {}, "text": ""}
    assert read("minimax-m3", write_turn("minimax-m3", "", "", [("f", arguments)])) == ("", [arguments], [])


def test_a_nested_tag_that_is_not_closed_cannot_be_run():
    output = write_turn("minimax-m3", "", "", [("f", {"text": "a", "dry": True})]).replace("]<]minimax[>[</text>", "")
    assert read("minimax-m3", output) == ("", [None], ["invalid_arguments"])


def test_kimi_k3_types_a_value_by_its_attribute_and_escapes_keys():
    output = write_turn("kimi_k3", "", "", [("f", {"count": "12", "a&amp;b": "&amp;"})])
    assert read("kimi_k3", output) == ("", [{"count": "12", "a&b": "&amp;"}], [])


@pytest.mark.parametrize("style", ["gemma4", "lfm2", "minimax-m3"])
def test_a_string_deep_in_a_value_streams(style):
    output = write_turn(style, "", "", [("f", {"steps": [{"id": " word" * 30}]})])
    assert sum(delta.events == [CallPart(0, None, " word")] for delta in script(style, output).deltas()) >= 29


@pytest.mark.parametrize("style", ["gemma4", "lfm2", "pythonic, bare", "minimax-m3", "cohere_command4"])
def test_ten_times_as_many_items_and_calls_cost_no_more_for_each_token(style):
    def cost(count):
        calls = [("f", {"steps": [{"id": "a", "n": 1}] * count}), *[("f", {"text": json.dumps("a")})] * count]
        return lines_a_token(script(style, write_turn(style, "", "", calls)))

    assert cost(200) <= 1.05 * cost(20)
