"""The settings of an optimization, as one object that can be used again."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from evalkit.core.errors import InputError, suggest, whole_number
from evalkit.core.values import several
from evalkit.evaluators.protocol import is_number
from evalkit.models.model import Model
from evalkit.optimize.parts import KINDS
from evalkit.runs.conversation import SimulatedUser

MAX_CANDIDATES = 200
_MOST_CANDIDATES = 2000  # Ranking them takes cubic time.


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """How to optimize. `ws.optimize` takes it as `config=`, and each field on its own too.

    Attributes:
        train: Cases: a list of dicts, a DataFrame, a file, or a dataset of logs. The proposer
            sees these and no others.
        validation: The cases that choose the winner; by default they are split off `train`.
        test: The cases that measure the gain, once; by default they are split off `train`.
        holdout: False uses `train` for all three. The verdict is then always `unclear`.
        evaluators: Their metrics, each rescaled to 0 to 1, make up the score. `ek.Cost()` and
            `ek.Speed()` make cost and latency goals.
        weights: By metric, which may be `cost` or `duration_ms`. An evaluator's default is 1.
        guards: The metrics that may not get worse than the baseline's.
        caps: The highest mean that a metric may have, such as `{"cost": 0.002}`.
        judge: The model for evaluators that need one, and for `user` unless it has its own.
        proposer: A model, or a function from a Prompt and a DataFrame of its failures to a
            new Prompt. Examples and the model are tuned without one.
        notes: Guidance for the proposer, in plain words.
        tune: Any of `system`, `user`, `tools`, `skills`, `examples` and `model`. The default is
            `system` or, with no proposer and one model, `examples`.
        model: The model. Of a list, the first is the baseline's, and the others are tried.
        target: Your application, if it is more than one call. It takes `prompt` or `messages`.
        user: An `ek.SimulatedUser`, which makes each case a conversation.
        concurrency: The cases under way at once: 1 for a sync target and otherwise 16.
        timeout: The seconds that one case may take.
        max_calls: The most cases to run, the test included.
        max_candidates: The most candidates to try, besides the baseline.
        budget_usd: The most to spend, on the test, the judges and the proposer too.
        seed: Decides which failures and examples are drawn. The splits do not depend on it.
    """

    train: Any = None
    validation: Any = None
    test: Any = None
    holdout: bool = True
    evaluators: Sequence[Any] = ()
    weights: Mapping[str, float] | None = None
    guards: Sequence[str] = ()
    caps: Mapping[str, float] | None = None
    judge: Model | str | None = None
    proposer: Model | str | Callable[..., Any] | None = None
    notes: str | None = None
    tune: Sequence[str] | None = None
    model: Model | str | Sequence[Model | str] | None = None
    target: Callable[..., Any] | None = None
    user: SimulatedUser | None = None
    concurrency: int | None = None
    timeout: float = 600
    max_calls: int = 3000
    max_candidates: int = MAX_CANDIDATES
    budget_usd: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("evaluators", "guards"):
            object.__setattr__(self, name, several(getattr(self, name)))
        for name, least in {"max_calls": 1, "max_candidates": 1, "seed": 0}.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        if self.max_candidates > _MOST_CANDIDATES:
            raise InputError(
                f"max_candidates can be at most {_MOST_CANDIDATES:,}. To go further, start "
                "another optimization from this one's winner."
            )
        for name in ("weights", "caps"):
            given = getattr(self, name) or {}
            if not isinstance(given, Mapping) or not all(
                isinstance(metric, str) and is_number(value) and value >= 0
                for metric, value in given.items()
            ):
                raise InputError(
                    f"{name}= maps the names of metrics to numbers of 0 or more, as in "
                    f"{{'cost': 0.5}}, not {given!r:.80}."
                )
        if not all(isinstance(name, str) for name in self.guards):
            raise InputError("guards= takes the names of metrics, as in guards=['valid_json'].")
        if not (isinstance(self.proposer, Model | str | None) or callable(self.proposer)):
            raise InputError(f"proposer= takes a model or a function, not {self.proposer!r:.80}.")
        if not isinstance(self.notes, str | None):
            raise InputError(f"notes= takes text, not {self.notes!r:.80}.")
        for kind in several(self.tune):
            if kind not in KINDS:
                raise InputError(f"{kind!r} cannot be tuned. {suggest(str(kind), KINDS)}")

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return dataclasses.replace(self, **changes)
