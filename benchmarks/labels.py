"""How far a label queue makes people's labels go, and what one label costs to store.

    python benchmarks/labels.py --seeds 30

The labels are people's verdicts on five systems' answers to TriviaQA questions: EVOUNA/TQ.json of
github.com/wangcunxiang/QA-Eval (Wang et al., NeurIPS 2023), gzipped. The judge is a rule that
passes an answer if it contains a right one. Each seed labels a fresh copy of the workspace.
"""

import argparse
import gzip
import json
import shutil
import tempfile
import time
from pathlib import Path

import pandas as pd

import evalkit as ek

DATA = Path(__file__).parents[2] / "shared" / "data" / "evouna" / "TQ.json.gz"
SYSTEMS = ("fid", "gpt35", "chatgpt", "gpt4", "newbing")
QUEUED, BATCH = 300, 50
WAYS = {
    "queued": f"{QUEUED} queued",
    "random_300": "300 random, calibrated",
    "random_500": "500 random, alone",
    "random_600": "600 random, alone",
}


def answers(path: Path) -> pd.DataFrame:
    """A row for each system's answer, with the rule's verdict and people's."""
    rows = []
    for number, item in enumerate(json.loads(gzip.decompress(path.read_bytes()))):
        right = [x.strip().lower() for x in item["golden_answer"].split("/") if x.strip()]
        for system in () if item["improper"] else SYSTEMS:
            output = str(item[f"answer_{system}"])
            row = {"scenario": str(number), "model": system}
            row |= {"output": output, "rule": any(x in output.lower() for x in right)}
            rows.append(row | {"people": bool(item[f"judge_{system}"])})
    return pd.DataFrame(rows)


def one_seed(ws: ek.Workspace, people: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Each system's interval from each way of labelling."""

    def label(ids: "pd.Series[str]", metric: str) -> None:
        for value in (True, False):
            ws.label(ids[people.loc[ids, "people"].to_numpy() == value], metric, value)

    for system in SYSTEMS:
        queue = ws.results.where(model=system).label_queue("queued", QUEUED, "rule", seed)
        for _ in range(QUEUED // BATCH):
            label(queue.next(BATCH)["id"], "queued")
    systems = people.reset_index().groupby("model")["id"]
    for size in (300, 500, 600):
        label(systems.sample(size, random_state=seed), f"random_{size}")
    tables = [
        ws.results.summary("model", "rule", calibrate={"rule": way}).assign(metric=way)
        for way in ("queued", "random_300")
    ]
    tables.append(ws.results.summary("model", ["random_500", "random_600"]))
    return pd.concat(tables).query("metric != 'rule'").dropna(subset="low")


def queue_against_random(path: Path, seeds: int, folder: Path) -> None:
    """Print each way's width and coverage."""
    table = answers(path)
    ws, truth = ek.open(folder / "start"), table.groupby("model")["people"].mean()
    ws.import_results(table.drop(columns="people"), metrics=["rule"])
    people = ws.results.df(["id", "model", "scenario"]).merge(table).set_index("id")
    found = []
    for seed in range(seeds):
        shutil.copytree(folder / "start", copy := folder / f"seed-{seed}")
        found.append(one_seed(ek.open(copy), people, seed))
    runs = pd.concat(found, ignore_index=True)
    runs["width"] = 100 * (runs["high"] - runs["low"])
    runs["covers"] = runs["model"].map(truth).between(runs["low"], runs["high"])
    widths = runs.pivot_table("width", "model", "metric").loc[list(SYSTEMS), list(WAYS)]
    # A width falls with the root of the number of labels.
    worth = 600 * (widths["random_600"] / widths["queued"]) ** 2
    gain = (widths["random_300"] / widths["queued"]) ** 2
    shown = widths.rename(columns=WAYS).assign(**{"worth": worth, "over calibrated": gain})
    print(f"Labels: {seeds} seeds; the mean width of the 95% interval, in points")
    print(shown.round(2).to_string())
    print(
        f"{QUEUED} queued labels are worth {worth.mean():.0f} random ones on average (goal 600), "
        f"and at least {worth.min():.0f} (goal 500): {gain.mean():.2f} times calibrate= on random "
        "labels."
    )
    for way, share in runs.groupby("metric")["covers"].mean()[list(WAYS)].items():
        print(f"  {WAYS[str(way)]}: covers the rate of all rows in {share:.1%}")


def cost_of_a_label(folder: Path, count: int = 1000) -> None:
    """Print the CPU time of one call in a loop, the writing of its files included."""
    ek.open(folder).import_logs([{"id": f"log-{n}", "input": "Hi"} for n in range(20 * count)])
    for name, arguments in (("feedback", (1,)), ("label", ("human_ok", True))):
        ws, started = ek.open(folder), time.process_time()
        for n in range(count):
            getattr(ws, name)(f"log-{20 * n}", *arguments)
        ws.flush()
        print(f"{name}() in a loop: {1000 * (time.process_time() - started) / count:.2f} ms each")


def main(path: Path = DATA, seeds: int = 30) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cost_of_a_label(Path(folder, "loop"))
        if path.exists():
            queue_against_random(path, seeds, Path(folder))
        else:
            print(f"The label queue is not measured: there is no {path}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--seeds", type=int, default=30)
    options = parser.parse_args()
    main(options.data, options.seeds)
