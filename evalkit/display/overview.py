"""What a workspace and a dataset show of themselves. Each takes a query or two at any size."""

from functools import partial
from typing import Any

import pandas as pd

from evalkit.core.errors import EvalkitError
from evalkit.display.cards import Card
from evalkit.display.formats import counted, shorten, unit_of
from evalkit.display.totals import totals
from evalkit.display.transcript import last_asked
from evalkit.store import frames, schema
from evalkit.store.encoding import decode_columns
from evalkit.store.filters import Match
from evalkit.store.selection import Selection
from evalkit.store.store import Store

_FIRST_ROWS = 8
_PREVIEW = {
    "logs": "created_at provider model duration_ms tokens_in tokens_out cost feedback",
    "steps": "created_at name kind duration_ms",
    "sessions": "id created_at turns calls cost errors feedback",
    "results": "execution scenario target model prompt",
}
_TEXTS = ("input", "output", "expected", "error")
_TEXT_LENGTH = 32


def workspace_card(store: Store) -> Card:
    """The size of each table, and the names of what is saved."""
    facts = {name: _facts(Selection(store, name)) for name in schema.SOURCES}
    if facts["history"]["rows"] == facts["results"]["rows"]:
        del facts["history"]  # Nothing has been replaced, so it would only repeat the results.
    tables = pd.DataFrame(
        {"table": name, **known, "metrics": ", ".join(Selection(store, name).definitions()) or None}
        for name, known in facts.items()
        if known["rows"]
    )
    saved = [
        f"{kind.capitalize()}: {', '.join(names)}"
        for kind in ("datasets", "evaluations", "optimizations", "prompts")
        if (names := store.documents.all(kind))
    ]
    if tables.empty:
        saved.append(
            "It is empty. Start with ws.import_logs(path), ws.import_results(path), "
            "ws.client(OpenAI()) or ws.execution().run(cases, ...)."
        )
    title = f"Workspace {store.path.rsplit('/', 1)[-1]}"
    return Card(title, tables.dropna(axis=1, how="all"), notes=saved)


def dataset_card(rows: Selection, name: str | None) -> Card:
    """The filter, a few totals and the first rows."""
    title = f"Dataset {name}" if name else rows.table.replace("_", " ").capitalize()
    words = [f"{rows.table} where {rows.describe()}"] if rows.conditions else []
    match rows.conditions:
        case (Match("run", str(run)),) if not name:  # What `run()` returns.
            title, words = f"Results of run {run}", []
    try:
        facts = _facts(rows)
    except EvalkitError as error:
        return Card(title, sentences=[*words, str(error)])
    if not facts["rows"]:
        return Card(title, sentences=[*words, "No rows match." if words else "There are no rows."])
    more = facts["rows"] - _FIRST_ROWS
    notes = [f"… and {counted(more, 'more row')}. See them with df() or explore()."] * (more > 0)
    known = {name: value for name, value in facts.items() if value is not None}
    units = {metric: unit_of(metric) for metric in rows.definitions()}
    return Card(title, _preview(rows), facts=known, sentences=words, notes=notes, units=units)


def _facts(rows: Selection) -> dict[str, Any]:
    facts = totals(rows, "rows", "errors", "cost", "unpriced", "first", "last")
    return facts | {"unpriced": facts["unpriced"] or None}


def _preview(rows: Selection) -> pd.DataFrame:
    page = rows.page(limit=_FIRST_ROWS)
    first = frames.as_pandas(page)
    inputs = decode_columns(page, ["input"])["input"]
    first["input"] = [last_asked(value) or None for value in inputs]
    for name in set(_TEXTS).intersection(first):
        first[name] = first[name].map(partial(shorten, limit=_TEXT_LENGTH), na_action="ignore")
    own = _PREVIEW.get(rows.stored_table, _PREVIEW["logs"]).split()
    return first.filter([*own, *_TEXTS, *rows.definitions()]).dropna(axis=1, how="all")
