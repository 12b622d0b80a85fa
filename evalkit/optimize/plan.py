"""An optimization's settings, checked and made ready before anything is spent."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

from evalkit.core.case import Case
from evalkit.core.errors import InputError, suggest, whole_number
from evalkit.core.values import several, to_json
from evalkit.evaluators.identity import identify
from evalkit.evaluators.protocol import as_evaluator, evaluator, is_number
from evalkit.importers.cases import read_cases
from evalkit.models.caller import DEFAULT_CONCURRENCY, new_caller
from evalkit.models.model import Model, as_model
from evalkit.models.prompt import Prompt
from evalkit.optimize.objective import USAGE
from evalkit.optimize.prompt_parts import KINDS, TEXT_KINDS, Tuned, by_prefix, version
from evalkit.optimize.proposers import Attempt, as_example
from evalkit.optimize.spending import SearchLog
from evalkit.optimize.splits import fit, question, split
from evalkit.optimize.state import Candidate
from evalkit.runs.case import CaseRunner
from evalkit.runs.conversation import SimulatedUser
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.targets import Target
from evalkit.runs.variants import Variant, variants
from evalkit.stats.differences import paired_padding
from evalkit.stats.estimate import ALPHA, PASS_FAIL
from evalkit.stats.power import cases_needed, detectable
from evalkit.store.store import Store

# The settings of an optimization, as one object that can be used again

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
            new Prompt; with several prompts, from and to a dict. Examples and the model are
            tuned without one.
        notes: Guidance for the proposer, in plain words.
        tune: Any of `system`, `user`, `tools`, `skills`, `examples` and `model`. The default is
            `system` or, with no proposer and one model, `examples`.
        model: The model. Of a list, the first is the baseline's, and the others are tried.
        target: Your application, if it is more than one call. It takes `prompt` or `messages`
            or, if several prompts are tuned, their dict as `prompts`.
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
        """A copy with some settings changed.

        >>> config.replace(max_calls=500)
        """
        return dataclasses.replace(self, **changes)


# An optimization's settings, checked and made ready before anything is spent

_USUAL_DISAGREEMENT = 0.2  # The share of cases that one of two prompts passes and the other fails.
_LARGE_GAIN, _USEFUL_GAIN = 0.2, 0.1


class SearchPlan:
    """What an optimization will do.

    Attributes:
        all_cases: The three sets, and `splits` as much of them as `max_calls` can use.
        variants: The baseline's prompt on each model, by the model's label.
        weights: The user's, and those that `ek.Cost()` and `ek.Speed()` stand for.

    Raises:
        InputError: If it could not work.
    """

    always_tests = False

    def __init__(
        self, store: Store, name: str, prompt: Tuned, config: OptimizerConfig, dry_run: bool
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"An optimization needs a name, not {name!r:.80}.")
        if isinstance(prompt, dict):
            _check_stages(prompt, config.target)
        elif not isinstance(prompt, Prompt):
            raise InputError(
                f"The prompt to improve is an ek.Prompt('name', system=...), not {prompt!r:.80}."
            )
        if config.train is None:
            raise InputError("There are no cases. Pass train=, a list of dicts or a file.")
        if config.model is None and config.target is None:
            raise InputError("There is nothing to run. Pass model=, or target= your own function.")
        self.name, self.config = name, config
        given = [config.train, config.validation, config.test]
        train, validation, test = (None if each is None else read_cases(each) for each in given)
        assert train is not None
        self.all_cases = split(train, validation, test, config.holdout)
        self.splits = fit(self.all_cases, config.max_calls, whole_test=test is not None)

        cases = [*train, *(validation or ()), *(test or ())]
        grid = self._grid(cases, prompt)
        self.variants = {variant.columns["model"]: variant for variant in grid}
        self.baseline = Candidate(prompt, next(iter(self.variants)))
        self.proposer = as_model(p) if isinstance(p := config.proposer, Model | str) else p
        self.tune = self._tune()

        scorer = Scorer(store, config.evaluators, config.judge, concurrency=config.concurrency)
        self.log = SearchLog(store)
        self.caller = new_caller(
            store,
            sink=self.log,
            cache=not dry_run,  # Candidates are new, so a forecast cannot count on hits.
            budget_usd=config.budget_usd,
            concurrency=config.concurrency or DEFAULT_CONCURRENCY,
            timeout=config.timeout,
        )
        self.runner = CaseRunner(
            self.caller, scorer, config.user, config.judge, config.timeout, stores_results=False
        )
        self.weights = self._weights()
        if all(each.evaluator.metric_names() for each in scorer.evaluators):
            self.check_metric_names()
        self.runner.check(grid, cases, dry_run)
        if isinstance(self.proposer, Model) and not dry_run:
            self.caller.check([self.proposer])
        for variant in grid:
            if self.needs_cost and variant.target is None:
                _require_price(as_model(variant.model or ""))

    def variant_of(self, candidate: Candidate) -> Variant:
        """What runs a candidate."""
        variant = self.variants[candidate.model]
        if isinstance(candidate.prompt, Prompt):
            return dataclasses.replace(variant, prompt=candidate.prompt)
        return dataclasses.replace(variant, target=Target(self._with_prompts(candidate.prompt)))

    def example_of(self, attempt: Attempt, variables: frozenset[str]) -> dict[str, Any] | None:
        """A training case as an example for a prompt, if it can be one."""
        return as_example(attempt, variables)

    def _grid(self, cases: Sequence[Case], prompt: Tuned) -> list[Variant]:
        config, simulated = self.config, self.config.user is not None
        if isinstance(prompt, Prompt):
            return variants(cases, config.model, prompt, config.target, simulated=simulated)
        # The target fills in each stage's prompt, from values that the cases need not have.
        return variants(cases, config.model, None, self._with_prompts(prompt), simulated=simulated)

    def _with_prompts(self, prompts: Mapping[str, Prompt]) -> Callable[..., Any]:
        assert self.config.target is not None
        return functools.partial(self.config.target, prompts=MappingProxyType(prompts))

    @property
    def needs_cost(self) -> bool:
        """Whether cost is a goal, a guard or capped."""
        limited = (*self.config.guards, *(self.config.caps or ()))
        return bool(self.weights.get("cost")) or "cost" in limited

    def check_metric_names(self) -> None:
        """Refuse a weight, guard or cap on a metric that no evaluator gives."""
        names = self.runner.scorer.names
        if not any(self.weights.get(name, 1) for name in names):
            raise InputError(
                "Every metric weighs 0, so no answer is better than another. Raise one."
            )
        known = [*names, *USAGE]
        for option in ("weights", "guards", "caps"):
            for name in getattr(self.config, option) or ():
                if name not in known:
                    raise InputError(
                        f"{option}= names {name!r}, which is no metric. {suggest(name, known)}"
                    )

    def weak_test(self) -> str | None:
        """A warning, if the test is too small to prove any but a large gain."""
        n = len({question(case) for case in self.splits.test})
        if n == 0:
            return None
        smallest = detectable(n, _USUAL_DISAGREEMENT, paired_padding(PASS_FAIL), ALPHA)
        if smallest <= _LARGE_GAIN:
            return None
        is_cut = len(self.splits.test) < len(self.all_cases.test)
        needed = cases_needed(_USEFUL_GAIN, disagreement=_USUAL_DISAGREEMENT)
        return (
            f"Too few test cases to prove much: with {n}, a gain under about "
            f"{min(smallest, 1) * 100:.0f} points of a pass rate will likely read as unclear. "
            f"One of {_USEFUL_GAIN * 100:.0f} points takes about {needed} test cases. "
            + ("Raise max_calls." if is_cut else "Add cases.")
        )

    def fingerprint(self) -> dict[str, str]:
        """A digest of each setting that bears on the result."""
        config, user = self.config, self.runner.user
        models = (v.model and as_model(v.model).identity for v in self.variants.values())
        settings = {
            "prompt": version(self.baseline.prompt),
            "model": [*self.variants, *models],
            "cases": [_versions(cases) for cases in vars(self.all_cases).values()],
            "user": user and vars(user) | {"model": as_model(user.model or "").identity},
            "tune": self.tune,
            "weights": self.weights,
            "guards": sorted(config.guards),
            "caps": config.caps or {},
            "seed": config.seed,
            "evaluators": sorted(grader.identity for grader in self.runner.scorer.graders),
            **self._code(),
            "notes": config.notes,
            "max_calls": config.max_calls,
            "max_candidates": config.max_candidates,
            "budget_usd": config.budget_usd,
        }
        return {
            name: hashlib.sha256(to_json(value, sort_keys=True).encode()).hexdigest()[:12]
            for name, value in settings.items()
        }

    def _code(self) -> dict[str, str | None]:
        return {"target": identity_of(self.config.target), "proposer": identity_of(self.proposer)}

    def _tune(self) -> list[str]:
        config = self.config
        default = ["system"] if self.proposer else [] if len(self.variants) > 1 else ["examples"]
        tune = set(default if config.tune is None else several(config.tune))
        if len(self.variants) > 1:
            tune.add("model")
        elif "model" in tune:
            raise InputError("To tune the model, give several: model=[first, second].")
        if not tune:
            raise InputError("tune= is empty. Name what may change, as in tune=['system'].")
        prompts = by_prefix(self.baseline.prompt)
        if "" not in prompts and "examples" in tune:
            raise InputError(
                "Several prompts are tuned by rewriting them, since a case does not say what each "
                "stage should answer, as an example must. Pass proposer='gpt-5' or a function, "
                "and leave `examples` out of tune=."
            )
        if self.proposer is None and (texts := sorted(tune & set(TEXT_KINDS))):
            raise InputError(
                f"Rewriting `{texts[0]}` takes a proposer. Pass proposer='gpt-5' or a function, "
                "or tune=['examples'], which needs none."
            )
        if "tools" in tune and not any(prompt.tools for prompt in prompts.values()):
            raise InputError("tune= names `tools`, but the prompt has none. Give it tools=[...].")
        if "examples" in tune and config.user and all(c.input is None for c in self.splits.train):
            raise InputError("Examples are made of the cases' `input`, which these cases lack.")
        target = self.variants[self.baseline.model].target
        is_blind = target and not any(map(target.asks_for, ("prompt", "messages")))
        if tune != {"model"} and target and is_blind and "" in prompts:
            raise InputError(
                f"The target {target.name} would never see the candidates. "
                "Give it a parameter named `prompt` or `messages`."
            )
        return sorted(tune)

    def _weights(self) -> dict[str, float]:
        reported = [as_evaluator(each).reports for each in self.config.evaluators]
        if any(name not in (None, *USAGE) for name in reported):
            raise InputError("Nobody gives feedback during a search. Leave out HumanFeedback.")
        if not self.runner.scorer.evaluators:
            raise InputError(
                "There is nothing to judge the answers by. Pass evaluators=[ek.ExactMatch()]."
            )
        return dict.fromkeys(filter(None, reported), 1.0) | dict(self.config.weights or {})


def _check_stages(prompts: Mapping[Any, Any], target: Callable[..., Any] | None) -> None:
    if not prompts or not all(isinstance(prompt, Prompt) for prompt in prompts.values()):
        raise InputError(
            "Several prompts are a dict such as {'answer': ek.Prompt('answer', system=...)}, "
            f"not {prompts!r:.80}."
        )
    for stage in prompts:
        if not isinstance(stage, str) or not stage or {".", "/"} & set(stage):
            raise InputError(f"A prompt's key is a text with no dot or slash, not {stage!r:.80}.")
    if target is None or not Target(target).asks_for("prompts"):
        raise InputError(
            "Several prompts need a target that uses them. Pass target= a function with a "
            "parameter named `prompts`, which gets the dict."
        )


def _require_price(model: Model) -> None:
    if model.find_price() is None:
        raise InputError(
            f"Cost cannot be weighed or limited, because {model.name!r} has no known price. "
            "Give it one: ek.Model(name, price=ek.Price(input=0.2, output=0.8))."
        )


def _versions(cases: Iterable[Any]) -> list[str]:
    return [f"{case.scenario} {case.version}" for case in cases]


def identity_of(given: Any) -> str | None:
    """What tells a model, or a function's code, from another."""
    if isinstance(given, Model):
        return given.identity
    return None if given is None else identify(evaluator(given, name="function"), None, None)
