"""The docs' examples run, and their links lead somewhere."""

import re

import pytest

from support.docs import ROOT, example
from support.engine import Script, breaking
from support.processes import HELLO
from tokenkeep import declarations, families
from tokenkeep.testing import Stream

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_library_example(folder):
    exec(example("library.md").replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(folder)), {})


def test_the_resuming_example(server, engine, tokens):
    ids = tokens("tea 🍵 two<|im_end|>")
    engine.play(breaking(Script(ids), dict.fromkeys(range(len(ids)), "abort")))
    names = {"client": server.openai, "messages": HELLO}
    exec(example("training.md", "The client resumes"), names)
    assert (names["ids"], names["text"]) == (ids, "tea 🍵 two")


def test_the_pytest_example():
    exec(example("recordings.md"), {})


def test_the_added_format(monkeypatch):
    monkeypatch.setitem(families.TOOL_FORMATS, "example", None)
    exec(example("models.md"), vars(families) | vars(declarations))
    tools = [{"function": {"name": "f"}}]
    read = Stream.script(
        '<calls><call>f<args>{"x": 1}</call></calls>', tool_call_parser="example", tools=tools
    ).assert_laws()
    assert [(call.name, call.arguments) for call in read.calls] == [("f", '{"x": 1}')]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
