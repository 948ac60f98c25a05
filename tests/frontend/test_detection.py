"""A format is taken only if it reads awkward turns back. One that has no name is learnt, or is said to be unknown."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import made_up, models
from support.frontend import ApiError, load
from support.made_up import tagged
from support.processes import HELLO, calls_in, warnings_in
from tokenkeep.formats import Format

TYPES = {"text": "string", "digits": "string", "n": "integer", "rows": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("write", "db.get")]
CALLS = [("write", {"text": "\n a < 'b' \"é\"\n", "digits": "007", "n": -1}), ("db.get", {"rows": [{"a": None}]})]
ENVELOPE = '<act>{"tool": "{{ call.name }}", "input": {{ call.arguments | tojson }}}</act>'
BODIES = [
    made_up.JSON_CALL,
    ENVELOPE,
    "<act>\n{{ call.name }}\n```json\n{{ call.arguments | tojson }}\n```\n</act>",
    tagged('<act name="NAME">', '<arg name="KEY">VALUE</arg>', "</act>"),
    tagged("<act>NAME\n", "<k>KEY</k>\n<v>VALUE</v>\n", "</act>"),
    tagged("<act>\n<fn=NAME>\n", "<p=KEY>\nVALUE\n</p>\n", "</fn>\n</act>"),
]


def model_of(folder, flags=None, **parts):
    return load(made_up.build(folder, **parts), fast_encoder=False, **flags or {})


def output_of(model, calls):
    made = [{"id": f"id{n}", "function": {"name": name, "arguments": given}} for n, (name, given) in enumerate(calls)]
    turn = {"role": "assistant", "reasoning_content": "Hm.", "content": "Yes.", "tool_calls": made}
    written = model.tokenize(messages=[*HELLO, turn], tools=TOOLS, add_generation_prompt=False)["tokens"]
    return model.encode(model.decode(written).rpartition("assistant\n")[2])


def read(model, calls, **fields):
    """What comes back of a turn that the template writes, and all warnings."""
    choice = model.choice(output_of(model, calls), messages=HELLO, **fields)
    message = choice["message"]
    return message.get("reasoning") or "", message["content"], calls_in(message), warnings_in(choice)


@settings(max_examples=40)
@given(
    block=st.sampled_from([made_up.PLAN, ("[MUSE]", "[/MUSE]"), ("<|idea_start|>", "<|idea_end|>\n\n")]),
    call=st.sampled_from(BODIES),
    section=st.sampled_from([("", ""), ("<acts>", "</acts>"), ("\n<acts>\n", "\n</acts>")]),
    between=st.sampled_from(["", "\n"]),
    special=st.sampled_from([[], made_up.MARKERS]),
)
def test_a_format_that_has_no_name_is_learnt(tmp_path_factory, **parts):
    model = model_of(tmp_path_factory.mktemp("model"), **parts)
    assert read(model, CALLS, tools=TOOLS) == ("Hm.", "Yes.", CALLS, [])


@pytest.mark.parametrize(("pad", "name"), [("\n", "qwen3_coder"), ("", "mimo")])
def test_white_space_at_a_values_ends_tells_two_formats_apart(tmp_path, pad, name):
    call = tagged(
        "<tool_call>\n<function=NAME>\n", f"<parameter=KEY>{pad}VALUE{pad}</parameter>\n", "</function>\n</tool_call>"
    )
    model = model_of(tmp_path, call=call, between="\n")
    assert model.options.tool_call_parser == name
    assert read(model, CALLS, tools=TOOLS) == ("Hm.", "Yes.", CALLS, [])


def test_a_block_that_only_a_prompt_opens_is_learnt(tmp_path):
    template = (
        models.TEMPLATE.replace("reasoning_content", "unused").replace("</think>", "").replace("think>", "thought>")
    )
    template = template.replace("elif open_thinking", "else")
    model = load(models.byte_level(tmp_path, markers=[], template=template))
    assert Format.of(model.options).block.pair == (b"<thought>", b"</thought>")


def test_calls_that_no_format_reads_stay_in_the_text_with_their_special_markers(tmp_path):
    model = model_of(tmp_path, call=made_up.LISTED_CALL)
    got = read(model, [("write", {"n": 1})], tools=TOOLS)
    assert got == ("Hm.", "Yes.<act>write --n 1</act>", [], ["unknown_format"])


def test_a_reply_that_can_hold_no_call_is_not_warned_of_them(tmp_path):
    assert read(model_of(tmp_path, call=made_up.LISTED_CALL), []) == ("Hm.", "Yes.", [], [])


def test_a_call_in_an_unknown_format_cannot_be_forced(tmp_path):
    with pytest.raises(ApiError, match="tool-call format is not known"):
        read(model_of(tmp_path, call=made_up.LISTED_CALL), [], tools=TOOLS, tool_choice="required")


def test_reasoning_that_no_format_reads_stays_in_the_text(tmp_path):
    model = model_of(tmp_path, block=("<plan>", "\n\n"))
    assert read(model, []) == ("", "<plan>Hm.\n\nYes.", [], ["unknown_format"])


def test_with_the_parser_switched_off_the_markers_stay_and_nothing_warns(tmp_path):
    model = model_of(tmp_path, {"reasoning_parser": "none"})
    assert read(model, []) == ("", "<plan>\nHm.\n</plan>\nYes.", [], [])


def test_a_flags_reasoning_parser_that_does_not_read_the_template_is_unknown(tmp_path):
    model = model_of(tmp_path, {"reasoning_parser": "qwen3"})
    assert read(model, []) == ("", "<plan>\nHm.\n</plan>\nYes.", [], ["unknown_format"])


def test_a_flags_call_parser_that_does_not_read_the_template_is_unknown(tmp_path):
    model = model_of(tmp_path, {"tool_call_parser": "hermes"})
    assert read(model, [("write", {})], tools=TOOLS) == ("Hm.", "Yes.<act>write<with>{}</act>", [], ["unknown_format"])


@pytest.mark.parametrize("written", range(4))
def test_an_end_of_several_tokens_is_in_the_next_prompt_once(tmp_path, written):
    end = ["<|box|>", "\n", "<|im_end|>"]
    model = model_of(tmp_path, end="".join(end))
    encode = model.encode
    prompt = model.prompt(messages=HELLO)
    messages = [*HELLO, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Next"}]
    prefix = [*prompt, *encode("Yes." + "".join(end[:written]))]
    got = model.prompt(messages=messages, required_prefix_token_ids=prefix)
    assert got == model.prompt(messages=messages)


def test_a_template_that_wants_reasoning_in_every_answer_is_given_none(tmp_path):
    demand = "{% for m in messages if m.role == 'assistant' and m.reasoning_content is undefined %}{{ raise_exception('no') }}{% endfor %}"
    model = load(models.byte_level(tmp_path, template=demand + models.TEMPLATE))
    messages = [*HELLO, {"role": "assistant", "content": "Yes."}, *HELLO]
    assert "assistant\nYes.<|im_end|>" in model.decode(model.prompt(messages=messages))
    assert model.options.tool_call_parser == "hermes"
