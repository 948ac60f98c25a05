"""`tokenkeep episodes`."""

import json
import shutil
from pathlib import Path

import pytest

from support.episodes import as_in_format_1
from support.processes import run

DATA = Path(__file__).parents[1] / "data/episodes"
EPISODES = {each["id"]: each for each in json.loads((DATA / "format-1.json").read_text())}


@pytest.fixture
def path(tmp_path):
    return shutil.copy(DATA / "format-1.db", tmp_path)


def trained(episode):
    return sum(sum(sample["loss_mask"]) for sample in EPISODES[episode]["samples"])


def test_the_list_is_json_for_scripts(path):
    listed = [json.loads(line) for line in run("episodes", path, "--json").stdout.splitlines()]
    assert [(each["id"], each["branches"]) for each in listed] == [
        ("open", {}),
        ("rewarded", {"resampled": 1, "history_changed": 1}),
    ]


def test_exported_rows_are_the_samples_with_rewarded_ones_first(path, tmp_path):
    assert "1 still open" in run("episodes", path, "--export", tmp_path / "rows.jsonl").stdout
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    samples = EPISODES["rewarded"]["samples"] + EPISODES["open"]["samples"]
    for row, sample in zip(rows, samples, strict=True):
        whole = row | json.loads(row["tokenkeep"])
        assert as_in_format_1({key: whole[key] for key in sample}) == sample and row.keys() == rows[0].keys()
        assert row["labels"] == [
            token if loss else -100 for token, loss in zip(row["input_ids"], row["loss_mask"], strict=True)
        ]
    assert [row["reward"] for row in rows] == [0.5, 0.5, 0.5, None]


def test_stats_reads_the_rows(path, tmp_path):
    run("episodes", path, "--export", tmp_path / "rows.jsonl")
    (figures,) = json.loads(run("stats", tmp_path / "rows.jsonl", "--json").stdout)["datasets"]
    assert (figures["done"], figures["total_tokens"]) == (4, trained("open") + trained("rewarded"))


@pytest.mark.parametrize(
    "command", [["episodes", "--export"], ["episodes", "--html"], ["inspect", "--episode", "open", "--html"]]
)
def test_no_output_replaces_the_store(path, command):
    assert run(*command, path, path).returncode == 2 and Path(path).read_bytes() == (DATA / "format-1.db").read_bytes()


def test_a_missing_store_is_not_made(tmp_path):
    assert "does not exist" in run("episodes", tmp_path / "store").stderr and list(tmp_path.iterdir()) == []
