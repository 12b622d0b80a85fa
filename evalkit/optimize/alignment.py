"""Aligning a judge with people: a search whose cases are labelled rows, and whose prompt a rubric.

The search knows only prompts. So a rubric's criteria travel as a prompt's system message, and its
examples as the prompt's, each with just the id of its row.
"""

import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import pandas as pd

from evalkit.analysis import tuning_labels
from evalkit.analysis.measures import Measure, measure_of, with_measures
from evalkit.analysis.units import Units
from evalkit.core.case import REPLAYED_SESSION, Case
from evalkit.core.concurrency import run_sync
from evalkit.core.errors import InputError
from evalkit.core.values import Row, plain, to_json, to_text
from evalkit.evaluators.identity import identify
from evalkit.evaluators.judge import Dialect, Judge
from evalkit.evaluators.judged import Rubric, material
from evalkit.evaluators.protocol import evaluator
from evalkit.models.caller import current_scope
from evalkit.models.model import Model
from evalkit.models.prompt import Prompt
from evalkit.optimize import job
from evalkit.optimize.plan import OptimizerConfig, SearchPlan, identity_of
from evalkit.optimize.prompt_parts import Tuned
from evalkit.optimize.proposers import Attempt
from evalkit.optimize.record import KIND, candidate_of
from evalkit.optimize.splits import is_held_out, question
from evalkit.optimize.state import BASELINE
from evalkit.runs.evaluate import arguments_by_id, scorer_for
from evalkit.runs.variants import Variant, variants
from evalkit.store.selection import Selection

FEWEST_LABELS = 20
_CALLS_A_LABEL = 10
_NOTES = """\
The application is a judge, and `system` holds its criteria. In each failure, `metadata` is what \
it graded, `output` its verdict, and `expected` the verdict of people, who are right. Make the \
criteria say what those people go by. Say nothing of the form of a reply."""


@dataclass(frozen=True)
class LabelledRow:
    """A row that a person has judged.

    Attributes:
        arguments: What the rubric is called with.
        score: The person's verdict as a score of the rubric's.
        reason: The person's comment.
    """

    arguments: Row
    passed: bool
    score: bool | float
    reason: str | None

    @property
    def shown(self) -> Row:
        """What the judge sees of it."""
        return material(self.arguments)


def align(
    rows: Selection,
    rubric: Rubric,
    label: str,
    judge: Model | str | None,
    proposer: Model | str | Callable[..., Any] | None,
    notes: str | None,
    **limits: Any,
) -> "AlignmentPlan":
    """Run, resume or recall the search behind `Dataset.align`, which describes the arguments."""
    if not isinstance(rubric, Rubric):
        raise InputError(f"align() improves an ek.Rubric('criteria'), not {rubric!r:.80}.")
    plan = AlignmentPlan(rows, rubric, label, judge, proposer, notes, limits)
    job.optimize(rows.store, plan)
    record = rows.store.documents.get(KIND, plan.name) or {}
    if record["best"] != BASELINE:
        prompt = candidate_of(record, record["best"]).prompt
        assert isinstance(prompt, Prompt)
        best, examples = plan.rubric_of(prompt), [each["input"] for each in prompt.examples]
        before, after = (identify(each, plan.judge, None) for each in (rubric, best))
        # Evenly split rows too, though the search saw none: what stays must be a fair sample.
        used = (row for row, text in plan.asked.items() if not is_held_out(Case("", "", text)))
        tuning_labels.record(rows.store, after, label, used, examples)
        tuning_labels.inherit(rows.store, before, after)
    return plan


class AlignmentPlan(SearchPlan):
    """The search for a rubric that passes and fails the rows that people do.

    Attributes:
        labelled: The rows, by id, which is also the name of each one's case.
        asked: What decides each row's set, also for those on which people are evenly split.
    """

    always_tests = True

    def __init__(
        self,
        rows: Selection,
        rubric: Rubric,
        label: str,
        judge: Model | str | None,
        proposer: Model | str | Callable[..., Any] | None,
        notes: str | None,
        limits: Mapping[str, Any],
    ) -> None:
        scorer = scorer_for(rows, [rubric], judge)
        self.rubric, self.label, [self.judge] = rubric, label, scorer.models
        read = partial(arguments_by_id, scorer=scorer)
        self.labelled, shown = _labelled(rows, rubric, label, read)
        clusters, openers = _together(rows, list(shown), read)
        self.asked = _asked([shown | openers, shown], self.labelled)
        self._given_proposer, self._notes, self._dialect = proposer, notes, Dialect()
        calls = min(_CALLS_A_LABEL * len(self.labelled), OptimizerConfig.max_calls)
        config = OptimizerConfig(
            train=_cases(self.labelled, self.asked, clusters),
            evaluators=[evaluator(_agrees, name="agreement")],
            model=self.judge,
            target=self._verdict,
            proposer=self._propose if callable(proposer) else proposer,
            notes="\n".join(filter(None, [_NOTES, notes])),
            tune=["examples", *["system"] * (proposer is not None)],
            max_calls=calls,
        ).replace(**{name: limit for name, limit in limits.items() if limit is not None})
        super().__init__(rows.store, "align", Prompt("rubric", rubric.criteria), config, False)
        self.caller.check([self.judge])
        digest = hashlib.sha256(to_json([label, self.fingerprint()]).encode()).hexdigest()
        self.name = f"align-{rubric.name}-{digest[:8]}"

    def rubric_of(self, prompt: Tuned) -> Rubric:
        """The rubric that a candidate's prompt stands for. The user's own examples stay."""
        assert isinstance(prompt, Prompt)
        chosen = (self.labelled[example["input"]] for example in prompt.examples)
        examples = [
            row.shown | {"score": row.score} | ({"reason": row.reason} if row.reason else {})
            for row in chosen
        ]
        criteria = prompt.system if (prompt.system or "").strip() else self.rubric.criteria
        return replace(
            self.rubric, criteria=str(criteria), examples=[*self.rubric.examples, *examples]
        )

    def example_of(self, attempt: Attempt, variables: frozenset[str]) -> dict[str, Any]:
        row_id = attempt.case.scenario
        return {"input": row_id, "output": self.labelled[row_id].score}

    def _grid(self, cases: Sequence[Case], prompt: Tuned) -> list[Variant]:
        # Criteria are no template, so their braces must not be checked against the cases.
        return variants(cases, self.judge, Prompt("rubric", user=""), self._verdict)

    def _code(self) -> dict[str, str | None]:
        rubric = identify(self.rubric, self.judge, None)
        return {"target": rubric, "proposer": identity_of(self._given_proposer)}

    async def _verdict(self, scenario: str, prompt: Prompt) -> dict[str, Any]:
        scope, rubric = current_scope.get(), self.rubric_of(prompt)
        assert scope is not None
        judge = Judge(self.judge, scope, self._dialect, blocking=False)
        verdict = await rubric(judge, **self.labelled[scenario].arguments)
        word = _word(_passes(rubric, verdict.value))
        return {"verdict": word, "score": verdict.value, "reason": verdict.reason}

    def _propose(self, prompt: Prompt, failures: pd.DataFrame) -> Any:
        """Ask the user's function, in terms of rubrics and rows."""
        function, mistakes = self._given_proposer, []
        assert callable(function)
        for failure in failures.to_dict("records"):
            row, said = self.labelled[failure["scenario"]], failure["output"]
            own = {"id": failure["scenario"], "label": row.passed, "comment": row.reason}
            said = said if isinstance(said, dict) else {}
            mistakes.append(row.shown | own | {key: said.get(key) for key in ("score", "reason")})
        asks = "notes" in inspect.signature(function).parameters
        extras = {"notes": self._notes} if asks else {}
        proposed = function(self.rubric_of(prompt), pd.DataFrame(mistakes), **extras)
        proposed = run_sync(proposed) if inspect.iscoroutine(proposed) else proposed
        new, *rationale = proposed if isinstance(proposed, tuple) and proposed else [proposed]
        criteria = new.criteria if isinstance(new, Rubric) else new
        if not isinstance(criteria, str):
            raise InputError(f"The proposer returned {proposed!r:.80}. Return the new criteria.")
        child = prompt.replace(system=criteria)
        return (child, str(rationale[0])) if rationale else child


def _agrees(output: Mapping[str, Any], expected: Mapping[str, Any]) -> bool:
    return bool(output["verdict"] == expected["verdict"])


def _word(passed: bool) -> str:
    return "pass" if passed else "fail"


def _passes(rubric: Rubric, score: float) -> bool:
    if rubric.scale is None or rubric.threshold is None:
        return bool(score) == rubric.higher_is_better
    return score >= rubric.threshold if rubric.higher_is_better else score <= rubric.threshold


def _together(
    rows: Selection, ids: list[str], read: Callable[[Selection], dict[str, Row]]
) -> tuple[dict[str, str], dict[str, Row]]:
    """For each row that has them: its cluster, and what the judge sees of its session's first."""
    if not (units := Units.of(rows, ())).cluster:
        return {}, {}
    found = rows.with_columns(*units.columns).query(
        f"""select id, {units.cluster}::varchar as own,
            arg_min(id, (created_at, id)) over (partition by own) as opener
        from rows where own is not null and not {rows.stored.failed}
        qualify id in (from unnest($ids::varchar[]))""",
        {"ids": ids},
    )
    own, clusters, first = (column.to_pylist() for column in found.columns)
    seen = read(rows.where(id=sorted({*first}))) if own and units.cluster_noun != "context" else {}
    openers = {x: material(seen[y]) for x, y in zip(own, first, strict=True) if y in seen}
    return dict(zip(own, clusters, strict=True)), openers


def _asked(
    ways: Sequence[Mapping[str, Row]], labelled: Mapping[str, LabelledRow]
) -> dict[str, str | None]:
    """A text for each row, which those share that must stay in one set.

    It is the input, or else all, of the row that stands for it in the first way that leaves enough.
    """
    for shown, whole in product(ways, (False, True)):
        asked = {key: to_text(row if whole else row.get("input")) for key, row in shown.items()}
        count = len({question(Case("", "", asked[row_id])) for row_id in labelled})
        if None not in asked.values() and count >= FEWEST_LABELS:
            return asked
    raise InputError(
        f"Aligning takes {FEWEST_LABELS} different labelled rows or more, to learn from some "
        f"and be tested on others, and there are {count}. Label more with ws.label()."
    )


def _cases(
    labelled: Mapping[str, LabelledRow],
    asked: Mapping[str, str | None],
    clusters: Mapping[str, str],
) -> list[Case]:
    """Not dicts, from whose conversations `read_cases` would cut the assistant's last turn."""
    records = [
        {
            "scenario": row_id,
            "input": asked[row_id],
            "expected": {"verdict": _word(row.passed), "score": row.score, "reason": row.reason},
            "metadata": {"graded": plain(row.shown)},
            REPLAYED_SESSION: clusters.get(row_id),
        }
        for row_id, row in labelled.items()
    ]
    return list(map(Case.of, records))


def _labelled(
    rows: Selection, rubric: Rubric, label: str, read: Callable[[Selection], dict[str, Row]]
) -> tuple[dict[str, LabelledRow], dict[str, Row]]:
    """The rows that have a verdict from people, and what the judge sees of each that has labels."""
    human = measure_of(rows, label)
    if human.statistic:
        raise InputError(f"{label!r} is of a whole group. Name the metric that people gave.")
    found = with_measures(rows, human).query(f"""
        select id, {human.value} as value, {human.passed or "null"} as passed,
            {human.reason} as reason
        from rows where {human.value} is not null order by id""")
    arguments = read(rows.where(id=found["id"].to_pylist())) if len(found) else {}
    labelled = {}
    for row in found.to_pylist():
        if row["id"] in arguments and (score := _score(rubric, human, row)) is not None:
            passed = _passes(rubric, score)
            labelled[row["id"]] = LabelledRow(arguments[row["id"]], passed, score, row["reason"])
    return labelled, {row_id: material(each) for row_id, each in arguments.items()}


def _score(rubric: Rubric, human: Measure, row: Row) -> bool | float | None:
    """A label as a score of the rubric's. None if people are evenly split."""
    value, scale, passed = row["value"], human.scale, row["passed"]
    if scale.kind != "label" and scale.bounded and (passed is None or scale.kind == "pass_fail"):
        share = (value - scale.low) / scale.span
        share = share if human.higher_is_better else 1 - share
        if scale.kind == "pass_fail":
            passed = None if share == 0.5 else share > 0.5
        elif rubric.scale is None:
            passed = share >= 0.75  # As a rubric's own scale passes.
        else:
            low, high = rubric.scale
            return float(low + (high - low) * (share if rubric.higher_is_better else 1 - share))
        if passed is None:
            return None
    if passed is not None:
        holds = bool(passed) == rubric.higher_is_better
        return holds if rubric.scale is None else rubric.scale[holds]
    if scale.kind != "label" and rubric.scale and rubric.scale[0] <= value <= rubric.scale[1]:
        return float(value)
    raise InputError(
        f"{human.name!r} holds {value!r:.40}, which does not say whether the row passes. Label "
        "rows True or False, or with scores and their scale, as in ws.label(..., scale=(1, 5))."
    )
