"""After a deletion, no byte of the workspace holds the rows' text, or the outcome says which do."""

from pathlib import Path

import pytest
from openai import OpenAI

import evalkit as ek
from evalkit.core.stamps import new_id
from evalkit.store import aligned
from evalkit.store.cache import SqliteCache
from tests.support.leaks import holders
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


def add_calls(ws):
    add_logs(ws, *({"input": case["input"], "output": "hello"} for case in CASES))
    return ws.logs.where(id="log-0")


def echo(output):
    return ek.Metric(True, reason=output)


@pytest.mark.slow
def test_deleted_results_leave_no_text_anywhere(ws, model):
    for _ in range(2):
        ws.execution(evaluators=[echo, ek.Relevance()], judge=model).run(CASES, models=[model])
    ws.feedback(ids(ws.results), 1)
    marked = ws.results.where(scenario="SECRET")
    plan = marked.delete(dry_run=True)
    assert (plan.results, plan.logs, plan.feedback, len(marked)) == (2, 2, 1, 1)
    assert holders(ws) == {".state", "results", "logs", "evaluator_logs", "metrics"}
    removed = marked.delete()
    assert (removed.results, removed.copies, holders(ws)) == (2, [], set())
    assert ws.results.df()[["scenario", "echo", "feedback"]].values.tolist() == [["b", 1, 1]]
    assert plain_duckdb(ws.path).sql("select count(*) from history").fetchall() == [(2,)]
    ws.check()


@pytest.mark.slow
def test_deleted_logs_take_their_judgements_and_nothing_else(ws, model):
    marked = add_calls(ws)
    ws.evaluation("march", ws.logs, [ek.Relevance()], judge=model)
    ws.label("log-0", "ok", False, reason="It says SECRET.")
    removed = marked.delete()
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


@pytest.mark.slow
def test_rows_that_are_deleted_while_they_are_judged_stay_deleted(ws, model):
    marked, removals = add_calls(ws), []

    def deleting(input):
        removals.append(marked.delete())
        return ek.Metric(True, reason=input)

    ws.logs.evaluate([deleting, ek.Relevance()], judge=model)
    assert holders(ws) == set()
    assert ws.logs.df()[["id", "deleting", "relevance"]].values.tolist() == [["log-1", 1, 5]]
    ws.check()


def test_a_stream_that_holds_a_copy_is_named(ws):
    marked, stream = add_calls(ws), ws.logs.batches(1)
    next(stream)
    assert "batches()" in str(marked.delete())
    stream.close()
    assert holders(ws) == set()


@pytest.mark.slow
def test_what_was_made_from_logs_is_named_and_can_be_deleted(ws, model):
    marked, cases = add_calls(ws), ws.logs.to_cases()
    for execution in ("cleaned", "kept"):
        ws.execution(execution).run(cases, models=[model])
    ws.clean(keep_executions=1)
    ws.logs.where(input=ek.contains("jane")).save("others too")
    ws.evaluation("hers", ws.logs.where("input like '%SECRET%'", result_id=None).save("hers"))
    removed = marked.delete()
    assert removed.copies == [
        "1 result that these logs produced or were replayed as",
        "1 call in logs, for results that clean() removed",
    ]
    assert "delete_copies()" in str(removed)
    rest = removed.delete_copies()
    assert (rest.results, rest.logs, rest.copies, holders(ws)) == (1, 2, [], set())
    assert (len(ws.history), len(ws.logs), list(ws.datasets)) == (1, 3, ["others too"])


@pytest.mark.slow
def test_a_log_leads_to_the_result_that_it_produced(ws, model):
    ws.execution().run(CASES, models=[model])
    ws.logs.where(input=ek.contains("SECRET")).delete().delete_copies()
    assert (holders(ws), len(ws.results)) == (set(), 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fate", ["promoted", "deleted"])
def test_an_optimization_that_used_the_rows_is_named_and_can_be_deleted(ws, model, fate):
    marked = add_calls(ws)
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
    removed = marked.delete()
    assert "the optimization 'v2'" in removed.copies[0]
    left = removed.delete_copies().copies
    assert (len(left), holders(ws)) == ((1, {"prompts"}) if fate == "promoted" else (0, set()))


@pytest.mark.slow
def test_a_row_logged_during_a_deletion_does_not_set_off_a_merge_that_undoes_it(ws, monkeypatch):
    for _ in range(15):  # One short of a merge.
        add_logs(ws, {}, {})
    monkeypatch.setattr(SqliteCache, "forget", lambda *_: ws._store.append(logs=[{"id": "late"}]))
    ws.logs.where(id="log-0").delete()
    assert ids(ws.logs) == sorted(["late", *(f"log-{n}" for n in range(1, 30))])


def test_what_is_said_of_a_row_that_was_lost_can_be_cleaned_away(ws):
    add_logs(ws, {})
    late = {"row_id": "lost", "row_table": "logs", "metric": "ok", "reason": "SECRET"}
    ws._store.append(metrics=[late, late | {"row_id": "log-0", "reason": "fine"}])
    with pytest.raises(ek.WorkspaceError, match="orphans=True"):
        ws.check()
    assert (ws.clean().metrics, ws.clean(orphans=True).metrics, holders(ws)) == (0, 1, set())
    ws.check()


@pytest.mark.slow
@pytest.mark.parametrize("ids_name_the_case", [True, False])
def test_the_calls_of_an_interrupted_case_are_named(ws, model, monkeypatch, ids_name_the_case):
    if not ids_name_the_case:  # As the first release made them.
        monkeypatch.setattr("evalkit.runs.case.new_result_id", lambda _: new_id())
    client = ws.client(OpenAI(base_url=model.base_url, api_key="none"))

    def app(input):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": input}])
        if stops.pop(input, False):
            raise KeyboardInterrupt
        return "done"

    stops = {case["input"]: True for case in CASES}
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            ws.execution().run(CASES, target=app)
    ws.execution().run(CASES, target=app)
    removed = ws.results.where(scenario="SECRET").delete()
    assert removed.copies == ["1 call in logs, for tries of these cases that left no result"]
    removed.delete_copies()
    assert (holders(ws), len(ws.logs.where(input="b of jane"))) == (set(), 2)


@pytest.mark.slow
def test_replaced_results_that_match_are_named_and_revive_nothing(ws):
    for cases in (CASES[:1], CASES, CASES[1:]):
        ws.execution().run(cases, target=lambda input: input)
    current = ids(ws.results)
    removed = ws.results.where(output="SECRET of jane").delete()
    assert (removed.results, removed.copies) == (0, ["2 replaced results of these cases"])
    removed.delete_copies()
    assert (holders(ws), ids(ws.results)) == (set(), current)


@pytest.mark.slow
def test_an_evaluation_loses_a_label_and_an_id_but_keeps_its_numbers(ws):
    ws.import_logs([{"id": name, "output": name} for name in ("SECRET", "b")])
    march = ws.evaluation("march", ws.logs, [ek.evaluator(lambda output: output, name="who")])
    removed = ws.logs.where(id="SECRET").delete()
    assert removed.copies == ["1 label of deleted rows in the evaluation 'march'"]
    assert (removed.delete_copies().copies, holders(ws)) == ([], set())
    assert march.summary()[["label", "mean"]].values.tolist() == [["(deleted 1)", 0.5], ["b", 0.5]]
    assert march.rows()["id"].tolist() == ["b"]
    ws.check()


@pytest.mark.slow
def test_a_text_that_is_searched_for_is_found_where_no_id_leads(ws, model):
    add_logs(ws, {"input": "SECRET", "output": ""}, {"output": "a SECRET"}, {"input": "kept"})
    ws.label("log-2", "ok", True, reason="As for SECRET.")
    ws.label("log-2", "fine", True)
    ws.logs.where(id="log-0").evaluate([ek.Contains("SECRET")])
    ws.prompts.save(ek.Prompt("pasted", system="Greet SECRET."))
    removed = ws.logs.where(input=ek.contains("SECRET")).delete()
    assert [words.partition(" contains")[0] for words in removed.copies] == [
        "1 other call in logs with the filter's text",
        "1 score of other rows, with the filter's text",
        "the recorded settings of the evaluator",
        "the saved prompt 'pasted', which is for you to read and delete",
    ]
    assert (removed.delete_copies().copies, holders(ws)) == (removed.copies[3:], {"prompts"})
    assert ws.logs.df(["id", "fine"]).values.tolist() == [["log-2", 1]]


def test_a_cached_reply_is_found_by_its_text_when_its_rows_are_elsewhere(ws, model):
    ws.execution().run(CASES, models=[model])
    for file in Path(ws.path).glob("*/part-*-*.parquet"):  # As on another git branch.
        file.unlink()
    removed = ws.logs.where(input=ek.contains("SECRET")).delete()
    assert (removed.cached_replies, removed.copies) == (1, [])
    assert len(SqliteCache(ws._store.state_dir).users()) == 2
    assert holders(ws) == set()


def test_a_filter_that_picks_some_rows_does_not_reach_for_the_others(ws):
    add_logs(ws, *({"input": "refund", "model": name} for name in "ab"))
    assert ws.logs.where(input=ek.contains("refund"), model="a").delete().copies == []


@pytest.mark.slow
def test_the_error_that_stopped_a_run_is_named(ws):
    def stopping(input):
        raise ek.EndpointError(f"Cannot answer {input}")

    with pytest.raises(ek.EndpointError):
        ws.execution().run(CASES, target=stopping, label="app")
    ws.execution().run(CASES, target=lambda input: "", label="app")
    removed = ws.results.where(scenario="SECRET").delete()
    assert removed.copies[0].startswith("the error that stopped the run")
    removed.delete_copies()
    assert (holders(ws), len(ws.sql("from runs"))) == (set(), 2)


@pytest.mark.slow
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
