import functools
import threading

import pytest

import evalkit as ek
from evalkit.display import server
from evalkit.display.views.router import Router
from tests.support.browser import PATIENCE_MS, settled


@pytest.fixture
def explore(page, ws, monkeypatch):
    """Opens the explorer as `evalkit view` serves it, from this process, which stays unconfined."""
    monkeypatch.setattr(server, "confine", lambda folders: None)
    page.set_default_timeout(PATIENCE_MS)
    servers = []

    def show(link="", of=ws, **options):
        router = Router.of(of, functools.partial(ek.Dataset, of), **options)
        servers.append(serving := server.Server(router))
        threading.Thread(target=serving.serve_forever, args=[0.02], daemon=True).start()
        page.goto(f"{serving.address}#{link}")
        return settled(page.locator(".ex-root"))

    yield show
    for serving in servers:
        serving.shutdown()
        serving.server_close()
