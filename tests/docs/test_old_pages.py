"""The docs' examples run."""

from support.docs import example
from support.engine import Script, breaking
from support.processes import HELLO


def test_the_resuming_example(server, engine, tokens):
    ids = tokens("tea 🍵 two<|im_end|>")
    engine.play(breaking(Script(ids), dict.fromkeys(range(len(ids)), "abort")))
    names = {"client": server.openai, "messages": HELLO}
    exec(example("training.md", "The client resumes"), names)
    assert (names["ids"], names["text"]) == (ids, "tea 🍵 two")
