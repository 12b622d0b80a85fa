"""A real browser for tests: the chromium on the PATH, driven by Playwright.

Import the fixtures that a test file needs, or use `chromium()` and `watch()` directly.
"""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import pytest

LAPTOP = {"width": 1280, "height": 900}
PATIENCE_MS = 120_000
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@dataclass
class Watch:
    """What a page did that it should not have."""

    outside: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    dialogs: list[str] = field(default_factory=list)


def chromium_path():
    """The browser's executable. Skips the test where there is none."""
    found = shutil.which("chromium") or shutil.which("chromium-browser")
    if not found:
        pytest.skip("chromium is not on the PATH")
    return found


@contextmanager
def chromium():
    """A headless browser that can reach nothing but files and 127.0.0.1."""
    executable = chromium_path()
    sync_api = pytest.importorskip("playwright.sync_api")
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def watch(page):
    """Record the page's requests to other machines, its script errors and its dialogs."""
    seen = Watch()

    def note(request):
        address = urlsplit(request.url)
        own = ("data", "blob", "chrome", "chrome-extension")  # The last two are its PDF viewer.
        if address.scheme not in own and address.hostname not in (None, "127.0.0.1"):
            seen.outside.append(request.url)

    def dismiss(dialog):
        seen.dialogs.append(dialog.message)
        dialog.dismiss()

    page.on("request", note)
    page.on("websocket", note)
    page.on("pageerror", lambda error: seen.errors.append(str(error)))
    page.on("dialog", dismiss)
    return seen


# Not for the whole session: Playwright keeps an event loop running in this thread while it is
# open, which would break every later test that calls asyncio.run().
@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A page at laptop width. The test fails if it calls out, throws or opens a dialog."""
    context = browser.new_context(viewport=LAPTOP)
    opened = context.new_page()
    seen = watch(opened)
    yield opened
    context.close()
    assert seen == Watch()


def settled(root):
    """An explorer or a report, once it has drawn all that it was asked to."""
    expect = pytest.importorskip("playwright.sync_api").expect
    expect(root).to_have_attribute("aria-busy", "false", timeout=PATIENCE_MS)
    return root


def press(root, name, role="button"):
    root.get_by_role(role, name=name, exact=True).first.click()
    return settled(root)


def click_mark(root, mark):
    """Click something in a chart. Plotly takes clicks on a layer above it, once it has hovered."""
    mark.scroll_into_view_if_needed()
    box = mark.bounding_box()
    centre = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    root.page.mouse.move(*centre, steps=2)
    root.locator(".hovertext").wait_for(timeout=PATIENCE_MS)
    root.page.mouse.click(*centre)
    return settled(root)


def out_of_sight(root, selector):
    """The texts of those elements that reach past either side of what holds them."""
    return root.locator(selector).evaluate_all(
        """(elements) => elements.filter((element) => {
            if (!element.checkVisibility()) return false;
            const holder = element.closest(".ex-chart, .ex-list, .ex-root");
            const [own, room] = [element, holder].map((one) => one.getBoundingClientRect());
            return own.left < room.left - 1 || own.right > Math.min(room.right, innerWidth) + 1;
        }).map((element) => element.textContent)"""
    )
