"""Any history, under every real template."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import frontend, histories
from support.histories import TOOLS, call, calling, prompt_of, result, say, shows_tools
from support.processes import warnings_in
from support.templates import with_template

PATHS = {path.stem: path for path in sorted(Path(__file__).resolve().parents[3].glob("shared/models/*/*.jinja"))}
QUESTION = say("user", "Begin.")

every_template = pytest.mark.parametrize("name", PATHS)
some = settings(max_examples=settings().max_examples // 10)
any_tools = st.sampled_from([TOOLS, []])


@pytest.fixture(scope="module")
def load(shared, tmp_path_factory):
    loaded = {}

    def build(name):
        folder = with_template(tmp_path_factory.mktemp("model"), PATHS[name].read_text())
        return frontend.load(folder, max_model_len=10**6)

    return lambda name: loaded.get(name) or loaded.setdefault(name, build(name))


@every_template
@some
@given(messages=histories.histories(), tools=any_tools)
def test_no_text_is_lost(load, name, messages, tools):
    histories.check_nothing_is_lost(load(name), messages, tools)


@every_template
@some
@given(data=st.data(), tools=any_tools)
def test_what_the_template_renders_whole_is_rendered_as_transformers_does(load, name, data, tools):
    histories.check_whole_is_untouched(load(name), data.draw(histories.plain_histories(load(name))), tools)


@every_template
@some
@given(messages=histories.histories(), tools=any_tools)
def test_the_quick_template_renders_as_transformers_does(load, name, messages, tools):
    model = load(name)
    quick = prompt_of(model, messages, tools)
    with model.rendering_by_transformers():
        assert prompt_of(model, messages, tools) == quick


@every_template
@some
@given(data=st.data())
def test_whatever_is_delivered_is_taken_back(load, name, data):
    histories.check_delivered_is_taken_back(load(name), data)


def _with_reply(message):
    is_answer = message["role"] == "assistant" and not message.get("tool_calls")
    return [message, say("user", "Go on.")] if is_answer else [message]


@every_template
@some
@given(messages=histories.histories(), data=st.data())
def test_any_turn_can_be_extended(load, name, messages, data):
    if name == "Apertus":  # only a user's message ends its answer
        messages = [each for message in messages for each in _with_reply(message)]
    histories.check_extending(load(name), messages, data)


@every_template
def test_an_agents_own_tokens_are_never_a_mismatch(load, name):
    model = load(name)
    messages = [say("system", "Be brief."), say("system", "Be kind."), QUESTION]
    ids, warnings = model.tokenize(messages=messages, tools=TOOLS)["tokens"], []
    for following in [], [say("system", "Hurry up.")], [say("user", "Go on.")], []:
        calls = [call(f"call_{len(messages)}_{n}", '{"cmd": "look around"}') for n in range(2)]
        messages += [calling(*calls, content="Looking."), *(result(each["id"], "Seen.") for each in calls), *following]
        sampled = model.encode("Looking. look around, look around")
        reply = model.tokenize(messages=messages, tools=TOOLS, required_prefix_token_ids=ids + sampled)
        ids = reply["tokens"]
        warnings += warnings_in(reply)
    assert warnings == []


SPOT = {"type": "object", "properties": {"latitude": {"type": "number"}, "near": {"$ref": "#/$defs/Spot"}}}
DEFINITIONS = {"$defs": {"Spot": SPOT}}


@every_template
@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object", "properties": {"at": {"$ref": "#/$defs/Spot"}}},
        {"type": "object", "properties": {"at": {"anyOf": [{"$ref": "#/$defs/Spot"}, {"type": "null"}], "default": None}}},
        {"type": "object", "properties": {"at": {"oneOf": [{"type": ["string", "integer"]}, SPOT], "default": 1}}},
        {"type": "object", "properties": {"at": {"type": "array", "items": {"allOf": [{"$ref": "#/$defs/Spot"}]}}}},
        {"$ref": "#/$defs/Spot"},
    ],
    ids=["ref", "optional", "union", "list", "top"],
)  # fmt: skip
def test_a_nested_parameter_is_shown(load, name, parameters):
    tool = {"type": "function", "function": {"name": "pin", "parameters": parameters | DEFINITIONS}}
    assert ("latitude" in prompt_of(load(name), [QUESTION], [tool])) == shows_tools(load(name))


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("Qwen3.5-nothink", {"enable_thinking": True}, {"enable_thinking": False}),
        ("Kimi-K2.5", {}, {"thinking": False}),
        ("MiniMax-M3", {}, {"thinking_mode": "disabled"}),
        ("Hunyuan-Hy3", {"reasoning_effort": "high"}, {"reasoning_effort": "no_think"}),
        ("Seed-OSS", {}, {"thinking_budget": 0}),
        ("gpt-oss", {}, {"reasoning_effort": "none"}),
        ("Kimi-K2", {}, {}),
    ],
)
@pytest.mark.parametrize("asked", [{"enable_thinking": True}, {"thinking": False}, {"reasoning_effort": "none"}])
def test_thinking_is_switched_under_the_templates_own_variable(load, name, on, off, asked):
    model, own = load(name), on if asked.get("enable_thinking") else off
    wanted = model.tokenizer.apply_chat_template([QUESTION], tokenize=False, add_generation_prompt=True, **own)
    assert prompt_of(model, [QUESTION], [], **asked) == wanted


def added_to(model, messages, turn):
    prefix = model.encode("sampled")
    ids = model.prompt_in_episode(turn, prefix, messages=messages, tools=TOOLS)
    return model.decode(ids[len(prefix) :])


@every_template
@pytest.mark.parametrize("between", [[], [say("system", "Hurry.")]])
def test_what_stands_before_a_result_stays_there_and_leaves_the_model_its_turn(load, name, between):
    model, turn, seen = load(name), calling(call("a", "{}")), result("a", "Seen.")
    usual = prompt_of(model, [QUESTION, turn, seen]).partition("Seen.")[2]
    messages = [QUESTION, turn | {"content": "Looking."}, *between, seen]
    before, _, after = prompt_of(model, messages).partition("Seen.")
    assert "Looking." in before and ("Hurry." in before) == bool(between) and after == usual
    before, _, after = added_to(model, messages, 1).partition("Seen.")
    assert ("Hurry." in before) == bool(between) and after == usual


def test_gemmas_turn_is_as_it_was_written(load):
    turn = calling(call("a", "{}"), content="Looking.") | {"reasoning": "hm"}
    text = prompt_of(load("Gemma-4-31B"), [QUESTION, turn, result("a", "Seen.")])
    assert "<|turn>model\n<|channel>thought\nhm\n<channel|>Looking.<|tool_call>call:run{}<tool_call|><|tool_r" in text


def test_results_follow_a_prefix_under_their_own_names_without_their_calls_again(load):
    turn = calling(call("a", "{}"), call("b", "{}", "wait"))
    assert added_to(load("gpt-oss"), [QUESTION, turn, result("b", "B"), result("a", "A")], 1) == (
        '<|call|><|start|>functions.run to=assistant<|channel|>commentary<|message|>"A"<|end|>'
        '<|start|>functions.wait to=assistant<|channel|>commentary<|message|>"B"<|end|><|start|>assistant'
    )


def test_results_that_a_message_parts_stay_under_their_own_names(load):
    turn = calling(call("a", "{}"), call("b", "{}", "wait"))
    text = prompt_of(load("gpt-oss"), [QUESTION, turn, result("b", "B"), say("user", "Hurry."), result("a", "A")])
    assert re.findall(r'functions\.(\w+) to=assistant[^"]*"(.)"', text) == [("wait", "B"), ("run", "A")]


def test_a_system_message_that_would_go_to_the_top_follows_a_prefix_as_user_text(load):
    messages = [QUESTION, say("assistant", "Hello."), say("system", "Hurry.")]
    assert added_to(load("DeepSeek-V3"), messages, 1).startswith("<｜end▁of▁sentence｜><｜User｜>Hurry.")


def test_a_turn_that_ends_in_two_markers_is_ended_once(load):
    model = load("Cohere2MoE")
    prefix = model.encode("Hello.<|END_TEXT|><|END_OF_TURN_TOKEN|>")
    ids = model.prompt_in_episode(1, prefix, messages=[QUESTION, say("assistant", "Hello."), QUESTION])
    assert model.decode(ids[len(prefix) :]).startswith("<|START_OF_TURN_TOKEN|><|USER_TOKEN|>")


@pytest.mark.parametrize(
    ("name", "sent", "shown"),
    [
        ("Kimi-K2.5", "functions.run:7", "functions.run:7"),
        ("Kimi-K2.5", "call_1", "functions.run:1"),
        ("Kimi-K2.5", "functions_run_7", "functions.run:1"),
        ("Kimi-K2", "call_1", "functions.run:0"),  # its template numbers the calls of each turn by itself
    ],
)
def test_kimis_ids_are_in_its_own_form_in_calls_and_results(load, name, sent, shown):
    rounds = [calling(call("x", "{}", "wait")), result("x", "A"), calling(call(sent, "{}")), result(sent, "B")]
    assert re.findall(r"functions.run.\d", prompt_of(load(name), [QUESTION, *rounds])) == [shown, shown]


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        ("Kimi-K2.5", "hm</think>Looking."),
        ("DeepSeek-V3.2", "hm</think>Looking."),
        ("Qwen3", "<think>\nhm\n</think>\n\nLooking."),
        ("Ministral-3-Reasoning", "[THINK]hm[/THINK]Looking."),
        ("gpt-oss", "<|channel|>analysis<|message|>hm<|end|>Looking."),
    ],
)
def test_raw_markup_is_reasoning(load, name, raw):
    def prompt(**fields):
        messages = [QUESTION, calling(call("a", "{}")) | fields, result("a", "A")]
        return prompt_of(load(name), messages, enable_thinking=True)

    assert prompt(content=raw) == prompt(content="Looking.", reasoning="hm")


@every_template
@some
@given(messages=histories.histories(), data=st.data())
def test_an_episodes_earlier_rounds_are_left_out_only_where_they_make_no_difference(load, name, messages, data):
    histories.check_rounds_left_out(load(name), messages, data)


@pytest.mark.parametrize("depth", [100, 400, 790])
@pytest.mark.parametrize("name", ["Gemma-4-31B", "MiniMax-M3"])
def test_deep_arguments_come_back_to_a_template_that_walks_them(load, name, depth):
    arguments = '{"cmd":' * depth + '"innermost"' + "}" * depth
    assert "innermost" in prompt_of(load(name), [QUESTION, calling(call("a", arguments)), result("a", "Seen.")], TOOLS)
