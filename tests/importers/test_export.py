import contextlib
import csv

import openpyxl
import pandas as pd
import pytest

import evalkit as ek

TEXTS = ["=1+1", "'=1", "@x", "-5", " 007 ", "#N/A", 'a,"b"\r\n\x1b_x000D_', "NA"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    ws = ek.open(tmp_path_factory.mktemp("source"))
    values = [*TEXTS, "", {"a": [1, None]}, 1, "1", None]
    logs = [
        {"id": str(n), "model": "gpt-4o", "input": x, "tokens_in": 5, "tokens_out": 1}
        for n, x in enumerate(values)
    ]
    logs[0] |= {
        "metadata": {"k": None, "n": {"m": 1.5}},
        "cost": 0.1 + 0.2,
        "feedback": -1,
        "success": False,
    }
    result = {
        "execution": "e",
        "scenario": "s",
        "iteration": 1,
        "tags": ["a, b"],
        "retrieved": "d",
        "tool_calls": [],
        "expected": "",
        "params": {},
    }
    results = [result | {"id": f"r{n}", "run": f"run{n}", "output": {"n": n}} for n in (2, 1)]
    results.reverse()
    metrics = [
        {"row_id": "r1", "metric": "my toxicity", "error": "Timed out"},
        {
            "row_id": "r2",
            "metric": "my toxicity",
            "value": 1,
            "kind": "bounded",
            "scale_low": 0,
            "scale_high": 7,
            "higher_is_better": False,
            "evaluator": "judge",
            "reason": "Mild.",
        },
        {"row_id": "r2", "metric": "tone", "label": "NA", "kind": "label"},
    ]
    ws._store.append(
        logs=logs, results=results, metrics=[m | {"row_table": "results"} for m in metrics]
    )
    ws.feedback("1", 1)
    ws.label("2", "fine", True)
    return ws


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz", "a.csv", "a.xlsx"])
def test_exports_import_back_to_equal_rows(source, ws, tmp_path, name):
    ws.import_logs(source.logs.export(tmp_path / name))
    ws.import_results(source.history.export(tmp_path / name))
    for table in ("logs", "results", "history"):
        here, there = (getattr(side, table).df().set_index("id") for side in (ws, source))
        if name == "a.xlsx":  # Excel keeps milliseconds.
            gaps = here.pop("created_at") - there.pop("created_at")
            assert gaps.abs().max() <= pd.Timedelta(milliseconds=1)
        pd.testing.assert_frame_equal(here, there, check_like=True)
    details = "select * exclude (created_at) from metrics order by all"
    pd.testing.assert_frame_equal(ws.sql(details), source.sql(details))
    assert source.import_file(tmp_path / name).added == 0
    with pytest.raises(ek.InputError, match="Use import_results"):
        ws.import_logs(tmp_path / name)


def test_spreadsheets_keep_text_as_text(source, tmp_path):
    rows = source.logs.where(id=[str(n) for n in range(len(TEXTS))])
    with rows.export(tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["input"] for row in csv.DictReader(file)][:4] == ["'=1+1", "''=1", "'@x", "-5"]
    sheet = openpyxl.load_workbook(rows.export(tmp_path / "a.xlsx")).active
    [cells] = (column[1:] for column in sheet.columns if column[0].value == "input")
    assert (cells[0].value, {cell.data_type for cell in cells}) == ("=1+1", {"s"})


@pytest.mark.slow
def test_what_is_typed_over_an_export_wins(source, ws, tmp_path, values):
    path = source.history.export(tmp_path / "a.csv")
    sheet = pd.read_csv(path, dtype=str, keep_default_na=False)
    sheet.assign(**{"my toxicity": ["8", "1"]}).to_csv(path, index=False)
    with pytest.raises(ek.InputError, match=r"row 1.*outside the scale, 0 to 7"):
        ws.import_results(path)
    edits = {"my toxicity": ["5", "1"], "tone": "", "output": ["{typed", '{"n": 3}']}
    sheet.assign(**edits).to_csv(path, index=False)
    ws.import_results(path)
    assert ws.history.df().output.tolist() == ["{typed", {"n": 3}]
    fields = "value, error, reason, scale_high, higher_is_better, evaluator"
    assert values(f"select {fields} from metrics order by row_id") == [
        (5, None, None, 7, False, "judge"),
        (1, None, "Mild.", 7, False, "judge"),
    ]


def test_an_earlier_export_s_directions_are_read(source, ws, values):
    frame = pd.DataFrame(source.results.df().to_dict("list")).drop(columns="tone")
    frame = frame.rename(columns={"my toxicity": "edits"}).assign(lower_is_better='["edits"]')
    assert ws.import_results(frame).higher_is_better == {"edits": False}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.xlsx"])
def test_an_export_gives_its_cases_back_with_their_types(ws, tmp_path, name):
    talk = [{"role": "user", "content": "Hi"}]
    given = [(talk, {"n": 1}), (1, "1"), ("=1", ""), ('{"a": 1}', [True])]
    cases = [{"scenario": f"s{n}", "input": x, "expected": y} for n, (x, y) in enumerate(given)]
    ws.import_results([case | {"output": case["expected"]} for case in cases])
    found = ek.read_cases(ws.results.export(tmp_path / name))
    assert [(case.input, case.expected) for case in found] == given
    assert [case.metadata["output"] for case in found] == [y for _, y in given]


def test_an_empty_dataset_and_what_cannot_be_written(ws, tmp_path):
    assert list(pd.read_parquet(ws.logs.export(tmp_path / "new/a.parquet"))) == ws.logs.columns
    assert ws.import_logs(tmp_path / "new/a.parquet").added == 0
    with pytest.raises(ek.InputError, match=r"\.parquet, \.jsonl"):
        ws.logs.export(tmp_path / "a.pdf")
    ws._store.append(logs=[{"id": "1", "output": "x" * 40_000}])
    (tmp_path / "new/a.xlsx").write_text("old")
    with pytest.raises(ek.InputError, match="output has up to 40,000"):
        ws.logs.export(tmp_path / "new/a.xlsx")
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["a.parquet", "a.xlsx"]
    assert (tmp_path / "new/a.xlsx").read_text() == "old"


@pytest.fixture(scope="module")
def cut_short(tmp_path_factory):
    ws = ek.open(tmp_path_factory.mktemp("cut_short"))
    cases = [{"input": n, "expected": "yes"} for n in range(200)]

    def app(input, model):
        return "yes" if input % (10 if model == "good" else 2) else "no"

    def interrupted(input):
        if input == 5:
            raise KeyboardInterrupt
        return "yes"

    @ek.evaluator(scale=(0, 9), higher_is_better=False)
    def edits(input):
        return 1 // (input % 2)

    early = ws.execution("early", evaluators=[ek.ExactMatch(), edits])
    early.run(cases, target=app, models=["poor", "good"], until_clear=True)
    with contextlib.suppress(KeyboardInterrupt):
        ws.execution("partial", evaluators=[ek.ExactMatch()]).run(cases, target=interrupted)
    return ws


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv", "a.xlsx", None])
def test_a_run_that_was_cut_short_is_still_read_as_one(cut_short, ws, tmp_path, name):
    path = cut_short.results.export(tmp_path / name) if name else cut_short.results.df()
    ws.import_results(path)
    here, there = (
        side.results.where(execution="early").compare(by="model", baseline="poor").df()
        for side in (ws, cut_short)
    )
    assert here.n[0] < 200
    assert ws.results.summary(metrics=["edits"]).errors.sum() > 0
    defined = "select distinct scale_high, higher_is_better from metrics where metric = 'edits'"
    assert ws.sql(f"{defined} and value > 0").values.tolist() == [[9, False]]
    pd.testing.assert_frame_equal(here, there)
    assert ws.executions.set_index("execution").not_run.to_dict() == {"early": 0, "partial": 195}
    assert ws.import_results(path)._outcome.beside == {}
    assert "runs" not in cut_short.import_results(path)._outcome.beside


@pytest.mark.slow
def test_a_frame_has_more_columns_only_where_its_rows_need_them(cut_short):
    whole = cut_short.results.where(execution="early", edits=1)
    assert list(whole.df())[len(whole.columns) :] == ["run_details"]
    assert list(whole.df(["input"])) == ["input"]
    [batch] = cut_short.results.where(execution="early").batches()
    assert "ZeroDivisionError" in batch.metric_errors.dropna().iloc[0]


def test_a_frame_s_labels_stay_labels(ws, tmp_path):
    def stars(input):
        return input

    frame = ws.execution("e", [stars]).run([{"input": x} for x in ("1", "a")], target=stars).df()
    copy = ek.open(tmp_path / "copy")
    copy.import_results(frame)
    assert copy.results.df().stars.tolist() == ["1", "a"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "later"), [("logs", ["session_id"]), ("results", ["cached", "finish_reason"])]
)
def test_an_export_from_before_a_column_was_added_is_still_one(source, ws, tmp_path, table, later):
    path = getattr(source, table).export(tmp_path / "a.parquet")
    pd.read_parquet(path).drop(columns=later).to_parquet(path)
    assert ws.import_file(path).format == "evalkit Parquet"
