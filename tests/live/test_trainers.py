"""Real rows from `collect` and from episodes, given to real trainers, which must supervise the sampled tokens and no others."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.collecting import rows_in
from support.docs import live_blocks
from support.processes import run
from tokenkeep_frontend.settings import DEFAULT_MODEL


@pytest.fixture(scope="module")
def home(smol_engine, tmp_path_factory):
    """A folder in which `data` has a dataset, under the name that the manual has."""
    home = tmp_path_factory.mktemp("trainers")
    questions = [
        [f"What is the capital of {land}?" for land in pair] for pair in (("France", "Japan"), ("Peru", "Italy"))
    ]
    conversations = [[first, "OLD", second, "OLD"] for first, second in questions]
    pq.write_table(pa.table({"conversations": conversations}), home / "ultrachat_200k-train_sft.parquet")
    flags = "--backend", smol_engine, "--turns", "all", "--temperature", 0, "--max-tokens", 80
    result = run("collect", home / "ultrachat_200k-train_sft.parquet", "--out", home / "data", *flags)
    assert result.returncode == 0, result.stderr
    return home


@pytest.fixture(scope="module")
def dataset(home):
    return home / "data/ultrachat_200k-train_sft"


@pytest.fixture(scope="module")
def sampled(dataset):
    rows = rows_in(dataset)
    assert any(len(row["conversations"]) == 4 for row in rows), "no row has two turns"
    return sorted(row["output_ids"] for row in rows)


@pytest.fixture(scope="module")
def python(home):
    """Runs Python with the trainers that `tests/live/run` installs, and returns its last line."""
    paths = {"PYTHONPATH": f"{os.environ['TOKENKEEP_LIVE_HOME']}/trainers", "HF_DATASETS_CACHE": str(home / "cache")}

    def python(*arguments):
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(
            command, cwd=home, env=os.environ | paths, capture_output=True, text=True, check=False, timeout=900
        )
        assert result.returncode == 0, result.stderr[-4000:]
        return result.stdout.rstrip().rpartition("\n")[2]

    return python


def supervised(rows):
    return sorted(
        [token for token, loss in zip(row["input_ids"], row["loss_mask"], strict=True) if loss] for row in rows
    )


def trained_by_trl(python, folder):
    (script,) = live_blocks("reference/datasets.md", "TRL")
    script = script.replace("Qwen/Qwen3-8B", DEFAULT_MODEL).replace("data/ultrachat_200k-train_sft", str(folder))
    script = script.replace("max_length=", "use_cpu=True, bf16=False, max_length=").replace("trainer.train()", "")
    script += (
        "print([row[row != -100].tolist() for batch in trainer.get_train_dataloader() for row in batch['labels']])"
    )
    return sorted(json.loads(python("-c", script)))


def test_trl_as_the_manual_has_it(python, dataset, sampled):
    assert trained_by_trl(python, dataset) == sampled


def test_trl_trains_only_what_an_episode_sampled(python, tmp_path):
    data = Path(__file__).parents[1] / "data/episodes"
    (tmp_path / "rows").mkdir()
    run("episodes", shutil.copy(data / "format-2.db", tmp_path), "--export", tmp_path / "rows/train.jsonl")
    samples = [sample for episode in json.loads((data / "format-2.json").read_text()) for sample in episode["samples"]]
    assert trained_by_trl(python, tmp_path / "rows") == supervised(samples)


def test_speculators(python, sampled):
    (command,) = live_blocks("reference/datasets.md", "speculators")
    python("-m", *shlex.split(command.replace("Qwen/Qwen3-8B", DEFAULT_MODEL)))
    script = "import datasets, json; print(json.dumps(datasets.load_from_disk('prepared').to_list()))"
    assert supervised(json.loads(python("-c", script))) == sampled


def test_specforge_online(python, dataset, sampled):
    script = """import json, sys
from specforge.data.prompt_builder import prepare_prompt_tasks
unused = dict.fromkeys(["chat_template", "is_preformatted", "train_only_last_turn", "cache_dir", "cache_key", "num_proc"])
print(json.dumps([task["payload"] for task in prepare_prompt_tasks(sys.argv[1], None, max_length=4096, **unused)]))"""
    assert supervised(json.loads(python("-c", script, dataset / "raw_responses.jsonl"))) == sampled


def test_specforge_offline_finds_every_answer(python, dataset):
    """It renders the conversations again, so its tokens are its own."""
    script = """import datasets, json, sys, transformers
from specforge.data.preprocessing import build_eagle3_dataset
from specforge.utils import safe_conversations_generator
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
rows = datasets.Dataset.from_list(list(safe_conversations_generator(sys.argv[1])))
built = build_eagle3_dataset(rows, tokenizer, "qwen", num_proc=None)
print(json.dumps("".join(tokenizer.decode(row["input_ids"][row["loss_mask"] == 1]) for row in built)))"""
    text = json.loads(python("-c", script, dataset / "raw_responses.jsonl", DEFAULT_MODEL))
    messages = [message for row in rows_in(dataset) for message in row["conversations"]]
    assert [each["content"] in text for each in messages] == [each["role"] == "assistant" for each in messages]
