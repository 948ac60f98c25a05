"""Inputs for `collect`, and what it made of them."""

import io
import json
from unittest.mock import patch

from tokenkeep_frontend.collection.layouts.sample import Layout
from tokenkeep_frontend.collection.reading.inputs import Input
from tokenkeep_frontend.collection.reading.source import DatasetSource

ANSWER = "<think>hm</think>tea<|im_end|>"


def write(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    return path


def questions(path, count):
    return write(path, ({"prompt": f"question {number}"} for number in range(count)))


def source_of(given, most=None, **layout):
    return DatasetSource(Input(str(given)), Layout(**layout), io.BytesIO(), most, 1, [])


def rows_of(given, most=None, **layout):
    source = source_of(given, most, **layout)
    return [source.row(sample) for sample in range(len(source))]


def rows_in(folder):
    path = folder / "raw_responses.jsonl"
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def loaded(folder, cache, **options):
    import datasets  # it takes a second, and few tests need it

    with patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False):
        return datasets.load_dataset(str(folder), split="train", cache_dir=cache, **options).to_list()


def numbers(folder):
    return sorted(int(row["sample_id"]) for row in rows_in(folder))
