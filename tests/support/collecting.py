"""Inputs for `collect`, and what it made of them."""

import json

ANSWER = "<think>hm</think>tea<|im_end|>"


def write(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    return path


def questions(path, count):
    return write(path, ({"prompt": f"question {number}"} for number in range(count)))


def rows_in(folder):
    path = folder / "raw_responses.jsonl"
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def numbers(folder):
    return sorted(int(row["sample_id"]) for row in rows_in(folder))
