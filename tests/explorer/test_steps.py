"""Steps, sessions and files, in the explorer and in the report."""

import io
import json
import os
import wave
from datetime import UTC, datetime, timedelta

import pytest

import evalkit as ek
from tests.support.browser import PATIENCE_MS, press, settled
from tests.support.explorer import Page, where
from tests.support.results import add_logs, add_results

START = datetime(2026, 3, 2, tzinfo=UTC)


def step(name, parent=None, start=0, **columns):
    time = START + timedelta(milliseconds=start)
    return {"id": name, "name": name, "parent_id": parent, "created_at": time, **columns}


def png(width=40):
    image = pytest.importorskip("PIL.Image").frombytes("RGB", (width, 20), os.urandom(width * 60))
    return ek.File(image)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """One result whose tool raised, after two calls of $0.01 and $0.02, all in one session."""
    ws = ek.open(tmp_path_factory.mktemp("agent"))
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    files = [
        png(),
        ek.File(sound.getvalue()),
        ek.File(b"%PDF-1.4\n%%EOF"),
        ek.File(b"<script>alert(1)</script>", "text/html"),
    ]
    [result] = add_results(
        ws,
        [False],
        input=["What is this?", *files],
        messages=[{"role": "user", "content": "What is this?"}],
        output="A scan",
    )
    shared = {"event_id": "trace", "session_id": "chat", "result_id": result}
    calls = [
        {
            "id": f"log-{n}",
            "cost": n / 100,
            "input": f"Turn {n}",
            "created_at": START + timedelta(seconds=n),
        }
        for n in (1, 2)
    ]
    add_logs(ws, calls, model="m", output="Hm", **shared)
    steps = [
        step("support", kind="agent", duration_ms=1000, error="KeyError: B2"),
        step("plan", "support", 0, kind="model", duration_ms=250, log_id="log-1"),
        step(
            "lookup",
            "support",
            500,
            kind="tool",
            duration_ms=500,
            error="KeyError: B2",
            input={"order": "B2"},
        ),
        step(
            "rewrite", "lookup", 600, kind="model", duration_ms=100, log_id="log-2", output=png(30)
        ),
    ]
    ws._store.append(steps=[one | shared for one in steps])
    return ws


@pytest.mark.slow
@pytest.mark.parametrize("view", ["results", "logs", "steps", "sessions"])
def test_every_kind_of_row_opens_to_its_steps_with_times_costs_and_the_failure(agent, view):
    page = Page(getattr(agent, view).explore())
    page.show(row=page.ask("page")["rows"][0]["id"])
    steps = page.ask("detail")["steps"]
    assert [(s["name"], s["depth"], s["duration"], s["cost"], s["bar"]) for s in steps] == [
        ("support", 0, "1 s", "$0.03", [0, 1]),
        ("plan", 1, "250 ms", "$0.01", [0, 0.25]),
        ("lookup", 1, "500 ms", "$0.02", [0.5, 0.5]),
        ("rewrite", 2, "100 ms", "$0.02", [0.6, 0.1]),
    ]
    assert [s["name"] for s in steps if "error" in s] == ["support", "lookup"]
    assert [s["name"] for s in steps if "is_cause" in s] == ["lookup"]
    assert [s["name"] for s in steps if "is_this" in s] == ["rewrite"] * (view in ("logs", "steps"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("view", "chosen", "figures", "columns"),
    [
        ("steps", where("kind", "is", "tool"), ["1", "100.0%", "–"], ["kind", "name"]),
        (
            "sessions",
            where("turns", "ge", "2"),
            ["1", "0.0%", "–", "$0.03", "–", "–"],
            ["id", "turns"],
        ),
    ],
)
def test_steps_and_sessions_are_explored_and_reported_like_logs(
    agent, tmp_path, view, chosen, figures, columns
):
    rows = getattr(agent, view)
    page = Page(rows.explore(view, "compare", "label")).show(filters=[chosen])
    found = page.ask("overview")
    assert [tile["value"] for tile in found["tiles"]] == figures
    assert all(page.show(chart=name).ask("overview")["figure"] for name in found["charts"])
    assert [column["name"] for column in page.ask("page")["columns"]][1:3] == columns
    assert page.ask("controls")["fields"][0]["quick"]
    exec(page.ask("code").replace(".show()", ""), again := {"ws": agent, "ek": ek})
    assert len(again["rows"]) == len(page.explorer.dataset) == 1
    assert page.show("compare").ask("overview").keys() & {"advice", "sentence"}
    assert page.show("label").ask("current")["total"] == {"steps": 2, "sessions": 1}[view]
    report = json.loads(rows.report(tmp_path / "r.json").read_text(encoding="utf-8"))
    assert (report["headline"][view], len(report["cases"][0]["steps"])) == (len(rows), 4)
    assert view[:-1] in rows.report(tmp_path / "r.html").read_text(encoding="utf-8")[:60_000]


def test_a_huge_or_broken_trace_keeps_its_failed_step_and_admits_unknown_costs(ws):
    add_logs(ws, [{"id": "priced", "cost": 1.0}, {"id": "free"}], event_id="t")
    chain = [step(str(n), str(n - 1) if n else "absent", n) for n in range(1500)]
    calls = [step(name, "0", kind="model", log_id=name) for name in ("priced", "free")]
    circle = [step("a", "b", 2000), step("b", "a", 2001, error="Boom")]
    ws._store.append(steps=[one | {"event_id": "t"} for one in (*chain, *calls, *circle)])
    steps = Page(ws.explore()).show(row="priced").ask("detail")["steps"]
    assert (steps[0]["cost"], steps[-2]["error"], steps[-1]) == (
        "≥ $1.00",
        "Boom",
        {"left_out": 1204},
    )


@pytest.mark.browser
def test_files_and_steps_show_in_the_detail_the_label_view_and_the_report(
    agent, page, explore, tmp_path
):
    expect = pytest.importorskip("playwright.sync_api").expect
    expect.set_options(timeout=PATIENCE_MS)

    def check_files(root):
        expect(root.locator("img").first).to_have_js_property("naturalWidth", 40)
        expect(root.locator("audio")).to_have_js_property("duration", 0.1)
        expect(root.locator("iframe[src^='blob:']")).to_have_count(1)
        expect(root.locator(".ex-file pre")).to_have_text("<script>alert(1)</script>")

    def check_steps(root):
        expect(root.locator(".ex-step:has(.ex-pill) strong")).to_have_text(["support", "lookup"])
        expect(root.locator(".ex-step[open]")).to_contain_text("KeyError: B2")
        root.get_by_text("rewrite").click()
        expect(root.locator(".ex-step img")).to_have_js_property("naturalWidth", 30)

    root = explore("results", agent)
    root.locator("tbody tr").click()
    check_files(root)
    check_steps(root)
    check_files(press(root, "label", "tab"))
    page.goto(f"{agent.results.report(tmp_path / 'r.html').as_uri()}#cases")
    settled(root).locator(".ex-listed > summary").click()
    check_files(root)
    check_steps(root)


@pytest.mark.slow
def test_a_report_holds_the_files_of_its_failures_first_and_keeps_to_its_size(
    ws, tmp_path, monkeypatch
):
    monkeypatch.setattr("evalkit.display.report.cases.MOST_BYTES", most := 6_000_000)
    scans = [png(2000) for _ in range(12)]
    add_results(ws, [n != 7 for n in range(12)], each=lambda n: {"input": scans[n]})
    text = ws.results.report(tmp_path / "r.html").read_text(encoding="utf-8")
    held = [scan.base64() in text for scan in scans]
    assert (held[7], all(held), len(text.encode()) < most) == (True, False, True)
    assert all(f'"case-{n}"' in text for n in range(12))


def test_the_step_of_a_call_shows_what_its_log_was_asked(agent):
    turns = Page(agent.steps.explore()).show(row="plan").ask("detail")["turns"]
    assert turns[0]["text"] == "Turn 1"


@pytest.mark.browser
@pytest.mark.parametrize("link", ["label", 'logs?row="scan"'])
def test_images_do_not_push_the_answer_out_of_sight(ws, explore, link):
    expect = pytest.importorskip("playwright.sync_api").expect
    new = pytest.importorskip("PIL.Image").new
    scans = [ek.File(new("L", (300, 300), shade)) for shade in range(4)]
    add_logs(ws, [{"id": "scan", "input": ["Total?", *scans], "output": "It is 118."}])
    root = explore(link)
    for image in range(4):
        expect(root.locator("img").nth(image)).to_have_js_property("naturalHeight", 300)
    answer = root.locator(".ex-conversation > :last-child")
    answer.evaluate("""one => one.closest(".ex-split, .ex-labelling").scrollIntoView()""")
    expect(answer).to_be_in_viewport()
