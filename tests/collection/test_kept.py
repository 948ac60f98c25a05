import json
from functools import partial

import pytest

from support.collecting import loaded, rows_in, write
from support.frontend import CommandError

LOGPROBS = {"logprobs": True, "top_logprobs": 2}
ONE_TYPE = {
    "sparse": [None, None, "a"],
    "numbers": [1, 2, 2.5],
    "long": [1, 2**60 + 1, None],
    "nothing": [None, None, None],
    "lists": [[], [["a"]], None],
    "objects": [{"a": None, "b": []}, None, {"b": [{"c": True}], "a": 1}],
}
MIXED = {
    "scalars": [4, "4", None],
    "flags": [True, 1, 0],
    "shapes": ["a", ["a"], {"a": 1}],
    "keys": [{"a": 1}, {"b": 1}, None],
    "empty": [{}, {}, {}],
    "inside": [[{"a": 1}], [{"a": "b"}], []],
    "gaps": [[None, 1], [None], []],
    "huge": [10**30, 1, 2],
    "inexact": [2**60 + 1, 0.5, 1],
}


def samples(path, columns):
    return write(path, [{"prompt": str(n)} | {name: each[n] for name, each in columns.items()} for n in range(3)])


@pytest.fixture
def load(out, tmp_path):
    return partial(loaded, out / "q", tmp_path / "cache")


@pytest.mark.parametrize("options", [{}, {"chunksize": 1}], ids=["at once", "row by row"])
def test_datasets_loads_every_bit_whatever_is_kept(collect, load, out, tmp_path, options):
    collect(samples(tmp_path / "q.jsonl", ONE_TYPE | MIXED), keep=[*ONE_TYPE, *MIXED], request=LOGPROBS)
    rows = rows_in(out / "q")
    assert any(round(logprob, 10) != logprob for logprob in rows[0]["logprobs"])
    assert load(**options) == rows
    rows.sort(key=lambda row: row["sample_id"])
    assert {name: [row[name] for row in rows] for name in ONE_TYPE} == ONE_TYPE
    assert {name: [json.loads(row[name]) for row in rows] for name in MIXED} == MIXED


def test_dates_load_as_datasets_reads_them(collect, load, tmp_path):
    columns = {"day": ["2024-01-31", None, "2024-01-31T00:00:00Z"], "text": ["2024-01-31", "2024-13-45", None]}
    collect(samples(tmp_path / "q.jsonl", columns), keep=list(columns))
    rows = sorted(load(), key=lambda row: row["sample_id"])
    assert ([row["text"] for row in rows], rows[0]["day"].day) == (columns["text"], 31)


def test_rows_are_rewritten_when_more_of_the_input_shows_another_type(collect, engine, load, out, tmp_path):
    source = samples(tmp_path / "q.jsonl", {"answer": [1, 2, "three"]})
    collect(source, keep=["answer"], request=LOGPROBS, limit=2)
    before = rows_in(out / "q")
    collect(source, keep=["answer"], request=LOGPROBS)
    assert load()[:2] == [row | {"answer": json.dumps(row["answer"])} for row in before]
    assert ({row["answer"] for row in before}, len(engine.requests)) == ({1, 2}, 3)


def test_a_mixed_column_of_an_earlier_release_is_mended_with_no_new_row(collect, engine, load, out, tmp_path):
    source = samples(tmp_path / "q.jsonl", {"answer": [1, None, "three"]})
    collect(source, keep=["answer"], request=LOGPROBS)
    rows, state = rows_in(out / "q"), json.loads((out / "q/.collect.state").read_text())
    del state["kept_as_json"]
    write(out / "q/.collect.state", [state])
    write(out / "q/raw_responses.jsonl", [row | {"answer": json.loads(row["answer"])} for row in rows])
    collect(source, keep=["answer"], request=LOGPROBS)
    assert (load(), len(engine.requests)) == (rows, 3)


def test_one_kept_column_does_not_replace_another(collect, tmp_path):
    columns = {"content": "abc", "source_content": "def"}
    with pytest.raises(CommandError, match="content is written as source_content"):
        collect(samples(tmp_path / "q.jsonl", columns), keep=list(columns))
