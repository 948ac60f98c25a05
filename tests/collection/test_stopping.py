import pytest

from support.collecting import ANSWER, questions, rows_in, write
from support.engine import Script
from support.frontend import CommandError


@pytest.fixture
def scripts(tokens):
    return {
        "good": Script(tokens(ANSWER)),
        "plain": Script(tokens("tea<|im_end|>")),
        "cut": Script(tokens("<think>hm"), "length"),
    }


def test_rows_that_are_all_cut_off_stop_this_run_and_the_next(collect, engine, scripts, out, tmp_path):
    engine.play(scripts["cut"])
    for _ in range(2):
        with pytest.raises(CommandError, match="each of the first 50 samples was cut off"):
            collect(questions(tmp_path / "q.jsonl", 80))
    assert len(rows_in(out / "q")) == 50


def test_cut_off_rows_can_be_allowed_and_are_still_counted(collect, engine, scripts, tmp_path, capsys):
    engine.play(scripts["cut"])
    assert collect(questions(tmp_path / "q.jsonl", 60), allow_truncated=True) == 0
    assert "60 of 60 rows of q were cut off" in capsys.readouterr().err


def test_reasoning_that_ceases_in_mid_run_stops_it(collect, engine, scripts, tmp_path):
    engine.play(*[scripts["good"]] * 10, scripts["plain"])
    with pytest.raises(CommandError, match="none of the last 50 samples has any reasoning"):
        collect(questions(tmp_path / "q.jsonl", 80))


def test_a_good_dataset_does_not_excuse_the_next(collect, engine, scripts, tmp_path):
    engine.play(scripts["good"], scripts["plain"])
    with pytest.raises(CommandError, match=r"^second: none of"):
        collect(questions(tmp_path / "first.jsonl", 1), questions(tmp_path / "second.jsonl", 60))


def test_cut_off_rows_that_only_finish_together_do_not_stop_a_run(collect, engine, scripts, tokens, tmp_path):
    slow = Script(tokens("<think>hm"), "length", pause=0.3)
    engine.play(*[slow, scripts["good"]] * 60)
    assert collect(questions(tmp_path / "q.jsonl", 120), concurrency=120) == 0


def test_first_samples_that_all_fail_alike_give_one_message(collect, out, tmp_path, capsys):
    with pytest.raises(CommandError, match=r"(?s)the first 20 samples of q all failed.*the columns are: article"):
        collect(write(tmp_path / "q.jsonl", [{"article": "one"}] * 100), concurrency=64)
    assert "article" not in capsys.readouterr().err and not (out / "q/.refused.log").exists()


def test_an_engine_that_refuses_everything_is_not_sent_everything(collect, engine, tmp_path):
    engine.play(Script([], "400"))
    with pytest.raises(CommandError, match="scripted refusal"):
        collect(questions(tmp_path / "q.jsonl", 100))
    assert len(engine.requests) == 20


def test_refusals_that_only_come_before_the_first_answer_do_not_stop_a_run(collect, out, tmp_path):
    assert collect(write(tmp_path / "q.jsonl", [{"prompt": "one"}, {}] * 40), concurrency=64) == 1
    assert len(rows_in(out / "q")) == len((out / "q/.refused.log").read_text().splitlines()) == 40
