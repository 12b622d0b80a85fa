"""What is kept of a label queue: the rows that it could have chosen, and those that it did.

Rows are named by their digests, so a row that is deleted leaves no text here.
"""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from evalkit.core.stamps import now
from evalkit.store.documents import file_stem
from evalkit.store.labels import newest_copies
from evalkit.store.listing import damaged
from evalkit.store.store import Store

LABEL_QUEUES = "label_queues"


@dataclass
class QueueRecord:
    """One queue.

    Attributes:
        key: A digest of the arguments that opened it.
        table: The stored table of its rows.
        independent: How many cases, sessions or rows that stand alone there are among them.
        sizes: How many rows each stratum has.
        digests: The rows, stratum by stratum, and in random order within each.
        picks: The places in `digests` of the rows that were chosen, in the order to label them.
            They are the first of each stratum.
    """

    key: str
    table: str
    metric: str
    seed: int
    independent: int
    sizes: list[int]
    digests: NDArray[np.int64] = field(repr=False)
    picks: list[int] = field(default_factory=list)
    created_at: str = field(default_factory=lambda: now().isoformat())
    name: str = ""

    def __post_init__(self) -> None:
        if not self.name:
            content = repr((self.key, self.sizes)).encode() + self.digests.tobytes()
            self.name = hashlib.sha256(content).hexdigest()[:24]

    @classmethod
    def all(cls, store: Store, **wanted: str) -> list[Self]:
        """The stored queues with some attributes, oldest first."""
        found = [
            cls(**content, digests=_read_digests(store, name), name=name)
            for name, content in store.documents.all(LABEL_QUEUES).items()
            if wanted.items() <= content.items()
        ]
        if found and (copies := pd.Series(newest_copies(store), dtype=np.int64)).size:
            for queue in found:
                places = copies.index.get_indexer(pd.Index(queue.digests))
                queue.digests = np.where(places < 0, queue.digests, copies.to_numpy()[places])
        return sorted(found, key=lambda queue: queue.created_at)

    @property
    def starts(self) -> NDArray[np.int64]:
        """The place in `digests` of each stratum's first row."""
        return np.cumsum([0, *self.sizes[:-1]])

    def strata(self, places: Any) -> NDArray[np.int64]:
        """The stratum of each of some places."""
        return np.asarray(np.searchsorted(self.starts, places, "right") - 1)

    def taken(self) -> NDArray[np.int64]:
        """How many rows of each stratum have been chosen."""
        return np.bincount(self.strata(self.picks), minlength=len(self.sizes))

    def catch_up(self, store: Store) -> bool:
        """Take in what others have chosen, and say whether nothing is left to store."""
        stored = store.documents.get(LABEL_QUEUES, self.name)
        self.picks = list(dict.fromkeys([*(stored["picks"] if stored else ()), *self.picks]))
        return stored is not None and stored["picks"] == self.picks

    def save(self, store: Store) -> None:
        """Store it. What others have chosen meanwhile stays chosen."""
        if self.catch_up(store):
            return
        with store.writing(exclusive=True):
            self.catch_up(store)
            if store.documents.get(LABEL_QUEUES, self.name) is None:
                buffer = pa.BufferOutputStream()
                table = pa.table({"digest": self.digests})
                pq.write_table(table, buffer, use_dictionary=False, write_page_checksum=True)
                store.folder.write(_path(self.name), buffer.getvalue().to_pybytes())
            content = {k: v for k, v in vars(self).items() if k not in ("digests", "name")}
            store.documents.put(LABEL_QUEUES, self.name, content)


def _path(name: str) -> str:
    return f"{LABEL_QUEUES}/{file_stem(name)}-rows.parquet"


def _read_digests(store: Store, name: str) -> NDArray[np.int64]:
    try:
        with store.folder.open(_path(name)) as file:
            table = pq.ParquetFile(file, page_checksum_verification=True).read()
        return np.asarray(table["digest"].to_numpy(), np.int64)
    except (pa.ArrowException, OSError, KeyError) as error:
        raise damaged(store.folder, _path(name)) from error
