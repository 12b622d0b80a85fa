"""What all the runs and scenarios of one execution share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from evalkit.core.metric import Metric
from evalkit.evaluators.protocol import as_evaluator
from evalkit.models.caller import LocalCaller, new_caller
from evalkit.models.model import Model
from evalkit.runs.scoring.scorer import Scorer
from evalkit.store.store import Store


@dataclass(frozen=True)
class Settings:
    """An execution's workspace, name, evaluators and cache. See `Workspace.execution`."""

    store: Store
    name: str
    evaluators: tuple[Any, ...]
    judge: Model | str | None
    cache: bool
    cache_ttl: timedelta | None
    caching_keys: tuple[Any, ...]
    interpret: Callable[[Metric], Metric | None] | None
    tags: tuple[str, ...]

    @property
    def reports(self) -> list[str]:
        """The columns that evaluators such as `Cost` ask a summary to show."""
        return [name for each in self.evaluators if (name := as_evaluator(each).reports)]

    def caller(self, **limits: Any) -> LocalCaller:
        """The model calls of one run, within limits such as `budget_usd`."""
        return new_caller(
            self.store,
            cache=self.cache,
            cache_ttl=self.cache_ttl,
            caching_keys=self.caching_keys,
            **limits,
        )

    def scorer(self, extra: Iterable[Any] = (), concurrency: int | None = None) -> Scorer:
        """The evaluators, and any extra ones, ready to score results."""
        evaluators = [*self.evaluators, *extra]
        return Scorer(self.store, evaluators, self.judge, self.interpret, concurrency=concurrency)
