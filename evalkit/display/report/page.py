"""The report as one HTML page that needs no network."""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from evalkit.analysis.columns import has_cases
from evalkit.analysis.comparison import Comparison
from evalkit.core.values import is_missing
from evalkit.display import aggregates, charts, tables, verdicts
from evalkit.display.charts.frames import variant_name
from evalkit.display.diff import word_diff
from evalkit.display.figure import CONFIG, Figure
from evalkit.display.formats import shown, unit_of
from evalkit.display.plots import Plots
from evalkit.display.report.cases import change_text, clipped, collect, script_json
from evalkit.display.report.content import Report, heading, ranked_verdicts
from evalkit.display.tree import Node

_MOST_ROWS, _MOST_VARIANTS, _MOST_REGRESSIONS, _MOST_TAGS = 200, 12, 10, 500


def to_html(report: Report) -> str:
    """The whole page."""
    cases = collect(report)
    groups = _groups(report)
    data: dict[str, Any] = {
        "config": CONFIG,
        "charts": [],
        "cases": cases.records,
        "groups": list(groups.values()),
        "tree": report.tree and _branch(report.tree, {key: i for i, key in enumerate(groups)}),
    }

    def embed(figure: Figure) -> int:
        data["charts"].append(json.loads(figure.to_json()))
        return len(data["charts"]) - 1

    tags = Counter(tag for case in cases.records for tag in case.get("tags", ()))
    variants = {row.get("variant") for row in (*groups.values(), *cases.records)}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(_asset("report.html")).render(
        report=report,
        tiles=_tiles(report),
        overview=_overview(report),
        summary=report.summary_card(_MOST_ROWS),
        comparisons=[_comparison(comparison) for comparison in report.comparisons],
        history=_history(report),
        executions=report.executions_card(_MOST_ROWS),
        choices={
            "execution": list(report.executions["execution"])[::-1],
            "variant": sorted(filter(None, variants)),
            "tag": sorted(tag for tag, _ in tags.most_common(_MOST_TAGS) if tag),
        },
        left_out=cases.omission(),
        data=data,
        embed=embed,
        script_json=script_json,
        style=_asset("report.css") + tables.STYLE,
        script=_asset("report.js"),
        plotly=get_plotlyjs(),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _tiles(report: Report) -> dict[str, str]:
    return {
        name.removesuffix("_ms").replace("_", " ").capitalize(): shown(value, unit_of(name))
        for name, value in report.headline.items()
        if not is_missing(value) and (value or name != "unscored")
    }


def _overview(report: Report) -> list[Figure]:
    """The scores, and those other charts of the latest execution that have something to show."""
    rows, summary = report.rows, report.summary
    if len(summary[summary.attrs["by"]].drop_duplicates()) > _MOST_VARIANTS:
        summary = report.latest_summary()
    if len(report.executions) > 1:
        rows = rows.matching({"execution": report.latest})
    plots = Plots(rows)
    figures = [charts.scores(summary)]

    latest = report.latest_summary().dropna(subset="mean")
    split = latest.get("evaluator", latest["metric"].iloc[:0]).dropna().index
    scores = [
        name
        for name in latest["metric"].drop(split).unique()
        if name in rows.definitions() and summary.attrs["measures"][name]["kind"] != "label"
    ]
    varied = {name for name in report.setup if name in latest and latest[name].nunique() > 1}
    if scores and {"model", "prompt"} <= varied:
        figures.append(plots.grid(scores[0]))
    if scores and varied:
        figures.append(plots.frontier(scores[0]))
    figures.append(plots.latency(None if has_cases(rows) else summary.attrs["by"] or None))
    return [figure for figure in figures if figure.data]


def _history(report: Report) -> list[Figure]:
    if len(report.executions) > 1:
        return [charts.trend(report.summary, list(report.executions["execution"]))]
    if has_cases(report.rows):
        return []
    timeline = aggregates.timeline(report.rows, report.summary.attrs["by"])
    return [draw(timeline) for draw in (charts.traffic, charts.cost, charts.errors)]


def _comparison(comparison: Comparison) -> dict[str, Any]:
    ranked = ranked_verdicts(comparison)
    tally = Counter(verdict for verdict, _ in ranked)
    card = verdicts.comparison_card(comparison)
    return {
        "title": heading(comparison),
        "baseline": comparison.baseline,
        "verdicts": ranked[:_MOST_ROWS],
        "tally": ", ".join(f"{count} {verdict}" for verdict, count in tally.items()),
        "notes": card.notes,
        "figure": charts.differences(comparison.df(), card.units, comparison.baseline),
        "paired": any(contrast.paired for contrast in comparison.contrasts),
        "table": dataclasses.replace(card, title="", sentences=(), notes=(), max_rows=_MOST_ROWS),
        "regressions": _regressions(comparison),
    }


def _regressions(comparison: Comparison) -> Sequence[dict[str, Any]]:
    return [
        {
            name: clipped(case[name], 600)
            for name in ("input", "expected", "reason", "baseline_reason")
        }
        | {
            "scenario": case["scenario"],
            "variant": case["variant"],
            "change": f"{case['metric']}: {change_text(comparison, case)}",
            "diff": word_diff(clipped(case["baseline_output"]), clipped(case["output"])),
        }
        for case in comparison.regressions(_MOST_REGRESSIONS).to_dict("records")
    ]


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
