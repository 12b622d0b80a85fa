import subprocess

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from tests.support.running import questions, rows, shout


def run(build, cases, answer, stop_at=None, label="app", **options):
    def app(scenario):
        if scenario == stop_at:
            raise KeyboardInterrupt
        return answer

    return build.run(cases, target=app, label=label, **options)


def outputs(dataset):
    return [row["output"] for row in rows(dataset)]


def test_a_run_replaces_whole_the_runs_that_share_a_case_and_says_so(ws, build, capsys):
    run(build, questions(3), "old", repeats=2)
    run(build, questions(1, start=7), "apart")
    run(build, questions(1), "other variant", label="other")
    assert capsys.readouterr().out == ""

    new = run(build, questions(1), "new")

    assert outputs(new) == ["new"]
    assert outputs(ws.results.where(target="app")) == ["new", "apart"]
    assert (len(build.results), len(ws.history)) == (3, 9)
    assert "replaces 6 earlier results" in capsys.readouterr().out


def test_append_replaces_only_what_it_repeats(ws, build):
    first = run(build, questions(3), "old")
    run(build, questions(2, start=2), "new", append=True)
    assert outputs(ws.results) == ["old", "old", "new", "new"]
    assert outputs(first) == ["old"] * 3


def test_an_unfinished_run_never_displaces_a_finished_one(ws, build):
    run(build, questions(3), "old")
    with pytest.raises(KeyboardInterrupt):
        run(build, questions(3), "new", stop_at="c002")
    assert outputs(ws.results) == ["old"] * 3
    assert len(ws.history) == 5


def test_a_finished_run_on_other_cases_does_not_hide_a_partial_one(ws, build):
    with pytest.raises(KeyboardInterrupt):
        run(build, questions(3), "x", stop_at="c001")
    run(build, questions(3, start=3), "x")
    assert ws.executions[["state", "results", "not_run"]].values.tolist() == [["partial", 4, 2]]


def test_a_run_that_stored_nothing_is_forgotten_at_the_next(ws, build):
    with pytest.raises(KeyboardInterrupt):
        run(build, questions(1), "x", stop_at="c000", label="misspelt")
    run(build, questions(1), "x")
    assert ws.executions["state"].tolist() == ["completed"]


def test_an_import_with_no_times_is_listed_by_when_it_came(ws, build):
    untimed = pd.DataFrame({"scenario": ["a"], "output": ["x"]})
    ws.import_results(untimed, defaults={"execution": "imported"})
    run(build, questions(1), "x")
    assert ws.executions["execution"].tolist() == ["imported", "build"]


def test_history_shows_what_an_edit_did(ws, build):
    before = run(build, questions(30), "wrong").df()["run"][0]
    build.run(questions(30), target=shout, label="app")
    change = ws.history.compare(by="run", baseline=before).df()
    assert change[["diff", "wins", "verdict"]].values.tolist() == [[1, 30, "better"]]


@pytest.mark.slow
@settings(max_examples=5)
@given(st.lists(st.tuples(st.sets(st.integers(0, 4), min_size=1), st.booleans()), max_size=4))
def test_current_results_match_the_rule_worked_by_hand(tmp_path_factory, runs):
    build = ek.open(tmp_path_factory.mktemp("evals")).execution()
    current, ran = {}, {}
    for number, (chosen, append) in enumerate(runs):
        run(build, [questions(5)[n] for n in chosen], number, append=append)
        if not append:
            current = {case: by for case, by in current.items() if not ran[by] & chosen}
        current |= dict.fromkeys(chosen, number)
        ran[number] = chosen
    assert outputs(build.results) == [current[case] for case in sorted(current)]


def test_executions_are_listed_in_order_with_counts_state_and_commit(ws, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ws.executions.empty
    ws.execution("zebra").run(questions(3), target=lambda input: 1 / (input != "q1"), repeats=2)

    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    with pytest.raises(KeyboardInterrupt):
        run(ws.execution("apple"), questions(5), "x", stop_at="c002")
    watched = ws.execution("mango").run(questions(1), target=lambda: list(ws.executions["state"]))

    assert outputs(watched) == [["completed", "partial", "in_progress"]]
    listed = ws.executions.fillna({"git_commit": "none"})
    columns = ["execution", "state", "cases", "results", "errors", "not_run", "git_commit"]
    assert listed[columns].values.tolist() == [
        ["zebra", "completed", 3, 6, 2, 0, "none"],
        ["apple", "partial", 2, 2, 0, 3, commit],
        ["mango", "completed", 1, 1, 0, 0, commit],
    ]
    assert "state: partial" in repr(ws.execution("apple"))
