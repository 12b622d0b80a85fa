"""Rows to label as one HTML page that needs no network. `web/label_page.js` draws its data."""

import html
from collections.abc import Sequence
from pathlib import Path

from evalkit.analysis.label_queue import LabelSample
from evalkit.core.errors import EvalkitError, InputError
from evalkit.display import web
from evalkit.display.transcript import ShownFiles
from evalkit.display.views import detail
from evalkit.display.views.label import Answers
from evalkit.display.views.payload import Payload
from evalkit.importers.labels import FORMAT
from evalkit.store.labels import row_digest

_MOST_BYTES = 200 << 20
_ROWS_AT_ONCE = 200


def page_path(path: str | Path) -> Path:
    """Where a page is to be written."""
    if (target := Path(path).expanduser()).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A page's name ends in .html, and {target.name!r} does not.")
    return target


def to_html(
    sample: LabelSample, ids: Sequence[str], answers: Answers, by: str | None, question: str | None
) -> str:
    """The page. It has no score, model or id: even an id may tell which model answered."""
    shown: ShownFiles = {}
    rows: list[Payload] = []
    files: dict[str, Payload] = {}
    size = 0
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        loaded = detail.load(sample.rows, some := ids[start : start + _ROWS_AT_ONCE])
        for row_id in some:
            rows.append(detail.reading(loaded[row_id], shown) | {"id": str(row_digest(row_id))})
            size += len(web.script_json(rows[-1]))
            for reference in shown.keys() - files.keys():
                try:
                    files[reference] = detail.file_content(shown[reference])
                except EvalkitError as error:
                    files[reference] = {"error": str(error)}
                size += len(files[reference].get("base64", ""))
            if size > _MOST_BYTES:
                raise InputError(
                    f"A page may have {_MOST_BYTES >> 20} MiB, which {len(rows):,} of these rows "
                    f"fill. Hand them out in parts: page(path, size={max(len(rows) - 1, 1)})."
                )
    saved = {"format": FORMAT, "table": sample.rows.stored_table, "metric": sample.metric}
    data: Payload = {"key": f"{FORMAT} {sample.record.name} {by or ''}", "by": by, "rows": rows}
    data |= {"saved": saved | {"scale": answers.scale}, "answers": answers.keys, "files": files}
    title = question or f"Label {sample.metric}"
    body = f"""<header><h1>{html.escape(title)}</h1></header>
<main><noscript>This page needs a browser that runs scripts.</noscript></main>
<script id="data" type="application/json">{web.script_json(data)}</script>"""
    return web.page(title, body, [web.script("label_page")])
