"""Going on with an unfinished run, without running again what it has finished."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from evalkit.core.case import Case
from evalkit.core.errors import InputError
from evalkit.core.values import Row, plain
from evalkit.models.caller import LocalCaller
from evalkit.runs.case import Outcome
from evalkit.runs.evaluate import evaluate
from evalkit.runs.execution import Settings
from evalkit.runs.run import Kept, key_of
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.variants import Variant
from evalkit.store import frames
from evalkit.store.encoding import decode
from evalkit.store.selection import Selection

_RUNS = """select run, target, model, prompt, finished from runs
    where execution = $execution and planned is not null order by started_at desc"""
_METRICS = """select * from metrics where row_id in (select id from history where run = $run)
    order by created_at"""


@dataclass(frozen=True)
class Unfinished:
    """A run to go on with.

    Attributes:
        results: Those of its results that stand. An error does not, nor the answer to a case or a
            prompt that has been edited since.
        outdated: The ids of the others.
    """

    run: str
    results: list[Row]
    outdated: list[str]

    def kept(self, settings: Settings, caller: LocalCaller | None) -> Kept:
        """The results with their metrics. Given a caller, new evaluators score them first."""
        if caller:
            self._score(settings, caller)
        metrics = self._metrics(settings)
        outcomes = {key_of(row): Outcome(row, metrics[row["id"]]) for row in self.results}
        return Kept(outcomes, self.outdated)

    def _score(self, settings: Settings, caller: LocalCaller) -> None:
        metrics, history = self._metrics(settings), Selection(settings.store, "history")
        for grader in settings.scorer().graders:
            unscored = [
                result["id"]
                for result in self.results
                if not any(
                    row["evaluator"] == grader.identity and not row["error"]
                    for row in metrics[result["id"]]
                )
            ]
            if unscored:
                rows, evaluators = history.where(id=unscored), [grader.evaluator]
                scorer = Scorer(settings.store, evaluators, settings.judge, settings.interpret)
                evaluate(rows, scorer, caller)

    def _metrics(self, settings: Settings) -> dict[str, list[Row]]:
        metrics = defaultdict(list)
        for row in settings.store.sql(_METRICS, {"run": self.run}).to_pylist():
            metrics[row["row_id"]].append(row)
        return metrics


def find_unfinished(
    settings: Settings, variants: Sequence[Variant], cases: Sequence[Case], repeats: int
) -> Unfinished | None:
    """The latest run of any of these variants, if it stopped short.

    Raises:
        InputError: If it is still going, or has results of cases that are no longer to be run.
    """
    store, ours = settings.store, {tuple(each.key.values()): each for each in variants}
    runs = store.sql(_RUNS, {"execution": settings.name}).to_pylist()
    latest = next((r for r in runs if (r["target"], r["model"], r["prompt"]) in ours), None)
    if latest is None or latest["finished"]:
        return None
    if store.is_alive(run := latest["run"]):
        raise InputError(f"The run {run} is still going. Stop it before you resume it.")
    versions = {case.scenario: case.version for case in cases}
    standing: dict[object, Row] = {}
    stored = decode(frames.load(Selection(store, "history").where(run=run)))
    stored = [row for row in stored if key_of(row)[2:] in ours]
    for row in stored:
        if row["scenario"] not in versions or row["iteration"] > repeats:
            raise InputError(
                f"The run {run} has a result that this one would not: {row['scenario']!r}, "
                f"iteration {row['iteration']}. Give it the same cases and repeats, or more, or "
                "leave out resume=True to start afresh."
            )
        described = ours[key_of(row)[2:]].columns
        is_same = all(row[n] == plain(described.get(n)) for n in ("params", "prompt_version"))
        standing.pop(key_of(row), None)
        if is_same and row["case_version"] == versions[row["scenario"]] and not row["error"]:
            standing[key_of(row)] = row
    outdated = {row["id"] for row in stored} - {row["id"] for row in standing.values()}
    return Unfinished(run, list(standing.values()), sorted(outdated))
