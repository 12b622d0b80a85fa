"""Cloudflare's saved filters as saved datasets."""

from collections.abc import Iterable
from typing import Any

from evalkit.core.stamps import now
from evalkit.importers.formats.cloudflare import USUAL
from evalkit.importers.problems import Problems
from evalkit.store import filters
from evalkit.store.selection import Selection
from evalkit.store.store import Store

GATEWAY = "cloudflare_gateway"  # The key in the metadata of a pulled log.
_COLUMNS = {
    "tokens": "tokens_total",
    "duration": "duration_ms",
    "metadata.key": "metadata_key",
    "metadata.value": "metadata_value",
}
_ORDERINGS = {"lt": filters.lt, "gt": filters.gt, "contains": filters.contains}


def save_datasets(store: Store, given: Iterable[dict[str, Any]], problems: Problems) -> list[str]:
    """Save each dataset under its name, and return the names. The user's own are never replaced."""
    saved = []
    for dataset in given:
        name = str(dataset.get("name") or dataset.get("id"))
        try:
            rows = _selection(store, dataset)
        except (LookupError, TypeError, ValueError) as error:
            problems.note(f"The dataset {name!r} was left out, as a filter does not fit: {error}")
            continue
        origin = {"cloudflare_id": dataset.get("id") or name}
        existing = store.documents.get("datasets", name)
        if existing and not origin.items() <= existing.items():
            problems.note(f"The dataset {name!r} was left out: another has that name.")
            continue
        store.documents.put("datasets", name, rows.dump() | origin | {"saved_at": now()})
        saved.append(name)
    return saved


def _selection(store: Store, dataset: dict[str, Any]) -> Selection:
    rows = Selection(store, "logs")
    if gateway := dataset.get("gateway_id"):
        # Only a pull knows a log's gateway, so logs from files count as any gateway's.
        rows = rows.where(metadata={GATEWAY: [gateway, None]})
    for given in dataset["filters"]:
        key, operator = given["key"], given["operator"]
        values = given["value"] if isinstance(given["value"], list) else [given["value"]]
        wanted: Any = [_value(key, value) for value in values]
        if operator not in ("eq", "neq"):
            wanted = [_ORDERINGS[operator](value) for value in wanted]
        if key in USUAL and any(_is_usual(key, operator, value) for value in values):
            wanted.append(None)  # The usual value is not stored.
        wanted = wanted[0] if len(wanted) == 1 else wanted
        wanted = filters.ne(wanted) if operator == "neq" else wanted
        if key in USUAL:
            key, wanted = "metadata", {key: wanted}
        rows = rows.matching({_COLUMNS.get(key, key): wanted})
    return rows


def _is_usual(key: str, operator: str, value: Any) -> bool:
    return str(value) in str(USUAL[key]) if operator == "contains" else bool(value == USUAL[key])


def _value(key: str, value: Any) -> Any:
    if key in ("success", "cached"):
        return str(value).lower() in ("true", "1")
    return (int(value or 0) or None) if key == "feedback" else value
