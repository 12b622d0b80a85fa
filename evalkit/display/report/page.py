"""The report as one HTML page that needs no network."""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd
from plotly.offline import get_plotlyjs

from evalkit.analysis.columns import has_cases
from evalkit.analysis.compare import Evidence
from evalkit.analysis.measures import measures_of
from evalkit.display import cards, charts, verdicts
from evalkit.display.charts.figure import CONFIG, Figure
from evalkit.display.charts.frames import variant_name
from evalkit.display.charts.plots import Plots
from evalkit.display.charts.usage import timeline_of
from evalkit.display.diff import word_diff
from evalkit.display.report.cases import MOST_BYTES, Cases, collect, script_json
from evalkit.display.report.changes import some_regressions
from evalkit.display.report.comparisons import heading
from evalkit.display.report.content import Report
from evalkit.display.report.records import MOST_LETTERS, Record
from evalkit.display.transcript import clipped, last_asked
from evalkit.display.views.scenarios import Node
from evalkit.store.selection import Selection

_MOST_ROWS, _MOST_REGRESSIONS, _MOST_TAGS = 200, 6, 500


def to_html(report: Report) -> str:
    """The whole page. The cases get the room that everything else leaves."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(_asset("report.html"))
    groups = _groups(report)
    tree = report.tree and _branch(report.tree, {key: i for i, key in enumerate(groups)})
    parts = {
        "report": report,
        "overview": _overview(report),
        "summary": report.summary_card(_MOST_ROWS),
        "comparisons": [_comparison(comparison) for comparison in report.comparisons],
        "history": _history(report),
        "executions": report.executions_card(_MOST_ROWS),
        "style": _asset("report.css") + cards.STYLE,
        "script": _asset("report.js"),
        "plotly": get_plotlyjs(),
        "script_json": script_json,
    }

    def render(cases: Cases) -> str:
        figures: list[Any] = []

        def embed(figure: Figure) -> int:
            figures.append(json.loads(figure.to_json()))
            return len(figures) - 1

        data: dict[str, Any] = {"config": CONFIG, "charts": figures, "cases": cases.records}
        data |= {"groups": list(groups.values()), "tree": tree}
        choices = _choices(report, [*groups.values(), *cases.records])
        return template.render(
            parts, data=data, embed=embed, choices=choices, left_out=cases.omission()
        )

    return render(collect(report, MOST_BYTES - len(render(Cases()).encode())))


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _choices(report: Report, rows: Sequence[Record]) -> dict[str, list[str]]:
    """The options of each of the cases' filters."""
    tags = Counter(tag for row in rows for tag in row.get("tags", ()) if tag)
    return {
        "execution": list(report.executions["execution"])[::-1],
        "variant": sorted({row["variant"] for row in rows if row.get("variant")}),
        "tag": sorted(tag for tag, _ in tags.most_common(_MOST_TAGS)),
    }


def _overview(report: Report) -> list[Figure]:
    """The scores, and those other charts of the latest execution that have something to show."""
    rows, summary = report.rows, report.summary
    latest = summary
    if "execution" in summary:
        rows = rows.matching({"execution": report.latest})
        latest = summary[summary["execution"] == report.latest].drop(columns="execution")
    plots = Plots(rows)
    # Executions that are single variants are worth seeing side by side.
    table = latest if report.variants > 1 else summary
    figures = [charts.scores(table) if summary.attrs["by"] else plots.scores(None, report.metrics)]

    if report.variants > 1 and (score := _main_score(latest, rows)):
        if all(name in latest and latest[name].nunique() > 1 for name in ("model", "prompt")):
            figures.append(plots.grid(score))
        figures.append(plots.frontier(score))
    figures.append(plots.latency(None if has_cases(rows) else summary.attrs["by"] or None))
    return [figure for figure in figures if figure.data]


def _main_score(summary: pd.DataFrame, rows: Selection) -> str | None:
    """The first stored metric that has values, all numbers that were measured in one way."""
    stored = rows.definitions()
    names = summary.dropna(subset="mean")["metric"].unique()
    ways = {name: measures_of(rows, name) for name in names if name in stored}
    plain = (
        name for name, (one, *others) in ways.items() if not others and one.scale.kind != "label"
    )
    return next(plain, None)


def _history(report: Report) -> list[Figure]:
    if len(report.executions) > 1:
        return [charts.trend(report.summary, list(report.executions["execution"]))]
    if has_cases(report.rows):
        return []
    timeline = timeline_of(report.rows, report.summary.attrs["by"])
    return [draw(timeline) for draw in (charts.traffic, charts.cost, charts.errors)]


def _comparison(comparison: Evidence) -> dict[str, Any]:
    ranked = verdicts.ranked(comparison)
    tally = Counter(verdict for verdict, _ in ranked)
    card = verdicts.comparison_card(comparison)
    return {
        "title": heading(comparison),
        "baseline": comparison.baseline,
        "verdicts": ranked[: verdicts.MOST_SENTENCES],
        "tally": ", ".join(f"{count} {verdict}" for verdict, count in tally.items()),
        "notes": card.notes,
        "figure": charts.differences(comparison.df(), comparison.baseline),
        "paired": any(contrast.paired for contrast in comparison.contrasts),
        "table": dataclasses.replace(card, title="", sentences=(), notes=(), max_rows=_MOST_ROWS),
        "regressions": list(map(_side_by_side, some_regressions(comparison, _MOST_REGRESSIONS))),
    }


def _side_by_side(case: Record) -> Record:
    texts = {name: case[name] for name in ("expected", "reason", "baseline_reason")}
    texts["input"] = last_asked(case["input"])
    diff = word_diff(*(clipped(case[name], MOST_LETTERS) for name in ("baseline_output", "output")))
    return case | {name: clipped(text, 600) for name, text in texts.items()} | {"diff": diff}


def _groups(report: Report) -> dict[tuple[Any, ...], dict[str, Any]]:
    """The execution and variant of each group that the tree counts apart."""
    groups = {}
    for key in report.tree.outcomes if report.tree else ():
        execution, *setup = key
        name = variant_name(dict(zip(report.setup, setup, strict=True)), report.setup)
        groups[key] = {"execution": execution, "variant": name if setup else None}
    return groups


def _branch(node: Node, places: dict[tuple[Any, ...], int]) -> dict[str, Any]:
    return {
        "path": node.path,
        "left_out": node.left_out,
        "outcomes": [[places[key], *vars(part).values()] for key, part in node.outcomes.items()],
        "children": [_branch(child, places) for child in node.children],
    }
