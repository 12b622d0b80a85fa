"""After a deletion, no byte of the workspace holds the rows' text, or the outcome says which do."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

import evalkit as ek
from evalkit.store import aligned
from evalkit.store.cache import SqliteCache
from tests.support.openai_server import OpenAIServer
from tests.support.rows import add_logs, ids, plain_duckdb

CASES = [
    {"scenario": name, "input": f"{name} of jane", "expected": "x"} for name in ("SECRET", "b")
]


@pytest.fixture(autouse=True)
def every_metric_is_cached(monkeypatch):
    monkeypatch.setattr(aligned, "LEAST_VALUES", 1)


@pytest.fixture(scope="module")
def model():
    def reply(request):
        return {"reason": request.text, "score": "A" if "tie" in request.system.split('"') else 5}

    with OpenAIServer(reply) as server:
        yield server.model("gpt-4o-mini")


def holders(ws):
    """The top folders that have the secret in some file."""

    def content(file):
        if file.read_bytes().startswith(b"PAR1"):
            return str(pq.read_table(file).to_pylist()).encode() + file.read_bytes()
        return file.read_bytes()

    found = (f for f in Path(ws.path).rglob("*") if f.is_file() and b"SECRET" in content(f))
    return {file.relative_to(ws.path).parts[0] for file in found}


def add_calls(ws):
    add_logs(ws, *({"input": case["input"], "output": "hello"} for case in CASES))
    return ws.logs.where(id="log-0")


def echo(output):
    return ek.Metric(True, reason=output)


def test_deleted_results_leave_no_text_anywhere(ws, model):
    for _ in range(2):
        ws.execution(evaluators=[echo, ek.Relevance()], judge=model).run(CASES, models=[model])
    ws.feedback(ids(ws.results), 1)
    doomed = ws.results.where(scenario="SECRET")
    plan = doomed.delete(dry_run=True)
    assert (plan.results, plan.logs, plan.feedback, len(doomed)) == (2, 2, 1, 1)
    assert holders(ws) == {".state", "results", "logs", "evaluator_logs", "metrics"}
    removed = doomed.delete()
    assert (removed.results, removed.copies, holders(ws)) == (2, [], set())
    assert ws.results.df()[["scenario", "echo", "feedback"]].values.tolist() == [["b", 1, 1]]
    assert plain_duckdb(ws.path).sql("select count(*) from history").fetchall() == [(2,)]
    ws.check()


def test_deleted_logs_take_their_judgements_and_nothing_else(ws, model):
    doomed = add_calls(ws)
    ws.evaluation("march", ws.logs, [ek.Relevance()], judge=model)
    ws.label("log-0", "ok", False, reason="It says SECRET.")
    removed = doomed.delete()
    assert (removed.logs, removed.metrics, removed.copies, holders(ws)) == (1, 2, [], set())
    assert ids(ws.logs) == ["log-1"]
    assert set(ws.evaluator_logs.df()["result_id"]) == {"log-1"}


def test_a_result_takes_its_prompt_and_the_verdicts_on_its_pairs(ws, model):
    for word in ("SECRET", "plain"):
        prompt = ek.Prompt(word.lower(), user=word + " {input}")
        ws.execution().run(CASES[1:], models=[model], prompts=[prompt])
    ws.results.rank(judge=model)
    assert ws.results.where(prompt="secret").delete().evaluator_logs == 2
    assert holders(ws) == set()


def test_rows_that_are_deleted_while_they_are_judged_stay_deleted(ws, model):
    doomed, removals = add_calls(ws), []

    def deleting(input):
        removals.append(doomed.delete())
        return ek.Metric(True, reason=input)

    ws.logs.evaluate([deleting, ek.Relevance()], judge=model)
    assert holders(ws) == set()
    assert ws.logs.df()[["id", "deleting", "relevance"]].values.tolist() == [["log-1", 1, 5]]
    ws.check()


def test_a_stream_that_holds_a_copy_is_named(ws):
    doomed, stream = add_calls(ws), ws.logs.batches(1)
    next(stream)
    assert "batches()" in str(doomed.delete())
    stream.close()
    assert holders(ws) == set()


def test_what_was_made_from_logs_is_named_and_can_be_deleted(ws, model):
    doomed, cases = add_calls(ws), ws.logs.to_cases()
    for execution in ("cleaned", "kept"):
        ws.execution(execution).run(cases, models=[model])
    ws.clean(keep_executions=1)
    ws.logs.where(input=ek.contains("jane")).save("others too")
    ws.evaluation("hers", ws.logs.where("input like '%SECRET%'", result_id=None).save("hers"))
    removed = doomed.delete()
    assert removed.copies == [
        "1 result that these logs produced or were replayed as",
        "1 call in logs, for results that clean() removed",
    ]
    assert "delete_copies()" in str(removed)
    rest = removed.delete_copies()
    assert (rest.results, rest.logs, rest.copies, holders(ws)) == (1, 2, [], set())
    assert (len(ws.history), len(ws.logs), list(ws.datasets)) == (1, 3, ["others too"])


def test_a_log_leads_to_the_result_that_it_produced(ws, model):
    ws.execution().run(CASES, models=[model])
    ws.logs.where(input=ek.contains("SECRET")).delete().delete_copies()
    assert (holders(ws), len(ws.results)) == (set(), 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fate", ["promoted", "deleted"])
def test_an_optimization_that_used_the_rows_is_named_and_can_be_deleted(ws, model, fate):
    doomed = add_calls(ws)
    others = [{"scenario": name, "input": name} for name in "uvwxyz"]

    def proposer(prompt, failures):
        return prompt.replace(system=str(list(failures["input"])))

    sets = {"train": ws.logs, "validation": others[:3], "test": others[3:]}
    asker = {"model": model} if fate == "deleted" else {"target": lambda input, prompt: input}
    never = ek.Contains("never")
    found = ws.optimize(
        "v2", ek.Prompt("p", system="Hi."), **sets, **asker, evaluators=[never],
        proposer=proposer, max_calls=30, max_candidates=1,
    )  # fmt: skip
    assert "optimizations" in holders(ws)
    if fate == "promoted":
        ws.prompts.save(found.prompt(1), optimization="v2")
    else:
        del ws.optimizations["v2"]
    removed = doomed.delete()
    assert "the optimization 'v2'" in removed.copies[0]
    left = removed.delete_copies().copies
    assert (len(left), holders(ws)) == ((1, {"prompts"}) if fate == "promoted" else (0, set()))


def test_a_row_logged_during_a_deletion_does_not_set_off_a_merge_that_undoes_it(ws, monkeypatch):
    for _ in range(15):  # One short of a merge.
        add_logs(ws, {}, {})
    monkeypatch.setattr(SqliteCache, "forget", lambda *_: ws._store.append(logs=[{"id": "late"}]))
    ws.logs.where(id="log-0").delete()
    assert ids(ws.logs) == sorted(["late", *(f"log-{n}" for n in range(1, 30))])


def test_what_another_copy_said_of_deleted_rows_can_be_cleaned_away(ws):
    add_calls(ws).delete()
    late = {"row_id": "log-0", "row_table": "logs", "metric": "ok", "reason": "SECRET"}
    ws._store.append(metrics=[late, late | {"row_id": "log-1", "reason": "fine"}])
    with pytest.raises(ek.WorkspaceError, match="orphans=True"):
        ws.check()
    assert (ws.clean().metrics, ws.clean(orphans=True).metrics, holders(ws)) == (0, 1, set())
    ws.check()


def test_a_read_only_workspace_allows_dry_runs_alone(ws):
    for _ in range(2):
        ws.execution().run(CASES, target=lambda input: input, label="app")
    reader = ek.open(ws.path, read_only=True)
    assert reader.history.delete(dry_run=True).results == 4
    assert reader.clean(replaced=True, dry_run=True).results == 2
    for removal in (reader.history.delete, reader.clean):
        with pytest.raises(ek.WorkspaceError, match="read-only"):
            removal()


def test_a_filter_that_fails_deletes_nothing_and_says_why(ws):
    add_calls(ws)
    with pytest.raises(ek.InputError, match="hello"):
        ws.logs.where("output::int > 1").delete()
    assert len(ws.logs) == 2
