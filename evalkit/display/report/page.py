"""The report as one HTML page that needs no network. `web/report.js` draws its data."""

import dataclasses
import functools
import html
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from plotly.offline import get_plotlyjs

from evalkit.analysis.columns import has_cases
from evalkit.analysis.compare import Evidence
from evalkit.analysis.measures import measures_of
from evalkit.analysis.summary import summarize, tradeoffs
from evalkit.core.errors import EvalkitError
from evalkit.core.files import PREFIX, REFERENCE, File
from evalkit.core.values import Row, plain
from evalkit.display import cards, charts, verdicts, web
from evalkit.display.charts import theme
from evalkit.display.charts.distributions import histogram_of
from evalkit.display.charts.figure import Figure
from evalkit.display.charts.frames import variant_name
from evalkit.display.charts.plots import trend_table, variant_columns
from evalkit.display.charts.usage import timeline_of
from evalkit.display.formats import shorten
from evalkit.display.report import cases
from evalkit.display.report.content import Report, heading
from evalkit.display.transcript import ShownFiles, last_answered, last_asked
from evalkit.display.views import changes, detail, payload
from evalkit.display.views.detail import ShownScore
from evalkit.display.views.payload import Payload
from evalkit.store import files as stored_files

_MOST_ROWS, _MOST_REGRESSIONS, _MOST_TAGS, _PREVIEW_LETTERS = 200, 6, 500, 90
_CONVERSATION_LETTERS = 3 * cases.MOST_LETTERS + 6000
# So many files have not fitted that it is not worth reading more.
_MOST_MISSES = 20
_FACTS = ("created_at", "duration_ms", "cost", "tags", "id")
# For what the cases add to the page besides themselves, such as the tags on offer.
_SPARE_BYTES = 100_000


def to_html(report: Report) -> str:
    """The whole page. The cases and their files get the room that everything else leaves."""
    files: ShownFiles = {}
    keys = list(report.tree.outcomes) if report.tree else []
    groups = [
        _group(report, dict(zip(["execution", *report.setup], key, strict=True))) for key in keys
    ]
    executions = list(report.executions["execution"])
    data: Payload = {
        "subject": report.subject(),
        "tiles": [{"label": name.capitalize(), "value": x} for name, x in report.facts().items()],
        "notes": report.notes,
        "overview": _overview(report),
        "summary": report.summary_card(_MOST_ROWS).html(styled=False),
        "comparisons": [_comparison(report, one, files) for one in report.comparisons],
        "change_counts": cases.change_counts(report.comparisons),
        "history": _history(report),
        "executions": report.executions_card(_MOST_ROWS).html(styled=False) if executions else None,
        "groups": groups,
        "tree": report.tree and report.tree.payload(keys),
    }
    data = plain(data)
    room = cases.MOST_BYTES - _SPARE_BYTES - len(_page(report, data, "").encode())
    listed, data["files"] = _cases_with_files(report, room, files)
    tags = Counter(tag for row in listed.records for tag in row.get("tags", ()) if tag)
    data["choices"] = {
        "execution": executions[::-1],
        "variant": sorted(
            {one["variant"] for one in (*groups, *listed.records) if one.get("variant")}
        ),
        "tag": sorted(tag for tag, _ in tags.most_common(_MOST_TAGS)),
    }
    return _page(
        report, data | {"cases": listed.records, "left_out": listed.omission()}, listed.omission()
    )


def _page(report: Report, data: Payload, left_out: str) -> str:
    # For a viewer that runs no scripts, as some previews of mail and of a build's files do not.
    totals = cards.Card(report.subject(), facts=report.facts(), notes=report.notes)
    plainly = (totals, *map(verdicts.comparison_card, report.comparisons))
    rule = "A result passes if none of its metrics fails, and an error is not a pass."
    written = f"Written by evalkit on {report.created_at:%Y-%m-%d at %H:%M} UTC."
    body = f"""<style>{cards.STYLE}</style>
<header><h1>{html.escape(report.title)}</h1><p>{html.escape(report.scope)}</p></header>
<main><noscript>{"".join(card.html(styled=False) for card in plainly)}</noscript></main>
<footer>{written} {rule * bool(report.tree)} {html.escape(left_out)}</footer>
<script id="data" type="application/json">{web.script_json(data)}</script>"""
    return web.page(report.title, body, [get_plotlyjs(), web.script("report")])


def _group(report: Report, row: Row) -> Payload:
    variant = variant_name(row, report.setup) if report.setup else None
    return {"execution": row.get("execution"), "variant": variant}


# Charts and comparisons


def _layouts(draw: Callable[..., Figure], *data: Any) -> dict[int, Payload]:
    """A chart for each width of page, since the page has no Python to lay it out again."""
    return {width: payload.chart(draw(*data, width)) for width in theme.WIDTHS}


def _overview(report: Report) -> list[dict[int, Payload]]:
    """The scores, and those other charts of the latest execution that have something to show."""
    rows, summary = report.rows, report.summary
    latest = summary
    if "execution" in summary:
        rows = rows.matching({"execution": report.latest})
        latest = summary[summary["execution"] == report.latest].drop(columns="execution")
    by = variant_columns(rows, None if has_cases(rows) else summary.attrs["by"] or None)
    if report.variants > 1 and "execution" in summary:
        # What only varied in earlier executions would give this chart its own names and colours.
        latest = latest.drop(columns=[x for x in report.setup if x in latest and x not in by])
    # Executions that are single variants are worth seeing side by side.
    table = latest if report.variants > 1 else summary
    figures = [
        _layouts(
            charts.scores, table if summary.attrs["by"] else summarize(rows, by, report.metrics)
        )
    ]

    stored = rows.definitions()
    ways = (
        measures_of(rows, x) for x in latest.dropna(subset="mean")["metric"].unique() if x in stored
    )
    scores = (one.name for one, *others in ways if not others and one.scale.kind != "label")
    if report.variants > 1 and (score := next(scores, None)):
        if all(name in latest and latest[name].nunique() > 1 for name in ("model", "prompt")):
            figures.append(
                _layouts(charts.grid, latest[latest["metric"] == score], "model", "prompt")
            )
        figures.append(_layouts(charts.frontier, tradeoffs(rows, score, by), "cost"))
    if "duration_ms" in rows.stored.columns:
        figures.append(_layouts(charts.distribution, histogram_of(rows, "duration_ms", by)))
    return [layouts for layouts in figures if layouts[theme.PAGE]["data"]]


def _history(report: Report) -> list[dict[int, Payload]]:
    summary, order = report.summary, list(report.executions["execution"])
    if len(order) > 1:
        table = trend_table(report.rows, None, report.metrics)
        return [_layouts(charts.trend, table, order, "execution")]
    if has_cases(report.rows):
        return []
    timeline = timeline_of(report.rows, summary.attrs["by"])
    return [_layouts(draw, timeline) for draw in (charts.traffic, charts.cost, charts.errors)]


def _comparison(report: Report, comparison: Evidence, files: ShownFiles) -> Payload:
    ranked = verdicts.ranked(comparison)
    tally = Counter(verdict for verdict, _ in ranked)
    card = verdicts.comparison_card(comparison)
    table = dataclasses.replace(card, title="", sentences=(), notes=(), max_rows=_MOST_ROWS)
    focus, _ = min(
        comparison.findings,
        key=lambda found: (verdicts.urgency(found[1].verdict), -found[0].coverage.errors),
    )
    return {
        "title": heading(report, comparison),
        "verdicts": ranked[: verdicts.MOST_SENTENCES],
        "crashes": changes.crashes(comparison, focus),
        "tally": ", ".join(f"{count} {verdict}" for verdict, count in tally.items()),
        "notes": card.notes,
        "pooled": changes.pooled(comparison.rows, comparison.pairing.sides[0], focus.side, focus),
        "figure": _layouts(charts.differences, comparison.df(), comparison.baseline),
        "paired": any(contrast.paired for contrast in comparison.contrasts),
        "table": table.html(styled=False),
        "regressions": [
            shown
            | {"labels": [comparison.baseline, contrast.side.label]}
            | {"change": f"{contrast.metric}: {cases.movement(contrast, case)}"}
            for contrast, found in cases.some_regressions(comparison, _MOST_REGRESSIONS)
            for case, shown in zip(
                found, changes.side_by_side(comparison, contrast, found, files), strict=True
            )
        ],
    }


# The cases


def _case(report: Report, row: Row, scores: dict[str, ShownScore]) -> Payload:
    """A row as the explorer's detail shows it, with what the list and its filters need."""
    record = detail.reading(row, {}, _CONVERSATION_LETTERS, cases.MOST_LETTERS)
    ends = (last_asked(row["input"]), row.get("error") or last_answered(row["output"]))
    extras = _group(report, row) | {name: row.get(name) for name in ("iteration", "tags")}
    return {
        **record,
        **detail.scored(row, scores),
        **{name: value for name, value in extras.items() if value is not None},
        "facts": detail.facts(report.rows, row, _FACTS),
        "preview": "  →  ".join(shorten(end, _PREVIEW_LETTERS) for end in ends if end),
    }


def _cases_with_files(report: Report, room: int, files: ShownFiles) -> tuple[cases.Cases, Payload]:
    """The cases, and the files of the first of them. Each is sure of half the room."""
    describe = functools.partial(_case, report)
    listed = cases.collect(report, describe, room)
    text = web.script_json(listed.records)
    if not (files or PREFIX in text):
        return listed, {}
    taken, embedded, misses = len(text.encode()), {}, 0
    left = max(room // 2, room - taken)
    for reference, file in itertools.chain(files.items(), _files_of(report, listed.records)):
        with suppress(
            EvalkitError
        ):  # It is too large or is lost, and the page says it is not here.
            if reference not in embedded:
                content = detail.file_content(file)
                if (size := len(content["base64"]) + 2 * len(reference)) <= left:
                    embedded[reference], left, room = content, left - size, room - size
                elif (misses := misses + 1) > _MOST_MISSES:
                    break
    return listed if taken <= room else cases.collect(report, describe, room), embedded


def _files_of(report: Report, records: Sequence[Payload]) -> Iterator[tuple[str, File]]:
    """The files that some cases refer to, each once."""
    seen = set[str]()
    for record in records:
        own: ShownFiles = {}
        for reference in (found[0] for found in REFERENCE.finditer(web.script_json(record))):
            if reference not in seen and (file := File.of(reference)):
                seen.add(reference)
                # A row that an earlier version stored holds its files' bytes in its own text.
                if not own and not stored_files.has(report.rows.store.folder, file.sha256):
                    detail.reading(detail.load(report.rows, [record["id"]])[record["id"]], own)
                yield reference, own.get(reference, file)
