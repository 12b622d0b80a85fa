"""Optimizing prompts."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from evalkit.api.base import WorkspaceBase
from evalkit.api.optimization import Optimization, Optimizations
from evalkit.api.prompts import Prompts
from evalkit.api.rows import Rows
from evalkit.core.concurrency import run_sync
from evalkit.core.errors import InputError, NotFoundError, suggest
from evalkit.display.cards import Card, Displayable
from evalkit.models.budget import Estimate
from evalkit.models.model import Model
from evalkit.models.prompt import Prompt
from evalkit.optimize import job
from evalkit.optimize.job import forecast
from evalkit.optimize.plan import OptimizerConfig, SearchPlan
from evalkit.runs.conversation import SimulatedUser


class Forecast(Displayable):
    """The calls and cost of an optimization that uses all its runs. Nothing is called.

    Attributes:
        runs: `max_calls`.
        cases: How many cases the train, validation and test sets have.
        calls: The model calls, or None if a target makes its own.
        cost: US dollars, or None if a model is unpriced or a target makes its own calls.
    """

    def __init__(self, plan: SearchPlan) -> None:
        self._plan = plan
        self._stages = run_sync(forecast(plan))
        total, is_known = sum(self._stages.values(), Estimate()), plan.config.target is None
        self.runs = plan.config.max_calls
        self.cases = {name: len(cases) for name, cases in vars(plan.splits).items()}
        self.calls = total.calls if is_known else None
        self.cost = total.cost if is_known else None

    def df(self) -> pd.DataFrame:
        """A row for each stage (search, test) and role (agent, judge, proposer)."""
        rows = [
            (*key, e.calls, e.tokens_in, e.tokens_out, e.cost) for key, e in self._stages.items()
        ]
        return pd.DataFrame(
            rows, columns=["stage", "role", "calls", "tokens_in", "tokens_out", "cost"]
        )

    def _card(self) -> Card:
        config = self._plan.config
        notes = [
            "Nothing was called. Candidates count as the baseline, with a few examples if those "
            "are tuned, and a reply as 256 tokens unless the model has a lower cap."
        ]
        if config.target is not None:
            notes.append("The target's own calls cannot be known without running it.")
        if unused := sum(map(len, vars(self._plan.all_cases).values())) - sum(self.cases.values()):
            notes.append(f"max_calls leaves {unused:,} of the validation and test cases unused.")
        if config.budget_usd is not None and (self.cost or 0) > config.budget_usd:
            notes.append("budget_usd would stop the search before max_calls does.")
        sets = {f"{name} cases": size for name, size in self.cases.items()}
        facts = {"runs": self.runs, "calls": self.calls, "cost": self.cost, **sets}
        warnings = list(filter(None, [self._plan.weak_test()]))
        return Card("Dry run", self.df(), facts=facts, sentences=warnings, notes=notes)


class Optimizing(WorkspaceBase):
    """Optimizing prompts."""

    @property
    def optimizations(self) -> Optimizations:
        """The optimizations, finished or not, by name."""
        return Optimizations(self._store)

    @property
    def prompts(self) -> Prompts:
        """The saved prompts, by name."""
        return Prompts(self._store)

    def optimize(
        self,
        name: str,
        prompt: Prompt | str,
        config: OptimizerConfig | None = None,
        *,
        model: Model | str | Sequence[Model | str] | None = None,
        train: Any = None,
        validation: Any = None,
        test: Any = None,
        holdout: bool | None = None,
        evaluators: Sequence[Any] | None = None,
        weights: Mapping[str, float] | None = None,
        guards: Sequence[str] | None = None,
        caps: Mapping[str, float] | None = None,
        judge: Model | str | None = None,
        proposer: Model | str | Callable[..., Any] | None = None,
        notes: str | None = None,
        target: Callable[..., Any] | None = None,
        user: SimulatedUser | None = None,
        tune: Sequence[str] | None = None,
        concurrency: int | None = None,
        timeout: float | None = None,
        max_calls: int | None = None,
        max_candidates: int | None = None,
        budget_usd: float | None = None,
        seed: int | None = None,
        dry_run: bool = False,
    ) -> Optimization | Forecast:
        """Search for a better prompt, and measure its gain on cases that the search never saw.

        The same call resumes a search that was interrupted or killed, and returns a finished one
        without running anything. No result is added to `ws.results`.

        Args:
            name: Its name in `ws.optimizations`.
            prompt: The baseline, or its name in `ws.prompts`.
            config: Settings to start from. `ek.OptimizerConfig` describes each of them, with its
                default; one that is given here, and is not None, takes its place.
            dry_run: Only estimate the calls and the cost.

        Raises:
            InputError: Before anything is spent, if the settings cannot work.
            StopError: An outage stopped the search, which is kept and can resume.
        """
        arguments = locals()
        if not isinstance(config, OptimizerConfig | None):
            raise InputError(f"config= takes an ek.OptimizerConfig(...), not {config!r:.80}.")
        settings: dict[str, Any] = {}
        for field in dataclasses.fields(OptimizerConfig):
            value = arguments[field.name]
            value = getattr(config or OptimizerConfig(), field.name) if value is None else value
            settings[field.name] = value.to_cases() if isinstance(value, Rows) else value
        if isinstance(prompt, str) and prompt not in self.prompts:
            raise NotFoundError(
                f"There is no saved prompt {prompt!r:.80}. {suggest(prompt, self.prompts)} "
                "To start from a text, pass ek.Prompt('name', system=...)."
            )
        baseline = self.prompts[prompt] if isinstance(prompt, str) else prompt
        plan = SearchPlan(self._store, name, baseline, OptimizerConfig(**settings), dry_run)
        if dry_run:
            return Forecast(plan)
        job.optimize(self._store, plan)
        return self.optimizations[name]
