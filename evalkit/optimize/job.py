"""One optimization: starting or resuming it, keeping its record, and its dry run."""

import random
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from evalkit.core.errors import EndpointError, InputError, warn
from evalkit.core.failures import failure_text
from evalkit.core.progress import end_early, progress
from evalkit.core.stamps import new_id, now
from evalkit.models.budget import CallEstimate
from evalkit.models.caller import Scope
from evalkit.models.model import Model
from evalkit.models.prompt import Prompt
from evalkit.optimize import spending
from evalkit.optimize.objective import Objective
from evalkit.optimize.plan import SearchPlan
from evalkit.optimize.prompt_parts import TEXT_KINDS, texts
from evalkit.optimize.proposers import (
    Attempt,
    CandidateSource,
    ProposalContext,
    as_example,
    example_source,
    function_source,
    model_source,
    reflection_request,
    reflection_source,
)
from evalkit.optimize.record import (
    KIND,
    Record,
    describe_plan,
    describe_search,
    describe_test,
    job_token,
)
from evalkit.optimize.search import Rules, Search
from evalkit.optimize.state import (
    BASELINE,
    Batch,
    Journal,
    NewLeader,
    SearchEntry,
    SearchState,
    Trial,
)
from evalkit.optimize.trials import LiveTrialRunner
from evalkit.runs.dry_run import estimate_result
from evalkit.runs.variants import Variant
from evalkit.store.store import Store

# An unfinished search goes on when these change, and starts over when its code has.
_MAY_CHANGE = {"proposer", "notes", "max_calls", "max_candidates", "budget_usd"}
_CODE = {"target", "evaluators"}
_SAVE_EVERY_SECONDS = 2


def optimize(store: Store, plan: SearchPlan) -> None:
    """Run, resume or recall an optimization. The outcome is in its record.

    Raises:
        InputError: If the name belongs to another optimization, or this one is running.
        StopError: An outage. This, like an interrupt, leaves it ready to resume.
    """
    if store.is_alive(job_token(plan.name)):
        raise InputError(f"The optimization {plan.name!r} is running. Wait, or use another name.")
    with store.alive(job_token(plan.name)):
        record = _record_to_go_on_with(store, plan, store.documents.get(KIND, plan.name))
        if record is None:
            return
        if record["weak_test"]:
            warn(record["weak_test"])
        _Job(store, plan, record).run()


def _record_to_go_on_with(store: Store, plan: SearchPlan, stored: Record | None) -> Record | None:
    """The record that this call starts from, or None if it has been completed as it is."""
    if stored is None:
        return {"id": new_id(), "started_at": now(), **describe_plan(plan)}
    changed = {k for k, digest in plan.fingerprint().items() if stored["fingerprint"][k] != digest}
    is_complete = stored["status"] == "completed"
    if is_complete and not changed:
        return None
    if is_complete and stored["best"] != BASELINE:  # Its test has been used.
        clashing = sorted(changed)
    elif is_complete or len(stored["candidates"]) > 1:
        clashing = sorted(changed - _MAY_CHANGE - _CODE)
    else:  # It stopped before its first candidate, so there is nothing to lose.
        clashing = []
    if clashing:
        raise InputError(
            f"The optimization {plan.name!r} exists, with different settings: "
            f"{', '.join(clashing)}. Use a new name, for which cached calls are free, or remove "
            f"it with del ws.optimizations[{plan.name!r}]."
        )
    if edited := sorted(changed - _MAY_CHANGE):
        Journal(store, stored["id"]).remove()
        _say(
            f"{plan.name!r} starts over, as its {' and '.join(edited)} changed. "
            "Cached calls are not paid for again."
        )
    else:  # A new limit may add cases, but takes none away that the search may have used.
        sizes = (
            max(stored["cases"][k], len(getattr(plan.splits, k))) for k in ("validation", "test")
        )
        plan.splits = plan.all_cases.cut(*sizes)
    return {"id": stored["id"], "started_at": stored["started_at"], **describe_plan(plan)}


class _Job:
    def __init__(self, store: Store, plan: SearchPlan, record: Record) -> None:
        self._store, self._plan, self._record = store, plan, record
        config = plan.config
        self._journal = Journal(store, record["id"])
        self._state = SearchState(plan.baseline)
        for entry in self._journal.entries():
            self._state.add(entry)
        self._refuse_too_few_calls()
        plan.log.labels = {"optimization": plan.name, "optimization_id": record["id"]}
        plan.caller.budget.spent = spending.spent(store, record["id"])
        self._objective = Objective(self._state, plan.weights, config.guards, config.caps)
        self._runner = LiveTrialRunner(plan, self._state)
        rules = Rules(
            plan.tune, config.max_calls, config.max_candidates, config.seed, plan.always_tests
        )
        self._search = Search(
            self._state, self._objective, plan.splits, self._sources(), self._runner, rules
        )
        self._saved_at = 0.0

    def run(self) -> None:
        plan, state = self._plan, self._state
        self._save("in_progress")
        try:
            with progress(plan.name, plan.config.max_calls, "runs") as bar:
                state.listeners += [self._journal.write, self._listener(bar)]
                reason = self._search_and_test()
                end_early(bar)
        except BaseException as error:
            self._stop(error)
            raise
        else:
            test = describe_test(plan, state, self._objective)
            self._save("completed", stop_reason=reason, **test)
            self._journal.remove()
        finally:
            self._journal.close()
            self._store.flush()

    def _search_and_test(self) -> str:
        self._plan.log.labels["stage"] = "search"
        reason = self._search.choose()
        self._runner.require_scores()
        if reason == "budget_usd" and not self._state.proposals:
            _say(
                f"budget_usd leaves nothing to search with, once the test's share of about "
                f"${self._search.test_dollars(BASELINE):.2g} is set aside. Raise it, and call "
                "optimize() with the same name."
            )
        self._plan.log.labels["stage"] = "test"
        self._search.test()
        return reason

    def _stop(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._save("interrupted", stop_reason="interrupted")
            _say(
                f"Interrupted. The best so far is ws.optimizations[{self._plan.name!r}].best, and "
                "the same call resumes."
            )
        else:
            reason = "outage" if isinstance(error, EndpointError) else "error"
            self._save("error", stop_reason=reason, error=failure_text(error))

    def _sources(self) -> list[CandidateSource]:
        plan = self._plan
        sources = []
        if "model" in plan.tune:
            sources.append(model_source(list(plan.variants)))
        if not isinstance(plan.proposer, Model | None):
            sources.append(function_source(plan.proposer, plan.config.notes, self._scope_of))
        elif plan.proposer and set(plan.tune) & set(TEXT_KINDS):
            sources.append(
                reflection_source(plan.proposer, plan.tune, self._notes(), self._scope_of)
            )
        if "examples" in plan.tune:
            sources.append(example_source(plan.example_of))
        return sources

    def _notes(self) -> str:
        """The user's guidance, and the rules that a candidate must keep."""
        config = self._plan.config
        guards = [f"`{name}` must not get worse." for name in config.guards]
        caps = [
            f"`{name}` must average at most {cap:g}." for name, cap in self._objective.caps.items()
        ]
        return "\n".join(filter(None, [config.notes, *guards, *caps]))

    def _scope_of(self, context: ProposalContext) -> Scope:
        # The number keeps the cache from answering a repeated request with the same proposal.
        return self._plan.caller.scope(f"proposal {context.number}", metadata={"role": "proposer"})

    def _listener(self, bar: Any) -> Callable[[SearchEntry], None]:
        """Keeps the progress bar and the stored record up to date."""

        def follow(entry: SearchEntry) -> None:
            if isinstance(entry, Trial):
                bar.update(self._state.runs - bar.n)
            elif isinstance(entry, Batch | NewLeader):
                bar.set_postfix_str(self._status(), refresh=False)
                is_due = time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS
                if is_due or isinstance(entry, NewLeader):
                    self._save("in_progress")

        return follow

    def _status(self) -> str:
        score = self._search.validation.posterior.mean[self._state.leader]
        parts = [f"{len(self._state.candidates) - 1} candidates"]
        parts += [f"best {min(max(score, 0), 1):.2f} on validation"] * bool(self._state.runs)
        parts += [f"${self._runner.spent:,.4f}"] * bool(self._runner.spent)
        return ", ".join(parts)

    def _save(self, status: str, **outcome: Any) -> None:
        state, validation = self._state, self._search.validation
        validation.update()
        search = describe_search(self._plan, state, self._objective, validation)
        saved = {"status": status, "dollars": self._runner.spent, "saved_at": now()}
        self._store.documents.put(KIND, self._plan.name, self._record | search | saved | outcome)
        self._saved_at = time.monotonic()

    def _refuse_too_few_calls(self) -> None:
        state, test = self._state, self._plan.splits.test
        tested = sum(case.scenario in trials for trials in state.trials for case in test)
        needed = state.runs + 2 * len(test) - tested
        if needed > self._plan.config.max_calls and not state.end:
            self._journal.close()
            raise InputError(
                f"{self._plan.name!r} has made {state.runs:,} runs, and its test takes "
                f"{2 * len(test):,}. Give max_calls={needed} to test its best so far, or more to "
                "search on."
            )


def _say(message: str) -> None:
    print(message, file=sys.stderr)


# What an optimization would take if it used all its runs, worked out without calling anything

_SAMPLED_CASES = 100
_RUNS_A_PROPOSAL = 25  # benchmarks/optimize.py finds 15 to 40.
_USUAL_FAILURES = 5  # So many examples are usual too.
_ANSWER = "word " * 100
_RATIONALE_TOKENS, _BYTES_A_TOKEN = 200, 4


async def forecast(plan: SearchPlan) -> dict[tuple[str, str], CallEstimate]:
    """The calls by stage and role. Of several models, the dearest is counted throughout."""
    options = [await _sample(plan, variant) for variant in plan.variants.values()]
    sample = max(options, key=lambda roles: roles.get("agent", CallEstimate()).cost or 0)
    sampled = len(plan.splits.validation[:_SAMPLED_CASES])
    test_runs = 2 * len(plan.splits.test)
    search_runs = plan.config.max_calls - test_runs
    stages = {("search", role): each * (search_runs / sampled) for role, each in sample.items()}
    if isinstance(plan.proposer, Model) and set(plan.tune) & set(TEXT_KINDS):
        proposals = min(plan.config.max_candidates, max(1, search_runs // _RUNS_A_PROPOSAL))
        stages["search", "proposer"] = _proposal(plan, plan.proposer) * proposals
    if test_runs:
        stages |= {("test", role): each * (test_runs / sampled) for role, each in sample.items()}
    return stages


async def _sample(plan: SearchPlan, variant: Variant) -> dict[str, CallEstimate]:
    """The calls, by role, of running a variant on a sample of the cases."""
    prompt = plan.baseline.prompt
    if "examples" in plan.tune and isinstance(prompt, Prompt):
        added = filter(None, (as_example(each, prompt.variables) for each in _failures(plan)))
        variant = replace(variant, prompt=prompt.replace(examples=[*prompt.examples, *added]))
    roles: dict[str, CallEstimate] = {}
    for case in plan.splits.validation[:_SAMPLED_CASES]:
        for stage, estimate in (await estimate_result(plan.runner, variant, case, 1)).items():
            role = "agent" if stage == variant.name else "judge"
            roles[role] = roles.get(role, CallEstimate()) + estimate
    return roles


def _failures(plan: SearchPlan) -> list[Attempt]:
    """Real training cases, with stand-ins for their answers."""
    return [
        Attempt(case, Trial(BASELINE, case.scenario, {}, details={"output": _ANSWER}), 0.0)
        for case in plan.splits.train[:_USUAL_FAILURES]
    ]


def _proposal(plan: SearchPlan, proposer: Model) -> CallEstimate:
    context = ProposalContext(0, plan.baseline, _failures(plan), [], [], random.Random())
    request = reflection_request(context, plan.tune, plan.config.notes)
    rewritten = max(len(text.encode()) for text in texts(plan.baseline.prompt).values())
    reply_tokens = _RATIONALE_TOKENS + rewritten // _BYTES_A_TOKEN
    return plan.caller.scope().estimate(proposer, request, reply_tokens)
