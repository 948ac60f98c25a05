"""The page of one episode."""

import pytest

from support.branching import LISTING, RULES, long_rollout, play_fourteen_samples
from support.browser import screens, scrolls_sideways, tab_to
from support.episode_page import check_page
from support.episodes import HELLO, answering, calling, rewritten
from support.histories import say
from support.processes import run


def page_of(store):
    path = store.with_name("episode.html")
    assert run("inspect", store, "--html", path).returncode == 0
    return path


@pytest.fixture(scope="module")
def fourteen(folder, tokens, tmp_path_factory):
    store = tmp_path_factory.mktemp("fourteen") / "episodes.db"
    with long_rollout(folder, tokens, store) as rollout:
        play_fourteen_samples(rollout)
        assert len(rollout.samples()) == 14 and len(rollout.generations[0][0]) > 12_000
    return page_of(store)


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(13, 17, 23)")])
def test_it_works_with_a_keyboard_in_light_and_dark(visit, fourteen, scheme, background):
    page = visit(fourteen, scheme)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background
    check_page(page, turns=15)


def test_it_is_short_and_has_the_opening_once(visit, fourteen):
    page = visit(fourteen)
    tree = page.locator("nav").bounding_box()
    assert tree["y"] + tree["height"] < page.viewport_size["height"] and screens(page) < 12
    assert fourteen.read_text().count("keep shelf 200 tidy") == 1


def test_it_fits_a_narrow_window(visit, fourteen):
    assert not scrolls_sideways(visit(fourteen, viewport={"width": 400, "height": 800}))


@pytest.mark.parametrize(("turn", "whole"), [(1, RULES), (2, LISTING)], ids=["prompt", "result"])
def test_the_keyboard_unfolds_a_long_text(visit, fourteen, turn, whole):
    page = visit(fourteen)
    given = page.locator(f"#turn-{turn} .given")
    assert len(given.inner_text().splitlines()) < 15
    tab_to(page, given.locator("summary"))
    page.keyboard.press("Enter")
    shown = given.inner_text().replace("↵", "").splitlines()
    assert "".join(whole.splitlines()) in "".join(line for line in shown if "more characters" not in line)


def test_the_tree_leads_to_each_difference(visit, fourteen):
    def marked(place):
        return [page.locator(f"{place} {tag}").all_inner_texts() for tag in ("del", "ins")]

    page = visit(fourteen)
    page.get_by_role("link", name="resampled at message 4").click()
    assert marked(":target") == [["tidy"], ["a mess"]]
    page.get_by_role("link", name="history_changed at message 0").first.click()
    assert marked(":target") == [["00"], ["01"]]
    assert marked("#turn-2") == [["cd /shop && "], []]


def test_text_stays_text(visit, folder, tokens, tmp_path):
    text = "</div><script>alert(1)</script><img src=x onerror=alert(2)>\"'&amp;{{ 7 * 7 }}\x1b"
    with long_rollout(folder, tokens, tmp_path / "episodes.db") as rollout:
        rollout.put(group=text[:-1]).raise_for_status()
        rollout.turn(rewritten(rollout.turn(HELLO, calling("ls")), 1, arguments=text), answering("Done."))
        rollout.turn([say("user", text)], answering(text), headers={"x-tokenkeep-agent": "<img src=x>"})
        assert rollout.send(HELLO, tool_choice={"type": "function", "function": {"name": "<img>"}}).is_error
        rollout.finish(rewards={"<img src=y>": 1}).raise_for_status()
    page = visit(page_of(tmp_path / "episodes.db"))
    assert page.locator("script, img").count() == 0
    for place in "#why-1 .diff", "#turn-2 .diff", "#turn-3 .given", "#turn-3 .trained":
        assert text.replace("\x1b", r"\x1b") in page.locator(place).inner_text()
    assert text[:-1] in page.locator("h1 + p").inner_text() and "<img src=y>" in page.locator("h1 + p").inner_text()
    assert "<img src=x>" in page.locator("nav").inner_text() and "<img>" in page.locator(".errors").inner_text()
    assert page.locator(".trained [title^='ID ']").count() == sum(len(ids) for _, ids in rollout.generations)
