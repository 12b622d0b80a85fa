"""One case run by hand, as in a test, and its scores."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

import pandas as pd

from evalkit.core.case import Case
from evalkit.core.errors import CheckError, InputError, NotFoundError, suggest
from evalkit.core.interrupts import interruptible
from evalkit.core.metric import Metric
from evalkit.core.output import Output
from evalkit.core.stamps import new_id, new_result_id
from evalkit.core.values import Row, several
from evalkit.display.cards import Card, Displayable
from evalkit.models.hooks import load_http_libraries, watching
from evalkit.runs.case import (
    Outcome,
    ScenarioClient,
    answer_columns,
    case_columns,
    result_error,
    steps_of,
    usage_columns,
    with_transcript,
)
from evalkit.runs.execution import HandRun
from evalkit.runs.targets import as_output
from evalkit.runs.variants import Variant


class Scores(Displayable, Mapping[str, Metric]):
    """The metrics of one result, by name. It is true if the result passed.

    Attributes:
        id: The result's id, for `ws.feedback` and `ws.label`.
        errors: What went wrong, for each metric that could not be measured.
    """

    def __init__(self, outcome: Outcome) -> None:
        rows = outcome.by_metric
        self.id: str = outcome.result["id"]
        self.errors = {name: row["error"] for name, row in rows.items() if row.get("error")}
        self._scenario = outcome.result["scenario"]
        self._metrics = {name: _as_metric(row) for name, row in rows.items()}

    @property
    def passed(self) -> bool:
        """Whether a metric passed, and none failed or had an error."""
        return not self._problems()

    def check(self) -> None:
        """Raise an AssertionError that gives the reasons, unless the result passed.

        >>> scenario.evaluate(output="30 days", expected="30 days").check()
        """
        __tracebackhide__ = True
        if problems := self._problems():
            raise CheckError("\n  ".join([f"{self._scenario} did not pass:", *problems]))

    def __bool__(self) -> bool:
        return self.passed

    def __getitem__(self, name: str) -> Metric:
        if name not in self._metrics:
            raise NotFoundError(f"There is no metric {name!r}. {suggest(name, self._metrics)}")
        return self._metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics)

    def __len__(self) -> int:
        return len(self._metrics)

    def _problems(self) -> list[str]:
        problems = [f"{name} had an error: {error}" for name, error in self.errors.items()]
        for name, metric in self._metrics.items():
            if metric.passed is False:
                problems.append(f"{name} is {metric.value!r}. {metric.reason or ''}".strip())
        if not problems and not any(metric.passed for metric in self._metrics.values()):
            return ["No metric says pass or fail. Add an evaluator, or give one a threshold."]
        return problems

    def _card(self) -> Card:
        rows = [
            (name, metric.value, metric.passed, self.errors.get(name) or metric.reason)
            for name, metric in self._metrics.items()
        ]
        table = pd.DataFrame(rows, columns=["name", "value", "passed", "reason"], dtype=object)
        return Card(self._scenario, table, facts={"passed": self.passed})


@interruptible
class Scenario:
    """One case that your own code answers. `Execution.scenario` makes one.

    Inside its `with` block, the calls of any `ws.client` are cached and linked to its result. An
    exception is recorded as the result's error, and raised again.

    Attributes:
        name: The `scenario` of its result.
        iteration: Which repeat it is.
        client: A client that stays linked on threads that you start. Use it as an `OpenAI()`, or
            call it with your own: `scenario.client(OpenAI(base_url=...))`.
    """

    def __init__(
        self,
        run: HandRun,
        name: str,
        iteration: int,
        variant: Variant,
        tags: Sequence[str],
        caching_keys: Sequence[Any],
    ) -> None:
        self.name = name
        self.iteration = iteration
        self._run = run
        self._variant = variant
        self._tags = (*run.settings.tags, *tags)
        self._caching_keys = caching_keys
        self._caller = run.settings.caller()
        self._scope = self._caller.scope(name, iteration, new_result_id(name), "logs", caching_keys)
        self._scope.label, self._scope.prices = variant.name, variant.prices
        self._inside = contextlib.ExitStack()
        self.client = ScenarioClient(self._scope)
        self._started = time.perf_counter()
        # Until `evaluate`, the case's content is unknown, so it pairs with any of its name.
        self._case = Case(name, version="")
        self._answer = Output(None)
        self._stored = False

    def __enter__(self) -> Self:
        load_http_libraries()
        self._inside.enter_context(watching())
        self._inside.enter_context(self._scope)
        self._started = time.perf_counter()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._inside.close()
        # An assertion about a stored result is a verdict on it, and leaves its scores standing.
        is_verdict = self._stored and isinstance(error, AssertionError)
        if isinstance(error, Exception | SystemExit) and not is_verdict:
            self._store(error)

    def evaluate(
        self,
        input: Any = None,
        *,
        output: Any,
        retrieved: Sequence[Any] | None = None,
        tool_calls: Sequence[Any] | None = None,
        messages: Sequence[Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        evaluators: Iterable[Any] = (),
        **case: Any,
    ) -> Scores:
        """Score the answer and store the result.

        >>> scenario.evaluate("Late?", output="30 days", expected="30 days").check()

        Args:
            input: The question.
            output: The answer, or an `ek.Output`.
            retrieved: The documents that were fetched, best first.
            tool_calls: The tools that were called.
            messages: The whole conversation.
            metadata: Anything else about the answer.
            evaluators: Evaluators for this result, besides the execution's.
            **case: The case's other fields, such as `expected`, `context` and `tags`.
        """
        if self._stored:
            raise InputError(
                f"The scenario {self.name!r} has its result already. For another, open a scenario "
                f"with a new name, or with iteration={self.iteration + 1}."
            )
        self._case = Case.of({**case, "scenario": self.name, "input": input})
        answer = as_output(output)
        given = {"retrieved": retrieved, "tool_calls": tool_calls, "messages": messages}
        fields: Row = {**given, "metadata": metadata}
        changes = {name: value for name, value in fields.items() if value is not None}
        self._answer = as_output(replace(answer, **changes))
        return Scores(self._store(None, several(evaluators)))

    def __repr__(self) -> str:
        return f"Scenario({self.name!r}, iteration={self.iteration})"

    def _store(self, error: BaseException | None, evaluators: Sequence[Any] = ()) -> Outcome:
        elapsed_ms = (time.perf_counter() - self._started) * 1000
        columns = {
            **case_columns(self._case, self._tags),
            **answer_columns(with_transcript(self._answer, self._scope), self._case.metadata),
            **usage_columns(self._answer, self._scope, max(elapsed_ms + self._scope.extra_ms, 0.0)),
            "case_version": self._case.version or None,
            "iteration": self.iteration,
            "error": result_error(self._answer, error, self._scope),
        }
        if self._stored:  # It failed after all. Results never change, so a new one takes its place.
            columns["id"] = new_id()
        judging = self._caller.scope(
            self.name, self.iteration, columns["id"], "evaluator_logs", self._caching_keys
        )
        steps = steps_of(self._scope)
        with watching():
            outcome = self._run.store(
                self._variant, self._case, columns, steps, judging, evaluators
            )
        self._stored = True
        return outcome


def _as_metric(row: Row) -> Metric:
    value = row.get("label") if row.get("value") is None else row["value"]
    low, high = row.get("scale_low"), row.get("scale_high")
    return Metric(
        bool(value) if row.get("kind") == "pass_fail" and value is not None else value,
        name=row["metric"],
        passed=row.get("passed"),
        rating=row.get("rating"),
        reason=row.get("reason"),
        scale=None if low is None or high is None else (low, high),
        higher_is_better=row.get("higher_is_better"),
    )
