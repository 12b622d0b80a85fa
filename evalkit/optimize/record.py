"""What is stored of an optimization: its candidates, and the test's finding."""

import dataclasses
from statistics import fmean
from typing import Any

from evalkit.models.model import as_model
from evalkit.optimize.gain import Finding, Gain, find
from evalkit.optimize.objective import USAGE, Objective, mean_of
from evalkit.optimize.plan import SearchPlan
from evalkit.optimize.prompt_parts import dump_prompts, load_prompts
from evalkit.optimize.search import DUPLICATE, ValidationScores
from evalkit.optimize.state import BASELINE, Candidate, SearchState
from evalkit.store.store import Store

KIND = "optimizations"
Record = dict[str, Any]


def job_token(name: str) -> str:
    """What the process that runs an optimization holds."""
    return f"{KIND}/{name}"


def with_true_status(store: Store, name: str, record: Record) -> Record:
    """A record, in which a search whose process has died reads as interrupted."""
    if record["status"] != "in_progress" or store.is_alive(job_token(name)):
        return record
    record = store.documents.get(KIND, name) or record  # It may have just ended.
    died = {"status": "interrupted", "stop_reason": "interrupted"}
    return record | died if record["status"] == "in_progress" else record


def candidate_of(record: Record, number: int) -> Candidate:
    """One of a record's candidates."""
    stored = record["candidates"][number]
    prompt = load_prompts(stored["prompt"])
    return Candidate(prompt, stored["model"], stored["parent"], stored["rationale"])


def finding_of(record: Record) -> Finding:
    """What a record's test showed. Nothing is known before the test has run."""
    stored = record.get("finding")
    if stored is None:
        return Finding(Gain(), {}, [])
    metrics = {name: Gain(**gain) for name, gain in stored["metrics"].items()}
    return Finding(Gain(**stored["gain"]), metrics, stored["breaches"])


def describe_plan(plan: SearchPlan) -> Record:
    """The part of a record that is known from the start."""
    splits = plan.splits
    return {
        "fingerprint": plan.fingerprint(),
        "holdout": plan.config.holdout,
        "models": {
            label: as_model(variant.model).to_dict()
            for label, variant in plan.variants.items()
            if variant.model
        },
        "cases": {name: len(cases) for name, cases in vars(splits).items()},
        # So that a deletion can tell that its rows were used here.
        "scenarios": [case.scenario for cases in vars(splits).values() for case in cases],
        "weak_test": plan.weak_test(),
    }


def describe_search(
    plan: SearchPlan, state: SearchState, objective: Objective, validation: ValidationScores
) -> Record:
    """The part of a record that grows."""
    faults = [proposal.fault for proposal in state.proposals if proposal.fault]
    rejected = [fault for fault in faults if fault != DUPLICATE]
    scored = objective.scored
    return {
        "runs": state.runs,
        "best": state.leader,
        "leads": [vars(lead) for lead in state.leads],
        "candidates": _candidates(plan, state, objective, validation),
        "duplicates": len(faults) - len(rejected),
        "rejected": rejected,
        "weights": {name: objective.weight(name) for name in scored},
        "pass_fail": [n for n, each in state.definitions.items() if each.kind == "pass_fail"],
    }


def describe_test(plan: SearchPlan, state: SearchState, objective: Objective) -> Record:
    """The part of a record that the test adds."""
    names = [case.scenario for case in plan.splits.test]
    sides = (state.trials[BASELINE], state.trials[state.leader])
    return {
        "finding": dataclasses.asdict(find(state, objective, plan.splits)),
        "test": [
            {
                "scenario": name,
                "baseline_score": before,
                "score": after,
                "baseline_error": sides[0][name].error,
                "error": sides[1][name].error,
            }
            for name, (before, after) in objective.score_pairs(state.leader, names).items()
        ],
    }


def _candidates(
    plan: SearchPlan, state: SearchState, objective: Objective, validation: ValidationScores
) -> list[Record]:
    scores = validation.scores
    born = [(0, 0.0), *((p.runs, p.dollars) for p in state.proposals if p.candidate)]
    leaders = {lead.candidate for lead in state.leads}
    names = {case.scenario for case in plan.splits.validation}
    records = []
    for number, candidate in enumerate(state.candidates):
        trials = [t for name, t in state.trials[number].items() if name in names]
        seen = [score for score in map(objective.score, trials) if score is not None]
        values, parents = scores.values[number], scores.values[candidate.parent or BASELINE]
        if number == state.leader:
            status = "best"
        elif number == BASELINE:
            status = "baseline"
        elif number in validation.breaches:
            status = "barred"
        else:
            status = "overtaken" if number in leaders else "dropped" if trials else "not run"
        records.append(
            {
                "prompt": dump_prompts(candidate.prompt),
                "model": candidate.model,
                "parent": candidate.parent,
                "rationale": candidate.rationale,
                "status": status,
                "breach": validation.breaches.get(number),
                "score": min(max(validation.posterior.mean[number], 0), 1) if seen else None,
                "observed": fmean(seen) if seen else None,
                "cases": len(trials),
                "wins": int((values > parents).sum()),
                "losses": int((values < parents).sum()),
                "errors": sum(trial.error is not None for trial in trials),
                "runs_before": born[number][0],
                "dollars_before": born[number][1],
                "metrics": {name: mean_of(name, trials) for name in (*state.definitions, *USAGE)},
            }
        )
    return records
