"""The accounts that are given of an import, a merge and a dry run."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from evalkit.core.concurrency import run_sync
from evalkit.display.cards import Card, Displayable
from evalkit.display.formats import counted
from evalkit.importers.pipeline import ImportOutcome
from evalkit.models.budget import CallEstimate
from evalkit.optimize.job import forecast
from evalkit.optimize.plan import SearchPlan
from evalkit.runs.case import CaseRunner
from evalkit.runs.dry_run import estimate_run
from evalkit.runs.run import Plan

_SKIPPED_SHOWN = 5
_REPLY_NOTE = "A reply counts as 256 tokens, unless the model has a lower cap."


class Imported(Displayable):
    """What an import did.

    Attributes:
        table: "logs" or "results", or "steps" for an export of those.
        added: How many rows were new.
        duplicates: How many were in the workspace already, or came twice.
        replaced: How many earlier results gave way to these. They stay in `ws.history`.
        format: The name of the format, or of each.
        mapping: For each of our columns that was filled, where it came from.
        metrics: The names of the metrics that came with the rows.
        higher_is_better: For each metric that has numbers, the direction that it was given.
        datasets: The names of the datasets that were saved.
        skipped: The `file`, `place` and `problem` of each row that `skip_bad_rows` left out.
        notes: What else there is to know.
    """

    def __init__(self, outcome: ImportOutcome) -> None:
        self.table = outcome.table
        self.added = outcome.added
        self.duplicates = outcome.duplicates
        self.replaced = outcome.replaced
        self.format = ", ".join(dict.fromkeys(outcome.sources.values()))
        sources = defaultdict(list)
        for ours, theirs in outcome.mapping:
            sources[ours].append(theirs)
        self.mapping = {ours: ", ".join(theirs) for ours, theirs in sources.items()}
        self.metrics = outcome.metrics
        self.higher_is_better = outcome.higher_is_better
        self.datasets = outcome.datasets
        self.skipped = pd.DataFrame(outcome.skipped, columns=["file", "place", "problem"])
        self.notes = outcome.notes
        self._outcome = outcome

    def _card(self) -> Card:
        first, *others = self._outcome.sources
        source = counted(len(others) + 1, "file") if others else Path(first).name
        facts = {"format": self.format, "added": self.added, "duplicates": self.duplicates}
        if len(self.skipped):
            facts["skipped"] = len(self.skipped)
        if self.metrics:
            facts["metrics"] = ", ".join(self.metrics)
        if self.datasets:
            facts["datasets"] = ", ".join(self.datasets)
        renamed = [pair for pair in self.mapping.items() if pair[0] != pair[1]]
        table = pd.DataFrame(renamed, columns=["column", "taken from"])
        return Card(
            f"Imported {counted(self.added, self.table[:-1])} from {source}",
            table if len(table) else None,
            facts=facts,
            sentences=self._sentences(),
            notes=self.notes,
        )

    def _sentences(self) -> list[str]:
        beside = self._outcome.beside
        sentences = []
        if same := [ours for ours, theirs in self.mapping.items() if ours == theirs]:
            sentences.append(f"Taken as named: {', '.join(same)}.")
        for word, direction in (("Higher", True), ("Lower", False)):
            if names := [name for name, x in self.higher_is_better.items() if x == direction]:
                sentences.append(f"{word} is better: {', '.join(names)}.")
        if self.replaced:
            earlier = counted(self.replaced, "earlier result")
            sentences.append(f"This replaced {earlier}, which ws.history keeps.")
        if not self.added and beside.get("metrics"):
            sentences.append(f"It stored {counted(beside['metrics'], 'new or changed score')}.")
        sentences += [
            f"It added {counted(beside[table], noun)} to ws.{table}."
            for table, noun in (
                ("logs", "model call"),
                ("evaluator_logs", "judge call"),
                ("steps", "step"),
            )
            if table in beside
        ]
        if "feedback" in beside:
            sentences.append(f"The feedback on {counted(beside['feedback'], 'log')} changed.")
        for file, place, problem in self._outcome.skipped[:_SKIPPED_SHOWN]:
            sentences.append(
                f"Skipped {', '.join(filter(None, (Path(file).name, place)))}: {problem}"
            )
        if len(self.skipped) > _SKIPPED_SHOWN:
            sentences.append(f"`.skipped` lists all {len(self.skipped):,}.")
        return sentences


@dataclass(frozen=True, repr=False)
class Merged(Displayable):
    """What a merge brought in.

    Attributes:
        added: The new logs and results.
        duplicates: The logs and results that were here already.
        conflicts: Saved things that both workspaces have under one name. Ours were kept.
        deleted: The logs and results that were left out, because they were deleted here.
        left_out: Saved things that were left out, because they hold text of those rows.
    """

    added: int
    duplicates: int
    conflicts: list[str]
    deleted: int
    left_out: list[str]

    def _card(self) -> Card:
        notes = [f"Both have {name}, and they differ. Ours was kept." for name in self.conflicts]
        if self.deleted:
            notes.append(
                f"Left out: {counted(self.deleted, 'row')} deleted here. Only an import brings "
                "deleted rows back."
            )
        notes += [f"Left out: {name}, which holds text of deleted rows." for name in self.left_out]
        facts = {"added": self.added, "duplicates": self.duplicates}
        return Card("Merged", facts=facts, notes=notes)


@dataclass(frozen=True, repr=False)
class DryRun(Displayable):
    """The likely calls and cost of some work. Token counts are rough, since nothing is called.

    >>> build.run(cases, models=["gpt-5"], dry_run=True).cost

    Attributes:
        calls: The calls that would be paid for, or None if a target makes its own.
        cached: The calls that the cache would answer.
        cost: US dollars, or None if a model is unpriced or a target makes its own calls.
        results: For a run, how many results it would have.
        runs: For an optimization, `max_calls`.
        cases: For an optimization, how many cases its train, validation and test sets have.
    """

    calls: int | None
    cached: int
    tokens_in: int | None
    tokens_out: int | None
    cost: float | None
    _stages: pd.DataFrame
    _notes: list[str]
    results: int | None = None
    runs: int | None = None
    cases: dict[str, int] | None = None
    _warnings: tuple[str, ...] = ()

    @classmethod
    def of_judging(cls, estimate: CallEstimate) -> Self:
        """For `evaluate` and `rank`."""
        return cls._of({("judges",): estimate}, ["Retries are not counted."], has_target=False)

    @classmethod
    def of_run(cls, plan: Plan, runner: CaseRunner) -> Self:
        """For `run`."""
        stages = run_sync(estimate_run(plan, runner))
        notes = [_REPLY_NOTE]
        if runner.user is not None:
            notes.append("Every conversation counts as reaching max_turns.")
        if plan.race:
            notes.append("This is the whole grid, of which a race runs only a part.")
        has_target = plan.variants[0].target is not None
        made = cls._of({(name,): each for name, each in stages.items()}, notes, has_target)
        return dataclasses.replace(made, results=plan.size)

    @classmethod
    def of_search(cls, plan: SearchPlan) -> Self:
        """For an `optimize` that uses all its runs."""
        config = plan.config
        cases = {name: len(cases) for name, cases in vars(plan.splits).items()}
        notes = [_REPLY_NOTE, "Candidates count as the baseline, with any examples that are tuned."]
        if unused := sum(map(len, vars(plan.all_cases).values())) - sum(cases.values()):
            notes.append(f"max_calls leaves {unused:,} of the validation and test cases unused.")
        made = cls._of(run_sync(forecast(plan)), notes, config.target is not None)
        if config.budget_usd is not None and (made.cost or 0) > config.budget_usd:
            made._notes.append("budget_usd would stop the search before max_calls does.")
        warnings = tuple(filter(None, [plan.weak_test()]))
        return dataclasses.replace(made, runs=config.max_calls, cases=cases, _warnings=warnings)

    def df(self) -> pd.DataFrame:
        """A row for each stage, such as a model or the judges. An optimization's have a `role` too.

        >>> build.run(cases, models=["gpt-5", "gpt-5-mini"], dry_run=True).df()
        """
        return self._stages.copy()

    @classmethod
    def _of(cls, stages: Mapping[Any, CallEstimate], notes: list[str], has_target: bool) -> Self:
        total = sum(stages.values(), CallEstimate())
        keys = ["stage", "role"][: max(map(len, stages), default=1)]
        rows = [(*key, *vars(each).values()) for key, each in stages.items()]
        figures = vars(total)
        if total.cost is None:
            notes.append("A model has no known price. Give it one: ek.Model(name, price=...).")
        if has_target:
            notes.append("The target's own calls cannot be known without running it.")
            figures = dict.fromkeys(figures) | {"cached": total.cached}
        table = pd.DataFrame(rows, columns=[*keys, *figures])
        return cls(**figures, _stages=table, _notes=["Nothing was called.", *notes])

    def _card(self) -> Card:
        facts = {name: n for name, n in (("results", self.results), ("runs", self.runs)) if n}
        figures = {"calls": self.calls, "cached": self.cached, "cost": self.cost}
        sets = {f"{name} cases": size for name, size in (self.cases or {}).items()}
        return Card(
            "Dry run",
            self.df(),
            facts=facts | figures | sets,
            sentences=self._warnings,
            notes=self._notes,
        )
