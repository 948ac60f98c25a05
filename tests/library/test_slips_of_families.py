"""Slips that one family is known for, in every format that can have them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.cost import lines_a_token
from support.slips import CALL, EXAMPLES, REPAIRED, SCHEMA, TOOLS, read, read_by_the_laws, script, written
from support.writers import WRITERS
from tokenkeep import CallPart, Completion
from tokenkeep.declarations import Block
from tokenkeep.formats import name_of

both_paths = pytest.mark.parametrize("path", ["unified", "jail"])
INVALID = ("", [("sh", None)], ["invalid_arguments"])
LONG = "a" + " word" * 30


def tools(**schemas):
    return [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()]


def gemma(body):
    return f"<|tool_call>call:sh{body}<tool_call|>".replace("§", '<|"|>')


@both_paths
@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("{text:du -sh logs§}", {"text": "du -sh logs"}),
        ("{text:Paris, France§,count:5}", {"text": "Paris, France", "count": 5}),
        ("{count:5,text:1,000 pears§,name:12§}", {"count": 5, "text": "1,000 pears", "name": "12"}),
        ("{text:[ -f a ] && f(a, b=1)\n{c}§}", {"text": "[ -f a ] && f(a, b=1)\n{c}"}),
        ('{text:"$A" -x§}', {"text": '"$A" -x'}),
        ("{list:[1,a b§,§c§],map:{k:http://a§}}", {"list": [1, "a b", "c"], "map": {"k": "http://a"}}),
        ("{text:'a, b: {c}',name:§d§}", {"text": "a, b: {c}", "name": "d"}),
        (r"""{text:"it's \"a\"\n",list:['b']}""", {"text": 'it\'s "a"\n', "list": ["b"]}),
        ("""{"text": "ls", 'dry': true}""", {"text": "ls", "dry": True}),
        ("{text=§a=b§,count = 3,map={k=1}}", {"text": "a=b", "count": 3, "map": {"k": 1}}),
        ("{text=http://a§,other='b:c'}", {"text": "http://a", "other": "b:c"}),
        ("(text:§f(x)§)", {"text": "f(x)"}),
        ('(text="ls", dry=True)', {"text": "ls", "dry": True}),
        ("({count:1})", {"count": 1}),
        ("()", {}),
        ("(list=('a', 'b'), map=(k=1))", {"list": ["a", "b"], "map": {"k": 1}}),
        ('{text:"""a "b"\n"""}', {"text": 'a "b"\n'}),
        ("{text:Note:§}", {"text": "Note:"}),
        ('{list:["a",b§]}', {"list": ["a", "b"]}),
        ("{text:'a', other=b§}", {"text": "a", "other": "b"}),
        ("{map:{url=http://a§,at=host:80§}}", {"map": {"url": "http://a", "at": "host:80"}}),
    ],
)
def test_gemmas_literals_are_repaired(body, wanted, path):
    assert read_by_the_laws("gemma4", gemma(body), parser_path=path) == ("", [("sh", wanted)], REPAIRED)
    assert read("gemma4", gemma(body), repairs=False) == INVALID
    for end in range(len("<|tool_call>"), len(gemma(body))):
        found = read("gemma4", gemma(body)[:end], finish="length", parser_path=path)[1]
        assert found in ([], [("sh", None)], [("sh", wanted)])


@pytest.mark.parametrize(
    "body",
    [
        "{text:ls}",
        "{text:ls,name:§a§}",
        "{text:ls,name:a§}",
        "{text:ls, count:1, name:a§}",
        "{text:ls,other:a§}",
        "{map:{a:b, c:d§}}",
        "{count:5§}",
        '{text:"ls§}',
        '{text:"ls"§}',
        "{text:'it's'}",
        "{text:§}",
        "{other:(1)}",
    ],
)
def test_gemmas_literals_with_two_readings_are_not(body):
    assert read_by_the_laws("gemma4", gemma(body)) == INVALID


def test_gemmas_odd_but_right_literals_are_no_slip():
    wanted = {"text": 12, "name": "", "map": {"a=b": 1, "'c": "it's", "d='e'": 2}, "list": [1, "a"]}
    output = gemma("{text:12,name:§§,map:{a=b:1,'c:§it's§,d='e':2},list:[1,§a§]}")
    assert read_by_the_laws("gemma4", output) == ("", [("sh", wanted)], [])


@EXAMPLES
@given(text=st.text("ab1 ,:='\"{}[]()\n", min_size=1, max_size=8).filter(lambda text: not text[0].isspace()))
def test_a_string_without_its_first_quote_is_exact_or_cannot_be_run(text):
    found = read_by_the_laws("gemma4", gemma(f"{{name:{text}§,text:§x§}}"))[1]
    assert found in ([("sh", None)], [("sh", {"name": text, "text": "x"})])


@both_paths
@pytest.mark.parametrize("prefix", ["mcp:files:", "default_api.", "tools/"])
@pytest.mark.parametrize(
    "style", [style for style in WRITERS if not style.startswith(("gpt-oss", "llama3", "pythonic, bare"))]
)
def test_a_prefix_before_an_offered_name_is_dropped(style, prefix, path):
    output = written(style, (prefix + "fs.read-file", {"count": 1}))
    assert read(style, output, parser_path=path) == ("", [("fs.read-file", {"count": 1})], REPAIRED)


@pytest.mark.parametrize(
    ("style", "name", "offered", "repairs"),
    [
        ("gemma4", "fs.sh", ["sh", "fs.read"], True),
        ("gemma4", "x:fs.sh", ["sh", "fs.sh"], True),
        ("gemma4", "bash", ["sh"], True),
        ("gemma4", "x:sh", ["sh"], False),
        ("gpt-oss", "browser.search", ["search"], True),
    ],
)
def test_a_name_that_may_be_another_tools_stays(style, name, offered, repairs):
    got = read(style, written(style, (name, {})), tools=tools(**dict.fromkeys(offered, SCHEMA)), repairs=repairs)
    assert got == ("", [(name, {})], ["unknown_tool"])


@both_paths
@pytest.mark.parametrize("style", WRITERS)
def test_arguments_in_a_wrapper_are_unwrapped(style, path):
    for wrapped in {"arguments": CALL[1]}, {"input": json.dumps(CALL[1])}, {"args": {"input": CALL[1]}}:
        output = written(style, ("sh", wrapped), CALL)
        assert read_by_the_laws(style, output, parser_path=path) == ("", [CALL, CALL], REPAIRED)


@pytest.mark.parametrize("style", ["deepseekv4", "hermes", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"input": {"type": "object"}, "text": {}}}, {"input": {"text": "a"}}),
        (SCHEMA | {"additionalProperties": {"type": "object"}}, {"input": {"text": "a"}}),
        ({"type": "object"}, {"input": {}}),
        (SCHEMA, {"input": {"text": "a"}, "name": "b"}),
        (SCHEMA, {"input": {"text": "a", "other": 1}}),
        (SCHEMA, {"input": "ls"}),
        (SCHEMA, {"input": "{a"}),
        (SCHEMA, {"options": {}}),
    ],
)
def test_a_parameter_that_may_be_meant_stays(style, schema, arguments):
    call = ("sh", arguments)
    assert read_by_the_laws(style, written(style, call), tools=tools(sh=schema)) == ("", [call], [])


@pytest.mark.parametrize("inner", ['\r\n\t{"text": "a"}', '{"text": "a", "name": null}', '{"name": 7}'])
def test_a_wrappers_json_is_delivered_as_it_is(inner):
    output = written("deepseekv4", ("sh", {"input": inner}))
    assert read_by_the_laws("deepseekv4", output) == ("", [("sh", json.loads(inner))], REPAIRED)


def test_a_wrapper_whose_tags_may_have_lost_a_type_stays():
    output = written("minimax-m3", ("sh", {"input": {"text": "7"}}))
    assert read_by_the_laws("minimax-m3", output) == ("", [("sh", {"input": {"text": 7}})], [])


def test_a_wrapper_in_json_in_place_of_tags_is_unwrapped():
    output = written("deepseekv4", ("sh", {})).replace("</", json.dumps({"arguments": CALL[1]}) + "</", 1)
    assert read_by_the_laws("deepseekv4", output) == ("", [CALL], REPAIRED)


def test_a_wrapper_stays_without_repairs_and_keeps_its_text_when_it_is_cut():
    call = ("sh", {"input": {"text": "a b"}})
    output = written("hermes", call)
    assert read("hermes", output, repairs=False) == ("", [call], [])
    cut = script("hermes", output.partition(" b")[0], finish="length").assert_laws()
    assert cut.calls[0].arguments == '{"input": {"text": "a'


@pytest.mark.parametrize(
    ("schema", "value"),
    [(SCHEMA, LONG), ({"type": "object"}, {"text": LONG}), (SCHEMA | {"additionalProperties": True}, {"text": LONG})],
)
def test_an_undeclared_parameter_that_is_no_wrapper_streams(schema, value):
    deltas = script("hermes", written("hermes", ("sh", {"input": value})), tools=tools(sh=schema)).deltas()
    assert sum(delta.events == [CallPart(0, None, " word")] for delta in deltas) == 30


@both_paths
@pytest.mark.parametrize("before", ["", "So:\n\n", "So: "])
@pytest.mark.parametrize("places", ["<", "</", "< </"])
@pytest.mark.parametrize(
    ("style", "own", "other"),
    [
        ("deepseekv32", "function_calls", "tool_calls"),
        ("deepseekv4", "tool_calls", "function_calls"),
        ("deepseekv41", " calls", " tool_calls"),
        ("deepseekv41", " calls", " function_calls"),
        ("deepseekv32", "function_calls", "calls"),
    ],
)
def test_another_versions_section_is_repaired(style, own, other, places, before, path):
    output = written(style, CALL)
    for place in places.split():
        output = output.replace(f"{place}｜DSML｜{own}>", f"{place}｜DSML｜{other}>")
    assert read_by_the_laws(style, before + output, parser_path=path) == (before.rstrip("\n"), [CALL], REPAIRED)


@both_paths
@pytest.mark.parametrize(
    ("style", "of_key", "of_call"),
    [
        ("glm45", "<arg_key>", "<tool_call>"),
        ("glm47", "<arg_key>", "<tool_call>"),
        ("hunyuan:preview", "<arg_key>", "<tool_call>"),
        ("qwen3_coder", "<parameter=", "<function="),
        ("deepseekv4", '<｜DSML｜parameter name="', '<｜DSML｜invoke name="'),
    ],
)
def test_a_calls_opener_stands_for_a_keys(style, of_key, of_call, path):
    for key in CALL[1]:
        output = written(style, CALL, CALL).replace(of_key + key, of_call + key, 1)
        assert read_by_the_laws(style, output, parser_path=path) == ("", [CALL, CALL], REPAIRED)
        assert ("sh", {}) not in read(style, output, repairs=False)[1]


@pytest.mark.parametrize(("style", "tail"), [("glm47", "</tool_call>"), ("minimax-m2", "</invoke>")])
def test_a_call_to_a_tool_with_a_keys_name_is_a_call(style, tail):
    calls = [("sh", {"count": 1}), ("text", {"dry": True})]
    output = written(style, *calls).replace(tail, "", 1)
    assert read_by_the_laws(style, output, tools=[*TOOLS, *tools(text=SCHEMA)]) == ("", calls, REPAIRED)


@pytest.mark.parametrize("key", ["other", "shell"])
def test_a_keys_closer_shows_that_an_undeclared_word_is_a_key(key):
    output = written("glm47", ("sh", {key: 1})).replace("<arg_key>", "<tool_call>")
    assert read_by_the_laws("glm47", output) == ("", [("sh", {key: 1})], REPAIRED)


def test_a_calls_opener_before_a_key_ends_a_value_that_has_no_closer():
    output = written("glm47", CALL).replace("</arg_value><arg_key>", "<tool_call>", 1)
    assert read_by_the_laws("glm47", output) == ("", [CALL], REPAIRED)


@pytest.mark.parametrize("key", ["<tool_call><arg_key>dry</arg_key>", "<tool_call>dry", "<tool_call>dry</tool_call>"])
def test_a_call_is_not_run_without_the_key_that_follows_an_opener(key):
    output = written("glm47", CALL).replace("<arg_key>dry</arg_key>", key)
    assert read_by_the_laws("glm47", output)[1][0] == ("sh", None)


def test_a_call_that_is_cut_in_such_a_key_is_not_run():
    output = written("glm47", CALL).partition("<arg_key>dry")[0]
    for key in "", "dr", "dry":
        assert read_by_the_laws("glm47", f"{output}<tool_call>{key}", finish="length")[1] == [("sh", None)]


@both_paths
@pytest.mark.parametrize("stump", ["", "<|close|>think"])
@pytest.mark.parametrize("answer", ["", "Yes."])
def test_kimis_reasoning_ends_where_its_answer_or_its_tools_open(answer, stump, path):
    wrapped = f"<|open|>response<|sep|>{answer}<|close|>response<|sep|>" if answer else ""
    output = f"Hm.{stump}{wrapped}{written('kimi_k3', CALL)}"
    result = script("kimi_k3", output, prompt="<|open|>think<|sep|>", parser_path=path).assert_laws()
    assert (result.reasoning, result.content, len(result.calls)) == ("Hm.", answer, 1)
    assert [warning.code for warning in result.finish.warnings] == REPAIRED


def test_kimis_answer_ends_reasoning_in_the_output_and_in_a_prompt():
    opened, answer = "<|open|>think<|sep|>Hm.<|open|>response<|sep|>", "Yes.<|close|>response<|sep|>"
    result = script("kimi_k3", opened + answer, tools=[]).assert_laws()
    assert (result.reasoning, result.content, result.finish.warnings) == ("Hm.", "Yes.", [])
    assert Completion.of(script("kimi_k3", answer, prompt=opened).deltas()).content == "Yes."


def test_other_reasoning_may_speak_of_the_answers_opener():
    block = name_of(Block("<think>", "</think>", "<answer>", "</answer>"))
    output = "<think>Use <answer> tags.</think><answer>Yes.</answer>"
    result = script("hermes", output, reasoning_parser=block).assert_laws()
    assert (result.reasoning, result.content) == ("Use <answer> tags.", "Yes.")


@pytest.mark.parametrize(
    ("style", "before", "repeated"),
    [
        ("gemma4", "<|tool_call>call:sh{", "text:1,"),
        ("gemma4", "<|tool_call>call:sh{", "text='a',"),
        ("gemma4", "<|tool_call>call:sh{list:[", "'a',"),
        ("hermes", '<tool_call>{"name": "sh", "arguments": {"input": {', '"text": 1, '),
        ("hermes", '<tool_call>{"name": "sh", "arguments": {', " "),
        ("glm47", "<tool_call>sh", "<tool_call>text"),
        ("glm47", "<tool_call>sh<arg_key>text</arg_key><arg_value>", "<tool_call>a "),
    ],
)
def test_ten_times_as_many_slips_take_no_more_lines_of_code_for_each_token(style, before, repeated):
    def cost(count):
        return lines_a_token(script(style, f'{before}{repeated * count}x<|"|>}}'))

    cost(1)  # fills the caches
    assert cost(500) <= 1.2 * cost(50)
