"""What racing, batches, alignment and the label queue save, each beside the plain way.

    python benchmarks/savings.py DATA              # about an hour of one core
    python benchmarks/savings.py DATA --api-seeds 5 --only races

DATA holds `zeroeval/crux.parquet` and `evouna/`. The first has a row for each `model` and `case`
and says whether the answer is `right`; it is made from the CRUX results of ZeroEval
(github.com/WildEval/ZeroEval, Apache-2.0, Bill Yuchen Lin).

A race replays those verdicts through `run(until_best=True)` and `best()`. Seeds beyond
`--api-seeds` skip the storage of results, and apply the same rule to the table directly. Every
seed that runs through the API runs that way too, and the two must agree exactly.

The judges that are aligned are scripted, and their rows generated, so that each rubric's true
agreement is known.
"""

import argparse
import contextlib
import functools
import io
import json
import os
import re
import sys
import tempfile
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from timing import verdict

import evalkit as ek
from evalkit.runs.early_stop import shuffled
from evalkit.stats.best import CaseScores, round_size
from evalkit.stats.estimate import PASS_FAIL, Floats

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.batch_server import BatchServer
from tests.support.openai_server import OpenAIServer, Request


@contextlib.contextmanager
def workspace() -> Iterator[ek.Workspace]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        yield ek.open(folder)


# Races


@functools.cache
def cases_of(count: int) -> list[ek.Case]:
    return list(ek.read_cases([{"input": str(n), "expected": "right"} for n in range(count)]))


def through_api(table: Floats, seed: int, until_best: bool = True) -> tuple[set[int], float]:
    """The contenders among a table's rows, and the share of the grid that was run."""

    async def replay(input: str, model: str) -> str:
        return "right" if table[int(model), int(input)] else "wrong"

    with workspace() as ws:
        results = ws.execution("race", [ek.ExactMatch()]).run(
            cases_of(table.shape[1]),
            models=[str(number) for number in range(len(table))],
            target=replay,
            until_best=until_best,
            seed=seed,
        )
        return set(map(int, results.best("exact_match").contenders)), len(results) / table.size


def by_rule(table: Floats, seed: int) -> tuple[set[int], float]:
    """`through_api`, with nothing run or stored."""
    table = table[:, [int(case.input) for case in shuffled(cases_of(table.shape[1]), seed)]]
    still_in, done, results = list(range(len(table))), 0, 0
    while done < table.shape[1] and len(still_in) > 1:
        size = min(round_size(done, len(still_in)), table.shape[1] - done)
        done, results = done + size, results + size * len(still_in)
        beaten = CaseScores(table[:, :done], PASS_FAIL, True, [True] * len(table)).beaten(still_in)
        still_in = [number for number in still_in if number not in beaten]
    return set(still_in), results / table.size


def races(data: Path, seeds: int, api_seeds: int) -> None:
    frame = pd.read_parquet(data / "zeroeval" / "crux.parquet")
    real = frame.pivot_table(index="model", columns="case", values="right").to_numpy(float)

    def generated(rng: np.random.Generator, rates: Sequence[float]) -> Floats:
        return (rng.random((len(rates), 800)) < np.c_[rates]).astype(float)

    near = [0.8, 0.79, 0.78, 0.77, 0.7, 0.6]
    # How to draw each table, and for real ones the most of the grid to use.
    settings = {
        "10 of zeroeval": (lambda rng: real[rng.choice(len(real), 10, replace=False)], 0.25),
        "all of zeroeval": (lambda rng: real, 0.15),
        "2 equal": (lambda rng: generated(rng, [0.7] * 2), None),
        "5 equal": (lambda rng: generated(rng, [0.7] * 5), None),
        "6 with near ties": (lambda rng: generated(rng, near), None),
    }
    print(f"Races: {seeds} seeds, of which {min(seeds, api_seeds)} also run through the API")
    for name, (draw, most) in settings.items():
        records = []
        for seed in range(seeds):
            table = draw(np.random.default_rng(seed))
            contenders, share = by_rule(table, seed)
            if seed < api_seeds and through_api(table, seed) != (contenders, share):
                raise SystemExit(f"The API and the rule differ on {name}, seed {seed}.")
            plain = CaseScores(table, PASS_FAIL, True, [False] * len(table))
            rest = set(range(len(table))) - plain.beaten(range(len(table))).keys()
            best = int(table.mean(1).argmax()) if most else 0
            records.append([share, *(x for c in (contenders, rest) for x in outcome(c, best))])
        share, kept, alone, count, plain_kept, plain_alone, plain_count = np.mean(records, 0)
        line = "    {:<11}{:>7.1%} of the grid, best kept {:.1%}, lone winner {:.1%}, {:.2f} left"
        print(f"  {name}", line.format("race", share, kept, alone, count), sep="\n")
        print(line.format("whole grid", 1, plain_kept, plain_alone, plain_count))
        if most:
            print(f"    at most {most:.0%} of the grid: {verdict(share, most)}")
        if "equal" in name:
            print(f"    a lone winner at most 5% of the time: {verdict(alone, 0.05)}")
        else:
            print(f"    the best lost at most 5% of the time: {verdict(1 - kept, 0.05)}")
    if api_seeds:
        contenders, _ = through_api(
            settings["10 of zeroeval"][0](np.random.default_rng(0)), 0, False
        )
        print(f"  The whole grid of seed 0, through the API, leaves {len(contenders)} of 10.")


def outcome(contenders: set[int], best: int) -> tuple[bool, bool, int]:
    return best in contenders, len(contenders) == 1, len(contenders)


# Batches


def batches() -> None:
    print("Batches: 200 cases on a loopback server, at list prices")
    for api, name in (("openai", "gpt-5-mini"), ("anthropic", "claude-sonnet-4-5")):
        with BatchServer() as server, workspace() as ws, contextlib.redirect_stderr(io.StringIO()):
            build, model = ws.execution("build", cache=False), server.model(name, api=api)
            plain, batch = (
                build.run(cases_of(200), models=model, batch=batch).df()["cost"].sum()
                for batch in (False, True)
            )
        print(f"  {name}: ${batch:.5f} against ${plain:.5f}, or {batch / plain:.0%}")


# Alignment

LABELS, NOISE = 200, 0.1
FAULTS = ("rude", "vague", "stale")


def luck(*parts: object) -> float:
    seed = zlib.crc32(repr(parts).encode())
    return (seed * 0x9E3779B97F4A7C15 % 2**64) / 2**64


def kind_of(row: int) -> str:
    return (*FAULTS, "fine", "fine", "fine")[int(6 * luck("kind", row))]


def passes(row: int, examples: Sequence[int], learns: bool) -> bool:
    """A scripted judge's verdict. Each set of examples errs on its own tenth of the rows.

    One that `learns` also passes every fault until an example has shown it that kind.
    """
    kind = kind_of(row)
    meant = kind == "fine" or (learns and kind not in map(kind_of, examples))
    return meant != (luck(row, *examples) < NOISE)


def true_agreement(examples: Sequence[int], learns: bool) -> float:
    """By the rule of `passes`: half of all rows are fine, and a sixth have each fault."""
    unknown = len({*FAULTS} - set(map(kind_of, examples))) / 6 if learns else 0.0
    return (1 - NOISE) * (1 - unknown) + NOISE * unknown


def rows_in(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"answer #(\d+)", text)]


def align_once(seed: int, learns: bool) -> tuple[float, float, float, bool]:
    """The true gain, the reported one, the one on the tuning labels, and whether it is covered."""

    def judge(request: Request) -> dict[str, object]:
        *examples, row = rows_in(json.dumps(request.messages))
        return {"reason": "Scripted.", "score": passes(row, examples, learns)}

    numbers = range(seed * LABELS, (seed + 1) * LABELS)
    with OpenAIServer(judge) as server, workspace() as ws:
        ws.import_results(
            pd.DataFrame(
                {"input": f"question {n}", "output": f"answer #{n}", "ok": kind_of(n) == "fine"}
                for n in numbers
            ),
            metrics=["ok"],
        )
        rubric = ek.Rubric("It is fine.", scale=None)
        aligned = ws.results.align(rubric, "ok", judge=server.model(), max_calls=400, seed=seed)
        held_out = ws.results.where(id=list(aligned.search.test_scores["scenario"]))
        tuning = {*numbers} - {*rows_in(" ".join(held_out.df()["output"]))}
    examples, gain = rows_in(json.dumps(aligned.best.examples)), aligned.gain
    truth = true_agreement(examples, learns) - true_agreement([], learns)
    before, after = (
        np.mean([passes(n, shown, learns) == (kind_of(n) == "fine") for n in tuning])
        for shown in ([], examples)
    )
    assert gain.diff is not None and gain.low is not None and gain.high is not None
    return truth, gain.diff, float(after - before), gain.low <= truth <= gain.high


def alignment(seeds: int) -> None:
    print(f"Alignment: {seeds} seeds through the API, {LABELS} labels, no proposer; in points")
    warnings.filterwarnings("ignore", "Too few test cases")
    both = []
    for name, learns in (("examples change nothing but luck", False), ("examples teach", True)):
        runs = [align_once(seed + learns * seeds, learns) for seed in range(seeds)]
        truth, reported, on_tuning, covered = np.array(runs, float).T * 100
        both += list(reported - truth)
        over, error = (reported - truth).mean(), (reported - truth).std(ddof=1) / seeds**0.5
        print(
            f"  {name}: true gain {truth.mean():.1f}, overstated by {over:+.2f} ± {error:.2f}, "
            f"and by {(on_tuning - truth).mean():+.2f} if measured on the "
            f"tuning labels; the interval covers {covered.mean():.0f}%"
        )
    over, error = float(np.mean(both)), np.std(both, ddof=1) / len(both) ** 0.5
    print(f"  together: overstated by {over:+.2f} ± {error:.2f}; under a point: {verdict(over, 1)}")


def main() -> None:
    parts = ["races", "batches", "alignment", "labels"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--api-seeds", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    if "races" in options.only:
        races(options.data, options.seeds, options.api_seeds)
    if "batches" in options.only:
        batches()
    if "alignment" in options.only:
        alignment(options.seeds)
    if "labels" in options.only:
        import labels

        labels.main(options.data / "evouna" / "TQ.json.gz")


if __name__ == "__main__":
    main()
