"""The guide on collecting, and the reference on datasets."""

import json

import pytest

from support.collecting import questions, rows_in, write
from support.processes import run


@pytest.fixture
def reader(reader, monkeypatch):
    """`collect` finds the scripted engine by itself, and `datasets` keeps to this folder."""
    import datasets  # it takes a second, and few tests need it

    monkeypatch.setenv("TOKENKEEP_BACKEND", reader.engine.url)
    for name, value in ("HF_DATASETS_CACHE", reader.folder / "cache"), ("HF_UPDATE_DOWNLOAD_COUNTS", False):
        monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setenv(name, str(value))
    return reader


def test_a_first_dataset(reader):
    reader.model_writes("The capital of France is Paris.")
    reader.follow("guides/collect.md", "Check the prompts", "Generate the rows", "Look at what you got")
    assert reader.names["row"]["answer"] == "Paris"


def test_a_dataset_from_the_hub(reader):
    turns = [{"role": role, "content": "old"} for role in ["user", "assistant"] * 2]
    write(reader.folder / "ultrachat_200k/train_sft.jsonl", [{"prompt": "old", "messages": turns}])
    card = "---\nconfigs: [{config_name: default, data_files: [{split: train_sft, path: train_sft.jsonl}]}]\n---\n"
    (reader.folder / "ultrachat_200k/README.md").write_text(card)
    reader.stand_ins["HuggingFaceH4"] = str(reader.folder)
    reader.follow("guides/collect.md", "Collect at scale")
    (row,) = rows_in(reader.folder / "data/ultrachat_200k-train_sft")
    assert [message["content"] for message in row["conversations"]] == ["old", "Paris."] * 2


def test_inputs_and_their_layouts(reader):
    questions(reader.folder / "questions.jsonl", 8)
    write(reader.folder / "quiz.jsonl", [{"question": "Name the drink.", "choices": ["tea", "milk"]}])
    reader.follow("reference/datasets.md", "Input", "Stats")
    assert sorted(row["sample_id"] for row in rows_in(reader.folder / "data/questions-0-of-4")) == ["1", "5"]
    assert json.loads(reader.printed)["total"]["done"] == 2

    reader.follow("reference/datasets.md", "Layouts")
    assert "Name the drink. Is it tea or milk?" in reader.printed
    assert run("collect", "cities.jsonl", "french.jsonl", "--out", "data").returncode == 0
    asked = [row["conversations"][0]["content"] for row in rows_in(reader.folder / "data/cities")]
    assert asked == ["Name a city."] * 6
    (row,) = rows_in(reader.folder / "data/french")
    assert row["sample_id"] == "q7"
    assert [each["content"] for each in row["conversations"]] == ["Be brief.", "Translate this.\n\nBonjour", "Paris."]
    assert [each["sampling_params"]["max_new_tokens"] for each in reader.engine.requests].count(50) == 1
