"""Checking a list of evaluators up front, then scoring rows with them one at a time."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import duckdb

from evalkit.core.case import CONTENT_FIELDS, Case
from evalkit.core.errors import InputError, suggest, whole_number
from evalkit.core.loop import run_sync
from evalkit.core.values import several
from evalkit.evaluators.expression import Sql
from evalkit.evaluators.identity import identify
from evalkit.evaluators.judge import Dialect
from evalkit.evaluators.judged import together
from evalkit.evaluators.pairwise import Pairwise
from evalkit.evaluators.protocol import REQUIRED, Evaluator, as_evaluator, is_built_in
from evalkit.models.budget import Estimate
from evalkit.models.caller import Scope
from evalkit.models.model import Model, as_model
from evalkit.runs.scoring.expressions import Expression, bound, first_line
from evalkit.runs.scoring.records import Interpret, Record, Recorder
from evalkit.runs.scoring.steps import CALL_FAILED, Step
from evalkit.store import schema
from evalkit.store.selection import Selection
from evalkit.store.store import Store
from evalkit.store.views import field

_MOST_METRICS = 1000
_RANK_HINT = " To compare variants with one another, call dataset.rank(ek.Pairwise())."


class Scorer:
    """Evaluators that have been checked, ready to turn rows into rows of the metrics table.

    Args:
        store: The workspace.
        evaluators: Evaluators or plain functions.
        judge: The model for those that ask for one.
        interpret: Maps each metric to another, or to None to leave it.
        table: The table of the rows.
        concurrency: How many rows a plain function may work on at once; by default one.
        rescoring: Whether the rows are stored already, and so may have metrics.

    Raises:
        InputError: If names clash, a judge is missing, or SQL cannot run.
    """

    def __init__(
        self,
        store: Store,
        evaluators: Iterable[Any] | Any,
        judge: Model | str | None = None,
        interpret: Interpret | None = None,
        table: str = "results",
        concurrency: int | None = None,
        rescoring: bool = False,
    ) -> None:
        self.concurrency = None if concurrency is None else whole_number("concurrency", concurrency)
        if interpret is not None and not callable(interpret):
            raise InputError(f"`interpret` is a function of a Metric, not {interpret!r}.")
        self.store = store
        self.table = schema.SOURCES[table]
        self._everything = Selection(store, table).everything()
        self.columns = self._everything.columns() if rescoring else schema.TABLES[self.table].shown
        self._owners: dict[str, Evaluator] = {}
        self._dialects: dict[Model | None, Dialect] = {}
        self.steps: list[Step] = []
        self.expressions: dict[Step, Expression] = {}
        stored = self._everything.definitions()
        judge = None if judge is None else _as_judge(judge)
        for evaluator in _listed(evaluators):
            self._claim(evaluator, evaluator.name)
            model = model_of(evaluator, judge)
            claim = functools.partial(self._claim, evaluator)
            identity = identify(evaluator, model, interpret)
            recorder = Recorder(evaluator, identity, interpret, claim, stored, rescoring)
            dialect = self._dialects.setdefault(model, Dialect())
            inputs = self._inputs_of(evaluator)
            self.steps.append(Step(evaluator, recorder, inputs, model, dialect, self.concurrency))
        for step in self.steps:
            self._bind(step)

    @property
    def names(self) -> list[str]:
        """The names of the metrics, as far as they are known yet."""
        return [name for step in self.steps for name in step.recorder.blanks]

    @property
    def models(self) -> list[Model]:
        """The judges and embedding models that scoring calls."""
        return [step.model for step in self.steps if step.model]

    @property
    def uses_models(self) -> bool:
        """Whether scoring needs a scope for its calls."""
        return bool(self.models)

    def check_cases(self, cases: Sequence[Case], retrieves: bool = True) -> None:
        """Refuse, before any case is run, an evaluator that asks for what no case has.

        Args:
            cases: The cases.
            retrieves: Whether results may have retrieved documents, as only a target's can.
        """
        keys = {key for case in cases for key in case.metadata}

        def has(name: str) -> bool:
            if name in CONTENT_FIELDS:
                return any(getattr(case, name) is not None for case in cases)
            return retrieves if name == "retrieved" else name in self.columns or name in keys

        if cases:
            self.check_inputs(has, lambda: keys, "case")

    def check_inputs(
        self, has: Callable[[str], bool], keys: Callable[[], Iterable[str]], unit: str
    ) -> None:
        """Refuse an evaluator that could score nothing.

        Args:
            has: Whether any row has a value in a column, or under a key of its metadata.
            keys: Gives the keys of the metadata, to suggest one.
            unit: What to call a row.
        """
        for step in self.steps:
            name = step.evaluator.name
            for group in step.needs:
                if not any(map(has, group)):
                    hint = _RANK_HINT if isinstance(step.evaluator, Pairwise) else ""
                    raise InputError(
                        f"{name!r} needs {' or '.join(map(repr, group))}, which no {unit} has. "
                        f"Add it to the {unit}s, or leave this evaluator out.{hint}"
                    )
            for asked, default in step.inputs.items():
                if default is REQUIRED and asked not in self.columns and not has(asked):
                    raise InputError(
                        f"{name!r} asks for {asked!r}, which is neither a column nor in any "
                        f"{unit}'s metadata. {suggest(asked, [*self.columns, *keys(), 'judge'])} "
                        "A parameter with a default may be absent."
                    )

    def score(self, row: Mapping[str, Any], scope: Scope | None = None) -> list[dict[str, Any]]:
        """A row's metrics, for `store.append`. Plain functions run on this thread."""
        if row.get("error") is not None:
            return self._not_scored(row)
        waiting = [step for step in self.steps if step.waits]
        with scope or nullcontext():
            found = [self._score_here(step, row, scope) for step in self.steps if not step.waits]
            if waiting:
                found += run_sync(together(step.ascore(row, scope) for step in waiting))
        return self.as_rows((row["id"], record) for records in found for record in records)

    async def ascore(
        self, row: Mapping[str, Any], scope: Scope | None = None
    ) -> list[dict[str, Any]]:
        """Like `score`, for the event loop.

        Raises:
            StopError: The budget is spent, or the judge cannot be reached.
            InputError: An evaluator returned a metric under a name that cannot be used.
        """
        if row.get("error") is not None:
            return self._not_scored(row)
        records: list[Record] = []
        waiting = []
        with scope or nullcontext():
            for step in self.steps:
                if step.waits:
                    waiting.append(step)
                elif step in self.expressions:
                    records += self._score_here(step, row, scope)
                else:
                    records += await step.ascore(row, scope)
            if waiting:
                for found in await together(step.ascore(row, scope) for step in waiting):
                    records += found
        return self.as_rows((row["id"], record) for record in records)

    async def estimate(self, row: Mapping[str, Any], scope: Scope) -> Estimate:
        """The calls that scoring a row would make. Nothing is sent."""
        return sum([await step.estimate(row, scope) for step in self.steps], Estimate())

    def finish(self) -> list[dict[str, Any]]:
        """Store, and return, what only the whole run could tell. Call it once rows are stored.

        That is the errors of metrics whose names were learnt late, and the first values of a
        metric that turned out to be of another kind.
        """
        rows = self.as_rows(pair for step in self.steps for pair in step.recorder.owed())
        for step in self.steps:
            while step.recorder.mixed:
                rows += self.as_rows(self._conformed(step.recorder, step.recorder.mixed.pop()))
        if rows:
            self.store.append(metrics=rows)
        return rows

    def columns_read(self, step: Step) -> list[str]:
        """The column behind each input of a step, which is `metadata` for a case's own fields."""
        # A user's metric called `tools` or `relevant` is not the field that a built-in means.
        own_only = is_built_in(step.evaluator) and step not in self.expressions
        columns = schema.TABLES[self.table].columns if own_only else self.columns
        return [name if name in columns else "metadata" for name in step.inputs]

    def _bind(self, step: Step) -> None:
        if isinstance(step.evaluator, Sql):
            self._refuse_own_metrics(step, step.inputs)
            self.expressions[step] = bound(step.evaluator, self.columns)
            step.inputs = dict.fromkeys(self.expressions[step].columns)
            return
        self._refuse_own_metrics(step, self.columns_read(step))
        # A log without output is an embedding, or one whose text was not kept: no empty answer.
        reads_log = self.table != "results" and "output" in step.inputs
        if reads_log and (step.model or is_built_in(step.evaluator)):
            step.needs = [("output",), *step.needs]

    def _score_here(self, step: Step, row: Mapping[str, Any], scope: Scope | None) -> list[Record]:
        if step not in self.expressions:
            return step.score(row, scope)
        try:
            value = self.expressions[step].on_row(self.table, row)
        except duckdb.Error as error:
            return step.recorder.failed(row["id"], first_line(error))
        return step.recorder.returned(row["id"], value)

    def _not_scored(self, row: Mapping[str, Any]) -> list[dict[str, Any]]:
        found = (step.recorder.failed(row["id"], CALL_FAILED) for step in self.steps)
        return self.as_rows((row["id"], record) for records in found for record in records)

    def as_rows(self, pairs: Iterable[tuple[str, Record]]) -> list[dict[str, Any]]:
        """Rows' ids with their records, as rows for `store.append`."""
        return [
            dict(zip(Record._fields, record, strict=True), row_id=row_id, row_table=self.table)
            for row_id, record in pairs
        ]

    def _conformed(self, recorder: Recorder, name: str) -> Iterator[tuple[str, Record]]:
        blank = recorder.blanks[name]
        value, label, passed, reason, kind, evaluator = (
            field(name, part)
            for part in ("value", "label", "passed", "reason", "kind", "evaluator")
        )
        sql = f"""select id, {value} as value, {label} as label, {passed} as passed,
            {reason} as reason from rows
            where {evaluator} = $evaluator and {kind} in ('label', 'pass_fail') and {kind} != $kind
                and ({value} is not null or {label} is not null)"""
        weaker = self._everything.query(sql, {"evaluator": recorder.identity, "kind": blank.kind})
        for row in weaker.to_pylist():
            yield row.pop("id"), recorder.conformed(blank._replace(**row))

    def _inputs_of(self, evaluator: Evaluator) -> dict[str, Any]:
        inputs = evaluator.inputs()
        if "**" in inputs:
            inputs = dict.fromkeys(schema.TABLES[self.table].shown) | inputs
        return {name: default for name, default in inputs.items() if name not in ("judge", "**")}

    def _claim(self, evaluator: Evaluator, name: str) -> None:
        owner = self._owners.setdefault(name.lower(), evaluator)
        if owner is not evaluator:
            raise InputError(
                f"Two evaluators give a metric called {name!r}. Rename one with name=..."
            )
        try:
            if len(self._owners) > _MOST_METRICS:
                raise InputError(
                    f"{evaluator.name!r} returns over {_MOST_METRICS:,} metrics, each of which "
                    "would be a column. Give its metrics fixed names."
                )
            self.store.check_metric_names([name], self.table)
        except InputError:
            del self._owners[name.lower()]
            raise

    def _refuse_own_metrics(self, step: Step, names: Iterable[str]) -> None:
        for name in names:
            if name.lower() in self._owners:
                raise InputError(
                    f"{step.evaluator.name!r} reads {name!r}, a metric that this same call writes. "
                    "Score that first, and then call evaluate() again for this one."
                )


def _listed(given: Iterable[Any] | Any) -> list[Evaluator]:
    """The evaluators that store something."""
    evaluators = [as_evaluator(item) for item in several(given)]
    if len(set(map(id, evaluators))) < len(evaluators):
        raise InputError("The same evaluator is in the list twice. Remove one.")
    return [evaluator for evaluator in evaluators if not evaluator.reports]


def _as_judge(judge: Any) -> Model:
    if not isinstance(judge, Model | str):
        raise InputError(
            f"A judge is a model's name or an ek.Model, not {type(judge).__name__}. "
            'For a client of your own, write ek.Model("gpt-5-mini", client=client).'
        )
    return as_model(judge)


def model_of(evaluator: Evaluator, judge: Model | str | None) -> Model | None:
    """The model that an evaluator calls, if it calls one."""
    if "judge" not in evaluator.inputs():
        return None
    own = evaluator.own_model()
    if own is None and judge is None:
        raise InputError(
            f'{evaluator.name!r} needs a judge. Pass judge="gpt-5-mini" or judge=ek.Model(...).'
        )
    return _as_judge(judge if own is None else own)
