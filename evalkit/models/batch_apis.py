"""OpenAI's and Anthropic's batch APIs: their limits, and how a batch is made, found and read."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NamedTuple

from evalkit.core.errors import EndpointError, InputError
from evalkit.core.values import to_json
from evalkit.models.endpoint import Endpoint, Response, retry_after
from evalkit.models.model import Model
from evalkit.models.providers.provider import Json, error_message, is_transient_status

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 60
_ATTEMPTS = 9  # With their pauses, they outlast two minutes without a network.
_CLOCKS_DIFFER_SECONDS = 3600
_PAGE = 100
_ANTHROPIC_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}


class BatchRequestError(EndpointError):
    """A request about a batch failed.

    Attributes:
        response: The provider's answer, or why none came.
    """

    def __init__(self, model: Model, response: Response) -> None:
        try:
            said = error_message(json.loads(response.text)["error"])
        except (ValueError, LookupError, TypeError):
            said = response.text[:500]
        advice = {
            401: "Check the key.",
            404: "Check the base URL, or leave out batch=True if the server has no batch API.",
        }.get(response.status or 0, "The same call picks up any batch that has been sent.")
        super().__init__(
            f"Stopped, because the batch API for {model.name!r} at {model.endpoint} cannot be "
            f"used. {said}\n{advice}"
        )
        self.response = response


class BatchState(NamedTuple):
    """How far a batch is.

    Attributes:
        done: How many of its requests have ended.
        paths: Where its replies are.
        why_not: What to say of a request that it ends without a reply to.
        is_too_large: Whether it was turned away for the room that is left in the account's queue.
    """

    has_ended: bool
    done: int = 0
    paths: Sequence[str] = ()
    why_not: str = "The batch ended without a reply to this request."
    is_too_large: bool = False


class BatchApi:
    """One provider's batches of one model's requests to one path."""

    most_requests: ClassVar[int]
    most_bytes: ClassVar[int]
    _root: ClassVar[str]
    _cursor: ClassVar[str]

    def __init__(self, endpoint: Endpoint, path: str) -> None:
        self._endpoint = endpoint
        self._path = path

    async def prepare(self, requests: Mapping[str, Json]) -> tuple[Json, str]:
        """From requests by custom id: the body that creates a batch, and a mark to find it by."""
        raise NotImplementedError

    async def create(self, body: Json) -> str:
        """Start a batch, and return its id. It is tried once, as a failure may yet have made it."""
        return str((await self._object("POST", self._root, attempts=1, json=body))["id"])

    async def find(self, mark: str, since: float) -> list[str]:
        """The ids of the batches that may be one whose creation went unanswered."""
        found, params = [], dict[str, Any](limit=_PAGE)
        while True:
            page = await self._object("GET", self._root, params=params)
            found += [batch["id"] for batch in page["data"] if self._mark(batch) == mark]
            if not page.get("has_more") or not page["data"]:
                return found
            last = page["data"][-1]
            if _seconds(last["created_at"]) < since - _CLOCKS_DIFFER_SECONDS:
                return found
            params[self._cursor] = last["id"]

    async def state(self, batch_id: str) -> BatchState:
        """Ask how far a batch is."""
        try:
            return self._state(await self._object("GET", f"{self._root}/{batch_id}"))
        except BatchRequestError as error:
            if error.response.status != 404:
                raise
        return BatchState(True, why_not=f"The provider has no batch {batch_id} for this key.")

    async def replies(self, state: BatchState) -> AsyncIterator[tuple[str, Response]]:
        """Each custom id of a batch that has ended, with its reply."""
        for path in state.paths:
            try:
                text = await self._send("GET", path)
            except BatchRequestError as error:
                if error.response.status != 404:  # 404: the provider has deleted the replies.
                    raise
                continue
            for line in self._lines(text):
                status, body = self.read_result(line)
                text = error_message(body["error"]) if status is None else to_json(body)
                yield line["custom_id"], Response(status, text)

    @staticmethod
    def read_result(line: Json) -> tuple[int | None, Json]:
        """The status and body in a line of results. With no status, `error` says why none came."""
        raise NotImplementedError

    def _mark(self, batch: Json) -> str:
        raise NotImplementedError

    def _state(self, batch: Json) -> BatchState:
        raise NotImplementedError

    def _lines(self, text: str) -> Iterator[Json]:
        # Not `splitlines`, which would also split at the separators that JSON leaves in a text.
        return (self._parsed(line) for line in text.split("\n") if line.strip())

    def _parsed(self, text: str) -> Json:
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            failed = Response(None, f"Its answer is not a JSON object: {text[:200]!r}")
            raise BatchRequestError(self._endpoint.model, failed) from None

    async def _object(self, method: str, path: str, **parts: Any) -> Json:
        return self._parsed(await self._send(method, path, **parts))

    async def _send(self, method: str, path: str, attempts: int = _ATTEMPTS, **parts: Any) -> str:
        for attempt, pause in enumerate(pauses(2), 1):
            response = await self._endpoint.request(method, path, **parts)
            if response.status is not None and response.status < 300:
                break
            if attempt >= attempts or not is_transient_status(response.status or 500):
                raise BatchRequestError(self._endpoint.model, response)
            await asyncio.sleep(max(pause, retry_after(response.headers)))
        return response.text


class OpenAIBatchApi(BatchApi):
    """A file of requests goes in, and files of replies and errors come out."""

    most_requests = 50_000
    most_bytes = 200_000_000
    _root = "/batches"
    _cursor = "after"

    async def prepare(self, requests: Mapping[str, Json]) -> tuple[Json, str]:
        url = f"/v1{self._path}"
        lines = "".join(
            to_json({"custom_id": name, "method": "POST", "url": url, "body": request}) + "\n"
            for name, request in requests.items()
        )
        files = {"file": ("evalkit.jsonl", lines.encode(), "application/jsonl")}
        file = await self._object("POST", "/files", data={"purpose": "batch"}, files=files)
        body = {"input_file_id": file["id"], "endpoint": url, "completion_window": "24h"}
        return body, file["id"]

    def _mark(self, batch: Json) -> str:
        return str(batch["input_file_id"])

    def _state(self, batch: Json) -> BatchState:
        counts, status = batch.get("request_counts") or {}, batch["status"]
        errors = (batch.get("errors") or {}).get("data") or []
        files = filter(None, (batch.get("output_file_id"), batch.get("error_file_id")))
        return BatchState(
            has_ended=status in ("completed", "failed", "expired", "cancelled"),
            done=counts.get("completed", 0) + counts.get("failed", 0),
            paths=[f"/files/{file}/content" for file in files],
            why_not=" ".join(
                [f"The batch ended as {status}, with no reply to this request."]
                + [error_message(error) for error in errors[:1]]
            ),
            is_too_large=any(error.get("code") == "token_limit_exceeded" for error in errors),
        )

    @staticmethod
    def read_result(line: Json) -> tuple[int | None, Json]:
        response = line.get("response") or {}
        body = response.get("body") or {"error": line.get("error") or "The batch gave no reply."}
        return response.get("status_code"), body


class AnthropicBatchApi(BatchApi):
    """The requests go in the body that creates the batch."""

    most_requests = 100_000
    most_bytes = 256_000_000
    _root = "/v1/messages/batches"
    _cursor = "after_id"

    async def prepare(self, requests: Mapping[str, Json]) -> tuple[Json, str]:
        listed = [{"custom_id": name, "params": request} for name, request in requests.items()]
        return {"requests": listed}, str(len(listed))

    def _mark(self, batch: Json) -> str:
        # Its size is all that a batch shows of its requests before it ends.
        return str(sum(batch["request_counts"].values()))

    def _state(self, batch: Json) -> BatchState:
        counts = batch["request_counts"]
        return BatchState(
            has_ended=batch["processing_status"] == "ended",
            done=sum(counts.values()) - counts["processing"],
            # Not its `results_url`, which would take the key past a gateway to another host.
            paths=[] if batch.get("archived_at") else [f"{self._root}/{batch['id']}/results"],
        )

    @staticmethod
    def read_result(line: Json) -> tuple[int | None, Json]:
        result = line["result"]
        if result["type"] == "succeeded":
            return 200, result["message"]
        if failure := result.get("error"):
            error = failure.get("error") or failure
            status = _ANTHROPIC_STATUSES.get(error.get("type"), 500)
            return status, {"type": "error", "error": error}
        return None, {"error": f"The request was {result['type']}."}


def batch_api(model: Model) -> type[BatchApi]:
    """The batch API that serves a model."""
    if model.api.name == "anthropic":
        return AnthropicBatchApi
    if model.api.name in ("openai", "responses"):
        return OpenAIBatchApi
    raise InputError(
        f"batch=True knows the batch APIs of OpenAI and Anthropic, and {model.name!r} has "
        f"api={model.api.name!r}. Run it apart, without batch=."
    )


def pauses(growth: float) -> Iterator[float]:
    """Ever longer seconds to wait, without end."""
    pause = FIRST_PAUSE_SECONDS
    while True:
        yield pause
        pause = min(pause * growth, LONGEST_PAUSE_SECONDS)


def _seconds(time: float | str) -> float:
    return datetime.fromisoformat(time).timestamp() if isinstance(time, str) else time
