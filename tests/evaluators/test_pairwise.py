"""Verdicts on pairs, and the leaderboard made of them."""

import json
import math
import re
import runpy
from pathlib import Path

import pytest

import evalkit as ek
from tests.support.scoring import column, results_of


def shown(request):
    return re.findall(r"<output_[AB]-\w+>\n(.*)\n", request.text)


def prefers_longer(request):
    first, second = map(len, shown(request))
    return {
        "reason": "Longer.",
        "score": "A" if first > second else "B" if second > first else "tie",
    }


def add_variants(ws, **outputs):
    for prompt, texts in outputs.items():
        rows = [{"output": text} if text else {"error": "Timeout"} for text in texts]
        results_of(ws, rows, execution="e", prompt=prompt)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "right", "both_right", "same", "chose_first"),
    [
        ("GPT-4/Vanilla", [95, 96], 93, 95, 101),
        ("GPT-4/CoT", [94, 95], 90, 91, 103),
        ("ChatGPT/Vanilla", [80, 83], 67, 71, 121),
        ("LLaMA2/Vanilla", [79, 82], 70, 79, 103),
        ("PaLM2/Vanilla", [78, 88], 73, 80, 108),
        ("Falcon/Vanilla", [71, 77], 50, 52, 148),
    ],
)
def test_llmbar(ws, server, shared, name, right, both_right, same, chose_first):
    lines = (shared / "llmbar" / "verdicts.jsonl").read_text().splitlines()
    recorded = {
        (v["case"], v["swapped"]): v for v in map(json.loads, lines) if v["evaluator"] == name
    }

    def replay(request):
        case, first = map(int, shown(request)[0].split())
        winner = recorded[case, first == 2]["winner"]
        return (
            winner and {"reason": "Recorded.", "score": "A" if winner == first else "B"}
        ) or "..."

    server.script = replay
    add_variants(ws, **{str(side): [f"{case} {side}" for case in range(100)] for side in (1, 2)})
    ranking = ws.results.rank(judge=server.model(), cache=False)

    verdicts = ranking.verdicts()
    labels = {f"case-{case}": str(verdict["label"]) for (case, _), verdict in recorded.items()}
    verdicts["right"] = verdicts["winner"] == verdicts["scenario"].map(labels)
    assert verdicts.groupby("first")["right"].sum().tolist() == right
    assert verdicts.groupby("scenario")["right"].all().sum() == both_right
    # The published figure takes two empty replies for the same verdict; here they are errors.
    unjudged = verdicts["error"].notna().sum() // 2
    bias = ranking.position_bias
    assert round(bias.consistency * (100 - unjudged)) + unjudged == same
    assert (bias.chose_first, bias.verdicts) == (chose_first, 200 - 2 * unjudged)


def test_two_variants_strengths_are_their_log_odds(ws, server):
    server.script = prefers_longer
    add_variants(ws, long=["aaa"] * 6 + ["a"] * 2, short=["bb"] * 8)
    assert ws.results.rank(judge=server.model(), dry_run=True).calls == 16
    ranking = ws.results.rank(ek.Pairwise("It is thorough."), by="prompt", judge=server.model())
    table = ranking.df()
    assert table[["variant", "win_rate", "matches"]].values.tolist() == [
        ["long", 0.75, 8],
        ["short", 0.25, 8],
    ]
    assert table["strength"][0] == pytest.approx(math.log(6.5 / 2.5) / 2)
    assert table["low"][0] < 0 < table["high"][0]
    assert (ranking.position_bias.share, ranking.position_bias.consistency) == (0.5, 1)
    assert list(ranking.plot().data[0].x) == [table["strength"][0]]
    ws.results.rank(ek.Pairwise("It is thorough."), judge=server.model())
    assert len(server.requests) == 16


def test_a_judge_that_always_says_first_ranks_nobody_higher(ws, server):
    server.script = lambda _: {"reason": "First.", "score": "A"}
    add_variants(ws, a=["a"] * 5, b=["b"] * 5, c=["c"] * 5)
    ranking = ws.results.rank(judge=server.model())
    assert ranking.df()["strength"].tolist() == pytest.approx([0, 0, 0])
    assert (ranking.position_bias.share, ranking.position_bias.consistency) == (1, 0)
    assert "favours the first answer" in repr(ranking)
    assert len(ws.results.rank(judge=server.model(), baseline="b").verdicts()) == 20


def test_a_crash_loses_and_equal_answers_tie_without_a_call(ws, server):
    server.script = prefers_longer
    add_variants(ws, flaky=["long", None, None, "same"], steady=["a", "b", "c", "same"])
    table = ws.results.rank(judge=server.model()).df()
    assert table[["variant", "wins", "errors"]].values.tolist() == [
        ["steady", 2.5, 0],
        ["flaky", 1.5, 2],
    ]
    assert len(server.requests) == 2


def test_what_cannot_be_ranked_is_refused(ws, server):
    for prompt in "ab":
        results_of(ws, [{"output": prompt, "case_version": prompt}], execution="e", prompt=prompt)
    with pytest.raises(ek.InputError, match="share no case"):
        ws.results.rank(judge=server.model())
    with pytest.raises(ek.InputError, match="two variants"):
        ws.results.where(prompt="a").rank(judge=server.model())
    with pytest.raises(ek.InputError, match="needs a judge"):
        ws.results.rank()
    with pytest.raises(ek.InputError, match=r"dataset\.rank"):
        ws.results.evaluate([ek.Pairwise()], judge=server.model())


def test_as_an_evaluator_it_compares_with_the_previous_output(ws, server):
    server.script = lambda r: (
        {"reason": "First.", "score": "A"} if "new" in r.text else prefers_longer(r)
    )
    rows = [
        {"output": text, "metadata": {"previous_output": "old"}} for text in ("longer", "a", "new")
    ]
    scored = results_of(ws, rows).evaluate([ek.Pairwise()], judge=server.model())
    assert column(scored, "pairwise") == [1, 0, 0.5]
    assert column(scored, "pairwise_position", "label") == ["neither", "neither", "first"]


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [None, 0.5])
@pytest.mark.parametrize(("always", "passes"), [("A", False), ("B", False), ("tie", True)])
def test_a_real_tie_passes_and_a_tie_by_position_fails(ws, server, always, passes, threshold):
    server.script = lambda _: {"reason": "Always.", "score": always}
    rows = [{"output": text, "metadata": {"previous_output": "old"}} for text in ("new", "old")]
    scored = results_of(ws, rows).evaluate([ek.Pairwise(threshold=threshold)], judge=server.model())
    assert column(scored, "pairwise") == [0.5, 0.5]
    assert column(scored, "pairwise", "passed") == [passes, True]
    position = {"A": "first", "B": "second", "tie": "neither"}[always]
    assert column(scored, "pairwise_position", "label") == [position, "neither"]


def test_the_judge_benchmark(server, tmp_path, monkeypatch, capsys):
    pairs = [{"input": "q", "output_1": "long", "output_2": "a", "label": n} for n in (1, 1, 1, 2)]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    server.script = prefers_longer
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["", "pairs.json", "--model", "m", "--base-url", server.url])
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "judges.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "human labels: 75.0%" in printed
    assert "both orders: 3 of 4 pairs" in printed
