"""The page of a run."""

import json
from collections import defaultdict
from statistics import mean

import pytest
from benchmarks.runs.filling import fill

from support.browser import faint_text, screens, scrolls_sideways, tab_to
from support.engine import Script
from support.episodes import HELLO, Rollout, answering
from support.frontend import in_this_process
from support.histories import say
from support.processes import run
from support.stores import sql

MARKUP = "</svg></title>\"'><img src=x onerror=alert(1)>\x9b"


@pytest.fixture(scope="module")
def large_store(tmp_path_factory):
    store = tmp_path_factory.mktemp("run") / "episodes.db"
    fill(str(store), 10_000, tokens=2)
    yield store
    store.unlink()


@pytest.fixture(scope="module")
def run_page(large_store):
    path = large_store.with_name("run.html")
    run("episodes", large_store, "--html", path).check_returncode()
    return path


def figures(plot):
    """The label, the count of episodes and the mean, for each point."""
    rows = plot.locator("tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    )
    return [(label, int(count), float(value.replace(",", ""))) for label, count, value, *_ in rows[1:]]


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(13, 17, 23)")])
def test_ten_thousand_episodes_make_a_short_page_in_light_and_dark(visit, run_page, scheme, background):
    page = visit(run_page, scheme)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background
    assert page.locator("h1").inner_text().startswith("10,000 episodes in")
    assert faint_text(page) == [] and not scrolls_sideways(page)
    assert screens(page) < 3 and run_page.stat().st_size < 100_000


def test_it_fits_a_phone(visit, run_page):
    assert not scrolls_sideways(visit(run_page, viewport={"width": 375, "height": 700}))


def test_the_plots_have_the_figures_of_the_store(visit, run_page, large_store):
    plots = visit(run_page).locator("figure")
    assert plots.locator("figcaption").all_inner_texts() == [
        f"{measure} by {axis}"
        for measure in ("Reward", "Trained tokens")
        for axis in ("start time (UTC)", "weight version")
    ]
    rewards, tokens, versions = [], [], defaultdict(list)
    first_outcome = "(SELECT outcome FROM turns WHERE episode = episodes.key ORDER BY key LIMIT 1)"
    for reward, sampled, outcome in sql(large_store, f"SELECT reward, sampled_tokens, {first_outcome} FROM episodes"):
        tokens.append(sampled)
        if reward is not None:
            rewards.append(reward)
            versions[json.loads(outcome)["weight_versions"][0][0]].append(reward)

    for plot, values in zip(plots.all(), (rewards, rewards, tokens, tokens), strict=True):
        points = figures(plot)
        assert sum(count for _, count, _ in points) == len(values)
        assert sum(count * value for _, count, value in points) == pytest.approx(sum(values), rel=1e-3)
        circles = plot.locator("circle").evaluate_all("all => all.map(each => each.getBoundingClientRect().y)")
        heights = [y for _, y in sorted(zip((value for *_, value in points), circles, strict=True))]
        assert heights == sorted(heights, reverse=True) and heights[0] > heights[-1]
    assert figures(plots.nth(1)) == [
        (version, len(own), pytest.approx(mean(own), rel=1e-3)) for version, own in versions.items()
    ]


def test_the_keyboard_opens_a_plots_figures_and_an_episode(visit, run_page):
    page = visit(run_page)
    for folded in page.locator("figure details").first, page.locator(".list details").first:
        inside = folded.locator("table, dl")
        assert not inside.is_visible()
        tab_to(page, folded.locator("summary"))
        page.keyboard.press("Enter")
        assert inside.is_visible()
    assert page.locator("dd").first.bounding_box()["width"] > 600 and not scrolls_sideways(page)


def test_filters_choose_what_the_page_has(visit, large_store, tmp_path):
    run("episodes", large_store, "--group", "task-3", "--html", tmp_path / "page.html").check_returncode()
    page = visit(tmp_path / "page.html")
    assert page.locator("h1").inner_text().startswith("8 of 10,000 episodes")
    assert page.locator(".list summary").count() == 8
    assert sum(count for _, count, _ in figures(page.locator("figure").first)) == 8


def test_text_stays_text_on_the_page_and_in_the_terminal(visit, engine, tokens, tmp_path):
    store = tmp_path / "<img src=x>.db"
    with in_this_process(engine, store) as (http, _):
        rollout = Rollout(http, engine, tokens)
        rollout.put(group=MARKUP, metadata={"note": MARKUP}).raise_for_status()
        engine.play(Script(tokens(answering("Hi.")), version="<img src=x>\x9b"))
        rollout.send(HELLO).raise_for_status()
        assert rollout.send([say("user", [{"type": MARKUP}])]).status_code == 400
        rollout.finish(reward=1, rewards={MARKUP: 1}).raise_for_status()
    shown = run("episodes", store).stdout
    assert "only <img src=x>\\x9b" in shown and "\x9b" not in shown + run("episodes", store, "--json").stdout

    run("episodes", store, "--html", tmp_path / "page.html").check_returncode()
    page = visit(tmp_path / "page.html")
    page.locator(".list summary").click()
    details = dict(zip(page.locator("dt").all_inner_texts(), page.locator("dd").all_inner_texts(), strict=True))
    assert {topic for topic, text in details.items() if "<img src=x" in text} == {
        *("Group", "Named rewards", "Versions", "Metadata", "Error")
    }
    assert page.locator("img, script").count() == 0 and "\x9b" not in page.content() and "<img" in page.title()
