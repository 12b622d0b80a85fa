"""evalkit's prompt search against gepa's, on generated tasks whose true scores are known.

    pip install --target /tmp/peers gepa==0.1.4
    PYTHONPATH=/tmp/peers python benchmarks/optimize.py [--seeds 200] [--task topics]

Both get the same 600 cases, the same proposer and the same runs to search with: 3,000 less those
of our test. gepa may search on all 600, and keeps its evaluation cache on. It is tried with five
validation sizes and two ways to choose a parent; the two settings that do best on the first
seeds are run on all, and the better is reported.

Our side is the splits, search and verdict of `ws.optimize`, with the answers looked up in place
of a target's. The first seeds also go through `ws.optimize` itself, which must find the same.
"""

import argparse
import itertools
import math
import os
import statistics
import tempfile
import time
from typing import NamedTuple

from optimize_tasks import CASES, TASKS, World

import evalkit as ek
from evalkit.core.case import Case
from evalkit.core.metric import Definition
from evalkit.optimize.gain import find
from evalkit.optimize.objective import Objective
from evalkit.optimize.plan import MAX_CANDIDATES
from evalkit.optimize.proposers import FUNCTION_PATIENCE, CandidateSource
from evalkit.optimize.search import Rules, Search
from evalkit.optimize.splits import fit, split
from evalkit.optimize.state import Candidate, SearchState, Trial

MAX_CALLS = 3000
FIRST_SEED = 10_000  # The search's constants were chosen on seeds below 100.
PILOT_SEEDS, CHECKED_SEEDS = 20, 1
GEPA_SETTINGS = list(itertools.product((15, 30, 60, 120, 240), ("pareto", "current_best")))

BASELINE = ek.Prompt("rules")
ALL_CASES = [Case.of({"scenario": str(n), "input": f"question {n}"}) for n in range(CASES)]
SPLITS = fit(split(ALL_CASES), MAX_CALLS, whole_test=False)
SEARCH_RUNS = MAX_CALLS - 2 * len(SPLITS.test)


class Result(NamedTuple):
    true_gain: float
    reported_gain: float
    claims_win: bool
    covered: bool | None
    proposals: int


class Lookup:
    """Runs cases by looking up their outcome."""

    spent, left = 0.0, math.inf

    def __init__(self, world, state):
        self.world, self.state = world, state

    def run(self, runs, spare):
        for number, case in runs:
            passes = self.world.passes(self.state.candidates[number].prompt.system)
            self.state.add(Trial(number, case.scenario, {"right": passes[int(case.scenario)]}))

    def set_aside(self, dollars):
        pass


def ours(task, seed):
    world = World(task, seed)

    def propose(brief):
        failed = [int(attempt.case.scenario) for attempt in brief.failures]
        system = world.propose(brief.parent.prompt.system, failed)
        return Candidate(BASELINE.replace(system=system or None))

    state = SearchState(Candidate(BASELINE))
    state.add(Definition("right", "pass_fail"))
    objective = Objective(state)
    sources = [CandidateSource("proposer", propose, FUNCTION_PATIENCE)]
    rules = Rules(["system"], MAX_CALLS, MAX_CANDIDATES, seed)
    search = Search(state, objective, SPLITS, sources, Lookup(world, state), rules)
    search.choose()
    assert state.runs <= SEARCH_RUNS
    search.test()
    winner = state.candidates[state.leader].prompt
    return our_result(world, winner, find(state, objective, SPLITS).gain)


def ours_in_a_workspace(task, seed):
    world = World(task, seed)

    def answer(scenario, prompt):
        return world.passes(prompt.system)[int(scenario)]

    def right(output) -> bool:
        return output

    def propose(prompt, failures):
        failed = [int(name) for name in failures["scenario"]]
        return prompt.replace(system=world.propose(prompt.system, failed) or None)

    with tempfile.TemporaryDirectory() as folder:
        found = ek.open(folder).optimize(
            "benchmark", BASELINE, target=answer, train=ALL_CASES, evaluators=[right],
            proposer=propose, max_calls=MAX_CALLS, seed=seed,
        )  # fmt: skip
        return our_result(world, found.best, found.gain)


def our_result(world, winner, gain):
    truth = world.true_score(winner.system) - world.true_score(None)
    covered = gain.low <= truth <= gain.high
    return Result(truth, gain.diff, gain.verdict == "better", covered, world.proposals)


class GepaAdapter:
    """The same world, as gepa takes it. It is its logger too, and says nothing."""

    def __init__(self, world):
        self.world = world

    def evaluate(self, batch, candidate, capture_traces=False):
        from gepa import EvaluationBatch

        passes = self.world.passes(candidate["system"])
        scores = [float(passes[case]) for case in batch]
        return EvaluationBatch(scores, scores, list(batch) if capture_traces else None)

    def make_reflective_dataset(self, candidate, evaluated, components):
        outcomes = zip(evaluated.trajectories, evaluated.scores, strict=True)
        return {"system": [{"case": case} for case, score in outcomes if score < 1]}

    def propose_new_texts(self, candidate, failures, components):
        failed = [failure["case"] for failure in failures["system"]]
        return {"system": self.world.propose(candidate["system"], failed)}

    def log(self, message):
        pass


def theirs(task, seed, validation, parents):
    import gepa

    world = World(task, seed)
    adapter = GepaAdapter(world)
    found = gepa.optimize(
        {"system": ""},
        trainset=list(range(validation, CASES)),
        valset=list(range(validation)),
        adapter=adapter,
        candidate_selection_strategy=parents,
        max_metric_calls=SEARCH_RUNS,
        cache_evaluation=True,
        track_best_outputs=False,
        logger=adapter,
        seed=seed,
    )
    truth = world.true_score(found.best_candidate["system"]) - world.true_score(None)
    reported = found.val_aggregate_scores[found.best_idx] - found.val_aggregate_scores[0]
    return Result(truth, reported, reported > 0, None, world.proposals)


def best_of_gepa(task, seeds):
    """Its best setting, and the results with it."""
    runs = {s: [theirs(task, seed, *s) for seed in seeds[:PILOT_SEEDS]] for s in GEPA_SETTINGS}

    def merit(setting):
        gain = statistics.fmean(result.true_gain for result in runs[setting])
        overstated = statistics.fmean(r.reported_gain - r.true_gain for r in runs[setting])
        return gain, -overstated

    finalists = sorted(runs, key=merit)[-2:]
    for setting in finalists:
        runs[setting] += [theirs(task, seed, *setting) for seed in seeds[PILOT_SEEDS:]]
    best = max(finalists, key=merit)
    return best, runs[best]


def points(values):
    """A mean and its standard error."""
    values = [100 * value for value in values]
    error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.fmean(values):+5.1f} ± {error:.1f}"


def show(name, results):
    line = (
        f"  {name:32} true gain {points(r.true_gain for r in results)}"
        f"   overstated by {points(r.reported_gain - r.true_gain for r in results)}"
        f"   claims a win {statistics.fmean(r.claims_win for r in results):6.1%}"
        f"   proposals {statistics.fmean(r.proposals for r in results):3.0f}"
    )
    if results[0].covered is not None:
        line += f"   interval covers {statistics.fmean(r.covered for r in results):.1%}"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--task", choices=TASKS, action="append")
    parser.add_argument("--only", choices=["evalkit", "gepa"])
    options = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    print(f"{len(seeds)} seeds, {SEARCH_RUNS:,} runs to search; points, ± one standard error")
    for name in options.task or TASKS:
        print(name)
        task, cpu, wall = TASKS[name], time.process_time(), time.perf_counter()
        if options.only != "gepa":
            results = [ours(task, seed) for seed in seeds]
            public = [ours_in_a_workspace(task, seed) for seed in seeds[:CHECKED_SEEDS]]
            assert public == results[:CHECKED_SEEDS], "ws.optimize found something else"
            show("evalkit", results)
        if options.only != "evalkit":
            (validation, parents), results = best_of_gepa(task, seeds)
            show(f"gepa ({validation} cases, {parents})", results)
        print(f"  {time.process_time() - cpu:.0f} s of CPU, {time.perf_counter() - wall:.0f} s")


if __name__ == "__main__":
    main()
