"""The guide on replaying, and the references on recordings and the library."""

import json
import shutil

from support.docs import ROOT
from support.engine import Script, event
from support.processes import run


def test_the_guide(reader):
    reader.model_writes("The capital of France is Paris. Or")
    reader.follow("guides/replay.md")
    assert "2 passed" in reader.printed
    assert len(reader.engine.requests) == 1


def test_replaying_a_recording_and_a_capture(reader, folder, tokens):
    shutil.copy(ROOT / "tests/data/recordings/unified.jsonl", "recording.jsonl")
    ids = tokens("<think>hm</think>tea<|im_end|>")
    request = {"input_ids": [5, 6], "sampling_params": {}}
    (reader.folder / "request.json").write_text(json.dumps(request))
    captured = event(request, Script(ids), 0, len(ids), last=True)
    (reader.folder / "capture.sse").write_text(f"data: {json.dumps(captured)}\n\n")
    reader.stand_ins["Qwen/Qwen3-8B"] = str(folder)
    reader.follow("reference/recordings.md", "Replay")
    reply = json.loads(reader.printed)
    assert (reply["prompt_token_ids"], reply["choices"][0]["message"]["content"]) == ([5, 6], "tea")


def test_a_scripted_stream(reader):
    reader.follow("reference/recordings.md", "In pytest")


def test_the_recording_that_shows_the_format(reader):
    reader.follow("reference/recordings.md", "The format")
    (choice,) = json.loads(run("replay", "hi.jsonl").stdout)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("!", "stop")


def test_the_library(reader, folder):
    reader.stand_ins["HuggingFaceTB/SmolLM2-135M-Instruct"] = str(folder)
    reader.follow("reference/library.md")
