"""What `run(..., dry_run=True)` returns."""

import dataclasses

import pandas as pd

from evalkit.core.concurrency import run_sync
from evalkit.display.cards import Card, Displayable
from evalkit.models.budget import Estimate
from evalkit.runs.case import CaseRunner
from evalkit.runs.dry_run import estimate_run
from evalkit.runs.run import Plan


class DryRun(Displayable):
    """The likely calls and cost of a run. Token counts are rough, since nothing is called.

    Attributes:
        results: How many results the run would have.
        calls: The calls that would be paid for, or None if a target makes its own.
        cached: The calls that the cache would answer.
        cost: US dollars, or None if a model is unpriced or a target makes its own calls.
    """

    def __init__(self, plan: Plan, runner: CaseRunner) -> None:
        self._stages = run_sync(estimate_run(plan, runner))
        self._has_target = plan.variants[0].target is not None
        self._is_conversation = runner.user is not None
        total = sum(self._stages.values(), Estimate())
        self.results = plan.size
        self.calls = None if self._has_target else total.calls
        self.cached = total.cached
        self.cost = None if self._has_target else total.cost

    def df(self) -> pd.DataFrame:
        """A row for each model and prompt, for the simulated user and for the judges."""
        rows = [{"stage": name, **dataclasses.asdict(e)} for name, e in self._stages.items()]
        return pd.DataFrame(rows, columns=["stage", *dataclasses.asdict(Estimate())])

    def _card(self) -> Card:
        notes = [
            "Nothing was called. A reply counts as 256 tokens, unless the model has a lower cap."
        ]
        if self._has_target:
            notes.append("The target's own calls cannot be known without running it.")
        if self._is_conversation:
            notes.append("Every conversation counts as reaching max_turns.")
        if any(stage.cost is None for stage in self._stages.values()):
            notes.append("A model has no known price. Give it one: ek.Model(name, price=...).")
        facts = {name: getattr(self, name) for name in ("results", "calls", "cached", "cost")}
        return Card("Dry run", self.df(), facts=facts, notes=notes)
