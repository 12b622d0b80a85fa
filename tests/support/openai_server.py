"""A server of OpenAI's, Anthropic's and Google's APIs on loopback, whose answers a test scripts.

    with OpenAIServer(lambda request: request.text.upper()) as server:
        server.client().chat.completions.create(model="gpt-4o-mini", messages=[...])

A script returns text, a dict (sent as JSON text), an `Answer`, a `Fault`, a `Raw` response, or
None for the default answer. For an embeddings request it returns a list of vectors.
"""

import contextlib
import json
import re
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from evalkit import Model
from tests.support import openai_replies as replies
from tests.support import other_replies
from tests.support.openai_replies import Answer

__all__ = ["Answer", "Fault", "OpenAIServer", "Raw", "Request"]

_REPLIES = {
    "/completions": (replies.chat, replies.chat_events),
    "/responses": (replies.response, replies.response_events),
    "/messages": (other_replies.anthropic, other_replies.anthropic_events),
    "enerateContent": (other_replies.gemini, other_replies.gemini_events),
}


@dataclass
class Request:
    number: int  # From 1, in order of arrival.
    method: str
    path: str
    headers: dict  # With lower-case names.
    body: dict
    time: float = field(default_factory=time.monotonic)

    @property
    def model(self):
        in_path = re.search(r"/models/(.+):", self.path)
        return in_path[1] if in_path else self.body.get("model")

    @property
    def messages(self):
        given = self.body.get("messages", self.body.get("input", []))
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @property
    def text(self):
        """The last user message."""
        return next(reversed(self._contents("user")), "")

    @property
    def system(self):
        return "\n".join(self._contents("system"))

    def _contents(self, role):
        turns = [turn for turn in self.messages if isinstance(turn, dict)]
        return [replies.as_text(turn["content"]) for turn in turns if turn.get("role") == role]


@dataclass
class Fault:
    """An HTTP error. `Fault.DROP` closes the connection without a reply."""

    status: int | None
    message: str = "The test server was told to fail."
    code: str | None = None
    retry_after: float | str | None = None
    delay: float = 0


Fault.DROP = Fault(None)


@dataclass
class Raw:
    """A response exactly as given."""

    body: str | bytes
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "application/json"})


class OpenAIServer:
    """Serves chat, Responses and embeddings, streamed or not.

    Attributes:
        requests: Every request so far.
        peak: The most requests that were being answered at once.
    """

    def __init__(self, script=None, api_key=None):
        self.script = script
        self.api_key = api_key
        self.requests = []
        self.peak = 0
        self._in_flight = 0
        self._lock = threading.Lock()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.root = f"http://127.0.0.1:{self._http.server_port}"
        self.url = f"{self.root}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.closed = True
        self._http.shutdown()
        self._http.server_close()

    def model(self, name="gpt-4o-mini", **options):
        url = self.root if options.get("api") in ("anthropic", "gemini") else self.url
        return Model(name, **{"base_url": url, "api_key": self._key, **options})

    def client(self, **options):
        from openai import OpenAI

        return OpenAI(**{"base_url": self.url, "api_key": self._key, **options})

    def async_client(self, **options):
        from openai import AsyncOpenAI

        return AsyncOpenAI(**{"base_url": self.url, "api_key": self._key, **options})

    @property
    def _key(self):
        return self.api_key or "test-key"

    def _decide(self, method, path, headers, body):
        with self._lock:
            request = Request(len(self.requests) + 1, method, path, headers, body)
            self.requests.append(request)
            self._in_flight += 1
            self.peak = max(self.peak, self._in_flight)
        try:
            key = headers.get("api-key") or headers.get("authorization", "").removeprefix("Bearer ")
            if self.api_key and key != self.api_key:
                return request, Fault(401, f"Incorrect API key provided: {key}", "invalid_api_key")
            outcome = self.script(request) if self.script else None
            time.sleep(getattr(outcome, "delay", 0))
            return request, outcome
        finally:
            with self._lock:
                self._in_flight -= 1


class _Server(ThreadingHTTPServer):
    request_queue_size = 512
    closed = False

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.server.closed:
            self.close_connection = True
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = {}
        with contextlib.suppress(ValueError):
            body = json.loads(content)
        request, outcome = self.server.owner._decide(self.command, self.path, headers, body)
        if isinstance(outcome, Raw):
            self._send(outcome)
        elif isinstance(outcome, Fault):
            self._fail(outcome)
        elif re.search(r"/embeddings\b", self.path):
            self._send(Raw(json.dumps(replies.embeddings(request, outcome))))
        elif re.search(r"/(completions|responses|messages)\b|enerateContent", self.path):
            self._answer(request, replies.complete(request, outcome))
        else:
            self._fail(Fault(404, f"Nothing is served at {self.path}."))

    do_GET = do_POST

    def log_message(self, *_):
        pass

    def _answer(self, request, answer):
        whole, events = next(forms for end, forms in _REPLIES.items() if end in self.path)
        if not (request.body.get("stream") or ":stream" in self.path):
            self._send(Raw(json.dumps(whole(request, answer))))
            return
        self._start(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for event in events(request, answer)[: answer.cut_after]:
            name = f"event: {event['type']}\n" if "/messages" in self.path else ""
            data = f"{name}data: {replies.as_text(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
            time.sleep(answer.gap)
        self.wfile.write(b"0\r\n\r\n")

    def _fail(self, fault):
        if fault.status is None:
            self.close_connection = True
            return
        raw = Raw(
            json.dumps({"error": {"message": fault.message, "code": fault.code}}), fault.status
        )
        if fault.retry_after is not None:
            raw.headers["retry-after"] = str(fault.retry_after)
        self._send(raw)

    def _send(self, raw):
        content = raw.body.encode() if isinstance(raw.body, str) else raw.body
        self._start(raw.status, {**raw.headers, "content-length": str(len(content))})
        self.wfile.write(content)

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
