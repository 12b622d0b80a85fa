import re
import subprocess
import sys
from datetime import datetime, timedelta, timezone
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from evalkit.display.cards import Card, Displayable, escape_markdown
from evalkit.display.formats import interval, quantity, shorten, shown
from tests.support.results import ERROR, add_logs, add_results

MARKUP = st.lists(
    st.sampled_from([*"<>&\"'`*_|\\[]()#$~!-+.=1a \n", "<script>", "&lt;", "](x)", "\x1b[2J"])
).map("".join)


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (0.000042, "dollars", "$0.000042"),
        (0.5, "dollars", "$0.50"),
        (0.99999, "dollars", "$1.00"),
        (1234.567, "dollars", "$1,234.57"),
        (0, "dollars", "$0"),
        (12.34, "ms", "12.3 ms"),
        (999.7, "ms", "1 s"),
        (61_250, "ms", "61.2 s"),
        (0.875, "percent", "87.5%"),
        (1e-6, "percent", "<0.1%"),
        (0.999999, "percent", ">99.9%"),
        (1, "percent", "100.0%"),
        (0.0002, "p", "<0.001"),
        (1_234_567, "number", "1,234,567"),
        (-0.12345, "number", "−0.123"),
        (float("inf"), "number", "∞"),
        (float("nan"), "dollars", "–"),
        (None, "ms", "–"),
    ],
)
def test_numbers_carry_their_unit(value, unit, text):
    assert quantity(value, unit) == text


def test_differences_are_signed_and_rates_differ_by_points():
    assert quantity(-0.00001, "dollars", signed=True) == "−$0.00001"
    assert interval(-0.02, 0.1, "percent", signed=True) == "−2.0 to +10.0 pts"


@given(st.floats(1e-9, 1e14))
def test_a_number_reads_back_to_within_half_a_percent(value):
    for unit in ("number", "dollars"):
        text = quantity(value, unit).lstrip("$").replace(",", "")
        assert float(text) == pytest.approx(value, rel=0.0051)


def test_other_values():
    noon = datetime(2026, 3, 1, 12, tzinfo=timezone(timedelta(hours=2)))
    values = [np.True_, pd.NA, noon, {"a": 1}, "007"]
    assert list(map(shown, values)) == ["yes", "–", "2026-03-01 10:00:00", '{"a":1}', "007"]


def test_each_row_is_in_the_unit_of_its_metric():
    table = pd.DataFrame(
        {
            "model": ["模型", "b"],
            "metric": ["cost", "correct"],
            "n": [1200, 3],
            "mean": [4.2e-5, 0.875],
            "low": [4e-5, None],
            "high": [5e-5, None],
        }
    )
    card = Card("Scores", table, facts={"duration_ms": 1500}, units={"correct": "percent"})
    assert card.text().splitlines() == [
        "Scores",
        "duration_ms: 1.5 s",
        "",
        "model  metric       n       mean          95% interval",
        "─────  ───────  ─────  ─────────  ────────────────────",
        "模型   cost     1,200  $0.000042  $0.00004 to $0.00005",
        "b      correct      3      87.5%                     –",
    ]


def test_a_long_table_says_what_it_leaves_out():
    card = Card("", pd.DataFrame({"x": range(5000)}), max_rows=2)
    assert Parsed(card.html()).tags.count("td") == 2
    assert all(
        "and 4,998 more rows" in text for text in (card.text(), card.html(), card.markdown())
    )


@given(MARKUP)
def test_text_never_becomes_markup(text):
    def card(words):
        table = pd.DataFrame({f"x{words}": [f"x{words}"]})
        return Card(f"x{words}", table, facts={"x": f"x{words}x"}, sentences=[f"x{words}"])

    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render
    assert Parsed(card(text).html()).tags == Parsed(card("").html()).tags
    assert (
        Parsed(markdown(card(text).markdown())).tags == Parsed(markdown(card("").markdown())).tags
    )
    assert "\x1b" not in card(text).text()


@given(MARKUP)
def test_markdown_shows_text_as_typed(text):
    shown_text = Parsed(MarkdownIt("commonmark").render(escape_markdown(text))).text
    assert shown_text.replace("\u2060", "").strip() == shorten(text, 2000)


def test_a_pull_request_comment_mentions_nobody():
    assert "@octocat" not in escape_markdown("Ask @octocat")


def test_a_displayable_shows_its_card():
    class Thing(Displayable):
        def _card(self):
            return Card("A <thing>")

    assert repr(Thing()) == "A <thing>"
    assert "A &lt;thing&gt;" in Thing()._repr_html_()


@pytest.mark.slow
def test_tables_load_no_chart_library():
    code = (
        "import sys, evalkit.display.cards; sys.exit(bool({'plotly', 'jinja2'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_metric_s_name_makes_no_number_a_percentage(ws):
    add_results(ws, {"speaking_rate": [140, 150], "errors": [True, False]}, model="a")
    add_results(ws, {"speaking_rate": [160, ERROR], "errors": [True, ERROR]}, model="b")
    lines = [line.split() for line in str(ws.results.compare()).splitlines()]
    rows = {line[1]: line for line in lines if line[:1] == ["b"] and line[1] != "is"}

    assert rows["speaking_rate"][4:7] == ["140", "160", "+20"]
    assert (rows["errors"][4], rows["errors"][-1]) == ("100.0%", "1")
    assert "%" not in str(ws.results)


def test_a_dataset_s_card_counts_errors_as_a_summary_does_and_what_its_cost_leaves_out(ws):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where to?"}]
    add_logs(ws, [{"cost": 2, "input": chat}, {}, {"success": None, "error": "Busy"}])
    assert "rows: 3 · errors: 1 · cost: $2.00 · unpriced: 1" in str(ws.logs)
    assert "Where to?" in str(ws.logs)


def test_rows_whose_names_differ_late_are_not_cut_to_the_same_text():
    model = "meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8 / chain-of-thought"
    card = Card("", pd.DataFrame({"variant": [f"{model}-json", f"{model}-plain"]}))
    for text in (card.text(), card.html()):
        assert re.search(r"…thought-json\b", text)
        assert re.search(r"…thought-plain\b", text)
