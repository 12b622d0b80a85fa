"""Each person's labels, and the digests by which records of labelling name their rows."""

import hashlib

from evalkit.store import tombstones

TUNING_LABELS = "tuning_labels"
ROW_DIGEST = tombstones.digest("id")


def row_digest(row_id: str) -> int:
    """What `ROW_DIGEST` is in SQL. Even an id may be someone's name, and a digest is not."""
    text = str(row_id).encode(errors="replace")
    return int(hashlib.md5(text, usedforsecurity=False).hexdigest()[:15], 16)
