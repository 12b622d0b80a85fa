"""The report as JSON for programs, and as Markdown for a pull request."""

import dataclasses
import functools
from typing import Any

import pandas as pd

from evalkit.analysis.compare import Evidence
from evalkit.core import values
from evalkit.core.values import Row
from evalkit.display import verdicts
from evalkit.display.cards import Card, escape_markdown
from evalkit.display.charts.frames import variant_name
from evalkit.display.formats import MISSING, quantity, shorten, shown, unit_of
from evalkit.display.report.cases import (
    MOST_BYTES,
    MOST_LETTERS,
    collect,
    count_regressions,
    movement,
    some_regressions,
)
from evalkit.display.report.content import Report, heading, without_blanks
from evalkit.display.transcript import (
    clipped,
    last_answered,
    last_asked,
    transcript,
    turn_records,
)
from evalkit.display.views.detail import ShownScore

JSON_VERSION = 1
# GitHub refuses a comment of more than 65,536 characters.
MOST_MARKDOWN = 60_000
_MOST_ROWS, _MOST_CASES = 30, 10
_TRANSCRIPT_LETTERS, _ASKED_LETTERS = 18_000, 200
_AS_STORED = ("id", "execution", "scenario", "iteration", "tags", "duration_ms", "cost")
_TEXTS = ("input", "output", "expected", "error", "context", "retrieved", "metadata")
_SIGNS = {"worse": "🔻", "better": "✅"}


def to_json(report: Report) -> str:
    """Every number of the report unrounded, and the rows that fit, as on the page."""
    document = {
        "version": JSON_VERSION,
        "title": report.title,
        "created_at": report.created_at,
        "scope": report.scope,
        "rows": report.count,
        "headline": report.headline,
        "executions": report.executions.to_dict("records"),
        "summary": report.summary.to_dict("records"),
        "metrics": report.summary.attrs["measures"],
        "comparisons": list(map(verdicts.comparison_record, report.comparisons)),
        "notes": report.notes,
    }
    room = MOST_BYTES - len(values.to_json(document).encode())
    cases = collect(report, functools.partial(_record, report), room)
    return values.to_json(document | {"left_out": cases.left_out, "cases": cases.records}) + "\n"


def to_markdown(report: Report) -> str:
    """The verdicts and totals in view, and the tables behind them folded away."""
    subject = report.subject()
    blocks = [
        f"## {escape_markdown(report.title)}",
        escape_markdown(f"{report.scope}. {subject}{'.' if subject else ''}"),
        Card("", facts=report.facts(), sentences=report.notes).markdown(),
    ]
    for comparison in report.comparisons:
        blocks += _comparison_blocks(report, comparison)
    blocks.append(_folded("Scores", report.summary_card(_MOST_ROWS)))
    blocks.append(_failures(report))
    if len(report.executions) > 1:
        blocks.append(_folded("Executions", report.executions_card(_MOST_ROWS)))

    kept, size = [], 0
    for block in filter(None, blocks):
        size += len(block) + 2
        if size > MOST_MARKDOWN:
            kept.append("The rest is left out to fit in a comment. The HTML report has it all.")
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _record(report: Report, row: Row, scores: dict[str, ShownScore]) -> dict[str, Any]:
    """A row with its long texts cut, and without the fields in which it has nothing."""
    record = {name: row.get(name) for name in _AS_STORED}
    record |= {x: clipped(row[x], MOST_LETTERS) for x in _TEXTS if row.get(x) not in (None, {})}
    spent = (
        quantity(row[x], unit_of(x)) for x in ("duration_ms", "cost") if row.get(x) is not None
    )
    time = [f"{shown(row['created_at'])} UTC"] if row["created_at"] else []
    turns = turn_records(transcript(row), _TRANSCRIPT_LETTERS, {}, MOST_LETTERS)
    ends = (("user", record.get("input")), ("assistant", record.get("output")))
    is_plain = turns == [{"role": role, "text": text} for role, text in ends if text is not None]
    is_conversation = isinstance(row["input"], list)
    record |= {
        "variant": variant_name(row, report.setup) if report.setup else None,
        "facts": " · ".join([*time, *spent]),
        "asked": shorten(last_asked(row["input"]), _ASKED_LETTERS) if is_conversation else None,
        "metrics": [
            _metric(*pair) for pair in scores.items() if pair[1].stored and pair[1].text != MISSING
        ],
        "transcript": None if is_plain else [{"tool_calls": []} | turn for turn in turns],
    }
    return {name: value for name, value in record.items() if value not in (None, [])}


def _metric(name: str, score: ShownScore) -> dict[str, Any]:
    reason = score.reason and clipped(score.reason, MOST_LETTERS)
    fields = {
        "value": score.value,
        "passed": score.passed,
        "error" if score.error else "reason": reason,
    }
    return {"name": name, "text": score.text} | {k: v for k, v in fields.items() if v is not None}


def _comparison_blocks(report: Report, comparison: Evidence) -> list[str]:
    lines = [
        f"- {_SIGNS.get(verdict, '➖')} {escape_markdown(sentence)}"
        for verdict, sentence in verdicts.ranked(comparison)[: verdicts.MOST_SENTENCES]
    ]
    card = verdicts.comparison_card(comparison)
    table = dataclasses.replace(card, title="", sentences=(), max_rows=_MOST_ROWS)
    blocks = [
        f"### {escape_markdown(heading(report, comparison))}",
        "\n".join(lines),
        table.markdown(),
    ]

    cases = [
        {name: case[name] for name in ("variant", "scenario")}
        | {"change": f"{contrast.metric}: {movement(contrast, case)}"}
        | {"before": last_answered(case["baseline_output"]), "after": last_answered(case["output"])}
        | {"reason": case["reason"]}
        for contrast, found in some_regressions(comparison, _MOST_CASES)
        for case in found
    ]
    if cases:
        rows = pd.DataFrame(cases)
        summary = f"Regressions: {len(cases)} of {count_regressions([comparison]):,}"
        blocks.append(_folded(summary, Card("", without_blanks(rows, "reason"))))
    return blocks


def _failures(report: Report) -> str:
    """Some of the latest execution's failures. Older ones are not this pull request's."""
    rows = (
        report.rows if report.latest is None else report.rows.matching({"execution": report.latest})
    )
    latest = dataclasses.replace(report, rows=rows, comparisons=[])
    cases = collect(latest, functools.partial(_record, report), MOST_BYTES, _MOST_CASES)
    bad = [case for case in cases.records if case["status"] in ("failed", "error")]
    if not bad:
        return ""
    table = pd.DataFrame(
        {name: case.get(name) for name in ("variant", "scenario")}
        | {"input": case.get("asked") or case.get("input"), "output": case.get("output")}
        | {"why": case.get("error") or _why(case)}
        for case in bad
    )
    total = len(bad) + cases.left_out["failed"] + cases.left_out["errors"]
    summary = f"Failures and errors: {len(bad)} of {total:,}"
    return _folded(summary, Card("", without_blanks(table, *table.columns)))


def _why(case: dict[str, Any]) -> str:
    bad = (m for m in case.get("metrics", ()) if m.get("passed") is False or "error" in m)
    return "; ".join(f"{m['name']}: {m.get('error') or m.get('reason') or m['text']}" for m in bad)


def _folded(summary: str, card: Card) -> str:
    table = dataclasses.replace(card, title="").markdown()
    return table and f"<details><summary>{summary}</summary>\n\n{table}\n\n</details>"
