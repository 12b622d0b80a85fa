"""What a call may cost, and a limit on spending that allows for the calls in flight."""

import math
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol, Self

from evalkit.core.errors import BudgetError, InputError
from evalkit.core.files import File
from evalkit.core.stamps import new_id
from evalkit.core.values import to_json
from evalkit.models.prices import Price, Usage
from evalkit.models.providers.provider import Json, Provider

_BYTES_PER_TOKEN = 4
_USUAL_REPLY_TOKENS = 256
_LONGEST_REPLY_TOKENS = 128_000
_USUAL_FILE_TOKENS = 1500
_MOST_IMAGE_TOKENS = 50_000  # gpt-4o-mini bills up to 48,169 for one image.
_LARGEST_CONTEXT = 1_000_000


def unpriced(model: object) -> str:
    """Why a budget refuses a model, and what to do."""
    return (
        f"budget_usd cannot be kept, because {model!r} has no known price. Give it one, as in "
        "ek.Model(name, price=ek.Price(input=0.2, output=0.8)) or ws.capture(prices={name: "
        "ek.Price(...)}), in dollars per million tokens, or leave out budget_usd."
    )


@dataclass(frozen=True)
class CallEstimate:
    """Calls that would be made. Estimates add up, and multiply by a count.

    Attributes:
        calls: The calls that would be paid for. The tokens and cost are theirs.
        cached: The calls that the cache would answer.
        cost: US dollars, or None if any of the calls is to an unpriced model.
    """

    calls: int = 0
    cached: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    cost: float | None = 0.0

    def __add__(self, other: "CallEstimate") -> "CallEstimate":
        return CallEstimate(
            self.calls + other.calls,
            self.cached + other.cached,
            self.tokens_in + other.tokens_in,
            self.tokens_out + other.tokens_out,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )

    def __mul__(self, times: float) -> "CallEstimate":
        return CallEstimate(
            round(self.calls * times),
            round(self.cached * times),
            round(self.tokens_in * times),
            round(self.tokens_out * times),
            None if self.cost is None else self.cost * times,
        )


@dataclass(frozen=True)
class Size:
    """How large a request is, and how large it lets its reply be, in tokens.

    Attributes:
        text: The bytes of its text. No token is shorter than a byte.
        files: How many files it has.
        is_open_ended: Whether more may be billed than can be told from the request, as for a PDF,
            a web search or an earlier response.
        cap: The most that all of its answers may have, if it says.
        choices: How many answers it asks for.
        cap_is_default: Whether the cap is there only because the API demands one.
    """

    text: int
    files: int
    is_open_ended: bool
    cap: int | None
    choices: int
    cap_is_default: bool

    @classmethod
    def of(cls, api: Provider, request: Json) -> Self:
        """Measure a request."""
        files = [file for message in api.conversation(request) for file in message.files]
        in_base64 = sum(len(file.data) * 4 // 3 for file in files if isinstance(file, File))
        only_images = all(file.media_type.startswith("image/") for file in files)
        _, cap = api.cap(request) or (None, None)
        cap, choices = 0 if api.request_type == "embeddings" else cap, api.choices(request)
        return cls(
            text=max(len(to_json(request).encode()) - in_base64, 0),
            files=len(files),
            is_open_ended=bool(api.continues(request) or api.has_unseen_input(request))
            or not only_images,
            cap=cap and cap * choices,
            choices=choices,
            cap_is_default=cap == api.default_cap,
        )

    def estimate(self, price: Price | None, expect_out: int | None = None) -> CallEstimate:
        """One call, whose reply is `expect_out` tokens long unless the request caps it lower."""
        tokens_in = self.text // _BYTES_PER_TOKEN + 1 + self.files * _USUAL_FILE_TOKENS
        tokens_out = (_USUAL_REPLY_TOKENS if expect_out is None else expect_out) * self.choices
        tokens_out = tokens_out if self.cap is None else min(tokens_out, self.cap)
        cost = price.cost(Usage(tokens_in, tokens_out)) if price else None
        return CallEstimate(1, 0, tokens_in, tokens_out, cost)


@dataclass(frozen=True)
class Hold:
    """A call's claim on the budget, from before it is sent until its cost is known."""

    model: str
    price: Price
    size: Size
    batch: bool = False
    id: str = field(default_factory=new_id)

    def __hash__(self) -> int:
        return hash(self.id)


class Budget(Protocol):
    """What a `Call` asks of a budget. Every hold that is reserved must be settled."""

    limit: float | None

    def reserve(self, hold: Hold, may_wait: bool) -> Future[None]:
        """A future that is done when the call may start, or that raises `BudgetError`."""

    def assume(self, hold: Hold) -> None:
        """Count a call that may stay open for long as a dear one, so that none waits for it."""

    def settle(self, hold: Hold | None, cost: float | None, usage: Usage) -> None:
        """Count a call that has ended. A cost of None is unknown, and counts as a dear call."""


class SharedBudget:
    """The `Budget` of one run, which threads may share. It admits calls in order.

    A call may start if the most that those in flight can cost, and what it is itself likely to
    cost at worst, fit in what is left. So only the last call admitted can pass the limit.

    Attributes:
        limit: US dollars, or None for no limit.
        spent: The known cost of the calls so far.
        headroom: The most that any one call has needed to be left before it could start.
    """

    def __init__(self, limit: float | None = None) -> None:
        if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
            raise InputError(f"budget_usd must be a number of dollars, 0 or more, not {limit!r}.")
        self.limit = limit
        self.spent = 0.0
        self.headroom = 0.0
        self._lock = threading.RLock()
        self._waiting: deque[tuple[Hold, Future[None]]] = deque()
        self._in_flight: set[Hold] = set()
        # What those are likely to cost at worst, and the most that they can. A batch has thousands.
        self._likely_total = self._most_total = 0.0
        self._open: dict[Hold, float] = {}  # Assumed for now, and still to be settled.
        self._assumed = 0.0  # For calls that may have been billed, but did not say for how much.
        self._dearest: dict[str, float] = {}
        self._longest: dict[str, int] = {}
        self._reasons_past_cap: set[str] = set()

    def reserve(self, hold: Hold, may_wait: bool) -> Future[None]:
        granted: Future[None] = Future()
        with self._lock:
            if may_wait:
                self._waiting.append((hold, granted))
                self._admit()
            else:
                self._decide(hold, granted)
        return granted

    def assume(self, hold: Hold) -> None:
        with self._lock:
            if hold in self._in_flight:
                self._count(hold, -1)
                self._open[hold] = self._likely_worst(hold)
            self._admit()

    def settle(self, hold: Hold | None, cost: float | None, usage: Usage) -> None:
        with self._lock:
            self.spent += cost or 0.0
            if hold is None:
                return
            started = hold in self._in_flight or hold in self._open
            if hold in self._in_flight:
                self._count(hold, -1)
            self._open.pop(hold, None)
            known = self._known(hold.model)
            if not started:
                self._waiting = deque(each for each in self._waiting if each[0] != hold)
            elif cost is None:
                assumed = self._likely_worst(hold, usage.tokens_out or 0)
                self._assumed += assumed
                if usage.tokens_out:
                    self._dearest[hold.model] = assumed
            elif cost or usage.tokens_out:
                self._learn(hold, cost, usage)
            if known != self._known(hold.model) or not self._in_flight:
                self._likely_total = sum(map(self._likely_worst, self._in_flight))
                self._most_total = sum(map(self._most, self._in_flight))
            self._admit()

    def _count(self, hold: Hold, sign: int) -> None:
        """Add a call to those in flight (1), or take it out (-1)."""
        (self._in_flight.add if sign > 0 else self._in_flight.remove)(hold)
        self._likely_total += sign * self._likely_worst(hold)
        self._most_total += sign * self._most(hold)

    def _known(self, model: str) -> object:
        """All that has been learnt of a model's calls."""
        return self._dearest.get(model), self._longest.get(model), model in self._reasons_past_cap

    def _learn(self, hold: Hold, cost: float, usage: Usage) -> None:
        model, tokens_out = hold.model, usage.tokens_out or 0
        self._dearest[model] = max(self._dearest.get(model, 0.0), cost)
        self._longest[model] = max(self._longest.get(model, 0), tokens_out)
        if usage.reasons_apart or tokens_out > (hold.size.cap or math.inf):
            self._reasons_past_cap.add(model)

    def _admit(self) -> None:
        while self._waiting:
            hold, granted = self._waiting[0]
            if self._in_flight and not granted.cancelled() and not self._has_room(hold):
                return
            self._decide(*self._waiting.popleft())

    def _has_room(self, hold: Hold) -> bool:
        # A model's first call goes alone, in case it is billed for more than was sent. In a
        # batch it could hold up the others for a day.
        untried = hold.model not in self._dearest and not hold.batch
        if untried and any(other.model == hold.model for other in self._in_flight):
            return False
        return self._likely_worst(hold) + self._most_total <= self._left()

    def _decide(self, hold: Hold, granted: Future[None]) -> None:
        if not granted.set_running_or_notify_cancel():
            return
        self.headroom = max(self.headroom, self._likely_worst(hold))
        if self._likely_worst(hold) + self._likely_total > self._left():
            granted.set_exception(self._exhausted(hold))
        else:
            self._count(hold, 1)
            granted.set_result(None)

    def _left(self) -> float:
        limit = math.inf if self.limit is None else self.limit
        return limit - self.spent - self._assumed - sum(self._open.values())

    def _likely_worst(self, hold: Hold, at_least_out: int = 0) -> float:
        """Its cost with the longest reply that it allows or, with no cap, twice the longest yet."""
        size = hold.size
        tokens_out = size.cap
        if tokens_out is None or size.cap_is_default:
            longest = self._longest.get(hold.model, _USUAL_REPLY_TOKENS // 2)
            tokens_out = min(max(at_least_out, 2 * longest), size.cap or _LONGEST_REPLY_TOKENS)
        tokens_in = size.text + size.files * _USUAL_FILE_TOKENS * _BYTES_PER_TOKEN
        cost = hold.price.cost(Usage(tokens_in, tokens_out)) or 0.0
        return max(cost, self._dearest.get(hold.model, 0.0))

    def _most(self, hold: Hold) -> float:
        """The most that it can really cost."""
        size, price = hold.size, hold.price
        tokens_in = size.text + size.files * _MOST_IMAGE_TOKENS
        if size.is_open_ended:
            tokens_in = max(tokens_in, price.context_window or _LARGEST_CONTEXT)
        tokens_out = size.cap
        # xAI's cap is on the answer alone, and leaves the reasoning free.
        if tokens_out is None or hold.model in self._reasons_past_cap or "grok" in hold.model:
            tokens_out = (tokens_out or 0) + _LONGEST_REPLY_TOKENS * size.choices
        return max(price.most(tokens_in, tokens_out), self._likely_worst(hold))

    def _exhausted(self, hold: Hold) -> BudgetError:
        limit = self.limit or 0.0
        if round(self.spent - limit, 12) > 0:
            why = f"${self.spent:.4g}: the last reply took it past the ${limit:.4g} budget"
        else:
            why = (
                f"${self.spent:.4g} of the ${limit:.4g} budget, because the next call could cost "
                f"${self._likely_worst(hold):.2g} and exceed it"
            )
        message = (
            f"Stopped at {why}. Raise budget_usd and run again: cached calls are not paid twice."
        )
        if assumed := round(self._assumed + sum(self._open.values()), 12):
            message += (
                f" Another ${assumed:.4g} is allowed for calls of unknown cost, such as "
                "timeouts, and streams without stream_options={'include_usage': True}."
            )
        return BudgetError(message)
