"""Scoring stored rows on workers. The driver says where the rows are; workers read them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from evalkit.core.concurrency import in_main_thread, run_sync, work_through
from evalkit.core.errors import ClusterError, StopError, warn
from evalkit.models.caller import DEFAULT_CONCURRENCY, LocalCaller
from evalkit.runs.cluster.packing import sendable
from evalkit.runs.cluster.pool import Pool, worker_count
from evalkit.runs.scoring.batches import Keep, call_batch, select_sql
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.targets import Stopwatch
from evalkit.store.places import Place, Source, UnreadableError, places, relocated
from evalkit.store.selection import Selection

_JOB_SECONDS = 4
_MOST_JOB_ROWS = 50_000
_MOST_GROWTH = 8
# A job ends with its slowest call, so one of calls side by side should have several rounds.
_LEAST_ROUNDS = 4
_S3_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)


class _Scored(NamedTuple):
    """What the evaluators returned in a job, which is all there unless it was `stopped`."""

    returned: list[tuple[int, pa.Array, list[Any]]]
    seconds: float
    stopped: StopError | None


def score_on_ray(rows: Selection, scorer: Scorer, caller: LocalCaller, keep: Keep) -> None:
    """Hand `keep` each row's values once, a finished job at a time."""
    if not (count := rows.count()):
        return
    workers = worker_count(count, scorer.concurrency)
    share = scorer.concurrency and scorer.concurrency // workers
    calls = share or DEFAULT_CONCURRENCY
    source = Source.of(rows)
    pool = Pool(
        _Work(source, scorer, caller, share),
        caller,
        workers=workers,
        slots=1,
        calls=calls,
        variables=_S3_VARIABLES if source.options else (),
    )
    waits = any(each.waits for each in scorer.evaluators)
    cutter = _Cutter(count, workers, least=calls * _LEAST_ROUNDS if waits else 1)
    deleted = 0

    async def score(place: Place) -> None:
        nonlocal deleted
        try:
            scored: _Scored = await pool.do(place)
        except UnreadableError as error:
            moved = relocated(rows, place)
            if any(new.file == place.file for new in moved):
                raise ClusterError(
                    f"A worker cannot read the workspace at {rows.store.path}. Keep it on S3, or "
                    f"on a disk that every node has at that path. The cause: {error}"
                ) from None
            deleted += len(place) - sum(map(len, moved))
            for new in moved:
                await score(new)
            return
        cutter.learn(len(place), scored.seconds)
        for part in scored.returned:
            keep(*part)
        if scored.stopped:
            raise scored.stopped

    async def score_all() -> None:
        columns = {name for each in scorer.evaluators for name in each.columns}
        with closing(places(rows, columns)) as found:
            async with pool:
                await work_through(cutter.cut(found), score, pool.capacity)

    run_sync(score_all())
    if deleted:
        warn(f"{deleted:,} rows were deleted before they could be scored.")


class _Cutter:
    """Cuts rows into jobs of a few seconds, and smaller near the end, so that all end together."""

    def __init__(self, count: int, workers: int, least: int) -> None:
        self._left = count
        self._workers = workers
        self._least = min(least, math.ceil(count / workers))
        self._size = 1

    def learn(self, rows: int, seconds: float) -> None:
        """Take in how long a job took. Growth is gradual: the first rows may be the quick ones."""
        fitting = int(rows * _JOB_SECONDS / max(seconds, 1e-6))
        self._size = min(fitting, max(rows * _MOST_GROWTH, self._size), _MOST_JOB_ROWS)

    def cut(self, found: Iterable[Place]) -> Iterator[Place]:
        for place in found:
            start = 0
            while start < len(place):
                size = max(self._least, min(self._size, self._left // (2 * self._workers)))
                job = place.part(start, size)
                start += size
                self._left -= len(job)
                yield job


@dataclass(frozen=True)
class _Work:
    source: Source
    scorer: Scorer
    caller: LocalCaller
    concurrency: int | None

    async def __call__(self, place: Place) -> _Scored:
        scored: _Scored = await in_main_thread(lambda: self._score(place), None)
        return scored

    def _score(self, place: Place) -> _Scored:
        returned: list[tuple[int, pa.Array, list[Any]]] = []
        scoring, stopped = Stopwatch(), None  # Reading costs about the same for a job of any size.

        def keep(index: int, ids: pa.Array, values: list[Any]) -> None:
            # A slice would take its whole array along.
            returned.append((index, pa.concat_arrays([ids]), sendable(values)))

        try:
            for batch in self.source.read(place, select_sql(self.scorer)):
                with scoring:
                    call_batch(self.scorer, batch, self.caller, keep, self.concurrency)
        except StopError as error:
            stopped = error
        return _Scored(returned, scoring.seconds, stopped)
