"""OpenAI's and Anthropic's batch APIs on loopback, with the limits and shapes that they document.

A script answers each request of a batch as it does for `OpenAIServer`, or returns `EXPIRED`.
"""

import json
import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email import policy
from email.parser import BytesParser
from urllib.parse import parse_qsl, urlsplit

from tests.support import openai_replies, other_replies
from tests.support.openai_server import Fault, OpenAIServer, Raw, Request, _Handler

EXPIRED = object()
_BODIES = {
    "/v1/chat/completions": openai_replies.chat,
    "/v1/responses": openai_replies.response,
    "/v1/messages": other_replies.anthropic,
}
_STEPS = [
    ("POST", r"/v1/files", "upload"),
    ("GET", r"/v1/files/([^/]+)/content", "download"),
    ("GET", r"/v1/messages/batches/([^/]+)/results", "download"),
    ("POST", r"/v1(?:/messages)?/batches", "create"),
    ("GET", r"/v1(?:/messages)?/batches", "list"),
    ("GET", r"/v1(?:/messages)?/batches/([^/]+)", "poll"),
]


@dataclass
class Batch:
    id: str
    path: str
    requests: dict  # Their bodies, by custom id.
    file: str | None
    polls: int = 0
    failure: str | None = None
    created_at: int = field(default_factory=lambda: int(time.time()))


class BatchServer(OpenAIServer):
    """A batch ends when it is polled for the second time.

    Attributes:
        before, after: Called with a step's name before it takes effect, and before its answer is
            sent. A `Fault` that one returns is the answer.
        queue_limit: An OpenAI batch with more requests fails, as it does for its tokens.
    """

    def __init__(self, script=None):
        super().__init__(script)
        self._http.RequestHandlerClass = _BatchHandler
        self.batches, self.files = {}, {}
        self.before = self.after = lambda step: None
        self.queue_limit, self.page = 50_000, 100

    @property
    def sizes(self):
        return [len(batch.requests) for batch in self.batches.values()]

    def upload(self, call):
        head = f"content-type: {call.headers['content-type']}\r\n\r\n".encode()
        form = BytesParser(policy=policy.HTTP).parsebytes(head + call.content)
        parts = {p.get_param("name", header="content-disposition"): p for p in form.iter_parts()}
        assert parts["purpose"].get_content() == "batch"
        assert parts["file"].get_filename().endswith(".jsonl")
        name, content = f"file-{len(self.files)}", parts["file"].get_payload(decode=True)
        self.files[name] = content
        known = {"id": name, "object": "file", "purpose": "batch", "status": "processed"}
        return known | {"bytes": len(content), "created_at": 1, "filename": "input.jsonl"}

    def create(self, call):
        body = json.loads(call.content)
        if "/messages" in call.path:
            assert call.headers["anthropic-version"]
            assert call.headers["x-api-key"] or call.headers["authorization"]
            path, file, lines, key = "/v1/messages", None, body["requests"], "params"
            assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", line["custom_id"]) for line in lines)
        else:
            path, file, key = body["endpoint"], body["input_file_id"], "body"
            lines = [json.loads(line) for line in self.files[file].splitlines()]
            assert body["completion_window"] == "24h"
            assert {(line["method"], line["url"]) for line in lines} == {("POST", path)}
            assert len({line["body"]["model"] for line in lines}) == 1
        requests = {line["custom_id"]: line[key] for line in lines}
        assert len(requests) == len(lines)
        batch = Batch(f"batch_{len(self.batches)}", path, requests, file)
        batch.failure = "token_limit_exceeded" if file and len(lines) > self.queue_limit else None
        self.batches[batch.id] = batch
        return self._describe(batch)

    def list(self, call):
        names = [*reversed(self.batches)]
        after = call.query.get("after_id" if "/messages" in call.path else "after")
        names = names[names.index(after) + 1 :] if after else names
        data = [self._describe(self.batches[name]) for name in names[: self.page]]
        ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
        return {"object": "list", "data": data, "has_more": len(names) > self.page, **ends}

    def poll(self, call, name):
        if (batch := self.batches.get(name)) is None:
            return Fault(404, "No such batch.")
        batch.polls += 1
        if batch.polls == 2 and not batch.failure:
            self._run(batch)
        return self._describe(batch)

    def download(self, call, name):
        return Raw(self.files[name], headers={"content-type": "application/octet-stream"})

    def _run(self, batch):
        for name, body in reversed(batch.requests.items()):  # Replies come in any order.
            request = Request(0, "POST", batch.path, {}, body)
            outcome = self.script(request) if self.script else None
            if batch.path == "/v1/embeddings":
                outcome = openai_replies.embeddings(request, outcome)
            elif not (outcome is EXPIRED or isinstance(outcome, Fault)):
                outcome = _BODIES[batch.path](request, openai_replies.complete(request, outcome))
            line = _openai_line(outcome) if batch.file else _anthropic_line(outcome)
            file = f"{batch.id}-errors" if batch.file and type(outcome) is not dict else batch.id
            text = json.dumps({"custom_id": name, **line}, ensure_ascii=False) + "\n"
            self.files[file] = self.files.get(file, b"") + text.encode()

    def _describe(self, batch):
        ended, size = batch.polls >= 2, len(batch.requests)
        if batch.file is None:
            counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
            url = f"{self.url}/messages/batches/{batch.id}/results"
            return {
                "id": batch.id,
                "type": "message_batch",
                "processing_status": "ended" if ended else "in_progress",
                "request_counts": counts | {"succeeded" if ended else "processing": size},
                "created_at": datetime.fromtimestamp(batch.created_at, UTC).isoformat(),
                "expires_at": datetime.fromtimestamp(batch.created_at + 86400, UTC).isoformat(),
                "results_url": url if ended else None,
            }
        files = {"output_file_id": batch.id, "error_file_id": f"{batch.id}-errors"}
        errors = {"object": "list", "data": [{"code": batch.failure, "message": "It is refused."}]}
        return {
            "id": batch.id,
            "object": "batch",
            "endpoint": batch.path,
            "input_file_id": batch.file,
            "completion_window": "24h",
            "created_at": batch.created_at,
            "status": "in_progress" if not ended else "failed" if batch.failure else "completed",
            "errors": errors if ended and batch.failure else None,
            "request_counts": {"total": size, "completed": size * ended, "failed": 0},
            **{key: name if name in self.files else None for key, name in files.items()},
        }


def _openai_line(outcome):
    if outcome is EXPIRED:
        return {"response": None, "error": {"code": "batch_expired", "message": "Out of time."}}
    status = 200
    if isinstance(outcome, Fault):
        status, outcome = outcome.status, {"error": {"message": outcome.message}}
    return {"response": {"status_code": status, "request_id": "r", "body": outcome}, "error": None}


def _anthropic_line(outcome):
    if outcome is EXPIRED:
        return {"result": {"type": "expired"}}
    if isinstance(outcome, Fault):
        kind = "invalid_request_error" if outcome.status == 400 else "api_error"
        error = {"type": "error", "error": {"type": kind, "message": outcome.message}}
        return {"result": {"type": "errored", "error": error}}
    return {"result": {"type": "succeeded", "message": outcome}}


class _BatchHandler(_Handler):
    def do_POST(self):
        server, url = self.server.owner, urlsplit(self.path)
        for method, pattern, step in _STEPS:
            if method == self.command and (found := re.fullmatch(pattern, url.path)):
                self.content = self.rfile.read(int(self.headers.get("content-length", 0)))
                self.query = dict(parse_qsl(url.query))
                if not (answer := server.before(step)):
                    with server._lock:
                        answer = getattr(server, step)(self, *found.groups())
                    answer = server.after(step) or answer
                if isinstance(answer, Fault):
                    return self._fail(answer)
                return self._send(answer if isinstance(answer, Raw) else Raw(json.dumps(answer)))
        return super().do_POST()

    do_GET = do_POST
