"""`tokenkeep inspect` on a store, in the terminal. tests/browser/ has its page."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
from hypothesis import settings

from support.branching import LISTING, RULES, long_rollout, opening, play_fourteen_samples
from support.episode_machine import check_episodes
from support.episodes import (
    HELLO,
    Rollout,
    answering,
    as_in_format_1,
    calling,
    copy_of,
    episodes_in,
    released,
    rewritten,
)
from support.histories import TOOLS, say
from support.processes import run, serving
from tokenkeep_frontend.inspection.episode.reading import read_episode
from tokenkeep_frontend.inspection.episode.report import report_on_episode

NEXT = say("user", "And now?")
DONE = answering("Done.")


def inspected(store, episode, *flags):
    result = run("inspect", store, "--episode", episode, *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(*arguments):
    result = run("inspect", *arguments)
    assert result.returncode == 2 and result.stdout == ""
    return result.stderr


def paragraph(shown, start):
    (found,) = (each for each in shown.split("\n\n") if each.lstrip().startswith(start))
    return [line.strip() for line in found.splitlines()]


@pytest.fixture
def why(store, rollout):
    """The reason, the summary and the lines of the difference, for one sample."""

    def why(sample=1):
        heading, summary, _, *lines = paragraph(inspected(store, rollout.id), f"Why sample {sample} branched")
        return heading.partition(": ")[2], summary, lines

    return why


def test_the_start_of_an_id_is_enough(keeping, engine, tokens, store):
    for name in "start-1", "start-12", "start-2x":
        Rollout(keeping.http, engine, tokens, name).turn(HELLO, DONE)
    assert inspected(store, "start-2").startswith("Episode start-2x:")
    assert inspected(store, "start-1").startswith("Episode start-1:")
    assert "several IDs start with start: start-1, start-12, start-2x" in refusal(store, "--episode", "start")
    assert "no episode whose ID starts with start_" in refusal(store, "--episode", "start_")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--episode ID: the store has open, rewarded"),
        (["--episode", "open", "--turn", "3"], "there is no turn 3"),
        (["--episode", "open", "--turn", "0"], "there is no turn 0"),
        (["--episode", "open", "--turn", "1", "--json"], "--turn is for the terminal"),
        (["--episode", "open", "--sample", "1"], "do not apply to a store"),
    ],
)
def test_a_wrong_command_says_why(tmp_path, flags, words):
    assert words in refusal(copy_of("format-1", tmp_path), *flags)


@pytest.mark.parametrize("column", ["prompts SET messages", "prompts SET origin", "turns SET message"])
def test_a_damaged_store_is_named(tmp_path, column):
    path = copy_of("format-2", tmp_path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"UPDATE {column} = x'00'")
    assert str(path) in refusal(path, "--episode", "choices")


@pytest.mark.parametrize("name", ["format-1", "format-1-choices", "format-1-columns", "format-2"])
def test_the_stores_of_earlier_releases_open(tmp_path, name):
    path = copy_of(name, tmp_path)
    for episode in released(name):
        assert len(paragraph(inspected(path, episode["id"]), "sample ")) == 1 + len(episode["samples"])


def test_json_is_what_the_route_answers(tmp_path):
    path = copy_of("format-1", tmp_path)
    for episode in released("format-1"):
        assert as_in_format_1(json.loads(inspected(path, episode["id"], "--json"))) == episode


def test_it_opens_with_the_tree_and_the_errors(rollout, store):
    called = rollout.turn(HELLO, calling("ls"))
    rollout.turn(called, DONE)
    rollout.turn([say("user", "Count")], DONE, headers={"x-claude-code-agent-id": "counter"})
    rollout.turn(called, "one two", end="length")
    assert rollout.send(HELLO, temperature=-1).status_code == 400
    sizes = [[str(len(each["input_ids"])), str(sum(each["loss_mask"]))] for each in rollout.samples()]

    _, tree, errors, *_ = inspected(store, rollout.id).split("\n\n")
    assert [re.split("  +", line) for line in tree.splitlines()[1:]] == [
        ["0", "main", "2", *sizes[0]],
        ["└ 2", "main", "2", *sizes[2], "resampled at message 3", "1 cut at the token limit"],
        ["1", "subagent counter", "1", *sizes[1], "history_changed at message 0"],
    ]
    assert re.fullmatch(r"Errors\n  After turn 4 of sample 2: 400 .*temperature.*", errors)


def test_an_episode_with_no_turn(rollout, store):
    rollout.put().raise_for_status()
    rollout.send(HELLO, temperature=-1)
    shown = inspected(store, rollout.id)
    assert "0 samples, 0 turns" in shown and "Before any turn: 400" in shown


def test_each_trained_line_is_marked_once_and_no_other(rollout, store):
    called = rollout.turn(HELLO, calling("ls"))
    outputs = [calling("ls"), answering("Done 🍵"), answering("Again")]
    for output in outputs[1:]:
        rollout.turn(called, output)
    assert re.findall("(?m)^  ┃ (.*)", inspected(store, rollout.id)) == "\n".join(outputs).splitlines()


def test_a_request_that_is_sent_again(rollout, why):
    rollout.turn(HELLO, "I like tea.<|im_end|>")
    rollout.turn(HELLO, "I like jam.<|im_end|>")
    assert why() == (
        "resampled at message 1",
        "The harness sent the same request again. The replies differ.",
        ["- I like tea.<|im_end|>", "+ I like jam.<|im_end|>"],
    )


def test_a_request_that_is_sent_again_is_compared_with_itself_and_not_with_a_longer_one(rollout, why):
    rollout.turn(HELLO, "I like tea.<|im_end|>")
    rollout.turn([*HELLO, say("assistant", "Edited."), NEXT], "I like ham.<|im_end|>")
    rollout.turn(HELLO, "I like jam.<|im_end|>")
    assert why(2)[2] == ["- I like tea.<|im_end|>", "+ I like jam.<|im_end|>"]


def test_the_same_messages_with_another_prompt(rollout, why):
    rollout.turn(HELLO, DONE)
    rollout.turn(HELLO, DONE, chat_template_kwargs={"enable_thinking": False})
    _, summary, lines = why()
    assert summary == "The harness sent the same messages again, but the prompts differ." and "+ </think>↵" in lines


def test_a_request_for_the_rest_of_a_reply_that_had_ended(rollout, why):
    rollout.sample(rollout.turn(HELLO, "Done.<|im_end|>"), "More.<|im_end|>", continue_final_message=True)
    _, summary, lines = why()
    assert summary.startswith("The request asks for the rest of message 1, a reply.")
    assert "- Done.<|im_end|>" in lines and lines[-1] == "+ Done."


def test_several_choices(rollout, store, why):
    rollout.sample(HELLO, DONE, n=3)
    assert why(2) == ("resampled at message 1", "One request asked for several choices. The replies are the same.", [])
    assert inspected(store, rollout.id).count("Hello") == 1


def test_a_clock_in_the_system_prompt(rollout, why):
    history = rollout.turn(opening("09:00", "Be brief.\n"), DONE)
    rollout.turn([*opening("09:05", "Be brief.\n"), history[-1], NEXT], DONE)
    assert why() == (
        "history_changed at message 0",
        "Message 0, the system prompt, has changed.",
        ["- The time is 09:00.", "+ The time is 09:05."],
    )


def test_a_change_of_white_space_can_be_seen(rollout, why):
    rollout.turn(HELLO, DONE)
    rollout.turn([say("user", "Hello ")], DONE)
    assert why()[2] == ["- Hello", "+ Hello·"]


def test_a_change_at_the_end_of_a_text_without_spaces_can_be_seen(rollout, why):
    for ending in "九点", "十点":
        rollout.turn([say("user", "今天天气很好" * 50 + ending)], DONE)
    stored, sent = why()[2]
    assert stored.endswith("很好九点") and sent.endswith("很好十点")


def test_results_that_change_places(rollout, why):
    two_calls = calling("ls").removesuffix("<|im_end|>") + calling("pwd").partition("</think>")[2]
    *history, first, second = rollout.turn(HELLO, two_calls)
    first, second = first | {"content": "jars"}, second | {"content": "/shop"}
    rollout.turn([*history, first, second], DONE)
    rollout.turn([*history, second, first], DONE)
    assert why()[1:] == ("The messages come in another order, from message 2 on.", ["- tool: jars", "+ tool: /shop"])


def test_a_result_that_is_cleared(rollout, why):
    called = rollout.turn(HELLO, calling("ls"))
    history = rollout.turn(called, DONE)
    history[2] = history[2] | {"content": "[cleared]"}
    rollout.turn([*history, NEXT], DONE)
    assert why() == (
        "history_changed at message 2",
        "Message 2, a tool's result, has changed.",
        ["- done", "+ [cleared]"],
    )


def test_a_reply_that_is_edited(rollout, why):
    rollout.turn(HELLO, answering("It is noon."))
    rollout.turn([*HELLO, say("assistant", "It is night."), NEXT], DONE)
    assert why() == (
        "history_changed at message 1",
        "Message 1, a reply, has changed.",
        ["- It is noon.", "+ It is night."],
    )


def test_messages_that_are_left_out(rollout, why):
    history = []
    for number in range(3):
        history = rollout.turn([*history, say("user", f"Question {number}")], answering(f"Answer {number}"))
    rollout.turn([*history[2:], NEXT], DONE)
    assert why()[1:] == ("The harness left out messages 0 to 1.", ["- user: Question 0", "- assistant: Answer 0"])


def test_a_message_that_is_put_in(rollout, why):
    history = rollout.turn(HELLO, DONE)
    rollout.turn([say("system", "Be brief."), *history, NEXT], DONE)
    assert why()[1:] == ("The harness put in message 0, the system prompt.", ["+ system: Be brief."])


def test_a_history_that_is_compacted(rollout, why):
    rollout.turn(rollout.turn(HELLO, calling("ls")), DONE)
    rollout.turn([say("user", "Summary")], DONE)
    _, summary, lines = why()
    assert "as when a history is compacted" in summary and lines == ["- Hello", "+ Summary"]


def test_a_branch_is_compared_with_the_nearest_conversation(rollout, why):
    for system, task in ("Work.", "Sweep"), ("Write a title.", "Title"), ("Work.", "Dust"):
        rollout.turn([say("system", system), say("user", task)], DONE)
    assert why(2) == (
        "history_changed at message 1",
        "Message 1, a user's message, has changed.",
        ["- Sweep", "+ Dust"],
    )


def test_a_tool_that_is_taken_away(rollout, why):
    rollout.turn(HELLO, DONE)
    rollout.turn(HELLO, DONE, tools=TOOLS[:1])
    reason, summary, (stored, _) = why()
    assert (reason, summary) == ("tools_changed", "The request offers other tools. No longer in the prompt: wait.")
    assert '"name": "wait"' in stored


def test_a_tool_that_is_described_otherwise(rollout, why):
    rollout.turn(HELLO, DONE)
    rollout.turn(
        HELLO, DONE, tools=[TOOLS[0], TOOLS[1] | {"function": TOOLS[1]["function"] | {"description": "Idles."}}]
    )
    _, summary, (stored, sent) = why()
    assert (
        summary == "The request offers other tools."
        and '"Acts."' in stored
        and sent == "+" + stored[1:].replace("Acts", "Idles")
    )


@pytest.mark.parametrize("later", [[], [{"role": "assistant", "content": " Hi."}, *HELLO]], ids=["again", "next turn"])
def test_tools_that_differ_in_what_the_template_leaves_out(engine, tokens, own_store, tmp_path, later):
    (template := tmp_path / "template").write_text(
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + FORGETFUL
    )
    with serving("--backend", engine.url, "--episodes", own_store, "--chat-template", template) as server:
        rollout = Rollout(server.http, engine, tokens)
        for description, messages in ("Acts.", HELLO), ("Idles.", HELLO + later):
            tool = TOOLS[0] | {"function": TOOLS[0]["function"] | {"description": description}}
            rollout.turn(messages, " Hi.<|im_end|>", tools=[tool], tool_choice="none")
    _, summary, _ = paragraph(inspected(own_store, rollout.id), "Why")
    assert summary == "The request offers other tools. The prompt does not show the difference."


def test_a_request_without_tools(rollout, why):
    rollout.turn(HELLO, DONE)
    rollout.turn([say("user", "Write a title.")], DONE, tools=[])
    assert why() == ("tools_changed", "The request offers no tools, and the stored one did.", [])


def test_reasoning_that_is_dropped(rollout, why):
    rollout.put(keep_reasoning=False)
    rollout.turn([*rollout.turn(HELLO, answering("Hi.", "A greeting")), NEXT], DONE)
    reason, summary, lines = why()
    assert reason == "reasoning_dropped at message 1" and "drops the reasoning of message 1" in summary
    assert [line[0] for line in lines if "A greeting" in line] == ["-"]


def test_a_request_that_drops_reasoning_has_choices_and_is_sent_again(rollout, why):
    rollout.put(keep_reasoning=False)
    history = [*rollout.turn(HELLO, answering("Hi.", "A greeting")), NEXT]
    rollout.sample(history, "I like tea.<|im_end|>", n=2)
    rollout.sample(history, "I like jam.<|im_end|>")
    assert why(2)[1:] == ("One request asked for several choices. The replies are the same.", [])
    assert why(3)[1:] == (
        "The harness sent the same request again. The replies differ.",
        ["- I like tea.<|im_end|>", "+ I like jam.<|im_end|>"],
    )


FORGETFUL = """{{ mood }}
{%- for m in messages if not (forgets and m.role == "assistant") %}{{ m.role }}: {{ m.content }}<|im_end|>
{%- endfor %}{{ "assistant:" if add_generation_prompt }}"""


def test_branches_that_the_template_causes(engine, tokens, own_store, tmp_path):
    (template := tmp_path / "template").write_text(FORGETFUL)
    cases = {"mood": ({"mood": "calm"}, {"mood": "glad"}), "forgets": ({"forgets": True}, {"forgets": True})}
    with serving("--backend", engine.url, "--episodes", own_store, "--chat-template", template) as server:
        for name, (first, second) in cases.items():
            rollout = Rollout(server.http, engine, tokens, name)
            history = rollout.turn(HELLO, " Hi.<|im_end|>", tools=[], chat_template_kwargs=first)
            rollout.turn([*history, NEXT], " No.<|im_end|>", tools=[], chat_template_kwargs=second)
    _, summary, _, stored, sent = paragraph(inspected(own_store, "mood"), "Why")
    assert "variables differ" in summary and '"calm"' in stored and '"glad"' in sent
    _, summary, _, stored, sent = paragraph(inspected(own_store, "forgets"), "Why")
    assert "leaves that reply out" in summary and "Hi." in stored and "Hi." not in sent


def test_a_rewritten_call_and_a_later_edit_of_it(rollout, store, why):
    called = rollout.turn(HELLO, calling("cd /shop && ls"))
    rollout.turn(rewritten(called, 1, arguments='{"cmd": "ls"}'), DONE)
    _, summary, _, *lines = paragraph(inspected(store, rollout.id), "Turn 2")
    assert summary.startswith("The harness rewrote the call of turn 1.")
    assert lines[:2] == ['- run({"cmd": "cd /shop && ls"})', '+ run({"cmd": "ls"})']

    rollout.turn(rewritten(called, 1, arguments='{"cmd": "pwd"}'), DONE)
    reason, _, lines = why()
    assert reason == "history_changed at message 1" and lines == ['- run({"cmd": "ls"})', '+ run({"cmd": "pwd"})']


def test_every_branch_is_explained_whatever_happens(folder, own_store):
    check_episodes(folder, own_store, lambda text: f"{text}<|im_end|>", settings().max_examples // 20)
    reasons = set()
    for episode in episodes_in(own_store):
        report = report_on_episode(read_episode(str(own_store), episode["id"]))
        for shown, sample in zip(report.samples, episode["samples"], strict=True):
            assert sum(len(each.turn.tokens.sampled) for each in shown.turns) == sum(sample["loss_mask"])
            if sample["branch"]:
                reasons.add(sample["branch"]["reason"])
                assert shown.cause.sent.branch.message == sample["branch"]["message"]
                assert shown.cause.lines or shown.cause.summary.endswith("The replies are the same.")
                if sample["branch"]["reason"] == "resampled":
                    assert shown.cause.stored.position.asked == shown.cause.sent.position.asked
    assert reasons >= {"resampled", "history_changed"}


def test_what_is_shared_is_shown_once_and_what_is_long_is_folded(folder, tokens, own_store):
    with long_rollout(folder, tokens, own_store) as rollout:
        play_fourteen_samples(rollout)
    shown = inspected(own_store, rollout.id)
    assert len(paragraph(shown, "sample ")) == 1 + 14 and len(shown.splitlines()) < 350
    assert shown.count("jar_299") == 1 and "keep shelf 200 tidy" not in shown and "jar_150" not in shown
    for turn, whole in (1, RULES), (2, LISTING):
        assert f"--turn {turn} shows them" in shown
        assert whole in inspected(own_store, rollout.id, "--turn", turn).replace("  │ ", "")


def test_a_long_difference_is_cut_and_turn_shows_all_of_it(rollout, store, why):
    rules = "".join(RULES.splitlines(keepends=True)[:100])
    rollout.turn(opening(rules=rules), DONE)
    rollout.turn(opening(rules=rules.replace("0 tidy", "0 empty")), DONE)
    assert why()[2][-2:] == ["⋯ 6 more differences", "--turn 2 shows the whole difference."]
    assert len(re.findall(r"(?m)^  \+ .*0 empty", inspected(store, rollout.id, "--turn", 2))) == 10


@pytest.mark.parametrize("flags", [[], ["--turn", "2"]])
def test_text_stays_text(rollout, store, flags):
    text = "\x1b[2J\r\x9b\u202e [red]:tea: \nErrors"
    rollout.put(group=text[:4])
    rollout.turn(HELLO, DONE)
    rollout.turn([say("user", text)], answering(text))
    shown = inspected(store, rollout.id, *flags)
    assert shown.replace("\n", "").isprintable() and "Errors" not in map(str.strip, shown.splitlines())
    assert shown.count(r"\x1b[2J\r\x9b\u202e [red]:tea:") == 3  # in the difference, the prompt and the reply
