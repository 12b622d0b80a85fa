"""Running cases in executions."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import pandas as pd

from evalkit.api.base import WorkspaceBase
from evalkit.api.execution import Execution
from evalkit.core.errors import InputError
from evalkit.core.metric import Metric
from evalkit.core.values import several
from evalkit.models.model import Model
from evalkit.runs.execution import Settings, list_executions


class Running(WorkspaceBase):
    """Running cases in executions."""

    def execution(
        self,
        name: str = "Default",
        evaluators: Iterable[Any] = (),
        judge: Model | str | None = None,
        cache: bool = True,
        cache_ttl: timedelta | None = timedelta(days=14),
        caching_keys: Iterable[Any] = (),
        interpret: Callable[[Metric], Metric | None] | None = None,
        tags: Iterable[str] = (),
    ) -> Execution:
        """A named set of results to run cases in. Using a name again adds to that execution.

        Args:
            name: Such as a build number or a branch.
            evaluators: What scores each result.
            judge: The model for evaluators that need one, and for a simulated user.
            cache: Whether to reuse model replies. Executions and processes share the cache.
            cache_ttl: How long a reply may be reused; None for ever.
            caching_keys: Values that a cached reply must also match, such as an index's version.
            interpret: Maps each `Metric` to another, or to None to leave it.
            tags: Tags for every result.
        """
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"An execution needs a name such as 'build-42', not {name!r}.")
        settings = Settings(
            store=self._store,
            name=name,
            evaluators=several(evaluators),
            judge=judge,
            cache=cache,
            cache_ttl=cache_ttl,
            caching_keys=several(caching_keys),
            interpret=interpret,
            tags=tuple(map(str, several(tags))),
        )
        return Execution(settings)

    @property
    def executions(self) -> pd.DataFrame:
        """A row for each execution, oldest first.

        The counts and the cost are of its current results, and the cost is NULL if that of any
        answer is unknown. `state` is `completed`, `in_progress` or `partial`, and `not_run` is
        what its unfinished runs lack, until they are replaced.
        `git_commit` is that of the folder from which the latest run was started.
        """
        return list_executions(self._store)
