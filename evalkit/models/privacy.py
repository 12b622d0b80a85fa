"""Logs and steps with their text redacted, or with none."""

import functools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evalkit.core.values import Row, plain

log = logging.getLogger("evalkit")

_TEXT_COLUMNS = ("input", "output", "request", "response", "error")
_ERROR_TYPE = re.compile(r"\w*(Error|Exception)\b")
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

    def apply(self, row: Row) -> Row:
        """A log as it may be stored."""
        if (kept := self._redacted(row, _TEXT_COLUMNS)) is not None:
            return kept
        status = row["status_code"]
        # Providers quote the request in their errors. Errors with no status are our own words.
        error = f"HTTP {status}: (text not stored)" if row["error"] and status else row["error"]
        return {**row, **dict.fromkeys(_TEXT_COLUMNS), "error": error}

    def apply_to_step(self, step: Row) -> Row:
        """A step as it may be stored. One that stands for a log holds only what that may."""
        if step.get("log_id"):
            return step
        if (kept := self._redacted(step, ("input", "output", "error"))) is not None:
            return kept
        kind = _ERROR_TYPE.match(step["error"] or "")
        error = step["error"] and f"{kind[0] if kind else 'Error'}: (text not stored)"
        return {**step, "input": None, "output": None, "error": error}

    def _redacted(self, row: Row, names: Sequence[str]) -> Row | None:
        """A row with some columns redacted, or None if it may have no text."""
        if not (self.store_text and self.redact):
            return row if self.store_text else None
        redact = functools.cache(self.redact)  # Most texts are in two columns.
        try:
            return {**row, **{name: _redact(row[name], redact) for name in names}}
        except Exception as failure:
            # Only the error's type: its message may quote the text.
            log.warning("redact raised %s, so a row has no text.", type(failure).__name__)
            return None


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
