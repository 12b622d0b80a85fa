"""Giving old results the answers of a case set, so that they can be scored without a new call.

Stored results never change. A copy with the new answer takes the place of each that needs one.
"""

import json
from collections.abc import Sequence

from evalkit.analysis.evaluator_records import EVALUATORS
from evalkit.analysis.measures import HUMAN
from evalkit.core.case import Case, lasting_metadata
from evalkit.core.errors import InputError, warn
from evalkit.core.stamps import new_id, new_result_id, new_run_id
from evalkit.core.values import Row, plain
from evalkit.importers.cases import as_cases
from evalkit.runs.case_sets import ANSWERS, is_same, question_digest, record_of
from evalkit.store import frames
from evalkit.store.case_sets import CaseLog, KeptCase
from evalkit.store.encoding import decode
from evalkit.store.engine import relation
from evalkit.store.filters import Match
from evalkit.store.labels import record_copies
from evalkit.store.selection import Selection
from evalkit.store.store import Store
from evalkit.store.views import own_columns

# What a result shares with its copies.
_SAME = "hash(execution, target, model, prompt, scenario, iteration, created_at, output)"


def with_answers(given: Selection, log: CaseLog, version: int) -> Selection:
    """The current results among some that answer a set's cases, with that version's answers."""
    store = given.store
    if given.stored_table != "results" or store.path != log.store.path:
        raise InputError(
            "rescore() takes results of this workspace. To score what logs answered, run the set "
            "with target=lambda previous_output: previous_output."
        )
    kept = {case.name: case for case in log.cases(version).values()}
    records = (record_of(case, log.name, version) for case in kept.values())
    cases = {case.scenario: case for case in as_cases(records)}
    current = Selection(store, "results")
    same = (
        f"select id, {_SAME} as same from rows where scenario in (select unnest($all::varchar[]))"
    )
    wanted = set(given.query(same, {"all": list(kept)})["same"].to_pylist())
    found = current.query(same, {"all": list(kept)}).to_pylist()
    current = current.narrow(Match("id", [row["id"] for row in found if row["same"] in wanted]))
    results = _stored_rows(current)
    fitting = [result for result in results if _answers(result, kept[result["scenario"]])]
    if not fitting:
        raise InputError(
            f"None of these results is a current answer to a case of {log.name!r}: their names or "
            "inputs differ. Run the set instead."
        )
    if left := len(results) - len(fitting):
        warn(f"Left out: {left:,} of the results, whose question has been edited. Run those again.")
    outdated = [result for result in fitting if _is_outdated(result, cases[result["scenario"]])]
    copies = _copy(store, outdated, cases)
    ids = [copies.get(result["id"], result["id"]) for result in fitting]
    words = f"the result was scored against version {version} of {log.name!r}"
    return current.everything().narrow(Match("id", ids, words))


def _stored_rows(rows: Selection) -> list[Row]:
    columns = own_columns(rows.table, rows.store.catalog()[rows.table])
    return decode(frames.load(rows, list(columns)))


def _answers(result: Row, case: KeptCase) -> bool:
    """Whether a result was asked what a case asks now. Its metadata has the answer's own too."""
    own, theirs = lasting_metadata(case.fields["metadata"]), plain(result["metadata"]) or {}
    # The fields that were edited must match, and all of them where they are the whole question.
    keys = set(own) if case.fields["input"] is None else set()
    for state in case.states:
        earlier = lasting_metadata(state["metadata"])
        keys |= {k for k, old in earlier.items() if not is_same(old, own.get(k))}
    if not all(is_same(theirs.get(key), own.get(key)) for key in keys):
        return False
    return question_digest(plain(result) | {"metadata": own}) == question_digest(case.fields)


def _is_outdated(result: Row, case: Case) -> bool:
    is_current = case.version.startswith(result["case_version"] or "")
    return not (is_current and all(is_same(result[name], getattr(case, name)) for name in ANSWERS))


def _copy(store: Store, results: Sequence[Row], cases: dict[str, Case]) -> dict[str, str]:
    """Store the copies, and return their ids by those of the originals."""
    if not results:
        return {}
    ids = {result["id"]: new_result_id(result["scenario"]) for result in results}
    runs = {run: new_run_id() for run in {result["run"] for result in results}}
    copies = [
        result
        | {name: getattr(case, name) for name in ANSWERS}
        | {"id": ids[result["id"]], "run": runs[result["run"]], "case_version": case.version}
        | {"metadata": (result["metadata"] or {}) | case.metadata}
        for result in results
        for case in [cases[result["scenario"]]]
    ]
    # With their records, since how a run stopped decides how its results are read.
    recorded = store.sql(
        "from runs where run in (select unnest($all::varchar[]))", {"all": list(runs)}
    )
    records = [
        row
        | {"run": runs[row["run"]], "whole": False, "finished": True, "planned": None}
        | {"details": json.loads(row["details"] or "null")}
        for row in recorded.to_pylist()
    ]
    scores = [row | {"row_id": ids[row["row_id"]]} for row in _unaffected_scores(store, list(ids))]
    store.append(results=copies, runs=records, metrics=scores, steps=_copied_steps(store, ids))
    record_copies(store, ids)
    return ids


def _copied_steps(store: Store, ids: dict[str, str]) -> list[Row]:
    """The steps of some results, as those of their copies."""
    steps = _stored_rows(Selection(store, "steps").narrow(Match("result_id", list(ids))))
    # In traces of their own and in no session, or the logs of those would have each step twice.
    links = ("id", "parent_id", "event_id")
    new = {old: new_id() for old in sorted({s[name] for s in steps for name in links} - {None})}
    return [
        step
        | {name: new.get(step[name]) for name in links}
        | {"result_id": ids[step["result_id"]], "session_id": None}
        for step in steps
    ]


def _unaffected_scores(store: Store, ids: list[str]) -> list[Row]:
    """People's labels, and the scores of evaluators that are known not to read the answer."""
    known = store.documents.all(EVALUATORS)
    blind = [name for name, record in known.items() if not {*ANSWERS} & {*record["inputs"]}]
    sql = """from {} where row_table = 'results' and row_id in (select unnest($ids::varchar[]))
        qualify list_contains($blind::varchar[],
            arg_max_null(evaluator, created_at) over (partition by row_id, metric))"""
    params = {"ids": ids, "blind": [HUMAN, *blind]}
    found = store.read(
        lambda now: relation(now.db, sql.format(now.stored("metrics")), params).to_arrow_table()
    )
    return list(found.to_pylist())
