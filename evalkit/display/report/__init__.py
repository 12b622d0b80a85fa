"""A report to share: one HTML page, JSON or Markdown."""

from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError
from evalkit.display.report.content import gather
from evalkit.display.report.documents import to_json, to_markdown
from evalkit.display.report.page import to_html
from evalkit.store.selection import Selection

_WRITERS = {
    "html": to_html,
    "htm": to_html,
    "json": to_json,
    "md": to_markdown,
    "markdown": to_markdown,
}


def write_report(rows: Selection, path: Path, format: str | None, **options: Any) -> None:
    """Write a report. `Dataset.report` describes the arguments."""
    write = _WRITERS.get((format or path.suffix[1:]).lower())
    if write is None:
        raise InputError(
            f"Cannot write a report as {format or path.name!r}. End the file's name with .html, "
            '.json or .md, or pass format="html", "json" or "md".'
        )
    text = write(gather(rows, **options))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
