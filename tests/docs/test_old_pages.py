"""The docs' examples run."""

from support.docs import example
from support.engine import Script, breaking
from support.processes import HELLO
from tokenkeep import declarations, families
from tokenkeep.testing import Stream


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
