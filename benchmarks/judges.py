"""How often a judge on your endpoint agrees with the human labels of LLMBar.

    python benchmarks/judges.py dataset.json --model gpt-5-mini --dry-run
    python benchmarks/judges.py dataset.json --model gpt-5-mini --budget-usd 1

`dataset.json` is one of the files under Dataset/LLMBar/ in github.com/princeton-nlp/LLMBar (Zeng
et al., ICLR 2024). The key comes from OPENAI_API_KEY. Verdicts are cached in the workspace, so a
second run costs nothing.
"""

import argparse
import json
from pathlib import Path

import pandas as pd

import evalkit as ek
from evalkit.stats.estimate import Sample, Scale
from evalkit.stats.means import mean_estimate


def add_pairs(ws: ek.Workspace, execution: str, pairs: list[dict]) -> ek.Dataset:
    """Each pair's two outputs as the results of two targets, called "1" and "2"."""
    cases = [{"scenario": str(number), "input": pair["input"]} for number, pair in enumerate(pairs)]
    for side in "12":

        def recorded(scenario: str, side: str = side) -> str:
            return pairs[int(scenario)][f"output_{side}"]

        ws.execution(execution).run(cases, target=recorded, label=side)
    return ws.results.where(execution=execution)


def agreement(verdicts: pd.DataFrame, pairs: list[dict]) -> str:
    """The judge's accuracy. A tie or an unreadable reply counts as wrong."""
    labels = verdicts["scenario"].map(lambda scenario: str(pairs[int(scenario)]["label"]))
    right = (verdicts["winner"] == labels).groupby(verdicts["scenario"]).mean()
    accuracy = mean_estimate(Sample.of(right, averaged=True), Scale("bounded", 0, 1))
    low, high = accuracy.interval()
    return (
        f"Agreement with the human labels: {accuracy.value:.1%} ({low:.1%} to {high:.1%}); "
        "a coin gets 50%.\n"
        f"Right in both orders: {(right == 1).sum()} of {len(right)} pairs. "
        f"Ties: {(verdicts['winner'] == 'tie').sum()}. Errors: {verdicts['error'].count()}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--base-url", help="by default OPENAI_BASE_URL, else OpenAI's")
    parser.add_argument("--params", type=json.loads, default={}, help='as in {"max_tokens": 200}')
    parser.add_argument("--pairs", type=int, help="judge only the first so many")
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--budget-usd", type=float)
    parser.add_argument("--workspace", default="llmbar-evals")
    parser.add_argument("--dry-run", action="store_true", help="only estimate calls and cost")
    options = parser.parse_args()

    pairs = json.loads(options.dataset.read_bytes())[: options.pairs]
    results = add_pairs(ek.open(options.workspace), "llmbar", pairs)
    ranking = results.rank(
        by="target",
        judge=ek.Model(options.model, base_url=options.base_url, **options.params),
        concurrency=options.concurrency,
        budget_usd=options.budget_usd,
        dry_run=options.dry_run,
    )
    if options.dry_run:
        print(ranking)
        return
    print(agreement(ranking.verdicts(), pairs))
    bias = ranking.position_bias
    print(
        f"Verdicts for the first answer: {bias.share:.1%} ({bias.low:.1%} to {bias.high:.1%})."
        f" The same verdict in both orders: {bias.consistency:.1%}."
    )


if __name__ == "__main__":
    main()
