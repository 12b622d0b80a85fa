"""The closing words of a test session: its scores, and its verdict against a baseline."""

from evalkit.api.workspace import Workspace
from evalkit.core.errors import EvalkitError, suggest
from evalkit.display.cards import Card
from evalkit.display.formats import units_of


def conclude(
    ws: Workspace, execution: str, run: str, baseline: str | None, tolerance: float | None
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
        runs = ws.sql(
            "select distinct run from results where execution = $name", {"name": baseline}
        )
        if runs.empty:
            others = [name for name in ws.executions["execution"] if name != execution]
            blocks.append(
                f"Check failed: the baseline {baseline!r} has no results here. "
                f"{suggest(baseline, others)} `evalkit merge` brings in another workspace's."
            )
            return "\n\n".join(blocks), False
        both = ws.results.where(execution=[baseline, execution], run=[*runs["run"], run])
        comparison = both.compare(by="execution", baseline=baseline)
        problems = comparison.problems(tolerance)
    except EvalkitError as error:
        return f"{'Check failed' if baseline else 'No summary'}: {error}", baseline is None
    verdict = "\n  ".join(["Check failed:", *problems]) if problems else "Check passed."
    return "\n\n".join([*blocks, str(comparison), verdict]), not problems
