"""A title, a few facts and a table, as HTML for notebooks, text for terminals, and Markdown."""

import html
import numbers
import re
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import pandas as pd

from evalkit.display.formats import (
    Unit,
    counted,
    interval,
    quantity,
    short_names,
    shorten,
    shown,
    statistic_unit,
    unit_of,
)

# In a table with a `metric` column, these are in the unit of the row's metric.
_IN_METRIC_UNIT = {
    *("mean", "baseline_mean", "uncalibrated", "low", "high", "diff"),
    *("p50", "p95", "p99", "total"),
}
_HEADINGS = {"baseline_mean": "baseline", "pass_rate": "pass rate"}
_NOT_QUANTITIES = {"status_code", "year"}
_TONES = {
    "better": "good",
    "completed": "good",
    "worse": "bad",
    "error": "bad",
    "unclear": "plain",
    "in_progress": "plain",
}
_CELL_LIMIT, _TOOLTIP_LIMIT, _SENTENCE_LIMIT, _TEXT_WIDTH = 60, 400, 2000, 100

# Colours are the page's own or translucent, so one sheet serves light and dark pages. The doubled
# class outranks JupyterLab's rules for tables.
STYLE = """
.ek.ek{font:13px/1.5 -apple-system,BlinkMacSystemFont,"Segoe UI",Helvetica,Arial,sans-serif;
margin:4px 0;text-align:left}
.ek.ek .ek-title{font-size:15px;font-weight:600}
.ek.ek p{margin:4px 0;max-width:100ch;text-align:left;overflow-wrap:anywhere}
.ek.ek .ek-facts{display:flex;flex-wrap:wrap;gap:6px 28px;margin:8px 0}
.ek.ek .ek-facts small{display:block;font-size:11.5px;opacity:.7}
.ek.ek .ek-facts b{font-size:14px;font-weight:600;overflow-wrap:anywhere}
.ek.ek .ek-scroll{overflow-x:auto;margin:8px 0 4px}
.ek.ek table{border-collapse:collapse;border:0;margin:0;font-size:13px;color:inherit;
table-layout:auto;font-variant-numeric:tabular-nums}
.ek.ek tbody tr{background:none;border:0}
.ek.ek tbody tr:hover{background:#8881}
.ek.ek th,.ek.ek td{padding:5px 10px;text-align:left;white-space:nowrap;max-width:none;
border:0;border-bottom:1px solid #8883}
.ek.ek th{font-size:12px;font-weight:600;opacity:.75;border-bottom-color:#8888}
.ek.ek tr>:first-child{padding-left:0}
.ek.ek .ek-number{text-align:right}
.ek.ek .ek-note{font-size:12px;opacity:.7}
.ek-tone{padding:1px 8px;border-radius:9px;font-size:12px;font-weight:600;background:#8882}
.ek-good{background:#2f7fd640}
.ek-bad{background:#e0602a4d}
""".replace("\n", "")


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: list[str]
    numeric: bool

    def texts(self, limit: int) -> list[str]:
        """The heading and the cells, cut at their ends unless that would make two alike."""
        cut = [shorten(cell, limit) for cell in self.cells]
        if len(set(cut)) < len(set(self.cells)):
            cut = short_names(self.cells, limit)
        return [shorten(self.heading, limit), *cut]


@dataclass(frozen=True)
class Card:
    """What an object shows of itself. Every text in it stays text in all three forms.

    Numbers take their unit from the name of their column or fact, or from the row's `metric`.
    `low` and `high` become one column.

    Attributes:
        title: The heading.
        table: The rows, of which the first `max_rows` are shown.
        facts: Short labelled values, shown under the title.
        sentences: What to read before the table.
        notes: Small print after the table.
        units: The unit of each metric in the `metric` column or, in a table without one, of
            columns and facts whose name does not imply it.
        max_rows: The most rows to show.
    """

    title: str
    table: pd.DataFrame | None = None
    _: KW_ONLY
    facts: Mapping[str, Any] = field(default_factory=dict)
    sentences: Sequence[str] = ()
    notes: Sequence[str] = ()
    units: Mapping[str, Unit] = field(default_factory=dict)
    max_rows: int = 40

    def html(self, *, styled: bool = True) -> str:
        """An HTML fragment. With `styled=False` the page must hold `STYLE` itself."""
        parts = [f"<style>{STYLE}</style>"] if styled else []
        if self.title:
            parts.append(f'<div class="ek-title">{html.escape(self.title)}</div>')
        if self.facts:
            facts = "".join(
                f"<div><small>{html.escape(name)}</small> <b>{_html_value(name, text)}</b></div>"
                for name, text in self._facts()
            )
            parts.append(f'<div class="ek-facts">{facts}</div>')
        parts += [f"<p>{html.escape(sentence)}</p>" for sentence in self.sentences]
        if columns := self._columns():
            parts.append(f'<div class="ek-scroll">{_html_table(columns)}</div>')
        parts += [f'<p class="ek-note">{html.escape(note)}</p>' for note in self._notes()]
        # Without the last two classes, MathJax sets whatever lies between two prices as a formula.
        return f'<div class="ek mathjax_ignore tex2jax_ignore">{"".join(parts)}</div>'

    def text(self) -> str:
        """Plain text with aligned columns."""
        facts = " · ".join(f"{name}: {text}" for name, text in self._facts())
        blocks = [_wrapped([self.title, facts, *self.sentences])]
        if columns := self._columns():
            blocks.append(_text_table(columns))
        blocks.append(_wrapped(self._notes()))
        return "\n\n".join(filter(None, blocks))

    def markdown(self) -> str:
        """GitHub-flavoured Markdown."""
        facts = (f"{escape_markdown(n)}: **{escape_markdown(t)}**" for n, t in self._facts())
        blocks = [self.title and f"### {escape_markdown(self.title)}", " · ".join(facts)]
        blocks += map(escape_markdown, self.sentences)
        if columns := self._columns():
            blocks.append(_markdown_table(columns))
        blocks += map(escape_markdown, self._notes())
        return "\n\n".join(filter(None, blocks))

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return self.html()

    def _facts(self) -> list[tuple[str, str]]:
        return [(name, shown(value, self._unit(name))) for name, value in self.facts.items()]

    def _unit(self, name: str) -> Unit:
        # A pass/fail metric may be called `errors`, which must not make that count a percentage.
        of_metrics = self.table is not None and "metric" in self.table
        return (None if of_metrics else self.units.get(name)) or statistic_unit(name)

    def _notes(self) -> list[str]:
        hidden = 0 if self.table is None else len(self.table) - self.max_rows
        return (
            [f"… and {counted(hidden, 'more row')}.", *self.notes] if hidden > 0 else [*self.notes]
        )

    def _columns(self) -> list[_Column]:
        if self.table is None or self.table.empty:
            return []
        head = self.table.head(self.max_rows)
        values = {str(name): column.tolist() for name, column in head.items()}
        merged = {"high"} if "low" in values else set()
        return [self._column(name, values) for name in values if name not in merged]

    def _column(self, name: str, values: Mapping[str, list[Any]]) -> _Column:
        column = values[name]
        units = [self._unit(name)] * len(column)
        if name in _IN_METRIC_UNIT and "metric" in values:
            units = [self.units.get(metric) or unit_of(str(metric)) for metric in values["metric"]]
        if name == "low" and "high" in values:
            ends = zip(column, values["high"], units, strict=True)
            cells = [interval(*end, signed="diff" in values) for end in ends]
            return _Column("95% interval", cells, numeric=True)
        cells = [_cell(name, value, unit) for value, unit in zip(column, units, strict=True)]
        numeric = not any(isinstance(value, str) for value in column) and any(
            map(_is_number, column)
        )
        return _Column(_HEADINGS.get(name, name), cells, numeric)


class Displayable:
    """Gives a class that has `_card()` its look in a notebook and in a terminal."""

    def _card(self) -> Card:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._card().text()

    def _repr_html_(self) -> str:
        return self._card().html()


def escape_markdown(text: str) -> str:
    """One line that Markdown shows as typed, and in which GitHub finds no mention or link."""
    line = re.sub(
        r"[\\`*\[\]<>|~$&#]|(?<!\w)_|_(?![^\W_])", r"\\\g<0>", shorten(text, _SENTENCE_LIMIT)
    )
    line = re.sub(r"^(\d*)([-+.)])(?= |$|-)", r"\1\\\2", line)
    # GitHub looks for mentions and addresses after unescaping, so only a word joiner stops it.
    return re.sub(r"@|#(?=\d)|:(?=//)|www(?=\.)", "\\g<0>\u2060", line)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and value == value


def _cell(name: str, value: Any, unit: Unit) -> str:
    if _is_number(value) and name in _NOT_QUANTITIES:
        return f"{value:.0f}"
    if _is_number(value) and name == "diff":
        return quantity(value, unit, signed=True)
    return shown(value, unit)


def _html_value(name: str, text: str) -> str:
    if name in ("verdict", "status") and text in _TONES:
        return f'<span class="ek-tone ek-{_TONES[text]}">{text.replace("_", " ")}</span>'
    return html.escape(text)


def _html_table(columns: Sequence[_Column]) -> str:
    def cells(column: _Column) -> list[str]:
        made: list[str] = []
        wholes = (column.heading, *column.cells)
        for whole, text in zip(wholes, column.texts(_CELL_LIMIT), strict=True):
            tag, attributes = "td" if made else "th", ' class="ek-number"' * column.numeric
            if text != whole:
                attributes += f' title="{html.escape(shorten(whole, _TOOLTIP_LIMIT))}"'
            made.append(f"<{tag}{attributes}>{_html_value(column.heading, text)}</{tag}>")
        return made

    head, *rows = (f"<tr>{''.join(row)}</tr>" for row in zip(*map(cells, columns), strict=True))
    return f"<table><thead>{head}</thead><tbody>{''.join(rows)}</tbody></table>"


def _text_table(columns: Sequence[_Column]) -> str:
    def aligned(column: _Column) -> list[str]:
        texts = column.texts(_CELL_LIMIT)
        width = max(map(_width, texts))
        texts.insert(1, "─" * width)
        gaps = (" " * (width - _width(text)) for text in texts)
        return [g + t if column.numeric else t + g for g, t in zip(gaps, texts, strict=True)]

    return "\n".join("  ".join(row).rstrip() for row in zip(*map(aligned, columns), strict=True))


def _markdown_table(columns: Sequence[_Column]) -> str:
    def escaped(column: _Column) -> list[str]:
        texts = list(map(escape_markdown, column.texts(2 * _CELL_LIMIT)))
        return [texts[0], "--:" if column.numeric else ":--", *texts[1:]]

    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*map(escaped, columns), strict=True))


def _width(text: str) -> int:
    """Terminal cells: East Asian letters take two, and combining marks none."""
    letters = (letter for letter in text if not unicodedata.combining(letter))
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in letters)


def _wrapped(lines: Sequence[str]) -> str:
    return "\n".join(
        textwrap.fill(shorten(line, _SENTENCE_LIMIT), _TEXT_WIDTH, break_on_hyphens=False)
        for line in lines
        if line
    )
