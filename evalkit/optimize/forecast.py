"""What an optimization would take if it used all its runs, worked out without calling anything."""

import random
from dataclasses import replace

from evalkit.models.budget import Estimate
from evalkit.models.model import Model
from evalkit.optimize.ledger import BASELINE, Trial
from evalkit.optimize.parts import TEXT_KINDS, texts
from evalkit.optimize.plan import Plan
from evalkit.optimize.proposers import reflection_request
from evalkit.optimize.sources import Attempt, Brief, as_example
from evalkit.runs.dry_run import estimate_result
from evalkit.runs.variants import Variant

_SAMPLED_CASES = 100
_RUNS_A_PROPOSAL = 25  # benchmarks/optimize.py finds 15 to 40.
_USUAL_FAILURES = 5  # So many examples are usual too.
_ANSWER = "word " * 100
_RATIONALE_TOKENS, _BYTES_A_TOKEN = 200, 4


async def forecast(plan: Plan) -> dict[tuple[str, str], Estimate]:
    """The calls by stage and role. Of several models, the dearest is counted throughout."""
    options = [await _sample(plan, variant) for variant in plan.variants.values()]
    sample = max(options, key=lambda roles: roles.get("agent", Estimate()).cost or 0)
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


async def _sample(plan: Plan, variant: Variant) -> dict[str, Estimate]:
    """The calls, by role, of running a variant on a sample of the cases."""
    prompt = plan.baseline.prompt
    if "examples" in plan.tune:
        added = filter(None, (as_example(each, prompt.variables) for each in _failures(plan)))
        variant = replace(variant, prompt=prompt.replace(examples=[*prompt.examples, *added]))
    roles: dict[str, Estimate] = {}
    for case in plan.splits.validation[:_SAMPLED_CASES]:
        for stage, estimate in (await estimate_result(plan.runner, variant, case, 1)).items():
            role = "agent" if stage == variant.name else "judge"
            roles[role] = roles.get(role, Estimate()) + estimate
    return roles


def _failures(plan: Plan) -> list[Attempt]:
    """Real training cases, with stand-ins for their answers."""
    return [
        Attempt(case, Trial(BASELINE, case.scenario, {}, details={"output": _ANSWER}), 0.0)
        for case in plan.splits.train[:_USUAL_FAILURES]
    ]


def _proposal(plan: Plan, proposer: Model) -> Estimate:
    brief = Brief(0, plan.baseline, _failures(plan), [], [], random.Random())
    request = reflection_request(brief, plan.tune, plan.config.notes)
    rewritten = max(len(text.encode()) for text in texts(plan.baseline.prompt).values())
    reply_tokens = _RATIONALE_TOKENS + rewritten // _BYTES_A_TOKEN
    return plan.caller.scope().estimate(proposer, request, reply_tokens)
