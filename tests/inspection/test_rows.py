import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import models
from support.frontend import CommandError
from support.processes import run
from tokenkeep_frontend.inspection.report import report_on
from tokenkeep_frontend.inspection.rows import read_row

DATA = Path(__file__).parents[1] / "data"
COLLECTED = DATA / "collected/questions/raw_responses.jsonl"
FIRST = json.loads(COLLECTED.read_text().splitlines()[0])
WHOLE = {"input_ids": [1, 2, 3, 4, 5], "loss_mask": [0, 1, 1, 0, 1], "content": "", "finish_reason": "stop"}
TWO_TURNS = WHOLE | {"output_ids": [2, 3, 5]}


def inspected(*arguments):
    return json.loads(run("inspect", *arguments, "--json").stdout)


def report(row):
    return report_on(read_row(row, "row"), "row")


def test_a_row_is_chosen_by_its_id():
    shown = inspected(COLLECTED, "--sample", "2")
    assert (shown["sample_id"], shown["source"], shown["findings"]) == ("2", f"{COLLECTED}, line 2", [])


def test_an_id_that_no_row_has():
    result = run("inspect", COLLECTED, "--sample", "other")
    assert result.returncode == 2 and "no row with the sample_id other" in result.stderr


def test_a_tokenizer_gives_the_text():
    shown = inspected(COLLECTED, "--model", DATA / "model")
    assert "".join(token["text"] for token in shown["choices"][0]["tokens"]) == FIRST["content"]
    assert shown["prompts"][0]["text"].startswith("<|im_start|>user\ntea")


def test_another_models_tokenizer_is_refused(tmp_path):
    result = run("inspect", COLLECTED, "--model", models.sentencepiece(tmp_path))
    assert result.returncode == 2 and "not those of" in result.stderr


@pytest.mark.parametrize("text", [f"\ufeff\r\n{json.dumps(FIRST)}\r\n\r\n{{torn", json.dumps(FIRST, indent=2)])
def test_a_row_reads_the_same_however_it_was_saved(tmp_path, text):
    (path := tmp_path / "row").write_bytes(text.encode())
    assert inspected(path)["choices"] == inspected(COLLECTED)["choices"]


@pytest.mark.parametrize("row", [TWO_TURNS | {"logprobs": [-1, -2, -3]}, WHOLE | {"logprobs": [0, -1, -2, 0, -3]}])
def test_each_turn_has_its_own_tokens(row):
    shown = report(row)
    turns = [[(token.id, token.logprob) for token in choice.tokens] for choice in shown.choices]
    assert turns == [[(2, -1), (3, -2)], [(5, -3)]] and [prompt.ids for prompt in shown.prompts] == [[1], [4]]
    assert shown.findings == []


@pytest.mark.parametrize(
    ("row", "code"),
    [
        (TWO_TURNS | {"logprobs": [-1, -2]}, "missing_logprobs"),
        (TWO_TURNS | {"logprobs": [-1, None, -3]}, "null_logprobs"),
        (TWO_TURNS | {"logprobs": [-1] * 5}, "missing_ids"),  # as many as input_ids, but these go by output_ids
        (FIRST | {"logprobs": [-1] * 9}, "extra_logprobs"),
        (FIRST | {"content": " one"}, "text_dropped"),
    ],
)
def test_a_rows_findings(row, code):
    assert code in [finding.code for finding in report(row).findings]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"loss_mask": [1]}, "1 values for 5"),
        ({"loss_mask": [0] * 5}, "no token"),
        ({"input_ids": "1"}, "input_ids"),
        ({"output_ids": None, "logprobs": [-1, -2, -3]}, "3 logprobs for 5 input_ids"),
    ],
)
def test_a_row_that_cannot_be_read(change, words):
    with pytest.raises(CommandError, match=words):
        report(TWO_TURNS | change)


@pytest.mark.parametrize("name", ["format-1.db", "format-1-columns.db"])
def test_an_episodes_rows(tmp_path, name):
    run("episodes", shutil.copy(DATA / "episodes" / name, tmp_path), "--export", tmp_path / "rows").check_returncode()
    for row in map(json.loads, (tmp_path / "rows").read_text().splitlines()):
        shown = report(row)
        tokens = [token for choice in shown.choices for token in choice.tokens]
        trained = [position for position, loss in enumerate(row["loss_mask"]) if loss]
        assert [(token.id, token.logprob) for token in tokens] == [
            (row["input_ids"][p], row["logprobs"][p]) for p in trained
        ]
        tops = [row["top_token_ids"][p] if row.get("top_token_ids") else [] for p in trained]
        assert [[other.id for other in token.alternatives] for token in tokens] == tops
        assert shown.findings == [] and "unknown" not in {token.part for token in tokens}


def test_a_row_is_shown_without_the_imports_that_are_slow():
    program = """
import sys
from tokenkeep_frontend.commands.inspect import inspect
try:
    inspect(sys.argv[1])
finally:
    print(*sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program, COLLECTED], capture_output=True, text=True, check=False)
    assert "No findings." in result.stdout
    assert {"asyncio", "httpx", "jinja2", "numpy", "sqlite3", "transformers"} & {*result.stdout.split()} == set()
