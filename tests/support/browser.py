"""A real Chromium, driven by Playwright, for the pages that `--html` writes.

    def test_a_page(visit):
        page = visit(path, scheme="dark")  # Playwright's Page, in a window of SCREEN's size
        assert faint_text(page) == []

A test that uses `visit` also fails if a page fetched anything, opened a dialog, or logged an error, as a breach of its
content security policy does. Without `chromium` on PATH the test is skipped, or fails if REQUIRE_BROWSER is set.
"""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

SCREEN = {"width": 1280, "height": 800}

# Beside Playwright's own flags, which turn off the background services. No host name resolves.
_FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]

_FAINT_TEXT = """() => {
    const channels = colour => { const [r, g, b, a = 1] = colour.match(/[\\d.]+/g).map(Number); return [r, g, b, a]; };
    const behind = element => {
        if (!element) return [255, 255, 255];
        const [r, g, b, a] = channels(getComputedStyle(element).backgroundColor);
        const under = a < 1 ? behind(element.parentElement) : [0, 0, 0];
        return [r, g, b].map((value, i) => a * value + (1 - a) * under[i]);
    };
    const linear = value => (value /= 255) <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
    const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
    const faint = new Set();
    for (const element of document.body.querySelectorAll("*")) {
        if (![...element.childNodes].some(node => node.nodeType == Node.TEXT_NODE && node.data.trim())) continue;
        const style = getComputedStyle(element);
        const ink = luminance(channels(element instanceof SVGElement ? style.fill : style.color));
        const paper = luminance(behind(element));
        if (Math.max(ink / paper, paper / ink) < 4.5) faint.add(element.cloneNode().outerHTML);
    }
    return [...faint];
}"""


@pytest.fixture(scope="module")  # while Playwright runs, no other event loop can run in this thread
def chromium():
    program = shutil.which("chromium")
    if program is None:
        (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)("there is no chromium on PATH")
    has_sandbox = os.geteuid() != 0  # Chromium's does not start for root
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_FLAGS, chromium_sandbox=has_sandbox) as browser,
    ):
        yield browser


@pytest.fixture
def visit(chromium):
    """Opens an HTML file. `window` takes the options of Playwright's `new_page`, such as another `viewport`."""
    pages, faults = [], []

    def visit(path, scheme="light", **window):
        address = path.resolve().as_uri()
        page = chromium.new_page(**{"viewport": SCREEN, "color_scheme": scheme, "offline": True} | window)
        pages.append(page)
        page.on("request", lambda request: request.url == address or faults.append(f"fetched {request.url}"))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("dialog", lambda dialog: (faults.append(f"opened the dialog {dialog.message}"), dialog.dismiss()))
        page.goto(address)
        return page

    yield visit
    for page in pages:
        page.close()
    assert faults == []


def screens(page):
    """How many windows high the page is."""
    return page.evaluate("document.documentElement.scrollHeight / innerHeight")


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def faint_text(page):
    """The opening tags of the elements whose text has less than WCAG's contrast of 4.5 with what is behind it."""
    return page.evaluate(_FAINT_TEXT)


def tab_to(page, element, most=200):
    """Presses Tab until this locator's element has the focus, and checks that the focus can be seen."""
    for _ in range(most):
        page.keyboard.press("Tab")
        if element.evaluate("element => element == document.activeElement"):
            assert element.evaluate("element => getComputedStyle(element).outlineStyle") == "solid"
            return
    raise AssertionError(f"{most} presses of Tab did not reach {element}")
