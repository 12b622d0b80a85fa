"""A workspace of generated rows, as format 1 stores them. Every later release must open it whole.

Never write `format-1/` again: a new format gets a folder and a test of its own.
"""

import shutil
from pathlib import Path

import pytest

import evalkit as ek
from tests.support.rows import ids


@pytest.fixture(scope="module")
def ws(tmp_path_factory):
    copy = tmp_path_factory.mktemp("format") / "evals"
    return ek.open(shutil.copytree(Path(__file__).with_name("format-1"), copy))


def test_logs_with_feedback_and_labels(ws):
    ws.check()
    logs = ws.logs.where(result_id=None).arrow(["id", "input", "feedback", "grade", "tone"])
    assert logs.to_pydict() == {
        "id": ["a", "b", "c"],
        "input": ["007", "Hello", "Hi"],
        "feedback": [1, -1, None],
        "grade": [4, None, None],
        "tone": [None, "curt", None],
    }


def test_results_history_and_their_calls(ws):
    results = ws.results.df().sort_values("scenario")
    assert results["input"].tolist() == [{"n": 1}, {"n": 2}]
    assert results[["exact_match", "fluency"]].values.tolist() == [[1, 5], [1, 5]]
    assert ws.history.compare(by="run", metrics=["exact_match"]).df()["diff"].tolist() == [1]
    assert len(ws.logs.where(result_id=ids(ws.history))) == 4
    assert len(ws.evaluator_logs.where(model="judge")) == 4
    assert ws.executions["execution"].tolist() == ["main"]


def test_saved_datasets_and_evaluations(ws):
    march = ws.evaluations["march"]
    assert ids(ws.datasets["small"]) == sorted(march.rows()["id"]) == ["a", "b"]
    assert march.summary()["mean"].tolist() == pytest.approx([0.02, 200, 0.5, 0.5])


def test_optimizations_and_prompts(ws):
    found = ws.optimizations["search"]
    assert (found.best.system, found.gain.diff) == ("Say yes.", 1)
    assert ws.prompts["terse"].system == "Say yes."


def test_it_gains_a_manifest_only_when_written_to_or_checked(tmp_path):
    ws = ek.open(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "evals"))
    ek.open(ws.path, read_only=True).check()
    assert not Path(ws.path, "manifest").exists()
    ws.logs.where(id="a").delete()
    assert ws.evaluations["march"].rows()["id"].tolist() == ["b"]
    ws.check()
    min(Path(ws.path, "runs").glob("part-*-*.parquet")).unlink()
    with pytest.raises(ek.WorkspaceError, match=r"runs/.* is missing"):
        ws.check()
