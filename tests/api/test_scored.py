"""What `evaluate` returns, and says, once the rows are scored."""

import pytest

import evalkit as ek
from tests.support.results import add_logs


@pytest.mark.slow
@pytest.mark.parametrize("by_sql", [False, True])
def test_rows_chosen_by_a_metric_are_returned_once_it_is_written(ws, by_sql):
    add_logs(ws, [{"output": text} for text in ("x old", "x new", "new", "x other")])
    ws.logs.where(output="x old").evaluate([ek.Contains("x")])
    some = ws.logs.where(output=ek.ne("x other"))
    unscored = some.where("contains is null") if by_sql else some.where(contains=None)
    done = unscored.evaluate([ek.Contains("x")])
    assert len(unscored) == 0
    assert sorted(done.df()["output"]) == ["new", "x new"]
    assert done.summary()[["n", "mean"]].to_numpy().tolist() == [[2, 0.5]]
    assert len(done.evaluate([ek.Contains("new")]).where(contains=1)) == 2


def test_a_forgotten_return_is_pointed_out(ws):
    def brief(output):
        len(output) < 5  # noqa: B015

    def partly(output):
        return True if output == "a" else None

    add_logs(ws, [{"output": "a"}, {"output": "b"}])
    with pytest.warns(UserWarning, match="'brief' gave no value.*return") as caught:
        ws.logs.evaluate([brief, partly])
    assert sum("gave no value" in str(each.message) for each in caught) == 1
