"""Applying the rule for credentials to a table's rows.

The rule is Python, which would take longer than all the rest of an import. So SQL hands it only
the few values that may hold a credential.
"""

import json
import re
from collections.abc import Mapping

from evalkit.core import credentials as rule
from evalkit.core.values import clean_text, parsed, to_json
from evalkit.importers.cells import SourceTable, SqlValue
from evalkit.importers.context import ImportContext
from evalkit.store.sql import literal

_SAMPLE_ROWS = 200


def credential_columns(
    ctx: ImportContext, table: SourceTable, columns: Mapping[str, SqlValue]
) -> list[str]:
    """The columns that are for credentials, by their names and first values."""
    named = [name for name in columns if rule.name_is_credential(name)]
    if not named:
        return []
    lists = ", ".join(f"list(DISTINCT {columns[name].json})" for name in named)
    sample = ctx.row(f"SELECT {lists} FROM (FROM ({table.sql}) LIMIT {_SAMPLE_ROWS})")
    return [
        name
        for name, texts in zip(named, sample, strict=True)
        if (values := [json.loads(text) for text in texts or () if text not in (None, '""')])
        and all(rule.is_credential(name, value) for value in values)
    ]


def searched(column: str) -> str:
    """SQL for as much of one of our columns as the rule looks at, in lower case."""
    if column not in ("request", "response"):
        return f"lower({column})"
    said = literal(to_json(dict.fromkeys(sorted(rule.CONTENT - {"data"}))))
    is_long = f"strlen({column}) > 1000 AND starts_with({column}, '{{')"
    rest = f"CASE WHEN {is_long} THEN TRY(json_merge_patch({column}, {said})::VARCHAR) END"
    return f"lower(coalesce({rest}, {column}))"


def suspect(lowered: str) -> str:
    """SQL for whether a column of text in lower case may hold a credential."""
    hinted = " OR ".join(f"contains({lowered}, {literal(hint)})" for hint in rule.HINTS)
    removed = rf'"[\w-]+": ?"{re.escape(rule.REMOVED)}"'
    pattern, harmless = literal(rule.SUSPECT), literal(f"{rule.NOT_SUSPECT}|{removed}")
    return f"""CASE WHEN {lowered} IS NULL OR NOT ({hinted}) THEN false
        WHEN NOT regexp_matches({lowered}, {pattern}) THEN false
        ELSE regexp_matches(regexp_replace({lowered}, {harmless}, '0', 'g'), {pattern}) END"""


def without_credentials(
    ctx: ImportContext, column: str, text: str, beside: str | None = None
) -> str:
    """SQL for a text without its credentials. One that has none stays as it is, to the byte.

    Args:
        ctx: The import.
        column: Our column for the text.
        text: SQL for the text, which may be JSON.
        beside: SQL for a JSON list of the row's other values, whose credentials the text may quote.
    """

    def apply(given: str, others: str) -> str:
        if (public := _public(given, others, is_body=column in ("request", "response"))) != given:
            ctx.problems.note(f"Credentials in {column} were left out: they are never stored.")
        return public

    return ctx.function(apply, text, beside or "'[]'")


def _public(text: str, beside: str, *, is_body: bool) -> str:
    if beside != "[]":
        text = rule.hide_credentials(text, rule.credentials_in(parsed(beside)))
    # A gateway may keep only a body's start, which is then text like any other.
    if is_body and text.startswith("{") and isinstance(body := parsed(text), dict):
        public = rule.body_without_credentials(body)
        return text if public == body else to_json(public)
    return clean_text(rule.without_credentials(text))
