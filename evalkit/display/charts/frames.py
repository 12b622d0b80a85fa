"""The tables that charts are drawn from: their variants, measures and caveats."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import pandas as pd

from evalkit.analysis.columns import key_columns, key_text, select_list
from evalkit.analysis.sides import UNNAMED
from evalkit.core.values import Row, is_missing
from evalkit.display.formats import Unit, counted, interval, quantity, unit_of
from evalkit.store.selection import Selection

MOST_VARIANTS = 60
NO_ROWS = "Nothing to draw. Widen the filter, or add a metric with evaluate()."


def records(table: pd.DataFrame) -> list[Row]:
    """A table's rows."""
    return cast(list[Row], table.to_dict("records"))


def by_columns(summary: pd.DataFrame) -> list[str]:
    """The columns that a summary is grouped by."""
    return list(summary.columns[: list(summary.columns).index("metric")])


def in_words(columns: Sequence[str]) -> str:
    """Names as a phrase, such as `execution, model and prompt`."""
    return " and ".join(filter(None, [", ".join(columns[:-1]), *columns[-1:]]))


def variant_name(row: Row, by: Sequence[str]) -> str:
    """What a row's group is called."""
    texts = (_text(row[name]) for name in by if not is_missing(row[name]))
    return " / ".join(texts) or (UNNAMED if by else "all")


def variant_parts(rows: Iterable[Row], by: Sequence[str]) -> dict[str, list[str]]:
    """The name of each group among some rows, with its value in each of the columns."""
    return {variant_name(row, by): [_text(row[name]) for name in by] for row in rows}


def _text(key: Any) -> str:
    if is_missing(key):
        return UNNAMED
    # Pandas turns a column of whole numbers into floats once one is missing.
    return str(key).removesuffix(".0") if isinstance(key, float) else key_text(key)


def named_sql(rows: Selection, by: Sequence[str], facts: dict[str, str]) -> str:
    """SQL for some facts of each row, and for its `variant` as `variant_name` would give it."""
    keys = key_columns(rows, by)
    texts = ", ".join(f"{key}::varchar" for key in keys)
    name = f"coalesce(nullif(concat_ws(' / ', {texts}), ''), '(none)')" if keys else "'all'"
    return f"""select {name} as variant, {", ".join(facts)}
        from (select {select_list(keys | facts)} from rows)"""


def first_variants(table: pd.DataFrame, by: Sequence[str]) -> tuple[pd.DataFrame, list[str], str]:
    """The rows of as many variants as a chart can hold, their names, and a remark if it is cut."""
    each = [variant_name(row, by) for row in records(table)]
    names = list(dict.fromkeys(each))
    kept = names[:MOST_VARIANTS]
    remark = f" The first {len(kept)} of {len(names):,} variants." if kept != names else ""
    return table[[name in kept for name in each]], kept, remark


def by_measure(summary: pd.DataFrame) -> dict[str, list[Row]]:
    """A summary's rows, under the heading of each thing that was measured in one way."""
    by = by_columns(summary)
    # A summary renames a column of its own when rows are grouped by one of that name.
    own = [f"metric_{name}" if name in by else name for name in ("label", "evaluator")]
    groups: dict[str, list[Row]] = {}
    for row in records(summary):
        label, evaluator = map(row.get, own)
        row["is_share"] = not is_missing(label)
        heading = row["metric"] + (f": {label}" if row["is_share"] else "")
        heading += "" if is_missing(evaluator) else f" by {evaluator}"
        groups.setdefault(heading, []).append(row)
    return groups


def measure_of(table: pd.DataFrame, row: Row) -> Row:
    """The kind, scale and direction of a row's metric, where the table knows them."""
    return dict(table.attrs.get("measures", {}).get(row["metric"], {}))


def direction(table: pd.DataFrame, row: Row) -> str:
    """A reminder for the metrics on which less is more."""
    return "lower is better" if measure_of(table, row).get("higher_is_better") is False else ""


def row_unit(table: pd.DataFrame, row: Row) -> Unit:
    """The unit of a row's mean. That of a label is its share."""
    kind = "pass_fail" if row.get("is_share") else measure_of(table, row).get("kind")
    return unit_of(row["metric"], kind)


def described(row: Row, unit: Unit) -> list[str]:
    """A summary row, as the lines of a tooltip."""
    return [
        f"{row['metric']}: {quantity(row['mean'], unit)}",
        f"95% interval: {interval(row['low'], row['high'], unit)}",
        ", ".join(filter(None, [f"n = {row['n']:,}{in_clusters(row)}", caveat(row)])),
        ""
        if is_missing(rate := row.get("response_rate"))
        else f"{quantity(rate, 'percent')} rated",
        f"{row['missing']:,} missing" if row.get("missing") else "",
    ]


def in_clusters(row: Row) -> str:
    """How many independent groups a row's `n` is in, if they are fewer."""
    count = known(row.get("clusters"))
    return f" in {counted(int(count), 'independent cluster')}" if count and count < row["n"] else ""


def caveat(row: Row) -> str:
    """What a row's number leaves out, which a chart must not hide."""
    errors, not_run = (known(row.get(name)) for name in ("errors", "not_run"))
    parts = [errors and counted(int(errors), "error"), not_run and f"{not_run:,.0f} not run"]
    parts.append((cut_off := known(row.get("cut_off"))) and f"{cut_off:,.0f} cut off")
    return ", ".join(part for part in parts if part)


def with_errors_failing(table: pd.DataFrame, row: Row) -> float | None:
    """What a pass/fail metric's mean would be if its errors were failures; else just the mean."""
    measure, rate = measure_of(table, row), known(row.get("pass_rate"))
    if not row.get("errors") or rate is None or measure.get("kind") != "pass_fail":
        return known(row["mean"])
    return 1 - rate if measure["higher_is_better"] is False else rate


def known(value: Any) -> float | None:
    """A number that can be drawn, or None."""
    return None if is_missing(value) or abs(value) == float("inf") else float(value)


def whiskers(rows: Sequence[Row], centre: str, colour: str) -> dict[str, Any]:
    """Plotly's error bars for rows that have `low` and `high`."""

    def reach(row: Row, end: str) -> float | None:
        middle, far = known(row[centre]), known(row[end])
        return None if middle is None or far is None else abs(far - middle)

    return {
        "array": [reach(row, "high") for row in rows],
        "arrayminus": [reach(row, "low") for row in rows],
        "color": colour,
        "thickness": 2,
        "width": 3,
    }
