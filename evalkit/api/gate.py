"""The gate as the command line and pytest use it: its typed options, and a session's verdict."""

from collections.abc import Sequence
from typing import Any

from evalkit.analysis.compare import PREVIOUS, compare
from evalkit.analysis.gate import ByMetric, Gate
from evalkit.api.workspace import Workspace
from evalkit.core.errors import EvalkitError, InputError, suggest
from evalkit.display.cards import Card
from evalkit.display.formats import units_of
from evalkit.display.verdicts import comparison_card, outcome_text
from evalkit.store.sql import literal


def conclude(
    ws: Workspace, execution: str, run: str, baseline: str | None, gate: Gate
) -> tuple[str, bool]:
    """What to print about one session's results, and whether they pass.

    Results that an earlier session left in the execution are not counted, or a test that no
    longer runs would go on passing.
    """
    ws.flush()
    own = ws.results.where(execution=execution, run=run)
    try:
        summary = own.summary()
        facts = {"results": len(own), "workspace": ws.path}
        blocks = [
            Card(f"Execution {execution}", summary, facts=facts, units=units_of(summary)).text()
        ]
        if baseline is None:
            return blocks[0], True
        # The execution's earlier sessions may have left results, which are not the candidate's.
        rows = ws.results.where(
            f"execution is distinct from {literal(execution)} or run = {literal(run)}"
        )
        others = [name for name in ws.executions["execution"] if name != execution]
        if baseline in others:
            rows = rows.where(execution=[baseline, execution])
        elif baseline != PREVIOUS:
            blocks.append(
                f"Check failed: the baseline {baseline!r} has no results here. "
                f"{suggest(baseline, others)} `evalkit merge` brings in another workspace's."
            )
            return "\n\n".join(blocks), False
        evidence = compare(rows._rows, "execution", baseline, candidates=execution)
        problems = gate.problems(evidence)
    except EvalkitError as error:
        return f"{'Check failed' if baseline else 'No summary'}: {error}", baseline is None
    blocks += [comparison_card(evidence).text(), outcome_text(evidence, problems)]
    return "\n\n".join(blocks), not problems


def gate_of(
    tolerance: Sequence[str],
    max_errors: str | None,
    max_broken: str | None,
    at_least: Sequence[str],
) -> Gate:
    """A gate from options that were typed. A limit by metric is NUMBER, or METRIC=NUMBER."""

    def number(option: str, text: str) -> float:
        try:
            return float(text)
        except ValueError:
            raise InputError(f"{option} takes a number, not {text!r}.") from None

    def by_metric(option: str, texts: Sequence[str]) -> ByMetric:
        pairs = (text.rpartition("=") for text in texts)
        limits = {name.strip(): number(option, size) for name, _, size in pairs}
        if "" in limits and len(texts) > 1:
            raise InputError(
                f"Give {option} once as a number, or for each metric as METRIC=NUMBER."
            )
        return limits.get("", limits or None)

    broken: Any = None if max_broken is None else number("max-broken", max_broken)
    return Gate(
        by_metric("tolerance", tolerance),
        number("max-errors", max_errors or "0"),
        int(broken) if broken is not None and broken.is_integer() else broken,
        by_metric("at-least", at_least),
    )
