"""Formats that are more than a block and calls with heads are learnt too, or are said to be unknown."""

import pytest

from support import made_up, made_up_series, models
from support.frontend import ApiError, load
from support.made_up_series import CALLS as SHAPES
from support.made_up_series import HEADERS
from support.processes import HELLO, calls_in, warnings_in
from tokenkeep.testing import Stream

TYPES = {"text": "string", "digits": "string", "n": "integer"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("write", "db.get")]
CALLS = [("write", {"text": "\n a < 'b' \"é\"]]> <q> c\n", "digits": "007"}), ("db.get", {"n": -1})]
ARGUMENTS = made_up.ARGUMENTS


def turn(calls):
    made = [{"id": f"x{n}", "function": {"name": name, "arguments": given}} for n, (name, given) in enumerate(calls)]
    return {"role": "assistant", "reasoning_content": "Hm.", "content": "Yes.", "tool_calls": made}


def output_of(model, calls):
    prompt = model.prompt(messages=HELLO, tools=TOOLS)
    written = model.tokenize(messages=[*HELLO, turn(calls)], tools=TOOLS, add_generation_prompt=False)["tokens"]
    assert written[: len(prompt)] == prompt
    return written[len(prompt) :]


def read(model, output, **fields):
    choice = model.choice(output, messages=HELLO, tools=TOOLS, **fields)
    message = choice["message"]
    return message.get("reasoning") or "", message["content"], calls_in(message), warnings_in(choice)


def assert_laws(model, output):
    options = {"reasoning_parser": model.options.reasoning_parser, "tool_call_parser": model.options.tool_call_parser}
    for path in "unified", "jail":
        Stream.script(model.decode(output[:-1]), tools=TOOLS, parser_path=path, **options).assert_laws()


@pytest.mark.parametrize(
    ("shape", "headers", "layout"),
    [
        *((shape, headers, {}) for shape in SHAPES for headers in ("tokens", "words")),
        ("a section", "lines", {"gap": "\n"}),
        ("a message each", "tokens", {"gap": "\n"}),
        ("a list", "tokens", {"prompted": "<|muse|>"}),
    ],
)
def test_a_series_of_messages_is_learnt_and_extended(tmp_path, shape, headers, layout):
    model = load(made_up_series.build(tmp_path, SHAPES[shape], HEADERS[headers], **layout), fast_encoder=False)
    for calls in [], CALLS:
        output = output_of(model, calls)
        assert read(model, output) == ("Hm.", "Yes.", calls, [])
        after = [{"role": "tool", "tool_call_id": f"x{n}", "content": "ok"} for n in range(len(calls))] or HELLO
        body = {"messages": [*HELLO, turn(calls), *after], "tools": TOOLS}
        prefix = model.prompt(messages=HELLO, tools=TOOLS) + output
        assert model.prompt(**body, required_prefix_token_ids=prefix) == model.prompt(**body)
    assert_laws(model, output)


@pytest.mark.parametrize("shape", ["IDs, in a section that the EOS closes", "a section", "tags"])
def test_calls_in_a_series_that_lack_their_sections_opener_are_repaired(tmp_path, shape):
    model = load(made_up_series.build(tmp_path, SHAPES[shape]), fast_encoder=False)
    output = model.encode(model.decode(output_of(model, CALLS)).replace("<|acts|>", ""))
    assert read(model, output) == ("Hm.", "Yes.", CALLS, ["repaired_call"] * 2)
    assert_laws(model, output)


def test_a_series_whose_calls_no_format_reads_keeps_them_in_the_text(tmp_path):
    model = load(made_up_series.build(tmp_path, ("<|acts|>", made_up.LISTED_CALL, "", "<|go|>")))
    reasoning, content, calls, warnings = read(model, output_of(model, CALLS[1:]))
    assert (reasoning, calls, warnings) == ("Hm.", [], ["unknown_format"])
    assert content.endswith("<|acts|><act>db.get --n -1</act>")
    with pytest.raises(ApiError, match="tool-call format is not known"):
        read(model, [], tool_choice="required")


@pytest.mark.parametrize("shape", made_up.SHAPES)
def test_other_shapes_of_calls_are_learnt(tmp_path, shape):
    model = load(made_up.build(tmp_path, **made_up.SHAPES[shape]), fast_encoder=False)
    output = output_of(model, CALLS)
    assert read(model, output) == ("Hm.", "Yes.", CALLS, [])
    assert_laws(model, output)


@pytest.mark.parametrize("shape", made_up.SHAPES)
def test_a_learnt_call_that_is_cut_is_whole_or_not_delivered(tmp_path, shape):
    model = load(made_up.build(tmp_path, **made_up.SHAPES[shape]), fast_encoder=False, parser_path="jail")
    output = output_of(model, CALLS)
    for end in range(1, len(output)):
        found = calls_in(model.choice(output[:end], "length", messages=HELLO, tools=TOOLS)["message"])
        assert found == CALLS[: len(found)]


@pytest.mark.parametrize(("shape", "around"), [("a list keyed by name", "[%s]"), ("keyed lines", "%s")])
def test_json_with_a_tools_name_for_a_key_is_a_call_only_with_an_object_and_no_text_after_it(tmp_path, shape, around):
    model, call = load(made_up.build(tmp_path, **made_up.SHAPES[shape])), around % '{"write": {"n": 1}}'
    for answer in around % '{"write": "often"}', f"Put\n{call}\nin the file.":
        assert read(model, model.encode(answer + "<|im_end|>")) == ("", answer, [], [])
    assert read(model, model.encode(call + "<|im_end|>"))[2:] == ([("write", {"n": 1})], ["repaired_call"])


def test_a_name_that_is_a_key_may_have_white_space_around_it(tmp_path):
    model = load(made_up.build(tmp_path, **made_up.SHAPES["a list keyed by name"]))
    output = model.encode('<act>[\n  {\n    "write" : {"n": 1}\n  }\n]</act><|im_end|>')
    assert read(model, output)[2:] == ([("write", {"n": 1})], [])


def test_a_samples_id_is_never_taken_for_markup(tmp_path):
    call = "{% if loop.first %}<act>{{ call.name }}<with>" + ARGUMENTS + "<id>{{ each.id }}</act>{% endif %}"
    model = load(made_up.build(tmp_path, call=call))
    assert read(model, output_of(model, CALLS[:1]))[2:] == ([], ["unknown_format"])


@pytest.mark.parametrize("parts", ["message.content", "message.content.pieces"])
def test_reasoning_that_only_a_typed_part_shows_is_learnt(tmp_path, parts):
    content = (
        f"{{% if message.content is string %}}{{{{ message.content }}}}{{% else %}}{{% for part in {parts} %}}"
        "{% if part.type == 'thought' %}<|in|>{{ part.text }}<|out|>{% elif part.type == 'photo' %}<|a|><|b|>"
        "{% elif part.type == 'reply' %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    )
    template = (
        made_up.template().replace("message.reasoning_content", "false").replace("{{ message.content }}", content)
    )
    model = load(
        models.byte_level(tmp_path, special=[*models.SPECIAL, "<|in|>", "<|out|>"], markers=[], template=template)
    )
    assert read(model, model.encode("<|in|>Hm.<|out|>Yes.<|im_end|>")) == ("Hm.", "Yes.", [], [])


def test_reasoning_that_only_the_prompt_opens_in_words_is_learnt(tmp_path):
    template = made_up.template(block=("", "\n[REPLY]\n")).removesuffix("{% endif %}") + "My steps:{% endif %}"
    model = load(models.byte_level(tmp_path, markers=[], template=template))
    assert read(model, model.encode("Hm.\n[REPLY]\nYes.<|im_end|>")) == ("Hm.", "Yes.", [], [])
