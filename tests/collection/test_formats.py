"""Datasets of earlier releases resume. Never make the stored files again: they stand for what users have."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from support.collecting import rows_in
from support.engine import Engine, Script
from support.frontend import CommandError

DATA = Path(__file__).parent.parent / "data"
QUESTIONS = (DATA / "questions.jsonl").read_text()
BAD_LINE = '{"text": "not a sample"}\n'
FORMAT_1, FORMAT_2 = rows_in(DATA / "collected/questions"), rows_in(DATA / "collected-2/questions")


@pytest.fixture
def dataset(out):
    return out / "questions"


@pytest.fixture
def resume(collect, dataset, tmp_path):
    """Resumes these files with this input. Returns the rows, and how many were generated."""
    model = shutil.copytree(DATA / "model", tmp_path / "model")

    def resume(files, questions=QUESTIONS, **options):
        shutil.rmtree(dataset, ignore_errors=True)
        dataset.mkdir(parents=True)
        for name, text in files.items():
            (dataset / name).write_text(text.replace('"model": "MODEL"', f'"model": "{model}"'))
        (source := tmp_path / "questions.jsonl").write_text(questions)
        engine.play(Script([5, 6], "length"))
        engine.requests.clear()
        collect(source, backend=engine.url, request={"max_tokens": 8, "logprobs": True}, **options)
        return rows_in(dataset), len(engine.requests)

    with Engine(model) as engine:
        yield resume


def files_in(dataset):
    return {path.name: path.read_text() for path in dataset.glob("*")}


def stored(name="collected"):
    return files_in(DATA / name / "questions")


def shapes(rows):
    return {tuple((key, type(value)) for key, value in row.items()) for row in rows}


def test_format_2_resumes_and_rows_keep_their_shape(resume):
    rows, generated = resume(stored("collected-2"), turns="all")
    assert (rows[:2], generated, len(shapes(rows))) == (FORMAT_2, 1, 1)


def test_format_1_becomes_the_rows_that_format_2_has_for_the_same_tokens(resume, dataset):
    rows, generated = resume(stored())
    assert (rows[:2], generated, len(shapes(rows))) == (FORMAT_2, 1, 1)
    assert json.loads((dataset / ".collect.state").read_text())["format"] == 2
    assert resume(files_in(dataset)) == (rows, 0)


@pytest.mark.parametrize(
    ("new", "ids"),
    [('{"prompt": "mended", "n": 2}\n', ["1", "2", "3", "3", "tea"]), ("", ["1", "2", "tea"])],
    ids=["mended", "removed"],
)
def test_format_1_is_migrated_after_its_bad_line_is_dealt_with(resume, new, ids):
    rows, generated = resume(stored(), QUESTIONS.replace(BAD_LINE, new))
    assert (sorted(row["sample_id"] for row in rows), generated, len(shapes(rows))) == (ids, len(ids) - 2, 1)


def test_a_migrated_row_has_the_conversation_that_its_tokens_spell(resume):
    """Format 1 did not read `system_prompt`."""
    rows, _ = resume(stored(), QUESTIONS.replace('"id": "tea"', '"id": "tea", "system_prompt": "Be brief."'))
    assert [rows[0][key] for key in ("input_ids", "conversations")] == [
        FORMAT_2[0][key] for key in ("input_ids", "conversations")
    ]


def test_another_input_is_refused_before_any_row_is_migrated(resume, dataset):
    with pytest.raises(CommandError, match="looks like another input"):
        resume(stored(), '{"prompt": "other"}\n')
    assert rows_in(dataset) == FORMAT_1


def test_a_migration_may_be_killed_at_any_line(resume, dataset):
    """A kill leaves the files as they are at that moment, so a run is resumed from each state that they pass through."""
    questions = QUESTIONS.replace('"value": "two"', '"value": "changed"')
    states = []

    def watch(frame, *_):
        if not frame.f_globals.get("__name__", "").startswith("tokenkeep_frontend.collection"):
            return None
        if (files := files_in(dataset)) and files not in states:
            states.append(files)
        return watch

    tracer = sys.gettrace()
    sys.settrace(watch)
    try:
        whole, _ = resume(stored(), questions)
    finally:
        sys.settrace(tracer)
    assert any(".raw_responses.jsonl.new" in files for files in states)
    for files in states:
        rows, _ = resume(files, questions)
        assert rows[0] == FORMAT_2[0] and sorted(map(str, rows)) == sorted(map(str, whole))
        set_aside = [json.loads(line) for line in (dataset / ".outdated.log").read_text().splitlines()]
        assert FORMAT_1[1] in set_aside
