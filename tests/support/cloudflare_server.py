"""A loopback server that behaves as Cloudflare documents AI Gateway's logs and datasets."""

import json
import operator
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

TOKEN = "a-token"
ROOT = "/accounts/acme/ai-gateway/gateways/shop/"
TESTS = {"eq": operator.eq, "gt": operator.gt, "lt": operator.lt}


def gateway_log(number, millisecond=None, **fields):
    """A made-up row of the list of logs."""
    at = datetime(2026, 3, 1, tzinfo=UTC) + timedelta(
        milliseconds=number * 1000 if millisecond is None else millisecond
    )
    return {
        "id": f"log{number:05}",
        "created_at": at.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "provider": "openai",
        "model": "demo-1",
        "path": "chat/completions",
        "duration": 800 + number,
        "success": True,
        "cached": False,
        "tokens_in": 14,
        "tokens_out": 4,
        "cost": 0.000022,
        "metadata": '{"team":"shop"}',
    } | fields


class CloudflareServer(ThreadingHTTPServer):
    """`before(number)` runs before each request, and may return a status to answer with."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.logs, self.datasets, self.feedback, self.bodies = [], [], {}, {}
        self.requests = []
        self.before = lambda number: None
        self.ignores_filters = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, query):
        if path in self.bodies:
            return 200, self.bodies[path]
        if found := [log for log in self.logs if path == f"logs/{log['id']}"]:
            return 200, {"success": True, "result": found[0]}
        if path not in ("logs", "datasets"):
            return 404, None
        size, page = int(query.get("per_page", 20)), int(query.get("page", 1))
        if size > 50:
            return 400, None
        rows = self.listed(query) if path == "logs" else self.datasets
        result = rows[(page - 1) * size : page * size]
        return 200, {"success": True, "result": result, "result_info": {"total_count": len(rows)}}

    def listed(self, query):
        def meets(log, key, operator, value):
            actual = self.feedback.get(log["id"]) if key == "feedback" else log[key]
            return self.ignores_filters or TESTS[operator](actual, value[0])

        filters = json.loads(query.get("filters", "[]"))
        rows = [log for log in self.logs if all(meets(log, **one) for one in filters)]
        descending = query.get("order_by_direction") != "asc"
        return sorted(rows, key=lambda log: log["created_at"], reverse=descending)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path, query = url.path.removeprefix(ROOT), dict(parse_qsl(url.query))
        self.server.requests.append((path, query))
        status, body = self.server.before(len(self.server.requests)), None
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status = 401
        elif not status:
            status, body = self.server.answer(path, query)
        text = json.dumps(body or {"success": False, "errors": [{"message": "Refused"}]}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass
