"""The cases behind a paired comparison, with both outputs side by side."""

from typing import Literal

import pandas as pd
import pyarrow as pa

from evalkit.analysis.measures import Measure
from evalkit.analysis.pairing import Pairing, change_sql
from evalkit.store.encoding import decode_columns

Change = Literal["worse", "error", "better", "same"]
CHANGES: tuple[Change, ...] = ("worse", "error", "better", "same")
COLUMNS = (
    *("variant", "scenario", "metric", "change", "baseline_value", "value", "diff", "input"),
    *("expected", "baseline_output", "output", "baseline_reason", "reason", "baseline_id", "id"),
)


def changed_cases(
    pairing: Pairing, measure: Measure, change: Change | None, limit: int | None
) -> pd.DataFrame:
    """One candidate's cases on one measure: the worse first, and the largest changes first.

    With repeats, the values are the cases' means, and the outputs are the pair of repeats that
    shows the change best.
    """
    wanted = "true" if change is None else f"change = '{change}'"
    order = f"list_position({list(CHANGES)}, change), abs(diff) desc, scenario"
    page = f"""select scenario, change, baseline_value, value, diff, baseline_id, result as new_id
        from ({_cases(pairing, measure)}) where change is not null and {wanted}
        order by {order} {"" if limit is None else f"limit {limit:d}"}"""
    found = (
        pairing.rows_for(measure)
        .with_columns("input", "output")
        .query(
            f"""with page as materialized ({page}), texts as materialized (
            select id, input, expected, output, json_fields,
                coalesce(error, {measure.reason}) as reason
            from rows where id in (select unnest([baseline_id, new_id]) from page)
        )
        select scenario, change, baseline_value, value, diff, baseline_id, new.id,
            coalesce(new.input, old.input) as input,
            coalesce(new.expected, old.expected) as expected,
            new.output, new.reason, new.json_fields, old.output as baseline_output,
            old.reason as baseline_reason, old.json_fields as baseline_fields
        from page join texts as old on old.id = baseline_id join texts as new on new.id = new_id
        order by {order}""",
            pairing.params,
        )
    )
    frame: pd.DataFrame = found.drop_columns(["json_fields", "baseline_fields"]).to_pandas()
    old = pa.table({"output": found["baseline_output"], "json_fields": found["baseline_fields"]})
    given = decode_columns(found, ["input", "expected", "output"])
    given["baseline_output"] = decode_columns(old, ["output"])["output"]
    for name, values in given.items():
        frame[name] = pd.Series(values, dtype=object)
    return frame


def count_changes(pairing: Pairing, measure: Measure) -> dict[Change, int]:
    """How many of one candidate's cases had each kind of change."""
    sql = f"select change, count(*) as n from ({_cases(pairing, measure)}) group by change"
    found = {
        row["change"]: row["n"]
        for row in pairing.rows_for(measure).query(sql, pairing.params).to_pylist()
    }
    return {change: found.get(change, 0) for change in CHANGES}


def _cases(pairing: Pairing, measure: Measure) -> str:
    """SQL for each shared case's values and change, and the ids of the results to show."""
    direction = 1 if measure.higher_is_better else -1
    values = {"result": "id", "score": measure.value, "broken": measure.error}
    aggregates: dict[str, str] = {}
    for side, test in (("old", "old"), ("new", "not old")):
        merit = f"if({test}, {direction} * score, null)"
        aggregates |= {
            f"{side}_mean": f"avg(if({test}, score, null))",
            f"{side}_best": f"arg_max(result, {merit})",
            f"{side}_worst": f"arg_min(result, {merit})",
            f"{side}_error": f"min(if({test} and broken, result, null))",
        }
    gain = f"{direction} * (new_mean - old_mean)"
    either = "coalesce({0}_error, {0}_best)"
    cases = f"""select scenario,
            avg(if(new_mean is not null, old_mean, null)) as before,
            avg(if(old_mean is not null, new_mean, null)) as after,
            arg_min([old_best, new_worst], {gain}) as largest_loss,
            arg_max([old_worst, new_best], {gain}) as largest_gain,
            avg(old_mean) as old_alone, avg(new_mean) as new_alone,
            min({either.format("old")}) as old_any, min({either.format("new")}) as new_any
        from ({pairing.select(values, aggregates)}) group by scenario, content"""
    return f"""select scenario, {change_sql("before", "after")} as diff,
            coalesce(before, old_alone) as baseline_value, coalesce(after, new_alone) as value,
            case when {direction} * diff < 0 then 'worse' when diff <> 0 then 'better'
                when diff = 0 then 'same'
                when old_any is not null and new_any is not null then 'error' end as change,
            coalesce(if(change = 'worse', largest_loss, largest_gain)[1], old_any) as baseline_id,
            coalesce(if(change = 'worse', largest_loss, largest_gain)[2], new_any) as result
        from ({cases})"""
