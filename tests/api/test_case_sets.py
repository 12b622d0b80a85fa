import base64
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import evalkit as ek
from tests.support.results import add_logs

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
SUMS = [
    {"scenario": "one", "input": "1+1", "expected": "2"},
    {"scenario": "two", "input": "2+2", "expected": "5"},
]


def answers(kept):
    return {case.scenario: case.expected for case in kept}


def test_logs_become_cases_once_with_their_source_and_corrected_answer(ws):
    asked = ["Refund?", "Refund?", "Hours?", "Price?"]
    ids = add_logs(
        ws, [{"input": x, "output": "No", "metadata": {"n": n}} for n, x in enumerate(asked)]
    )
    ws.label(ids[0], "expected", "A week")
    ws.label(ids[1], "expected", "30 days")
    ws.label(ids[2], "human_ok", False, by="ann", expected="9 to 5")
    kept = ws.cases.add("regressions", ws.logs)
    assert answers(kept) == {ids[0]: "30 days", ids[2]: "9 to 5", ids[3]: None}
    table = kept.df()
    assert list(table["source_id"]) == [ids[0], ids[2], ids[3]]
    assert [own["times_asked"] for own in table["metadata"]] == [2, 1, 1]

    kept.edit(ids[2], expected="8 to 6")
    for again in (ws.logs, table, [{"input": "Refund?"}]):
        assert ws.cases.add("regressions", again).version == 2
    ws.cases.add("regressions", [{"input": "Price?", "expected": "$5"}])
    assert list(answers(kept).values()) == ["30 days", "8 to 6", "$5"]
    assert "30 days" in repr(kept)


def test_unlike_cases_stay_apart_even_under_one_name_or_input(ws):
    hello = {"input": "Translate hello"}
    kept = ws.cases.add("s", [hello | {"to": "fr"}, hello | {"to": "de"}, hello | {"to": "fr"}])
    assert len(kept) == 2
    unlike = [{"scenario": "1", "input": "a"}, {"scenario": "1", "input": "b"}]
    unlike += [{"input": "c", "expected": "x"}, {"input": "c", "expected": "y"}]
    for _ in range(2):
        ws.cases.add("s", unlike)
    assert (len(ek.read_cases(kept)), kept.version) == (6, 2)


def test_versions_stay_as_they_were(ws):
    kept = ws.cases.add("sums", SUMS).edit("two", expected="4").edit("two", expected="4")
    kept.remove("one")
    assert (kept.version, answers(kept), answers(kept.at(1))) == (
        3,
        {"two": "4"},
        {"one": "2", "two": "5"},
    )
    assert kept.diff(1, 3).to_numpy().tolist() == [
        ["one", "removed", "input", "1+1", None],
        ["two", "edited", "expected", "5", "4"],
    ]
    assert list(kept.versions()["added"]) == [2, 0, 0]
    with pytest.raises(ek.InputError, match="never changes"):
        kept.at(1).edit("one", expected="3")
    with pytest.raises(ek.NotFoundError, match="Did you mean 'two'"):
        kept.remove("twoo")
    del ws.cases["sums"]
    assert ws.cases.add("sums", SUMS[:1]).version == 1


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet", "xlsx"])
def test_an_export_reads_back_as_the_same_cases(ws, tmp_path, ending):
    cases = [
        {"input": "=1+1", "expected": "007", "tags": ["a", "b"], "level": 3},
        {"input": [{"role": "user", "content": "Grüß"}], "expected": {"total": 1.5}},
        {"input": ["Read this.", ek.File(PNG)], "expected": 42, "context": ["x", "y"]},
    ]
    kept = ws.cases.add("mixed", cases)
    path = kept.export(tmp_path / f"cases.{ending}")
    assert ek.read_cases(path) == list(kept)
    assert [case.version for case in kept] == [case.version for case in ek.read_cases(cases)]
    assert ws.cases.add("mixed", path).version == 1


@pytest.mark.slow
def test_old_outputs_are_scored_against_corrected_answers_without_a_call(ws):
    calls = []

    def add_up(input):
        calls.append(input)
        return str(sum(map(int, input.split("+"))))

    kept = ws.cases.add("sums", SUMS)
    old = ws.execution("v1", [ek.ExactMatch(), ek.MaxLength(5)]).run(kept, target=add_up)
    ws.label(old.df()["id"], "human_ok", True, by="ann")
    kept.edit("two", expected="4")
    for _ in range(2):
        assert list(kept.rescore(old, [ek.ExactMatch()]).df()["exact_match"]) == [1, 1]
    assert (len(calls), len(ws.history), list(old.df()["exact_match"])) == (2, 3, [1, 0])
    now = ws.results.where(case_set="sums", case_set_version=2).df()
    assert now[["scenario", "max_length", "human_ok"]].to_numpy().tolist() == [["two", 1, 1]]

    ws.execution("v2", [ek.ExactMatch()]).run(kept, target=add_up)
    [row] = ws.results.compare(by="execution", metrics="exact_match").df().to_dict("records")
    assert (row["n"], row["diff"]) == (2, 0)
    kept.edit("one", input="1+2")
    with pytest.warns(UserWarning, match="2 of the results, whose question has been edited"):
        assert len(kept.rescore(ws.results, [ek.ExactMatch()])) == 2
    assert answers(ws.cases.add("sums", ws.history)) == {"one": "2", "two": "4"}


@pytest.mark.slow
def test_edits_at_once_and_in_two_workspaces_all_count(ws, tmp_path):
    ws.cases.add("s", pd.DataFrame({"scenario": list("abcdef"), "input": list("uvwxyz")}))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: ek.open(ws.path).cases["s"].edit(x, expected=x), "abcd"))
    other = ek.open(tmp_path / "other")
    other.merge(ws)
    other.cases["s"].edit("e", expected="theirs").edit("a", tags=["hard"])
    ws.cases["s"].edit("a", expected="ours").remove("f")
    for one, two in ((ws, other), (other, ws), (ws, other)):
        assert one.merge(two).conflicts == []
        assert list(answers(one.cases["s"]).values()) == ["ours", "b", "c", "d", "theirs"]
        assert (next(iter(one.cases["s"])).tags, one.cases["s"].version) == (("hard",), 9)
    assert answers(ws.cases["s"].at(7))["e"] is None


@pytest.mark.slow
def test_deleting_a_row_lists_its_cases_and_can_erase_them_from_every_version(ws, tmp_path):
    texts = ["I am Jane Doe", ["Hello", ek.File(PNG)]]
    ids = add_logs(ws, [{"input": x, "output": "Hi", "session_id": str(x)[:1]} for x in texts])
    ws.cases.add("logs", ws.logs).remove(ids[0])
    ws.cases.add("chats", ws.sessions)
    ws.cases.add("typed", [{"input": texts[0]}, {"input": "Other"}])
    backup = ek.open(tmp_path / "backup")
    backup.merge(ws)
    removal = ws.logs.where(id=ids[0]).delete()
    assert removal.copies == [f"1 case of the case set {x!r}" for x in ("chats", "logs", "typed")]
    assert removal.delete_copies().copies == []
    assert len(ws.merge(backup).left_out) == 3
    assert not any(b"Jane" in file.read_bytes() for file in Path(ws.path, "cases").iterdir())
    ws.logs.delete()
    [case] = ek.open(ws.path).cases["logs"].at(1)
    assert case.input[1].data == PNG
    ws.check()
    max(Path(ws.path, "cases").iterdir(), key=lambda file: len(file.name)).write_text("{")
    with pytest.raises(ek.WorkspaceError, match="is damaged"):
        ws.check()


def test_a_rescored_result_keeps_its_steps(ws):
    @ek.step(kind="tool")
    def look_up():
        raise ValueError("down")

    @ek.step
    def plan():
        with pytest.raises(ValueError, match="down"):
            look_up()

    def failed_within_plan(steps):
        names = {step["id"]: step["name"] for step in steps}
        return [names[step["parent_id"]] for step in steps if step["error"]] == ["plan"]

    kept = ws.cases.add("s", SUMS[1:])
    ws.execution("e", [failed_within_plan]).run(kept, target=lambda input: plan() or "4")
    kept.edit("two", expected="4").rescore(ws.results, [failed_within_plan])
    [result] = ws.results.df().itertuples()
    assert (result.expected, result.failed_within_plan) == ("4", 1)
    assert ws.steps.df()["id"].is_unique


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet", None])
def test_an_empty_list_is_an_answer_that_survives_an_export(ws, tmp_path, ending):
    kept = ws.cases.add("s", [{"input": "Hi", "expected": [], "expected_tool_calls": []}])
    [case] = ek.read_cases(kept.export(tmp_path / f"cases.{ending}") if ending else kept.df())
    assert (case.expected, case.expected_tool_calls) == ([], [])


def test_true_is_another_answer_than_one(ws):
    kept = ws.cases.add("s", [{"scenario": "a", "input": "Hi", "expected": 1}])
    assert answers(kept.edit("a", expected=True))["a"] is True
    ws.cases.add("s", [{"scenario": "a", "input": "Hi", "expected": 0}])
    ws.cases.add("s", [{"scenario": "a", "input": "Hi", "expected": False}])
    assert answers(kept)["a"] is False


def test_an_export_of_logged_images_is_no_edit_when_added_again(ws, tmp_path):
    source = {"type": "base64", "media_type": "image/png", "data": ek.File(PNG).base64()}
    turn = {"role": "user", "content": [{"type": "image", "source": source}]}
    ws.import_logs([{"input": [turn], "output": "A dot."}])
    path = ws.cases.add("seen", ws.logs).export(tmp_path / "cases.jsonl")
    assert ws.cases.add("seen", path).version == 1


def test_the_newest_correction_counts_whenever_its_row_is_added(ws):
    first, second = add_logs(ws, [{"input": "Refund?", "output": "No"}] * 2)
    ws.label(first, "expected", "oldest")
    ws.label(second, "expected", "older")
    kept = ws.cases.add("s", ws.logs.where(id=second))
    assert answers(ws.cases.add("s", ws.logs.where(id=first))) == {second: "older"}
    ws.label(first, "expected", "before the edit")
    kept.edit(second, expected="edited")
    assert answers(ws.cases.add("s", ws.logs)) == {second: "edited"}
    ws.label(second, "expected", "older")
    assert answers(ws.cases.add("s", ws.logs)) == {second: "older"}
