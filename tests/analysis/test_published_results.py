"""Public data sets, through the public API, against their known values."""

import gzip
import json

import pandas as pd
import pytest
from pytest import approx

import evalkit as ek

# The cases, how many `direct` and `cot` get right, and how many only one of them does.
BBH = {
    "boolean_expressions": (250, 221, 232, 9, 20),
    "date_understanding": (250, 159, 218, 10, 69),
    "multistep_arithmetic_two": (250, 3, 119, 1, 117),
    "penguins_in_a_table": (146, 97, 116, 21, 40),
    "ruin_names": (250, 188, 171, 42, 25),
    "snarks": (178, 109, 106, 35, 32),
    "sports_understanding": (250, 182, 244, 5, 67),
    "word_sorting": (250, 126, 101, 44, 19),
}
# Accuracy, then kappa with the label unswapped and swapped.
LLMBAR = {
    "GPT-4/Vanilla": (0.955, 0.8977, 0.9179),
    "GPT-4/CoT": (0.945, 0.8777, 0.8970),
    "ChatGPT/Vanilla": (0.815, 0.6025, 0.6380),
    "LLaMA2/Vanilla": (0.805, 0.5732, 0.6305),
    "PaLM2/Vanilla": (0.830, 0.5618, 0.7531),
    "Falcon/Vanilla": (0.740, 0.4532, 0.4929),
}
# Pearson, Spearman and Kendall against the people's mean, and alpha among the people.
HANNA = {
    "relevance": (0.1283, 0.1931, 0.1525, 0.1375),
    "coherence": (0.2290, 0.2583, 0.2170, -0.0547),
    "empathy": (0.2008, 0.2398, 0.2009, 0.1159),
    "surprise": (0.0158, 0.0572, 0.0475, 0.0512),
    "engagement": (0.2233, 0.2254, 0.1886, 0.1801),
    "complexity": (0.3015, 0.3305, 0.2685, 0.2779),
}


def rounded(expected):
    return approx(expected, abs=5.1e-5)


@pytest.fixture(scope="module")
def bbh(shared, tmp_path_factory):
    ws = ek.open(tmp_path_factory.mktemp("bbh"))
    ws.import_results(shared / "bbh/outputs.jsonl", columns={"scenario": "task || '-' || \"case\""})

    def exact_match(output, expected, prompt) -> bool:
        if prompt == "cot":
            return output.split("the answer is ")[-1].strip().removesuffix(".") == expected
        return output.strip() == expected

    return ws.results.evaluate([exact_match])


@pytest.fixture(scope="module")
def llmperf(shared, tmp_path_factory):
    ws = ek.open(tmp_path_factory.mktemp("llmperf"))
    files = str(shared / "llmperf/individual/*.json")
    ws.import_logs(files, columns={"provider": "parse_filename(filename, true)"})
    return ws.logs


@pytest.mark.slow
def test_llmperf_latencies_equal_the_published_summaries(llmperf, shared):
    table = llmperf.summary("provider", "duration_ms", percentiles=True)
    assert len(table) == 13
    for row in table.itertuples():
        published = json.loads((shared / f"llmperf/summary/{row.provider}.json").read_text())
        names = ["mean", "quantiles_p50", "quantiles_p95", "quantiles_p99"]
        seconds = [float(published[f"results_end_to_end_latency_s_{name}"]) for name in names]
        assert [row.mean, row.p50, row.p95, row.p99] == approx([1000 * s for s in seconds])
        assert row.errors == published["results_number_errors"]
        assert row.n == published["results_num_completed_requests"]


@pytest.mark.slow
def test_the_provider_that_mostly_fails_does_not_look_fastest(llmperf):
    verdicts = llmperf.compare("provider", "groq_70b", "duration_ms").df().set_index("variant")
    assert set(verdicts["verdict"]) == {"worse"}
    assert verdicts.loc["lepton_70b", ["n", "errors", "paired"]].tolist() == [20, 130, False]

    everything = llmperf.where(provider="lepton_70b").summary(
        [], "duration_ms", include_errors=True
    )
    assert everything["mean"][0] / 1000 == rounded(0.5958)
    assert everything.loc[0, ["n", "missing", "errors"]].tolist() == [150, 0, 130]


def test_the_azure_traces_tokens(ws, shared):
    ws.import_logs(shared / "azure-llm-trace/AzureLLMInferenceTrace_conv.csv")
    table = ws.logs.summary(percentiles=True).set_index("metric")[
        ["n", "mean", "p50", "p95", "p99"]
    ]
    assert table.loc["tokens_in"].tolist() == rounded([19366, 1154.6974, 1020, 4083, 4142])
    assert table.loc["tokens_out"].tolist() == rounded([19366, 211.1259, 129, 451, 601])


@pytest.mark.slow
def test_all_sixteen_bbh_accuracies(bbh):
    table = bbh.summary(by=["task", "prompt"]).set_index(["task", "prompt"])
    assert len(table) == 16
    for task, (cases, direct, cot, _, _) in BBH.items():
        assert table.loc[task, "mean"].to_dict() == approx(
            {"direct": direct / cases, "cot": cot / cases}
        )


def test_chain_of_thought_is_better_overall(bbh):
    change = bbh.compare(by="prompt", baseline="direct")
    assert change.sentences() == [
        "cot is better than direct on exact_match: +12.2 points (95% interval 9.7 to 14.6); "
        "389 cases fixed, 167 broken."
    ]
    assert (len(change.improvements()), len(change.regressions())) == (389, 167)
    change.check(tolerance=0)


@pytest.mark.parametrize(("task", "verdict"), [("word_sorting", "worse"), ("snarks", "unclear")])
def test_bbh_verdicts_by_task(bbh, task, verdict):
    [row] = bbh.where(metadata={"task": task}).compare(baseline="direct").df().itertuples()
    cases, _, _, broken, fixed = BBH[task]
    assert (row.verdict, row.n, row.losses, row.wins) == (verdict, cases, broken, fixed)


def test_slices_find_word_sorting_behind_the_gain(bbh):
    slices = bbh.compare(baseline="direct").slices()
    assert slices.names[0] == "task = word_sorting"
    assert slices.df().loc[0, ["n", "diff"]].tolist() == approx([250, -0.1])
    with pytest.raises(AssertionError, match="cot is worse than direct"):
        slices[0].compare(baseline="direct").check()


@pytest.mark.slow
def test_the_four_gsm8k_scores(ws, shared):
    published = {
        "6b_finetuning": (0.2168, 0.1954, 0.2399),
        "6b_verification": (0.3904, 0.3645, 0.4171),
        "175b_finetuning": (0.3472, 0.3220, 0.3733),
        "175b_verification": (0.5625, 0.5356, 0.5891),
    }
    with gzip.open(shared / "gsm8k-solutions/example_model_solutions.jsonl.gz") as lines:
        results = [
            (number, model, problem[model]["solution"], problem["ground_truth"])
            for number, problem in enumerate(map(json.loads, lines))
            for model in published
        ]
    ws.import_results(pd.DataFrame(results, columns=["scenario", "model", "output", "expected"]))
    answer = r"replace(regexp_extract({}, 'A: ([^\n]*)$', 1), ',', '')".format
    scored = ws.results.evaluate([ek.Sql("solved", f"{answer('output')} = {answer('expected')}")])

    table = scored.summary().set_index("model")
    for model, expected in published.items():
        assert table.loc[model, ["mean", "low", "high"]].tolist() == rounded(expected)
    change = scored.compare(baseline="175b_finetuning", candidates="6b_verification")
    assert change.df().loc[0, ["wins", "losses", "verdict"]].tolist() == [209, 152, "better"]


def test_tau_benchs_reliability(ws, shared):
    columns = {"scenario": "task_id", "iteration": "trial + 1"}
    ws.import_results(shared / "tau-bench/rewards.csv", columns=columns, metrics=["reward"])
    table = ws.results.reliability()
    assert table["pass_hat_k"].tolist() == rounded([0.42, 0.2733, 0.22, 0.2])
    assert table["pass_at_k"].tolist() == rounded([0.42, 0.5667, 0.66, 0.72])
    assert ws.results.flaky()["passes"].value_counts().to_dict() == {1: 12, 2: 10, 3: 4}

    # The standard error is 0.0522 over tasks, and would be 0.0350 over runs.
    [row] = ws.results.summary().itertuples()
    assert (row.n, (row.high - row.low) / 4) == approx((50, 0.0522), abs=0.001)


@pytest.mark.slow
def test_llmbars_accuracies_and_kappas(ws, shared):
    columns = {"model": "evaluator", "scenario": "\"case\" || '-' || swapped"}
    ws.import_results(shared / "llmbar/verdicts.jsonl", columns=columns)

    def answers(metadata):
        return [ek.Metric(str(metadata.get(name)), name=name) for name in ("winner", "label")]

    scored = ws.results.evaluate([answers])
    for judge, (accuracy, *kappas) in LLMBAR.items():
        orders = [
            scored.where(model=judge, metadata={"swapped": swapped}).agreement("winner", "label")
            for swapped in (False, True)
        ]
        assert [order.kappa for order in orders] == rounded(kappas)
        assert sum(order.accuracy for order in orders) / 2 == approx(accuracy)


@pytest.mark.slow
def test_hannas_correlations_and_alphas(ws, shared):
    raters = ("chatgpt", "human1", "human2", "human3")
    metrics = {criterion: [f"{criterion}_{rater}" for rater in raters] for criterion in HANNA}
    ws.import_results(
        shared / "hanna/ratings.csv",
        columns={"model": "system", "scenario": "prompt_id"},
        metrics=[name for names in metrics.values() for name in names],
    )
    for criterion, (judge, *people) in metrics.items():
        found = ws.results.where(model=ek.ne("Human")).agreement(judge, people)
        alpha = ws.results.agreement(judge, people).human_alpha
        assert [found.pearson, found.spearman, found.kendall, alpha] == rounded(HANNA[criterion])
