"""Calls that leave their format: what is repaired, and what must not be."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.cost import lines_a_token
from support.slips import CALL, EXAMPLES, REPAIRED, read, read_by_the_laws, script, written
from support.writers import WRITERS, write_turn
from tokenkeep import CallPart, Completion, Keeper
from tokenkeep.declarations import literals
from tokenkeep.families import TOOL_FORMATS
from tokenkeep.keeper import plain_run

TAGGED = ["qwen3_coder", "glm45", "glm47", "deepseekv32", "deepseekv4", "deepseekv41", "minimax-m2"]
SERIES = "gpt-oss", "muse", "inkling"
WRAPPED = [style for style in WRITERS if not style.startswith(("llama3", "pythonic", "olmo3", *SERIES))]

TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
# With what JSON and Python have in place of tags: brackets, a string's first quote, and a literal.
MARKUP = re.compile(rf"""{TAG.pattern}|(?<!minimax\[>)[][(){{}}](?!<]minimax)|(?<=[=:,{{\s])["']|[=:] ?[Tt]rue""")
DAMAGE = {
    # A tag that holds a name is not taken away whole, since nothing may make up the name.
    "missing": lambda tag: tag[tag.find("=") + 1 :] if "=" in tag else "",
    "no last bracket": lambda tag: tag[:-1],
    "a slash too many": lambda tag: f"{tag[:-1]}/{tag[-1]}",
    "a letter missing": lambda tag: tag[:4] + tag[5:],
    "no slash or quotes": lambda tag: re.sub("[/\"']", "", tag),
}

words = st.text('ab <>/"\\{}[],\n`é', max_size=8).map(lambda inner: f"x{inner}x")
arguments = st.fixed_dictionaries(
    {"text": words}, optional={"count": st.integers(), "name": words, "dry": st.booleans(), "list": st.just([1, "a"])}
)
calls = st.lists(st.tuples(st.sampled_from(["sh", "fs.read-file"]), arguments), min_size=1, max_size=2)


def each_tag_damaged(output, damage, pattern=TAG):
    tags = [tag for tag in pattern.finditer(output) if damage(tag[0]) != tag[0]]
    assert tags, "there is nothing to damage"
    return [output[: tag.start()] + damage(tag[0]) + output[tag.end() :] for tag in tags]


def closers_of(style):
    format = TOOL_FORMATS[style.partition(",")[0]]
    closers = [each for each in format.markers if re.search(rb"(?i)</|end|close|call\|>|return|```|TOOL_CALLS]", each)]
    return [*(closer.decode() for closer in closers), "}", ")]"]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("style", TAGGED)
def test_any_one_damaged_tag_is_repaired(style, damage):
    for output in each_tag_damaged(written(style, CALL), DAMAGE[damage]):
        assert read(style, output) == ("", [CALL], REPAIRED), output


@pytest.mark.parametrize("repairs", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("style", WRITERS)
def test_damaged_markup_gives_no_wrong_call_that_can_be_run(style, damage, repairs):
    for output in each_tag_damaged(written(style, CALL), DAMAGE[damage], MARKUP):
        _, found, warnings = read(style, output, repairs=repairs)
        assert repairs or "repaired_call" not in warnings
        # Llama 4's template escapes no quote, so this is just what it writes for one long value.
        if style == "pythonic, bare" and found and output == '[sh(text="{}")]'.format((found[0][1] or {}).get("text")):
            continue
        assert found in ([], [CALL]) or warnings == ["unknown_tool"] or (found[0][1] is None and warnings), output


@pytest.mark.parametrize(
    ("style", "intact", "garbled", "wanted", "warnings"),
    [
        ("kimi_k3", '"string"<|sep|>', '"string"<|sep|', CALL, REPAIRED),
        ("kimi_k3", "<|close|>argument<|sep|>", "", CALL, REPAIRED),
        ("kimi_k3", "<|close|>argument<|sep|>", "<|close|>argument", ("sh", None), ["invalid_arguments"]),
        ("deepseekv32", 'string="true">', 'string=/"true">', ("sh", None), ["invalid_arguments"]),
    ],
)
def test_nothing_of_a_garbled_tag_is_left_in_a_value(style, intact, garbled, wanted, warnings):
    assert read_by_the_laws(style, written(style, CALL).replace(intact, garbled, 1)) == ("", [wanted], warnings)


@pytest.mark.parametrize("style", WRITERS)
@EXAMPLES
@given(calls=calls, data=st.data(), path=st.sampled_from(["unified", "jail"]), repairs=st.booleans())
def test_random_damage_keeps_the_laws_and_makes_nothing_up(style, calls, data, path, repairs):
    damage = DAMAGE[data.draw(st.sampled_from(list(DAMAGE)))]
    output = write_turn(style, "hm", "" if style == "llama3, bare" else "So.\n", calls)  # it must begin the answer
    output = data.draw(st.sampled_from(each_tag_damaged(output, damage, TAG if style in TAGGED else MARKUP)))
    _, found, _ = read_by_the_laws(style, output, parser_path=path, repairs=repairs)
    given_keys = {key for _, values in calls for key in values}
    assert all(values.keys() <= given_keys for _, values in found if values)


@pytest.mark.parametrize("style", TAGGED)
def test_a_damaged_call_that_the_limit_cuts_is_whole_or_cannot_be_run(style):
    call = ("sh", {"text": "a b", "count": 12})
    for output in each_tag_damaged(written(style, call), DAMAGE["missing"]):
        for end in range(len(output) // 2, len(output)):
            assert read(style, output[:end], finish="length")[1] in ([], [call], [("sh", None)]), output[:end]


@pytest.mark.parametrize("path", ["unified", "jail"])
@pytest.mark.parametrize("style", WRAPPED)
def test_a_call_without_its_opener_is_repaired(style, path):
    opener = TOOL_FORMATS[style.partition(",")[0]].opener.decode()
    output = "Look.\n" + written(style, CALL).replace(opener, "")
    assert read_by_the_laws(style, output, parser_path=path) == ("Look.", [CALL], REPAIRED)


@pytest.mark.parametrize("style", WRAPPED)
@pytest.mark.parametrize(("before", "name"), [("", "fly"), ("```\n", "sh")], ids=["not offered", "in a code fence"])
def test_a_call_without_its_opener_or_evidence_is_text(style, before, name):
    opener = TOOL_FORMATS[style.partition(",")[0]].opener.decode()
    output = before + WRITERS[style]([(name, {"count": 1})]).replace(opener, "")
    assert read(style, output) == (output, [], [])


@pytest.mark.parametrize("style", ["kimi_k2", "deepseekv3", "deepseekv31", "deepseekv32", "minimax-m2"])
def test_each_call_without_a_section_has_one_warning_and_text_may_follow(style):
    format = TOOL_FORMATS[style]
    output = written(style, CALL, CALL)
    for literal in literals((*format.section_open, *format.section_close)):
        output = output.replace(literal.decode(), "")
    assert read_by_the_laws(style, output + "Done.") == ("Done.", [CALL, CALL], REPAIRED * 2)


@pytest.mark.parametrize("style", [style for style in WRITERS if not style.startswith("gpt-oss")])
def test_one_section_after_another_is_no_slip(style):
    assert read(style, f"{written(style, CALL)}\n{written(style, CALL)}") == ("", [CALL, CALL], [])


def test_an_undeclared_parameter_is_no_slip():
    call = ("sh", {"parameters": "dry"})
    assert read("qwen3_coder", written("qwen3_coder", call)) == ("", [call], [])


@pytest.mark.parametrize(
    ("style", "output"),
    [
        ("qwen3_coder", "Write <function=sh><parameter=text>ls</parameter></function> for it."),
        ("qwen3_coder", "The tag\n<function=sh> opens a call."),
        ("glm47", "sh is a shell.\nsh\n{}"),
        ("hermes", '{"name": "sh"}'),
        ("hermes", 'It is\n{"name": "sh", "arguments": {}}\nin JSON.'),
        ("hermes", '{"name": "sh", "arguments": {"text": "a'),
        ("mistral", "[a link](sh)\n[1]"),
    ],
)
def test_prose_is_not_repaired(style, output):
    assert read_by_the_laws(style, output) == (output, [], [])


def test_a_call_whose_opener_ordinary_tokens_spell_stays_text():
    pieces = ["<tool", "_call>", "\n<function=sh>\n</function>\n", "</tool", "_call>"]
    assert read_by_the_laws("qwen3_coder", pieces) == ("".join(pieces), [], [])


@pytest.mark.parametrize("style", TAGGED)
def test_an_envelope_in_a_tagged_wrapper_is_repaired(style):
    opener, *_, closer = TAG.findall(written(style, CALL))
    output = f"{opener}\n{json.dumps({'name': 'sh', 'arguments': CALL[1]})}\n{closer}"
    assert read_by_the_laws(style, output) == ("", [CALL], REPAIRED)


@pytest.mark.parametrize("style", TAGGED)
def test_json_in_place_of_tagged_arguments_is_repaired(style):
    output = written(style, ("sh", {})).replace("</", json.dumps(CALL[1]) + "</", 1)
    assert read_by_the_laws(style, output) == ("", [CALL], REPAIRED)


@pytest.mark.parametrize(
    ("written_id", "name", "warning"),
    [
        ("functions_sh_1", "sh", "repaired_call"),
        ("functions_fs_read_file_12", "fs.read-file", "repaired_call"),
        ("functions_fly_1", "functions_fly_1", "unknown_tool"),
        ("functions.sh_1:0", "sh_1", "unknown_tool"),
    ],
)
def test_a_sanitised_id(written_id, name, warning):
    output = written("kimi_k2", ("sh", {})).replace("functions.sh:7", written_id)
    assert read_by_the_laws("kimi_k2", output) == ("", [(name, {})], [warning])


def test_a_harmony_call_without_its_message_marker_is_repaired():
    assert read_by_the_laws("gpt-oss", written("gpt-oss", CALL).replace("<|message|>", "")) == ("", [CALL], REPAIRED)


@pytest.mark.parametrize("style", ["qwen3_coder", "glm47", "minimax-m2"])
@pytest.mark.parametrize(
    ("key", "literal", "value"),
    [
        ("list", "['a', None, (1, 2)]", ["a", None, [1, 2]]),
        ("map", "{'k': True, 'path': 'a\\d'}", {"k": True, "path": "a\\d"}),
        ("text", "['a']", None),
        ("other", "['a']", None),
        ("map", "['a']", None),
        ("map", "{'a'}", None),
        ("list", "[1e999, 'a']", None),
        ("list", "[len('a')]", None),
        ("list", "[1], [2]", None),
    ],
)
def test_a_python_literal_is_repaired_only_where_the_schema_wants_it(style, key, literal, value):
    wanted = ("", [("sh", {key: value or literal})], REPAIRED if value else [])
    assert read(style, written(style, ("sh", {key: literal}))) == wanted


def test_python_in_place_of_json_arguments_is_repaired():
    output = """<tool_call>{"name": "sh", "arguments": {'text': '"}', 'dry': True}}</tool_call>"""
    assert read_by_the_laws("hermes", output) == ("", [("sh", {"text": '"}', "dry": True})], REPAIRED)


def test_without_repairs_a_python_literal_is_warned_of():
    wanted = ("", [("sh", {"list": "['a']"})], ["invalid_arguments"])
    assert read("glm47", written("glm47", ("sh", {"list": "['a']"})), repairs=False) == wanted


@pytest.mark.parametrize("repairs", [True, False])
@pytest.mark.parametrize("style", WRITERS)
def test_a_closer_inside_a_value_is_text(style, repairs):
    for closer in closers_of(style):
        call = ("sh", {"text": f"grep '{closer}' a\n{closer}\nb", "count": 1})
        output = written(style, call).replace("\\uff5c", "｜").replace("\\u2581", "▁")
        assert read(style, output, repairs=repairs) == ("", [call], []), closer


@pytest.mark.parametrize(
    "text",
    [
        "a\n<parameter=other>\nb",
        "a\n<parameter=text>\nb",
        "echo '<parameter=dry>' > a",
        "<function>\n<param>a</param>\n</function>",
        "a\n</function>\n</tool_call>\nb",
        "<tool_call>\n</tool_call>\n<tool_call>\n</tool_call>",
    ],
)
def test_tags_in_a_value_that_show_no_slip_are_text(text):
    call = ("sh", {"text": text})
    assert read_by_the_laws("qwen3_coder", written("qwen3_coder", call)) == ("", [call], [])


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("<parameter=text>\nls<parameter=dry>\ntrue\n</parameter>", {"text": "ls", "dry": True}),
        ("<parameter=text>\nls\n</text>", {"text": "ls"}),
        ('<parameter name="name">\nls\n</parameter>', {"name": "ls"}),
        ("<parameter=text>\n<p>a</p>", {"text": "<p>a</p>"}),
        ("<parameter=text>", None),
        ("ls\n</parameter>", None),
        ("<parameter=other\nls\n</parameter>", None),
        ("<parameter=text>\nls\n</parameter>\nand so on", None),
    ],
)
def test_arguments_are_repaired_only_if_they_have_one_reading(body, wanted):
    output = f"<tool_call>\n<function=sh>\n{body}\n</function>\n</tool_call>"
    warnings = REPAIRED if wanted else ["invalid_arguments"]
    assert read_by_the_laws("qwen3_coder", output) == ("", [("sh", wanted)], warnings)


def test_text_may_follow_a_call_whose_last_value_has_no_closer():
    output = written("qwen3_coder", ("sh", {"text": "ls"})).replace("</parameter>\n", "") + "\nDone."
    assert read_by_the_laws("qwen3_coder", output) == ("Done.", [("sh", {"text": "ls"})], REPAIRED)


def test_the_warning_says_what_was_repaired():
    output = written("qwen3_coder", CALL).replace("</parameter>\n", "", 1)
    (warning,) = Completion.of(script("qwen3_coder", output).deltas()).finish.warnings
    assert "</parameter> is missing or garbled after the value of 'text'" in warning.message


@pytest.mark.parametrize("path", ["unified", "jail"])
@pytest.mark.parametrize("style", ["hermes", *TAGGED, "kimi_k2"])
def test_newlines_beside_a_marker_that_is_text_are_text(style, path):
    opener, *_, closer = TAG.findall(written(style, CALL))
    output = f"So:\n\n{opener}\nthe call goes here\n{closer}\n\nSee?"
    assert read_by_the_laws(style, output, parser_path=path) == (output, [], ["malformed_call"])


def test_newlines_beside_a_call_that_the_jail_turns_into_text_are_text():
    output = 'So:\n<tool_call>{"name": "sh", "arguments": {x}}</tool_call>\nSee?'
    assert read_by_the_laws("hermes", output, parser_path="jail") == (output, [], ["invalid_arguments"])


@pytest.mark.parametrize(
    ("prompt", "output", "reasoning", "content"),
    [
        ("", "<think>\n<think>\na</think>b", "a", "b"),
        ("<think>\n", "<think>a</think>b", "a", "b"),
        ("<think>so", "<think>a</think>b", "<think>a", "b"),
        ("", "<think>a</think>\n\n<think>\nb\n</think>c", "ab", "c"),
        ("", "<think>a</think>b<think>c</think>", "a", "b<think>c</think>"),
    ],
)
def test_a_repeated_opener_goes_on_with_the_first_block(prompt, output, reasoning, content):
    result = script("hermes", output, prompt=prompt).assert_laws()
    assert (result.reasoning, result.content, result.finish.warnings) == (reasoning, content, [])


@pytest.mark.parametrize(("finish", "warnings"), [("stop", ["unclosed_reasoning"]), ("length", [])])
@pytest.mark.parametrize(("style", "output"), [("hermes", "<think>a"), ("gpt-oss", "<|channel|>analysis<|message|>a")])
def test_reasoning_that_ends_on_eos_is_warned_of(style, output, finish, warnings):
    assert read_by_the_laws(style, output, finish=finish) == ("", [], warnings)


@pytest.mark.parametrize("style", TAGGED)
def test_the_string_arguments_of_a_repaired_call_stream(style):
    for output in each_tag_damaged(written(style, ("sh", {"text": " word" * 30})), DAMAGE["missing"]):
        deltas = script(style, output).deltas()
        assert sum(delta.events == [CallPart(0, None, " word")] for delta in deltas) >= 20, output


@pytest.mark.parametrize("style", WRAPPED)
def test_prose_that_could_begin_a_call_only_at_a_lines_start_keeps_its_short_cut(style):
    stream = script(style, ["So", " {", "sh"])
    keeper = Keeper(stream.vocabulary, stream.options)
    keeper.feed(stream.steps[0])
    run = plain_run(keeper)
    assert all(run.take(step) for step in stream.steps[1:3])


@pytest.mark.parametrize(
    ("style", "before", "repeated"),
    [
        ("qwen3_coder", "<tool_call><function=sh><parameter=text>", "a\n</function>\n</tool_call>\n"),
        ("qwen3_coder", "<tool_call><function=sh><parameter=text>", "</parameter> a </param>\n<parameter=dry "),
        ("qwen3_coder", "<tool_call><function=sh><parameter=text>", "</function>"),
        ("qwen3_coder", "", "<function=sh>\n"),
        ("glm47", "", "sh\n"),
        ("hermes", "", '{"arguments":\n'),
        ("hermes", "", '<tool_cal>{"arguments":\n'),
        ("hermes", '<tool_call>{"name": "sh", "arguments": {"text": "', "</tool_call>"),
        ("mistral", "", '[{"arguments":\n'),
    ],
)
def test_ten_times_as_many_near_slips_take_no_more_lines_of_code_for_each_token(style, before, repeated):
    def cost(count):
        return lines_a_token(script(style, f"{before}{repeated * count}x</parameter></function>"))

    cost(1)  # fills the caches
    assert cost(200) <= 1.2 * cost(20)
