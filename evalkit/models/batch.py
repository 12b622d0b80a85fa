"""Sending calls through a batch API: gathering them, submitting each once, and waiting.

A call is admitted, logged and cached as any other, and only its sending differs. Each batch is in
the journal before it is submitted, and stays there until the work that needs it has finished. So
the same work, started again, finds its requests there and fetches their replies.
"""

import asyncio
import contextlib
import hashlib
import os
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from evalkit.core.errors import CallError
from evalkit.models.batch_apis import BatchRequestError, BatchState, batch_api, pauses
from evalkit.models.call import Call
from evalkit.models.endpoint import Endpoint, Response, retry_after
from evalkit.models.providers.provider import Exchange, is_transient_status
from evalkit.store.batch_journal import BatchJournal, RequestKey, SentBatch
from evalkit.store.selection import Selection
from evalkit.store.store import Store

MOST_WAITING = 100_000  # The results or scores that wait for batches at once.
GATHER_SECONDS = 0.25  # A batch goes once no call has joined it for so long.
_ENVELOPE_BYTES = 150  # What a batch adds to each request, at most.
_FAILED_SUBMISSIONS = 8
_HANDED_OUT_AT_ONCE = 200
# A request that got one of these would get it again. Any other failure may pass.
_REFUSED = (400, 422)
_CUSTOM_IDS = "select metadata ->> 'custom_id' from rows"


class _Delivery(NamedTuple):
    """A reply, the metadata of its log, and whether an earlier process has logged it."""

    response: Response
    metadata: Mapping[str, str] = {}
    is_logged: bool = False


@dataclass(frozen=True)
class _Waiting:
    call: Call
    reply: "asyncio.Future[_Delivery]"


class Batches:
    """The batches of one run, or of one scoring of rows.

    Attributes:
        show: Is given `status` whenever that changes.
    """

    def __init__(self, store: Store) -> None:
        self.show: Callable[[str], None] = lambda status: None
        self._store = store
        self._journal = BatchJournal(store)
        self._queues: dict[tuple[Endpoint, str], _Queue] = {}
        self._asked: Counter[bytes] = Counter()
        self._has_stopped = False

    async def ask(self, call: Call, endpoint: Endpoint, path: str) -> Exchange:
        """Take a call from admission to its log, by way of the cache or a batch.

        Raises:
            CallError: This request failed, or its batch expired.
            StopError: No further call should be made.
        """
        digest = hashlib.sha256(call.key + call.route.label.encode()).digest()[:20]
        self._asked.setdefault(digest, 0)
        for pending in call.admission():
            await asyncio.wrap_future(pending)
        if call.hit:
            return call.hit.exchange
        if self._has_stopped:  # A plain function's thread goes on after an interrupt.
            raise asyncio.CancelledError
        if (endpoint, path) not in self._queues:
            self._queues[endpoint, path] = _Queue(
                self._store, self._journal, endpoint, path, lambda: self.show(self.status())
            )
        key = digest, self._asked[digest]
        self._asked[digest] += 1
        response, metadata, is_logged = await self._queues[endpoint, path].add(key, call)

        call.sending()
        call.columns = {"metadata": metadata}
        if response.status is None:
            exchange = call.no_reply(response.text)
        else:
            exchange = call.read(response.text, response.status)
        if exchange.error is None and not exchange.has_answer:
            exchange.error = f"The reply holds no answer: {response.text[:500]}"
        call.finish(exchange, response.text, None, is_logged=is_logged)
        if exchange.error is not None:
            raise CallError(exchange.error, response.status, response.status not in _REFUSED)
        return exchange

    def status(self) -> str:
        """How far the batches under way are; empty if there are none."""
        counts = [queue.progress for queue in list(self._queues.values()) if queue.progress]
        done, total = (sum(count[place] for count in counts) for place in (0, 1))
        return f"in batches {done:,}/{total:,}" * bool(total)

    def finish(self) -> None:
        """Note that the work is stored. Doing it again then sends whatever the cache lacks."""
        self._journal.forget_all(self._asked)
        self._journal.close()
        self._asked.clear()
        self.show = lambda status: None

    def stop(self, error: BaseException) -> None:
        """Stop waiting. The batches go on at the provider, for the same work to pick up."""
        self._has_stopped = True
        if self.status():
            _say("The batches go on at the provider. The same call picks them up.")
        for queue in list(self._queues.values()):
            queue.cancel()
            # A refusal may be what stopped the work, as for lack of credit, and may be mended.
            if not isinstance(error, KeyboardInterrupt):
                self._journal.forget(queue.refused)
        self._journal.close()


def _say(message: str) -> None:
    from tqdm import tqdm

    tqdm.write(message, sys.stderr)  # Unlike `print`, it starts on a line that holds no bar.


class _Queue:
    """The calls to one model, which go a batch at a time, since its account's queue is limited.

    Attributes:
        progress: How many requests of the batch under way have ended, and how many it has.
        refused: The requests that the provider found fault with.
    """

    def __init__(
        self,
        store: Store,
        journal: BatchJournal,
        endpoint: Endpoint,
        path: str,
        on_progress: Callable[[], None],
    ) -> None:
        self.progress: tuple[int, int] | None = None
        self.refused: list[RequestKey] = []
        self._store = store
        self._journal = journal
        self._model = endpoint.model
        self._api = batch_api(endpoint.model)(endpoint, path)
        self._on_progress = on_progress
        self._waiting: dict[RequestKey, _Waiting] = {}
        self._task: asyncio.Task[None] | None = None
        self._most_requests = self._api.most_requests
        self._own: set[str] = set()  # The tokens of the batches that it submitted itself.
        self._fetched: dict[str, dict[str, _Delivery]] = {}
        self._failures = 0
        self._pauses = pauses(2)

    def add(self, key: RequestKey, call: Call) -> "asyncio.Future[_Delivery]":
        """The reply to come."""
        self._waiting[key] = waiting = _Waiting(call, asyncio.get_running_loop().create_future())
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())
        return waiting.reply

    def cancel(self) -> None:
        """Stop, from any thread."""
        if self._task:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def _work(self) -> None:
        try:
            while await self._gather():
                async with self._exclusive():
                    sent = self._journal.locate(self._waiting)
                    if not sent:
                        await self._submit()
                        sent = self._journal.locate(self._waiting)
                if sent:
                    batch, _ = next(iter(sent.values()))
                    places = {key: n for key, (its, n) in sent.items() if its.token == batch.token}
                    await self._collect(batch, places)
        except Exception as error:
            for waiting in self._waiting.values():
                if not waiting.reply.done():
                    waiting.reply.set_exception(error)
        finally:
            while self._waiting:
                self._waiting.popitem()[1].reply.cancel()

    async def _gather(self) -> bool:
        """Wait until no more calls come, and say whether any wait."""
        count = 0
        while count != (count := len(self._waiting)):
            await asyncio.sleep(GATHER_SECONDS)
        self._waiting = {key: one for key, one in self._waiting.items() if not one.reply.done()}
        return bool(self._waiting)

    @contextlib.asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[None]:
        """Keep out another process that is doing the same work, and would submit it too."""
        name = f"batches/{self._model.endpoint}/{self._model.name}"
        while self._store.is_alive(name):
            await asyncio.sleep(GATHER_SECONDS)
        with self._store.alive(name):
            yield

    async def _submit(self) -> None:
        """Send as many of the waiting calls as one batch holds, or get ready to try again."""
        keys, token = self._next_keys(), os.urandom(12).hex()
        if not keys:
            return
        requests = {f"{token}-{n}": self._waiting[key].call.request for n, key in enumerate(keys)}
        body, mark = await self._api.prepare(requests)
        self._journal.add(token, mark, keys)
        self._own.add(token)
        try:
            batch_id = await self._api.create(body)
        except BatchRequestError as error:
            response, status = error.response, error.response.status or 500
            # After any other failure the batch may exist, and `_collect` looks for it.
            if response.unreachable or (status < 500 and status != 408):
                self._journal.forget_batch(token)
            if status == 413 and len(keys) > 1:
                self._most_requests = len(keys) // 2
                return
            self._failures += 1
            if not is_transient_status(status) or self._failures >= _FAILED_SUBMISSIONS:
                raise
            await asyncio.sleep(max(next(self._pauses), retry_after(response.headers)))
            return
        self._journal.confirm(token, batch_id)
        self._failures, self._pauses = 0, pauses(2)
        _say(
            f"Sent {len(keys):,} of the requests for {self._model.label} as {batch_id}, which may "
            "take up to a day. You can interrupt this: the same call picks it up."
        )

    def _next_keys(self) -> list[RequestKey]:
        keys: list[RequestKey] = []
        count = size = 0
        for key, waiting in list(self._waiting.items()):
            call = waiting.call
            if len(call.payload) + _ENVELOPE_BYTES > self._api.most_bytes:
                said = f"The request is over the {self._api.most_bytes:,} bytes that a batch holds."
                self._deliver(key, _Delivery(Response(None, said)))
                continue
            # OpenAI's limit on requests holds for the texts to embed too.
            is_embedding = call.route.api.request_type == "embeddings"
            count += len(call.request["input"]) if is_embedding else 1
            size += len(call.payload) + _ENVELOPE_BYTES
            if keys and (count > self._most_requests or size > self._api.most_bytes):
                break
            keys.append(key)
        return keys

    async def _collect(self, batch: SentBatch, places: Mapping[RequestKey, int]) -> None:
        """Wait for a batch and hand out its replies, or leave its calls to be sent again."""
        replies, why_not = self._fetched.pop(batch.token, None), BatchState(True).why_not
        if replies is None:
            found = await self._wait(batch, len(places))
            self.progress = None
            if found is None or (found[0].is_too_large and len(places) > 1):
                self._most_requests = len(places) // 2 if found else self._most_requests
                self._journal.forget_batch(batch.token)
                return
            why_not, replies = found[0].why_not, found[1]
            if found[0].is_too_large:  # There is no room for even one, so none is tried.
                for key in self._waiting.keys() - self._journal.locate(self._waiting).keys():
                    self._deliver(key, _Delivery(Response(None, why_not)))
        unanswered = _Delivery(Response(None, why_not))
        ours = {key: replies.pop(f"{batch.token}-{n}", unanswered) for key, n in places.items()}
        if replies:  # A budget lets calls through a part at a time.
            self._fetched[batch.token] = replies
        statuses = {key: delivery.response.status for key, delivery in ours.items()}
        self.refused += [key for key, status in statuses.items() if status in _REFUSED]
        self._journal.forget([key for key, one in statuses.items() if one not in (200, *_REFUSED)])
        for count, (key, delivery) in enumerate(ours.items(), 1):
            self._deliver(key, delivery)
            if count % _HANDED_OUT_AT_ONCE == 0:
                await asyncio.sleep(0)  # Lets an interrupt in.

    async def _wait(
        self, batch: SentBatch, size: int
    ) -> tuple[BatchState, dict[str, _Delivery]] | None:
        """A batch's last state and its replies by custom id. None if it was never created."""
        candidates = [batch.batch_id] if batch.batch_id else await self._look_for(batch)
        waits = pauses(1.5)
        while candidates:
            for batch_id in list(candidates):
                state = await self._api.state(batch_id)
                self.progress = min(state.done, size), size
                self._on_progress()
                if not state.has_ended:
                    continue
                replies = {name: reply async for name, reply in self._api.replies(state)}
                if batch.batch_id or any(name.startswith(batch.token) for name in replies):
                    self._journal.confirm(batch.token, batch_id)
                    return state, self._deliveries(replace(batch, batch_id=batch_id), replies)
                candidates.remove(batch_id)
            if candidates:
                await asyncio.sleep(next(waits))
        return None

    async def _look_for(self, batch: SentBatch) -> list[str]:
        await asyncio.sleep(4 * next(pauses(1)))  # The provider may still be creating it.
        return await self._api.find(batch.mark, batch.sent_at)

    def _deliveries(
        self, batch: SentBatch, replies: Mapping[str, Response]
    ) -> dict[str, _Delivery]:
        about, logged = {"batch_id": str(batch.batch_id)}, set()
        if batch.token not in self._own:
            for table in ("logs", "evaluator_logs"):
                logs = Selection(self._store, table).where(metadata=about)
                logged |= set(logs.query(_CUSTOM_IDS)[0].to_pylist())
        return {
            name: _Delivery(reply, about | {"custom_id": name}, name in logged)
            for name, reply in replies.items()
        }

    def _deliver(self, key: RequestKey, delivery: _Delivery) -> None:
        if not (reply := self._waiting.pop(key).reply).done():
            reply.set_result(delivery)
