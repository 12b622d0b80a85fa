"""The report as JSON for programs, and as Markdown for a pull request."""

import dataclasses
from typing import Any

import pandas as pd

from evalkit.analysis.compare import Evidence
from evalkit.core import values
from evalkit.display import verdicts
from evalkit.display.cards import Card, escape_markdown
from evalkit.display.report.cases import MOST_BYTES, collect
from evalkit.display.report.changes import count_regressions, some_regressions
from evalkit.display.report.comparisons import heading
from evalkit.display.report.content import Report, without_blanks
from evalkit.display.transcript import readable

JSON_VERSION = 1
# GitHub refuses a comment of more than 65,536 characters.
MOST_MARKDOWN = 60_000
_MOST_ROWS, _MOST_CASES = 30, 10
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
        "comparisons": [_comparison(comparison) for comparison in report.comparisons],
        "notes": report.notes,
    }
    cases = collect(report, MOST_BYTES - len(values.to_json(document).encode()))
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
        blocks += _comparison_blocks(comparison)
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


def _comparison(comparison: Evidence) -> dict[str, Any]:
    table = comparison.df().assign(sentence=verdicts.sentences(comparison))
    return {
        "by": comparison.by,
        "baseline": comparison.baseline,
        "level": comparison.level,
        "rows": table.to_dict("records"),
        "notes": verdicts.notes(comparison),
    }


def _comparison_blocks(comparison: Evidence) -> list[str]:
    lines = [
        f"- {_SIGNS.get(verdict, '➖')} {escape_markdown(sentence)}"
        for verdict, sentence in verdicts.ranked(comparison)[: verdicts.MOST_SENTENCES]
    ]
    card = verdicts.comparison_card(comparison)
    table = dataclasses.replace(card, title="", sentences=(), max_rows=_MOST_ROWS)
    blocks = [f"### {escape_markdown(heading(comparison))}", "\n".join(lines), table.markdown()]

    if cases := some_regressions(comparison, _MOST_CASES):
        rows = pd.DataFrame(
            {name: case[name] for name in ("variant", "scenario", "change")}
            | {"before": readable(case["baseline_output"]), "after": readable(case["output"])}
            | {"reason": case["reason"]}
            for case in cases
        )
        summary = f"Regressions: {len(cases)} of {count_regressions([comparison]):,}"
        blocks.append(_folded(summary, Card("", without_blanks(rows, "reason"))))
    return blocks


def _failures(report: Report) -> str:
    """Some of the latest execution's failures. Older ones are not this pull request's."""
    rows = (
        report.rows if report.latest is None else report.rows.matching({"execution": report.latest})
    )
    cases = collect(dataclasses.replace(report, rows=rows, comparisons=[]), MOST_BYTES, _MOST_CASES)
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
