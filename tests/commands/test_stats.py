import json
import os
from pathlib import Path

import pytest

from support.processes import COMMAND, background, eventually, run
from tokenkeep_frontend.collection.files import DatasetState
from tokenkeep_frontend.collection.progress import parse_count, rate_and_time_left
from tokenkeep_frontend.collection.stats import Watcher

COLLECTED = Path(__file__).parent.parent / "data/collected"


def figures(*paths):
    (only,) = json.loads(run("stats", *paths, "--json").stdout)["datasets"]
    return only


def test_our_own_folder():
    got = figures(COLLECTED)
    wanted = {
        "dataset": "questions",
        "done": 2,
        "failed": 1,
        "samples": 4,
        "total_tokens": 16,
        "cap": 16,
        "empty_reasoning_share": 1,
    }
    assert got | wanted == got
    assert "questions: 2 of 4 samples done, 1 failed, 16 of 16 (100%) tokens" in run("stats", COLLECTED).stdout


def test_rows_of_every_known_shape_in_one_file_as_people_save_it(tmp_path):
    rows = [{"completion_tokens": length, "finish_reason": "stop", "reasoning": "hm"} for length in range(1, 19)]
    rows.append({"usage": {"completion_tokens": 100}, "finish_reason": "length", "reasoning_content": " "})
    rows.append(
        {"usage": {"completion_tokens": 0}, "choices": [{"finish_reason": "length", "message": {"reasoning": None}}]}
    )
    (path := tmp_path / "theirs.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))).encode())
    got = figures(path)
    wanted = {"done": 20, "total_tokens": 271, "mean": 13.55, "median": 9.5, "p95": 18, "empty_reasoning_share": 0.1}
    assert got | wanted | {"finish_reasons": {"stop": 18, "length": 2}, "cap": None, "tokens_per_second": None} == got
    assert got["histogram"][:2] == [[0, 12, 13], [13, 25, 6]] and got["histogram"][-1] == [91, 100, 1]


def test_files_that_each_began_with_a_bom_can_be_joined(tmp_path):
    (path := tmp_path / "joined.jsonl").write_bytes('\ufeff{"completion_tokens": 5}\n'.encode() * 2)
    assert figures(path)["total_tokens"] == 10


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"tokens": 5, "usage": {}}', "the keys found are: tokens, usage"),
        ('{"completion_tokens": "five"}', "the keys found are: completion_tokens"),
        ('{"completion_tokens": null}', "there is no completion_tokens"),
        ("{torn", "not JSON"),
    ],
)
def test_a_row_without_a_count_is_an_error_and_never_a_zero(tmp_path, line, words):
    (path := tmp_path / "rows.jsonl").write_text(f'{{"completion_tokens": 1}}\n\n{line}\n')
    result = run("stats", path)
    assert (
        (result.returncode, result.stdout) == (2, "") and f"{path}, line 3" in result.stderr and words in result.stderr
    )


def test_watching_reads_only_what_is_new_and_waits_for_a_line_to_end(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"completion_tokens": 1}\n{"completion_tokens": 2')
    watcher = Watcher(path)
    assert (watcher.figures().total_tokens, watcher.figures().unfinished_line) == (1, 2)
    with path.open("r+") as file:
        file.write("what was read is not read again"[:20])
        file.seek(0, os.SEEK_END)
        file.write("0}\n")
    assert (watcher.figures().total_tokens, watcher.figures().unfinished_line) == (21, None)
    path.write_text('{"completion_tokens": 5}\n')
    assert watcher.figures().total_tokens == 5

    with background([*COMMAND, "stats", tmp_path, "--watch"]) as process, path.open("a") as file:
        eventually(lambda: "5 tokens" in process.log())
        print('{"completion_tokens": 7}', file=file, flush=True)
        eventually(lambda: "12 tokens" in process.log())


def test_a_row_without_the_reasoning_that_others_have_counts_as_empty(tmp_path):
    (tmp_path / "rows.jsonl").write_text(
        '{"completion_tokens": 1, "reasoning": "hm"}\n' + '{"completion_tokens": 1}\n' * 3
    )
    assert (figures(tmp_path)["empty_reasoning_share"], figures(tmp_path)["failed"]) == (0.75, None)


def test_rows_as_python_and_pandas_write_them_in_any_locale(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"completion_tokens": 16.0, "logprobs": [-Infinity, NaN]}\n')
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "1 samples done, ? failed, 16 tokens" in run("stats", path, env=ascii_only).stdout
    path.write_bytes(b'{"completion_tokens": 1}\r{"completion_tokens": 1}\r')
    assert "one row to a line" in run("stats", path).stderr


def test_rate_and_time_left():
    state = DatasetState(settings={}, samples=100, cap=None, started=1000, tokens_before=1000)
    assert rate_and_time_left(state, 20, 5, 2000, now=1010) == (100, 75)
    state.cap = 2500
    assert rate_and_time_left(state, 20, 5, 2000, now=1010) == (100, 5)
    assert rate_and_time_left(state, 10, 5, 1000, now=1010) == (None, None)


def test_counts():
    assert [parse_count(text) for text in ("10M", "2.5k", "1_000", "1b")] == [10**7, 2500, 1000, 10**9]
    for text in "0", "1.5", "-1", "10MB", "1,000":
        with pytest.raises(ValueError, match="whole number"):
            parse_count(text)


def rows_file(path, *rows):
    path.write_text("".join(json.dumps({"completion_tokens": 1} | row) + "\n" for row in rows))
    return path


def test_warnings_are_counted_once_a_row_in_whichever_turn(tmp_path):
    warned = {"warnings": [{"code": "unknown_tool", "message": ""}] * 2}
    rows = {"tokenkeep": json.dumps({"warnings": [], "turns": [warned, {}]})}, {"tokenkeep": warned}, {}
    assert figures(rows_file(tmp_path / "rows.jsonl", *rows))["warnings"] == {"unknown_tool": 2}


def test_markers_left_in_content_are_counted(tmp_path):
    rows = [{"content": text} for text in ("a</think>b</think>", "c<|im_end|>", "<b>1 <| 2 |> 3</b>")]
    assert figures(rows_file(tmp_path / "rows.jsonl", *rows))["markers_in_content"] == {"</think>": 1, "<|im_end|>": 1}


def test_prompt_lengths(tmp_path):
    path = rows_file(tmp_path / "rows.jsonl", {"prompt_tokens": 10}, {"usage": {"prompt_tokens": 30}})
    assert "prompt     mean 20.0, median 20.0, 95th percentile 30, longest 30" in run("stats", path).stdout


def test_what_rows_do_not_tell_is_not_none_found(tmp_path):
    got = figures(rows_file(tmp_path / "rows.jsonl", {}))
    assert (got["warnings"], got["markers_in_content"], got["prompt_tokens"]) == (None, None, None)


def test_an_unreadable_file_hides_neither_the_others_nor_their_total(tmp_path):
    (tmp_path / "a.jsonl").write_text("{torn\n")
    rows_file(tmp_path / "b.jsonl", {}, {})
    rows_file(tmp_path / "c.jsonl", {"completion_tokens": 5})
    result = run("stats", tmp_path)
    assert result.returncode == 2 and "a.jsonl, line 1" in result.stderr
    assert "Total of 2 datasets, without 1 that could not be read: 3 samples done, ? failed, 7 tokens" in result.stdout
