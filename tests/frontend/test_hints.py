"""Hints and efforts, under small templates that each have one way to follow them, or none."""

from functools import cache

import pytest

from support import frontend, models
from support.frontend import CHAT, MESSAGES, RESPONSES, ApiError
from support.histories import say
from support.processes import warnings_in

TEMPLATE = (
    "TOP{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content and (loop.last or KEEPS) }}"
    "{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant:' if add_generation_prompt }}"
)
STRICT = "{% set e = NAME | default('low') %}{{ raise_exception('no') if e not in LEVELS }}[{{ e }}]"
TOPS = {
    "plain": "",
    "strict": STRICT.replace("NAME", "reasoning_effort").replace("LEVELS", "['low', 'medium', 'xhigh']"),
    "own name": STRICT.replace("NAME", "pondering_effort").replace("LEVELS", "['low', 'high']"),
    "falls back": "[{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}]",
    "nameless default": "[{{ reasoning_effort if reasoning_effort in ['high', 'max'] else 'usual' }}]",
    "prints any": "[{{ reasoning_effort }}]",
    "off by default": "[{{ 'slow' if thinking }}]",
    "verbose": "[{{ verbosity }}]",
}
EARLIER = [say("user", "Q"), say("assistant", "A", reasoning_content="hm"), say("user", "Q")]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def build(top="plain", keeps="false"):
        template = TEMPLATE.replace("TOP", TOPS[top]).replace("KEEPS", keeps)
        return frontend.load(models.byte_level(tmp_path_factory.mktemp("model"), template=template))

    return build


def served(model, **body):
    reply = model.tokenize(**{"messages": EARLIER} | body)
    return model.decode(reply["tokens"]), warnings_in(reply)


@pytest.mark.parametrize(
    ("top", "asked", "shown"),
    [
        ("strict", "medium", "medium"),
        ("strict", "high", "xhigh"),
        ("strict", "max", "xhigh"),
        ("strict", "minimal", "low"),
        ("strict", "none", "low"),
        ("strict", 0.4, "medium"),
        ("own name", "medium", "high"),
        ("falls back", "minimal", "low"),
        ("falls back", "medium", "high"),
        ("falls back", "xhigh", "max"),
        ("nameless default", "low", "usual"),
        ("nameless default", "xhigh", "max"),
        ("prints any", "xhigh", "xhigh"),
        ("prints any", 0.4, "0.4"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(load, top, asked, shown):
    text, warnings = served(load(top), reasoning_effort=asked)
    assert text.startswith(f"[{shown}]") and warnings == []


def test_the_templates_own_variable_wins_and_an_unknown_word_is_its_to_refuse(load):
    own = {"pondering_effort": "low"}
    assert served(load("own name"), reasoning_effort="high", chat_template_kwargs=own)[0].startswith("[low]")
    with pytest.raises(ApiError, match=r"^reasoning_effort: "):
        served(load("strict"), reasoning_effort="vast")


@pytest.mark.parametrize(
    ("hint", "wanted"),
    [
        ({"thinking": {"keep": "all"}}, True),
        ({"thinking": {"clear_thinking": False}}, True),
        ({"thinking": {"clear_thinking": True}}, False),
        ({"reasoning": {"context": "all_turns"}}, True),
        ({"reasoning": {"context": "current_turn"}}, False),
    ],
)
@pytest.mark.parametrize("keeps", ["hold_thinking", "not wipe_reasoning", "true", "false"])
def test_earlier_reasoning_is_kept_or_dropped_where_the_template_can(load, keeps, hint, wanted):
    shown = {"true": True, "false": False}.get(keeps, wanted)
    text, warnings = served(load(keeps=keeps), **hint)
    assert ("hm" in text, warnings) == (shown, [] if shown == wanted else ["hint_not_followed"])


@pytest.mark.parametrize(("switch", "is_kept"), [({}, False), ({"type": "enabled"}, True)])
def test_a_hint_is_judged_with_thinking_as_the_request_has_it(load, switch, is_kept):
    text, warnings = served(load("off by default", "thinking and hold_thinking"), thinking={"keep": "all"} | switch)
    assert ("hm" in text, warnings) == (is_kept, [] if is_kept else ["hint_not_followed"])


def test_a_hint_that_loses_to_a_variable_or_has_no_known_meaning_is_not_followed(load):
    model = load(keeps="hold_thinking")
    overruled = {"thinking": {"keep": "all"}, "chat_template_kwargs": {"hold_thinking": False}}
    for body in overruled, {"thinking": {"keep": 3}}:
        assert served(model, **body) == (served(model)[0], ["hint_not_followed"])


@pytest.mark.parametrize(("top", "warnings"), [("verbose", []), ("plain", ["hint_not_followed"])])
def test_verbosity_is_followed_by_a_template_that_reads_it(load, top, warnings):
    model, body = load(top), {"input": "Q", "text": {"verbosity": "low"}}
    assert model.decode(model.prompt(RESPONSES, **body)).startswith("[low]") == (not warnings)
    assert warnings_in(model.count(RESPONSES, **body)) == warnings
    assert warnings_in(model.choice(model.encode("A<|im_end|>"), messages=EARLIER, verbosity="high")) == warnings
    assert served(model, verbosity="medium", reasoning={"context": "auto"}) == (served(model)[0], [])


def with_efforts(*efforts):
    later = [say("system", [], output_config={"effort": effort}) for effort in efforts]
    return {"messages": [say("user", "Q"), *later], "output_config": {"effort": "low"}, "max_tokens": 9}


def test_the_last_effort_in_a_message_holds_and_adds_no_turn(load):
    model = load("strict")
    assert model.prompt(MESSAGES, **with_efforts("high", "medium")) == model.prompt(
        messages=[say("user", "Q")], reasoning_effort="medium"
    )
    assert warnings_in(model.count(MESSAGES, **with_efforts("high"))) == []
    (warning,) = load().count(MESSAGES, **with_efforts("high"))["tokenkeep"]["warnings"]
    assert warning["code"] == "hint_not_followed" and "messages[1].output_config.effort" in warning["message"]


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (MESSAGES, {"messages": [say("user", "Q", output_config={"format": {}})]}, "messages[0].output_config.format"),
        (MESSAGES, {"messages": [say("user", "Q", output_config={"task_budget": 9})]}, "messages[0].output_config.task_budget"),
        (MESSAGES, with_efforts([]), "messages[1].output_config.effort"),
        (MESSAGES, with_efforts("vast"), "messages[1].output_config.effort"),
        (CHAT, {"thinking": {"keep": "all", "budget_tokens": 9}}, "thinking.budget_tokens"),
        (RESPONSES, {"input": "Q", "text": {"verbosity": ["low"]}}, "text.verbosity"),
    ],
)  # fmt: skip
def test_a_limit_a_format_or_nonsense_is_no_hint(load, route, body, param):
    first = {} if route == RESPONSES else {"messages": EARLIER, "max_tokens": 9}
    with pytest.raises(ApiError) as caught:
        load("strict").prompt(route, **first | body)
    assert caught.value.param == param
