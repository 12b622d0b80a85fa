import pytest

import evalkit as ek
from evalkit.analysis import tuning_labels
from tests.support.results import add_results


@pytest.mark.slow
def test_labels_that_tuned_a_judge_check_only_other_judges(ws, tmp_path):
    verdicts = [True, False] * 20
    ids = add_results(ws, {"tuned": verdicts}, definition={"evaluator": "rubric@2"})
    other = {
        "row_table": "results",
        "metric": "other",
        "kind": "pass_fail",
        "evaluator": "rubric@1",
    }
    ws._store.append(
        metrics=[other | {"row_id": x, "value": v} for x, v in zip(ids, verdicts, strict=True)]
    )
    # The judges match the first 20 labels, and half of the next 10.
    for row_id, value in zip(ids, verdicts[:20] + [True] * 10, strict=False):
        ws.label(row_id, "human_ok", value)
    tuning_labels.record(ws._store, "rubric@2", "human_ok", ids[:12])
    tuning_labels.record(ws._store, "rubric@2", "human_ok", ids[12:20])
    merged = ek.open(tmp_path / "merged")
    merged.merge(ws)

    for results in (ws.results, merged.results):
        found = results.agreement("tuned", "human_ok")
        assert (found.n, found.accuracy) == (10, pytest.approx(0.5))
        assert results.agreement("other", "human_ok").n == 30
        row = results.summary(metrics="tuned", calibrate={"tuned": "human_ok"}).iloc[0]
        assert (row["labelled"], row["mean"]) == (10, 1)
    with pytest.raises(ek.InputError, match="tuned on all of these labels"):
        ws.results.where(id=ids[:20]).agreement("tuned", "human_ok")
