"""Logs with their text redacted, or with none."""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from evalkit.core.values import plain

log = logging.getLogger("evalkit")

_TEXT_COLUMNS = ("input", "output", "request", "response", "error")
_STRUCTURE = ("role", "type", "object", "model", "finish_reason", "status")


@dataclass(frozen=True)
class Privacy:
    """What a logging client may write to disk."""

    store_text: bool = True
    redact: Callable[[str], str] | None = None

    def keeps(self, value: Any) -> bool:
        """Whether a part of a call may be stored as it is."""
        try:
            return self.store_text and (self.redact is None or _redact(value, self.redact) == value)
        except Exception:
            return False

    def apply(self, row: dict[str, Any]) -> dict[str, Any]:
        """A log's row as it may be stored."""
        if self.store_text and self.redact is None:
            return row
        if self.store_text and self.redact:
            redact = functools.cache(self.redact)  # Most texts are in two columns.
            try:
                return {**row, **{name: _redact(row[name], redact) for name in _TEXT_COLUMNS}}
            except Exception as failure:
                # Only the error's type: its message may quote the text.
                log.warning("redact raised %s, so a log has no text.", type(failure).__name__)
        status = row["status_code"]
        # Providers quote the request in their errors. Errors with no status are our own words.
        error = f"HTTP {status}: (text not stored)" if row["error"] and status else row["error"]
        return {**row, **dict.fromkeys(_TEXT_COLUMNS), "error": error}


def _redact(value: Any, redact: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return plain(redact(value))
    if isinstance(value, list):
        return [_redact(item, redact) for item in value]
    if isinstance(value, Mapping):
        return {
            key: item if key in _STRUCTURE and isinstance(item, str) else _redact(item, redact)
            for key, item in value.items()
            # These spell the text out in pieces, which no pattern would match.
            if not (key == "logprobs" and item and not isinstance(item, bool))
        }
    return value
