"""An optimization's settings, checked and made ready before anything is spent."""

import hashlib
from collections.abc import Iterable
from typing import Any

from evalkit.core.errors import InputError, suggest
from evalkit.core.values import several, to_json
from evalkit.evaluators.identity import identify
from evalkit.evaluators.protocol import as_evaluator, evaluator
from evalkit.importers.cases import read_cases
from evalkit.models.caller import DEFAULT_CONCURRENCY, new_caller
from evalkit.models.model import Model, as_model
from evalkit.models.prompt import Prompt
from evalkit.optimize.config import OptimizerConfig
from evalkit.optimize.ledger import Candidate
from evalkit.optimize.objective import USAGE
from evalkit.optimize.parts import TEXT_KINDS
from evalkit.optimize.spending import SearchLog
from evalkit.optimize.splits import fit, question, split
from evalkit.runs.case_runner import CaseRunner
from evalkit.runs.scoring.scorer import Scorer
from evalkit.runs.variants import variants
from evalkit.stats.differences import paired_padding
from evalkit.stats.estimate import ALPHA, PASS_FAIL
from evalkit.stats.power import cases_needed, detectable
from evalkit.store.store import Store

_USUAL_DISAGREEMENT = 0.2  # The share of cases that one of two prompts passes and the other fails.
_LARGE_GAIN, _USEFUL_GAIN = 0.2, 0.1


class Plan:
    """What an optimization will do.

    Attributes:
        all_cases: The three sets, and `splits` as much of them as `max_calls` can use.
        variants: The baseline's prompt on each model, by the model's label.
        weights: The user's, and those that `ek.Cost()` and `ek.Speed()` stand for.

    Raises:
        InputError: If it could not work.
    """

    def __init__(
        self, store: Store, name: str, prompt: Prompt, config: OptimizerConfig, dry_run: bool
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"An optimization needs a name, not {name!r:.80}.")
        if not isinstance(prompt, Prompt):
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
        grid = variants(
            cases, config.model, prompt, config.target, simulated=config.user is not None
        )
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
            "prompt": self.baseline.prompt.version,
            "model": [*self.variants, *models],
            "cases": [_versions(cases) for cases in vars(self.all_cases).values()],
            "user": user and vars(user) | {"model": as_model(user.model or "").identity},
            "tune": self.tune,
            "weights": self.weights,
            "guards": sorted(config.guards),
            "caps": config.caps or {},
            "seed": config.seed,
            "evaluators": sorted(grader.identity for grader in self.runner.scorer.graders),
            "target": _identity(config.target),
            "proposer": _identity(self.proposer),
            "notes": config.notes,
            "max_calls": config.max_calls,
            "max_candidates": config.max_candidates,
            "budget_usd": config.budget_usd,
        }
        return {
            name: hashlib.sha256(to_json(value, sort_keys=True).encode()).hexdigest()[:12]
            for name, value in settings.items()
        }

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
        if self.proposer is None and (texts := sorted(tune & set(TEXT_KINDS))):
            raise InputError(
                f"Rewriting `{texts[0]}` takes a proposer. Pass proposer='gpt-5' or a function, "
                "or tune=['examples'], which needs none."
            )
        if "tools" in tune and not self.baseline.prompt.tools:
            raise InputError("tune= names `tools`, but the prompt has none. Give it tools=[...].")
        if "examples" in tune and config.user and all(c.input is None for c in self.splits.train):
            raise InputError("Examples are made of the cases' `input`, which these cases lack.")
        target = self.variants[self.baseline.model].target
        if tune != {"model"} and target and not any(map(target.asks_for, ("prompt", "messages"))):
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


def _require_price(model: Model) -> None:
    if model.find_price() is None:
        raise InputError(
            f"Cost cannot be weighed or limited, because {model.name!r} has no known price. "
            "Give it one: ek.Model(name, price=ek.Price(input=0.2, output=0.8))."
        )


def _versions(cases: Iterable[Any]) -> list[str]:
    return [f"{case.scenario} {case.version}" for case in cases]


def _identity(given: Any) -> str | None:
    """What tells a model, or a function's code, from another."""
    if isinstance(given, Model):
        return given.identity
    return None if given is None else identify(evaluator(given, name="function"), None, None)
