import json

import pytest

from support.collecting import ANSWER, numbers, questions, rows_in, write
from support.engine import Script
from support.frontend import CommandError
from tokenkeep_frontend.collection.task import Shard


def prompts(path, texts):
    """A dash is a bad sample."""
    return write(path, [{"prompt": text} if text != "-" else {} for text in texts.split()])


def asked(folder):
    return {row["sample_id"]: row["conversations"][0]["content"] for row in rows_in(folder)}


@pytest.mark.parametrize(
    ("after", "generated"),
    [("a b c d d e", 2), ("a c d d", 0), ("new a b c d d", 2), ("a b mended d d", 2), ("d d c a", 0)],
    ids=["mended and appended", "removed", "inserted", "changed", "reordered"],
)
def test_an_edited_input_resumes_and_only_what_is_new_is_made(collect, engine, out, tmp_path, after, generated):
    assert collect(prompts(tmp_path / "q.jsonl", "a - c d d")) == 1
    engine.requests.clear()
    assert collect(prompts(tmp_path / "q.jsonl", after)) == 0
    assert asked(out / "q") == {str(line): text for line, text in enumerate(after.split(), 1)}
    assert (len(rows_in(out / "q")), len(engine.requests)) == (len(after.split()), generated)


def test_the_row_of_a_changed_sample_is_set_aside(collect, out, tmp_path):
    collect(prompts(tmp_path / "q.jsonl", "a b c"))
    collect(prompts(tmp_path / "q.jsonl", "a b other"))
    assert json.loads((out / "q/.outdated.log").read_text())["conversations"][0]["content"] == "c"


def test_another_input_of_the_same_name_is_refused_and_costs_no_row(collect, out, tmp_path):
    collect(prompts(tmp_path / "q.jsonl", "a b c"))
    with pytest.raises(CommandError, match="looks like another input"):
        collect(prompts(tmp_path / "q.jsonl", "a x y"))
    assert sorted(asked(out / "q").values()) == ["a", "b", "c"]


def test_a_shard_refuses_lines_that_moved_to_another(collect, tmp_path):
    collect(prompts(tmp_path / "q.jsonl", "a b c d"), shard=Shard(0, 2))
    with pytest.raises(CommandError, match="moves samples to other shards"):
        collect(prompts(tmp_path / "q.jsonl", "new a b c d"), shard=Shard(0, 2))


def test_a_limit_may_be_raised_and_lowered(collect, out, tmp_path):
    for limit, rows in (2, 2), (4, 4), (1, 4), (None, 6):
        collect(questions(tmp_path / "q.jsonl", 6), limit=limit)
        assert numbers(out / "q") == list(range(1, rows + 1))


def test_appended_lines_do_not_pass_a_cap_that_was_reached(collect, out, tokens, tmp_path):
    for count in 10, 100:
        collect(questions(tmp_path / "q.jsonl", count), cap=5 * len(tokens(ANSWER)))
    assert len(rows_in(out / "q")) == 5


def test_refused_samples_are_tried_again_only_on_request(collect, engine, tokens, tmp_path):
    engine.play(Script([], "400"), Script(tokens(ANSWER)))
    source = questions(tmp_path / "q.jsonl", 3)
    assert [collect(source), collect(source), collect(source, retry_refused=True)] == [1, 1, 0]


def test_files_with_one_stem_get_their_own_folders_and_keep_them(collect, out, tmp_path):
    first, second = prompts(tmp_path / "a/train.jsonl", "a"), prompts(tmp_path / "b/train.jsonl", "b")
    collect(first, second)
    collect(second)
    assert {path.name: asked(path) for path in out.glob("[!.]*")} == {
        "a-train-jsonl": {"1": "a"},
        "b-train-jsonl": {"1": "b"},
    }


def test_a_dataset_keeps_its_folder_when_a_namesake_joins(collect, out, tmp_path):
    first, second = prompts(tmp_path / "a/train.jsonl", "a"), prompts(tmp_path / "b/train.jsonl", "b")
    collect(first)
    collect(first, second)
    assert sorted(path.name for path in out.glob("[!.]*")) == ["b-train-jsonl", "train"]
