"""The page of one reply."""

from pathlib import Path

import pytest

from support.browser import faint_text, scrolls_sideways, tab_to
from support.processes import run

RECORDING = Path(__file__).parents[1] / "data/recordings/unified.jsonl"


@pytest.fixture(scope="module")
def reply_page(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "reply.html"
    assert run("inspect", RECORDING, "--html", path).returncode == 0
    return path


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(13, 17, 23)")])
def test_it_can_be_read_in_light_and_dark(visit, reply_page, scheme, background):
    page = visit(reply_page, scheme)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background
    assert faint_text(page) == [] and not scrolls_sideways(page)


def test_the_keyboard_opens_the_table_of_tokens(visit, reply_page):
    page = visit(reply_page)
    table = page.locator("details table").first
    assert not table.is_visible()
    tab_to(page, page.locator("summary").first)
    page.keyboard.press("Enter")
    assert table.is_visible()
