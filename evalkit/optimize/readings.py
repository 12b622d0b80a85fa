"""A scored result, reduced to what a search keeps of it."""

from evalkit.core.errors import InputError
from evalkit.core.metric import Definition
from evalkit.core.thoughts import answer_only
from evalkit.optimize.ledger import Ledger, Trial
from evalkit.optimize.objective import USAGE
from evalkit.optimize.plan import Plan
from evalkit.runs.results import Outcome, Row


def read_outcome(plan: Plan, ledger: Ledger, candidate: int, outcome: Outcome) -> Trial:
    """The trial of an outcome. What it shows of its metrics' scales goes into the ledger."""
    result = outcome.result
    # An evaluator that has never yet succeeded has no metric to put its error under.
    rows = [*outcome.metrics, *plan.runner.scorer.reconcile()]
    values = {}
    for row in rows:
        if reading := _reading(row, is_capped=row["metric"] in (plan.config.caps or ())):
            definition, values[row["metric"]] = reading
            if ledger.definitions.get(definition.metric) != definition:
                ledger.add(definition)
    if result["error"] is None:  # A call that failed fast is neither fast nor cheap.
        values |= {name: result[name] for name in USAGE if result[name] is not None}
        _check(plan, ledger, result["scenario"], values)
    errors = {row["metric"]: row["error"] for row in rows if row["error"]}
    reasons = [f"{row['metric']}: {row['reason']}" for row in rows if row["reason"]]
    details = {name: result[name] for name in ("output", "tool_calls", "retrieved")}
    # An answer may become an example in the prompt, which should not teach thinking aloud.
    details["output"] = answer_only(details["output"])
    if plan.config.user or plan.config.target:  # Otherwise they only repeat the prompt.
        details["messages"] = result["messages"]
    return Trial(
        candidate,
        result["scenario"],
        values,
        failed=tuple(errors),
        error=result["error"] or next(iter(errors.values()), None),
        dollars=outcome.dollars,
        details=details | {"reason": "\n".join(reasons) or None},
    )


def _check(plan: Plan, ledger: Ledger, scenario: str, values: dict[str, float]) -> None:
    """Refuse what only a result can show to be unusable."""
    if plan.needs_cost and "cost" not in values:
        raise InputError(
            f"Cost cannot be weighed or limited, because that of the case {scenario!r} is "
            "unknown. Have the target call priced models through ws.client()."
        )
    for name, definition in ledger.definitions.items():
        is_weighed = definition.kind == "unbounded" and plan.weights.get(name, 1)
        if is_weighed and not 0 <= values.get(name, 0) <= 1:
            raise InputError(
                f"{name!r} gave {values[name]:g}, but has no scale by which to weigh it. Declare "
                f"one, as in ek.evaluator(..., scale=(0, 10)), or pass weights={{{name!r}: 0}}."
            )


def _reading(row: Row, is_capped: bool) -> tuple[Definition, float] | None:
    """A metric as a number. One with no scale counts by whether it passed, if it says."""
    name, kind = row["metric"], row["kind"]
    if kind in ("label", "unbounded") and row["passed"] is not None and not is_capped:
        return Definition(name, "pass_fail"), float(row["passed"])
    if row["value"] is None:
        return None
    scale = row["scale_low"], row["scale_high"]
    return Definition(name, kind, *scale, row["higher_is_better"]), float(row["value"])
