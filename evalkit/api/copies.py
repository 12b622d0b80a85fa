"""What still holds the text of deleted rows: things that were made from them, and may be wanted."""

import ast
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from evalkit.api.optimization import Optimizations
from evalkit.display.formats import counted
from evalkit.optimize.record import KIND as OPTIMIZATIONS
from evalkit.optimize.spending import calls_of
from evalkit.runs.evaluation import KIND as EVALUATIONS
from evalkit.store import conditions, schema
from evalkit.store.deletion import CLEANED_SCENARIO, Deletion
from evalkit.store.doomed import is_doomed
from evalkit.store.selection import Selection
from evalkit.store.store import Store
from evalkit.store.views import TEXTS

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_SHORTEST_QUOTE = 4


@dataclass(frozen=True)
class Copy:
    """Something that holds the text.

    Attributes:
        words: What it is.
        rows: Rows to delete in order to be rid of it.
        discard: Removes whatever else it consists of.
    """

    words: str
    rows: Selection | None = None
    discard: Callable[[], object] | None = None


def find_copies(plan: Deletion) -> list[Copy]:
    """The copies that a deletion would leave. They are traced by ids and names of cases."""
    # A log's id is the name of the case made from it. A case that other results have is not gone.
    plan.now.db.execute(f"""create temp table gone_cases as
        select id as scenario from doomed where row_table = 'logs' union all
        select scenario from {plan.now.stored("results")} group by scenario
        having bool_and({is_doomed("results")})""").complete()
    return [*_results(plan), *_cleaned_calls(plan), *_optimizations(plan), *_filters(plan)]


def _results(plan: Deletion) -> Iterator[Copy]:
    now = plan.now
    ids = _column(
        plan,
        f"""select id from {now.stored("results")} where not {is_doomed("results")} and (
            {is_doomed("logs", "scenario")}
            or id in (select result_id from {now.stored("logs")} where {is_doomed("logs")}))""",
    )
    if ids:
        words = f"{counted(len(ids), 'result')} that these logs produced or were replayed as"
        yield Copy(words, Selection(plan.store, "history").matching({"id": ids}))


def _cleaned_calls(plan: Deletion) -> Iterator[Copy]:
    for table in ("logs", "evaluator_logs"):
        if ids := _column(plan, f"select id from {_calls_of_cases(plan, table, CLEANED_SCENARIO)}"):
            words = f"{counted(len(ids), 'call')} in {table}, for results that clean() removed"
            yield Copy(words, Selection(plan.store, table).matching({"id": ids}))


def _optimizations(plan: Deletion) -> Iterator[Copy]:
    store = plan.store
    calls = _calls_of_cases(plan, "evaluator_logs", "scenario")
    names = dict(
        plan.now.db.execute(f"""select distinct metadata ->> 'optimization_id' as job,
            metadata ->> 'optimization' from {calls} and job is not null""").fetchall()
    )
    for name, record in store.documents.all(OPTIMIZATIONS).items():
        used = "select 1 from gone_cases where scenario in (select unnest(?::varchar[])) limit 1"
        if _column(plan, used, record.get("scenarios", [])):
            names[record["id"]] = name
    prompts = store.documents.all("prompts") if names else {}
    for job, name in names.items():
        # All of its calls: examples and proposals carry one case's text into those of others.
        yield Copy(
            f"the optimization {name!r} and its calls, which used these rows as cases",
            calls_of(store, job),
            partial(_discard_optimization, store, name, job),
        )
        for prompt, saved in prompts.items():
            if any(version["optimization"] == name for version in saved["versions"]):
                yield Copy(
                    f"perhaps the prompt {prompt!r}, promoted from it, and the results and calls "
                    "made with that prompt, which are for you to read and delete"
                )


def _discard_optimization(store: Store, name: str, job: str) -> None:
    if (store.documents.get(OPTIMIZATIONS, name) or {}).get("id") == job:
        del Optimizations(store)[name]


def _filters(plan: Deletion) -> Iterator[Copy]:
    documents, filters = plan.store.documents, []
    for name, saved in documents.all("datasets").items():
        each = Selection.load(plan.store, saved).conditions
        code = (
            c.sql if isinstance(c, conditions.Expression) else conditions.in_code(c) for c in each
        )
        filters.append(("datasets", "saved dataset", name, " ".join(code)))
    for name, record in documents.all(EVALUATIONS).items():
        words = " ".join(entry["filter"] for entry in record.get("datasets", ()))
        filters.append((EVALUATIONS, "evaluation", name, words))
    for kind, noun, name, text in filters:
        is_on_text = any(column in text for column in (*TEXTS, "scenario"))
        if is_on_text and any(_is_only_in_doomed(plan, quote) for quote in _quotes(text)):
            discard = partial(documents.delete, kind, name)
            yield Copy(f"the filter of the {noun} {name!r}", discard=discard)


def _quotes(code: str) -> Iterator[str]:
    for quoted in _QUOTED.findall(code):
        with suppress(SyntaxError, ValueError):
            if len(text := ast.literal_eval(quoted).strip("%")) >= _SHORTEST_QUOTE:
                yield text


def _is_only_in_doomed(plan: Deletion, text: str) -> bool:
    """A text that other rows have too, such as an application's name, tells nothing of these."""

    def occurs(table: str, *, among_doomed: bool) -> bool:
        columns = [name for name in (*TEXTS, "scenario") if name in schema.TABLES[table].columns]
        holds = " or ".join(f"contains({name}, $1)" for name in columns)
        sql = f"select 1 from {plan.now.stored(table)} where {is_doomed(table)} = {among_doomed}"
        return bool(_column(plan, f"{sql} and ({holds}) limit 1", text))

    return any(
        occurs(table, among_doomed=True) and not occurs(table, among_doomed=False)
        for table in ("results", "logs")
    )


def _calls_of_cases(plan: Deletion, table: str, key: str) -> str:
    return f"""{plan.now.stored(table)} where result_id is not null and not {is_doomed(table)}
        and (metadata ->> '{key}') in (from gone_cases)"""


def _column(plan: Deletion, sql: str, *params: Any) -> list[Any]:
    return [value for (value,) in plan.now.db.execute(sql, params).fetchall()]
