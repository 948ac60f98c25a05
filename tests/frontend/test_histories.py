"""Histories, under small templates that each have some of the real ones' habits."""

import json
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import frontend, histories, models
from support.frontend import ApiError
from support.histories import TOOLS, call, calling, prompt_of, result, say

# Each habit is a part of this template, which without any shows all that it is given.
PARTS = {
    "top": "",
    "tools": "{{ tools | tojson if tools }}",
    "messages": "messages",
    "check": "",
    "text": "{{ m.content }}",
    "calls": "m.tool_calls or []",
    "arguments": "{{ c.function.arguments | tojson }}",
    "after": "",
    "end": "",
}
TEMPLATE = (
    "$top$tools{% for m in $messages %}$check<|im_start|>{{ m.role }}:$text{% for c in $calls %}"
    '<tool_call>{"name": "{{ c.function.name }}", "arguments": $arguments}</tool_call>{% endfor %}$after<|im_end|>'
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:$end{% endif %}"
)
SIGNATURES = (
    "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}"
    "{% for name, p in t.function.parameters.get('properties', {}).items() %} {{ name + '=' + p.type }}"
    "({{ p.properties | join(',') }}){% endfor %}{% endfor %}"
)


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


HABITS = {
    "none": {},
    "first system only": {"messages": "messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list"},
    "systems at the top": {
        "top": "{{ messages | selectattr('role', 'eq', 'system') | join(' ', 'content') }}",
        "messages": "messages if m.role != 'system'",
    },
    "system in a final question": {
        "messages": "messages if m.role != 'system'",
        "text": "{{ messages[0].content ~ '|' if loop.last and m.role == 'user' and messages[0].role == 'system' }}{{ m.content }}",
    },
    "no system": {"check": refusing("m.role == 'system'")},
    "alternating": {"check": refusing("m.role != ['user', 'assistant'][loop.index0 % 2]"), "calls": "[]"},
    "never empty": {"check": refusing("not m.content and not m.tool_calls")},
    "one call": {"calls": "(m.tool_calls or [])[:1]"},
    "no text beside calls": {"text": "{{ m.content if not m.tool_calls }}"},
    "short IDs": {
        "check": refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
        "text": "{{ m.tool_call_id }}{{ m.content }}",
        "arguments": refusing("c.id | length != 9") + PARTS["arguments"],
    },
    "named results": {"text": "{{ m.name + '=' if m.role == 'tool' }}{{ m.content }}"},
    "results follow calls": {"check": refusing("m.role == 'tool' and (loop.first or not (loop.previtem.tool_calls or loop.previtem.role == 'tool'))")},
    "results inside the turn": {
        "messages": "messages if m.role != 'tool'",
        "text": "",
        "after": "{% set at = namespace(after=false, open=m.tool_calls) %}{% for r in messages %}"
        "{% if at.after and r.role != 'tool' %}{% set at.open = false %}{% endif %}"
        "{{ '<|im_end|><|im_start|>tool:' ~ r.content if at.after and at.open }}{% set at.after = at.after or r is sameas m %}{% endfor %}{{ m.content }}",
    },
    "arguments as text": {"arguments": "{{ '' + c.function.arguments }}"},
    "cuts at a marker": {"text": "{{ m.content.split('</think>')[-1] }}"},
    "reasoning": {"text": "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}"},
    "signatures": {"tools": SIGNATURES},
    "always tools": {"tools": "{% for t in tools %}{{ t | tojson }}{% endfor %}"},
}  # fmt: skip
ODD_HABITS = {
    "refuses a tag": {"check": refusing("'<odd>' in m.content")},
    "counts messages": {"text": "{{ loop.index }}{{ m.content }}"},
    "drops a word": {"text": "{{ m.content if 'secret' not in m.content }}"},
    "refuses a tool": {"top": refusing("tools and tools | selectattr('function.name', 'eq', 'wait') | list")},
    "refuses a variable": {"top": refusing("mood == 'bad' or reasoning_effort == 'vast'")},
    "thinking_mode": {"end": "{{ 'quick' if thinking_mode == 'disabled' }}"},
    "two switches": {"end": "{{ 'quick' if not thinking | default(enable_thinking) }}"},
}
QUESTION = say("user", "Q")

every_habit = pytest.mark.parametrize("habit", HABITS)
some = settings(max_examples=settings().max_examples // 5)
any_tools = st.sampled_from([TOOLS, []])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def build(habit, parser="hermes"):
        parts = PARTS | (HABITS | ODD_HABITS)[habit]
        template = re.sub(r"\$(\w+)", lambda found: parts[found[1]], TEMPLATE)
        folder = models.byte_level(tmp_path_factory.mktemp("model"), template=template)
        return frontend.load(folder, tool_call_parser=parser, max_model_len=10**6)

    return build


def turns(model, *messages):
    """As `role:text`, without the generation prompt."""
    return re.findall(r"<\|im_start\|>(.*?)<\|im_end\|>", prompt_of(model, list(messages), []), re.DOTALL)


def written(name="run", arguments="{}"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


@every_habit
@some
@given(messages=histories.histories(), tools=any_tools)
def test_no_text_is_lost(load, habit, messages, tools):
    histories.check_nothing_is_lost(load(habit), messages, tools)


@pytest.mark.parametrize("habit", sorted(HABITS.keys() - {"short IDs", "named results"}))
@some
@given(data=st.data(), tools=any_tools)
def test_what_the_template_renders_whole_is_rendered_as_transformers_does(load, habit, data, tools):
    histories.check_whole_is_untouched(load(habit), data.draw(histories.plain_histories(load(habit))), tools)


@every_habit
@some
@given(data=st.data())
def test_whatever_is_delivered_is_taken_back(load, habit, data):
    histories.check_delivered_is_taken_back(load(habit), data)


@every_habit
@some
@given(messages=histories.histories(), data=st.data())
def test_any_turn_can_be_extended(load, habit, messages, data):
    histories.check_extending(load(habit), messages, data)


A, B = call("a", "{}"), call("b", "{}", "wait")
ANSWER = say("assistant", "A")
RESHAPED = {
    "leading systems are joined": ("first system only", [say("system", "S"), say("system", "T"), QUESTION], ["system:S\n\nT", "user:Q"]),
    "a developer joins the system": ("none", [say("system", "S"), say("developer", "D"), QUESTION], ["system:S\n\nD", "user:Q"]),
    "a late system is user text": ("first system only", [QUESTION, ANSWER, say("system", "S")], ["user:Q", "assistant:A", "user:S"]),
    "a system stays in the last question": ("system in a final question", [say("system", "S"), QUESTION, ANSWER], ["user:S\n\nQ", "assistant:A"]),
    "neighbours are joined": ("alternating", [QUESTION, QUESTION, ANSWER, ANSWER], ["user:Q\n\nQ", "assistant:A\n\nA"]),
    "an empty question comes first": ("alternating", [ANSWER, QUESTION], ["user:", "assistant:A", "user:Q"]),
    "an empty answer stays empty": ("never empty", [QUESTION, say("assistant", None), QUESTION], ["user:Q", "assistant:", "user:Q"]),
    "results are in their calls' order": ("none", [calling(A, B), result("b", "2"), result("a", "1")], [f"assistant:{written()}{written('wait')}", "tool:1", "tool:2"]),
    "a result without an ID answers the call that is left": ("named results", [calling(A, B), result(None, "2"), result("a", "1")], [f"assistant:{written()}{written('wait')}", "tool:run=1", "tool:wait=2"]),
    "a result without a call is user text": ("results follow calls", [QUESTION, result("a", "1")], ["user:Q", "user:1"]),
    "each call has its turn": ("one call", [calling(A, B), result("b", "2"), result("a", "1")], [f"assistant:{written()}", "tool:1", f"assistant:{written('wait')}", "tool:2"]),
    "calls sent apart get their own results": ("one call", [calling(A), calling(B), result("a", "1"), result("b", "2")], [f"assistant:{written()}", "tool:1", f"assistant:{written('wait')}", "tool:2"]),
    "text comes before its calls": ("no text beside calls", [calling(A, content="A")], ["assistant:A", f"assistant:{written()}"]),
    "text comes before its calls' results": ("results inside the turn", [calling(A, content="A"), result("a", "1")], ["assistant:A", f"assistant:{written()}", "tool:1"]),
    "instructions before a result precede its turn": ("results follow calls", [QUESTION, calling(A, B), result("b", "2"), say("system", "S"), result("a", "1")], ["user:Q", "system:S", f"assistant:{written()}{written('wait')}", "tool:1", "tool:2"]),
    "a user's words wait for the result": ("results follow calls", [calling(A), QUESTION, result("a", "1")], [f"assistant:{written()}", "tool:1", "user:Q"]),
    "a stray result passes no message": ("results follow calls", [calling(A), result("a", "1"), QUESTION, result("z", "2")], [f"assistant:{written()}", "tool:1", "user:Q", "user:2"]),
    "a message stays before a result if it can": ("none", [calling(A), say("system", "S"), result("a", "1")], [f"assistant:{written()}", "system:S", "tool:1"]),
    "calls are text": ("alternating", [QUESTION, calling(A), result("a", "1")], ["user:Q", 'assistant:<tool_call>\n{"name": "run", "arguments": {}}\n</tool_call>', "user:1"]),
    "cut arguments are empty": ("none", [calling(call("a", '{"x'))], [f"assistant:{written()}"]),
    "cut arguments are text": ("arguments as text", [calling(call("a", '{"x'))], ["assistant:" + written(arguments='{"x')]),
    "a parsed list is text": ("arguments as text", [calling(call("a", [1]))], ["assistant:" + written(arguments="[1]")]),
    "a marker is text": ("cuts at a marker", [say("assistant", "Use </think> here.")], ["assistant:Use </think> here."]),
    "cut raw markup is reasoning": ("reasoning", [say("assistant", "<think>\nhm")], ["assistant:<think>hm</think>"]),
    "a tag that we delivered is taken": ("refuses a tag", [say("assistant", "An <odd> one.")], ["assistant:An <odd> one."]),
}  # fmt: skip


@pytest.mark.parametrize("case", RESHAPED)
def test_a_history_is_reshaped(load, case):
    habit, messages, wanted = RESHAPED[case]
    assert turns(load(habit), *messages) == wanted


def test_instructions_open_the_result_if_its_call_is_in_given_tokens(load):
    model, messages = load("results follow calls"), [QUESTION, calling(A), say("system", "S"), result("a", "1")]
    added = model.decode(model.prompt_in_episode(1, [1], messages=messages, tools=TOOLS)[1:])
    assert added == "<|im_end|><|im_start|>tool:S\n\n1<|im_end|><|im_start|>assistant:"


def test_a_rewritten_id_is_the_same_in_every_request(load):
    first = [QUESTION, calling(call("call_from_a_proxy", "{}")), result("call_from_a_proxy", "1")]
    assert turns(load("short IDs"), *first, ANSWER, QUESTION)[:3] == turns(load("short IDs"), *first)


def test_reasoning_that_is_to_be_continued_stays_open(load):
    model = load("reasoning")
    ids = model.prompt(messages=[QUESTION, say("assistant", "<think>hm")], continue_final_message=True)
    assert model.decode(ids).endswith("assistant:<think>hm")


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"content": [{"type": "thinking", "thinking": "hm", "signature": "x"}, {"type": "text", "text": "A"}]}, "hm"),
        ({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "A"}]}, "hm"),
        ({"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "A"}], "reasoning": "hm"}, "hm"),
        ({"content": [{"type": "redacted_thinking", "data": "x"}, {"type": "refusal", "refusal": "A"}]}, None),
        ({"content": None, "refusal": "A"}, None),
    ],
)  # fmt: skip
def test_parts_are_read_as_text_or_reasoning(load, fields, wanted):
    thought = f"<think>{wanted}</think>" if wanted else ""
    assert turns(load("reasoning"), QUESTION, {"role": "assistant", **fields})[1] == f"assistant:{thought}A"


@pytest.mark.parametrize(
    ("habit", "fields", "param"),
    [
        ("drops a word", {"messages": [say("system", "S"), say("developer", "D"), QUESTION, ANSWER, say("user", "A secret")]}, "messages[4]"),
        ("refuses a tag", {"messages": [say("system", "S"), say("developer", "D"), say("user", "<odd>"), ANSWER, QUESTION]}, "messages[2]"),
        ("refuses a tool", {"tools": TOOLS}, "tools[1]"),
        ("refuses a variable", {"chat_template_kwargs": {"tone": "dry", "mood": "bad"}}, "chat_template_kwargs.mood"),
        ("refuses a variable", {"reasoning_effort": "vast"}, "reasoning_effort"),
        ("none", {"messages": [say("user", "Q", tool_calls=[A])]}, "messages[0].tool_calls"),
        ("none", {"messages": [calling(call(1, "{}"))]}, "messages[0].tool_calls[0].id"),
        ("none", {"messages": [say("assistant", [{"type": "thinking"}])]}, "messages[0].content[0].thinking"),
    ],
)  # fmt: skip
def test_what_cannot_reach_the_prompt_is_named(load, habit, fields, param):
    with pytest.raises(ApiError) as caught:
        load(habit).prompt(**{"messages": [QUESTION]} | fields)
    assert (caught.value.status, caught.value.param) == (400, param)


@pytest.mark.parametrize(
    ("habit", "fields", "quick"),
    [
        ("thinking_mode", {}, False),
        ("thinking_mode", {"enable_thinking": False}, True),
        ("thinking_mode", {"reasoning_effort": "none"}, True),
        ("thinking_mode", {"thinking": False, "chat_template_kwargs": {"thinking_mode": "enabled"}}, False),
        ("two switches", {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, True),
        ("two switches", {"thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, False),
    ],
)
def test_thinking_is_switched_unless_a_variable_says_otherwise(load, habit, fields, quick):
    ids = load(habit).prompt(messages=[QUESTION], **fields)
    assert load(habit).decode(ids).endswith("quick") == quick


@pytest.mark.parametrize(
    ("habit", "answered", "shown", "most_rendered"),
    [
        ("none", "call_A", "tool:R", 6),
        ("counts messages", "call_A", "tool:24R", 24),
        ("none", "call_0_0", "tool:R", 24),
    ],
)
def test_an_episode_renders_its_earlier_rounds_only_if_they_may_matter(load, habit, answered, shown, most_rendered):
    model = load(habit)
    messages = [QUESTION, *histories.rounds(9), calling(call("call_A", "{}")), result(answered, "R")]
    with model.renderings() as counts:
        ids = model.prompt_in_episode(len(messages) - 2, [1], messages=messages, tools=TOOLS)
    assert shown in model.decode(ids) and max(counts) == most_rendered


def tool_with(properties, **definitions):
    parameters = {"type": "object", "properties": properties, "$defs": definitions}
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        (ref("Spot"), "object(x,next)"),
        ({"anyOf": [ref("Spot"), {"type": "null"}]}, "object(x,next)"),
        ({"allOf": [ref("Spot"), {"properties": {"y": {}}}]}, "object(x,next,y)"),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "string | integer()"),
        ({"type": ["string", "null"]}, "string | null()"),
        (True, "any()"),
    ],
)
def test_a_schema_is_put_in_a_form_that_is_shown(load, schema, shown):
    tool = tool_with({"at": schema}, Spot={"type": "object", "properties": {"x": {}, "next": ref("Spot")}})
    assert prompt_of(load("signatures"), [QUESTION], [tool]).startswith(f"f:  at={shown}<")


def test_a_schema_that_no_form_shows_follows_the_description(load):
    tool = tool_with({"all": {"type": "array", "items": ref("Spot")}}, Spot={"properties": {"x": {}}})
    assert json.dumps(tool["function"]["parameters"]) in prompt_of(load("signatures"), [QUESTION], [tool])


def test_the_parser_keeps_the_clients_schema(load):
    tool = tool_with({"at": ref("Spot"), "to": ref("Name")}, Spot={"type": "integer"}, Name={"type": "string"})
    call = "<tool_call>\n<function=f>\n<parameter=at>\n7\n</parameter>\n<parameter=to>\n7\n</parameter>\n</function>\n</tool_call>"
    model = load("signatures", "qwen3_coder")
    (read,) = model.choice(model.encode(call), "length", messages=[QUESTION], tools=[tool])["message"]["tool_calls"]
    assert json.loads(read["function"]["arguments"]) == {"at": 7, "to": "7"}


def test_a_long_history_that_needs_reshaping_is_rendered_once(load):
    model = load("one call")
    messages = [QUESTION, calling(A, B), result("b", "2"), result("a", "1"), say("system", "S")] * 50
    prompt_of(model, messages[:20])
    with model.renderings() as counts:
        prompt_of(model, messages)
    assert len(counts) == 1


def test_calls_that_we_write_as_text_are_not_taken_for_the_models_format(tmp_path):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    template += "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    assert frontend.load(models.byte_level(tmp_path, template=template)).options.tool_call_parser is None
