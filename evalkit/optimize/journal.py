"""A ledger's entries on disk, so that a search survives its process."""

import json

from evalkit.core.values import to_json
from evalkit.optimize import ledger
from evalkit.store.sqlite import Database
from evalkit.store.store import Store


class Journal:
    """The entries of one unfinished optimization, in a file beside the response cache."""

    def __init__(self, store: Store, job: str) -> None:
        path = store.state_dir / f"optimization-{job}.sqlite"
        self._database = Database(path, "create table if not exists entries (entry)", store.lock)

    def entries(self) -> list[ledger.Entry]:
        """All that has been written, in order."""
        with self._database.connection() as db:
            rows = db.execute("select entry from entries order by rowid").fetchall()
        return [ledger.load(json.loads(text)) for (text,) in rows]

    def write(self, entry: ledger.Entry) -> None:
        """Add an entry, durably."""
        with self._database.connection() as db:
            db.execute("insert into entries values (?)", [to_json(ledger.dump(entry))])

    def close(self) -> None:
        """Let go of the file."""
        self._database.close()

    def remove(self) -> None:
        """Delete the file, and what a killed process left beside it."""
        self.close()
        path = self._database.path
        for file in path.parent.glob(f"{path.name}*"):
            file.unlink()
