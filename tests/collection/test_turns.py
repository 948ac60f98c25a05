import json

import pytest

from support.collecting import ANSWER, rows_in, write
from support.engine import Script
from support.models import CONTEXT, TOOLS


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def call(command):
    return f'<tool_call>\n{{"name": "run", "arguments": {{"cmd": "{command}"}}}}\n</tool_call>'


def old_call(command):
    return {"id": command, "function": {"name": "run", "arguments": json.dumps({"cmd": command}, indent=1)}}


TALK = {"messages": chat("one", "OLD", "two", "OLD", "three", "OLD")}
WORK = {
    "tools": TOOLS,
    "messages": [
        {"role": "user", "content": "one"},
        {"role": "assistant", "tool_calls": [old_call("ls"), old_call("pwd")]},
        {"role": "tool", "tool_call_id": "ls", "content": "files"},
        {"role": "tool", "tool_call_id": "pwd", "content": "folder"},
        {"role": "assistant", "content": "OLD"},
    ],
}


@pytest.fixture
def row_for(collect, out, tmp_path):
    def row_for(sample, **options):
        assert collect(write(tmp_path / "q.jsonl", [sample]), **options) == 0
        (row,) = rows_in(out / "q")
        return row

    return row_for


@pytest.mark.parametrize(
    ("turns", "texts"),
    [("last", "one OLD two OLD three tea"), ("first", "one tea"), ("all", "one tea two tea three tea")],
)
def test_which_turns_are_made(row_for, turns, texts):
    assert [message["content"] for message in row_for(TALK, turns=turns)["conversations"]] == texts.split()


def test_each_turn_extends_the_exact_tokens_of_the_last(row_for, engine, tokens):
    spelled_oddly = tokens("<think>hm</think>", "t", "e", "a", "<|im_end|>")
    engine.play(Script(spelled_oddly))
    row, prompts = row_for(TALK, turns="all"), [request["input_ids"] for request in engine.requests]
    assert prompts[1] == prompts[0] + spelled_oddly + tokens(
        "\n<|im_start|>user\ntwo<|im_end|>\n<|im_start|>assistant\n"
    )
    assert row["input_ids"] == prompts[2] + spelled_oddly


def test_only_the_new_turns_have_labels(row_for, tokens):
    row = row_for(TALK, turns="all")
    assert row["labels"] == [
        token if loss else -100 for token, loss in zip(row["input_ids"], row["loss_mask"], strict=True)
    ]
    assert [label for label in row["labels"] if label != -100] == tokens(ANSWER) * 3 == row["output_ids"]


def test_results_are_reused_for_the_same_calls_in_any_order(row_for, engine, tokens):
    engine.play(Script(tokens(call("pwd") + call("ls") + "<|im_end|>")), Script(tokens(ANSWER)))
    row = row_for(WORK, turns="all")
    _, calls, *results, answer = row["conversations"]
    commands = {
        each["id"]: json.loads(each["function"]["arguments"])["cmd"] for each in json.loads(calls["tool_calls"])
    }
    assert {commands[each["tool_call_id"]]: each["content"] for each in results} == {"ls": "files", "pwd": "folder"}
    assert (row["end_reason"], answer["content"]) == ("complete", "tea")


@pytest.mark.parametrize("made", [[], ["ls"], ["ls", "ls"], ["ls", "pwd", "ls"]], ids=str)
def test_other_calls_end_the_conversation(row_for, engine, tokens, made):
    engine.play(Script(tokens("".join(map(call, made)) + "<|im_end|>")))
    assert (row_for(WORK, turns="all")["end_reason"], len(engine.requests)) == ("calls_differ", 1)


def test_a_turn_that_is_cut_off_ends_the_conversation(row_for, engine, tokens):
    engine.play(Script(tokens("<think>hm"), "length"))
    assert (row_for(TALK, turns="all")["end_reason"], len(engine.requests)) == ("length", 1)


@pytest.mark.parametrize(
    ("second", "reason"), [("two " * CONTEXT, "context_full"), ("raise", "template")], ids=["long", "raise"]
)
def test_a_turn_that_cannot_be_asked_keeps_those_before_it(row_for, second, reason):
    row = row_for({"messages": chat("one", "OLD", second)}, turns="all")
    assert (row["end_reason"], len(row["conversations"])) == (reason, 2)


def test_questions_without_answers_are_not_asked_with_blanks_between(collect, tmp_path, capsys):
    assert collect(write(tmp_path / "q.jsonl", [{"turns": ["one", "two"]}])) == 1
    assert "pass --turns all" in capsys.readouterr().err


def test_max_tokens_is_lowered_to_what_fits(row_for, engine):
    row = row_for({"prompt": "one"}, request={"max_tokens": 2 * CONTEXT})
    assert CONTEXT - 10 < row["prompt_tokens"] + engine.requests[0]["sampling_params"]["max_new_tokens"] <= CONTEXT


def test_a_rows_own_fields_come_before_the_runs(row_for, engine):
    row_for({"prompt": "one", "max_completion_tokens": 50, "temperature": 0}, request={"max_tokens": 99, "top_p": 0.5})
    sampling = engine.requests[0]["sampling_params"]
    assert (sampling["max_new_tokens"], sampling["temperature"], sampling["top_p"]) == (50, 0, 0.5)


def test_each_choice_has_a_row_and_a_seed_of_its_own(collect, engine, out, tmp_path):
    collect(write(tmp_path / "q.jsonl", [{"prompt": "one"}, {"prompt": "one", "n": 3}]), n=2)
    assert sorted(f"{row['sample_id']}/{row['choice']}" for row in rows_in(out / "q")) == [
        "1/0",
        "1/1",
        "2/0",
        "2/1",
        "2/2",
    ]
    assert len({request["sampling_params"]["sampling_seed"] for request in engine.requests}) == 5


def test_unused_columns_are_named_once(collect, tmp_path, capsys):
    collect(write(tmp_path / "q.jsonl", [{"question": "one", "hint": "two"}] * 3))
    assert capsys.readouterr().err.count("these columns are not used: hint") == 1
