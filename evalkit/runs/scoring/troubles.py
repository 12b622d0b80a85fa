"""Warning, once rows are scored, of the evaluators that failed or gave nothing."""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from evalkit.core.errors import warn
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.scoring.steps import CALL_FAILED


class Troubles:
    """Keeps count as tables of metrics go by. A row whose own call failed is no trouble."""

    def __init__(self) -> None:
        self._errors: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._reached: set[str] = set()  # The evaluators that ran on some row without an error.
        self._answered: set[str] = set()  # Those that gave a value, or said why not.

    def note(self, metrics: pa.Table) -> None:
        """Take in some rows of the metrics table."""
        if not len(metrics):
            return
        evaluators, errors = metrics["evaluator"], metrics["error"].cast(pa.string())
        answered = failed = pc.fill_null(pc.not_equal(errors, CALL_FAILED), False)
        for name in ("value", "label", "reason"):
            answered = pc.or_(answered, metrics[name].is_valid())
        self._answered.update(evaluators.filter(answered).unique().to_pylist())
        self._reached.update(evaluators.filter(errors.is_null()).unique().to_pylist())
        names = metrics["metric"].filter(failed).cast(pa.string()).to_pylist()
        for name, error in zip(names, errors.filter(failed).to_pylist(), strict=True):
            self._errors[name] += 1
            self._examples.setdefault(name, error)

    def warn(self, scorer: Scorer) -> None:
        """Warn at the user's line that called `evaluate`."""
        for step in scorer.steps:
            if step.recorder.identity in self._reached - self._answered:
                warn(f"{step.evaluator.name!r} gave no value on any row. Does it lack a `return`?")
        for name, count in self._errors.items():
            warn(
                f"{name!r} has an error in place of a value on {count:,} row{'s' * (count > 1)}. "
                f"The first: {self._examples[name]}"
            )
