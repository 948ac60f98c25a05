"""What still continues a turn, though the harness does not send its reply back as it was."""

import copy
from contextlib import ExitStack

import pytest

from support.engine import Script
from support.episodes import HELLO, ROUTES, Rollout, answering, body_of, calling, kept_of, last_prompt, rewritten
from support.frontend import in_this_process
from support.histories import TOOLS, call, result, say

NEXT = say("user", "And now?")
every_dialect = pytest.mark.parametrize("dialect", ROUTES)
STOPS = ["Observation:", "Calling tools:", "</code>"]
CODE = "<think>\nso\n</think>\n\n<code>\nprint(1)\n</code>"


@every_dialect
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("change", [{"arguments": '{"cmd": "tidied", "dry": false}'}, {"name": "invalid"}])
def test_a_rewritten_call_continues_and_the_model_sees_what_it_wrote(rollout, dialect, stream, change):
    history = HELLO
    for step in range(3):
        response = rollout.sample(history, calling(f"cd a && {step}"), dialect, stream=stream)
        history = rewritten([*history, *kept_of(response, dialect, with_our_ids=True)], -2, **change)
    assert rollout.shape() == [(3,)] and rollout.warnings() == [[], ["call_rewritten"], ["call_rewritten"]]
    prompt = last_prompt(rollout)
    assert "cd a && 1" in prompt and "tidied" not in prompt and "invalid" not in prompt


@pytest.mark.parametrize("first", [{}, {"arguments": '{"cmd": "tidied"}'}])
def test_the_first_spelling_stands_and_a_later_one_is_a_branch(rollout, first):
    history = rewritten(rollout.turn(HELLO, calling("long")), 1, **first)
    rollout.sample(history, answering("One."))
    rollout.sample(history, answering("Two."))
    rollout.sample(rewritten(history, 1, arguments='{"cmd": "[cleared]"}'), answering("Three."))
    assert rollout.shape() == [(2,), (2, "resampled", 3), (1, "history_changed", 1)]
    assert "[cleared]" in last_prompt(rollout) and "long" not in last_prompt(rollout)


def test_the_spelling_that_stands_needs_our_ids_no_longer(rollout):
    history = rewritten(rollout.turn(HELLO, calling("long")), 1, arguments="{}")
    rollout.sample(history, answering("One."))
    rollout.sample(
        [*HELLO, say("assistant", "", tool_calls=[call("x", "{}")]), result("x", "other")], answering("Two.")
    )
    assert rollout.shape() == [(2,), (2, "history_changed", 2)]


def test_the_models_own_spelling_after_another_differs_at_the_reply(rollout):
    history = rollout.turn(HELLO, calling("long"))
    rollout.sample(rewritten(history, 1, arguments="{}"), answering("One."))
    rollout.sample(history, answering("Two."))
    assert rollout.shape() == [(2,), (2, "history_changed", 1)]


def test_a_count_and_a_failed_call_fix_no_spelling(rollout, engine):
    history = rollout.turn(HELLO, calling("long"))
    counted = body_of("messages", rewritten(history, 1, arguments='{"cmd": "a"}'), TOOLS)
    rollout.http.post(f"{rollout.url}/v1/messages/count_tokens", json=counted).raise_for_status()
    assert rollout.send(rewritten(history, 1, arguments='{"cmd": "b"}'), stop_token_ids=[10**7]).status_code == 400
    rollout.sample(rewritten(history, 1, arguments='{"cmd": "c"}'), answering("Done."))
    assert rollout.shape() == [(2,)]


@pytest.mark.parametrize("change", ["question", "text", "id", "one call less"])
def test_our_ids_excuse_no_other_change(rollout, change):
    two_calls = calling("a").removesuffix("<|im_end|>") + calling("b").split("\n\n")[1]
    history = copy.deepcopy(rewritten(rollout.turn(HELLO, two_calls), 1, arguments="{}"))
    if change == "id":
        history[1]["tool_calls"][0]["id"] = history[2]["tool_call_id"] = "theirs"
    elif change == "one call less":
        del history[1]["tool_calls"][1], history[3]
    else:
        history[change == "text"]["content"] = "Edited"
    rollout.sample(history, answering("Done."))
    assert [turns for turns, *_ in rollout.shape()] == [1, 1] and rollout.warnings() == [[]]


def test_of_several_choices_the_ids_decide_even_if_another_wrote_that_spelling(rollout, engine, tokens):
    engine.play(*(Script(tokens(calling(cmd))) for cmd in ("ls", "cd a && ls", "pwd")))
    replies = [choice["message"] for choice in rollout.send(HELLO, n=3).json()["choices"]]
    reply = next(each for each in replies if "cd a" in each["tool_calls"][0]["function"]["arguments"])
    history = rewritten([*HELLO, reply, result(reply["tool_calls"][0]["id"], "done")], 1, arguments='{"cmd": "ls"}')
    for _ in range(2):
        rollout.sample(history, answering("Done."))
        assert "cd a && ls" in last_prompt(rollout)


def test_workers_need_only_the_store(engine, tokens, own_store):
    with ExitStack() as stack:
        workers = [stack.enter_context(in_this_process(engine, own_store))[0] for _ in range(2)]
        rollout, history = Rollout(workers[0], engine, tokens), HELLO
        for step in range(3):
            rollout.http = workers[step % 2]
            history = rewritten(rollout.turn(history, calling(step)), -2, arguments="{}")
        rollout.sample(rewritten(history, 1, name="wait"), answering("Done."))
        assert rollout.shape() == [(3,), (1, "history_changed", 1)] and rollout.warnings() == [[]]


def test_a_retry_has_the_same_warning(rollout):
    history = rewritten(rollout.turn(HELLO, calling("a")), 1, arguments="{}")
    first = rollout.sample(history, answering("Done.")).json()
    assert rollout.send(history, headers={"x-stainless-retry-count": "1"}).json() == first
    assert first["choices"][0]["tokenkeep"]["warnings"][0]["code"] == "call_rewritten"


def test_a_response_after_a_rewritten_call_can_be_named(rollout):
    history = rewritten(rollout.turn(HELLO, calling("a")), 1, arguments="{}")
    second = rollout.sample(history, answering("Done."), "responses").json()
    rollout.sample([NEXT], answering("No."), "responses", previous_response_id=second["id"])
    assert rollout.shape() == [(3,)]


def stopped(rollout, history, dialect="chat", output=CODE, **fields):
    """The text of a reply that a stop string ends."""
    fields["stop_sequences" if dialect == "messages" else "stop"] = STOPS
    return rollout.turn(history, output, dialect, end="hang", **fields)[-1]["content"]


@every_dialect
@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_that_is_put_back_continues(rollout, dialect, stream):
    history = HELLO
    for ending in "\n</code>", "</code>", "":
        history = [*history, say("assistant", stopped(rollout, history, dialect, stream=stream) + ending), NEXT]
    rollout.sample(history, answering("Done."), dialect)
    assert rollout.warnings() == [[]] * 4 and last_prompt(rollout).count(f"{CODE}<|im_end|>") == 3


def test_what_a_harness_appends_under_another_stop_string_follows_the_turns_tokens(rollout):
    history, appended = HELLO, "\nCalling tools:\n[<|im_end|>]"
    for _ in range(3):
        history = [*history, say("assistant", f"{stopped(rollout, history)}\n</code>{appended}"), NEXT]
    assert rollout.shape() == [(3,)] and last_prompt(rollout).count(f"{CODE}{appended}<|im_end|>") == 2
    (end,) = rollout.tokens("<|im_end|>")
    assert rollout.generations[2][0].count(end) == rollout.generations[0][0].count(end) + 4


@pytest.mark.parametrize("ending", ["\nObservation:", "\n</code> and more", "\n</code></cod"])
def test_any_other_ending_is_a_branch(rollout, ending):
    text = stopped(rollout, HELLO) + ending
    stopped(rollout, [*HELLO, say("assistant", text), NEXT])
    assert rollout.shape() == [(1,), (1, "history_changed", 1)] and text in last_prompt(rollout)


def test_nothing_is_appended_to_a_turn_that_ended_itself(rollout):
    text = rollout.turn(HELLO, f"{CODE}<|im_end|>")[-1]["content"] + "\nCalling tools: x"
    stopped(rollout, [*HELLO, say("assistant", text), NEXT])
    assert rollout.shape() == [(1,), (1, "history_changed", 1)] and text in last_prompt(rollout)


def test_without_keep_reasoning_both_are_branches(rollout):
    rollout.put(keep_reasoning=False)
    rollout.sample(rewritten(rollout.turn(HELLO, calling("a")), 1, arguments='{"cmd": "tidied"}'), answering("Done."))
    assert "tidied" in last_prompt(rollout)
    rollout.sample(
        [NEXT, say("assistant", stopped(rollout, [NEXT], output="a</code>") + "</code>"), NEXT], answering("No.")
    )
    assert [turns for turns, *_ in rollout.shape()] == [1] * 4


@every_dialect
@pytest.mark.parametrize(
    ("cut", "closing"),
    [
        ("<think>\nTry 7, then", "\n</think>\n\n"),
        ("<think>\nTry 7\n", "</think>\n\n"),
        ("<think>", "\n</think>\n\n"),
        ("<think>\nso\n</think>", ""),
        ("<think>\nso\n</think>\n\nWrite <think>", ""),
        ("Plain", ""),
    ],
)
def test_reasoning_that_was_cut_is_closed(rollout, dialect, cut, closing):
    history = rollout.turn([say("user", "Is <think> open?")], cut, dialect, end="length")
    rollout.sample([*history, NEXT], answering("No."), dialect)
    assert rollout.shape() == [(2,)] and f"assistant\n{cut}{closing}<|im_end|>\n" in last_prompt(rollout)


def test_the_same_tools_in_another_order_continue(rollout):
    rollout.turn(rollout.turn(HELLO, calling("a")), answering("Done."), tools=TOOLS[::-1])
    assert rollout.shape() == [(2,)]


def test_a_deferred_tool_is_no_part_of_the_match(rollout):
    history = rollout.turn(HELLO, calling("search"), "messages", tools=TOOLS[:1])
    body = body_of("messages", history, TOOLS)
    body["tools"][1]["defer_loading"] = True
    body["messages"][-1]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "wait"}]
    rollout.http.post(f"{rollout.url}/v1/messages", json=body).raise_for_status()
    (sample,) = rollout.http.get(rollout.url).json()["samples"]
    assert len(sample["turns"]) == 2


@every_dialect
@pytest.mark.parametrize("has_twin", [False, True])
def test_a_call_of_another_episode_is_warned_of_once(rollout, dialect, has_twin):
    history = Rollout(rollout.http, rollout.engine, rollout.tokens).turn(HELLO, calling("a"))
    if has_twin:
        rollout.sample(HELLO, calling("a"))
    rollout.turn(rollout.turn(history, calling("b"), dialect), answering("Done."), dialect)
    assert rollout.warnings()[-2:] == [["unknown_call_id"], []]


def test_our_own_calls_in_a_branch_and_ids_of_other_forms_are_not(rollout):
    history = rollout.turn(HELLO, calling("a"))
    theirs = [say("assistant", "", tool_calls=[call("call_1", "{}")]), result("call_1", "done")]
    rollout.sample([say("user", "A summary"), *history[1:], *theirs], answering("Done."))
    assert rollout.warnings() == [[]]


def test_a_turn_with_calls_may_have_its_id_and_its_end_only_once_a_message_follows(engine, tokens, own_store, tmp_path):
    (template := tmp_path / "template").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{% set more = not loop.last %}"
        "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}{{ c.id if more }}</tool_call>{% endfor %}"
        "{{ '<|im_end|>' if more or add_generation_prompt }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    with in_this_process(engine, own_store, chat_template=str(template), tool_call_parser="hermes") as (
        http,
        _,
    ):
        rollout = Rollout(http, engine, tokens)
        rollout.sample(rollout.turn(HELLO, calling("a")), "Done.<|im_end|>")
        assert last_prompt(rollout).endswith(f"{calling('a')}tool: done<|im_end|>assistant:")
