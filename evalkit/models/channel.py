"""The calls to one model: how many at once, when to try again, and when to give up on it."""

import asyncio
import contextlib
import random
import time
from collections import deque
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from evalkit.core.stamps import now
from evalkit.models.bodies import Call
from evalkit.models.errors import CHECK_SERVER, CallError, EndpointError, fatal_advice
from evalkit.models.model import Model
from evalkit.models.transport import Attempt, Post, open_transport

FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 20
_LONGEST_RETRY_AFTER_SECONDS = 120
# So many calls in a row that use up their retries are an outage, not a run of hard cases.
_OUTAGE_CALLS = 100
# Fewer will do where the fault itself points at the endpoint.
_SUSPECT_CALLS = 8


class Throttle:
    """A limit on calls in flight that halves under strain, and climbs back as calls succeed."""

    def __init__(self, concurrency: int) -> None:
        self.limit = self._ceiling = float(concurrency)
        self._in_flight = 0
        self._lowered_at = 0.0
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def __aenter__(self) -> None:
        if self._in_flight + 1 <= self.limit and not self._waiting:
            self._in_flight += 1
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # The place came at the same moment: pass it on.
                await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._in_flight -= 1
        while self._waiting and self._in_flight + 1 <= self.limit:
            turn = self._waiting.popleft()
            if not turn.cancelled():
                self._in_flight += 1
                turn.set_result(None)

    def lower(self, started: float) -> None:
        """Halve the limit, unless it has been halved since the failed call started."""
        if started > self._lowered_at:
            self.limit = max(1.0, min(self.limit, self._in_flight + 1) / 2)
            self._lowered_at = time.perf_counter()

    def lift(self) -> None:
        """Add about one to the limit for each round of calls that succeed."""
        self.limit = min(self._ceiling, self.limit + 1 / self.limit)


class Channel:
    """One model's connection and state, for the length of a run.

    Attributes:
        dead: Why no call can succeed, once that is known.
    """

    def __init__(self, model: Model, concurrency: int, timeout: float | None, retries: int) -> None:
        self.model = model
        self.endpoint = model.endpoint
        self.routing = model.routing
        self.key_digest = model.key_digest
        self.provider = model.provider
        self.prices = {model.name: model.price} if model.price else None
        model.find_price()  # Loads the price list now: later it would add to the calls in flight.
        self.throttle = Throttle(concurrency)
        self._answered = False
        self.dead: str | None = None
        self._timeout = timeout
        self._retries = retries
        self._post: Post | None = None
        self._failures_in_a_row = 0

    def open(self) -> Post:
        """The function that sends requests. It is made on demand: a dry run needs no key."""
        self._post = self._post or open_transport(self.model, self._timeout)
        return self._post

    def succeeded(self) -> None:
        """Note a good reply, even one from the cache: a rerun sends only the cases that failed."""
        self._answered = True
        self._failures_in_a_row = 0

    def pause_before_retry(self, attempt: Attempt, call: Call, attempts: int) -> float:
        """The seconds to wait after a failed attempt. Raises if there is to be no other."""
        error = str(call.error)
        has_worked = self._answered and self._failures_in_a_row < _SUSPECT_CALLS
        if advice := fatal_advice(attempt.status, error, has_worked=has_worked):
            raise self._give_up(error, advice)
        if not is_transient(attempt, call):
            self._failures_in_a_row += attempt.status in (403, 404)
            raise CallError(error, attempt.status)
        asked = retry_after(attempt.headers)
        if asked > _LONGEST_RETRY_AFTER_SECONDS:
            raise self._give_up(
                error, f"It asks for a wait of {asked:.0f} s: run again after that."
            )
        # A rate limit says nothing against the request, so it is given twice the patience.
        retries = self._retries * (2 if attempt.status == 429 else 1)
        if attempt.unreachable and not self._answered:
            retries = min(retries, 1)
        if attempts <= retries:
            backoff = min(FIRST_PAUSE_SECONDS * 2 ** (attempts - 1), _LONGEST_PAUSE_SECONDS)
            return asked + random.uniform(0, 0.1) if asked else backoff * random.uniform(0.5, 1)
        self._failures_in_a_row += 1
        dead_gateway = not self._answered and attempt.status in (502, 503, 504)
        patience = _SUSPECT_CALLS if dead_gateway else _OUTAGE_CALLS
        if attempt.unreachable or self._failures_in_a_row >= patience:
            raise self._give_up(error, CHECK_SERVER)
        raise CallError(f"{error} (tried {attempts} times)", attempt.status, transient=True)

    def _give_up(self, error: str, advice: str) -> EndpointError:
        where = f"{self.model.name!r} at {self.endpoint}"
        self.dead = self.dead or f"Stopped, because {where} cannot be used. {error}\n{advice}"
        return EndpointError(self.dead)


def is_transient(attempt: Attempt, call: Call) -> bool:
    """Whether a failure is the endpoint's, so that the same request may yet succeed."""
    status = attempt.status
    if status == 200:  # A gateway that has sent its headers can report a failure only in the body.
        error = call.body.get("error")
        code = error.get("code") if isinstance(error, Mapping) else None
        status = code if isinstance(code, int) else status
    return status is None or status in (408, 409, 429) or status >= 500


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a response asks the client to wait; 0 if it does not say."""
    with contextlib.suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with contextlib.suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with contextlib.suppress(KeyError, ValueError, TypeError):
        return max(0.0, (parsedate_to_datetime(headers["retry-after"]) - now()).total_seconds())
    return 0.0
