"""Pairing variants' results case by case, and having a judge choose between them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evalkit.analysis.columns import has_cases, key_columns, select_list
from evalkit.analysis.groups import SETUP, survey, varying
from evalkit.analysis.measures import listed
from evalkit.analysis.provenance import provenance
from evalkit.analysis.sides import Side, find, require_alike, sides_of, strata
from evalkit.analysis.units import Units
from evalkit.core.concurrency import run_sync, work_through
from evalkit.core.errors import CallError, InputError
from evalkit.core.progress import progress
from evalkit.core.thoughts import answer_only, turns_without_thoughts
from evalkit.evaluators.judge import Dialect, DryJudge, Judge
from evalkit.evaluators.pairwise import BACKGROUND, Pairwise
from evalkit.evaluators.verdicts import UnreadableReplyError
from evalkit.models.budget import CallEstimate
from evalkit.models.caller import LocalCaller
from evalkit.models.model import Model
from evalkit.runs.scoring.batches import scope_of
from evalkit.runs.scoring.bound import error_text
from evalkit.store.encoding import decode
from evalkit.store.selection import IN_ORDER, Selection
from evalkit.store.store import Store
from evalkit.store.views import POSITION

Result = dict[str, Any]  # With its variant's label under "variant".
Showing = tuple[Result, Result]  # Two results of one case, in the order that the judge sees.

_COLUMNS = (
    "id",
    "scenario",
    "iteration",
    "case_version",
    "error",
    "output",
    "tool_calls",
    "messages",
)


class PairVerdict(NamedTuple):
    """What came of one showing.

    Attributes:
        choice: "A" (the first), "B" or "tie"; None if there is no verdict.
        judged: Whether the judge chose. It is not asked about equal answers, or a failed call.
        error: Why the judge gave no verdict.
    """

    first: Result
    second: Result
    choice: str | None
    judged: bool = False
    reason: str | None = None
    error: str | None = None


def showings(rows: Selection, by: str | Sequence[str] | None, baseline: Any) -> list[Showing]:
    """Each pair of results to compare, in one order and then, right after, in the other."""
    if not has_cases(rows):
        raise InputError("Only results can be ranked, since logs share no cases. Use ws.results.")
    cells = survey(rows, listed(by or ()))
    columns = listed(by) if by else varying(rows, cells)
    sides = sides_of(cells, columns, provenance(rows, cells))
    if len(sides) < 2:
        raise InputError("It takes two variants to rank. Widen the dataset, or choose another by=.")
    pairs = list(itertools.combinations(sides, 2))
    if baseline is not None:
        chosen = find(sides, baseline)
        pairs = [(chosen, side) for side in sides if side is not chosen]
    results = _results_by_side(rows, columns, sides)
    found = []
    for left, right in pairs:
        require_alike(rows, left, right)
        keys = ["scenario", "iteration", *strata(rows, left, right)]
        for one, other in _paired(results[left.label], results[right.label], keys):
            found += [(one, other), (other, one)]
    if not found:
        raise InputError("These variants share no case of the same name and content to compare.")
    return found


def judge_all(
    store: Store,
    shown: Sequence[Showing],
    pairwise: Pairwise,
    model: Model,
    caller: LocalCaller,
    workers: int,
) -> list[PairVerdict]:
    """The verdict on each showing."""
    verdicts: dict[int, PairVerdict] = {}
    dialect = Dialect()

    async def judge_one(index: int) -> None:
        first, second = shown[index]
        scope = scope_of(caller, first)
        scope.metadata = {"other_result_id": second["id"]}  # Deleting either result takes the call.
        judge = Judge(model, scope, dialect, blocking=False)
        verdicts[index] = await _verdict(pairwise, judge, first, second)
        bar.update()

    with progress("Judging", len(shown), "verdicts") as bar:
        try:
            run_sync(work_through(iter(range(len(shown))), judge_one, workers))
        finally:
            store.flush()  # It removes the calls for results that were deleted meanwhile.
    return [verdicts[index] for index in range(len(shown))]


async def estimate_all(
    shown: Sequence[Showing], pairwise: Pairwise, model: Model, caller: LocalCaller
) -> CallEstimate:
    """The calls that `judge_all` would make."""
    total = CallEstimate()
    for first, second in shown:
        judge = DryJudge(model, scope_of(caller, first), Dialect(), blocking=False)
        await _verdict(pairwise, judge, first, second)
        total += judge.estimate
    return total


async def _verdict(pairwise: Pairwise, judge: Judge, first: Result, second: Result) -> PairVerdict:
    failed = (first["error"] is not None, second["error"] is not None)
    if any(failed):
        # Left out instead, a crash on a hard case would spare a variant its loss.
        choice = "tie" if all(failed) else "B" if failed[0] else "A"
        return PairVerdict(first, second, choice, reason="A call failed, which counts as a loss.")
    answers = _answer(first), _answer(second)
    try:
        verdict = await pairwise.ask(judge, first, *answers)
    except (CallError, UnreadableReplyError) as error:
        return PairVerdict(first, second, None, error=error_text(error))
    return PairVerdict(first, second, str(verdict.value), answers[0] != answers[1], verdict.reason)


def _answer(result: Result) -> Any:
    if result["goal"] is not None and result["messages"]:
        return turns_without_thoughts(result["messages"])
    if result["tool_calls"]:
        return {"tool_calls": result["tool_calls"], "output": answer_only(result["output"])}
    return answer_only(result["output"])


def _results_by_side(
    rows: Selection, by: Sequence[str], sides: Sequence[Side]
) -> dict[str, list[Result]]:
    keys = key_columns(rows, by)
    columns = ", ".join([*_COLUMNS, *BACKGROUND, *SETUP, "json_fields"])
    units = Units.of(rows, (), by)
    columns += f", {units.cluster or 'null'} as cluster"
    rows = rows.with_columns(*by, *_COLUMNS, *units.columns, POSITION)
    table = rows.query(f"select {columns}, {select_list(keys)} from rows order by {IN_ORDER}")
    labels = {side.key: side.label for side in sides}
    results = defaultdict(list)
    for result in decode(table):
        if label := labels.get(tuple(result[key] for key in keys)):
            results[label].append(result | {"variant": label})
    return results


def _paired(left: list[Result], right: list[Result], keys: list[str]) -> Iterator[Showing]:
    """Results of the same case and iteration. Each is used once."""
    unused = defaultdict(list)
    for result in right:
        unused[tuple(result[key] for key in keys)].append(result)
    for result in left:
        others = unused[tuple(result[key] for key in keys)]
        if other := next((other for other in others if _same_content(result, other)), None):
            others.remove(other)
            yield result, other


def _same_content(one: Result, other: Result) -> bool:
    shorter, longer = sorted((one["case_version"] or "", other["case_version"] or ""), key=len)
    return longer.startswith(shorter)
