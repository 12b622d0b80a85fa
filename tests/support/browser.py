"""A real browser for tests: the chromium on the PATH, driven by Playwright.

Import the fixtures that a test file needs, or use `chromium()` and `watch()` directly.
"""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import pytest

LAPTOP = {"width": 1280, "height": 900}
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
        if address.scheme not in ("data", "blob") and address.hostname not in (None, "127.0.0.1"):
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
