import json

import pytest

import evalkit as ek
from tests.api.test_case_sets import PNG
from tests.support.browser import press, settled
from tests.support.results import add_logs, add_results

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.browser


def test_a_page_is_blind_keeps_its_progress_and_saves_what_the_workspace_imports(
    ws, page, tmp_path
):
    def row(n):
        return {
            "id": f"SECRET{n}",
            "input": [f"<b>Question {n}</script>", ek.File(PNG)],
            "output": "Hi",
        }

    add_results(ws, {"SECRET": [True, True, False]}, each=row, model="SECRET")
    queue = ws.results.label_queue("human_ok")
    path = queue.page(tmp_path / "label.html", question="Is it <right>?")
    assert "SECRET" not in path.read_text(encoding="utf-8")
    page.goto(path.as_uri())
    root = settled(page.locator(".ex-root"))
    assert root.locator("img").evaluate(
        "async (image) => (await image.decode(), image.naturalWidth)"
    )
    expect(root).to_contain_text("<b>Question")
    root.get_by_label("Your name").fill("Ann")
    page.keyboard.press("Enter")
    page.keyboard.type("cNo, any day\na30 days\nny")
    expect(settled(root)).to_contain_text("2 labelled")
    page.reload()
    expect(settled(root)).to_contain_text("Row 3 of 3")
    page.keyboard.press("y")
    expect(root).to_contain_text("Every row is labelled")
    with page.expect_download() as download:
        press(root, "Save labels")
    download.value.save_as(saved := tmp_path / download.value.suggested_filename)

    assert [ws.import_labels(saved).added for _ in range(2)] == [3, 0]
    labels = ws.results.labels()
    assert (list(labels["value"]), set(labels["by"])) == ([False, True, True], {"ann"})
    assert (labels["reason"][0], labels["expected"][0]) == ("No, any day", "30 days")
    assert queue.next().empty
    assert [case.expected for case in ws.cases.add("s", ws.results.where(human_ok=0))] == [
        "30 days"
    ]
    ws.label(labels["id"][0], "human_ok", True, by="ann")
    ws.results.where(id=labels["id"][2]).delete()
    again = ws.import_labels(saved)
    assert (again.added, again.duplicates, again.skipped) == (0, 2, 1)
    assert ws.import_labels(saved, by="bob").added == 2
    assert sorted(ws.results.df()["human_ok"]) == [0.5, 1]

    content = json.loads(saved.read_bytes())
    for text, cause in (
        (json.dumps(content)[:-20], "not a whole file"),
        (json.dumps(content | {"metric": "SECRET"}), "holds scores"),
        (json.dumps(content | {"labels": [{"value": 1}]}), "has been changed"),
    ):
        saved.write_text(text)
        with pytest.raises(ek.InputError, match=cause):
            ws.import_labels(saved)


def test_a_row_is_added_to_cases_with_its_answer_and_corrected_there(ws, explore):
    add_logs(ws, [{"id": "late", "input": "Refund?", "output": "No"}])
    root = press(explore('logs?row="late"'), "Add to cases")
    root.get_by_label("The right answer").fill("A week")
    expect(press(root, "Add")).to_contain_text("among 1 case at version 1")
    ws.cases.add("regressions", [{"input": "Total?", "expected": {"total": 1}}])
    answers = press(root, "cases", "tab").get_by_label("Expected answer")
    expect(answers.first).to_have_value("A week")
    answers.first.fill("30 days")
    answers.last.fill('{"total": 2}')
    press(root, "Save").get_by_role("button", name="Save").last.click()
    expect(settled(root)).to_contain_text("is at version 4")
    assert [case.expected for case in ws.cases["regressions"]] == ["30 days", {"total": 2}]
    press(root, "Remove")
    assert len(ws.cases["regressions"]) == 1
