"""What a workspace records of each evaluator, beyond its identity in `metrics.evaluator`."""

from collections.abc import Sequence
from typing import Any

from evalkit.analysis.columns import has_cases
from evalkit.store.selection import Selection
from evalkit.store.store import Store
from evalkit.store.views import field

EVALUATORS = "evaluators"


def record_evaluator(
    store: Store, identity: str, inputs: Sequence[str], code: str, options: str
) -> None:
    """Record an evaluator, unless it has been.

    Args:
        store: The workspace.
        identity: Its text in `metrics.evaluator`.
        inputs: The columns and the case fields that it reads.
        code: The evaluator, as a user would type it.
        options: The arguments that would follow it in `evaluate`, each after a comma.
    """
    if store.documents.get(EVALUATORS, identity) is None:
        record = {"inputs": inputs, "code": code, "options": options}
        store.documents.put(EVALUATORS, identity, record)


def inputs_read(rows: Selection, metric: str) -> set[str]:
    """What the evaluators that gave these rows a metric read, as far as that is recorded."""
    return {name for _, record in _evaluators(rows, metric) for name in record["inputs"]}


def scoring_again(rows: Selection, metric: str, only_outdated: bool = True) -> str:
    """The line of code that scores rows with the newest evaluator of a metric.

    It takes along the other built-ins with outdated scores, as a release may change several.

    Args:
        rows: The rows.
        metric: The metric.
        only_outdated: Whether to leave out the executions that it has scored already.
    """
    unknown = ("", {"code": "...", "options": ""})
    identity, record = next(iter(_evaluators(rows, metric)), unknown)
    codes, executions = [record["code"]], _executions(rows, metric, identity * only_outdated)
    for name, definitions in rows.definitions().items():
        if name != metric and len(definitions) > 1:
            identity, other = next(iter(_evaluators(rows, name)), unknown)
            is_built_in = other["code"].startswith("ek.") and "..." not in other["code"]
            is_free = other["options"] == record["options"] and "judge=" not in other["options"]
            if is_built_in and is_free and (outdated := _executions(rows, name, identity)):
                codes.append(other["code"])
                executions |= outdated
    call = f"evaluate([{', '.join(dict.fromkeys(codes))}]{record['options']})"
    if not has_cases(rows):
        return f"{rows.code()}.{call}"
    names = sorted(executions, key=str)
    return f"ws.{rows.table}.where(execution={names[0] if len(names) == 1 else names!r}).{call}"


def _executions(rows: Selection, metric: str, newest: str) -> set[str | None]:
    """The executions that have a metric from any evaluator but this one. Logs are in None."""
    value, label, evaluator = (field(metric, name) for name in ("value", "label", "evaluator"))
    found = rows.with_columns(value, label, evaluator).query(
        f"""select distinct {"execution" if has_cases(rows) else "null"} from rows
        where ({value} is not null or {label} is not null)
            and {evaluator} is distinct from $newest""",
        {"newest": newest},
    )
    return set(found[0].to_pylist())


def _evaluators(rows: Selection, metric: str) -> list[tuple[str, dict[str, Any]]]:
    """The recorded evaluators that gave these rows a metric, newest first."""
    known = [each.evaluator for each in rows.definitions().get(metric, ()) if each.evaluator]
    if len(known) > 1:
        column = field(metric, "evaluator")
        used = rows.with_columns(column).query(f"select distinct {column} from rows")[0].to_pylist()
        known = [identity for identity in known if identity in used]
    records = ((identity, rows.store.documents.get(EVALUATORS, identity)) for identity in known)
    return [(identity, record) for identity, record in records if record]
