"""The explorer in a browser: a server for one person, on this machine alone.

Any page that the person has open can send requests to a local port, and so can the machine's other
users. So each request must hold the token, and must name this machine as its host and its origin.
The token is in the address and not in a cookie, since every port of a host gets its cookies.
"""

import json
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

from plotly.offline import get_plotlyjs

from evalkit.core.errors import InputError
from evalkit.core.values import to_json
from evalkit.display import web
from evalkit.display.views.router import Router
from evalkit.store.engine import confine

_MOST_REQUEST_BYTES = 1 << 20
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Server(ThreadingHTTPServer):
    """Serves the views of a router, once `serve_forever` is called.

    The page sends SQL, so making one confines every query of the process to the workspace.

    Attributes:
        address: What to open in a browser.
    """

    allow_reuse_address = False  # On Windows that would let another program take the port.

    def __init__(self, router: Router, port: int = 0) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another, or leave it out."
            ) from None
        store = router.scope.store
        confine([store.path, store.folder.pattern(""), str(store.state_dir)])
        title = f"evalkit: {store.path.rstrip('/').rpartition('/')[2]}"
        self.token = secrets.token_urlsafe(24)
        self.address = f"http://127.0.0.1:{self.server_port}/?token={self.token}"
        self.page = web.page(title, "<main></main>", [web.script("server")], served=True)
        self._router = router
        self._lock = threading.Lock()

    def answer(self, request: Any) -> Any:
        """The reply to a request. A page keeps its state in its address, so none is kept here."""
        with self._lock:
            first = self._router
            return Router(first.scope, first.defaults, first.view).answer(request)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 60

    def do_GET(self) -> None:
        self._route(
            {
                "/": lambda: self._send("text/html", self.server.page),
                "/plotly.js": lambda: self._send("text/javascript", get_plotlyjs()),
            }
        )

    def do_POST(self) -> None:
        self._route({"/ask": self._ask})

    def log_message(self, format: str, *args: Any) -> None:
        """Nothing is logged, since every address holds the token."""

    def _route(self, routes: dict[str, Callable[[], None]]) -> None:
        address, host = urlsplit(self.path), self.headers.get("Host", "")
        token = parse_qs(address.query).get("token", [""])[0]
        # The port is not checked, as a tunnel may reach this one from another.
        is_local = host.partition(":")[0] in ("127.0.0.1", "localhost")
        is_ours = self.headers.get("Origin") in (None, f"http://{host}")
        if not (
            is_local
            and is_ours
            and secrets.compare_digest(token.encode(), self.server.token.encode())
        ):
            advice = "Open the whole address that `evalkit view` printed, with its token."
            self._send("text/plain", advice, HTTPStatus.FORBIDDEN)
        elif address.path not in routes:
            self._send("text/plain", "There is nothing here.", HTTPStatus.NOT_FOUND)
        else:
            routes[address.path]()

    def _ask(self) -> None:
        try:
            size = int(self.headers.get("Content-Length", ""))
            request = json.loads(self.rfile.read(size)) if 0 < size < _MOST_REQUEST_BYTES else None
        except (ValueError, RecursionError):
            request = None
        if isinstance(request, dict) and "action" in request:
            self._send("application/json", to_json(self.server.answer(request)))
        else:
            problem = to_json(
                {"error": "A request is a JSON object of under 1 MiB, with an action."}
            )
            self._send("application/json", problem, HTTPStatus.BAD_REQUEST)

    def _send(self, kind: str, text: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        body = text.encode()
        self.send_response(status)
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | own).items():
            self.send_header(name, value)
        with suppress(ConnectionError):  # The page was closed or reloaded meanwhile.
            self.end_headers()
            self.wfile.write(body)
