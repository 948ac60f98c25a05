"""What holds for the page of any episode."""

from .browser import faint_text, scrolls_sideways, tab_to

_BROKEN_LINKS = "links => links.filter(link => !document.getElementById(link.hash.slice(1))).map(link => link.href)"


def check_page(page, turns):
    """It can be read, and the keyboard leads from the tree to the last turn and back."""
    assert faint_text(page) == [] and not scrolls_sideways(page)
    assert page.locator("a").evaluate_all(_BROKEN_LINKS) == []
    links = page.locator("nav a[href^='#turn-']")
    assert sorted(map(int, links.all_inner_texts())) == list(range(1, turns + 1))

    tab_to(page, page.get_by_label(f"Turn {turns}", exact=True))
    page.keyboard.press("Enter")
    assert page.locator(":target h3").inner_text().startswith(f"Turn {turns} ")
    assert 0 <= page.locator(":target").bounding_box()["y"] < page.viewport_size["height"]
    tab_to(page, page.locator(":target").get_by_text("Back to the tree"), most=1)
    page.keyboard.press("Enter")
    assert page.locator("nav").bounding_box()["y"] > 0
