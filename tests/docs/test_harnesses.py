"""The page on harnesses. Its `live` blocks run in tests/live, with the real programs."""

from support.docs import live_blocks
from support.harnesses import files_in, program_in, section
from support.processes import HELLO

AGENTS = "Claude Code", "Codex", "opencode", "Kimi Code", "pi", "OpenHands", "smolagents", "Vercel's AI SDK", "Aider"


def test_the_two_sdks(reader):
    reader.serve()
    reader.follow("reference/harnesses.md", "OpenAI's SDK")
    with reader.names["client"] as client:
        assert client.chat.completions.create(model="any", messages=HELLO).choices[0].message.content == "Paris."
    reader.follow("reference/harnesses.md", "Anthropic's SDK")
    with reader.names["client"] as client:
        assert client.messages.create(model="any", messages=HELLO, max_tokens=20).content[0].text == "Paris."


def test_the_live_tests_of_agents_find_all_of_their_lines():
    """They tell a file from a program by the sentence before it, which an edit could break."""
    shown = live_blocks(
        "reference/harnesses.md",
        "Claude Code",
        "Codex",
        "opencode",
        "Kimi Code",
        "pi",
        "OpenHands",
        "smolagents",
        "Vercel's AI SDK",
        "Aider",
    )
    found = []
    for name in AGENTS:
        found += [*files_in(section(name)).values(), program_in(section(name))[1]]
    assert found == shown
