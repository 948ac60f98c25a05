"""The references on models and on what a request can ask for beyond logprobs."""

import re

from tokenizers import Tokenizer

from support import made_up, models
from support.docs import ROOT, Reader
from support.engine import Engine, expert_rows
from support.vision import VisionEngine, png, vision_model
from tokenkeep import declarations, families
from tokenkeep.testing import Stream


def reader_of(folder, engine):
    """For an engine with a model of its own."""
    tokenizer = Tokenizer.from_file(f"{engine.model}/tokenizer.json")
    return Reader(folder, engine, lambda text: tokenizer.encode(text).ids)


def test_the_table_of_families_has_every_parser():
    page = (ROOT / "docs/reference/models.md").read_text()
    _header, _rule, *rows = re.search(r"^\| Family .*?\n\n", page, re.MULTILINE | re.DOTALL)[0].strip().splitlines()
    for column, formats in (2, families.REASONING_FORMATS), (3, families.TOOL_FORMATS):
        assert {name for row in rows for name in re.findall("`(.+?)`", row.split("|")[column])} == set(formats)


def test_flags_override_the_detection(reader):
    reader.model_writes("<think>hm</think>tea")
    reader.follow("reference/models.md", "Flags")
    assert reader.server.choice()["message"]["content"] == "<think>hm</think>tea"


def test_a_learnt_format(tmp_path):
    with Engine(made_up.build(tmp_path / "my-model")) as engine, reader_of(tmp_path, engine) as reader:
        reader.follow("reference/models.md", "Learnt and unknown formats")


def test_markers_in_text(reader):
    reader.serve()
    reader.follow("reference/models.md", "Markers in text")


def test_adding_a_format(reader, monkeypatch):
    monkeypatch.setitem(families.TOOL_FORMATS, "example", None)
    reader.names |= vars(families) | vars(declarations)
    reader.model_writes("[PLAN]hm[/PLAN]tea")
    reader.follow("reference/models.md", "Adding a format")
    assert reader.server.choice()["message"]["reasoning"] == "hm"

    output = '<calls><call>f<args>{"x": 1}</call></calls>'
    read = Stream.script(output, tool_call_parser="example", tools=[{"function": {"name": "f"}}]).assert_laws()
    assert [(call.name, call.arguments) for call in read.calls] == [("f", '{"x": 1}')]


def test_beyond_logprobs(tmp_path):
    folder = models.with_experts(vision_model(tmp_path / "model"))
    (tmp_path / "chart.png").write_bytes(png(64))
    with VisionEngine(folder) as engine, reader_of(tmp_path, engine) as reader:
        engine.adapters, engine.settings["enable_lora"] = ["tuned"], True
        reader.serve()
        reader.follow("reference/beyond-logprobs.md")
        read = engine.requests[0]["input_ids"] + reader.tokens("Paris.")
    assert reader.names["experts"].tolist() == expert_rows(read)
    assert reader.names["reply"]["prompt_token_ids"].count(engine.pad) == 4
    assert [request.get("lora_path") for request in engine.requests[-3:]] == ["tuned"] * 3
