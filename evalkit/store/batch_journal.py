"""Which requests have been sent in which batch, so that none is sent twice. It holds no text."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from evalkit.store.sqlite import Database
from evalkit.store.store import Store

_SCHEMA = """
    create table if not exists batches (
        token text primary key, mark text, sent_at real, batch_id text
    );
    create table if not exists requests (
        digest blob, number integer, token text, place integer, primary key (digest, number)
    ) without rowid;
"""
_KEPT_SECONDS = 31 * 24 * 3600  # By then the providers have deleted a batch's replies.

# A digest of a request, and how many equal ones the work had made before it.
RequestKey = tuple[bytes, int]


@dataclass(frozen=True)
class SentBatch:
    """A batch that was sent, or was about to be.

    Attributes:
        token: Our name for it, with which each of its custom ids starts.
        mark: What to look for among the provider's batches, while `batch_id` is unknown.
    """

    token: str
    mark: str
    sent_at: float
    batch_id: str | None = None


class BatchJournal:
    """The batches of unfinished work, in a file beside the response cache."""

    def __init__(self, store: Store) -> None:
        self._database = Database(store.state_dir / "batches.sqlite", _SCHEMA, store.lock)

    def locate(self, keys: Iterable[RequestKey]) -> dict[RequestKey, tuple[SentBatch, int]]:
        """The batch of each request that has been sent, and its place there."""
        sql = """select token, mark, sent_at, batch_id, place from requests join batches
            using (token) where digest = ? and number = ? and sent_at > ?"""
        oldest = time.time() - _KEPT_SECONDS
        with self._database.connection() as db:
            rows = ((key, db.execute(sql, (*key, oldest)).fetchone()) for key in keys)
            return {key: (SentBatch(*row[:4]), row[4]) for key, row in rows if row}

    def add(self, token: str, mark: str, keys: Sequence[RequestKey]) -> SentBatch:
        """Note a batch before it is sent."""
        batch = SentBatch(token, mark, time.time())
        rows = [(*key, token, place) for place, key in enumerate(keys)]
        with self._database.connection() as db, db:
            db.execute("begin immediate")
            db.execute("insert into batches values (?, ?, ?, null)", (token, mark, batch.sent_at))
            db.executemany("insert or replace into requests values (?, ?, ?, ?)", rows)
        return batch

    def confirm(self, token: str, batch_id: str) -> None:
        """Note the provider's id for a batch."""
        self._database.execute("update batches set batch_id = ? where token = ?", (batch_id, token))

    def forget_batch(self, token: str) -> None:
        """Let a batch's requests be sent again."""
        self._delete("token = ?", [(token,)])

    def forget(self, keys: Iterable[RequestKey]) -> None:
        """Let these requests be sent again."""
        self._delete("digest = ? and number = ?", keys)

    def forget_all(self, digests: Iterable[bytes]) -> None:
        """Let every request with one of these digests be sent again."""
        self._delete("digest = ?", ((digest,) for digest in digests))

    def close(self) -> None:
        """Let go of the file. The next use opens it again."""
        self._database.close()

    def _delete(self, condition: str, values: Iterable[Sequence[object]]) -> None:
        with self._database.connection() as db, db:
            db.execute("begin immediate")
            db.executemany(f"delete from requests where {condition}", values)
            db.execute(
                "delete from batches where sent_at <= ?"
                " or token not in (select token from requests)",
                (time.time() - _KEPT_SECONDS,),
            )
            db.execute("delete from requests where token not in (select token from batches)")
