"""Checking a list of evaluators up front, then scoring rows with them one at a time."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from evalkit.analysis.evaluator_records import record_evaluator
from evalkit.core.case import CONTENT_FIELDS, Case
from evalkit.core.concurrency import run_sync
from evalkit.core.errors import InputError, suggest, whole_number
from evalkit.core.values import Row, several
from evalkit.evaluators.expression import Sql
from evalkit.evaluators.identity import as_code, identify
from evalkit.evaluators.judge import Dialect
from evalkit.evaluators.judged import together
from evalkit.evaluators.pairwise import Pairwise
from evalkit.evaluators.protocol import REQUIRED, Evaluator, as_evaluator
from evalkit.models.budget import CallEstimate
from evalkit.models.caller import Scope
from evalkit.models.model import Model, as_model
from evalkit.runs.scoring.bound import CALL_FAILED, BoundEvaluator
from evalkit.runs.scoring.grading import Grader, Interpret, MetricRecord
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

    Attributes:
        evaluators: Each evaluator, ready to be called.
        graders: For each, what makes metrics of its values.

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
        self._interpret = interpret
        self._is_recorded = False
        self.graders: list[Grader] = []
        stored = self._everything.definitions()
        judge = None if judge is None else _as_judge(judge)
        models = []
        for evaluator in _listed(evaluators):
            self._claim(evaluator, evaluator.name)
            models.append(model := model_of(evaluator, judge))
            claim = functools.partial(self._claim, evaluator)
            identity = identify(evaluator, model, interpret)
            self.graders.append(Grader(evaluator, identity, interpret, claim, stored, rescoring))
        dialects = {model: Dialect() for model in models}
        self.evaluators = [
            self._bind(grader.evaluator, model, dialects[model])
            for grader, model in zip(self.graders, models, strict=True)
        ]

    def __getstate__(self) -> dict[str, Any]:
        """What a worker of a cluster gets. It calls evaluators, and grades nothing."""
        sent = ("evaluators", "table", "columns", "concurrency")
        return {name: vars(self)[name] for name in sent}

    @property
    def names(self) -> list[str]:
        """The names of the metrics, as far as they are known yet."""
        return [name for grader in self.graders for name in grader.blanks]

    @property
    def models(self) -> list[Model]:
        """The judges and embedding models that scoring calls."""
        return [each.model for each in self.evaluators if each.model]

    @property
    def traced(self) -> set[str]:
        """The inputs that come from the rows' steps."""
        return {name for each in self.evaluators for name in each.traced}

    @property
    def uses_models(self) -> bool:
        """Whether scoring needs a scope for its calls."""
        return bool(self.models)

    def check_cases(self, cases: Sequence[Case], retrieves: bool, has_steps: bool) -> None:
        """Refuse, before any case is run, an evaluator that asks for what no case has.

        Args:
            cases: The cases.
            retrieves: Whether results may have retrieved documents, as only a target's can.
            has_steps: Likewise for steps.
        """
        keys = {key for case in cases for key in case.metadata}

        def has(name: str) -> bool:
            if name in CONTENT_FIELDS:
                return any(getattr(case, name) is not None for case in cases)
            if name == "retrieved":
                return retrieves
            return name in self.columns or name in keys or (has_steps and name == "steps")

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
        for bound in self.evaluators:
            name = bound.evaluator.name
            for group in bound.needs:
                if not any(map(has, group)):
                    hint = _RANK_HINT if isinstance(bound.evaluator, Pairwise) else ""
                    raise InputError(
                        f"{name!r} needs {' or '.join(map(repr, group))}, which no {unit} has. "
                        f"Add it to the {unit}s, or leave this evaluator out.{hint}"
                    )
            for asked, default in bound.inputs.items():
                if default is REQUIRED and asked not in self.columns and not has(asked):
                    raise InputError(
                        f"{name!r} asks for {asked!r}, which is neither a column nor in any "
                        f"{unit}'s metadata. {suggest(asked, [*self.columns, *keys(), 'judge'])} "
                        "A parameter with a default may be absent."
                    )

    def call(self, row: Row, scope: Scope | None = None) -> list[Any]:
        """What each evaluator returns for a row. Plain functions run on this thread.

        Raises:
            StopError: The budget is spent, or the judge cannot be reached.
        """
        if row.get("error") is not None:
            return [CALL_FAILED] * len(self.evaluators)
        with scope or nullcontext():
            values = {each: each.call(row, scope) for each in self.evaluators if not each.waits}
            if len(values) < len(self.evaluators):
                values |= run_sync(self._call_waiting(row, scope))
        return [values[each] for each in self.evaluators]

    async def acall(self, row: Row, scope: Scope | None = None) -> list[Any]:
        """Like `call`, for the event loop."""
        if row.get("error") is not None:
            return [CALL_FAILED] * len(self.evaluators)
        with scope or nullcontext():
            values = {e: await e.acall(row, scope) for e in self.evaluators if not e.waits}
            if len(values) < len(self.evaluators):
                values |= await self._call_waiting(row, scope)
        return [values[each] for each in self.evaluators]

    def grade(self, row_id: str, values: Sequence[Any]) -> list[dict[str, Any]]:
        """A row's metrics, for `store.append`, from what `call` gave.

        Raises:
            InputError: An evaluator returned a metric under a name that cannot be used.
        """
        pairs = zip(self.graders, values, strict=True)
        return self._as_rows(
            (row_id, record) for grader, value in pairs for record in grader.grade(row_id, value)
        )

    def reconcile(self) -> list[dict[str, Any]]:
        """The metrics of the rows that failed before later ones showed the metrics' names."""
        return self._as_rows(pair for grader in self.graders for pair in grader.reconcile())

    async def estimate(self, row: Row, scope: Scope) -> CallEstimate:
        """The calls that scoring a row would make. Nothing is sent."""
        return sum([await each.estimate(row, scope) for each in self.evaluators], CallEstimate())

    def finish(self) -> list[dict[str, Any]]:
        """Store, and return, what only the whole run could tell. Call it once rows are stored.

        That is what `reconcile` gives, and the first values of a metric that turned out to be of
        another kind.
        """
        rows = self.reconcile()
        for grader in self.graders:
            while grader.mixed:
                rows += self._as_rows(self._conformed(grader, grader.mixed.pop()))
        if rows:
            self.store.append(metrics=rows)
        if not self._is_recorded:
            for grader, bound in zip(self.graders, self.evaluators, strict=True):
                code = as_code(bound.evaluator, bound.model, self._interpret)
                record_evaluator(self.store, grader.identity, bound.names_read(), *code)
            self._is_recorded = True
        return rows

    async def _call_waiting(self, row: Row, scope: Scope | None) -> dict[BoundEvaluator, Any]:
        waiting = [each for each in self.evaluators if each.waits]
        values = await together(each.acall(row, scope) for each in waiting)
        return dict(zip(waiting, values, strict=True))

    def _bind(self, evaluator: Evaluator, model: Model | None, dialect: Dialect) -> BoundEvaluator:
        if isinstance(evaluator, Sql):  # Before DuckDB says that there is no such column.
            self._refuse_own_metrics(evaluator, evaluator.inputs())
        bound = BoundEvaluator(
            evaluator, self.table, self.columns, model, dialect, self.concurrency
        )
        self._refuse_own_metrics(evaluator, bound.columns)
        return bound

    def _as_rows(self, pairs: Iterable[tuple[str, MetricRecord]]) -> list[dict[str, Any]]:
        """Rows' ids with their records, as rows for `store.append`."""
        return [
            dict(
                zip(MetricRecord._fields, record, strict=True), row_id=row_id, row_table=self.table
            )
            for row_id, record in pairs
        ]

    def _conformed(self, grader: Grader, name: str) -> Iterator[tuple[str, MetricRecord]]:
        blank = grader.blanks[name]
        value, label, passed, reason, kind, evaluator = (
            field(name, part)
            for part in ("value", "label", "passed", "reason", "kind", "evaluator")
        )
        sql = f"""select id, {value} as value, {label} as label, {passed} as passed,
            {reason} as reason from rows
            where {evaluator} = $evaluator and {kind} in ('label', 'pass_fail') and {kind} != $kind
                and ({value} is not null or {label} is not null)"""
        rows = self._everything.with_columns(value, label, passed, reason, kind, evaluator)
        weaker = rows.query(sql, {"evaluator": grader.identity, "kind": blank.kind})
        for row in weaker.to_pylist():
            yield row.pop("id"), grader.conformed(blank._replace(**row))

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

    def _refuse_own_metrics(self, evaluator: Evaluator, names: Iterable[str]) -> None:
        for name in names:
            if name.lower() in self._owners:
                raise InputError(
                    f"{evaluator.name!r} reads {name!r}, a metric that this same call writes. "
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
