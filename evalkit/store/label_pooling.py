"""The SQL that makes one value of several people's labels.

Each person's label is a row of `metrics`. They are pooled when they are read, so that labels from
any number of processes and merged workspaces count alike.
"""

from collections.abc import Iterable

from evalkit.store.sql import literal

HUMAN = "human"


def newest_by_person(metrics: str, where: str) -> str:
    """SQL for each person's newest label of each row. Labels without a name are one person's."""
    return f"""select * from {metrics} where evaluator = '{HUMAN}' and {where}
    qualify row_number() over (
        partition by row_table, row_id, metric, labeller order by created_at desc) = 1"""


def pooled(metrics: str, names: Iterable[str]) -> str:
    """SQL for the rows of `metrics`, with one for all people's labels of some metrics.

    It has their mean or, for classes, the commonest, and of equally common ones the newest. It
    passes by their majority, and with people evenly split it neither passes nor fails.
    """
    if not (listed := ", ".join(map(literal, sorted(set(names))))):
        return metrics
    shared, counts = f"metric in ({listed})", "filter (coalesce(label, value::varchar) is not null)"
    definition = ", ".join(
        f"arg_max_null({name}, created_at) {counts} as {name}"
        for name in ("kind", "scale_low", "scale_high", "higher_is_better")
    )
    # The label `expected` is an answer, of which a later one corrects an earlier one.
    votes = (
        "if(metric = 'expected', 1, count(*) over (partition by row_table, row_id, metric, label))"
    )
    is_pooled = f"{shared} and evaluator is not distinct from '{HUMAN}'"
    return f"""(select * from {metrics} where not ({is_pooled})
union all by name
select row_table, row_id, metric, evaluator, max(created_at) as created_at, avg(value) as value,
    arg_max(label, (votes, created_at)) as label,
    nullif(avg(passed::int), 0.5) > 0.5 as passed,
    if(count(*) = 1, any_value(reason), string_agg(
        coalesce(labeller || ': ', '') || reason, chr(10) order by created_at)) as reason,
    {definition}
from (select *, {votes} as votes from ({newest_by_person(metrics, shared)}))
group by row_table, row_id, metric, evaluator)"""
