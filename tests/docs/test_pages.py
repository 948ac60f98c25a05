"""Every link of the manual leads somewhere, and every example is in a test."""

import ast
import os
import re
from functools import cache

import pytest

from support.docs import ROOT, blocks

DOCS = ROOT / "docs"
PAGES = ["../README.md", *sorted(str(path.relative_to(DOCS)) for path in DOCS.rglob("*.md"))]
MANUAL = [page for page in PAGES if os.path.dirname(page)]


def prose(path):
    return re.sub(r"(?ms)^ *(```+).*?^ *\1$", "", path.read_text())


def anchors(path):
    headings = re.findall("^#+ (.*)", prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def leads_somewhere(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    source, broken = DOCS / page, []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(source)):
        target = source.parent / path if path else source
        if not leads_somewhere(target, anchor):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_pages_that_the_source_names():
    folders = "frontend", "postprocess", "benchmarks", "tests"
    source = "\n".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    named = set(re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", source))
    assert named
    assert [(path, anchor) for path, anchor in named if not leads_somewhere(ROOT / path, anchor)] == []


@cache
def calls_that_take_examples():
    """The function's name, the page and the headings, for each such call in the tests."""
    calls = []
    for path in (ROOT / "tests").rglob("*.py"):
        source = path.read_text()
        if ".follow(" not in source and "live_blocks(" not in source:
            continue
        for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
            name = ast.unparse(call.func).rpartition(".")[2]
            is_literal = all(isinstance(argument, ast.Constant) for argument in call.args)
            if name in ("follow", "live_blocks") and call.args and is_literal:
                calls.append((name, *(argument.value for argument in call.args)))
    return calls


@pytest.mark.parametrize("page", MANUAL)
def test_every_example_is_in_a_test(page):
    tested = set()
    for name, its_page, *headings in calls_that_take_examples():
        if its_page == page:
            tested |= {block for block in blocks(page, *headings) if ("live" in block.words) == (name == "live_blocks")}
    assert [block.place for block in blocks(page) if block not in tested] == []
