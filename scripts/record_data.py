"""Record data/logs.jsonl and data/results.jsonl: two local models under three prompts.

Calls go one at a time, so that a duration is the model's and not a queue's. Run it on a machine
that is doing nothing else.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import pandas as pd
from local_model import model_name, serve

import evalkit as ek

DATA = Path(__file__).parents[1] / "data"

# A local model costs nothing by the token. These stand in for a host's prices.
ASSUMED_PRICES = {"135M": ek.Price(0.02, 0.06), "360M": ek.Price(0.05, 0.15)}
EVALUATORS = [
    ek.ExactMatch(ignore_case=True, ignore="."),
    ek.ExactMatch(name="right_label", ignore_case=True, extract=r"(?i)positive|negative"),
]
RATED_SHARE, FAIR_SHARE = 0.3, 0.85

USAGE = ["duration_ms", "tokens_in", "tokens_out", "cost"]
RESULT_COLUMNS = [
    *("id", "execution", "scenario", "iteration", "provider", "model", "params", "prompt"),
    *("prompt_version", "created_at", "tags", "input", "output", "expected", *USAGE, "metadata"),
    *("exact_match", "right_label"),
]
LOG_COLUMNS = [
    *("id", "created_at", "provider", "model", "request_type", "success", "status_code", "cached"),
    *(*USAGE, "tokens_cached", "input", "output", "result_id"),
]


def record(ws: ek.Workspace, limit: int | None) -> None:
    """Run the cases, with one model loaded at a time."""
    cases = [json.loads(line) for line in (DATA / "cases.jsonl").read_bytes().splitlines()]
    prompts = [ek.Prompt(**each) for each in json.loads((DATA / "prompts.json").read_bytes())]
    execution = ws.execution("sentiment", evaluators=EVALUATORS, cache=False)
    for size, price in ASSUMED_PRICES.items():
        with serve(size, threads=1) as url:  # More threads stall whenever a core is taken.
            settings = {"temperature": 0, "max_tokens": 24}
            model = ek.Model(
                model_name(size), base_url=url, api_key="none", price=price, **settings
            )
            # A prompt at a time, so that the server can reuse its opening, as it would in service.
            for prompt in prompts:
                execution.run(cases[:limit], models=[model], prompts=[prompt], concurrency=1)


def export(ws: ek.Workspace, folder: Path) -> None:
    """Write the results, and the logs with the labels and thumbs that an application would add."""
    results = ws.results.df(RESULT_COLUMNS).astype({"exact_match": bool, "right_label": bool})
    logs = ws.logs.df(LOG_COLUMNS)
    if not logs.success.all():
        raise SystemExit("Some calls failed, so nothing was written.")
    answers = list(results.set_index("id").loc[logs.result_id].itertuples())
    chance = random.Random(0)
    logs["metadata"] = [{"prompt": answer.prompt, **answer.metadata} for answer in answers]
    logs["feedback"] = pd.array([thumb(answer.right_label, chance) for answer in answers], "Int64")
    for name, rows in {"results": results, "logs": logs}.items():
        rows.round({"duration_ms": 1}).to_json(
            folder / f"{name}.jsonl",
            orient="records",
            lines=True,
            date_format="iso",
            force_ascii=False,
        )


def thumb(right: bool, chance: random.Random) -> int | None:
    """Generated feedback: some answers get a thumb, and most of those agree with the label."""
    rated, fair = chance.random() < RATED_SHARE, chance.random() < FAIR_SHARE
    if not rated:
        return None
    return 1 if right == fair else -1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, help="record only the first so many")
    parser.add_argument("--out", type=Path, default=DATA, help="the folder to write to")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        ws = ek.open(Path(scratch) / "evals")
        record(ws, options.cases)
        export(ws, options.out)
        print(ws.results.summary(by=["model", "prompt"]))


if __name__ == "__main__":
    main()
