import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit.core.case import CONTENT_FIELDS, Case
from evalkit.importers.scores import usually_bad

LEAVES = (
    st.none()
    | st.booleans()
    | st.integers(-(10**25), 10**25)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)
VALUES = st.recursive(
    LEAVES,
    lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(), x, max_size=3),
    max_leaves=6,
)
CONTENT = st.fixed_dictionaries(
    {"input": VALUES.filter(lambda value: value is not None)},
    optional={
        "expected": VALUES,
        "context": VALUES,
        "goal": st.text(),
        "expected_tool_calls": st.lists(VALUES, max_size=2),
    },
)
AWKWARD = [
    {"input": value}
    for value in ([1e-7, 1e16, 1e-5], {"b": "\x1f\x7f", "é": 1.0, "a": 1}, 1e22, 1e-5, "", True)
]


@pytest.mark.slow
@settings(max_examples=4)
@given(st.lists(CONTENT, min_size=25, max_size=25))
def test_names_and_versions_are_those_that_a_run_gives(tmp_path_factory, contents):
    contents = contents + AWKWARD
    ws = ek.open(tmp_path_factory.mktemp("evals"))
    frame = pd.DataFrame(contents, columns=CONTENT_FIELDS, dtype=object)
    ws.import_results(frame.assign(output=range(len(frame))))
    found = ws.results.df().sort_values("output")
    cases = [Case.of(content) for content in contents]
    assert found.case_version.tolist() == [case.version for case in cases]
    assert found.scenario.tolist() == [case.scenario for case in cases]


def test_rows_with_no_content_are_cases_of_their_own(ws, write, values):
    ws.import_results(write("a.csv", "model,score\nm,1\nm,1\nn,1\n"), metrics=["score"])
    assert values(
        "select count(distinct scenario), count(case_version), max(iteration) from results"
    ) == [(3, 0, 1)]


@pytest.mark.slow
def test_repeats_are_numbered_and_only_repeated_results_are_replaced(ws, write, values):
    arguments = {
        "columns": {"scenario": "id"},
        "defaults": {"execution": "v1"},
        "metrics": ["score"],
    }
    first = write("old.csv", "id,output,score\n007,a,1\n007,a,1\nNA,b,0\n")
    assert ws.import_results(first, **arguments).added == 3
    again = ws.import_results(first, **arguments)
    assert (again.added, again.duplicates, again.replaced) == (0, 3, 0)
    later = ws.import_results(write("new.csv", "id,output,score\nNA,b,1\nx,c,0\n"), **arguments)
    assert "replaced 1 earlier result," in str(later)
    assert values("select execution, scenario, iteration, score from results order by all") == [
        ("v1", "007", 1, 1),
        ("v1", "007", 2, 1),
        ("v1", "NA", 1, 1),
        ("v1", "x", 1, 0),
    ]
    assert len(ws.history) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scenario,iteration,output\na,1,x\na,1,y\n", "two different rows are iteration 1"),
        ("scenario,input\na,x\na,y\n", "names cases with different content"),
        ("scenario,trial,output\na,0,x\n", "'trial \\+ 1'"),
        ("prompt,response\nHi,Hello\n", "'input': 'prompt'"),
        ("input,target,output\nHi,Hello,x\nBye,Ciao,y\n", "'expected': 'target'"),
    ],
)
def test_rows_that_would_hide_or_miscount_each_other_are_refused(ws, write, text, message):
    with pytest.raises(ek.InputError, match=message):
        ws.import_results(write("a.csv", text))
    assert len(ws.history) == 0


def test_metrics_get_their_kinds_and_keep_them_in_later_imports(ws, write, values):
    text = "case,ok,bit,tox,stars,tone\na,TRUE,1,0.5,4,warm\nb,false,0,n/a,2,NA\n"
    options = {"tox": {"higher_is_better": False}, "stars": {"scale": (1, 5), "threshold": 4}}
    ws.import_results(write("a.csv", text), metrics={"ok": {}, "bit": {}, "tone": {}} | options)
    assert values(
        "select metric, kind, value, label, passed, higher_is_better from metrics order by all"
    ) == [
        ("bit", "pass_fail", 0, None, False, True),
        ("bit", "pass_fail", 1, None, True, True),
        ("ok", "pass_fail", 0, None, False, True),
        ("ok", "pass_fail", 1, None, True, True),
        ("stars", "bounded", 2, None, False, True),
        ("stars", "bounded", 4, None, True, True),
        ("tone", "label", None, "NA", None, True),
        ("tone", "label", None, "warm", None, True),
        ("tox", "unbounded", 0.5, None, None, False),
    ]
    ws.import_results(write("b.csv", "case,tox\nc,0\n"), metrics=["tox"])
    assert values("select distinct kind, higher_is_better from metrics where metric = 'tox'") == [
        ("unbounded", False)
    ]


@pytest.mark.slow
def test_importing_again_with_another_direction_corrects_it(ws, write):
    path = write("a.csv", "case,prompt,toxic\n" + "".join(f"{n},a,0\n{n},b,1\n" for n in range(12)))
    ws.import_results(path, metrics=["toxic"])
    for higher, verdict in ((True, "better"), (False, "worse"), (True, "better")):
        done = ws.import_results(path, metrics={"toxic": {"higher_is_better": higher}})
        assert (done.added, done._outcome.beside) == (0, {"metrics": 24})
        assert ws.results.compare(by="prompt", baseline="a").df().verdict.tolist() == [verdict]


@pytest.mark.slow
def test_importing_again_leaves_a_corrected_score_as_it_is(ws, write, values):
    path, metrics = write("a.csv", "case,stars\na,1\n"), {"stars": {"scale": (1, 5)}}
    ws.import_results(path, metrics=metrics)
    ws.label(ws.results.df().id[0], "stars", 4, scale=(1, 5))
    assert ws.import_results(path, metrics=metrics)._outcome.beside == {}
    assert values("select stars from results") == [(4,)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (["scor"], "Did you mean 'score'"),
        (["cost"], "cost"),
        (5, "a list of columns"),
        ({"score": {"higher": False}}, "higher_is_better"),
        ({"score": {"scale": (5, 1)}}, "low, high"),
        ({"score": {"scale": (0, 1)}}, r"row 1 .*'score' holds '3'.*outside the scale"),
        (["score"], r"row 2 .*'score' holds 'high'.*'kind': 'label'"),
    ],
)
def test_bad_metrics_are_named(ws, write, metrics, message):
    with pytest.raises(ek.InputError, match=message):
        ws.import_results(write("a.csv", "case,cost,score\na,1,3\nb,1,high\n"), metrics=metrics)


@pytest.mark.slow
def test_columns_that_look_like_scores_are_pointed_out(ws, values):
    rows = [{"case": "a", "model": "m", "right": True, "note": "x", "f1": 0.5}, {"case": "b"}]
    done = ws.import_results(rows, defaults={"execution": "v1"})
    assert "If 'right' or 'f1' is one" in done.notes[0]
    assert done.mapping["execution"] == "defaults="
    assert "Taken as named: model." in str(done)
    assert ws.import_results(rows, defaults={"execution": "v1"}, metrics="right").notes == []
    assert values('select scenario, "right" from results order by 1') == [("a", 1), ("b", None)]


@pytest.mark.slow
def test_a_copy_of_results_under_another_name_is_new_results(ws):
    ws.import_results(
        pd.DataFrame({"scenario": ["a"], "output": ["x"], "ok": [True]}), metrics=["ok"]
    )
    copy = ws.results.df()
    assert ws.import_results(pd.concat([copy, copy.assign(execution="copy")])).added == 1
    assert ws.results.df().set_index("execution").ok.to_dict() == {"Default": 1, "copy": 1}


def test_trials_that_count_from_zero(ws, shared, values):
    done = ws.import_file(shared / "tau-bench/rewards.csv", metrics=["reward"])
    assert done.table == "results"
    assert values(
        "select min(iteration), max(iteration), count(distinct scenario), sum(reward) from results"
    ) == [(1, 4, 50, 84)]


BAD = """toxicity isToxic hallucination_rate avg_latency_ms error_rate num_errors val_loss WER
    edit_distance safety_violations check_failures harmful cost_usd attack_success_rate bias
    false_positive_rate refusal_rate incorrect tool_call_failed pii_leak"""
GOOD = """non_toxic harmless harmlessness no_hallucination hallucination_free unbiased answer
    lossless toxicity_detection_f1 error_recovery within_latency cost_efficiency
    jailbreak_resistance correct_refusal terror_recall accuracy certainty power"""


def test_names_that_usually_mean_something_bad_are_better_when_lower():
    assert [name for name in f"{BAD} {GOOD}".split() if usually_bad(name)] == BAD.split()


@pytest.mark.slow
def test_the_summary_gives_each_direction_and_the_verdict_follows_it(ws):
    rows = [
        {"execution": name, "scenario": n, "toxicity": x + n / 1000, "harmless": x, "leak": x > 0.5}
        for name, x in (("main", 0.1), ("pr", 0.8))
        for n in range(12)
    ]
    done = ws.import_results(rows, metrics=["toxicity", "harmless", "leak"])
    assert "Higher is better: harmless." in str(done)
    assert "Lower is better: leak, toxicity." in str(done)
    change = ws.results.compare(by="execution", baseline="main").df()
    verdicts = dict(zip(change.metric, change.verdict, strict=True))
    assert (verdicts["toxicity"], verdicts["leak"]) == ("worse", "worse")
    ws.import_results(rows, metrics={"toxicity": {"higher_is_better": True}})
    assert ws.import_results(rows, metrics=["toxicity"]).higher_is_better == {"toxicity": True}


@pytest.mark.slow
def test_nulls_that_pad_a_parquet_file_s_dicts_are_dropped(ws, tmp_path):
    cases = [
        {"input": {"city": "Oslo", "none": None}, "expected": [{"a": {"x": 1}}, {"b": 2}, None]},
        {"input": {"zip": "75", "none": None}, "expected": [{"a": {"y": "1"}}]},
    ]
    frame, path = pd.DataFrame(cases), tmp_path / "a.parquet"
    frame.to_parquet(path)
    arrow = pd.read_parquet(path, dtype_backend="pyarrow")
    assert ek.read_cases(path) == ek.read_cases(arrow) == ek.read_cases(cases)
    ws.import_results(path)
    assert ws.results.df(["input", "expected"]).to_dict("records") == cases
    assert ws.results.df().scenario.tolist() == [Case.of(case).scenario for case in cases]
